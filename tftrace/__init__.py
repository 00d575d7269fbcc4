"""Tells you why a TensorFlow graph diverged from eager, or why two training runs disagree."""

from tftrace._compare import compare
from tftrace._errors import DivergenceError, DivergenceWarning, LogError, UnsupportedError
from tftrace._explain.finding import Finding
from tftrace._logbook import Log, load
from tftrace._record import record, watch
from tftrace._report import Report
from tftrace._version import __version__

__all__ = [
    "DivergenceError",
    "DivergenceWarning",
    "Finding",
    "Log",
    "LogError",
    "Report",
    "UnsupportedError",
    "__version__",
    "compare",
    "load",
    "record",
    "watch",
]
