"""Finds the op that first made a NaN or Inf which reached a loss, a gradient or a weight."""

from dataclasses import dataclass
from typing import Any, Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import tensors
from tftrace._graphs.dataflow import PASSING, Flow, carries_values
from tftrace._graphs.eager_program import EagerOp
from tftrace._log.events import Location
from tftrace._replay.bench import Bench
from tftrace._replay.differences import excerpt, non_finite_word, widened
from tftrace._replay.finite_differences import rerunnable
from tftrace._replay.op_runner import Feed
from tftrace._replay.outcome import GRADIENT, LOSS, VARIABLE, Outcome
from tftrace._replay.sandbox import Sandbox
from tftrace._replay.subject import feed_of, handles
from tftrace._replay.trial import Trial
from tftrace._witness.gradients import EagerStep
from tftrace._witness.recorded import RunUp

# Ops whose slope is infinite or undefined somewhere.
_SINGULAR = ("Sqrt", "Rsqrt", "Log", "Log1p", "Pow", "RealDiv", "Div", "Reciprocal", "Acos", "Asin", "Atanh", "Acosh")
_SINGULAR += ("Atan2", "Xlogy", "Exp", "Svd", "SelfAdjointEigV2", "Cholesky", "MatrixInverse", "EuclideanNorm")  # type: ignore[assignment]
_FETCHES = ("Iterator", "Optional", "TensorList", "ResourceGather")


@dataclass(frozen=True)
class Origin:
    # forward, backward, update, input or weight
    variant: str
    op: str
    location: Optional[Location]
    related: tuple[Optional[Location], ...]
    facts: dict[str, str]
    step: int = 0


def in_outcome(outcome: Outcome, names: dict[int, str], step: int) -> Optional[Origin]:
    """The outcome must have a log of its ops."""
    flow = outcome.flow
    results = [(r.role, name, r.array, r.key) for name, r in outcome.results.items() if r.role in (LOSS, GRADIENT)]
    results += [(VARIABLE, names.get(key, "a variable"), *values[1:]) for key, values in outcome.written.items()]
    losses: list[int] = []
    for role, name, array, key in results:
        losses += [key] if role == LOSS and key is not None else []
        if key is not None and array is not None and non_finite_word([array]):
            # A call that reads several batches takes a step for each.
            batches = sum(map(len, outcome.runner.served.values()))
            offset = max(0, len(losses) - 1) if batches > 1 and role != VARIABLE else 0
            reached = name.split(" (number")[0]
            return trace_back(
                flow, key, reached if role == VARIABLE else f"the {reached}", role, losses[-1:], step + offset
            )
    return None


def trace_back(flow: Flow, key: int, reached: str, role: str, losses: list[int], step: int) -> Optional[Origin]:
    chain = [op for op in flow.ancestors([key], _passes_it_on) if non_finite_word([*_inputs(op), *op.output_values])]
    if not chain:
        return None
    op, facts = chain[0], {"reached": reached}
    turning = [
        op for op in chain if non_finite_word(op.output_values) == "NaN" and non_finite_word(_inputs(op)) == "Inf"
    ]
    if op.type in PASSING or op.type.startswith(_FETCHES) or non_finite_word(_inputs(op)):
        is_weight = op.type in ("ReadVariableOp", "ResourceGather")
        facts["value"] = non_finite_word([*_inputs(op), *op.output_values]) or "NaN"
        is_literal = op.type == "Const" or any(not np.ndim(value) and non_finite_word([value]) for value in _inputs(op))
        if is_literal and not turning and role == VARIABLE:
            # A variable that is filled with NaN or Inf on purpose.
            return None
        if is_weight or not (is_literal and turning):
            user = next((op for op in chain if op.type not in PASSING and not op.type.startswith(_FETCHES)), op)
            return Origin("weight" if is_weight else "input", user.type, user.location, (), facts, step)
        # An Inf that was written on purpose, such as a mask, does harm only where it turns into NaN.
        op = turning[0]
    facts.update(value=non_finite_word(op.output_values) or "NaN", operands=_operands(op))
    if any(tensor.dtype == tf.float16 for tensor in op.output_values):
        facts["narrow"] = "float16"
    forward = set(flow.ancestors(losses))
    if role == LOSS or op in forward:
        return Origin(
            "forward", op.type, op.location, (chain[0].location, *(o.location for o in turning[:1])), facts, step
        )
    if role == VARIABLE:
        return Origin("update", op.type, op.location, (), facts, step)
    source = _differentiated(flow, op, forward) or op
    return Origin("backward", source.type, source.location, (op.location,), {**facts, "backward_op": op.type}, step)


def _passes_it_on(op: Any) -> bool:
    """Its output is not finite, or cannot be looked into, as a list of tensors or a variable cannot."""
    if not hasattr(op, "output_values") or not carries_values(op):
        return False
    plain = [tensor for tensor in op.output_values if tensor.dtype not in (tf.variant, tf.resource)]
    return not plain or bool(non_finite_word(plain))


def _inputs(op: Any) -> list[Any]:
    """An eager op can also take Python numbers and arrays."""
    given = (getattr(op, "arguments", None) or {}).values()
    literals = [np.asarray(value) for value in given if isinstance(value, (float, np.ndarray, np.generic))]
    return [*(tensors.host_view(t) for t in op.input_values if t.dtype.is_floating), *literals]


def _differentiated(flow: Flow, op: Any, forward: set[Any]) -> Optional[Any]:
    """The forward op that a backward op belongs to, judged by the forward tensors that it reads."""
    level, fallback = [op], None
    for _ in range(4):
        keys = [key for current in level for key in current.inputs]
        producers = [flow.producers[key] for key in keys if flow.producers.get(key) in forward]
        consumers = [other for key in keys for other in flow.consumers.get(key, ()) if other in forward]
        named = [other for other in producers if op.type == f"{other.type}Grad"]
        singular = [other for other in (*consumers, *producers) if other.type in _SINGULAR]
        if named or singular:
            return (named or singular)[0]
        fallback = fallback or next((other for other in producers if other.type not in PASSING), None)
        level = [flow.producers[key] for key in keys if key in flow.producers and flow.producers[key] not in forward]
    return fallback


def _operands(op: Any) -> str:
    """The inputs at the first element that went wrong, for an elementwise op."""
    output = next((tensors.host_view(t) for t in op.output_values if non_finite_word([t])), None)
    inputs = [tensors.host_view(t) for t in op.input_values if t.dtype.is_floating]
    if output is None or not inputs or any(array.shape not in ((), output.shape) for array in inputs):
        return ""
    index = int(np.argmin(np.isfinite(widened(output)).ravel()))
    return ", ".join(excerpt(np.asarray(array.ravel()[index if array.ndim else 0])) for array in inputs)


def in_run_up(sandbox: Sandbox, run_up: RunUp, bench_for: Any) -> Optional[tuple[Bench, Origin]]:
    """Runs every call since the last snapshot, then looks closely at the first that goes wrong."""
    with Trial(sandbox, Feed(), {}, []).entered(run_up.variables) as outer:
        for traced, step, inputs, batches in run_up.calls:
            bench = bench_for(traced)
            program, given = bench.program(traced.concrete), handles(inputs)
            with Trial(sandbox, feed_of(batches), {}, []).entered() as trial:
                outcome = trial.interpret(program, traced.concrete, given, log=True)
                origin = in_outcome(outcome, bench.names, step)
                after = [
                    (handle, tf.constant(outcome.written[key][1]))
                    for key, (handle, _) in outcome.runner.variables.saved.items()
                ]
            if outcome.stop:
                raise outcome.stop
            if origin and (origin.variant != "backward" or not traced.scales_loss):
                return bench, origin
            outer.set_variables(after)
    return None


def in_eager_step(sandbox: Sandbox, step: EagerStep) -> Optional[Origin]:
    program, losses = step.program, list(map(tensors.key_of, step.targets))
    if non_finite_word(step.targets):
        return trace_back(program, losses[0], "the loss", LOSS, losses, step.step)
    # The backward pass was not kept, so the forward pass is run again under a tape, and then differentiated.
    ops = [op for op in map(rerunnable, program.ancestors(losses)) if op]
    made = {key for op in ops for key in op.outputs}
    reads = {
        key for keys in step.source_keys for op in program.descendants(keys, _reads_variable) for key in op.outputs
    }
    wanted = reads | {key for keys in step.source_keys for key in keys}
    used = {tensors.key_of(t): t for op in ops for t in op.input_values if t.dtype.is_floating}
    leaves = [tensor for key, tensor in used.items() if key in wanted and key not in made]
    originals: dict[int, EagerOp] = {}

    def differentiate() -> None:
        values: dict[int, Any] = {}
        with tf.GradientTape() as tape:
            tape.watch(leaves)
            for op in ops:
                outputs = op.rerun(values)
                values.update(zip(op.outputs, outputs))
                originals.update((tensors.key_of(output), op) for output in outputs)
        tape.gradient([values[key] for key in losses if key in values], leaves)

    with Trial(sandbox, Feed(), {}, []).entered() as trial:
        outcome = trial.python(differentiate, log=True)[0]
    for op in outcome.runner.log or ():
        original = originals.get(op.outputs[0]) if op.outputs else None
        op.stack = original.stack if original else list
    origin = in_outcome(outcome, {}, step.step)
    if origin:
        origin.facts["reached"] = "the gradients"
    return origin


def _reads_variable(op: Any) -> bool:
    return op.type in ("ReadVariableOp", "ResourceGather", "ResourceGatherNd")
