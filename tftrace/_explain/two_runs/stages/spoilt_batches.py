"""data-values: one run's feed gives the same batch again, or overwrites a batch before it is used."""

from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.proof import Fix
from tftrace._explain.two_runs import lines, rows, wording
from tftrace._explain.two_runs.pair import Pair, Side
from tftrace._explain.two_runs.rows import Table
from tftrace._explain.two_runs.stages import feeding
from tftrace._explain.two_runs.training import TrainingRun
from tftrace._log.events import Location
from tftrace._log.kinds import Kind

# Keras and tf.data read about this many batches ahead at most.
_READ_AHEAD = 32


def spoilt_batch(pair: Pair, index: int) -> Optional[Finding]:
    """For a step whose inputs are known to differ."""
    for check in (_overwritten, _repeated):
        for side in pair.sides(index):
            finding = check(pair, side)
            if finding is not None:
                return finding
    return None


def _batch(run: TrainingRun, index: int) -> list[Table]:
    return rows.tables_of(run.steps[index]) if index in run.steps else []


def _in_place(own: list[Table], other: list[Table], is_input: bool) -> bool:
    """Whether the inputs, or else the labels, are equal row by row."""
    mine, theirs = ([table for table in tables if table.is_input is is_input] for tables in (own, other))
    return bool(mine) and len(mine) == len(theirs) and all(map(rows.same_in_order, mine, theirs))


def _overwritten(pair: Pair, side: Side) -> Optional[Finding]:
    """Its inputs are those of a later batch, and its labels are not, or it then gets those inputs again."""
    index, own = side.step.index, rows.tables_of(side.step)
    ahead = range(index + 1, index + _READ_AHEAD)
    later = next((at for at in ahead if _in_place(own, _batch(side.other, at), is_input=True)), None)
    # An earlier batch comes again in the next epoch, and so is a later one too.
    if later is None or any(_in_place(own, _batch(side.other, at), is_input=True) for at in range(index)):
        return None
    due = rows.tables_of(side.other_step)
    keeps_labels = _in_place(own, due, False) and not _in_place(own, _batch(side.other, later), False)
    comes_again = any(_in_place(own, _batch(side.run, at), True) for at in range(index + 1, later + 1))
    # A run that begins elsewhere in the same order, or in another order, still meets the batch that was due.
    is_lost = not any(_in_place(due, _batch(side.run, at), True) for at in side.run.steps)
    if not (keeps_labels or comes_again) or not is_lost:
        return None
    message = (
        f"At step {index} the {side.run.name} trains on the inputs that the {side.other.name} has at step {later}"
        f"{', with the labels of this step' if keeps_labels else ''}. Its feed refills one array, and batches are "
        "read ahead without being copied."
    )
    fix = Fix("Make a new array for each batch, or yield a copy.")
    proof = f"The rows of both runs were matched by their summaries. Those of step {index} never reach the model."
    return wording.finding(Kind.DATA_VALUES, "overwritten batches", message, fix, _lines(side), index, proof=proof)


def _repeated(pair: Pair, side: Side) -> Optional[Finding]:
    index, before = side.step.index, _batch(side.run, side.step.index - 1)
    if not before or not rows.same_inputs(before, rows.tables_of(side.step)):
        return None
    message = (
        f"At step {index} the {side.run.name} gets the same batch again, and the {side.other.name} gets other rows. "
        "Its feed does not move on, or its iterator is made anew for each step."
    )
    fix = Fix("Advance the position inside the generator's loop, and make the iterator once.")
    proof = f"The summaries of its inputs are equal at steps {index - 1} and {index}."
    return wording.finding(Kind.DATA_VALUES, "training rows", message, fix, _lines(side), index, proof=proof)


def _lines(side: Side) -> list[Optional[Location]]:
    """Only this run is at fault, so its lines come first."""
    made = side.fit.batches_from if side.fit else ()
    return [*made, *lines.only_in(side.run, side.other, "data")[:3], *map(feeding.feeding_line, (side, side.opposite))]
