"""A real SIGINT as tftrace's own functions start and return, which is where Python delivers one."""

import contextlib
import random
import signal
import sys

import pytest
from programs import X
from stack import keras, loud, tf

import tftrace
from tftrace._capture.recorder import patch_points
from tftrace._compat import internals
from tftrace._replay.ops.runner import OpRunner
from tftrace._state.places import PACKAGE_DIR

SAMPLE = 30
ALWAYS = ("_start", "_stop", "_open", "_close", "inner_optimizer", "flush", "_remove", "replace", "_claim_tool")
# The instant between `__enter__` and its block, or the block and `__exit__`, which no Python code can guard.
EDGES = {
    (name, "return") for name in ("__enter__", "on_tape_on", "patched_first", "_observing", "listening", "_monitored")
}
EDGES |= {("_on_tape_on", "return"), ("__exit__", "call"), ("on_tape_off", "call")}


def train():
    layer, optimizer, config = keras.layers.Dense(1, kernel_initializer="ones"), keras.optimizers.SGD(), {"gain": 1.0}

    def step():
        with tf.GradientTape() as tape:
            loss = layer(X[None]) * config["gain"]
        optimizer.apply_gradients([(tape.gradient(loss, layer.kernel), layer.kernel)])

    step()
    traced = tf.function(step, autograph=False)
    for config["gain"] in (1.0, 1.0, 2.0):
        traced()
    return layer.kernel.numpy().tobytes()


@contextlib.contextmanager
def at_each_point(visit):
    def trace(frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE_DIR):
            return None
        frame.f_trace_lines = False
        if event in ("call", "return"):
            visit((code.co_filename[len(PACKAGE_DIR) :], code.co_firstlineno, code.co_name, event))
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def interrupting(point, fired):
    def visit(here):
        if here == point and not fired:
            fired.append(point)
            signal.raise_signal(signal.SIGINT)

    return at_each_point(visit)


def points():
    seen = set()
    with at_each_point(seen.add), tftrace.record():
        train()
    return sorted(point for point in seen if point[2:] not in EDGES)


def hooks():
    return [*patch_points().values(), sys.getprofile(), signal.getsignal(signal.SIGINT)]


def check(point, plain):
    before, fired, caught, resumed = hooks(), [], False, None
    try:
        with interrupting(point, fired), tftrace.record() as log:
            try:
                train()
            except KeyboardInterrupt:
                caught = True
                assert not internals.under_tape() and sys.getprofile() is None
                with log.section("resumed"):
                    resumed = train()
    except KeyboardInterrupt:
        caught = True
    assert caught == bool(fired)
    assert all(now is then for now, then in zip(hooks(), before))
    if resumed:
        part = log["resumed"]
        assert resumed == plain and len(part.gradients) == len(part.updates) == 4
        assert [finding.subject for finding in loud(part.explain_divergence(replay=False))] == ['config["gain"]']
    return caught


def test_ctrl_c_reaches_the_program_which_can_go_on_or_leave():
    plain, every = train(), points()
    chosen = random.Random(0).sample(every, SAMPLE)
    chosen += [point for point in every if point[2] in ALWAYS]
    assert sum(check(point, plain) for point in chosen) > SAMPLE


def test_the_programs_own_handler_gets_a_ctrl_c_that_ends_an_explanation(monkeypatch):
    with tftrace.record() as log:
        train()
    run, handled = OpRunner.run, []

    def interrupted(*args):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return run(*args)

    # A replay would refuse the signal if it took this for the user's code.
    interrupted.__code__ = interrupted.__code__.replace(co_filename="<frozen terminal>")
    monkeypatch.setattr(OpRunner, "run", interrupted)
    previous = signal.signal(signal.SIGINT, lambda *_: handled.append(True))
    try:
        report = log.explain_divergence()
    except KeyboardInterrupt:
        pytest.fail("the handler was passed by")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert handled == [True] and any("interrupted" in gap.reason for gap in report.unchecked)
