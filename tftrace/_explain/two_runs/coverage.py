"""Says how far two runs were compared. A gap has a remedy where both runs did work that was not compared."""

from collections.abc import Iterator

from tftrace._explain.explanation import Gap
from tftrace._explain.two_runs import rows
from tftrace._explain.two_runs.pair import Pair, Side
from tftrace._explain.two_runs.training import TrainingRun
from tftrace._explain.two_runs.wording import few_names
from tftrace._explain.wording import count
from tftrace._log.events import (
    Call,
    Dropped,
    Event,
    Gradient,
    InternalError,
    Raised,
    Trace,
    Unchecked,
    Update,
    dropped_totals,
)

# A trace that Keras made is named after the method that the user called, as in "predict/one_step_on_data".
_INFERENCE_METHODS = ("evaluate", "predict", "test_on_batch", "predict_on_batch")
_NOT_HELD = "this log, or part of one, does not hold"


def summary(pair: Pair) -> str:
    gradients = sum(all(step.norms for step in pair.steps(index)) for index in pair.indices)
    batches = sum(all(step.batches for step in pair.steps(index)) for index in pair.indices)
    samples = len(pair.weight_distances) + all(0 in run.weights for run in pair.runs)
    return (
        f"Compared {count(len(pair.matched), 'variable')} over {count(pair.indices[-1] + 1, 'step')}: gradients at "
        f"{gradients}, batches at {batches}, and the weights {count(samples, 'time')}."
    )


def did_work(events: list[Event]) -> bool:
    return any(isinstance(event, (Call, Gradient, Update)) for event in events)


def gaps(pair: Pair) -> list[Gap]:
    found = [*_uncompared_training(pair), *_uncompared_inference(pair)]
    for side in pair.sides(pair.indices[0]):
        found += _gaps_of_one_run(pair, side)
    return list(dict.fromkeys(found))


def gaps_without_steps(pair: Pair) -> list[Gap]:
    """For a pair in which a run holds no training."""
    reason = (
        "it holds no gradient of a variable; train inside the record() block, with functions first traced inside one"
    )
    untrained = [Gap(f"the {run.name}", reason) for run in pair.runs if not run.steps]
    uncompared = list(_uncompared_inference(pair))
    if not uncompared and all(did_work(run.events) for run in pair.runs):
        remedy = "Compare their results yourself, or record both as they train."
        uncompared = [Gap("the functions that both runs called", "only training is compared", remedy)]
    return uncompared + untrained


def _uncompared_training(pair: Pair) -> Iterator[Gap]:
    if not pair.weight_distances and not any(pair.norm_pairs(index) for index in pair.indices):
        yield Gap(
            "the training",
            "the logs hold neither gradients nor weights that can be laid side by side",
            'Record both runs with taps, let both update their weights, and save the logs without omit="weights".',
        )


def _uncompared_inference(pair: Pair) -> Iterator[Gap]:
    own, other = map(_inference_in, pair.runs)
    if own and other:
        yield Gap(
            f"evaluation and prediction ({few_names([*own, *other])})",
            "both runs did it, and only training is compared",
            "Compare those results yourself, and record only the training.",
        )


def _inference_in(run: TrainingRun) -> list[str]:
    """The names of the functions that ran a model without training it."""
    gradients = run.of(Gradient)
    training_calls = {event.call for event in (*gradients, *run.of(Update))}
    calls = run.of(Call)
    training_traces = {call.trace for call in calls if call.call in training_calls}
    last_calls = {call.trace: call.order for call in calls}
    # A function that is called before an eager gradient may be part of that gradient's forward pass.
    last_eager_gradient = max((event.order for event in gradients if not event.site.in_graph), default=-1)
    names = []
    for trace in run.of(Trace):
        if trace.id not in last_calls or trace.id in training_traces or trace.for_dataset:
            continue
        method, made_by_keras, _ = trace.function.partition("/")
        if made_by_keras and method in _INFERENCE_METHODS:
            names.append(method)
        elif _computes_from_variables(trace) and last_calls[trace.id] > last_eager_gradient:
            names.append(trace.function)
    return names


def _computes_from_variables(trace: Trace) -> bool:
    return trace.user_defined and bool(trace.variables) and bool(trace.inputs) and trace.outputs not in ("", "None")


def _gaps_of_one_run(pair: Pair, side: Side) -> Iterator[Gap]:
    run, last = side.run, pair.indices[-1]
    if max(run.steps) > last:
        why = f"the {side.other.name} ends there" if pair.move_alike else "only one of the runs updates its weights"
        steps = f"steps {last + 1} to {max(run.steps)}" if max(run.steps) > last + 1 else f"step {last + 1}"
        yield Gap(f"{steps} of the {run.name}", why)
    if not run.weights.get(0):
        yield Gap(f"the starting weights of the {run.name}", f"{_NOT_HELD} them")
    if not rows.tables_of(side.step):
        yield Gap(f"the first batch of the {run.name}", f"{_NOT_HELD} it")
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
