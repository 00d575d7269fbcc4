"""Hands what came out of a twin to the handlers of its taps."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable, NamedTuple, Optional

from tftrace._capture.handlers import Handler
from tftrace._capture.timeline import Stamp, Timeline
from tftrace._capture.traced import BatchReads
from tftrace._capture.updates import UpdateSite
from tftrace._compat import tensors
from tftrace._compat.aliases import Tensor
from tftrace._graphs.twin import layout
from tftrace._graphs.twin.draft import BatchRead
from tftrace._graphs.twin.layout import Firing, Layout
from tftrace._graphs.twin.taps import BATCHES, SAMPLES, Tap
from tftrace._log.events import Call, Trace


class LatePlan(NamedTuple):
    """What it takes to read a twin's outputs later."""

    layout: Layout
    # None where a loop or a branch decides how many there are. The last two fields are then empty.
    updates: Optional[int]
    # Each says whether a handler wants this step's tensors, which cannot wait.
    questions: Sequence[Callable[[], bool]]
    # How many outputs to hold: the numbers and the batches.
    held: int
    # The same, where the samples are wanted too.
    held_with_samples: int
    # Each tap that has a handler, in program order, with its share of the numbers.
    shares: Sequence[tuple[Tap, slice]]
    # The taps on iterators, each after its place among all the firings.
    batch_reads: Sequence[tuple[int, BatchRead]]


class Probes:
    """Picks the handler for each tap by the type of its receiver."""

    def __init__(self, timeline: Timeline, handlers: Mapping[type, Handler[Any]]) -> None:
        self._timeline = timeline
        self._handlers = handlers

    def deliver(self, shape: Layout, outputs: list[Tensor], batches: BatchReads) -> None:
        """Reads a twin's extra outputs now, and adds what it read from iterators to `batches`."""
        numbers = tensors.host_view(outputs[0]).tolist()
        self._hand_on(layout.firings(shape, numbers, outputs[1:]), batches, None)

    def deliver_late(
        self, stamp: Stamp, trace: Trace, seconds: float, plan: LatePlan, outputs: list[Tensor], batches: BatchReads
    ) -> Optional[int]:
        """Emits a call that was put off, and then its numbers. May return how many updates it made."""
        self._timeline.emit(Call(trace.function, trace.id, False, seconds), stamp)
        numbers = tensors.host_view(outputs[0]).tolist()
        if plan.updates is None or len(outputs) > plan.held:
            found = layout.firings(plan.layout, numbers, outputs[1:])
            self._hand_on(found, batches, stamp)
            return sum(type(tap.receiver) is UpdateSite for tap, _, _ in found)
        firings: list[Firing] = [(tap, numbers[share], layout.nothing) for tap, share in plan.shares]
        for index, read in plan.batch_reads:
            batches.append((read, functools.partial(layout.open_firing, plan.layout, numbers, outputs[1:], index)))
        self._hand_on(firings, batches, stamp)
        return None

    def deliver_without_values(self, taps: Iterable[Tap]) -> None:
        self._hand_on([(tap, None, layout.nothing) for tap in taps], [], None)

    def _hand_on(self, firings: list[Firing], batches: BatchReads, stamp: Optional[Stamp]) -> None:
        follows_update = False
        for tap, numbers, opener in firings:
            receiver = tap.receiver
            if type(receiver) is BatchRead:
                batches.append((receiver, opener))
                continue
            if stamp and follows_update:
                stamp = stamp._replace(step=stamp.step + 1)
            self._handlers[type(receiver)].receive(receiver, numbers, opener, stamp)
            follows_update = type(receiver) is UpdateSite

    def plan(self, shape: Layout) -> Optional[LatePlan]:
        """None where a call takes no step."""
        placed = list(shape.taps())
        updates = sum(type(tap.receiver) is UpdateSite for tap in placed)
        if not updates:
            return None
        askers = {type(tap.receiver): tap.receiver for tap in placed if tap.tensors}
        questions = [functools.partial(self._handlers[kind].wants_tensors, asker) for kind, asker in askers.items()]
        held = 1 + shape.width(BATCHES)
        held_with_samples = held + shape.width(SAMPLES)
        if not shape.is_straight():
            return LatePlan(shape, None, questions, held, held_with_samples, (), ())
        shares, batch_reads, start = [], [], 0
        for index, tap in enumerate(placed):
            if isinstance(tap.receiver, BatchRead):
                batch_reads.append((index, tap.receiver))
            else:
                shares.append((tap, slice(start, start + len(tap.numbers))))
            start += len(tap.numbers)
        return LatePlan(shape, updates, questions, held, held_with_samples, shares, batch_reads)
