"""Puts twins in place of traced functions, and passes on what comes out of them."""

import functools
import threading
import weakref
from typing import Callable, Optional

from tftrace._capture import graph_facts
from tftrace._capture.graph_facts import GraphFacts
from tftrace._capture.probes import LatePlan, Probes
from tftrace._capture.python_calls import tokens_in
from tftrace._capture.sampling import Sampler
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import BatchReads, Traced
from tftrace._compat import functions, internals, tensors
from tftrace._compat.aliases import AtomicFunction, Tensor
from tftrace._compat.patching import Args, Kwargs
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._graphs.twin import runtime, tripwires
from tftrace._graphs.twin.layout import Layout
from tftrace._log.events import Call


class _ThreadState(threading.local):
    """What the call that is running on this thread has left so far."""

    # The twin's layout, its plan and its extra outputs.
    collected: Optional[tuple[Layout, Optional[LatePlan], list[Tensor]]] = None
    iterations_before = 0


class Tapping:
    """Attaches a twin to each trace at its first call, emits each finished call, and detaches the twins at the end."""

    def __init__(self, timeline: Timeline, sampler: Sampler, probes: Probes) -> None:
        self._timeline, self._sampler, self._probes = timeline, sampler, probes
        self._attached: weakref.WeakSet[AtomicFunction] = weakref.WeakSet()
        self._thread = _ThreadState()

    def prepare(self, traced: Traced) -> None:
        atomic = functions.atomic_of(traced.concrete)
        source = Library(atomic)
        facts = graph_facts.read_graph(source)._replace(python_tokens=tokens_in(traced))
        if traced.concrete and any(library.is_compiled(source.definition(name)) for name in source.names()):
            arguments = functions.without_captures(traced.concrete, traced.concrete.inputs)
            facts = facts._replace(compiles_for_each_shape=not all(each.shape.is_fully_defined() for each in arguments))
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
        collect = functools.partial(self._collect, twin.layout, self._probes.plan(twin.layout))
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
        """Under a tape, a call runs another function made from the same graph."""
        self._attach(atomic, Library(atomic), functions.graph_name(atomic))

    def _collect(self, shape: Layout, plan: Optional[LatePlan], outputs: list[Tensor]) -> None:
        if self._timeline.thread.call is not None:
            self._thread.collected = shape, plan, outputs

    def before_call(self, traced: Traced) -> None:
        """Not needed before a routine call."""
        self._thread.collected = None
        if traced.graph.untapped and traced.graph.counted_by:
            self._thread.iterations_before = _iterations(traced.graph)

    def after_call(self, traced: Traced, seconds: float, batches: BatchReads, routine: bool) -> None:
        """Emits the call and then what came out of it, now or later."""
        thread, trace = self._thread, traced.event
        collected, thread.collected = thread.collected, None
        if collected:
            shape, plan, outputs = collected
            is_foreseen = plan is not None and (plan.updates is not None or routine)
            if plan and is_foreseen and self._sampler.may_put_off(routine, seconds, outputs[0], plan.questions):
                self._put_off(traced, seconds, plan, outputs, batches)
                if not routine:
                    self._sampler.plan_routine(traced)
                return
        self._timeline.emit(Call(trace.function, trace.id, False, seconds))
        if not routine and not traced.graph.taps:
            self._sampler.plan_routine(traced)
        if collected:
            before = self._timeline.step
            self._probes.deliver(shape, outputs, batches)
            if plan and plan.updates is None:
                self._sampler.note_steps(traced, self._timeline.step - before)
                if traced.usage.is_steady and not any(wants_tensors() for wants_tensors in plan.questions):
                    self._sampler.plan_routine(traced)
        if traced.graph.untapped and traced.graph.taps:
            steps = _iterations(traced.graph) - thread.iterations_before if traced.graph.counted_by else 1
            self._probes.deliver_without_values(traced.graph.taps * steps)

    def _put_off(
        self, traced: Traced, seconds: float, plan: LatePlan, outputs: list[Tensor], batches: BatchReads
    ) -> None:
        schedule, updates = self._sampler.schedule, plan.updates or traced.usage.steps
        held, size = plan.held, traced.usage.read_bytes + traced.usage.argument_bytes
        if schedule.wants_rows():
            held, size = plan.held_with_samples, size + updates * schedule.sample_bytes
        self._timeline.later(
            updates, size, self._probes.deliver_late, traced.event, seconds, plan, outputs[:held], batches
        )

    def after_end_of_data(self, traced: Traced) -> None:
        """Such a call gives no outputs, and the optimizer's count may have run ahead of the steps that it took."""
        twin = runtime.attached_twin(functions.atomic_of(traced.concrete))
        plan = self._probes.plan(twin.layout) if twin else None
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
