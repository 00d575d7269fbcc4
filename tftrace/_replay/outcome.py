"""What one run of a witness gave."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, tensors
from tftrace._graphs.dataflow import Flow
from tftrace._graphs.gradients import densify
from tftrace._replay.op_runner import OpRunner
from tftrace._replay.stops import Stop
from tftrace._replay.tracer import Tracer

OUTPUT, LOSS, GRADIENT, VARIABLE, EFFECT = "output", "loss", "gradient", "variable", "effect"


class Result(NamedTuple):
    role: str
    # None for a gradient of None.
    array: Optional[np.ndarray]
    # The key under which the log of ops knows the value.
    key: Optional[int] = None


@dataclass
class Outcome:
    runner: OpRunner
    tracer: Optional[Tracer] = None
    results: dict[str, Result] = field(default_factory=dict)
    # Each variable that the run wrote: (value before, value after, key), by the key of its handle.
    written: dict[int, tuple[np.ndarray, np.ndarray, Optional[int]]] = field(default_factory=dict)
    error: Optional[BaseException] = None
    stop: Optional[Stop] = None
    interpreter: Any = None
    # (attribute name, function) for each Python attribute on a tensor that entered or left a tf.function.
    attributes: list[tuple[str, Any]] = field(default_factory=list)
    custom_gradients: dict[Any, Any] = field(default_factory=dict)
    _counts: Counter[str] = field(default_factory=Counter)

    @property
    def flow(self) -> Flow:
        return Flow(self.runner.log or [])

    @property
    def lines(self) -> dict[tuple[str, int], None]:
        return self.tracer.lines if self.tracer else {}

    def add(self, role: str, name: str, array: Optional[np.ndarray], key: Optional[int] = None) -> None:
        self._counts[name] += 1
        count = self._counts[name]
        self.results[name if count == 1 else f"{name} (number {count})"] = Result(role, array, key)

    def add_tensor(self, role: str, name: str, tensor: Any) -> None:
        if tensor.dtype not in (tf.resource, tf.variant):
            self.add(role, name, tensors.host_view(tensor), tensors.key_of(tensor))

    def add_gradient(self, source: str, shape: Any, parts: Optional[list[Any]]) -> None:
        name = f"gradient of {source}"
        if not parts:
            self.add(GRADIENT, name, None)
        elif len(parts) == 1:
            self.add_tensor(GRADIENT, name, parts[0])
        else:
            dense = densify(tensors.host_view(parts[0]), tensors.host_view(parts[1]), shape or (None,))
            self.add(GRADIENT, name, dense, tensors.key_of(parts[0]))

    def add_outputs(self, returned: Any) -> None:
        """Python values count as the tensors that tf.function would make of them."""
        if isinstance(returned, dict) and set(returned) == {_RESULT, _LOSS, _GRADIENTS}:
            self.add_tensor(LOSS, "loss", returned[_LOSS])
            for source, gradient in returned[_GRADIENTS].items():
                self.add_gradient(source, None, [gradient])
            returned = returned[_RESULT]
        for path, leaf in functions.leaves_with_paths(tf.nest.map_structure(_plain, returned)):
            name = "output" + "".join(f"[{part!r}]" for part in path)
            if tensors.is_eager(leaf):
                self.add_tensor(OUTPUT, name, leaf)


_RESULT, _LOSS, _GRADIENTS = "tftrace result", "tftrace loss", "tftrace gradients"


def with_gradients(result: Any, loss: Any, gradients: dict[str, Any]) -> dict[str, Any]:
    """A return value that `add_outputs` takes apart again."""
    return {_RESULT: result, _LOSS: loss, _GRADIENTS: gradients}


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, (np.ndarray, np.generic, bool, int, float, str, bytes, tf.IndexedSlices)):
        return tf.convert_to_tensor(leaf)
    # A variable that is returned is compared as a variable; a TensorArray has another form in each mode.
    opaque = tensors.as_variable(leaf) is not None or isinstance(leaf, (tf.TensorArray, tf.data.Dataset))
    return None if opaque else leaf
