"""A gradient that is taken by hand, held against the training that then begins on the same weights and batch."""

import dataclasses
from collections.abc import Iterator

from tftrace._explain.finding import DIVERGENCE, WARNING, Finding
from tftrace._explain.two_runs import rows
from tftrace._explain.two_runs.observed import observed
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.search import parting_of
from tftrace._log.events import Event, Gradient, Update
from tftrace._log.kinds import Kind

# Each says that the two mean one loss. Any other gradient may be taken for a purpose of its own.
_KINDS = (Kind.LOSS_REDUCTION, Kind.LOSS_BROADCAST, Kind.REGULARIZATION, Kind.TRAINING_FLAG, Kind.MASK)
_MOST_CHECKS = 4


def findings(events: list[Event]) -> Iterator[Finding]:
    for start, stop in _checks(events)[:_MOST_CHECKS]:
        pair = Pair(events[start:stop], events[stop:], ("check by hand", "training"))
        if not pair.indices or not _on_one_batch(pair):
            continue
        first = next(iter(observed(pair, parting_of(pair))), None)
        if first is not None and first.severity == DIVERGENCE and Kind(first.kind) in _KINDS:
            opening = "A gradient is taken by hand, and training then begins on the same weights and batch."
            yield dataclasses.replace(first, severity=WARNING, message=f"{opening} {first.message}", step=None)


def _checks(events: list[Event]) -> list[tuple[int, int]]:
    """Spans of events that end with a gradient whose line is not met again, and that no update ever uses."""
    gradients = [(at, event) for at, event in enumerate(events) if isinstance(event, Gradient)]
    updates = [at for at, event in enumerate(events) if isinstance(event, Update)]
    last_use = {event.site.id: at for at, event in gradients}
    found, start = [], 0
    for (at, taken), (following_at, following) in zip(gradients, gradients[1:]):
        is_applied = following.step != taken.step
        is_one_call = taken.call is not None and taken.call == following.call
        is_last = last_use[taken.site.id] == at
        # In one eager step, the gradients of several losses are often added up.
        begins_training = following.site.in_graph or last_use[following.site.id] > following_at
        is_trained_later = bool(updates) and updates[-1] > following_at
        if is_last and not is_applied and not is_one_call and begins_training and is_trained_later:
            found.append((start, at + 1))
        start = at + 1
    return found


def _on_one_batch(pair: Pair) -> bool:
    own, other = map(rows.tables_of, pair.steps(pair.indices[0]))
    return bool(own and other) and rows.same_inputs(own, other) and rows.label_count(own) > 0
