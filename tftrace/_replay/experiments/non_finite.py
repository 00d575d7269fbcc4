"""non-finite: runs the steps that may have made a NaN or Inf again, and walks back to the op that made it."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Callable, NamedTuple, Optional, Union

import msgspec
import numpy as np
import tensorflow as tf

from tftrace._compat import tensors
from tftrace._compat.aliases import Tensor, TensorKey
from tftrace._graphs.dataflow import PASSING, Flow, Node, carries_values
from tftrace._graphs.eager_program import EagerOp
from tftrace._log import causes
from tftrace._log.causes import NotFinite, Phase
from tftrace._log.events import Event, Location
from tftrace._log.evidence import Observation, Rule
from tftrace._replay.arrays import excerpt, not_finite, widened
from tftrace._replay.experiments.reporter import Reporter
from tftrace._replay.ops.draws import SharedDraws
from tftrace._replay.ops.runner import RanOp, RunOptions, rerunnable
from tftrace._replay.outcomes.outcome import Outcome, ResultRole
from tftrace._replay.running.executors import InterpretedGraph
from tftrace._replay.running.replayer import Replayer
from tftrace._replay.running.scope import Scope
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._witness.calls import Reason, VariableValue, Witness
from tftrace._witness.gradients import EagerStep
from tftrace._witness.recorded import Recorded, RunUp, RunUpCall
from tftrace._witness.traces import TraceFacts

_READS_VARIABLE = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd")
_MOST_DRAWS, _SHARE_OF_TIME_FOR_DRAWS = 2000, 1 / 8
# Ops whose slope is infinite or undefined somewhere.
_SINGULAR = (
    *("Sqrt", "Rsqrt", "Log", "Log1p", "Pow", "RealDiv", "Div", "Reciprocal", "Acos", "Asin", "Atanh", "Acosh"),
    *("Atan2", "Xlogy", "Exp", "Svd", "SelfAdjointEigV2", "Cholesky", "MatrixInverse", "EuclideanNorm"),
)
# Ops whose names start so hand on a value from somewhere else.
_FETCHES = ("Iterator", "Optional", "TensorList", "ResourceGather")
# How many ops a backward op may lie from the forward tensors that it belongs to.
_DEEPEST_GRADIENT = 4

LoggedOp = Union[RanOp, EagerOp]


class Origin(NamedTuple):
    """A cause, and its lines."""

    cause: causes.FirstNonFinite
    location: Optional[Location]
    related: tuple[Optional[Location], ...] = ()
    # The places in the log of the op that the cause names, and of the one that made the value, if that is another.
    positions: tuple[int, ...] = ()


class FoundOrigin(NamedTuple):
    """An origin, the log of ops that it lies in, and its trace, if any."""

    origin: Origin
    step: int
    flow: Optional[Flow]
    trace: Optional[TraceFacts] = None
    made_up_input: bool = False


def spoils_a_weight(trace: TraceFacts, graph: Outcome) -> bool:
    """Says whether the run turned a trainable variable into NaN.

    Recording notices a NaN in a loss or a gradient, which the last update, or one by hand, may never reach.
    """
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
    """Reports the origin of each NaN or Inf, the earliest first.

    `spoiling` are witnesses that a replay has seen to write a NaN.
    """
    # A log holds its tensors, so each is let go before the next is made.
    found = [item._replace(flow=None) for item in filter(None, search(sandbox, recorded, spoiling, replayer_for))]
    # A weight that was already NaN only shows that the true origin lies earlier.
    for item in sorted(found, key=lambda item: (item.origin.cause.phase is Phase.WEIGHT, item.step)):
        Reporter(item.trace, emit).report(
            item.origin.cause,
            Rule() if item.made_up_input or item.origin.cause.with_other_draws else Observation(),
            item.origin.location,
            related=item.origin.related,
            step=item.step,
            made_up_input=item.made_up_input,
        )


def search(
    sandbox: Sandbox, recorded: Recorded, spoiling: Collection[Witness], replayer_for: Callable[[TraceFacts], Replayer]
) -> Iterator[Optional[FoundOrigin]]:
    """Yields what each step, run-up and witness that may hold an origin shows."""
    for step in recorded.non_finite_eager_steps:
        yield _in_eager_step(sandbox, step)
    if recorded.run_up is not None:
        yield _in_run_up(sandbox, recorded.run_up, replayer_for)
    for trace in recorded.traces:
        for witness in trace.witnesses:
            if witness.reason is Reason.NON_FINITE or witness in spoiling:
                yield _in_witness(replayer_for(trace), witness)


def _in_witness(replayer: Replayer, witness: Witness) -> Optional[FoundOrigin]:
    call = replayer.prepare(witness)
    found = _in_outcome(replayer.interpreted(call, log=True), replayer.variable_names, witness.step)
    return found and found._replace(trace=replayer.trace, made_up_input=call.is_made_up)


def _in_outcome(logged: Outcome, names: Mapping[TensorKey, str], step: int) -> Optional[FoundOrigin]:
    # A call that reads several batches takes a step for each.
    takes_steps = sum(map(len, logged.ops.feed.served.values())) > 1
    losses: list[TensorKey] = []
    for result in logged.results.values():
        if result.role not in (ResultRole.LOSS, ResultRole.GRADIENT) or result.key is None or result.array is None:
            continue
        if result.role is ResultRole.LOSS:
            losses.append(result.key)
        if not_finite([result.array]):
            reached = "the loss" if result.role is ResultRole.LOSS else f"the gradient of {result.of}"
            origin = _trace_back(logged.flow, result.key, reached, result.role, losses[-1:])
            return origin and FoundOrigin(origin, step + (max(0, len(losses) - 1) if takes_steps else 0), logged.flow)
    for handle, written in logged.written.items():
        if written.key is not None and not_finite([written.after.array]):
            origin = _trace_back(
                logged.flow, written.key, names.get(handle, "a variable"), ResultRole.VARIABLE, losses[-1:]
            )
            return origin and FoundOrigin(origin, step, logged.flow)
    return None


def _in_run_up(
    sandbox: Sandbox, run_up: RunUp, replayer_for: Callable[[TraceFacts], Replayer]
) -> Optional[FoundOrigin]:
    """Runs every call since the last snapshot, each from the variables that the one before it left."""
    values = {tensors.key_of(variable.handle): variable for variable in run_up.variables}
    failing_step = max((call.step for call in run_up.calls if call.step <= run_up.non_finite_step), default=None)
    has_drawn = False
    for number, call in enumerate(run_up.calls):
        replayer = replayer_for(call.trace)
        outcome, found = _run_again(replayer, call, values.values(), number)
        has_drawn = has_drawn or bool(outcome.ops.draws)
        if found:
            # An update spoils a weight one step before a loss shows it.
            lag = run_up.non_finite_step - found.step
            is_on_time = lag == 0 or (lag == 1 and found.origin.cause.phase is Phase.UPDATE)
            return _with_other_draws(found, run_up) if has_drawn and not is_on_time else found
        if call.step == failing_step and outcome.ops.draws and (found := _draw_again(replayer, call, values.values())):
            return _with_other_draws(found, run_up)
        for key in outcome.written.keys() & values.keys():
            values[key] = values[key]._replace(value=tf.constant(outcome.written[key].after.whole()))
        del outcome
    return None


def _run_again(
    replayer: Replayer, call: RunUpCall, variables: Iterable[VariableValue], variation: int
) -> tuple[Outcome, Optional[FoundOrigin]]:
    trace = call.trace
    graph = replayer.graph_for(call.inputs)
    scope = Scope(replayer.sandbox, call.batches, call.python_calls, SharedDraws(variation), keeps_every_value=True)
    with scope.entered(variables):
        outcome = InterpretedGraph(graph, log=True).run(scope)
    if outcome.stop:
        raise outcome.stop
    found = _in_outcome(outcome, replayer.variable_names, call.step)
    # A loss scaler expects the backward pass to overflow now and then.
    if found is None or (found.origin.cause.phase is Phase.BACKWARD and trace.scales_loss):
        return outcome, None
    return outcome, found._replace(trace=trace)


def _draw_again(replayer: Replayer, call: RunUpCall, variables: Collection[VariableValue]) -> Optional[FoundOrigin]:
    """Runs the call with ever new random numbers until it makes a NaN or Inf.

    What a stateful random kernel drew is not kept, and the NaN may need particular numbers, such as a mask.
    """
    deadline = time.monotonic() + replayer.sandbox.deadline.seconds * _SHARE_OF_TIME_FOR_DRAWS
    for variation in range(-1, -_MOST_DRAWS, -1):
        found = _run_again(replayer, call, variables, variation)[1]
        if found or time.monotonic() > deadline:
            return found
    return None


def _with_other_draws(found: FoundOrigin, run_up: RunUp) -> FoundOrigin:
    cause = msgspec.structs.replace(found.origin.cause, with_other_draws=True)
    return found._replace(origin=found.origin._replace(cause=cause), step=run_up.non_finite_step)


def _in_eager_step(sandbox: Sandbox, step: EagerStep) -> Optional[FoundOrigin]:
    losses = list(map(tensors.key_of, step.targets))
    if not_finite(step.targets):
        origin = _trace_back(step.program, losses[0], "the loss", ResultRole.LOSS, losses)
        return origin and FoundOrigin(origin, step.step, step.program)
    found = _in_outcome(_differentiated_again(sandbox, step, losses), {}, step.step)
    if found is None:
        return None
    # The sources of that run are plain tensors, without the names of their variables.
    cause = msgspec.structs.replace(found.origin.cause, reached="the gradients")
    return found._replace(origin=found.origin._replace(cause=cause))


def _differentiated_again(sandbox: Sandbox, step: EagerStep, losses: list[TensorKey]) -> Outcome:
    """Runs the forward pass again under a tape, since the backward pass was not kept."""
    program = step.program
    ops = list(filter(None, map(rerunnable, program.ancestors(losses))))
    sources = {key for keys in step.source_keys for key in keys}
    reads = program.descendants(sources, lambda op: op.type in _READS_VARIABLE)
    wanted = set(sources)
    for read in reads:
        wanted.update(read.outputs)
    for op in ops:
        wanted.difference_update(op.outputs)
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


def _trace_back(
    flow: Flow, key: TensorKey, reached: str, role: ResultRole, losses: list[TensorKey]
) -> Optional[Origin]:
    """Walks back from a value that is not finite to the op that made it so.

    `key` is the spoiled result, which has this `role` and is called `reached`.
    """
    chain = [op for op in flow.ancestors([key], _passes_it_on) if not_finite([*_inputs(op), *op.output_values])]
    if not chain:
        return None
    first = op = chain[0]
    turning = [other for other in chain if _turns_inf_into_nan(other)]
    if _only_hands_on(first) or not_finite(_inputs(first)):
        is_literal = first.type == "Const" or any(
            not np.ndim(value) and not_finite([value]) for value in _inputs(first)
        )
        if is_literal and not turning and role is ResultRole.VARIABLE:
            # A variable that is filled with NaN or Inf on purpose.
            return None
        is_weight = first.type in ("ReadVariableOp", "ResourceGather")
        if is_weight or not (is_literal and turning):
            return _from_outside(chain, Phase.WEIGHT if is_weight else Phase.INPUT, reached)
        # An Inf that was written on purpose, such as a mask, does harm only where it turns into NaN.
        op = turning[0]
    cause = causes.FirstNonFinite(
        phase=Phase.FORWARD,
        op=op.type,
        value=not_finite(op.output_values) or NotFinite.NAN,
        reached=reached,
        operands=_operands(op),
        in_float16=any(tensor.dtype == tf.float16 for tensor in op.output_values),
    )
    forward = set(flow.ancestors(losses))
    if role is ResultRole.LOSS or op in forward:
        return Origin(cause, op.location, (first.location, *(other.location for other in turning[:1])), (op.position,))
    if role is ResultRole.VARIABLE:
        return Origin(msgspec.structs.replace(cause, phase=Phase.UPDATE), op.location, (), (op.position,))
    source = _differentiated(flow, op, forward) or op
    cause = msgspec.structs.replace(cause, phase=Phase.BACKWARD, op=source.type, backward_op=op.type)
    return Origin(cause, source.location, (op.location,), (source.position, op.position))


def _from_outside(chain: list[LoggedOp], phase: Phase, reached: str) -> Origin:
    """Names the first op that computes with a value which no op made."""
    first = chain[0]
    user = next((op for op in chain if not _only_hands_on(op)), first)
    value = not_finite([*_inputs(first), *first.output_values]) or NotFinite.NAN
    return Origin(causes.FirstNonFinite(phase, user.type, value, reached), user.location, (), (user.position,))


def _only_hands_on(op: LoggedOp) -> bool:
    return op.type in PASSING or op.type.startswith(_FETCHES)


def _turns_inf_into_nan(op: LoggedOp) -> bool:
    return not_finite(op.output_values) is NotFinite.NAN and not_finite(_inputs(op)) is NotFinite.INF


def _passes_it_on(op: Node) -> bool:
    """Says whether the op's output is not finite, or is a list or a variable that cannot be looked into."""
    if not isinstance(op, (RanOp, EagerOp)) or not carries_values(op):
        return False
    plain = [tensor for tensor in op.output_values if tensor.dtype not in (tf.variant, tf.resource)]
    return not plain or not_finite(plain) is not None


def _inputs(op: LoggedOp) -> list[np.ndarray]:
    """Returns the op's float inputs, among them the Python numbers and arrays that an eager op can take."""
    given = (op.arguments or {}).values() if isinstance(op, EagerOp) else ()
    literals = [np.asarray(value) for value in given if isinstance(value, (float, np.ndarray, np.generic))]
    return [*(tensors.host_view(t) for t in op.input_values if t.dtype.is_floating), *literals]


def _differentiated(flow: Flow, op: Node, forward: set[Node]) -> Optional[Node]:
    """Returns the forward op that a backward op belongs to, judged by the forward tensors that it reads."""
    level, fallback = [op], None
    for _ in range(_DEEPEST_GRADIENT):
        keys = [key for current in level for key in current.inputs]
        all_producers = [flow.producers[key] for key in keys if key in flow.producers]
        producers = [other for other in all_producers if other in forward]
        consumers = [other for key in keys for other in flow.consumers.get(key, ()) if other in forward]
        named = [other for other in producers if op.type == f"{other.type}Grad"]
        singular = [other for other in (*consumers, *producers) if other.type in _SINGULAR]
        if named or singular:
            return (named or singular)[0]
        fallback = fallback or next((other for other in producers if other.type not in PASSING), None)
        level = [other for other in all_producers if other not in forward]
    return fallback


def _operands(op: LoggedOp) -> str:
    """Returns the inputs at the first element that went wrong, for an elementwise op."""
    if isinstance(op, RanOp) and not op.is_whole:
        return ""
    output = next((tensors.host_view(t) for t in op.output_values if not_finite([t])), None)
    inputs = [tensors.host_view(t) for t in op.input_values if t.dtype.is_floating]
    if output is None or not inputs or any(array.shape not in ((), output.shape) for array in inputs):
        return ""
    index = int(np.argmin(np.isfinite(widened(output)).ravel()))
    return ", ".join(excerpt(np.asarray(array.ravel()[index if array.ndim else 0])) for array in inputs)
