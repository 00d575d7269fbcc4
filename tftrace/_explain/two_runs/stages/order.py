"""data-order: the words for runs that see the same rows in another order."""

from typing import Optional

import numpy as np

from tftrace._explain.finding import Finding
from tftrace._explain.proof import Fix
from tftrace._explain.two_runs import rows, wording
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.two_runs.stages import feeding
from tftrace._explain.two_runs.training import TrainingRun
from tftrace._log.kinds import Kind


def other_order(pair: Pair, index: int, what: str, proof: Optional[str]) -> Finding:
    """`what` completes a sentence about the candidate."""
    since = f", from step {index} on" if index else ""
    shown = feeding.data_lines(pair, index, "Shuffle")
    fix = Fix("Shuffle or sort in neither run, or in both with one buffer, seed and reshuffle_each_iteration=False.")
    reasons = []
    for side in pair.sides(index):
        fit, name = side.fit, side.run.name
        shuffles = feeding.pipeline_stages(side.run, side.step, "Shuffle")
        if fit and fit.arguments.get("x") != "dataset" and fit.arguments.get("shuffle") != "False":
            default = "" if "shuffle" in fit.arguments else ", as shuffle=True is its default"
            reasons.append(f"The {name}'s fit shuffles in every epoch{default}.")
            shown.insert(0, fit.location)
            fix = Fix("Pass shuffle=False to fit, and feed both runs one ordering.")
        elif shuffles:
            reasons.append(f"The {name}'s dataset has a shuffle with a buffer of {shuffles[0].size}.")
        if _starts_with_one_class(side.run):
            reasons.append(f"The {name}'s first batches hold one class only.")
    if not reasons:
        reasons.append("One of them shuffles, sorts or slices its rows differently.")
    message = wording.sentences(f"The {pair.candidate.name} {what}{since}.", *reasons)
    return wording.finding(Kind.DATA_ORDER, "order of the rows", message, fix, shown, index, proof=proof)


def _starts_with_one_class(run: TrainingRun) -> bool:
    batches = [rows.tables_of(step) for step in list(run.steps.values())[:2]]
    labels = [tables[-1].rows for tables in batches if tables and not tables[-1].is_input]
    return len(labels) == 2 and len(labels[0]) > 3 and rows.distinct_count(np.concatenate(labels)) == 1
