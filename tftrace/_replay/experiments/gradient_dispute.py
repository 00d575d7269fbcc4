"""Where both modes give the same loss and different gradients, asks which gradient fits the loss."""

import dataclasses
from typing import Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import tensors
from tftrace._log import causes
from tftrace._log.causes import Mode
from tftrace._replay.engine.arrays import excerpt, widened
from tftrace._replay.engine.compact import Compact, Extremes
from tftrace._replay.engine.comparison import Mismatch
from tftrace._replay.engine.executors import EagerPython
from tftrace._replay.engine.outcome import Role
from tftrace._replay.engine.prepared_call import PreparedCall
from tftrace._replay.engine.replayer import Replayer
from tftrace._replay.engine.slopes import PRECISIONS
from tftrace._replay.experiments.python_mismatch import PythonMismatch
from tftrace._replay.experiments.wrong_gradient import fused_ops_in
from tftrace._witness.calls import VariableValue

_STEP = PRECISIONS["float32"].step
# One gradient is right if it misses the measured slope by less than this share of the other's miss.
_CLEARLY_CLOSER = 0.2


def settle_dispute(mismatch: PythonMismatch) -> Optional[causes.GradientDispute]:
    loss, roles = mismatch.eager.loss, {found.role for found in mismatch.mismatches}
    if loss is None or Role.LOSS in roles or Role.GRADIENT not in roles:
        return None
    wrong_ops = [found.cause for run in (mismatch.eager, mismatch.graph) for found in fused_ops_in(run)]
    label_sums = next((cause.label_sums for cause in wrong_ops if isinstance(cause, causes.WrongOpGradient)), None)
    gradient = next(found for found in mismatch.mismatches if found.role is Role.GRADIENT)
    return causes.GradientDispute(excerpt(loss.array), _right_side(mismatch, gradient), label_sums)


def _right_side(mismatch: PythonMismatch, gradient: Mismatch) -> Optional[Mode]:
    if gradient.first.array is None or gradient.second.array is None or not np.isfinite(gradient.size):
        return None
    if isinstance(gradient.first.form, Extremes):
        return None
    eager = widened(Compact(gradient.first.array, gradient.first.form).whole())
    graph = widened(Compact(gradient.second.array, gradient.second.form).whole())
    direction = (eager - graph) / gradient.size
    below = _loss_nudged(mismatch.replayer, mismatch.call, gradient.first.of, -_STEP * direction)
    above = _loss_nudged(mismatch.replayer, mismatch.call, gradient.first.of, _STEP * direction)
    if below is None or above is None:
        return None
    measured = (above - below) / (2 * _STEP)
    eager_miss, graph_miss = (abs(float(np.vdot(side, direction)) - measured) for side in (eager, graph))
    if eager_miss < _CLEARLY_CLOSER * graph_miss:
        return Mode.EAGER
    return Mode.GRAPH if graph_miss < _CLEARLY_CLOSER * eager_miss else None


def _loss_nudged(replayer: Replayer, call: PreparedCall, source: str, nudge: np.ndarray) -> Optional[float]:
    """The eager loss with one source moved a little. None where that source cannot be set."""
    tape = call.outer_tape
    with replayer.scope(call) as scope:
        if tape is not None and source in tape.sources:
            leaves, index = list(tape.leaves), tape.sources[source]
            leaves[index] += tf.cast(nudge, leaves[index].dtype)
            call = dataclasses.replace(call, outer_tape=tape.starting_from(leaves))
        else:
            nudged = [
                VariableValue(handle, value + tf.cast(nudge, value.dtype))
                for handle, value in call.witness.variables or ()
                if replayer.variable_names.get(tensors.key_of(handle)) == source
            ]
            if not nudged:
                return None
            scope.set_variables(nudged)
        loss = EagerPython(call, plays_back=False).run(scope).loss
    return None if loss is None or loss.array is None else float(widened(loss.array).sum())
