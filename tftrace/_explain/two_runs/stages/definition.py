"""loss-definition: predictions and labels match, and the losses do not."""

import re
from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import lines, rows, wording
from tftrace._explain.two_runs.pair import Side
from tftrace._explain.two_runs.stages.labels import row_weights_given
from tftrace._explain.two_runs.stages.reduction import REDUCING_OPS
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._explain.two_runs.training import Step
from tftrace._log.events import Location
from tftrace._log.kinds import Kind

# Every way of writing a loss has some of these, so they tell nothing.
_GENERIC = REDUCING_OPS | {"Add", "AddV2", "AddN", "Sub", "Mul", "Neg", "Pack", "Reshape", "Squeeze", "ExpandDims"}
_GENERIC |= {"StridedSlice", "Fill", "BroadcastTo"}


def other_loss(symptom: Symptom) -> Optional[Finding]:
    """None where the losses have the same value and nothing shows why their gradients do not."""
    pair, index, sides = symptom.pair, symptom.index, symptom.sides
    own_ops = [_ops_of_one_run(side) for side in sides]
    same_value = pair.close(sides[0].step.loss, sides[1].step.loss)
    if not same_value:
        known = "The predictions" if symptom.same_predictions else "As far as they were kept, the weights"
        told = [f"{known} and the labels match at step {index}, but the losses are different functions of them."]
    elif any("StopGradient" in ops for ops in own_ops):
        told = [f"The losses match at step {index}, but only one run's has a stop_gradient."]
    else:
        return None
    fix = "Compute the loss with the same function and arguments in both runs."
    shown: list[Optional[Location]] = []
    for side, ops in zip(sides, own_ops):
        weighting = _row_weighting(side)
        if weighting:
            told.append(weighting)
            fix = "Weight the rows alike in both runs."
            if row_weights_given(side.opposite):
                # The other run's fit was given weights, and they did not reach its loss.
                fix += " A train_step must pass sample_weight on to compute_loss."
            shown = [*lines.loss_lines(side.opposite)[:1], lines.training_line(side)]
        if ops:
            told.append(f"Only the {side.run.name}'s uses {wording.few_names(ops)}.")
        term_weights = side.fit_argument("loss_weights")
        if term_weights and term_weights != side.opposite.fit_argument("loss_weights"):
            told.append(f"The {side.run.name} is compiled with loss_weights={term_weights}.")
    if _takes_logits(own_ops[0]) != _takes_logits(own_ops[1]):
        told.append("One run takes the outputs as logits and the other as probabilities: check from_logits.")
    choices = [lines.own_hints(side.run, side.other, "loss_choice") for side in sides]
    told += map(_quotation, sides, choices)
    shown += lines.differing_terms(pair, index)[:2]
    shown += [*lines.alternate(*choices)[:2], *lines.alternate(*map(lines.loss_lines, sides))]
    proof = wording.SUSPECT if same_value else _proof(symptom)
    message, numbers = wording.sentences(*told), wording.step_numbers(pair, index)
    return wording.finding(Kind.LOSS_DEFINITION, "loss", message, fix, shown, index, proof=proof, numbers=numbers)


def _proof(symptom: Symptom) -> Optional[str]:
    """Only where everything that the loss reads was kept."""
    own, other = (step.loss for step in symptom.steps)
    labels_kept = all(rows.label_count(rows.tables_of(step)) for step in symptom.steps)
    if own is None or other is None or not labels_kept or not symptom.same_predictions:
        return wording.SUSPECT
    return (
        f"At step {symptom.index} the fingerprints of the predictions agree to within "
        f"{wording.percent(symptom.pair.tolerance)}, and no labels differ. The losses are {own:.6g} and {other:.6g}."
    )


def _op_types(step: Step) -> list[str]:
    return list(dict.fromkeys(op.type.replace("SquaredDifference", "Square") for op in step.loss_ops))


def _ops_of_one_run(side: Side) -> list[str]:
    shared = _GENERIC.union(_op_types(side.other_step))
    return [op_type for op_type in _op_types(side.step) if op_type not in shared]


def _takes_logits(op_types: list[str]) -> bool:
    return any("CrossEntropyWithLogits" in op_type or op_type == "Log1p" for op_type in op_types)


def _row_weighting(side: Side) -> str:
    """A sentence, where this run's loss weights its rows and the other's may not."""
    own, other = (rows.label_count(rows.tables_of(step)) for step in (side.step, side.other_step))
    given = row_weights_given(side)
    reads_more = own > other > 0
    given_only_here = bool(given) and not set(given) & set(row_weights_given(side.opposite))
    if not reads_more and not given_only_here:
        return ""
    what = wording.few_names(given) or "a weight or mask"
    contrast = f"; the {side.other.name}'s does not" if own > other else ""
    return f"The {side.run.name}'s loss applies {what} to each row{contrast}."


def _quotation(side: Side, choices: list[Location]) -> str:
    """A sentence that shows the first of the lines, where the log has its source."""
    code = re.sub(r"\s*#.*", "", choices[0].source) if choices else ""
    return f"The {side.run.name} has `{code}`." if code else ""
