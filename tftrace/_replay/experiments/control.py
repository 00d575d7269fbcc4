"""Holds a replay against what the recorded call really did. A replay that cannot repeat that has lost something."""

from typing import Optional

import tensorflow as tf

from tftrace._compat import functions, op_traits, python_calls, replaying
from tftrace._compat.op_traits import Randomness
from tftrace._graphs.library import Library
from tftrace._replay.engine.executors import RecordedCall
from tftrace._replay.engine.op_runner import OUTSIDE_EFFECTS
from tftrace._replay.engine.outcome import Outcome
from tftrace._replay.engine.prepared_call import PreparedCall
from tftrace._replay.engine.replayer import Replayer
from tftrace._witness.calls import Witness

# Stateful ops whose names start so do the same in a replay as they did, given the witness.
_RESTORED = (
    *("ReadVariableOp", "Assign", "Resource", "Variable", "VarIsInitializedOp", "DisableCopyOnRead", "Rng"),
    *("Iterator", "Optional", "Assert", "CheckNumerics", "Print"),
)


def real_outcome(replayer: Replayer, call: PreparedCall, interpreted: Outcome) -> Optional[Outcome]:
    """None unless the witness holds what the call gave, and everything that this depended on."""
    witness = call.witness
    if witness.result is None or witness.variables is None or call.is_made_up or call.outer_tape is not None:
        return None
    if call.short_loops or interpreted.graph_path.elements or not _had_real_batches(witness, interpreted):
        return None
    ops = interpreted.ops
    if ops.randomness & {Randomness.KERNEL, Randomness.DATASET} or not all(map(_repeats, ops.types)):
        return None
    # XLA, or another implementation that Grappler swaps in, makes other numbers from the same seed.
    if Randomness.INPUT in ops.randomness and (is_swappable(replayer, call) or replayer.uses_xla(call)):
        return None
    return replayer.run(call, RecordedCall(witness.result))


def is_swappable(replayer: Replayer, call: PreparedCall) -> bool:
    """Whether Grappler may put another implementation in place of one of the graph's functions."""
    source = replayer.graph_of(call).program.source
    return any(replaying.implements_api(source.definition(name)) for name in source.names())


def has_the_traces_constants(replayer: Replayer, call: PreparedCall) -> bool:
    """Where a new trace stands in for the real one, it may have read Python state that changed unseen."""
    if not replayer.joins_devices:
        return True
    real, new = replayer.program(replayer.trace.concrete), replayer.graph_of(call).program
    return _float_constants(new.source) <= _float_constants(real.source)


def _float_constants(source: Library) -> set[bytes]:
    values = [node.attr["value"].tensor for _, node in source.nodes() if node.op == "Const"]
    return {value.SerializeToString() for value in values if tf.as_dtype(value.dtype).is_floating}


def _had_real_batches(witness: Witness, interpreted: Outcome) -> bool:
    """Without taps another batch stands in for the real one, and a loop keeps those of its first passes only."""
    taken = interpreted.ops.feed.taken
    if not taken:
        return True
    has_loop = any(turn.is_loop for turn in interpreted.graph_path.turns)
    return witness.batches is not None and taken <= len(witness.batches) and not has_loop


def _repeats(op_type: str) -> bool:
    """Apart from any numbers that it draws."""
    if op_traits.draws_numbers(op_type):
        return True
    if op_type in python_calls.OPS:
        return False
    return not functions.is_stateful(op_type) or op_type in OUTSIDE_EFFECTS or op_type.startswith(_RESTORED)
