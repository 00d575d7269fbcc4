"""Decides which work of one run is meant to match which of the other."""

from collections import Counter
from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.two_runs.inference.row_match import match_rows
from tftrace._explain.two_runs.inference.work import Work, chained
from tftrace._explain.two_runs.inference.work_pair import Outcome, WorkPair

# Models that share less of their weights' sizes than this are different models.
ALIKE = 0.5
_MOST_WORKS = 24


class Pairing(NamedTuple):
    """The pairs in the order of time, and whether both runs ended with work of which none found a partner."""

    pairs: list[WorkPair]
    has_leftovers: bool


def likeness(own: Counter[int], other: Counter[int]) -> Optional[float]:
    """The share of all weights that lie in variables of a size that both have. None where one has no weights."""
    if not own or not other:
        return None
    shared, either = (sum(size * count for size, count in part.items()) for part in (own & other, own | other))
    totals = sorted(sum(size * count for size, count in each.items()) for each in (own, other))
    # A converter splits the weights of a recurrent layer by gate.
    return max(shared / (either or 1), ALIKE * (totals[0] == totals[1]))


def pair_up(own: list[Work], other: list[Work], both_trained: bool, drift: float) -> Pairing:
    """Where both runs trained, only work after equally many steps can match. Otherwise the last work counts."""
    if not own or not other:
        return Pairing([], False)
    if not both_trained:
        pairs = _pairs(_latest(own), _latest(other), drift, is_final=True, may_lack_weights=True)
        return Pairing(_with_earlier(pairs, drift), not pairs)
    pairs, has_leftovers = [], False
    for steps in sorted({work.steps_before for work in own} & {work.steps_before for work in other}):
        mine, theirs = ([work for work in works if work.steps_before == steps] for works in (own, other))
        is_final = any(steps > max(works[0].run.steps) for works in (own, other))
        found = _pairs(mine, theirs, drift, is_final, may_lack_weights=False)
        pairs += found
        has_leftovers = is_final and not found and all(any(map(_is_a_model, works)) for works in (mine, theirs))
    return Pairing(_with_earlier(pairs, drift), has_leftovers)


def _with_earlier(pairs: list[WorkPair], drift: float) -> list[WorkPair]:
    """Where both runs went through equally many sets of weights, such as checkpoints, each is held against its own."""
    found = []
    for pair in pairs:
        if len(pair.own.earlier) == len(pair.other.earlier):
            matches = [(*both, match_rows(*both)) for both in zip(pair.own.earlier, pair.other.earlier)]
            found += [WorkPair(own, other, match, drift) for own, other, match in matches if match is not None]
    return [*pairs, *found] if found else pairs


def final_pair(own: list[Work], other: list[Work]) -> Optional[WorkPair]:
    """The last work of each run, if it came after all its training and is on the same rows."""
    if not own or not other or any(works[-1].steps_before <= max(works[-1].run.steps) for works in (own, other)):
        return None
    match = match_rows(own[-1], other[-1])
    return None if match is None or match.differing else WorkPair(own[-1], other[-1], match, 0.0)


def _latest(works: list[Work]) -> list[Work]:
    return [work for work in works if work.steps_before == works[-1].steps_before]


def _is_a_model(work: Work) -> bool:
    return bool(work.weight_counts) or work.is_export or bool(work.event.feed)


def _pairs(own: list[Work], other: list[Work], drift: float, is_final: bool, may_lack_weights: bool) -> list[WorkPair]:
    own, other = own[-_MOST_WORKS:], other[-_MOST_WORKS:]
    own, other = _with_chains(own, other, drift), _with_chains(other, own, drift)
    if any(map(_is_a_model, own + other)) or not may_lack_weights:
        own, other = list(filter(_is_a_model, own)), list(filter(_is_a_model, other))
    options = [
        WorkPair(mine, theirs, match, drift)
        for mine in reversed(own)
        for theirs in reversed(other)
        if (match := match_rows(mine, theirs)) is not None
    ]
    alike = [pair for pair in options if _likeness(pair) >= ALIKE]
    chosen = _choose([pair for pair in alike if not pair.match.differing], [])
    if is_final:
        # Other inputs are a cause only for a model that has no better pair, and so is another model.
        models = {(work.name, work.event.model) for pair in chosen if _is_main(pair, own) for work in pair.works}
        unpaired = [pair for pair in alike if models.isdisjoint((w.name, w.event.model) for w in pair.works)]
        chosen = _choose(unpaired, chosen)
        chosen = chosen or [pair for pair in options if not pair.match.differing and pair.output_errors is not None][:1]
    return sorted(chosen, key=lambda pair: pair.own.event.order)


def _is_main(pair: WorkPair, works: list[Work]) -> bool:
    """False for a call that only warms a model up, before a longer one."""
    later = [work for work in works if work.event.model == pair.own.event.model and work is not pair.own]
    return all(work.row_count <= pair.own.row_count for work in later)


def _likeness(pair: WorkPair) -> float:
    found = likeness(pair.own.weight_counts, pair.other.weight_counts)
    return ALIKE if found is None else found


def _choose(options: list[WorkPair], chosen: list[WorkPair]) -> list[WorkPair]:
    """The latest work of the candidate chooses first. Several exports may share one source."""
    chosen = list(chosen)
    for work in dict.fromkeys(pair.own for pair in options):
        taken = {
            pair.other for pair in chosen if not work.is_export or pair.own.event.name == pair.other.event.name
        } | {pair.own for pair in chosen}
        free = [pair for pair in options if pair.own is work and taken.isdisjoint(pair.works)]
        if free:
            chosen.append(max(free, key=_merit))
    return chosen


def _merit(pair: WorkPair) -> tuple[bool, float, bool, bool, bool]:
    agrees = pair.outcome in (Outcome.SAME_OUTPUTS, Outcome.SAME_LAYERS)
    is_signature = any(work.is_export for work in pair.works) and pair.own.event.name == pair.other.event.name
    return is_signature, round(_likeness(pair), 2), pair.has_same_rows, pair.own.way is pair.other.way, agrees


def _with_chains(works: list[Work], others: list[Work], drift: float) -> list[Work]:
    """Joins models that ran one after the other, where the other run has them as one."""
    for whole in others:
        best, span = 0.0, slice(0, 1)
        for start in range(len(works)):
            counts: Counter[int] = Counter()
            for stop in range(start, len(works)):
                if not _may_follow(works[start:stop], works[stop]):
                    break
                counts += works[stop].weight_counts
                score = likeness(counts, whole.weight_counts) or 0.0
                if score > best or (score == best and stop - start + 1 < span.stop - span.start):
                    best, span = score, slice(start, stop + 1)
        if best < ALIKE:
            continue
        wider = _with_weightless_ends(works, span)
        if wider != span and not _gives_the_same(chained(works[span]), whole, drift):
            span = wider
        if span.stop - span.start > 1:
            works = [*works[: span.start], chained(works[span]), *works[span.stop :]]
    return works


def _gives_the_same(own: Work, other: Work, drift: float) -> bool:
    match = match_rows(own, other)
    return match is not None and WorkPair(own, other, match, drift).outcome is Outcome.SAME_OUTPUTS


def _may_follow(parts: list[Work], work: Work) -> bool:
    return all(part.row_count == work.row_count and part.event.model != work.event.model for part in parts)


def _with_weightless_ends(works: list[Work], span: slice) -> slice:
    start, stop = span.start, span.stop
    while start and not works[start - 1].weight_counts and _feeds(works[start - 1], works[start]):
        start -= 1
    while stop < len(works) and not works[stop].weight_counts and _feeds(works[stop - 1], works[stop]):
        stop += 1
    return slice(start, stop)


def _feeds(first: Work, second: Work) -> bool:
    """Only a layer counts. A function without weights that follows a model is as likely to be a metric."""
    if not (first.layers and second.layers):
        return False
    return any(np.array_equal(output.rows, given.rows) for output in first.outputs for given in second.inputs)
