"""Holds the whole input of a replay: traces, whole steps and the run-up to a non-finite value."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Callable, NamedTuple, Optional, Union

from tftrace._compat.aliases import Tensor, TensorKey, Variable
from tftrace._graphs.library import Library
from tftrace._witness.calls import Batch, PythonCall, VariableValue, size_of
from tftrace._witness.gradients import CustomGradient, EagerStep, GraphGradient
from tftrace._witness.traces import TraceFacts


@dataclass(frozen=True, eq=False)
class StepWitness:
    """A training step, or a call of a model, that can be run again from any state and without its Python."""

    source: Library
    # By the name of each function, the gradients that it takes.
    gradients: Mapping[str, list[GraphGradient]]
    # The arguments of the root function: data, constants and the handles of variables.
    inputs: tuple[Tensor, ...]
    # Those that are missing did not fit the memory budget, and a replay takes them as they are today.
    variables: tuple[VariableValue, ...]
    batches: tuple[Batch, ...]
    python_calls: tuple[PythonCall, ...]
    # For a call of a model: what it really returned, by name, in the order of the root function's outputs.
    outputs: Mapping[str, Tensor]
    # No size of a batch is written into its ops.
    takes_any_rows: bool
    # Every variable has the value that it had, so a replay must give what the step really gave.
    is_as_it_was: bool
    # For a step that was read from disk: by the key of each handle, the variable's key in the log.
    log_keys: Mapping[TensorKey, int] = field(default_factory=dict)


# By the id of each kept step, what makes its witness.
Steps = Mapping[int, Callable[[], StepWitness]]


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
    """Holds everything that a recording has kept for replay, as it was when an explanation was asked for."""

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
