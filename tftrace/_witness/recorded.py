"""The whole input of a replay."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Optional, Union

from tftrace._compat.aliases import Tensor, TensorKey, Variable
from tftrace._witness.calls import Batch, PythonCall, VariableValue, size_of
from tftrace._witness.gradients import CustomGradient, EagerStep
from tftrace._witness.steps import Steps
from tftrace._witness.traces import TraceFacts


class RunUpCall(NamedTuple):
    """One call of a run-up. It starts from the variables that the call before it left."""

    trace: TraceFacts
    step: int
    inputs: tuple[Union[Tensor, Variable], ...]
    batches: tuple[Batch, ...]
    python_calls: tuple[PythonCall, ...]


@dataclass(frozen=True, eq=False)
class RunUp:
    """A snapshot of the variables, and every call from there to the first value that was not finite."""

    variables: tuple[VariableValue, ...]
    calls: tuple[RunUpCall, ...]
    non_finite_step: int

    @property
    def bytes(self) -> int:
        held = [variable.value for variable in self.variables]
        for call in self.calls:
            held += [*call.inputs, *(tensor for batch in call.batches for tensor in batch)]
        return size_of(held)


@dataclass(frozen=True, eq=False)
class Recorded:
    """Everything that a recording has kept for replay, as it was when an explanation was asked for."""

    # In the order in which they were made.
    traces: tuple[TraceFacts, ...]
    # Calls that raised before any graph ran, each with one witness.
    refused: tuple[TraceFacts, ...]
    run_up: Optional[RunUp]
    first_eager_steps: tuple[EagerStep, ...]
    non_finite_eager_steps: tuple[EagerStep, ...]
    custom_gradients: tuple[CustomGradient, ...]
    # By the key of each variable's handle, its name among the sources of a gradient.
    variable_names: Mapping[TensorKey, str]
    # (file, name) of every Python function that any trace ran.
    traced_functions: frozenset[tuple[str, str]]
    # What a replay may add to the memory in use, besides two copies of a function's variables.
    memory_bytes: int
    steps: Steps = field(default_factory=dict)

    @property
    def bytes(self) -> int:
        steps = dict.fromkeys((*self.first_eager_steps, *self.non_finite_eager_steps))
        total = sum(trace.bytes for trace in (*self.traces, *self.refused)) + sum(step.bytes for step in steps)
        return total + (self.run_up.bytes if self.run_up else 0)
