"""slow-graph: a graph that is far larger than its code, or a training that was left without one."""

from collections.abc import Iterator

from tftrace._explain.finding import WARNING, Finding
from tftrace._explain.proof import Fix
from tftrace._explain.run import Run
from tftrace._explain.wording import others
from tftrace._log.comparison import Fit
from tftrace._log.events import Call, Gradient, LargeConstant, Trace, UnrolledLoop
from tftrace._log.kinds import Kind

# A few eager steps are a check, and no training.
_FEWEST_EAGER_STEPS = 50


def findings(run: Run) -> Iterator[Finding]:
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
    """Only where a switch keeps code eager that was written to be a graph."""
    if any(gradient.site.in_graph for gradient in run.of(Gradient)):
        return
    calls, fits = [call for call in run.of(Call) if call.eager], [fit for fit in run.of(Fit) if fit.is_eager]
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
    related = others(location, line)
    yield Finding(Kind.SLOW_GRAPH.value, WARNING, "eager execution", message, fix, location, related, proof=proof)
