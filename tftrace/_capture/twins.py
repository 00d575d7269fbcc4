"""Puts twins in place of traced functions, and passes on what comes out of them."""

import functools
import threading
import weakref
from typing import Any, Callable, Optional

from tftrace._capture.probes import Plan, Probes
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Traced
from tftrace._capture.updates import UpdateSite
from tftrace._compat import functions, internals, tensors
from tftrace._graphs import layout, library, runtime, taps
from tftrace._graphs.layout import Layout
from tftrace._graphs.library import Library
from tftrace._log.events import Call
from tftrace._witness.gradients import GradientTap

_SHORT_SECONDS = 0.05


class _ThreadState(threading.local):
    outputs: Optional[tuple[Layout, Any, list[Any]]] = None
    iterations = 0


class Twins:
    def __init__(self, timeline: Timeline, probes: Probes) -> None:
        self._timeline, self._probes = timeline, probes
        self._attached: weakref.WeakSet[Any] = weakref.WeakSet()
        self._thread = _ThreadState()

    def prepare(self, traced: Traced) -> None:
        atomic = functions.atomic_of(traced.concrete)
        source = Library(atomic)
        placed = [tap for graph in source.graphs() for tap in taps.taps_of(graph)]
        kinds = {node.op for _, node in source.nodes()}
        traced.takes_gradients = any(isinstance(tap.receiver, GradientTap) for tap in placed)
        traced.updates_variables = any(kind.startswith(("Assign", "ResourceApply", "ResourceSc")) for kind in kinds)
        traced.reads_iterator = not kinds.isdisjoint(library.ITERATOR_READS)
        name = traced.event.function
        traced.taps, traced.untapped = placed, True
        called = [ref.name for _, node in source.nodes() for ref in library.callee_refs(node)]
        if kinds & {*library.LOOPS, *library.BRANCHES, "ReduceDataset"} or len(called) > len(set(called)):
            sites = [tap.receiver for tap in placed if isinstance(tap.receiver, UpdateSite)]
            traced.counted_by = next((site for site in sites if site.counter), None)
        if not self._timeline.options.taps:
            if placed:
                self._timeline.unchecked(f"values inside {name}", "taps=False keeps gradients and losses in the graph")
        elif not traced.event.observed and not runtime.attached_twin(atomic) and runtime.draws_randomly(source):
            reason = "it draws random numbers and may have run before the block, so a tap would restart its streams"
            self._timeline.unchecked(f"values inside {name}", reason)
        elif traced.replayable or placed:
            self._attach(atomic, source, name)
            traced.untapped = False

    def _attach(self, atomic: Any, source: Library, name: str) -> None:
        twin = runtime.attached_twin(atomic) or runtime.attach_twin(atomic, source)
        reached = set(twin.layout.taps()) if twin else set()
        if any(tap not in reached for graph in source.graphs() for tap in taps.taps_of(graph)):
            reason = "some lie in a function that an op calls by itself, such as one of Dataset.map or Dataset.reduce"
            self._timeline.unchecked(f"values inside {name}", reason)
        if twin is None:
            return
        if twin.withheld:
            self._timeline.unchecked(f"values inside {name}", "a tensor in XLA control flow needs a static shape")
        twin.listener = functools.partial(self._collect, twin.layout, self._probes.plan(twin.layout))
        self._attached.add(atomic)

    def on_define(self, wrapped: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        atomic = wrapped(*args, **kwargs)
        if self._timeline.options.taps and functions.is_tape_forward(atomic) and internals.executing_eagerly():
            self._timeline.safely(self._attach_forward, atomic)
        return atomic

    def _attach_forward(self, atomic: Any) -> None:
        """Under a tape, a call runs another function made from the same graph."""
        self._attach(atomic, Library(atomic), atomic.graph.name)

    def _collect(self, shape: Layout, plan: Optional[Plan], outputs: list[Any]) -> None:
        if self._timeline.thread.call is not None:
            self._thread.outputs = shape, plan, outputs

    def before_call(self, traced: Traced) -> None:
        self._thread.outputs = None
        if traced.untapped and traced.counted_by:
            self._thread.iterations = _count(traced.counted_by)

    def after_call(self, traced: Traced, seconds: float, batches: list[Any], routine: bool) -> bool:
        """Emits the call, and then what came out of it. Returns whether that was put off."""
        timeline, thread = self._timeline, self._thread
        collected, thread.outputs = thread.outputs, None
        if collected and collected[1]:
            _, plan, outputs = collected
            # A stream must be at most a second behind, whatever the program does next.
            is_short = seconds < _SHORT_SECONDS and not timeline.stream
            can_wait = is_short or not tensors.on_host(outputs[0])
            if can_wait and (routine or not any(ask() for ask in plan.questions)):
                timeline.later(plan.updates, self._emit_late, traced, seconds, plan, outputs[: plan.held], batches)
                return True
        timeline.emit(Call(traced.event.function, traced.event.id, False, seconds))
        if collected:
            self._probes.deliver(collected[0], collected[2], batches)
        if traced.untapped:
            steps = _count(traced.counted_by) - thread.iterations if traced.counted_by else 1
            for tap in traced.taps * steps:
                self._probes.handlers[type(tap.receiver)].receive(tap.receiver, None, layout.nothing)
        return False

    def after_end_of_data(self, traced: Traced) -> None:
        """Such a call gives no outputs, and the optimizer's count may have run ahead of the steps that it took."""
        twin = runtime.attached_twin(functions.atomic_of(traced.concrete))
        plan = twin and self._probes.plan(twin.layout)
        if traced.counted_by and not (plan and plan.updates == 1):
            reason = "a call ran out of data, and any steps that it took before are not recorded or counted"
            self._timeline.unchecked(traced.event.function, reason)

    def _emit_late(self, traced: Traced, seconds: float, plan: Plan, outputs: list[Any], batches: list[Any]) -> None:
        self._timeline.emit(Call(traced.event.function, traced.event.id, False, seconds))
        self._probes.deliver_numbers(plan, outputs, batches)

    def detach_all(self) -> None:
        for atomic in list(self._attached):
            twin = runtime.attached_twin(atomic)
            if twin:
                twin.detach(atomic)


def _count(site: Any) -> int:
    part = tensors.components(site.counter())[0]
    return int(tensors.host_view(tensors.read(part.handle, part.dtype)))
