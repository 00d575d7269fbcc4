"""A whole step of a run, as one graph: its eager ops and its calls of traced functions alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Callable

from tftrace._compat.aliases import Tensor, TensorKey
from tftrace._graphs.library import Library
from tftrace._witness.calls import Batch, PythonCall, VariableValue
from tftrace._witness.gradients import GraphGradient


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
