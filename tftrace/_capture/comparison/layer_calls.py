"""Notes the layers that run under a tape, with their training flags."""

import sys
import threading
import weakref
from typing import Any, Callable, Optional

from tftrace._capture.eager_ops import EagerOps
from tftrace._capture.gradients import GradientCall
from tftrace._capture.timeline import Timeline
from tftrace._compat import functions, internals, training
from tftrace._state import places
from tftrace._state.places import Spot

_MOST_CALLS = 20_000


class Called:
    __slots__ = ("flag", "given", "graph", "inputs", "layer", "outputs", "parent", "positions", "spot")

    def __init__(self, layer: Any, parent: Optional["Called"]) -> None:
        self.layer, self.parent = layer, parent
        self.flag: Optional[bool] = parent.flag if parent else None
        self.given: bool = parent.given if parent else False
        self.spot: Optional[Spot] = parent.spot if parent else None
        # None for an eager call.
        self.graph: Any = None
        self.inputs: Any = None
        self.outputs: Any = None
        # By the id of each enclosing graph or eager tape, how many ops it held at the time.
        self.positions: dict[int, int] = parent.positions if parent else {}


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.calls: list[Called] = []
        self.current: Optional[Called] = None
        self.stretch: Callable[[], Any] = lambda: None


class LayerCalls:
    def __init__(self, timeline: Timeline, eager_ops: EagerOps) -> None:
        self._timeline, self._ops = timeline, eager_ops.thread
        self._thread = _ThreadState()

    def on_call(self, wrapped: Callable[..., Any], layer: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        eager = internals.executing_eagerly()
        if eager and not self._ops.open_tapes:
            return wrapped(*args, **kwargs)
        call = self._timeline.safely(self._enter, layer, args, kwargs, eager)
        if call is None:
            return wrapped(*args, **kwargs)
        try:
            outputs = call.outputs = wrapped(*args, **kwargs)
        finally:
            self._thread.current = call.parent
        return outputs

    def _enter(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], eager: bool) -> Optional[Called]:
        thread = self._thread
        call = Called(layer, thread.current)
        if not eager:
            call.graph = internals.default_graph()
        if call.parent is None:
            if training.is_metric(layer):
                return None
            call.inputs = args or [value for name, value in kwargs.items() if name != "training"]
            self._place(call)
        if len(thread.calls) >= _MOST_CALLS:
            return None
        flag, parameter = kwargs.get("training"), training.training_parameter(layer.__class__)
        if parameter and len(args) > parameter[0]:
            flag = args[parameter[0]]
        if call.parent is None or (isinstance(flag, int) and bool(flag) != bool(call.flag)):
            call.spot = places.user_spot(places.stack(sys._getframe(3)))
            call.given = flag is not None
        if flag is None and call.flag is None and parameter:
            flag = parameter[1]
        if isinstance(flag, int):
            call.flag = bool(flag)
        thread.calls.append(call)
        thread.current = call
        return call

    def _place(self, call: Called) -> None:
        graph, stretch, thread = call.graph, self._ops.stretch, self._thread
        while isinstance(graph, internals.FuncGraph):
            call.positions[id(graph)] = functions.last_position(graph) + 1
            graph = graph.outer_graph
        if self._ops.open_tapes and stretch is not None:
            if thread.stretch() is not stretch:
                thread.calls, thread.stretch = [], weakref.ref(stretch)
            call.positions[id(stretch.entries)] = len(stretch.entries)

    def under(self, taken: GradientCall) -> list[Called]:
        """The calls made while the tape was recording."""
        span = taken.span
        if span is None:
            return []
        where = id(span.entries if internals.executing_eagerly() else internals.default_graph())
        return [call for call in self._thread.calls if span.start <= call.positions.get(where, -1) <= span.stop]

    def forget(self) -> None:
        """Lets go of the graphs or activations of a finished pass."""
        if not self._ops.open_tapes:
            self._thread.calls = []
