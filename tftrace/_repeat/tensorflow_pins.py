"""Pins TensorFlow's own sources of chance: ops without a seed, parallel pipelines, and kernels."""

import copy
import inspect
from typing import Callable

import tensorflow as tf

from tftrace._compat import chance, internals
from tftrace._compat.aliases import Dataset, Tensor
from tftrace._compat.patching import Args, Kwargs, Patches, T
from tftrace._log.chance import ChanceSource, Inlet
from tftrace._repeat.pins import Pins, replace
from tftrace._repeat.python_pins import in_pinned_order

_OP_SEED_BITS = 31


def install(pins: Pins, before_step: Callable[[], None]) -> None:
    """Replaces these sources for the rest of the process. Call it as soon as TensorFlow is imported.

    `before_step` is called wherever eager code may begin a step.
    """
    pins.look_past(__name__)
    if pins.is_serial(Inlet(ChanceSource.THREADS)):
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.config.threading.set_intra_op_parallelism_threads(1)
    if pins.is_serial(Inlet(ChanceSource.KERNELS)):
        tf.config.experimental.enable_op_determinism()

    def on_op_seed(wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        inlet = pins.inlet(ChanceSource.TENSORFLOW_RANDOM) if chance.is_unseeded(*args, **kwargs) else None
        return wrapped(*args, **kwargs) if inlet is None else wrapped(pins.seed(inlet, _OP_SEED_BITS))

    def on_generator_state(wrapped: Callable[..., Tensor], _: object, args: Args, kwargs: Kwargs) -> Tensor:
        state, inlet = wrapped(*args, **kwargs), pins.inlet(ChanceSource.GENERATOR)
        if inlet is None:
            return state
        return tf.constant([pins.seed(inlet, 63) for _ in range(state.shape[0])], state.dtype)

    def on_stage(wrapped: Callable[..., T], _: Dataset, args: Args, kwargs: Kwargs) -> T:
        # A call with the wrong arguments is left to raise its own error.
        given = dict(zip(inspect.signature(wrapped).parameters, args), **kwargs)
        if given.get("num_parallel_calls") is None or len(given) < len(args) + len(kwargs):
            return wrapped(*args, **kwargs)
        if given.get("deterministic") is False and is_serial(ChanceSource.UNORDERED_STAGE):
            given["deterministic"] = True
        if is_serial(ChanceSource.PARALLEL_STAGE):
            given.update(num_parallel_calls=None, deterministic=None)
        return wrapped(**given)

    def on_options(wrapped: Callable[..., T], _: Dataset, args: Args, kwargs: Kwargs) -> T:
        options = args[0] if args else kwargs.get("options")
        if getattr(options, "deterministic", None) is not False or not is_serial(ChanceSource.UNORDERED_STAGE):
            return wrapped(*args, **kwargs)
        ordered = copy.deepcopy(options)
        ordered.deterministic = True  # type: ignore[union-attr]
        return wrapped(ordered)

    def is_serial(source: ChanceSource) -> bool:
        inlet = pins.direct_inlet(source)
        return inlet is not None and pins.is_serial(inlet)

    def on_step(wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        if tf.executing_eagerly():
            before_step()
        return wrapped(*args, **kwargs)

    def list_names(original: Callable[..., list[str]], *args: object, **kwargs: object) -> list[str]:
        return in_pinned_order(pins, original(*args, **kwargs), str)

    patches = Patches()
    hooks = [(chance.SEEDS_OF_AN_OP, on_op_seed), (chance.GENERATOR_STATE, on_generator_state)]
    hooks += [(chance.WITH_OPTIONS, on_options), *((method, on_stage) for method in chance.PARALLEL_METHODS)]
    hooks += [(internals.TARGETS[role], on_step) for role in ("call", "tape_on")]
    for target, hook in hooks:
        patches.wrap(target.owner, target.name, hook)
    replace(tf.io.gfile, "listdir", list_names)
    replace(tf.io.gfile, "glob", list_names)
