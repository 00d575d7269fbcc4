"""Explains the training of two runs: by what the logs show, and by running their steps from one state."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Optional

from tftrace._explain.explanation import Gap, OpChart
from tftrace._explain.finding import DIVERGENCE, NOTE, WARNING, Finding, Fix, divergences_in, make_finding, with_lines
from tftrace._explain.two_runs import replayed
from tftrace._explain.two_runs.logs import lines, rows
from tftrace._explain.two_runs.logs.pair import RunPair
from tftrace._explain.two_runs.logs.steps import LoggedStep
from tftrace._explain.two_runs.origins import resume
from tftrace._explain.two_runs.origins.own_faults import with_one_run_causes
from tftrace._explain.two_runs.training import forward, labels, loss_scaling
from tftrace._explain.two_runs.training.checks import (
    IN_THE_STEP,
    NEGLIGIBLE,
    as_cancelled,
    causes_in_logs,
    is_at_a_freeze,
    largest_drift,
)
from tftrace._explain.two_runs.training.search import Parting, SearchPoint, When, parting_of
from tftrace._explain.two_runs.training.variables import are_unrelated, unmatched_variables
from tftrace._explain.wording import listed, plural, sentences
from tftrace._log.kinds import OF_A_SEED, Kind
from tftrace._log.same_step import (
    SAME_START,
    Experiment,
    LoggedColumn,
    OpDifference,
    StepComparison,
    StepPair,
    StepPhase,
)

_REPLAY = "Compare them with a replay: explain_divergence on the live logs, or tftrace diff --replay."
_NONE_KEPT = StepComparison(
    obstacle="no step that both runs have was kept whole",
    remedy=f"Record both with a larger memory_mb. Or: {SAME_START}",
)
_ROWS_NOT_KEPT = StepComparison(
    obstacle="one step prepares what the other is given, and the logs lack the rows that would show where they meet",
    remedy=_NONE_KEPT.remedy,
)


@dataclass
class TrainingComparison:
    """Holds what came of comparing the training of two runs."""

    findings: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    # By the index of each step that was run from one state.
    comparisons: dict[int, StepComparison] = field(default_factory=dict)
    chart: Optional[OpChart] = None

    @property
    def cause_count(self) -> int:
        """Counts the divergences that other seeds do not explain."""
        return sum(each.severity == DIVERGENCE and each.kind not in OF_A_SEED for each in self.findings)

    @property
    def trains_other_variables(self) -> bool:
        return any(each.kind == Kind.VARIABLE_SET for each in self.findings)

    @property
    def steps_agree(self) -> bool:
        differing = [each for each in self.comparisons.values() if each.differences and not each.cancels]
        return bool(self.comparisons) and not differing

    @property
    def has_updates(self) -> bool:
        return all(each.tally[-1] for each in self.comparisons.values())

    @property
    def what_agrees(self) -> str:
        return "steps themselves" if self.has_updates else "losses and gradients themselves"

    def sentence(self) -> str:
        """Says what the replay ran and showed. It is empty where there was none."""
        if not self.comparisons:
            return ""
        steps = f"{plural('step', len(self.comparisons))} {listed(map(str, self.comparisons))}"
        if not self.steps_agree:
            return f"Ran {steps} of both from the same weights, batch and random bits."
        results = "loss, gradients and update" if self.has_updates else "loss and gradients"
        if any(each.cancels for each in self.comparisons.values()):
            results = "update" if self.has_updates else "gradients"
        shared = ", for the variables that both train" if self.trains_other_variables else ""
        return f"From the same weights, batch and random bits, both give the same {results} at {steps}{shared}."


def explain_training(pair: RunPair, experiment: Optional[Experiment]) -> TrainingComparison:
    """Compares the training of two runs. With an `experiment`, some of their steps are also run again."""
    parting = parting_of(pair)
    seen = causes_in_logs(pair, parting)
    training = TrainingComparison(seen)
    if seen and seen[0].kind == Kind.VARIABLE_SET and are_unrelated(pair):
        return training
    obstacle = None
    if experiment and not pair.are_identical:
        obstacle = _replay(pair, experiment, training)
    _merge_with_replay(pair, parting, training)
    put_in = functools.partial(_put_state_in, pair, experiment) if experiment else None
    training.findings = resume.with_omissions(pair, training.findings, put_in)
    diverging = divergences_in(training.findings)
    if diverging:
        ranked = [lines.with_callers(pair, finding) for finding in training.findings]
        training.findings = with_one_run_causes(pair, ranked)
        is_open = any(not each.confirmed or each.kind in OF_A_SEED for each in diverging)
        is_settled = diverging[0].kind == Kind.RESUME and diverging[0].confirmed
        if is_open and not training.comparisons and not is_settled:
            training.gaps.append(obstacle or Gap("the steps themselves", f"only the logs were compared. {_REPLAY}"))
    else:
        _judge_drift(pair, parting, training, obstacle)
    return training


def _replay(pair: RunPair, experiment: Experiment, training: TrainingComparison) -> Optional[Gap]:
    """Runs the first and last steps that both runs kept, and the first after the logs part. Returns any obstacle."""
    own_ids, other_ids = _kept_steps(pair, experiment)
    common = [index for index in pair.indices if index in own_ids and index in other_ids]
    parted = [finding.step for finding in training.findings if finding.step and finding.kind not in OF_A_SEED]
    after_parting = [index for index in common if parted and index >= parted[0]]
    logs = [rows.tables_of_all(run, rows.tables_of(step)) for run, step in zip(pair.runs, pair.steps(pair.indices[0]))]
    latest = _NONE_KEPT
    for index in sorted({*common[:1], *after_parting[:1], *common[-1:]}):
        columns = rows.logged_columns(logs, pair.steps(index))
        if not columns and any(each.meets_inside for each in training.comparisons.values()):
            latest = _ROWS_NOT_KEPT
        else:
            latest = _compare_steps(pair, experiment, index, (own_ids[index], other_ids[index]), columns)
        if not latest.obstacle:
            training.comparisons[index] = latest
        elif training.comparisons:
            training.gaps.append(Gap(f"step {index}, from one state", latest.obstacle))
    if any(step.replicas > 1 for index in training.comparisons for step in pair.steps(index)):
        training.gaps.append(Gap("the update, from one state", "of several replicas, only the first is compared"))
    if not latest.obstacle:
        return None
    return Gap("the steps themselves", f"they could not be run from one state, as {latest.obstacle}", latest.remedy)


def _kept_steps(pair: RunPair, experiment: Experiment) -> list[dict[int, int]]:
    """Returns, for each run, the id of each step that can be run again, by its index."""
    found = []
    for run, kept in zip(pair.runs, experiment.kept):
        found.append({index: step_id for index, step_id in run.kept_steps.items() if step_id in kept})
    return found


def _put_state_in(pair: RunPair, experiment: Experiment, resumed_at: int, held: dict[int, int]) -> Optional[str]:
    """Runs the kept step of each run that is nearest after a restore. The two need not have the same index."""
    own_ids, other_ids = _kept_steps(pair, experiment)
    if not own_ids or not other_ids:
        return None

    def nearness(index: int) -> tuple[bool, int]:
        return index < resumed_at, abs(index - resumed_at)

    own, other = pair.candidate.steps[min(own_ids, key=nearness)], pair.reference.steps[min(other_ids, key=nearness)]
    if own.is_split or other.is_split:
        return None
    variables = {**pair.matched_in_steps(own.index, other.index), **held}
    comparison = experiment.run(_question(own, other, (own_ids[own.index], other_ids[other.index]), variables))
    if comparison.obstacle or comparison.differences:
        return None
    state = "weights, optimizer state" if held else "weights"
    results = "loss, gradients and update" if comparison.tally[-1] else "loss and gradients"
    return (
        f"With one run's {state}, batch and random bits put into the other's step, the {pair.names[0]}'s step "
        f"{own.index} and the {pair.names[1]}'s step {other.index} give the same {results}."
    )


def _compare_steps(
    pair: RunPair, experiment: Experiment, index: int, ids: tuple[int, int], columns: tuple[LoggedColumn, ...]
) -> StepComparison:
    """Runs one step of both runs from one state, unless the logs show that they cannot be compared."""
    own, other = pair.steps(index)
    have_as_many_parts = len(own.parts) // own.replicas == len(other.parts) // other.replicas
    accumulates = any(step.of_first_replica.is_split for step in (own, other))
    if accumulates and not have_as_many_parts:
        obstacle = "one adds up the gradients of more pieces of its batch than the other"
        return StepComparison(obstacle=obstacle, remedy=SAME_START)
    if unmatched_variables(SearchPoint(When.START, pair, index, Parting(0, None))):
        remedy = "Give both models the same layers and sizes."
        return StepComparison(obstacle="one trains variables that the other lacks", remedy=remedy)
    question = _question(own, other, ids, pair.matched_in_steps(index, index))
    question = question._replace(is_paired_by_value=pair.start_alike, columns=columns)
    if accumulates or not have_as_many_parts:
        question = question._replace(losses=(None, None))
    return experiment.run(question)


def _question(own: LoggedStep, other: LoggedStep, ids: tuple[int, int], variables: dict[int, int]) -> StepPair:
    return StepPair(
        ids,
        variables,
        is_paired_by_value=True,
        rows=(own.rows, other.rows),
        replicas=(own.replicas, other.replicas),
        losses=(own.of_first_replica.loss, other.of_first_replica.loss),
    )


def _merge_with_replay(pair: RunPair, parting: Parting, training: TrainingComparison) -> None:
    """Adds the replay's findings. They come first, and replace what the logs only suggested about the step."""
    if not training.comparisons:
        return
    seen, found = training.findings, _found_by_replay(pair, parting, training)
    steps_differ = any(finding.severity == DIVERGENCE for finding in found)
    if all(each.makes_the_same_labels for each in training.comparisons.values()):
        seen = [each for each in seen if not labels.is_about_labels(each)]
    kept = []
    for finding in seen:
        same_kind = next((at for at, each in enumerate(found) if each.kind == finding.kind), None)
        if same_kind is not None:
            found[same_kind] = _joined(finding, found[same_kind])
        elif not (_is_a_guess(finding) and steps_differ) and not (finding.severity == NOTE and found):
            kept.append(finding)
    # A cause with a name says more about its line than a plain difference there.
    named = {each.location for each in found if each.kind != Kind.COMPUTATION}
    found.sort(key=lambda finding: finding.kind == Kind.COMPUTATION and finding.location in named)
    if kept or steps_differ:
        kept = _with_other_draws(kept, training)
    of_variables = [each for each in kept if each.kind == Kind.VARIABLE_SET]
    ranked = [*of_variables, *found, *(each for each in kept if each not in of_variables)]
    training.findings = _with_chance_last(ranked)


def _is_a_guess(finding: Finding) -> bool:
    kind = Kind(finding.kind)
    return kind in IN_THE_STEP or (kind in (Kind.OPTIMIZER_CONFIG, Kind.RANDOM_DRAWS) and not finding.confirmed)


def _joined(seen: Finding, found: Finding) -> Finding:
    """Joins what the logs showed and what the replay found, where both are of one kind."""
    if seen.kind == Kind.DATA_VALUES or (_is_a_guess(seen) and seen.kind != Kind.LOSS_BROADCAST):
        step = min(found.step or 0, seen.step or 0) if seen.severity == found.severity else found.step
        return dataclasses.replace(found, step=step)
    # The setting or the shape that was read says more than the op in which it takes effect.
    shown = [seen.location, *seen.related[:1], found.location, *found.related[:1], *seen.related[1:]]
    proof = sentences(seen.proof, found.proof) or None
    return with_lines(dataclasses.replace(seen, proof=proof, owners=()), shown)


def _with_other_draws(findings: list[Finding], training: TrainingComparison) -> list[Finding]:
    """Adds a finding for other random draws, which only a replay can show behind other weights or batches."""
    drawing = ((index, each.other_draws) for index, each in training.comparisons.items() if each.other_draws)
    index, op = next(drawing, (0, None))
    if op is None or any(each.kind == Kind.RANDOM_DRAWS and each.confirmed for each in findings):
        return findings
    proof = "Each step was run again from its own state, and this op had other seeds or drew other numbers."
    drawn = forward.draw_words(op.layer or op.type, [op.location]).finding(index, proof)
    return [*(each for each in findings if each.kind != Kind.RANDOM_DRAWS), drawn]


def _found_by_replay(pair: RunPair, parting: Parting, training: TrainingComparison) -> list[Finding]:
    seen = {Kind(finding.kind): finding for finding in training.findings if finding.severity == DIVERGENCE}
    # Whatever differs between runs whose weights agree to the end has no effect on them.
    has_no_effect = not seen and parting.first_difference is None and bool(pair.weight_distances) and not pair.is_coarse
    found: dict[object, Finding] = {}
    for index, comparison in training.comparisons.items():
        scaling = loss_scaling.in_a_replay(pair, index, comparison)
        known = {*seen, Kind.LOSS_SCALING} if scaling is not None else set(seen)
        for difference in comparison.differences:
            for finding in replayed.in_training(pair, index, comparison, difference):
                if _follows_from(known, pair, difference, finding):
                    continue
                if finding.kind == Kind.LOSS_BROADCAST:
                    known.add(Kind.LOSS_BROADCAST)
                if finding.kind == Kind.COMPUTATION and difference.phase is StepPhase.INPUT:
                    finding = _as_other_inputs(finding, seen.get(Kind.DATA_VALUES))
                is_harmless = comparison.cancels or (has_no_effect and difference.phase is not StepPhase.STATE)
                found.setdefault((finding.kind, finding.location), as_cancelled(finding) if is_harmless else finding)
                training.chart = training.chart or replayed.chart_of(pair.names, difference)
        if scaling and not comparison.cancels and not has_no_effect:
            found.setdefault(Kind.LOSS_SCALING, scaling[0])
    return list(found.values())


def _follows_from(known: set[Kind], pair: RunPair, difference: OpDifference, finding: Finding) -> bool:
    """Tells whether the replay has only met the effect of a cause that is known already."""
    kind, is_in_the_update = Kind(finding.kind), difference.phase is StepPhase.UPDATE
    is_the_scale = loss_scaling.is_the_scale(pair, finding.step or 0, difference.ratio)
    effects = {
        Kind.DATA_VALUES: difference.reads_lone_input,
        Kind.LAYER_STATE: difference.is_in_a_layers_constants and kind is Kind.COMPUTATION,
        Kind.VARIABLE_SET: kind is Kind.TRAINING_FLAG and is_at_a_freeze(pair, finding),
        Kind.LOSS_BROADCAST: kind is Kind.LOSS_REDUCTION,
        Kind.LOSS_SCALING: kind is Kind.LOSS_REDUCTION or is_in_the_update or is_the_scale,
        Kind.OPTIMIZER_STATE: is_in_the_update and Kind.OPTIMIZER_CONFIG not in known,
    }
    return any(effects.get(cause) for cause in known)


def _as_other_inputs(finding: Finding, seen: Optional[Finding]) -> Finding:
    """Joins how the logs say that the inputs differ with the op at which the replay found it."""
    if seen is None:
        return finding
    message = f"{seen.message} {finding.message}"
    return dataclasses.replace(finding, kind=seen.kind, subject=seen.subject, message=message, fix=seen.fix)


def _with_chance_last(findings: list[Finding]) -> list[Finding]:
    """Puts the effects of other seeds last. Beside two other kinds of divergence they are only warnings."""
    kinds: set[str] = set()
    ranked = []
    for finding in sorted(findings, key=lambda each: (each.severity != DIVERGENCE, each.kind in OF_A_SEED)):
        is_surplus = len(kinds) > 1 and finding.kind in OF_A_SEED and finding.severity == DIVERGENCE
        ranked.append(dataclasses.replace(finding, severity=WARNING) if is_surplus else finding)
        kinds.add(finding.kind)
    return ranked


def _judge_drift(pair: RunPair, parting: Parting, training: TrainingComparison, obstacle: Optional[Gap]) -> None:
    """Notes or lists as a gap weights that part with no cause. It is rounding only if steps agree early and late."""
    drift, step = largest_drift(pair), parting.first_difference
    if drift is None or step is None or drift <= NEGLIGIBLE:
        return
    seen = f"weights drift apart little by little from about step {step}, by up to {drift:.0%} of their movement"
    if not training.steps_agree or max(training.comparisons) < pair.indices[-1] // 2:
        reason = f"the {seen}. Rounding does that, and so does a small difference in the step"
        hindrance = f"{obstacle.reason.capitalize()}." if obstacle else ""
        remedy = obstacle.remedy if obstacle else _REPLAY
        training.gaps.append(Gap("the training", sentences(f"{reason}.", hindrance), remedy))
        return
    message = f"The {seen}. The steps themselves agree, so training has magnified rounding."
    fix, shown = Fix("To make the runs match, compare in float64."), lines.training_lines(pair, pair.indices[0])
    training.findings.append(
        make_finding(Kind.ROUNDING, "weights", message, fix, shown, step, proof=training.sentence(), severity=NOTE)
    )
