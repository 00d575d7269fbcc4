"""Keeps a warning at the line that it would have had: its `stacklevel` must not count tftrace's frames."""

import sys
from types import FrameType
from typing import Callable, Optional

from tftrace._state.places import PACKAGE_DIR, hide_own_frames


def past_own_frames(warn: Callable[..., None]) -> Callable[..., None]:
    def corrected(
        message: object, category: Optional[type] = None, stacklevel: int = 1, source: object = None, **rest: object
    ) -> None:
        try:
            warn(message, category, _level_from(sys._getframe(1), stacklevel), source, **rest)
        except BaseException as error:
            hide_own_frames(error)
            raise

    corrected.autograph_info__ = None  # type: ignore[attr-defined]
    corrected.__wrapped__ = warn  # type: ignore[attr-defined]
    return corrected


def _level_from(caller: FrameType, stacklevel: int) -> int:
    level, wanted = 2, stacklevel - 1
    frame: Optional[FrameType] = caller.f_back
    while wanted > 0 and frame is not None:
        file = frame.f_code.co_filename
        # Python itself does not count the frames of its import system.
        if not ("importlib" in file and "_bootstrap" in file):
            level += 1
            wanted -= not file.startswith(PACKAGE_DIR)
        frame = frame.f_back
    return level + max(wanted, 0)
