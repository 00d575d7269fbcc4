"""Tells when a frame can reach no lasting state that an earlier frame of the same function could not."""

from collections.abc import Hashable
from types import FrameType
from typing import Callable

from tftrace._state.scopes import Scopes

_KEYS = (str, int, bool)


class Visits:
    """Lives for one run. A library can enter hundreds of small functions for each op, nearly all of them repeats."""

    def __init__(self, scopes: Scopes, is_notable: Callable[[type], bool]) -> None:
        """An argument of a notable type makes a frame worth a look even if the run has made it."""
        self._scopes, self._is_notable = scopes, is_notable
        # Each holds its objects, so that their ids are not given to others.
        self._seen: dict[Hashable, list[object]] = {}

    def is_repeat(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code.co_name == "__init__" and code.co_argcount:
            self._scopes.mark_created(frame.f_locals.get(code.co_varnames[0]))
        held: list[object] = [code]
        marks: list[Hashable] = [id(code)]
        for value in frame.f_locals.values():
            kind: type = type(value)
            if kind in _KEYS:
                # It may pick an item or an attribute.
                marks.append(value)
            # A replay never puts back the attributes of a tensor or a shape.
            elif not str(kind.__module__).startswith("tensorflow.") and self._scopes.is_lasting(value):
                held.append(value)
                marks.append((id(value),))
            else:
                marks.append((id(kind),) if self._is_notable(kind) else None)
        return self._seen.setdefault(tuple(marks), held) is not held
