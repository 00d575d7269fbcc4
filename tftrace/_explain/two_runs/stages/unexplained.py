"""unexplained: the last rows of the table, for a difference that no stage accounts for."""

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import lines, wording
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._log.kinds import Kind


def gradients(symptom: Symptom) -> Finding:
    return _finding(symptom.pair, symptom.index, "gradients")


def weights(symptom: Symptom) -> Finding:
    since = symptom.parting.last_agreement
    return _finding(symptom.pair, since if since in symptom.pair.indices else symptom.index - 1, "weights")


def _finding(pair: Pair, index: int, what: str) -> Finding:
    message = (
        f"The {what} differ from step {index}, and no difference in the start, the optimizer, the batch, the flags "
        "or the loss explains it."
    )
    shown = lines.alternate(*map(lines.loss_lines, pair.sides(index)))
    fix = "Record both runs again with keep_gradients for that step and watch=[model], and compare the values."
    numbers = wording.step_numbers(pair, index)
    return wording.finding(Kind.UNEXPLAINED, what, message, fix, shown, index, proof=wording.SUSPECT, numbers=numbers)
