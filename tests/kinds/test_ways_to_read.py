"""Each function reads `gain` in its own way. It changes for one call only, so nothing but a guard can see that."""

import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import types
import weakref

import pytest
from absl import flags
from programs import X, assert_found, assert_quiet, explained
from stack import tf


@dataclasses.dataclass
class Settings:
    gain: float = 1.0


settings, table, FLAGS = Settings(), collections.UserDict(gain=1.0), flags.FlagValues()
several, chained, frozen = (
    [settings, Settings(0.5)],
    collections.ChainMap({}, table),
    types.MappingProxyType(table.data),
)
GAIN = flags.DEFINE_float("gain", 1.0, "", flag_values=FLAGS)
FLAGS.mark_as_parsed()


def through_a_local(x):
    gain = settings.gain  # also
    return x * gain  # here


def default_of_a_nested_def(x):
    def scaled(gain=settings.gain):  # here
        return x * gain

    return scaled()


def in_the_backward_pass(x):
    @tf.custom_gradient
    def bent(value):
        def backward(upstream):
            return upstream * settings.gain  # here

        return tf.identity(value), backward

    with tf.GradientTape() as tape:
        tape.watch(x)
        y = bent(x)
    return tape.gradient(y, x)


def loop_over_a_literal(x):
    for each in (settings, several[1]):
        x *= each.gain  # here
    return x


READS = {
    "chosen": lambda x: x * max(several, key=lambda each: each.gain).gain,  # here
    "fallback": lambda x: x * (None or settings).gain,  # here
    "copied": lambda x: x * copy.copy(settings).gain,  # here
    "reduced": lambda x: functools.reduce(lambda total, each: total * each.gain, several, x),  # here
    "vars": lambda x: x * dict(**vars(settings))["gain"],  # here
    "asdict": lambda x: x * dataclasses.asdict(settings)["gain"],  # here
    "user_dict": lambda x: x * table["gain"],  # here
    "chain_map": lambda x: x * chained["gain"],  # here
    "mapping_proxy": lambda x: x * frozen["gain"],  # here
    "flag": lambda x: x * FLAGS.gain,  # here
    "flag_holder": lambda x: x * GAIN.value,  # here
    **{f.__name__: f for f in (through_a_local, default_of_a_nested_def, in_the_backward_pass, loop_over_a_literal)},
}


def run(function, gains=(1.0, 2.0, 1.0)):
    step = tf.function(function)
    for gain in gains:
        settings.gain = table["gain"] = FLAGS.gain = gain
        step(X)


@pytest.mark.parametrize("name", READS)
def test_the_read_is_guarded(name):
    assert_found(explained(run, READS[name]), "stale-state", "2.0")
    assert_quiet(run, READS[name], (1.0, 1.0))


@pytest.mark.parametrize("before_tracing", [lambda: None, gc.freeze], ids=["usual_heap", "frozen_heap"])
def test_a_closure_that_no_path_leads_to_is_found_on_the_heap(before_tracing):
    def program():
        gain = [1.0]

        def scale(x):
            return x * gain[0]  # here

        hidden = contextvars.ContextVar("hidden", default=scale)
        before_tracing()
        step = tf.function(lambda x: hidden.get()(x), autograph=False)
        for gain[0] in (1.0, 2.0, 1.0):
            step(X)

    try:
        assert_found(explained(program), "stale-state", "2.0")
    finally:
        gc.unfreeze()


def test_a_wrong_guess_is_no_alarm():
    assert_quiet(run, lambda x: x * dataclasses.replace(settings, gain=3.0).gain)


def test_a_weak_proxy_is_not_taken_for_an_iterator():
    proxy = weakref.proxy(settings)
    assert_quiet(run, lambda x: x * proxy.gain, (1.0, 1.0))
