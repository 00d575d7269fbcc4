"""What a recording keeps about one trace, besides its event."""

import functools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Callable, Final, NamedTuple, Optional, Union

import numpy as np

from tftrace._capture.comparison.layer_calls import NotedCall
from tftrace._capture.graph_facts import GraphFacts
from tftrace._compat import functions, pipelines, tensors
from tftrace._compat.aliases import Arguments, ConcreteFunction, Function, Nest, Signature, Tensor, Variable
from tftrace._graphs.eager_program import EagerProgram
from tftrace._graphs.twin.draft import BatchRead
from tftrace._graphs.twin.layout import Opener
from tftrace._log.events import Failure, Location, Trace
from tftrace._state.guards import Guard, GuardSet, Route
from tftrace._state.keras_settings import KeptTensor
from tftrace._state.observer import ImpureCall, Write
from tftrace._state.places import Line
from tftrace._witness.calls import Batch, CallResult, Held, PythonCall, Reason, VariableValue
from tftrace._witness.traces import DatasetStage

# What a graph is given in one call, its captures included.
Inputs = list[Union[Tensor, Variable]]
# What a call read from its iterators. The list is filled when the call's outputs are read, which may be later.
BatchReads = list[tuple[BatchRead, Opener]]


@dataclass(eq=False)
class KeptCall:
    """A witness while the recording runs. `Witnesses` makes it, and `handover` freezes it."""

    reason: Reason
    step: int
    call: int
    # As the user passed them, where the call came through a tf.function.
    arguments: Optional[Arguments]
    inputs: Inputs
    # None where they did not fit the budget.
    variables: Optional[tuple[VariableValue, ...]]
    state: tuple[Held, ...]
    bytes: int
    device: str
    # None where no tap saw what the call read from its iterators, or where that did not fit the budget.
    batches: Optional[tuple[Batch, ...]] = None
    python_calls: tuple[PythonCall, ...] = ()
    # The eager ops that led to the call, when a tape outside it was recording.
    ops_before: Optional[EagerProgram] = None
    result: Optional[CallResult] = None
    failure: Optional[Failure] = None


class PythonFacts(NamedTuple):
    """What a function's own Python did while it was traced. An earlier block leaves only its guards."""

    guards: tuple[Guard, ...] = ()
    writes: tuple[Write, ...] = ()
    impurities: tuple[ImpureCall, ...] = ()
    # For each line that was traced inside a loop of the graph, the innermost such loop.
    loops: Mapping[Line, Optional[Location]] = MappingProxyType({})
    user_files: frozenset[str] = frozenset()
    # The Keras models that it used, as they were compiled then.
    models: tuple[Held, ...] = ()
    # For a failed trace: the Keras objects that it began to build, as they were before.
    unbuilt: tuple[Held, ...] = ()
    kept_by_keras: tuple[KeptTensor, ...] = ()
    # The dicts in which Keras 2 objects keep one value for eager code and one for each graph.
    context_caches: tuple[Route, ...] = ()


def python_function_of(function: Optional[Function], stage: Optional[DatasetStage]) -> Optional[Callable[..., Nest]]:
    """What the program gave to tf.function or to tf.data."""
    if stage:
        return pipelines.user_function(stage.function)
    return None if function is None else function.python_function


class UsedVariables(NamedTuple):
    """The variables of a trace, with one part for each replica, and what a snapshot of them is charged."""

    parts: tuple[Variable, ...]
    bytes: int


@dataclass(eq=False)
class Usage:
    """How a trace has been called so far. `Sampler` counts, and `Witnesses` notes the bytes and arrays."""

    calls: int = 0
    # How many calls it had served after the latest that compared whole containers.
    calls_checked_in_full: int = 0
    # The timeline's order at the latest call.
    last_call: int = -1
    # From this call on, the trace is not routine until the sampler plans again.
    routine_until_call: int = 0
    # How many updates its latest call made, and whether the call before that made as many.
    steps: int = 1
    is_steady: bool = False
    # The most that one call is known to have taken from its iterators and from Python.
    read_bytes: int = 0
    # What the arguments of a call take, where they are held until its numbers are read.
    argument_bytes: int = 0
    # The arrays whose memory the NumPy arguments of its kept calls lay in, by id.
    arrays: "weakref.WeakValueDictionary[int, np.ndarray]" = field(default_factory=weakref.WeakValueDictionary)
    is_passed_an_array_again: bool = False


@dataclass(eq=False)
class Traced:
    """One trace, from the end of tracing until the recording lets it go.

    `TraceRecorder` makes it with everything that tracing showed. The parts that follow from calls each
    have one owner. They hang here, and not in their owners' tables, so that a routine call needs one lookup.
    """

    event: Final[Trace]
    # None where tracing failed.
    concrete: Final[Optional[ConcreteFunction]]
    # What it was traced for, which can be looser than the arguments of its first call.
    signature: Final[Optional[Signature]]
    function: Final[Optional[Function]]
    # tf.function holds the instance of a method weakly, and a replay needs it.
    instance: Final[Optional[object]]
    stage: Final[Optional[DatasetStage]]
    replayable: Final[bool]
    python: Final[PythonFacts]
    callees: Final[tuple["Traced", ...]]

    usage: Usage = field(default_factory=Usage)
    # Owned by `Witnesses`.
    kept: list[KeptCall] = field(default_factory=list)
    # For a tf.data function. Owned by `PythonCallRecorder`.
    stage_calls: list[PythonCall] = field(default_factory=list)
    # The layers that were called in its own graph, unless it takes gradients. Set when tracing ends.
    layer_calls: list[NotedCall] = field(default_factory=list)
    # Replaced by `Tapping`: at the first call, and if its twin fails.
    graph: GraphFacts = field(default_factory=GraphFacts)

    @functools.cached_property
    def variables(self) -> UsedVariables:
        """The variables of the trace.

        Reading this keeps them alive, so it is read only for a trace that has been used.
        """
        if self.concrete is None:
            return UsedVariables((), 0)
        wholes = functions.variables_of(self.concrete)
        if self.stage:
            return UsedVariables(tuple(wholes), 0)
        parts = tuple(part for whole in wholes for part in tensors.components(whole))
        return UsedVariables(parts, sum((part.shape.num_elements() or 0) * part.dtype.size for part in parts))

    @functools.cached_property
    def guard_set(self) -> GuardSet:
        return GuardSet(self.all_guards())

    def family(self) -> list["Traced"]:
        """The trace itself and those that it calls."""
        found = [self]
        for member in found:
            found += [callee for callee in member.callees if callee not in found]
        return found

    def all_guards(self) -> list[Guard]:
        return [guard for member in self.family() for guard in member.python.guards]

    def all_writes(self) -> list[Write]:
        return [write for member in self.family() for write in member.python.writes]
