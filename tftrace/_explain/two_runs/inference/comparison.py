"""Compares all inference and all reported numbers of two runs, and says how far that went."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Callable, Optional

from tftrace._explain.explanation import Gap, LayerChart, LayerPoint, OpChart
from tftrace._explain.finding import DIVERGENCE, Finding, FindingText, Fix, divergences_in, make_finding, with_lines
from tftrace._explain.two_runs import replayed
from tftrace._explain.two_runs.inference import first_layer, inputs, quantization, training_mode, weights
from tftrace._explain.two_runs.inference.metrics import Reports, Series, SeriesComparison, compare_series
from tftrace._explain.two_runs.inference.model_pair import ModelAgreement, ModelPair
from tftrace._explain.two_runs.inference.model_run import ModelRun, model_runs_of
from tftrace._explain.two_runs.inference.pairing import final_pair, pair_up
from tftrace._explain.two_runs.logs import lines
from tftrace._explain.two_runs.logs.pair import RunPair
from tftrace._explain.two_runs.logs.steps import TrainingRun
from tftrace._explain.two_runs.logs.variables import distance, size
from tftrace._explain.wording import count, few_names, percent, sentences
from tftrace._log.inference import Inference, Role
from tftrace._log.kinds import Kind
from tftrace._log.same_step import Experiment, OpDifference, StepPair, StepPhase

_SUBJECT = "evaluation and prediction"
# Beyond this, training has parted the weights so far that their outputs say nothing.
_MOST_DRIFT = 3e-3
_SAME_NUMBER = 1e-3
_MOST_LISTED = 3
# These are in what a call is given, and no replay from one state sees them.
_GIVEN = (Kind.INITIAL_WEIGHTS, Kind.LAYER_STATE, Kind.DATA_VALUES, Kind.DATA_ORDER)
Check = Callable[[ModelPair], Optional[Finding]]
# To add a cause, write a function from a `ModelPair` to a finding or None, and list it in one of these tables.
# Each row is read from the models directly, so every row may give a cause. In a row, the first answer counts.
_SEEN_DIRECTLY: tuple[tuple[Check, ...], ...] = (
    (weights.other_weights, weights.other_state),
    (
        quantization.inputs_out_of_range,
        quantization.inputs_not_scaled,
        inputs.swapped_inputs,
        inputs.other_inputs,
        inputs.other_arguments,
    ),
    (training_mode.training_mode,),
)
# These go by the first layer whose output differs, which only means something if all of the above is equal.
_AT_THE_FIRST_LAYER: tuple[Check, ...] = (
    first_layer.swapped_outputs,
    first_layer.kept_state,
    first_layer.layer_of_one_run,
    inputs.changed_on_the_way,
    first_layer.other_layer,
    training_mode.other_batches,
    training_mode.other_draws,
    quantization.too_few_steps,
    quantization.saturated_layer,
    quantization.coarse_activations,
    first_layer.other_computation,
    first_layer.ops_after_the_model,
    first_layer.unexplained,
)
_WHERE_THEY_AGREE: tuple[Check, ...] = (
    quantization.too_few_steps,
    first_layer.hidden_setting,
    inputs.inputs_without_effect,
    inputs.other_order,
    quantization.large_rounding,
)


@dataclass
class InferenceComparison:
    """Holds what came of comparing inference. `pairs` are those that were compared, up to the first that differs."""

    findings: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    pairs: list[ModelPair] = field(default_factory=list)
    agreeing_numbers: int = 0
    ops: Optional[OpChart] = None

    @property
    def diverges(self) -> bool:
        return any(finding.severity == DIVERGENCE for finding in self.findings)

    @property
    def row_count(self) -> int:
        return sum(map(_compared_rows, self.pairs))

    def summary(self, follows_training: bool) -> str:
        """Says what was compared. It is empty where nothing was."""
        told = list(dict.fromkeys(map(_describe, self.pairs)))[-_MOST_LISTED:]
        if self.agreeing_numbers:
            told.append(count(self.agreeing_numbers, "reported metric"))
        opening = "Also compared" if follows_training else "Compared"
        return f"{opening} {'; '.join(told)}." if told else ""

    def chart(self) -> Optional[LayerChart]:
        pair = next((pair for pair in reversed(self.pairs) if pair.layers.errors), None)
        return _chart(pair) if pair else None


def _compared_rows(pair: ModelPair) -> int:
    return pair.layers.row_count if pair.agreement is ModelAgreement.SAME_LAYERS else len(pair.match.own)


def _describe(pair: ModelPair) -> str:
    own, other = (f"the {model.name}'s {model.way.value}" for model in pair.models)
    told = f"{own} with {other} on {count(_compared_rows(pair), 'row')}"
    layers = sum(each.activation.layer is not None for each in pair.layers.errors)
    return f"{told} and {count(layers, 'layer')}" if layers else told


def _chart(pair: ModelPair) -> LayerChart:
    layers, differing = pair.layers, set(pair.differing_layers)
    points, fused = [], pair.fused_group[:-1]
    for at, each in enumerate(layers.errors):
        call = layers.lead.layer_of(each.activation)
        is_shown = each.activation.role is Role.INNER or call is not None
        if is_shown and not (call and call.is_model):
            # A layer that was fused away has no error of its own.
            differs = at in differing and at not in fused
            error = each.error if each.closest is not None and (each.agrees or differs) else None
            points.append(LayerPoint(layers.lead.tensor_name(each.activation), error, each.allowed, differs))
    return LayerChart(f"The {layers.follower.name} against the {layers.lead.name}'s layers", tuple(points))


def compare_inference(runs: RunPair, experiment: Optional[Experiment]) -> InferenceComparison:
    """Compares the evaluations, predictions and metrics of two runs whose training, if both have any, agrees."""
    compared = InferenceComparison()
    own, other = map(model_runs_of, runs.runs)
    both_trained = bool(runs.indices) and runs.move_alike
    drift = _drift(runs) if both_trained else 0.0
    if drift > _MOST_DRIFT:
        reason = f"training has magnified rounding until the weights differ by {percent(drift)}"
        remedy = "Compare them in two runs that load the same weights." if own and other else None
        if own or other:
            compared.gaps.append(Gap(_SUBJECT, reason, remedy))
        return compared
    if own and other:
        reports = Reports(runs.candidate, own), Reports(runs.reference, other)
    else:
        reports = Reports(runs.candidate, []), Reports(runs.reference, [])
    tolerance = max(_SAME_NUMBER, 100 * drift, runs.tolerance if runs.indices else 0.0)
    if both_trained:
        series = [_comparable(each.of_training(), runs) for each in reports]
        _add_numbers(compared, compare_series(series[0], series[1], tolerance, "The weights and the losses"))
    pairing = pair_up(own, other, both_trained, drift)
    for pair in pairing.pairs:
        compared.pairs.append(pair)
        found = _with_replay(compared, pair, _causes_in(pair), experiment)
        known = {each.kind for each in compared.findings}
        compared.findings += [each for each in found if each.kind not in known]
        if divergences_in(found):
            # What the program says of a model that differs is a consequence, and comes second.
            compared.findings.sort(key=lambda finding: (finding.severity != DIVERGENCE, finding.kind == Kind.METRIC))
            return compared
    _compare_evaluations(compared, reports, tolerance)
    if runs.shorter is not None and not compared.diverges:
        _compare_ends(compared, runs, final_pair(own, other), reports)
    compared.gaps += _gaps(runs, compared, pairing.has_leftovers, (own, other))
    compared.gaps += _without_partner(compared.pairs, (own, other))
    return compared


def _drift(runs: RunPair) -> float:
    """Returns how far the last samples of the weights are apart, relative to their size."""
    if not runs.weight_distances:
        return 0.0
    last = max(runs.weight_distances)
    samples = list(filter(None, (runs.samples(key, last) for key in runs.trainable_keys)))
    apart = math.hypot(*(distance(*both) for both in samples))
    found = apart / (math.hypot(*(size(theirs) for _, theirs in samples)) or 1.0)
    return found if math.isfinite(found) else 0.0


def _comparable(series: list[Series], runs: RunPair) -> list[Series]:
    """Leaves out the reported losses, where they differ by a factor that the update undoes."""
    first = runs.steps(runs.indices[0])
    if runs.close(first[0].loss, first[1].loss, 10):
        return series
    return [each for each in series if each.first.reading.class_name not in ("", "Mean")]


def _add_numbers(compared: InferenceComparison, numbers: SeriesComparison) -> None:
    compared.agreeing_numbers += numbers.agreeing
    if numbers.finding and not compared.diverges:
        compared.findings.insert(0, numbers.finding)


def _with_replay(
    compared: InferenceComparison, pair: ModelPair, seen: list[Finding], experiment: Optional[Experiment]
) -> list[Finding]:
    """Runs both calls with one run's weights and inputs. What differs then comes before what the logs show."""
    own, other = pair.own.kept_step, pair.other.kept_step
    may_differ = pair.agreement is ModelAgreement.DIFFERENT or (
        pair.agreement is ModelAgreement.SAME_OUTPUTS and pair.is_beyond_float32
    )
    if experiment is None or own not in experiment.kept[0] or other not in experiment.kept[1] or not may_differ:
        return seen
    kinds = {Kind(finding.kind) for finding in seen}
    # A replay shares only the rows, so it would blame the op that reads another argument.
    is_settled = any(each.subject in ("order of the outputs", "arguments") for each in seen)
    if Kind.VARIABLE_SET in kinds or pair.match.is_swapped or not pair.outputs or is_settled:
        return seen
    variables = {mine.info.key: theirs.info.key for mine, theirs in weights.matched_weights(pair)}
    rows = pair.own.batch_sizes[0], pair.other.batch_sizes[0]
    comparison = experiment.run(StepPair((own, other), variables, not weights.differing_weights(pair), rows))
    differences = tuple(each for each in comparison.differences if not _is_accounted_for(each, seen))
    comparison = comparison._replace(differences=differences)
    found = replayed.in_inference(pair.model_layers, comparison)
    if not found:
        return seen
    compared.ops = replayed.chart_of(pair.model_layers.names, comparison.differences[0])
    given = [each for each in seen if each.kind in _GIVEN and each.confirmed and each.subject != found[0].subject]
    # An export has no layers to label an op with, so the kind that the logs gave stands.
    named = next((each for each in seen if each not in given and each.kind != Kind.UNEXPLAINED), None)
    if named is not None and named.kind == Kind.LAYER_CONFIG and all(pair.model_layers.layers):
        named = None
    if named is not None and found[0].kind == Kind.COMPUTATION:
        message = f"{named.message} {found[0].message}"
        found[0] = dataclasses.replace(named, message=message, proof=named.proof or found[0].proof)
        if named.kind == Kind.TRAINING_FLAG:
            # One flag takes effect in many layers.
            found = [each for each in found if each.kind != Kind.COMPUTATION]
    elif Kind.DATA_VALUES in kinds and comparison.differences[0].phase is StepPhase.INPUT:
        return seen
    calls = pair.calling_lines()
    found = [with_lines(each, [each.location, *each.related[:2], *calls, *each.related]) for each in found]
    return found + given


def _is_accounted_for(difference: OpDifference, seen: list[Finding]) -> bool:
    """Tells whether a replay only met what is built into a layer, of which the logs have said more."""
    if not difference.is_in_a_layers_constants:
        return False
    if any(finding.kind == Kind.LAYER_STATE for finding in seen):
        return True
    return not difference.is_located and any(each.kind == Kind.LAYER_CONFIG and each.confirmed for each in seen)


def _causes_in(pair: ModelPair) -> list[Finding]:
    """Asks the checks in the tables about one pair."""
    if pair.agrees:
        return _first_answer(pair, _WHERE_THEY_AGREE)
    unrelated = weights.other_model(pair)
    if unrelated:
        return [unrelated]
    found = [finding for row in _SEEN_DIRECTLY for finding in _first_answer(pair, row)]
    if any(finding.kind == Kind.TRAINING_FLAG for finding in found):
        # Training mode moves the statistics.
        found = [finding for finding in found if finding.kind != Kind.LAYER_STATE]
    if found or pair.agreement is ModelAgreement.UNKNOWN:
        return found
    return _first_answer(pair, _AT_THE_FIRST_LAYER)


def _first_answer(pair: ModelPair, checks: tuple[Check, ...]) -> list[Finding]:
    answer = next(filter(None, (check(pair) for check in checks)), None)
    return [answer] if answer else []


def _compare_evaluations(compared: InferenceComparison, reports: tuple[Reports, Reports], tolerance: float) -> None:
    pairs = [pair for pair in compared.pairs if pair.has_same_rows and not pair.is_quantized]
    own = reports[0].of_inference([pair.own for pair in pairs])
    other = reports[1].of_inference([pair.other for pair in pairs])
    tolerance = max([tolerance, *(pair.tolerance for pair in pairs)])
    numbers = compare_series(own, other, tolerance, "The weights and the predictions")
    relabelled = next(filter(_has_other_labels, pairs), None)
    if numbers.finding and relabelled:
        numbers = numbers._replace(finding=_as_other_labels(numbers.finding, relabelled))
    _add_numbers(compared, numbers)


def _has_other_labels(pair: ModelPair) -> bool:
    own, other = pair.own.labels, pair.other.labels
    if not own or not other:
        return False
    alike = [(mine, theirs) for mine, theirs in zip(own, other) if mine.width == theirs.width]
    return len(own) != len(other) or any(pair.row_errors(*both).max() > _SAME_NUMBER for both in alike)


def _as_other_labels(finding: Finding, pair: ModelPair) -> Finding:
    message = (
        f"The weights and the predictions agree, but the same rows come with other labels or sample weights, so the "
        f"reported {finding.subject} differs."
    )
    fix = Fix("Keep each row with its label, and pass the same labels and sample_weight in both runs.")
    proof = "Rows were matched by their inputs, and the summaries of what came with them differ."
    found = make_finding(Kind.DATA_VALUES, "labels", message, fix, pair.calling_lines(), None, proof=proof)
    return dataclasses.replace(found, numbers=finding.numbers)


def _compare_ends(
    compared: InferenceComparison, runs: RunPair, pair: Optional[ModelPair], reports: tuple[Reports, Reports]
) -> None:
    """Compares the final results of runs that agree until one stops training."""
    if pair is None or runs.shorter is None:
        return
    own, other = (each.of_inference([model]) for each, model in zip(reports, pair.models))
    numbers = compare_series(own, other, _SAME_NUMBER, "").finding
    if numbers is None and pair.agreement is not ModelAgreement.DIFFERENT:
        return
    steps = " and ".join(f"{max(run.steps) + 1:,} in the {run.name}" for run in runs.runs)
    message = (
        f"The runs agree until the {runs.shorter.name} stops training. The steps are {steps}, and the results after "
        "that differ."
    )
    fix = Fix("Train both equally long: check the epochs, the length of the data, and callbacks that stop early.")
    shown = [lines.training_line(side) for side in runs.sides(runs.indices[-1])]
    proof = sentences("The steps were counted, and both results are for the same rows.", pair.effect_sentence())
    rows = numbers.numbers if numbers else pair.output_numbers()
    text = FindingText(Kind.INITIAL_WEIGHTS, "length of the training", message, fix, shown)
    compared.findings.insert(0, text.finding(runs.indices[-1] + 1, proof, rows))


def _gaps(
    runs: RunPair, compared: InferenceComparison, has_leftovers: bool, models: tuple[list[ModelRun], list[ModelRun]]
) -> Iterator[Gap]:
    if has_leftovers:
        ways = few_names(each[-1].way.value for each in models)
        reason = "both runs did it, but not with the same model on any of the same rows"
        yield Gap(f"{_SUBJECT} ({ways})", reason, "Give both the same inputs.", models[0][-1].line)
    elif all(map(_ends_with_inference, runs.runs)) and not all(models):
        yield Gap(_SUBJECT, "a log does not hold its rows", 'Save both logs without omit="data".')
    for pair in compared.pairs:
        subject = f"the outputs of the {pair.own.name}'s {pair.own.way.value}"
        if pair.agreement is ModelAgreement.UNKNOWN and not compared.agreeing_numbers:
            reason = "they cannot be laid beside the other run's, and the layers were not sampled in both"
            if pair.is_quantized and pair.output_errors is not None:
                reason = f"they are off by {percent(pair.output_error)}, and its steps were not sampled"
            remedy = "Have both return the same tensors, and make the models inside the record() blocks."
            yield Gap(subject, reason, remedy, pair.own.line)
        elif pair.agreement is ModelAgreement.SAME_LAYERS and pair.own.outputs and pair.other.outputs:
            reason = f"the two runs return other things, so the layers were compared, on {_compared_rows(pair)} rows"
            yield Gap(subject, reason, location=pair.own.line)


def _ends_with_inference(run: TrainingRun) -> bool:
    last = max(run.steps, default=-1)
    return any(run.steps_before(event.step, event.order) > last for event in run.of(Inference) if not event.builds)


def _without_partner(pairs: list[ModelPair], models: tuple[list[ModelRun], list[ModelRun]]) -> Iterator[Gap]:
    """Counts the rows, outputs and calls that only one run has. A divergence could hide where both have such."""
    for pair in pairs:
        yield from _rows_without_partner(pair)
        yield from _results_without_partner(pair)
    compared = {id(model.event) for pair in pairs for model in pair.models}
    are_whole_models = bool(pairs) and all(pair.own.is_one_model and pair.other.is_one_model for pair in pairs)
    for own in filter(None, models):
        lone = sum(id(model.event) not in compared for model in own)
        if lone and are_whole_models:
            yield Gap(f"{count(lone, 'call')} of a model in the {own[0].name}", "the other run has no counterpart")
        skipped = sum(event.skipped for event in own[0].run.of(Inference))
        if skipped:
            yield Gap(f"{skipped:,} repeated evaluations or predictions of the {own[0].name}", "they were not kept")


def _rows_without_partner(pair: ModelPair) -> Iterator[Gap]:
    own = pair.own.row_count - len(set(pair.match.own.tolist()))
    other = pair.other.row_count - len(set(pair.match.other.tolist()))
    if own:
        model, lone = pair.own, own
    # Rows that the reference has twice are matched once.
    elif other and pair.other.row_count > pair.own.row_count:
        model, lone = pair.other, other
    else:
        return
    may_hide = own and other and pair.own.is_whole and pair.other.is_whole
    remedy = "Give both the same inputs." if may_hide else None
    subject = f"{lone:,} of the {model.name}'s {count(model.row_count, 'row')}"
    yield Gap(subject, "the other run has no row with the same inputs", remedy)


def _results_without_partner(pair: ModelPair) -> Iterator[Gap]:
    for model in pair.models:
        if not model.is_whole:
            yield Gap(f"the rows after the first {model.row_count:,} of the {model.name}", "they were not kept")
        lone = len(model.outputs) - len(pair.outputs)
        if lone and pair.outputs:
            subject = f"{lone} of the {model.name}'s {len(model.outputs)} outputs"
            remedy = "Have both return the same tensors." if model is pair.other else None
            yield Gap(subject, "the other run has no such output", remedy)
    own, other = len(pair.own.earlier), len(pair.other.earlier)
    if own != other:
        reason = f"before its last weights, the model ran with {own} other sets in one run and {other} in the other"
        remedy = "Name each with log.section, and compare those." if own and other else None
        yield Gap("earlier predictions", reason, remedy)
