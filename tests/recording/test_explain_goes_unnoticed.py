"""Signal handlers, other threads and the user's own clean-up go on as if no replay were running."""

import asyncio
import contextlib
import logging
import random
import signal
import sys
import threading
import time
import warnings

import devices
import pytest
from programs import X, recorded
from stack import keras, np, tf

import tftrace
from tftrace._compat import internals


def calling_when_replayed(action):
    """The log of a step whose eager replay calls the action."""

    def step(x):
        if tf.executing_eagerly():
            action()
        return 2 * x

    return recorded(tf.function(step), X)


@pytest.fixture
def in_the_first_kernel(monkeypatch):
    """Has something happen in the middle of a replay, without being part of the replayed code."""

    def arrange(action):
        waiting = [action]

        def change(op):
            while op.type == "Mul" and waiting:
                waiting.pop()()
            return op

        action.__code__ = action.__code__.replace(co_filename="<frozen device>")
        devices.imitate(monkeypatch, change)

    return arrange


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, before)


def test_a_flag_that_a_signal_handler_sets_is_not_rolled_back(on_signal, in_the_first_kernel):
    job = {"preempted": False}

    def handler(*_):
        job["preempted"] = True

    on_signal(handler)
    in_the_first_kernel(lambda: signal.raise_signal(signal.SIGUSR1))
    calling_when_replayed(int).explain_divergence()
    assert job["preempted"] and signal.getsignal(signal.SIGUSR1) is handler


def test_what_a_signal_handler_raises_reaches_the_program(on_signal, in_the_first_kernel):
    def handler(*_):
        raise TimeoutError("the job's own")

    on_signal(handler)
    in_the_first_kernel(lambda: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(TimeoutError, match="the job's own"):
        calling_when_replayed(int).explain_divergence()


def test_another_thread_is_heard_and_the_replay_is_not(caplog, capfd, in_the_first_kernel):
    asked, answered = threading.Event(), threading.Event()

    def speak(who):
        logging.getLogger("job").error(who)
        warnings.warn(who, stacklevel=1)
        sys.stdout.buffer.write(who.encode(sys.stdout.encoding))
        sys.stdout.flush()

    def heartbeat():
        asked.wait(60)
        speak("heartbeat")
        answered.set()

    log = calling_when_replayed(lambda: speak("replay"))
    in_the_first_kernel(lambda: (asked.set(), answered.wait(60)))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        threading.Thread(target=heartbeat).start()
        log.explain_divergence()
    assert [record.message for record in caplog.records if record.name == "job"] == ["heartbeat"]
    assert [str(item.message) for item in warned if item.category is UserWarning] == ["heartbeat"]
    assert capfd.readouterr().out == "heartbeat"


def test_a_step_that_logs_is_replayed_inside_a_task_as_in_a_notebook():
    async def cell():
        return calling_when_replayed(lambda: logging.getLogger("job").error("step")).explain_divergence()

    assert asyncio.run(cell()).verdict == "agree"


def test_the_end_of_the_time_budget_closes_tapes_and_runs_finally():
    lock = threading.Lock()

    def hold():
        lock.acquire()
        try:
            with tf.GradientTape():
                time.sleep(2.5)
        finally:
            tf.identity(X)
            lock.release()

    report = calling_when_replayed(hold).explain_divergence(time_budget=2)
    assert report.verdict == "inconclusive"
    assert not internals.under_tape() and not lock.locked()


def test_another_threads_draws_are_not_rewound(in_the_first_kernel):
    def draw():
        return np.random.rand(), random.random(), float(tf.random.uniform(()))

    def augment():
        asked.wait(60)
        drawn.append(draw())
        answered.set()

    asked, answered = threading.Event(), threading.Event()
    log = calling_when_replayed(lambda: (tf.random.set_seed(5), np.random.seed(5), draw()))
    keras.utils.set_random_seed(0)
    expected, drawn = [draw(), draw()], []
    keras.utils.set_random_seed(0)
    in_the_first_kernel(lambda: (asked.set(), answered.wait(60)))
    threading.Thread(target=augment).start()
    log.explain_divergence()
    assert [*drawn, draw()] == expected


def test_a_warning_keeps_its_line():
    class Old(keras.layers.Layer):
        def call(self, x):
            warnings.warn("old", stacklevel=depth)
            return x

    def places():
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            layer(X)
        return [(item.filename, item.lineno) for item in warned if str(item.message) == "old"][-1:]

    layer = Old()
    for depth in range(1, 9):  # noqa: B007
        found = []
        for block in (contextlib.nullcontext, tftrace.record):
            with block():
                found.append(places())
        assert found[0] == found[1] != []


def test_the_losses_of_a_thinned_file_add_up(tmp_path):
    step = tf.function(lambda x: x + 1)
    with tftrace.record(tmp_path / "run.tftrace", disk_mb=1) as log:
        for _ in range(4):
            for _ in range(3000):
                step(X)
            # The writer tells of its losses each time that it wakes.
            time.sleep(0.3)
    loaded = tftrace.load(log.path)
    (gap,) = [gap for gap in loaded.explain_divergence().unchecked if gap.subject == "Call events"]
    assert gap.reason.startswith(f"{12_000 - len(loaded.calls):,} were dropped")
