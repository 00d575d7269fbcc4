"""Where NumPy and TensorFlow ask the system for a seed, and which pipelines are open to a race."""

from typing import Optional

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.framework import config, random_seed
from tensorflow.python.ops import stateful_random_ops

from tftrace._compat import internals, pipelines, tensors
from tftrace._compat.aliases import Dataset
from tftrace._compat.internals import Target

SEEDS_OF_AN_OP = Target(random_seed, "get_seed", ("op_seed",))
GENERATOR_STATE = Target(stateful_random_ops, "non_deterministic_ints", ("shape",))
PARALLEL_METHODS = tuple(Target(dataset_ops.DatasetV2, name) for name in ("map", "interleave", "batch"))
WITH_OPTIONS = Target(dataset_ops.DatasetV2, "with_options", ("self", "options"))
# A NumPy that lacks these two can still be recorded, so they are not among the `TARGETS` that are verified.
NUMPY_SEED = Target(np.random.bit_generator, "randbits")
# `RandomState(3)` makes one of these from a seed of the system too, and then seeds it again.
LEGACY_BIT_GENERATOR = Target(np.random.mtrand, "_MT19937")
TARGETS = (SEEDS_OF_AN_OP, GENERATOR_STATE, *PARALLEL_METHODS, WITH_OPTIONS)


def is_unseeded(op_seed: object) -> bool:
    """Whether a random op that is made now, with this seed of its own, gets its seed from the system."""
    has_global_seed = internals.eager_context()._seed if tf.executing_eagerly() else internals.default_graph().seed
    return op_seed is None and has_global_seed is None


def has_system_seed(bit_generator: np.random.BitGenerator) -> bool:
    """Whether a bit generator that `RandomState` made still has its seed from the system."""
    return bit_generator._seed_seq is not None  # type: ignore[attr-defined]


def runs_in_parallel(stage: Dataset) -> bool:
    calls = pipelines.stage_parts(stage)[2].get("num_parallel_calls")
    count = int(tensors.host_view(calls)) if tensors.is_eager(calls) else calls
    return count not in (None, 1) and not config.is_op_determinism_enabled()


def keeps_order(stage: Dataset, pipeline: Dataset) -> bool:
    own: Optional[object] = pipelines.stage_parts(stage)[2].get("deterministic")
    if own in (None, "default"):
        own = vars(pipeline)["_options_attr"].deterministic
    return own not in (False, "false")
