"""Compares all inference and all reported numbers of two runs, and says how far that went."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Optional

from tftrace._explain.explanation import Gap, LayerChart, LayerPoint
from tftrace._explain.finding import DIVERGENCE, Finding
from tftrace._explain.two_runs import wording
from tftrace._explain.two_runs.distances import distance, size
from tftrace._explain.two_runs.inference import words
from tftrace._explain.two_runs.inference.causes import metric, table
from tftrace._explain.two_runs.inference.pairing import pair_up
from tftrace._explain.two_runs.inference.series import Reports, Series
from tftrace._explain.two_runs.inference.work import Work, works_of
from tftrace._explain.two_runs.inference.work_pair import Outcome, WorkPair
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.training import TrainingRun
from tftrace._explain.wording import count
from tftrace._log.inference import Inference, Role
from tftrace._log.kinds import Kind

_SUBJECT = "evaluation and prediction"
# Beyond this, training has parted the weights so far that their outputs say nothing.
_MOST_DRIFT = 3e-3
_SAME_NUMBER = 1e-3
_MOST_LISTED = 3


@dataclass
class Compared:
    """What came of it. The pairs are those that were laid side by side, up to the first that differs."""

    findings: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    pairs: list[WorkPair] = field(default_factory=list)
    agreeing_numbers: int = 0

    @property
    def diverges(self) -> bool:
        return any(finding.severity == DIVERGENCE for finding in self.findings)

    @property
    def row_count(self) -> int:
        return sum(map(_compared_rows, self.pairs))

    def summary(self, follows_training: bool) -> str:
        """Empty where nothing was compared."""
        told = list(dict.fromkeys(map(_describe, self.pairs)))[-_MOST_LISTED:]
        if self.agreeing_numbers:
            told.append(count(self.agreeing_numbers, "reported metric"))
        opening = "Also compared" if follows_training else "Compared"
        return f"{opening} {'; '.join(told)}." if told else ""

    def chart(self) -> Optional[LayerChart]:
        pair = next((pair for pair in reversed(self.pairs) if pair.layers.errors), None)
        return _chart(pair) if pair else None


def compare_inference(runs: Pair) -> Compared:
    """For runs whose training, if both have any, agrees."""
    compared = Compared()
    own, other = map(works_of, runs.runs)
    both_trained = bool(runs.indices) and runs.move_alike
    drift = _drift(runs) if both_trained else 0.0
    if drift > _MOST_DRIFT:
        reason = f"training has magnified rounding until the weights differ by {wording.percent(drift)}"
        remedy = "Compare them in two runs that load the same weights." if own and other else None
        compared.gaps += [Gap(_SUBJECT, reason, remedy)] if own or other else []
        return compared
    reports = Reports(runs.candidate, own), Reports(runs.reference, other)
    tolerance = max(_SAME_NUMBER, 100 * drift, runs.tolerance if runs.indices else 0.0)
    if both_trained:
        series = [_comparable(each.of_training(), runs) for each in reports]
        _add_numbers(compared, metric.compare_series(series[0], series[1], tolerance, "The weights and the losses"))
    pairing = pair_up(own, other, both_trained, drift)
    for pair in pairing.pairs:
        compared.pairs.append(pair)
        found = table.findings_of(pair)
        compared.findings += [each for each in found if all(each.kind != old.kind for old in compared.findings)]
        if any(finding.severity == DIVERGENCE for finding in found):
            # What the program says of a model that differs is a consequence, and comes second.
            compared.findings.sort(key=lambda finding: (finding.severity != DIVERGENCE, finding.kind == Kind.METRIC))
            return compared
    _compare_evaluations(compared, reports, tolerance)
    compared.gaps += _gaps(runs, compared, pairing.has_leftovers, (own, other))
    return compared


def _drift(runs: Pair) -> float:
    """How far the last samples of the weights are apart, relative to their size."""
    last = max(runs.weight_distances, default=None)
    samples = [] if last is None else list(filter(None, (runs.samples(key, last) for key in runs.trainable_keys)))
    apart = math.hypot(*(distance(*both) for both in samples))
    found = apart / (math.hypot(*(size(theirs) for _, theirs in samples)) or 1.0)
    return found if math.isfinite(found) else 0.0


def _comparable(series: list[Series], runs: Pair) -> list[Series]:
    """Losses that differ by a factor which the update undoes are reported with that factor."""
    first = runs.steps(runs.indices[0])
    if runs.close(first[0].loss, first[1].loss, 10):
        return series
    return [each for each in series if each.first.reading.class_name not in ("", "Mean")]


def _add_numbers(compared: Compared, numbers: metric.Compared) -> None:
    compared.agreeing_numbers += numbers.agreeing
    if numbers.finding and not compared.diverges:
        compared.findings.insert(0, numbers.finding)


def _compare_evaluations(compared: Compared, reports: tuple[Reports, Reports], tolerance: float) -> None:
    pairs = [pair for pair in compared.pairs if pair.has_same_rows and not pair.is_quantized]
    own, other = (each.of_inference([pair.works[side] for pair in pairs]) for side, each in enumerate(reports))
    tolerance = max([tolerance, *(pair.tolerance for pair in pairs)])
    numbers = metric.compare_series(own, other, tolerance, "The weights and the predictions")
    relabelled = next(filter(_has_other_labels, pairs), None)
    if numbers.finding and relabelled:
        numbers = numbers._replace(finding=_as_other_labels(numbers.finding, relabelled))
    _add_numbers(compared, numbers)


def _has_other_labels(pair: WorkPair) -> bool:
    own, other = pair.own.labels, pair.other.labels
    if not own or not other:
        return False
    alike = [(mine, theirs) for mine, theirs in zip(own, other) if mine.width == theirs.width]
    return len(own) != len(other) or any(pair.row_errors(*both).max() > _SAME_NUMBER for both in alike)


def _as_other_labels(finding: Finding, pair: WorkPair) -> Finding:
    message = (
        f"The weights and the predictions agree, but the same rows come with other labels or sample weights, so the "
        f"reported {finding.subject} differs."
    )
    fix = "Keep each row with its label, and pass the same labels and sample_weight in both runs."
    proof = "Rows were matched by their inputs, and the fingerprints of what came with them differ."
    found = wording.finding(Kind.DATA_VALUES, "labels", message, fix, words.calls(pair), None, proof=proof)
    return dataclasses.replace(found, numbers=finding.numbers)


def _gaps(runs: Pair, compared: Compared, has_leftovers: bool, works: tuple[list[Work], list[Work]]) -> Iterator[Gap]:
    if has_leftovers:
        ways = wording.few_names(each[-1].way.value for each in works)
        reason = "both runs did it, but not with the same model on any of the same rows"
        yield Gap(f"{_SUBJECT} ({ways})", reason, "Give both the same inputs.", works[0][-1].line)
    elif all(map(_ends_with_inference, runs.runs)) and not all(works):
        yield Gap(_SUBJECT, "a log does not hold its rows", 'Save both logs without omit="data".')
    for pair in compared.pairs:
        subject = f"the outputs of the {pair.own.name}'s {pair.own.way.value}"
        if pair.outcome is Outcome.UNKNOWN and not compared.agreeing_numbers:
            reason = "they cannot be laid beside the other run's, and the layers were not sampled in both"
            if pair.is_quantized and pair.output_errors is not None:
                reason = f"they are off by {wording.percent(pair.output_error)}, and its steps were not sampled"
            remedy = "Have both return the same tensors, and make the models inside the record() blocks."
            yield Gap(subject, reason, remedy, pair.own.line)
        elif pair.outcome is Outcome.SAME_LAYERS and pair.own.outputs and pair.other.outputs:
            reason = f"the two runs return other things, so the layers were compared, on {_compared_rows(pair)} rows"
            yield Gap(subject, reason, location=pair.own.line)


def _ends_with_inference(run: TrainingRun) -> bool:
    last = max(run.steps, default=-1)
    return any(run.steps_before(event.step, event.order) > last for event in run.of(Inference) if not event.builds)


def _compared_rows(pair: WorkPair) -> int:
    return pair.layers.row_count if pair.outcome is Outcome.SAME_LAYERS else len(pair.match.own)


def _describe(pair: WorkPair) -> str:
    own, other = (f"the {work.name}'s {work.way.value}" for work in pair.works)
    told = f"{own} with {other} on {count(_compared_rows(pair), 'row')}"
    layers = sum(each.activation.layer is not None for each in pair.layers.errors)
    return f"{told} and {count(layers, 'layer')}" if layers else told


def _chart(pair: WorkPair) -> LayerChart:
    layers, differing = pair.layers, set(pair.differing_layers)
    points, fused = [], pair.fused_group[:-1]
    for at, each in enumerate(layers.errors):
        call = layers.lead.layer_of(each.activation)
        is_shown = each.activation.role is Role.INNER or call is not None
        if is_shown and not (call and call.is_model):
            # A layer that was fused away has no error of its own.
            differs = at in differing and at not in fused
            error = each.error if each.closest is not None and (each.agrees or differs) else None
            points.append(LayerPoint(words.tensor_name(layers.lead, each.activation), error, each.allowed, differs))
    return LayerChart(f"The {layers.follower.name} against the {layers.lead.name}'s layers", tuple(points))
