"""non-finite: runs the steps that may have made a NaN or Inf again, and keeps the earliest origin of each."""

from collections.abc import Collection, Mapping
from typing import Callable, NamedTuple, Optional

import msgspec
import tensorflow as tf

from tftrace._compat import tensors
from tftrace._compat.aliases import Tensor, TensorKey
from tftrace._graphs.eager_program import EagerOp
from tftrace._log.basis import Observation, Rule
from tftrace._log.causes import NotFinite, Phase
from tftrace._log.events import Event
from tftrace._replay.engine.arrays import not_finite
from tftrace._replay.engine.executors import InterpretedGraph
from tftrace._replay.engine.op_log import rerunnable
from tftrace._replay.engine.op_runner import RunOptions
from tftrace._replay.engine.outcome import Outcome, Role
from tftrace._replay.engine.prepared_call import BoundGraph, handles
from tftrace._replay.engine.replayer import Replayer
from tftrace._replay.engine.sandbox import Sandbox
from tftrace._replay.engine.scope import Scope
from tftrace._replay.experiments.non_finite_origin import Origin, trace_back
from tftrace._replay.experiments.reporter import Reporter
from tftrace._witness.calls import Reason, Witness
from tftrace._witness.gradients import EagerStep
from tftrace._witness.recorded import Recorded, RunUp
from tftrace._witness.traces import TraceFacts

_READS_VARIABLE = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd")


class _Found(NamedTuple):
    """An origin, and the trace that it lies in, if any."""

    origin: Origin
    step: int
    trace: Optional[TraceFacts] = None
    made_up_input: bool = False


def spoils_a_weight(trace: TraceFacts, graph: Outcome) -> bool:
    """Recording notices a NaN in a loss or a gradient, which the last update, or one by hand, may never reach."""
    keys = [tensors.key_of(variable.handle) for variable in trace.variables if variable.trainable]
    written = [graph.written[key] for key in keys if key in graph.written]
    return any(
        not_finite([weight.after.array]) is NotFinite.NAN and not not_finite([weight.before]) for weight in written
    )


def first_origins(
    sandbox: Sandbox,
    recorded: Recorded,
    spoiling: Collection[Witness],
    replayer_for: Callable[[TraceFacts], Replayer],
    emit: Callable[[Event], None],
) -> None:
    """`spoiling` are witnesses that a replay has seen to write a NaN."""
    found = [_in_eager_step(sandbox, step) for step in recorded.non_finite_eager_steps]
    if recorded.run_up is not None:
        found.append(_in_run_up(sandbox, recorded.run_up, replayer_for))
    for trace in recorded.traces:
        for witness in trace.witnesses:
            if witness.reason is Reason.NON_FINITE or witness in spoiling:
                found.append(_in_witness(replayer_for(trace), witness))
    # A weight that was already NaN only shows that the true origin lies earlier.
    for item in sorted(filter(None, found), key=lambda item: (item.origin.cause.phase is Phase.WEIGHT, item.step)):
        Reporter(item.trace, emit).report(
            item.origin.cause,
            Rule() if item.made_up_input else Observation(),
            item.origin.location,
            related=item.origin.related,
            step=item.step,
            made_up_input=item.made_up_input,
        )


def _in_witness(replayer: Replayer, witness: Witness) -> Optional[_Found]:
    call = replayer.prepare(witness)
    found = _in_outcome(replayer.interpreted(call, log=True), replayer.variable_names, witness.step)
    return found and found._replace(trace=replayer.trace, made_up_input=call.is_made_up)


def _in_outcome(logged: Outcome, names: Mapping[TensorKey, str], step: int) -> Optional[_Found]:
    # A call that reads several batches takes a step for each.
    takes_steps = sum(map(len, logged.ops.feed.served.values())) > 1
    losses: list[TensorKey] = []
    for result in logged.results.values():
        if result.role not in (Role.LOSS, Role.GRADIENT) or result.key is None or result.array is None:
            continue
        if result.role is Role.LOSS:
            losses.append(result.key)
        if not_finite([result.array]):
            reached = "the loss" if result.role is Role.LOSS else f"the gradient of {result.of}"
            origin = trace_back(logged.flow, result.key, reached, result.role, losses[-1:])
            return origin and _Found(origin, step + (max(0, len(losses) - 1) if takes_steps else 0))
    for handle, written in logged.written.items():
        if written.key is not None and not_finite([written.after.array]):
            origin = trace_back(logged.flow, written.key, names.get(handle, "a variable"), Role.VARIABLE, losses[-1:])
            return origin and _Found(origin, step)
    return None


def _in_run_up(sandbox: Sandbox, run_up: RunUp, replayer_for: Callable[[TraceFacts], Replayer]) -> Optional[_Found]:
    """Runs every call since the last snapshot, each from the variables that the one before it left."""
    values = {tensors.key_of(variable.handle): variable for variable in run_up.variables}
    for call in run_up.calls:
        replayer, trace = replayer_for(call.trace), call.trace
        graph = BoundGraph(trace.concrete, handles(call.inputs), replayer.program(trace.concrete))
        with Scope(sandbox, call.batches, call.python_calls, keeps_every_value=True).entered(values.values()) as scope:
            outcome = InterpretedGraph(graph, log=True).run(scope)
        if outcome.stop:
            raise outcome.stop
        found = _in_outcome(outcome, replayer.variable_names, call.step)
        # A loss scaler expects the backward pass to overflow now and then.
        if found and not (found.origin.cause.phase is Phase.BACKWARD and trace.scales_loss):
            return found._replace(trace=trace)
        for key in outcome.written.keys() & values.keys():
            values[key] = values[key]._replace(value=tf.constant(outcome.written[key].after.whole()))
        del outcome
    return None


def _in_eager_step(sandbox: Sandbox, step: EagerStep) -> Optional[_Found]:
    losses = list(map(tensors.key_of, step.targets))
    if not_finite(step.targets):
        origin = trace_back(step.program, losses[0], "the loss", Role.LOSS, losses)
        return origin and _Found(origin, step.step)
    found = _in_outcome(_differentiated_again(sandbox, step, losses), {}, step.step)
    if found is None:
        return None
    # The sources of that run are plain tensors, without the names of their variables.
    cause = msgspec.structs.replace(found.origin.cause, reached="the gradients")
    return found._replace(origin=found.origin._replace(cause=cause))


def _differentiated_again(sandbox: Sandbox, step: EagerStep, losses: list[TensorKey]) -> Outcome:
    """The backward pass was not kept, so the forward pass is run again under a tape."""
    program = step.program
    ops = list(filter(None, map(rerunnable, program.ancestors(losses))))
    sources = {key for keys in step.source_keys for key in keys}
    reads = program.descendants(sources, lambda op: op.type in _READS_VARIABLE)
    wanted = sources.union(*(op.outputs for op in reads)).difference(*(op.outputs for op in ops))
    used = {tensors.key_of(t): t for op in ops for t in op.input_values if t.dtype.is_floating}
    leaves = [tensor for key, tensor in used.items() if key in wanted]
    originals: dict[TensorKey, EagerOp] = {}

    def differentiate() -> None:
        values: dict[TensorKey, Tensor] = {}
        with tf.GradientTape() as tape:
            tape.watch(leaves)
            for op in ops:
                outputs = op.rerun(values)
                values.update(zip(op.outputs, outputs))
                originals.update((tensors.key_of(output), op) for output in outputs)
        tape.gradient([values[key] for key in losses if key in values], leaves)

    with Scope(sandbox).entered() as scope:
        outcome, _ = scope.evaluate(differentiate, RunOptions(log=True))
    # Each op gets the user's line from the op that it repeats.
    for ran in outcome.ops.log or ():
        original = originals.get(ran.outputs[0]) if ran.outputs else None
        ran.stack = original.stack if original else list
    return outcome
