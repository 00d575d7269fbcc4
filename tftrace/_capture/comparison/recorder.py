"""Records, for each gradient, what it was computed from: the forward pass, the batch and the weights."""

import copy
import functools
import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Callable, Optional

import numpy as np
import tensorflow as tf

from tftrace._capture.calls.listening import Listener, RunningCall
from tftrace._capture.comparison import description, samples
from tftrace._capture.comparison.chance import ChanceRecorder
from tftrace._capture.comparison.description import Description
from tftrace._capture.comparison.feeds import Feeds
from tftrace._capture.comparison.layer_calls import LayerCalls, NotedCall
from tftrace._capture.comparison.leaves import Array
from tftrace._capture.comparison.origins import Assignments, Origins
from tftrace._capture.comparison.resuming import ResumeRecorder
from tftrace._capture.comparison.steps import StepKeeper
from tftrace._capture.comparison.untracked import UntrackedVariables
from tftrace._capture.eager_ops import EagerOps
from tftrace._capture.sampling import DENSE_OUTPUT_STEPS, Schedule
from tftrace._capture.taps import handlers
from tftrace._capture.taps.gradients import GradientCall
from tftrace._capture.timeline import Stamp, Timeline
from tftrace._capture.traced import Traced
from tftrace._capture.tracing.traces import TraceRecorder
from tftrace._compat import internals, tensors, training
from tftrace._compat.aliases import Variable
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._graphs.twin import taps
from tftrace._graphs.twin.layout import Opener
from tftrace._log import sketches
from tftrace._log.comparison import Batch, Weights
from tftrace._log.events import Location

_MOST_EAGER_DESCRIPTIONS = 24
_MOST_ANNOUNCEMENTS = 256
_MOST_MODELS = 4
_MOST_CALLEES = 8
_WIDEST_PREDICTION = 1 << 14
# A new site this early belongs to the same loop, as a GAN's second gradient does.
_SETTLING_STEPS = 4


@dataclass(frozen=True, eq=False)
class ForwardTap:
    """The receiver of a tap on a forward pass.

    Its tensors are so many inputs, other leaves and predictions, and then a corner of each named layer's output.
    """

    described: Description
    inputs: int
    others: int
    predictions: int
    layers: tuple[str, ...]
    replica: Optional[int]


class ComparisonRecorder:
    """Emits the forward passes, batches and weights by which one recording can later be compared with another."""

    def __init__(
        self,
        timeline: Timeline,
        schedule: Schedule,
        eager_ops: EagerOps,
        origins: Origins,
        assignments: Assignments,
        steps: StepKeeper,
        traces: TraceRecorder,
        resuming: ResumeRecorder,
    ) -> None:
        self._resuming = resuming
        self._timeline, self._traces, self._ops = timeline, traces, eager_ops.thread
        self._origins, self._assignments, self._steps = origins, assignments, steps
        self.layers = LayerCalls(timeline, eager_ops)
        self.chance = ChanceRecorder(timeline, origins)
        self.feeds = Feeds(timeline, origins, self.chance)
        self._untracked = UntrackedVariables(timeline, self._origins)
        self._schedule = schedule
        self._by_signature: dict[object, Description] = {}
        self._by_trace: dict[int, list[Description]] = {}
        self._current: dict[int, Description] = {}
        self._called_under_tape: dict[Traced, None] = {}
        self._announcements = 0
        # No call is put off while these are held, so they take the room of such calls.
        self._first_batches: list[tuple[np.ndarray, bytes]] = []
        self._most_held_bytes = timeline.ledger.unread_calls.limit
        self._first_sample: dict[int, np.ndarray] = {}
        self._last_sample: dict[int, np.ndarray] = {}
        # By line and variables.
        self._models: dict[object, list[tuple[int, weakref.ref[Variable]]]] = {}
        # The last weights are read after the user's function has returned, so the latest models are kept alive.
        self._alive: list[list[Variable]] = []

    def on_gradient(self, gradient: GradientCall) -> None:
        if not any(source.is_variable for source in gradient.site.sources):
            return
        calls = self.layers.under(gradient.span)
        self._timeline.safely(self._untracked.on_gradient, gradient, calls)
        if tf.executing_eagerly():
            self._on_eager_gradient(gradient, calls)
            self._called_under_tape.clear()
        else:
            self._place_tap(gradient, calls, self._describe(gradient, calls))

    def _describe(self, gradient: GradientCall, calls: list[NotedCall]) -> Description:
        tracing = self._traces.current
        callees = tracing.callees if tracing else list(self._called_under_tape)
        graphs = [callee.concrete.graph for callee in callees if callee.concrete and callee.event.user_defined]
        return description.describe(gradient, calls, self._origins, graphs[:_MOST_CALLEES])

    def _on_eager_gradient(self, gradient: GradientCall, calls: list[NotedCall]) -> None:
        site, span = gradient.site, gradient.span
        signature = site.id, span and span.stop - span.start, *[(id(call.layer), call.flag) for call in calls]
        described = self._by_signature.get(signature)
        if described is None and len(self._by_signature) < _MOST_EAGER_DESCRIPTIONS:
            described = self._by_signature[signature] = self._describe(gradient, calls)
            earlier = self._current.get(site.id)
            if earlier is not None and not calls:
                # The layers are inside a tf.function, and were seen only while it was traced.
                described.variables, described.event.variables = earlier.variables, earlier.event.variables
                described.event.layers = earlier.event.layers
        if described is not None:
            if self._current.get(site.id) is not described:
                self.feeds.note_hints(is_at_a_gradient=True)
            self._before_gradients([described], site.location, not site.replica)
            if self._schedule.wants_batch():
                tap, kept = self._choose(gradient, calls, described)
                plain = len(kept) - len(tap.layers)
                self._emit_batch(tap, [*map(samples.on_host, kept[:plain]), *map(samples.corner_of, kept[plain:])])
        self._timeline.safely(self._steps.on_eager_gradient, gradient)
        self._schedule.gradients += not site.replica
        if not self._timeline.step:
            # No optimizer will say that the step is over.
            self._steps.look_ahead()

    def _choose(
        self, gradient: GradientCall, calls: list[NotedCall], described: Description
    ) -> tuple[ForwardTap, list[Array]]:
        inputs = description.inputs_at(calls, described.inputs)
        others = description.outside_tensors(gradient, described, inputs)
        predictions = description.predictions_at(calls, described.predictions)
        layers = [calls[index] for index in described.fingerprinted]
        if not tf.executing_eagerly():
            inputs = list(filter(tensors.is_local, inputs))
            if any((output.shape[1:].num_elements() or 0) > _WIDEST_PREDICTION for output in predictions):
                predictions = []
            # Taking out a tensor with a single reader, or any from inside XLA, could keep ops from being fused.
            compiled = training.compiles(internals.default_graph())
            layers = [c for c in layers if not compiled and tensors.is_local(c.outputs) and c.outputs.consumers()[1:]]
        names = tuple(call.layer.name for call in layers)
        tap = ForwardTap(described, len(inputs), len(others), len(predictions), names, gradient.site.replica)
        return tap, [*inputs, *others, *predictions, *(call.outputs for call in layers)]

    def _place_tap(self, gradient: GradientCall, calls: list[NotedCall], described: Description) -> None:
        tap, kept = self._choose(gradient, calls, described)
        plain = len(kept) - len(tap.layers)
        corners = [taps.Corner(output, samples.CORNER_WIDTH) for output in kept[plain:]]
        handlers.take(self._timeline, self, tap, [], [*kept[:plain], *corners])

    def on_fresh_start(self, wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        """Asks for the weights after a call that may have put them back at their first values."""
        self._schedule.ask_for_weights()
        self._timeline.safely(self._steps.end_if_updated)
        return wrapped(*args, **kwargs)

    def listeners_for(self, traced: Traced) -> Iterator[Listener]:
        if traced.graph.takes_gradients:
            yield Listener(
                before=functools.partial(self._timeline.safely, self._before_graph), hears_routine_calls=False
            )
        else:
            yield Listener(before=self._note_call_under_tape)

    def _note_call_under_tape(self, call: RunningCall) -> None:
        if self._ops.open_tapes:
            self._called_under_tape[call.traced] = None

    def _before_graph(self, call: RunningCall) -> None:
        traced = call.traced
        self._untracked.note_first_values()
        if traced.event.id not in self._by_trace:
            self.feeds.note_hints()
            placed = [tap.receiver for tap in traced.graph.taps]
            self._by_trace[traced.event.id] = [tap.described for tap in placed if isinstance(tap, ForwardTap)]
        self._before_gradients(self._by_trace[traced.event.id], traced.event.definition, True)
        self._resuming.before_graph(traced)

    def _before_gradients(self, descriptions: list[Description], line: Optional[Location], may_sample: bool) -> None:
        fresh = False
        for described in descriptions:
            if self._current.get(described.event.site) is not described and self._announcements < _MOST_ANNOUNCEMENTS:
                fresh = self._announce(described, line) or fresh
        if fresh and self._schedule.step >= _SETTLING_STEPS:
            self._schedule.restart()
            self._steps.restart()
        if (may_sample and self._schedule.weights_are_due()) or fresh:
            self._emit_weights()

    def _announce(self, described: Description, line: Optional[Location]) -> bool:
        """Whether this is other training than any seen so far."""
        event = described.event
        self._announcements += 1
        self._current[event.site] = described
        self._timeline.emit(copy.copy(event))
        model = line, tuple(info.key for info in event.variables)
        if model in self._models:
            return False
        self._models[model] = [(info.key, reference) for info, reference in zip(event.variables, described.variables)]
        alive = [variable for reference in described.variables if (variable := reference()) is not None]
        most = self._timeline.ledger.earlier_models.limit // _MOST_MODELS
        self._alive = [*(held for held in self._alive[1 - _MOST_MODELS :] if _bytes_of(held) <= most), alive]
        if len(self._models) > _MOST_MODELS:
            del self._models[next(iter(self._models))]
        return True

    def _emit_weights(self) -> None:
        variables = {key: reference() for model in self._models.values() for key, reference in model}
        summaries = {key: samples.summary_of(variable) for key, variable in variables.items() if variable is not None}
        found = {key: summary[0] for key, summary in summaries.items() if summary is not None}
        if found:
            self._note_return_to_start(found)
            self._timeline.emit(Weights(found, self._assignments.take()))
            self._schedule.spend(sum(sketch.nbytes + 200 for sketch in found.values()))

    def _note_return_to_start(self, sample: dict[int, np.ndarray]) -> None:
        """What follows trial steps that were undone is sampled as a new training is."""
        first, last = self._first_sample, self._last_sample
        self._first_sample, self._last_sample = first or sample, sample
        is_back = [key for key in first.keys() & sample.keys() if np.array_equal(first[key], sample[key])]
        has_moved = any(key in last and not np.array_equal(first[key], last[key]) for key in is_back)
        if has_moved and 2 * len(is_back) > len(first):
            self._schedule.restart()
            self._steps.restart()

    def wants_tensors(self, _: ForwardTap) -> bool:
        return self._schedule.wants_sample_at_once()

    def receive(self, tap: ForwardTap, numbers: Optional[list[float]], opener: Opener, stamp: Optional[Stamp]) -> None:
        if stamp is None:
            is_wanted = self._schedule.wants_batch()
        else:
            is_wanted = self._schedule.wants_rows(steps_ago=self._timeline.step - stamp.step)
        if numbers is not None and is_wanted:
            self._timeline.safely(self._open, tap, opener, stamp)
        self._schedule.gradients += not tap.replica

    def _open(self, tap: ForwardTap, opener: Opener, stamp: Optional[Stamp]) -> None:
        held = opener()
        if not held:
            self._schedule.note_rows([])
            return
        if stamp is not None:
            held = held[: tap.inputs + tap.others]
        arrays = list(map(samples.on_host, held))
        if stamp is None:
            self._schedule.sample_bytes = max(self._schedule.sample_bytes, sum(array.nbytes for array in arrays))
            self._watch_feed(arrays[: tap.inputs + tap.others])
        self._emit_batch(tap, arrays, stamp)

    def _watch_feed(self, batch: list[np.ndarray]) -> None:
        """Holds on to the first batches, to see whether the program writes over them.

        A tensor can share the memory of a NumPy array. If that is filled again, a batch that is read late is wrong.
        """
        schedule = self._schedule
        if any(samples.glimpse_of(array) != glimpse for array, glimpse in self._first_batches):
            schedule.feed_reuses_memory = True
        held_bytes = sum(array.nbytes for array, _ in self._first_batches)
        if schedule.step >= DENSE_OUTPUT_STEPS:
            self._first_batches.clear()
        elif schedule.step < _SETTLING_STEPS and held_bytes + schedule.sample_bytes <= self._most_held_bytes:
            self._first_batches += [(array, samples.glimpse_of(array)) for array in batch]

    def _emit_batch(self, tap: ForwardTap, arrays: list[np.ndarray], stamp: Optional[Stamp] = None) -> None:
        inputs, others, predictions = itertools.accumulate((tap.inputs, tap.others, tap.predictions))
        in_detail = self._schedule.step < _SETTLING_STEPS
        with np.errstate(all="ignore"):
            batch = Batch(
                tap.described.event.site, samples.columns_of(arrays[:inputs], arrays[inputs:others], in_detail)
            )
            if stamp is None and self._schedule.wants_outputs() and all(array.size for array in arrays[others:]):
                batch.predictions = tuple(map(sketches.fingerprint, arrays[others:predictions]))
                batch.layer_outputs = dict(zip(tap.layers, map(sketches.fingerprint, arrays[predictions:])))
        rows = batch.columns[0].rows if batch.columns else None
        self._schedule.note_rows([] if rows is None else rows[:, 0].tolist())
        self._schedule.spend(samples.bytes_of(batch.columns) + 300 * len(arrays))
        self._timeline.emit(batch, stamp)

    def begin_section(self) -> None:
        self.chance.end_part()
        self._current.clear()
        self._schedule.restart()
        self._steps.restart()
        self.chance.begin_section()
        self.feeds.begin_section()

    def end_section(self) -> None:
        self._steps.close()
        self.chance.end_part()
        if self._schedule.has_room:
            self._emit_last_weights()

    def _emit_last_weights(self) -> None:
        if internals.executing_eagerly():
            self._timeline.flush()
            self._emit_weights()

    def stop(self) -> None:
        self.chance.end_part()
        self._emit_last_weights()
        self._alive.clear()
        self._first_batches.clear()
        self._untracked.stop()
        self._models.clear()
        self.layers.forget()


def _bytes_of(variables: list[Variable]) -> int:
    return sum((variable.shape.num_elements() or 0) * variable.dtype.size for variable in variables)
