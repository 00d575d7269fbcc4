"""A log on disk: all that the rest of the package needs to know of it."""

from tftrace._log.privacy import check_omit
from tftrace._log.reader import read
from tftrace._log.stream import Stream
from tftrace._log.writer import save

__all__ = ["Stream", "check_omit", "read", "save"]
