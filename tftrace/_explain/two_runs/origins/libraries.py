"""Words `library-change`: both runs have the same line, and their versions of a library treat it differently."""

import dataclasses
import re
from collections.abc import Iterable

from tftrace._explain.finding import Finding, Fix, lines_with_owners, place_of
from tftrace._explain.two_runs.logs.pair import RunPair
from tftrace._explain.two_runs.logs.steps import LoggedStep, TrainingRun
from tftrace._explain.wording import sentences
from tftrace._log.comparison import ForwardPass, LayerCall
from tftrace._log.events import Location
from tftrace._log.inference import InferenceBatch
from tftrace._log.kinds import OF_A_SEED, Kind
from tftrace._log.same_step import OpDifference

# These come of what a line computes, and of nothing that the program passes in.
_OF_A_LINE = (
    Kind.COMPUTATION,
    Kind.MASK,
    Kind.TRAINING_FLAG,
    Kind.VARIABLE_SET,
    Kind.METRIC,
    Kind.REGULARIZATION,
    Kind.LOSS_REDUCTION,
    Kind.LOSS_BROADCAST,
    Kind.LOSS_DEFINITION,
    Kind.LOSS_SCALING,
    Kind.UNEXPLAINED,
)
_OF_A_SETTING = (Kind.LAYER_CONFIG, Kind.OPTIMIZER_CONFIG)
_COPY_WEIGHTS = Fix("Nothing, unless the runs must match exactly. Then copy the weights with set_weights.")
_CONSTANTS = r"""(\w+=|[-\d., \[\]]|(?<=\d)e|"[^"]*"|'[^']*'|True|False|None)*"""
_OLD_KERAS = Fix("For Keras 2's result, install tf-keras, set TF_USE_LEGACY_KERAS=1, and take Keras from tf.keras.")


def with_versions(pair: RunPair, findings: list[Finding], differences: Iterable[OpDifference]) -> list[Finding]:
    """Renames the findings at a line that both runs share, where they ran other versions. It adds none."""
    own, other = map(_versions_of, pair.runs)
    changed = [name for name in own if other.get(name, own[name]) != own[name]]
    if not changed or not findings:
        return findings
    own_names = " and ".join(f"{name} {own[name]}" for name in changed)
    other_names = " and ".join(f"{name} {other[name]}" for name in changed)
    sentence = f"The {pair.names[0]} runs {own_names}, and the {pair.names[1]} {other_names}."
    fix = Fix(f"For the {pair.names[1]}'s result, install {other_names}.")
    if own.get("Keras", "").startswith("3.") and other.get("Keras", "").startswith("2."):
        fix = _OLD_KERAS
    shared = {text for _, text in pair.candidate.lines if text} & {text for _, text in pair.reference.lines}
    for difference in differences:
        shared.difference_update(_lines_with_other_constants(pair, difference))
    by_cause: dict[object, Finding] = {}
    for index, finding in enumerate(findings):
        named = _named(pair, finding, shared, sentence, fix)
        # One change in a layer can show in several ops.
        by_cause.setdefault(place_of(named.location) if named.kind == Kind.LIBRARY_CHANGE else index, named)
    return list(by_cause.values())


def _versions_of(run: TrainingRun) -> dict[str, str]:
    """Returns a run's versions. One process can hold Keras 3 and tf-keras, so the layers say which was used."""
    started = run.started.versions
    keras = next((call.keras for call in _layers_of(run) if call.keras), started.get("keras"))
    return {name: text for name, text in (("Keras", keras), ("TensorFlow", started.get("tensorflow"))) if text}


def _lines_with_other_constants(pair: RunPair, difference: OpDifference) -> list[str]:
    """Returns the user's lines whose ops differ only in a number, which the program and no library changed."""
    own, other = (trail.unlike for trail in difference.trails)
    if [op.type for op in own] != [op.type for op in other] or difference.has_like_ops:
        return []
    calls = _layers_of(pair.candidate)
    users = {"", *(call.name for call in calls if call.user_defined or call.class_name == "Lambda")}
    return [op.location.source for op in own if op.location and op.layer in users]


def _layers_of(run: TrainingRun) -> list[LayerCall]:
    return [call for event in run.events if isinstance(event, (ForwardPass, InferenceBatch)) for call in event.layers]


def _named(pair: RunPair, finding: Finding, shared: set[str], sentence: str, fix: Fix) -> Finding:
    kind = Kind(finding.kind)
    if kind in OF_A_SEED:
        expected = "Other versions make other numbers of the same seed, so this is to be expected."
        own_fix = _COPY_WEIGHTS if kind is Kind.INITIAL_WEIGHTS else finding.fix
        return dataclasses.replace(finding, message=f"{finding.message} {expected}", fix=own_fix)
    is_same_line = finding.location is not None and all(line.source in shared for line in _lines_at_fault(finding))
    if not is_same_line or kind not in (*_OF_A_LINE, *_OF_A_SETTING):
        return finding
    if kind in _OF_A_SETTING and finding.subject != "the update" and not _passes_only_constants(pair, finding):
        return dataclasses.replace(finding, message=f"{finding.message} {sentence} Their defaults may differ.")
    message = f"The line is the same in both runs. {sentence} {finding.message}"
    advice: str = fix
    if kind in (Kind.MASK, Kind.TRAINING_FLAG, *_OF_A_SETTING):
        advice = sentences(fix, f"Or: {finding.fix}")
    return dataclasses.replace(finding, kind=Kind.LIBRARY_CHANGE.value, message=message, fix=advice)


def _passes_only_constants(pair: RunPair, finding: Finding) -> bool:
    """Tells whether the line makes a layer or an optimizer from nothing that the program could have changed."""
    if finding.location is None or finding.step:
        return False
    step = pair.candidate.steps[pair.indices[0]] if pair.indices else LoggedStep(0)
    made = [(call.class_name, call.created_at) for call in step.layers]
    made += [(update.optimizer.class_name, update.optimizer.created_at) for update in step.updates]
    classes = {name for name, line in made if line == finding.location}
    calls = [re.search(rf"\b{re.escape(name)}\(([^()]*)\)", finding.location.source) for name in classes]
    arguments = [call.group(1) for call in calls if call]
    return bool(arguments) and all(re.fullmatch(_CONSTANTS, each) for each in arguments)


def _lines_at_fault(finding: Finding) -> list[Location]:
    """Returns a finding's first line, and the other run's counterpart if that comes next."""
    shown = lines_with_owners(finding)[:2]
    owners = {owner for _, owner in shown}
    if len(owners - {"", "both runs"}) < 2:
        shown = shown[:1]
    return [line for line, _ in shown]
