"""Words the kinds that cost time and change no result: `retracing` and `slow-graph`."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Optional

from tftrace._explain.finding import NOTE, WARNING, Finding, Fix, related_lines
from tftrace._explain.one_run.run import Run
from tftrace._explain.wording import count, listed
from tftrace._log.comparison import Batch, Fit
from tftrace._log.events import Call, Gradient, LargeConstant, NewShapes, Shape, SignatureChange, Trace, UnrolledLoop
from tftrace._log.kinds import Kind

_FEW, _MANY = 4, 12
# Traces that are each called often are worth a warning once they take this share of the run's time.
_NOTICEABLE = 0.1
# A call that compiles takes far longer than one that does not.
_COMPILING = 3
_HOW = {
    "shape": (
        "has a new shape",
        Fix(
            "Give the function an input_signature with None for the sizes that vary, set reduce_retracing=True, or pad."
        ),
    ),
    "dtype": ("has a new dtype", Fix("Cast {argument} to one dtype before the call.")),
    "value": (
        "is a Python value, and each new one needs its own graph",
        Fix("Pass {argument} as a tensor: tf.constant(...)."),
    ),
    "object": (
        "is a Python object that equals no earlier one",
        Fix("Pass the tensors themselves, or hold them in a namedtuple, a dict or a tf.experimental.ExtensionType."),
    ),
    "structure": ("is a container whose length or keys change", Fix("Stack {argument} into one tensor.")),
    "type": ("changes its type", Fix("Convert {argument} to a tensor before the call.")),
}
# A few eager steps are a check, and no training.
_FEWEST_EAGER_STEPS = 50


def retracing_findings(run: Run) -> Iterator[Finding]:
    """Reports traces and compilations that the program could have spared."""
    by_function: defaultdict[int, list[Trace]] = defaultdict(list)
    by_content: defaultdict[object, list[Trace]] = defaultdict(list)
    by_model: defaultdict[object, list[Trace]] = defaultdict(list)
    fits = {fit.location: fit for fit in run.of(Fit)}
    for trace in run.traces.values():
        if not run.calls[trace.id] or not trace.observed or trace.for_dataset:
            continue
        if trace.in_users_reach:
            by_function[trace.function_id].append(trace)
        elif trace.weights and trace.call_site in fits and trace.keras_method == "fit":
            by_model[trace.function, trace.call_site, trace.weights].append(trace)
    for traces in by_function.values():
        if len(traces) >= _FEW:
            yield from _new_signatures(run, traces)
        elif traces[0].user_defined:
            first = traces[0]
            by_content[first.definition, first.variables, tuple(first.inputs.items())].append(first)
    for traces in by_content.values():
        # A function made for each model or each setting, and then called often, is worth its trace.
        is_one_graph = len({(trace.digest, trace.weights) for trace in traces}) == 1
        is_seldom_called = _calls(run, traces) < 3 * len(traces)
        if len(traces) >= _FEW and (is_seldom_called or (is_one_graph and _is_noticeable(run, traces))):
            yield _new_functions(run, traces)
    for traces in by_model.values():
        one_of_each = list({trace.function_id: trace for trace in traces}.values())
        if len(one_of_each) >= _FEW:
            yield _compiled_again(run, one_of_each, fits[traces[0].call_site])
    yield from _new_shapes_under_xla(run)


def _new_signatures(run: Run, traces: list[Trace]) -> Iterator[Finding]:
    reasons: Counter[tuple[str, str]] = Counter()
    changes_by_reason: defaultdict[tuple[str, str], list[SignatureChange]] = defaultdict(list)
    for trace in traces:
        # A trace counts once for each of its reasons.
        reasons.update(dict.fromkeys(map(_reason_of, trace.changes), 1))
        for change in trace.changes:
            changes_by_reason[_reason_of(change)].append(change)
    if not reasons:
        return
    (argument, how), _ = reasons.most_common(1)[0]
    changes = changes_by_reason[argument, how]
    calls, last = _calls(run, traces), traces[-1]
    one_for_each_model = how == "object" and len({trace.variables for trace in traces}) == len(traces)
    numbers = changes[-1].is_number
    wasteful = calls < 2 * len(traces) or len(traces) >= _MANY or (numbers and len(traces) > _FEW)
    what, fix = _HOW.get(how, _HOW["type"])
    values = dict.fromkeys([changes[0].before, *(change.after for change in changes)])
    seen = "" if how == "structure" else f": {listed(values, 3)}"
    message = (
        f"{last.function} was traced {len(traces)} times in {count(calls, 'call')}, because {argument} {what}{seen}."
    )
    yield Finding(
        Kind.RETRACING.value,
        WARNING if wasteful and not one_for_each_model else NOTE,
        argument,
        f"{message} {_cost(traces)}",
        fix.format(argument=argument),
        last.call_site or last.definition,
        related_lines(last.call_site, last.definition if last.user_defined else None),
        step=traces[1].step,
    )


def _reason_of(change: SignatureChange) -> tuple[str, str]:
    """Returns the argument and how it changed. All changes to the structure of one container are one reason."""
    if change.how == "structure":
        return change.argument.split("[")[0], change.how
    return change.argument, change.how


def _calls(run: Run, traces: list[Trace]) -> int:
    return sum(run.calls[trace.id] for trace in traces)


def _cost(traces: list[Trace]) -> str:
    return f"The {count(len(traces) - 1, 'extra trace')} took {_extra_seconds(traces):.2g} s."


def _extra_seconds(traces: list[Trace]) -> float:
    return sum(trace.seconds for trace in traces[1:])


def _is_noticeable(run: Run, traces: list[Trace]) -> bool:
    return _extra_seconds(traces) >= _NOTICEABLE * (run.last_call_time - traces[0].time)


def _new_functions(run: Run, traces: list[Trace]) -> Finding:
    last = traces[-1]
    message = (
        f"A new tf.function was made from {last.function} {len(traces)} times, for "
        f"{count(_calls(run, traces), 'call')} with the same signature, and each was traced anew. {_cost(traces)}"
    )
    fix = Fix("Make the tf.function once, outside the loop, and pass what varies as tensors.")
    related = related_lines(last.call_site, last.definition)
    return Finding(
        Kind.RETRACING.value, WARNING, last.function, message, fix, last.call_site, related, step=traces[1].step
    )


def _compiled_again(run: Run, traces: list[Trace], fit: Fit) -> Finding:
    message = (
        f"fit traced the training step of one model {len(traces)} times, because each compile throws the last trace "
        f"away. {_cost(traces)}"
    )
    fix = Fix("Compile once, before the loop. To change the rate, call model.optimizer.learning_rate.assign(...).")
    severity = WARNING if len(traces) >= _MANY or _is_noticeable(run, traces) else NOTE
    location = fit.compiled_at or fit.location
    related = related_lines(location, fit.location)
    return Finding(Kind.RETRACING.value, severity, "compile", message, fix, location, related, step=traces[1].step)


def _new_shapes_under_xla(run: Run) -> Iterator[Finding]:
    by_trace = _calls_by_shape(run)
    for trace in run.traces.values():
        calls, later_seconds = by_trace[trace.id]
        is_wasteful = len(calls) >= _MANY or (len(calls) > _FEW and run.calls[trace.id] < 2 * len(calls))
        if not is_wasteful or not trace.for_user:
            continue
        usual = statistics.median(later_seconds or [0.0])
        if statistics.median(call.seconds for call in calls.values()) > _COMPILING * usual:
            yield _compiled_for_each_shape(run, trace, calls, usual)


class _CallsByShape(NamedTuple):
    """Holds a trace's first call with each set of shapes, and how long each of its other calls took."""

    first_calls: dict[tuple[Shape, ...], Call]
    later_seconds: list[float]


def _calls_by_shape(run: Run) -> defaultdict[Optional[int], _CallsByShape]:
    """Sorts the calls of each trace under XLA by the shapes of their arguments, or of the batch that they read."""
    under_xla: set[Optional[int]] = set()
    for trace in run.traces.values():
        if trace.jit_compile:
            under_xla.update((trace.id, trace.parent))
    under_xla.discard(None)
    with_arguments = {event.trace for event in run.of(NewShapes)}
    of_arguments: dict[object, tuple[Shape, ...]] = {event.call: event.shapes for event in run.of(NewShapes)}
    of_batches = {batch.call: tuple(column.shape for column in batch.columns) for batch in run.of(Batch)}
    found: defaultdict[Optional[int], _CallsByShape] = defaultdict(lambda: _CallsByShape({}, []))
    for call in run.of(Call):
        if call.trace in with_arguments:
            shapes = of_arguments.get(call.call)
        elif call.trace in under_xla:
            shapes = of_batches.get(call.call)
        else:
            continue
        first_calls, later_seconds = found[call.trace]
        if shapes is None or shapes in first_calls:
            later_seconds.append(call.seconds)
        else:
            first_calls[shapes] = call
    return found


def _compiled_for_each_shape(run: Run, trace: Trace, calls: dict[tuple[Shape, ...], Call], usual: float) -> Finding:
    varying = next((sizes for sizes in zip(*calls) if len(set(sizes)) > 1), tuple(calls))
    extra = list(calls.values())[1:]
    message = (
        f"{trace.function} got {len(calls):,} different shapes in {count(run.calls[trace.id], 'call')}, and XLA "
        f"compiles it again for each: {listed(map(str, varying), 3)}. The "
        f"{count(len(extra), 'extra compilation')} took {sum(call.seconds - usual for call in extra):.2g} s."
    )
    fix = Fix("Pad the inputs to a few fixed shapes, or turn jit_compile off.")
    fits = [fit.compiled_at for fit in run.of(Fit) if fit.location == trace.call_site]
    related = related_lines(trace.call_site, trace.definition if trace.user_defined else None, *fits)
    return Finding(Kind.RETRACING.value, WARNING, "XLA", message, fix, trace.call_site, related, step=extra[0].step)


def slow_graph_findings(run: Run) -> Iterator[Finding]:
    """Reports a graph that is far larger than its code, and a training that was left without one."""
    first_calls = {call.trace: call.seconds for call in reversed(run.of(Call))}
    for trace in run.traces.values():
        if trace.for_user and run.calls[trace.id]:
            seconds = f"Tracing took {trace.seconds:.2g} s"
            if trace.id in first_calls:
                seconds += f", and the first call {first_calls[trace.id]:.2g} s"
            if trace.unrolled:
                yield _unrolled(trace, trace.unrolled, seconds)
            for constant in trace.constants:
                yield _baked_in(trace, constant, seconds)
    yield from _left_eager(run)


def _unrolled(trace: Trace, loop: UnrolledLoop, seconds: str) -> Finding:
    message = (
        f"This Python loop was unrolled: the graph of {trace.function} holds a copy of its body for each of "
        f"{loop.passes:,} passes. {seconds}."
    )
    fix = Fix("Loop over tf.range(...) instead, which stays one loop. Collect results in a tf.TensorArray.")
    proof = f"{loop.ops:,} of the graph's {trace.ops:,} ops were made inside this loop."
    return Finding(Kind.SLOW_GRAPH.value, WARNING, "loop", message, fix, loop.location, step=trace.step, proof=proof)


def _baked_in(trace: Trace, constant: LargeConstant, seconds: str) -> Finding:
    size = f"{constant.bytes / 2**20:,.0f} MiB"
    message = (
        f"An array of {size} was copied into the graph of {trace.function} as a constant. Each trace holds a copy, and "
        f"so does each export. {seconds}."
    )
    fix = Fix("Make it a tensor once, outside the function, with tf.constant(...), and use that.")
    proof = f"The graph holds a Const of shape {constant.shape}, which takes {size}."
    location = constant.location or trace.call_site
    return Finding(Kind.SLOW_GRAPH.value, WARNING, "constant", message, fix, location, step=trace.step, proof=proof)


def _left_eager(run: Run) -> Iterator[Finding]:
    """Reports a training that was written to be a graph, and that a debugging switch keeps eager."""
    if any(gradient.site.in_graph for gradient in run.of(Gradient)):
        return
    calls = [call for call in run.of(Call) if call.eager]
    fits = [fit for fit in run.of(Fit) if fit.is_eager]
    training = max(run.trainings, key=lambda each: len(each.gradients), default=None)
    if training is None or len(training.gradients) < _FEWEST_EAGER_STEPS:
        return
    steps, line = len(training.gradients), training.site.location
    if fits:
        switch, location = "fit runs eagerly", fits[0].compiled_at or fits[0].location
    elif len(calls) >= steps:
        switch, location = f"tf.config.run_functions_eagerly is on, so {calls[-1].function} runs eagerly", line
    else:
        return
    seconds = training.gradients[-1].time - training.gradients[0].time
    message = f"No step of this training ran as a graph: {switch}. That is meant for debugging, and is slow."
    fix = Fix("Take out run_eagerly=True and tf.config.run_functions_eagerly(True), whichever the program has.")
    proof = f"{steps:,} steps ran op by op, and took {seconds:.2g} s."
    related = related_lines(location, line)
    yield Finding(Kind.SLOW_GRAPH.value, WARNING, "eager execution", message, fix, location, related, proof=proof)
