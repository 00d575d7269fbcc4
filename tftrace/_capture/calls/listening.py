"""How a feature of the recording listens to the calls of a graph."""

from collections.abc import Iterable
from typing import Callable, NamedTuple, Optional, Protocol

from tftrace._capture.traced import BatchReads, Inputs, KeptCall, Traced
from tftrace._compat.aliases import Arguments, Nest
from tftrace._log.events import Failure
from tftrace._witness.calls import PythonCall


class RunningCall:
    """One call of a graph, from just before it runs until it has ended. Its listeners fill it in."""

    # Every step makes one of these, so a field that is seldom set has its default on the class.
    started = seconds = 0.0
    result: Nest = None
    has_raised = False
    # Set where the graph had started before it raised.
    failure: Optional[Failure] = None
    # Set where the call is kept as a witness.
    kept: Optional[KeptCall] = None
    # Set where the call is part of a whole step that is being collected.
    is_in_step = False
    # What ends the record of an inference that the call belongs to.
    end_inference: Optional[Callable[["RunningCall"], None]] = None

    def __init__(self, traced: Traced, arguments: Optional[Arguments], inputs: Inputs, is_routine: bool) -> None:
        self.traced = traced
        # As the user passed them, where the call came through a tf.function.
        self.arguments = arguments
        self.inputs = inputs
        self.is_routine = is_routine
        self.batches: BatchReads = []
        self.python_calls: list[PythonCall] = []


Note = Callable[[RunningCall], None]


class Listener(NamedTuple):
    """What a feature wants to be told of the calls of one trace."""

    # The call has no number yet, so the events of this note describe the state before it.
    before: Optional[Note] = None
    on_start: Optional[Note] = None
    on_return: Optional[Note] = None
    on_error: Optional[Callable[[RunningCall, Exception], None]] = None
    # Most calls are routine, and each listener that hears them slows every step.
    hears_routine_calls: bool = True


class Feature(Protocol):
    """A part of the recording that listens to calls."""

    def listeners_for(self, traced: Traced) -> Iterable[Listener]:
        """Gives the feature's listeners for one trace, at its first call. They must not hold on to the trace."""


class Audience:
    """The notes of several listeners, in the order in which they are made. The last to start is the first to end."""

    def __init__(self, listeners: list[Listener]) -> None:
        self.before = [each.before for each in listeners if each.before]
        self.on_start = [each.on_start for each in listeners if each.on_start]
        self.on_return = [each.on_return for each in reversed(listeners) if each.on_return]
        self.on_error = [each.on_error for each in reversed(listeners) if each.on_error]
