"""Compares the batches of a step: their size here, and then their inputs and labels."""

import dataclasses
from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.proof import Fix
from tftrace._explain.two_runs import rows, wording
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.stages import feeding, inputs, labels
from tftrace._explain.two_runs.stages.spoilt_batches import spoilt_batch
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._log.kinds import Kind

_REMAINDER_FIX = Fix("Keep the short batch in both runs or in neither: see drop_remainder, and repeat before batch.")


def other_batch(symptom: Symptom) -> Optional[Finding]:
    return _compare(symptom.pair, symptom.index)


def _compare(pair: Pair, index: int) -> Optional[Finding]:
    own, other = map(rows.tables_of, pair.common_parts(index))
    if not own or not other:
        return None
    if len(own[0].rows) != len(other[0].rows):
        return _batch_size(pair, index, len(own[0].rows), len(other[0].rows))
    # Equal predictions show that the inputs differ only in form, as when one model does its own scaling.
    if not rows.same_inputs(own, other) and not pair.same_predictions(index):
        return spoilt_batch(pair, index) or inputs.other_inputs(pair, index, own, other)
    return labels.other_labels(pair, index, own, other)


def next_kept_batch(symptom: Symptom) -> Optional[Finding]:
    """Late batches are only sampled. They do not depend on the weights, so the next sample serves."""
    pair, index = symptom.pair, symptom.index
    if not symptom.may_follow_an_update:
        return None
    kept = next((at for at in pair.indices if at >= index and all(step.batches for step in pair.steps(at))), None)
    if kept is None or kept == index:
        return None
    cause = _compare(pair, kept)
    if cause is None:
        return None
    message = f"The gradients part at step {index}, whose batch was not kept. {cause.message}"
    return dataclasses.replace(cause, step=index, message=message)


def _batch_size(pair: Pair, index: int, own: int, other: int) -> Finding:
    message = (
        f"At step {index} the {pair.candidate.name}'s batch has {own} rows and the {pair.reference.name}'s has {other}."
    )
    if index:
        message += (
            " Until then the batches matched: one run trains on the short last batch of an epoch, and the"
            " other drops it (drop_remainder), fills it from the next epoch, or changes its batch size."
        )
        fix = _REMAINDER_FIX
    else:
        fix = Fix("Use the same batch size in both runs.")
        for side in pair.sides(index):
            if side.fit_argument("x") == "arrays" and not side.fit_argument("batch_size"):
                message += f" The {side.run.name} passes no batch_size to fit, whose default is 32."
    message = wording.sentences(message, feeding.held_out(pair, index))
    shown = feeding.data_lines(pair, index, "Batch")
    seen = f"The rows were counted in the tensors that entered each run's forward pass at step {index}."
    proof = wording.sentences(seen, wording.effect_on_gradients(pair, index))
    return wording.finding(Kind.DATA_VALUES, "batch size", message, fix, shown, index, proof=proof)


def dropped_remainder(symptom: Symptom) -> Optional[Finding]:
    """The runs agree until one stops, and the other has just a short batch to go."""
    last = symptom.index
    for side in symptom.sides:
        if max(side.run.steps) != last + 1 or max(side.other.steps) > last:
            continue
        short, full = side.run.steps[last + 1].rows, side.step.rows
        if not short or not full or short >= full:
            continue
        message = (
            f"The {side.run.name} also trains on a short last batch of {short} rows, after full batches of "
            f"{full}. The {side.other.name} drops that remainder."
        )
        shown = feeding.data_lines(symptom.pair, last, "Batch")
        proof = (
            f"The runs agree up to step {last}, where the {side.other.name}'s log ends. The {side.run.name}'s holds "
            f"one more gradient, taken from {short} rows."
        )
        return wording.finding(Kind.DATA_VALUES, "last batch", message, _REMAINDER_FIX, shown, last + 1, proof=proof)
    return None
