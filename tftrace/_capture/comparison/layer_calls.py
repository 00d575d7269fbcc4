"""Notes the layers that run in a graph or under a tape, with their training flags."""

import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Callable, Optional

from tftrace._capture.eager_ops import EagerOps, TapeSpan
from tftrace._capture.timeline import Timeline
from tftrace._compat import functions, internals, keras, training
from tftrace._compat.aliases import FuncGraph, Layer, Nest
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._state import places
from tftrace._state.places import Spot

_MOST_CALLS = 20_000


class NotedCall:
    """One call of a layer, kept until its gradient is taken. An inner call inherits its parent's flag."""

    __slots__ = (
        "args",
        "callers",
        "flag",
        "given",
        "graph",
        "kwargs",
        "layer",
        "outputs",
        "parent",
        "positions",
        "spot",
    )

    def __init__(self, layer: Layer, parent: Optional["NotedCall"], args: Args, kwargs: Kwargs) -> None:
        self.layer, self.parent, self.args, self.kwargs = layer, parent, args, kwargs
        self.flag: Optional[bool] = parent.flag if parent else None
        self.given: bool = parent.given if parent else False
        self.spot: Optional[Spot] = parent.spot if parent else None
        # None for an eager call.
        self.graph: Optional[FuncGraph] = None
        self.outputs: Nest = None
        # At a layer's first call from outside any other: the models whose own methods made it.
        self.callers: list[Layer] = []
        # By the id of each enclosing graph or eager tape, how many ops it held at the time.
        self.positions: dict[int, int] = parent.positions if parent else {}
        self._read_flag()

    @property
    def inputs(self) -> Nest:
        return self.args or [value for name, value in self.kwargs.items() if name != "training"]

    @property
    def depth(self) -> int:
        return 0 if self.parent is None else self.parent.depth + 1

    def _read_flag(self) -> None:
        flag = self.kwargs.get("training")
        position, default = training.training_parameter(self.layer.__class__) or (len(self.args), None)
        if len(self.args) > position:
            flag = self.args[position]
        if self.parent is None or (isinstance(flag, int) and bool(flag) != bool(self.flag)):
            self.spot = places.user_spot(places.stack(sys._getframe(3)))
            self.given = flag is not None
        if flag is None and self.flag is None:
            flag = default
        if isinstance(flag, int):
            self.flag = bool(flag)


class _ThreadState(threading.local):
    """One thread's calls, the one that is running, and a weak reference to the eager ops around them."""

    def __init__(self) -> None:
        self.calls: list[NotedCall] = []
        self.current: Optional[NotedCall] = None
        self.recent: Callable[[], object] = lambda: None


class LayerCalls:
    """The hook on each call of a layer in a graph or under an eager tape."""

    def __init__(self, timeline: Timeline, eager_ops: EagerOps) -> None:
        self._timeline, self._ops = timeline, eager_ops.thread
        self._thread = _ThreadState()

    def on_call(self, wrapped: Callable[..., T], layer: Layer, args: Args, kwargs: Kwargs) -> T:
        call = self._timeline.safely(self._enter, layer, args, kwargs, internals.executing_eagerly())
        if call is None:
            return wrapped(*args, **kwargs)
        try:
            outputs = call.outputs = wrapped(*args, **kwargs)
        finally:
            self._thread.current = call.parent
        return outputs

    def _enter(self, layer: Layer, args: Args, kwargs: Kwargs, eager: bool) -> Optional[NotedCall]:
        thread = self._thread
        if thread.current is None and training.is_metric(layer):
            return None
        call = NotedCall(layer, thread.current, args, kwargs)
        if not eager:
            call.graph = internals.default_graph()
        if call.parent is None:
            self._place(call)
            if self._timeline.first_time((NotedCall, id(layer))):
                call.callers = list(layers_on_stack())
        if len(thread.calls) >= _MOST_CALLS:
            return None
        thread.calls.append(call)
        thread.current = call
        return call

    def _place(self, call: NotedCall) -> None:
        graph, recent, thread = call.graph, self._ops.recent, self._thread
        while isinstance(graph, internals.FuncGraph):
            call.positions[id(graph)] = functions.last_position(graph) + 1
            graph = graph.outer_graph
        if self._ops.open_tapes and recent is not None:
            if thread.recent() is not recent:
                thread.calls, thread.recent = [], weakref.ref(recent)
            call.positions[id(recent.entries)] = len(recent.entries)

    def under(self, span: Optional[TapeSpan]) -> list[NotedCall]:
        """The calls that were made while a tape was recording."""
        if span is None:
            return []
        where = id(span.entries if internals.executing_eagerly() else internals.default_graph())
        return [call for call in self._thread.calls if span.start <= call.positions.get(where, -1) <= span.stop]

    def traced_in(self, graph: FuncGraph) -> list[NotedCall]:
        """The finished calls in a function's own graph, and in its branches and loops."""
        finished = (call for call in self._thread.calls if call.outputs is not None)
        return [call for call in finished if call.graph is not None and functions.function_graph(call.graph) is graph]

    def forget(self) -> None:
        """Lets go of the graphs or activations of a finished pass."""
        if not self._ops.open_tapes:
            self._thread.calls = []


def layers_on_stack() -> Iterator[Layer]:
    """The layers whose methods are running.

    A model's own `train_step` or `__call__` may call its parts, and no hook then sees a call of the model.
    """
    frame: Optional[FrameType] = sys._getframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_name != "__init__":
            yield from keras.layers_among([frame.f_locals.get("self")])
        frame = frame.f_back
