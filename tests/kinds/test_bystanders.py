"""Python runs finalizers, the collector's callbacks and signal handlers in the middle of whatever it is doing."""

import functools
import gc
import signal
import time

import pytest
from programs import X, assert_found, explained, recorded
from stack import tf

faulty_or_not = pytest.mark.parametrize("faulty", [False, True], ids=["correct", "faulty"])


def program(faulty):
    settings = {"gain": 1.0}
    step = tf.function(lambda x: x * settings["gain"] + tf.zeros([3]))  # here
    for settings["gain"] in (1.0, 1.0, 2.0 if faulty else 1.0):
        step(X)


def assert_only_the_program_counts(report, faulty):
    if faulty:
        assert_found(report, "stale-state")
    else:
        assert (report.verdict, list(report.findings)) == ("agree", []), str(report)


class Counted:
    """Garbage in a cycle, which counts its own ends."""

    ended = 0

    def __init__(self):
        self.itself = self

    def __del__(self):
        Counted.ended += 1


@faulty_or_not
def test_what_the_garbage_collector_runs_is_no_part_of_a_function(faulty):
    phases, thresholds = [], gc.get_threshold()

    def note(phase, _):
        phases.append((phase, time.perf_counter()))
        if phase == "stop":
            Counted()

    gc.callbacks.append(note)
    gc.set_threshold(100, 1000, 1000)
    try:
        report = explained(program, faulty)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
    assert Counted.ended and [phase for phase, _ in phases] == ["start", "stop"] * (len(phases) // 2)
    assert_only_the_program_counts(report, faulty)


class Watchdog:
    def __init__(self):
        self.ticks = []

    def tick(self):
        self.ticks.append(time.time())

    def on_alarm(self, number, frame):
        self.tick()


@faulty_or_not
@pytest.mark.parametrize(
    "handler_for",
    [
        lambda dog: dog.on_alarm,
        lambda dog: lambda *_: dog.tick(),
        lambda dog: functools.partial(Watchdog.on_alarm, dog),
    ],
    ids=["method", "any_arguments", "partial"],
)
def test_a_signal_handler_is_no_part_of_a_function(handler_for, faulty):
    watchdog = Watchdog()
    previous = signal.signal(signal.SIGALRM, handler_for(watchdog))
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    try:
        log = recorded(program, faulty)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert watchdog.ticks and [(trace.writes, trace.impure_calls) for trace in log.traces] == [((), ())]
    assert_only_the_program_counts(log.explain_divergence(), faulty)
