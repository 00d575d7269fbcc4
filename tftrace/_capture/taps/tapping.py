"""Puts twins in place of traced functions, and passes on what comes out of them."""

import functools
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Callable, NamedTuple, Optional

import tensorflow as tf

from tftrace._capture import graph_facts
from tftrace._capture.calls.listening import Listener, RunningCall
from tftrace._capture.graph_facts import GraphFacts
from tftrace._capture.sampling import Sampler
from tftrace._capture.taps.handlers import Handler
from tftrace._capture.taps.updates import UpdateSite
from tftrace._capture.timeline import Stamp, Timeline
from tftrace._capture.traced import BatchReads, Traced
from tftrace._compat import functions, internals, tensors
from tftrace._compat.aliases import AtomicFunction, Tensor
from tftrace._compat.patching import Args, Kwargs
from tftrace._graphs.library import Library
from tftrace._graphs.twin import layout, runtime, tripwires
from tftrace._graphs.twin.draft import BatchRead
from tftrace._graphs.twin.layout import Firing, Layout
from tftrace._graphs.twin.taps import BATCHES, SAMPLES, Tap
from tftrace._log.events import Call, Trace


class _LatePlan(NamedTuple):
    """What it takes to read a twin's outputs later."""

    # How many updates a call makes. None where a loop or a branch decides that.
    updates: Optional[int]
    # Each says whether a handler wants this step's tensors, which cannot wait.
    questions: Sequence[Callable[[], bool]]
    # How many outputs to hold: the numbers and the batches.
    held: int
    # The same, where the samples are wanted too.
    held_with_samples: int


class Delivery:
    """Hands what came out of a twin to the handlers of its taps, each picked by the type of the tap's receiver."""

    def __init__(self, timeline: Timeline, handlers: Mapping[type, Handler[Any]]) -> None:
        self._timeline = timeline
        self._handlers = handlers

    def deliver(self, shape: Layout, outputs: list[Tensor], batches: BatchReads) -> None:
        """Reads a twin's extra outputs now, and adds what it read from iterators to `batches`."""
        self._hand_on(layout.firings(shape, outputs), batches, None)

    def deliver_late(
        self, stamp: Stamp, trace: Trace, seconds: float, shape: Layout, outputs: list[Tensor], batches: BatchReads
    ) -> int:
        """Emits a call that was put off, and then its numbers. Returns how many updates it made."""
        self._timeline.emit(Call(trace.function, trace.id, False, seconds), stamp)
        return self._hand_on(layout.firings(shape, outputs), batches, stamp)

    def deliver_without_values(self, taps: Iterable[Tap]) -> None:
        self._hand_on([(tap, None, layout.nothing) for tap in taps], [], None)

    def _hand_on(self, firings: list[Firing], batches: BatchReads, stamp: Optional[Stamp]) -> int:
        updates, follows_update = 0, False
        for tap, numbers, opener in firings:
            receiver = tap.receiver
            if type(receiver) is BatchRead:
                batches.append((receiver, opener))
                continue
            if stamp and follows_update:
                stamp = stamp._replace(step=stamp.step + 1)
            self._handlers[type(receiver)].receive(receiver, numbers, opener, stamp)
            follows_update = type(receiver) is UpdateSite
            updates += follows_update
        return updates

    def plan(self, shape: Layout) -> Optional[_LatePlan]:
        """Plans the late reading of a twin. None where its calls take no step, and so are read at once."""
        placed = list(shape.taps())
        updates = sum(type(tap.receiver) is UpdateSite for tap in placed)
        if not updates:
            return None
        askers = {type(tap.receiver): tap.receiver for tap in placed if tap.tensors}
        questions = [functools.partial(self._handlers[kind].wants_tensors, asker) for kind, asker in askers.items()]
        held = 1 + shape.width(BATCHES)
        return _LatePlan(updates if shape.is_straight() else None, questions, held, held + shape.width(SAMPLES))


class _ThreadState(threading.local):
    """What the call that is running on this thread has left so far."""

    # The twin's layout, its plan and its extra outputs.
    collected: Optional[tuple[Layout, Optional[_LatePlan], list[Tensor]]] = None
    iterations_before = 0


class Tapping:
    """Attaches a twin to each trace at its first call, emits each finished call, and detaches the twins at the end."""

    def __init__(self, timeline: Timeline, sampler: Sampler, delivery: Delivery) -> None:
        self._timeline, self._sampler, self._delivery = timeline, sampler, delivery
        self._attached: weakref.WeakSet[AtomicFunction] = weakref.WeakSet()
        self._thread = _ThreadState()

    def prepare(self, traced: Traced) -> None:
        atomic = functions.atomic_of(traced.concrete)
        source = Library(atomic)
        graph_facts.drop_inner_derivatives(source)
        facts = graph_facts.read_graph(traced.concrete, source)
        if traced.replayable and self._timeline.options.taps:
            facts = facts._replace(has_tripwires=tripwires.place_in(source))
        if self._timeline.safely(self._attach_if_harmless, traced, facts, atomic, source):
            facts = facts._replace(untapped=False)
        traced.graph = facts

    def _attach_if_harmless(self, traced: Traced, facts: GraphFacts, atomic: AtomicFunction, source: Library) -> bool:
        name = traced.event.function
        if not self._timeline.options.taps:
            if facts.taps:
                self._note_unseen(name, "taps=False keeps gradients and losses in the graph")
            return False
        may_have_run = not traced.event.observed and not runtime.attached_twin(atomic)
        if may_have_run and runtime.draws_randomly(source):
            reason = "it draws random numbers and may have run before the block, so a tap would restart its streams"
            self._note_unseen(name, reason)
            return False
        if not traced.replayable and not facts.taps:
            return False
        if any(functions.is_in_cluster(node) for _, node in source.nodes()):
            self._note_unseen(name, "no tap can lead out of an XLA or TPU cluster")
            return False
        return self._attach(atomic, source, name, weakref.ref(traced))

    def _attach(
        self, atomic: AtomicFunction, source: Library, name: str, traced: Callable[[], Optional[Traced]] = lambda: None
    ) -> bool:
        loop_bytes = self._timeline.ledger.loop_rounds.limit
        twin = runtime.attached_twin(atomic) or runtime.attach_twin(atomic, source, loop_bytes)
        reached = set(twin.layout.taps()) if twin else set()
        if not reached.issuperset(graph_facts.taps_in(source)) and not (twin and twin.withheld):
            reason = "some lie in a function that is left out or that an op calls by itself, as that of Dataset.map is"
            self._note_unseen(name, reason)
        if twin is None:
            return True
        for reason in twin.withheld:
            self._note_unseen(name, reason)
        collect = functools.partial(self._collect, twin.layout, self._delivery.plan(twin.layout))
        twin.listen(collect, functools.partial(self._fall_back, name, traced))
        self._attached.add(atomic)
        return not twin.has_failed

    def _fall_back(self, name: str, reference: Callable[[], Optional[Traced]], failure: str) -> None:
        self._note_unseen(name, f"its copy with taps raised {failure}, so the graph itself runs")
        traced = reference()
        if traced is not None:
            traced.graph = traced.graph._replace(untapped=True)
            traced.usage.routine_until_call = 0

    def _note_unseen(self, function: str, reason: str) -> None:
        self._timeline.unchecked(f"values inside {function}", reason)

    def on_define(
        self, wrapped: Callable[..., AtomicFunction], _: object, args: Args, kwargs: Kwargs
    ) -> AtomicFunction:
        atomic = wrapped(*args, **kwargs)
        if self._timeline.options.taps and functions.is_tape_forward(atomic) and internals.executing_eagerly():
            self._timeline.safely(self._attach_forward, atomic)
        return atomic

    def _attach_forward(self, atomic: AtomicFunction) -> None:
        """Attaches a twin to the function that a call runs under a tape, which is made from the same graph."""
        self._attach(atomic, Library(atomic), functions.graph_name(atomic))

    def _collect(self, shape: Layout, plan: Optional[_LatePlan], outputs: list[Tensor]) -> None:
        if self._timeline.thread.call is not None:
            self._thread.collected = shape, plan, outputs

    def listeners_for(self, traced: Traced) -> Iterator[Listener]:
        yield Listener(on_start=self._note_start, hears_routine_calls=False)
        yield Listener(on_return=self._emit_call, on_error=self._note_end_of_data)

    def _note_start(self, call: RunningCall) -> None:
        graph = call.traced.graph
        self._thread.collected = None
        if graph.untapped and graph.counted_by:
            self._thread.iterations_before = _iterations(graph)

    def _emit_call(self, call: RunningCall) -> None:
        """Emits the call and then what came out of it, now or later."""
        thread = self._thread
        collected, thread.collected = thread.collected, None
        if collected is None:
            self._emit_without_outputs(call)
            return
        shape, plan, outputs = collected
        if plan is None or not self._may_put_off(call, plan, outputs[0]):
            self._emit_now(call, shape, plan, outputs)
            return
        traced, usage, schedule = call.traced, call.traced.usage, self._sampler.schedule
        updates, held, size = plan.updates or usage.steps, plan.held, usage.read_bytes + usage.argument_bytes
        if schedule.wants_rows():
            held, size = plan.held_with_samples, size + updates * schedule.sample_bytes
        deliver = self._delivery.deliver_late
        self._timeline.later(updates, size, deliver, traced.event, call.seconds, shape, outputs[:held], call.batches)
        if not call.is_routine:
            self._sampler.plan_routine(traced)

    def _may_put_off(self, call: RunningCall, plan: _LatePlan, numbers: Tensor) -> bool:
        knows_its_steps = plan.updates is not None or call.is_routine
        return knows_its_steps and self._sampler.may_put_off(call.is_routine, call.seconds, numbers, plan.questions)

    def _emit_now(self, call: RunningCall, shape: Layout, plan: Optional[_LatePlan], outputs: list[Tensor]) -> None:
        traced = call.traced
        self._emit_call_event(call)
        before = self._timeline.step
        self._delivery.deliver(shape, outputs, call.batches)
        if plan is None:
            return
        if plan.updates is None:
            self._sampler.note_steps(traced, self._timeline.step - before)
        elif call.is_routine:
            return
        knows_its_steps = plan.updates is not None or traced.usage.is_steady
        if knows_its_steps and not any(wants_tensors() for wants_tensors in plan.questions):
            self._sampler.plan_routine(traced)

    def _emit_without_outputs(self, call: RunningCall) -> None:
        graph = call.traced.graph
        self._emit_call_event(call)
        if graph.untapped and graph.taps:
            steps = _iterations(graph) - self._thread.iterations_before if graph.counted_by else 1
            self._delivery.deliver_without_values(graph.taps * steps)

    def _emit_call_event(self, call: RunningCall) -> None:
        traced = call.traced
        self._timeline.emit(Call(traced.event.function, traced.event.id, False, call.seconds))
        if not call.is_routine and not traced.graph.taps:
            self._sampler.plan_routine(traced)

    def _note_end_of_data(self, call: RunningCall, error: Exception) -> None:
        """Notes the gap that a call leaves when it runs out of data, since it then gives no outputs."""
        if not isinstance(error, tf.errors.OutOfRangeError):
            return
        traced = call.traced
        twin = runtime.attached_twin(functions.atomic_of(traced.concrete))
        plan = self._delivery.plan(twin.layout) if twin else None
        takes_one_step = plan is not None and plan.updates == 1
        if traced.graph.counted_by and not takes_one_step:
            reason = "a call ran out of data, and any steps that it took before are not recorded or counted"
            self._timeline.unchecked(traced.event.function, reason)

    def detach_all(self) -> None:
        for atomic in list(self._attached):
            twin = runtime.attached_twin(atomic)
            if twin:
                twin.detach(atomic)


def _iterations(graph: GraphFacts) -> int:
    part = tensors.components(graph.step_counter())[0]
    return int(tensors.host_view(tensors.read(part.handle, part.dtype)))
