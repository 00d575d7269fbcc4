"""Why a replay ends early. These pass through the user's `except Exception`."""

from typing import Optional

from tftrace._state.places import Spot


class Stop(BaseException):
    """Going on would do something that cannot be undone, or needs something that was not kept."""

    def __init__(self, reason: str, source: str = "", spot: Optional[Spot] = None, detail: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        # Kept apart from the reason, because it may quote the user's data.
        self.detail = detail
        # `impure.ITERATOR` or `impure.OUTPUT`, where the user's Python was about to use one.
        self.source = source
        self.spot = spot


class TooLong(Stop):
    """A call's loops would take more of the time budget than one run may have."""


class OutOfTime(BaseException):
    """The explanation's time budget is spent."""
