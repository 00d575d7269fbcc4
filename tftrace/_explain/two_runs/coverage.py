"""Says how far two runs were compared. A gap has a remedy where both runs did work that was not compared."""

from collections.abc import Iterator

from tftrace._explain.explanation import Gap
from tftrace._explain.two_runs import rows
from tftrace._explain.two_runs.pair import Pair, Side
from tftrace._explain.two_runs.training import TrainingRun
from tftrace._explain.wording import count
from tftrace._log.events import (
    Call,
    Dropped,
    Event,
    Gradient,
    InternalError,
    Raised,
    Unchecked,
    Update,
    dropped_totals,
)
from tftrace._log.inference import Inference

_NOT_HELD = "this log, or part of one, does not hold"


def summary(pair: Pair) -> str:
    """Of the training. Empty unless both runs have some."""
    if not pair.indices:
        return ""
    gradients = sum(all(step.norms for step in pair.steps(index)) for index in pair.indices)
    batches = sum(all(step.batches for step in pair.steps(index)) for index in pair.indices)
    samples = len(pair.weight_distances) + all(0 in run.weights for run in pair.runs)
    return (
        f"Compared {count(len(pair.matched), 'variable')} over {pair.span}: gradients at "
        f"{gradients}, batches at {batches}, and the weights {count(samples, 'time')}."
    )


def did_work(events: list[Event]) -> bool:
    return any(isinstance(event, (Call, Gradient, Inference, Update)) for event in events)


def gaps(pair: Pair, has_inference: bool) -> list[Gap]:
    """`has_inference` says that both runs evaluated or predicted, which has gaps of its own."""
    if pair.indices:
        found = list(_uncompared_training(pair))
        for side in pair.sides(pair.indices[0]):
            found += [*_gaps_in_training(pair, side), *_gaps_of_recording(side.run)]
        return list(dict.fromkeys(found))
    found = [gap for run in pair.runs for gap in _gaps_of_recording(run)]
    if has_inference:
        found += [Gap(f"the training of the {run.name}", "only that run trained") for run in pair.runs if run.steps]
        return list(dict.fromkeys(found))
    return [*_without_common_work(pair), *dict.fromkeys(found)]


def _without_common_work(pair: Pair) -> Iterator[Gap]:
    if all(did_work(run.events) for run in pair.runs):
        reason = "they have neither training nor a model's inputs and outputs in common"
        yield Gap("all that the runs did", reason, "Record both as they train, or as they run on the same rows.")
    reason = (
        "it holds no gradient of a variable; train inside the record() block, with functions first traced inside one"
    )
    yield from (Gap(f"the {run.name}", reason) for run in pair.runs if not run.steps and not run.of(Inference))


def _uncompared_training(pair: Pair) -> Iterator[Gap]:
    if not pair.weight_distances and not any(pair.norm_pairs(index) for index in pair.indices):
        yield Gap(
            "the training",
            "the logs hold neither gradients nor weights that can be laid side by side",
            'Record both runs with taps, let both update their weights, and save the logs without omit="weights".',
        )


def _gaps_in_training(pair: Pair, side: Side) -> Iterator[Gap]:
    run, last = side.run, pair.indices[-1]
    if max(run.steps) > last:
        why = f"the {side.other.name} ends there" if pair.move_alike else "only one of the runs updates its weights"
        steps = f"steps {last + 1} to {max(run.steps)}" if max(run.steps) > last + 1 else f"step {last + 1}"
        yield Gap(f"{steps} of the {run.name}", why)
    if min(run.steps) < pair.indices[0]:
        yield Gap(
            f"the first {count(pair.indices[0], 'step')} of the {run.name}", f"the {side.other.name} resumes after them"
        )
    if not run.weights.get(min(run.steps)):
        yield Gap(f"the starting weights of the {run.name}", f"{_NOT_HELD} them")
    if not rows.tables_of(side.step):
        yield Gap(f"the first batch of the {run.name}", f"{_NOT_HELD} it")


def _gaps_of_recording(run: TrainingRun) -> Iterator[Gap]:
    for raised in run.of(Raised):
        if raised.left_block:
            remedy = "Explain that run by itself, mend the error, and record it again."
            yield Gap(f"the rest of the {run.name}", f"it ended with {raised.failure.type}", remedy)
    for unchecked in run.of(Unchecked):
        yield Gap(f"{unchecked.subject}, in the {run.name}", unchecked.reason)
    for dropped in dropped_totals(run.of(Dropped)):
        yield Gap(f"{dropped.count} {dropped.what} of the {run.name}", dropped.reason)
    for error in run.of(InternalError):
        yield Gap(f"part of the {run.name}", f"tftrace failed in {error.where} with {error.failure.type}")
