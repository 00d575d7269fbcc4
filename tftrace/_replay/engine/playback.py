"""Answers for the body of a `py_function` or `numpy_function` with what it returned in the recorded call.

The body runs on every call in both modes, so it cannot be what differs. What it is given can.
"""

from collections.abc import Sequence
from typing import Optional

import numpy as np

from tftrace._compat import python_calls
from tftrace._compat.python_calls import Body
from tftrace._witness.calls import PythonCall


class Playback:
    """One run's place in the recorded calls."""

    def __init__(self, calls: Sequence[PythonCall]) -> None:
        self._calls = calls
        self._played: set[PythonCall] = set()

    def answer(self, body: Body, token: Optional[str], inputs: Sequence[np.ndarray]) -> Optional[PythonCall]:
        """None if no such call was kept. Eager code makes new tokens, so its calls are known by their bodies."""
        shapes = [array.shape for array in inputs]
        fitting = [call for call in self._calls if [array.shape for array in call.inputs] == shapes]
        same = [call for call in fitting if call.token == token] or [
            call for call in fitting if python_calls.is_same_body(call.body, body)
        ]
        # A loop may take more passes than the recorded call did.
        waiting = [call for call in same if call not in self._played] or same[-1:]
        if not waiting:
            return None
        # The graph may have run two calls of one body in another order than the Python does.
        chosen = next((call for call in waiting if all(map(np.array_equal, call.inputs, inputs))), waiting[0])
        self._played.add(chosen)
        return chosen

    def knows(self, function: object) -> bool:
        """Whether this native callable is the body of a recorded call, and so will not be run."""
        return bool(self._calls) and any(call.body == python_calls.body_of(function) for call in self._calls)

    def knows_method(self, receiver: object, name: str) -> bool:
        return any(call.body.receiver == id(receiver) and call.body.name == name for call in self._calls)
