"""What a recording keeps about one trace, besides its event."""

from dataclasses import dataclass, field
from typing import Any, Optional

from tftrace._graphs.draft import BatchRead
from tftrace._graphs.eager_program import EagerProgram
from tftrace._graphs.layout import Opener
from tftrace._log.events import Location, Trace
from tftrace._state.guards import Guard, GuardSet, Route
from tftrace._state.observer import Impurity, Write
from tftrace._state.saved import Saved
from tftrace._witness.calls import Reason


@dataclass(eq=False)
class KeptCall:
    """One call, saved completely enough to run again."""

    reason: Reason
    step: int
    call: int
    # As the user passed them, where the call came through a tf.function.
    arguments: Optional[tuple[tuple[Any, ...], dict[str, Any]]]
    # The tensors that the graph was given, its captures included.
    inputs: list[Any]
    # (handle, value before the call); None where they did not fit the budget.
    variables: Optional[list[tuple[Any, Any]]]
    state: list[tuple[Route, Saved]]
    batches: list[tuple[BatchRead, Opener]] = field(default_factory=list)
    # The eager ops that led to the call, when a tape outside it was recording.
    before: Optional[EagerProgram] = None
    bytes: int = 0


@dataclass(eq=False)
class Traced:
    event: Trace
    # None where tracing failed.
    concrete: Optional[Any]
    function: Optional[Any]
    # tf.function holds the instance of a method weakly, and a replay needs it.
    instance: Optional[Any] = None
    guards: list[Guard] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    impurities: list[Impurity] = field(default_factory=list)
    # (file, line) -> the loop in the graph that the line was traced in, once for all its passes.
    loops: dict[tuple[str, int], Optional[Location]] = field(default_factory=dict)
    callees: list["Traced"] = field(default_factory=list)
    user_files: set[str] = field(default_factory=set)
    # For a tf.data function: its wrapper and the dataset that feeds it.
    stage: Optional[tuple[Any, Any]] = None
    replayable: bool = True
    models: list[tuple[Route, Saved]] = field(default_factory=list)
    # For a failed trace: the state of what it began to build.
    unbuilt: list[tuple[Route, Saved]] = field(default_factory=list)

    calls: int = 0
    # Before this many calls, one needs no more than its guards checked and its numbers read.
    routine_calls: int = 0
    # For a tf.data function: how many iterators have run it.
    passes: int = 0
    last_call: int = -1
    guard_set: Optional[GuardSet] = None
    witnesses: list[KeptCall] = field(default_factory=list)
    variables: list[Any] = field(default_factory=list)
    variable_bytes: int = 0
    updates_variables: bool = False
    taps: list[Any] = field(default_factory=list)
    untapped: bool = False
    # Where a call may take any number of steps: the update whose optimizer counts them.
    counted_by: Optional[Any] = None
    reads_iterator: bool = False
    takes_gradients: bool = False

    def family(self) -> list["Traced"]:
        """This trace and those that it calls."""
        found = [self]
        for member in found:
            found += [callee for callee in member.callees if callee not in found]
        return found

    def owned_guards(self) -> list[tuple["Traced", Guard]]:
        return [(member, guard) for member in self.family() for guard in member.guards]

    def all_writes(self) -> list[Write]:
        return [write for member in self.family() for write in member.writes]

    def all_impurities(self) -> list[Impurity]:
        return [impurity for member in self.family() for impurity in member.impurities]
