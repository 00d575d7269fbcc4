"""Calls that were saved completely enough to run again."""

import enum
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, tensors
from tftrace._compat.aliases import Arguments, Handle, Nest, Tensor, Variable
from tftrace._compat.python_calls import Body
from tftrace._graphs.eager_program import EagerProgram
from tftrace._log.events import Failure
from tftrace._log.evidence import Evidence
from tftrace._state.guards import Route
from tftrace._state.saved import SavedValue
from tftrace._state.slots import is_a

# The flat tensors that one read of an iterator gave. An empty batch is the end of the data.
Batch = tuple[Tensor, ...]
# A place in Python state, and a value that it held.
Held = tuple[Route, SavedValue]
_DEEPEST = 8


class Reason(enum.Enum):
    """Why a call was kept."""

    FIRST = enum.auto()
    SAMPLE = enum.auto()
    STATE_CHANGED = enum.auto()
    RAISED = enum.auto()
    # Its iterator was at its end.
    EXHAUSTED = enum.auto()
    NON_FINITE = enum.auto()
    # XLA let an input through that an eager kernel refuses.
    TRIPPED = enum.auto()


class VariableValue(NamedTuple):
    """What a variable held before a call."""

    handle: Handle
    value: Tensor


@dataclass(frozen=True, eq=False)
class PythonCall:
    """One run of the body of a `py_function` or a `numpy_function`."""

    token: str
    body: Body
    inputs: tuple[np.ndarray, ...]
    # One array or tensor, a list of them, or None.
    returned: Nest
    # The name of the error that it raised.
    error: Optional[str] = None

    @property
    def bytes(self) -> int:
        return size_of([*self.inputs, *tf.nest.flatten(self.returned)])


class CallResult(NamedTuple):
    """What a call really gave."""

    returned: Nest


@dataclass(frozen=True, eq=False)
class Witness:
    """One call of a trace, with everything that it started from."""

    reason: Reason
    step: int
    # How many calls the trace had served before this one.
    call: int
    # As the user passed them, where the call came through a tf.function.
    arguments: Optional[Arguments] = None
    # The tensors that the graph was given, its captures included.
    inputs: tuple[Union[Tensor, Variable], ...] = ()
    # None where they did not fit the memory budget.
    variables: Optional[tuple[VariableValue, ...]] = ()
    state: tuple[Held, ...] = ()
    # None where no tap saw what the call read from its iterators.
    batches: Optional[tuple[Batch, ...]] = None
    python_calls: tuple[PythonCall, ...] = ()
    # The eager ops that led to the call, when a tape outside it was recording.
    ops_before: Optional[EagerProgram] = None
    # The device scope that it was called in.
    device: str = ""
    # None where it raised, where it was kept only afterwards, or where the result did not fit the budget.
    result: Optional[CallResult] = None
    # What it raised.
    failure: Optional[Failure] = None

    @property
    def bytes(self) -> int:
        """The size of the tensors and the Python state that it holds."""
        held = [*self.inputs, *(variable.value for variable in self.variables or ())]
        held += [tensor for batch in self.batches or () for tensor in batch]
        if self.result is not None:
            held += tf.nest.flatten(self.result.returned, expand_composites=True)
        if self.ops_before is not None:
            held += self.ops_before.tensors()
        return size_of(held) + sum(saved.bytes for _, saved in self.state) + sum(c.bytes for c in self.python_calls)


def may_show(evidence: Evidence, step: int, call: int) -> bool:
    """Whether a call of the evidence's trace, with this step and number, can be the one that it came from."""
    return step == evidence.at_step if evidence.on_call is None else call == evidence.on_call


def named_outputs(returned: Nest) -> list[tuple[str, Nest]]:
    """The leaves of what a function returned, under the names that a report gives them."""
    leaves = functions.leaves_with_paths(returned)
    return [("output" + "".join(f"[{part!r}]" for part in path), leaf) for path, leaf in leaves]


def size_of(values: Iterable[object]) -> int:
    """The bytes of the eager tensors and the arrays among these values. One that appears twice counts once."""
    return sum(map(_bytes_of, {id(value): value for value in values}.values()))


def _bytes_of(value: Nest) -> int:
    if tensors.is_eager(value):
        if value.dtype != tf.string:
            return tensors.byte_size(value)
        value = tensors.host_view(value)
    if not is_a(value, np.ndarray):
        return 0
    return value.nbytes + (sum(map(sys.getsizeof, value.flat)) if value.dtype == object else 0)


def detached(value: Nest, replacements: Mapping[int, object] = MappingProxyType({}), depth: int = _DEEPEST) -> Nest:
    """Copies a call's arguments, so that they are safe from code that refills its arrays and lists.

    Tensors keep their attributes. `replacements` are by the id of what each replaces.
    """
    if is_a(value, np.ndarray):
        return value.copy()
    if depth and type(value) in (list, tuple):
        return type(value)(detached(item, replacements, depth - 1) for item in value)
    if depth and type(value) is dict:
        return {key: detached(item, replacements, depth - 1) for key, item in value.items()}
    return replacements.get(id(value), value)


def leaves_of(value: Nest, depth: int = _DEEPEST) -> list[object]:
    """What `detached` does not look into."""
    if not depth or type(value) not in (list, tuple, dict):
        return [value]
    items = value.values() if type(value) is dict else value
    return [leaf for item in items for leaf in leaves_of(item, depth - 1)]
