"""The sampling policy by itself, and the stamps of work that was put off."""

import pytest
from stack import keras, np, tf

import tftrace
from tftrace._capture import sampling
from tftrace._capture.calls.witnesses import Witnesses
from tftrace._capture.graph_facts import GraphFacts
from tftrace._capture.options import check_options
from tftrace._capture.sampling import Sampler
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import PythonFacts, Traced
from tftrace._capture.tracing.known_traces import KnownTraces
from tftrace._compat import tensors
from tftrace._log.events import (
    Call,
    Gradient,
    GradientSite,
    InternalError,
    OptimizerInfo,
    Section,
    StateAccess,
    Trace,
    Update,
)
from tftrace._state.guards import Guard, Route
from tftrace._state.slots import Slot
from tftrace._witness.calls import Reason

NUMBERS = tf.constant([1.0])

SITE = GradientSite(0, ())


def new_timeline(**given):
    defaults = {"path": None, "taps": True, "watch": (), "warn": False, "keep_gradients": 2, "omit": ()}
    return Timeline(check_options(**{**defaults, "memory_mb": 512, "disk_mb": 1, "strict": False, **given}))


def new_trace(replayable=True, guards=()):
    traced = Traced(Trace(0, "step", 0), None, None, None, None, None, replayable, PythonFacts(guards=guards), ())
    traced.graph = GraphFacts(takes_gradients=True)
    return traced


class Training:
    """Asks the sampler what the call hooks would, for one step a call, and notes its answers."""

    def __init__(self, traced=None, inputs=(), **options):
        self.timeline, self.traced, self.inputs = new_timeline(**options), traced or new_trace(), list(inputs)
        self.sampler, self.witnesses = Sampler(self.timeline), Witnesses(self.timeline, KnownTraces(self.timeline))
        self.looked, self.thorough, self.kept, self.batches, self.weights, self.gradients = ([] for _ in range(6))

    def run(self, steps):
        for _ in range(steps):
            routine = self.sampler.admit_routine(self.traced)
            wants_tensors = not routine and self._look()
            self.timeline.step += 1
            if not routine and not wants_tensors:
                self.sampler.plan_routine(self.traced)
        return self

    def _look(self):
        sampler, schedule, step = self.sampler, self.sampler.schedule, self.timeline.step
        reason = sampler.reason_to_keep(self.traced, state_changed=False)
        if reason:
            self.witnesses.keep(self.traced, reason, None, self.inputs, call=step)
        for answers, answer in (
            (self.looked, True),
            (self.thorough, sampler.wants_thorough_check(self.traced)),
            (self.kept, reason),
            (self.weights, schedule.weights_are_due()),
            (self.batches, schedule.wants_batch()),
            (self.gradients, sampler.wants_gradients(SITE)),
        ):
            if answer:
                answers.append(step)
        schedule.note_rows([])
        sampler.count_call(self.traced)
        return step in self.batches[-1:] + self.gradients[-1:]


def test_routine_calls_miss_nothing_that_a_full_look_at_every_call_would_ask_for(monkeypatch):
    wanted = [0, 333, 2049, 4001]
    sampled = Training(keep_gradients=wanted).run(5000)
    monkeypatch.setattr(Sampler, "plan_routine", lambda *_: None)
    every = Training(keep_gradients=wanted).run(5000)
    assert len(every.looked) == 5000 and len(sampled.looked) < 250
    assert sampled.gradients == wanted
    for question in ("thorough", "kept", "batches", "weights"):
        assert getattr(sampled, question) == getattr(every, question), question
    assert sampled.traced.usage.calls == sampled.sampler.calls_by_trace[0] == 5000


def test_thorough_checks_thin_out_but_never_stop():
    thorough = Training().run(5000).thorough
    assert thorough == [0, 1, 2, 3, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 3072, 4096]
    for calls in range(4097):
        assert sampling.next_thorough_call(calls) == min(call for call in thorough if call >= calls)


def test_a_small_function_keeps_all_its_first_calls_and_a_large_one_few():
    assert Training().run(300).kept == [*range(33), 64, 128, 256]
    assert Training(inputs=[tf.zeros([1 << 18])]).run(300).kept == [0, 1, 16, 32, 64, 128, 256]
    assert Training(new_trace(replayable=False)).run(300).kept == []


def test_a_changed_guard_ends_the_routine_and_the_call_is_kept():
    config = {"rate": 1.0}
    route = Route(Slot(config, "rate"))
    guard = Guard(route, route.save(), StateAccess("rate", "1.0", None), "rate")
    training = Training(new_trace(guards=(guard,))).run(300)
    assert training.sampler.admit_routine(training.traced)
    config["rate"] = 2.0
    assert not training.sampler.admit_routine(training.traced)
    assert training.sampler.reason_to_keep(training.traced, state_changed=True) is Reason.STATE_CHANGED


def test_a_restart_ends_the_routine():
    training = Training().run(300)
    training.sampler.schedule.restart()
    assert training.run(3).batches[-3:] == [300, 301, 302]


def test_only_the_first_end_of_the_data_is_kept_but_every_other_error():
    training = Training().run(1)
    sampler, traced = training.sampler, training.traced
    traced.graph = GraphFacts(reads_iterator=True)
    end = tf.errors.OutOfRangeError(None, None, "end")
    assert sampler.reason_to_keep_failure(traced, end, is_kept=False) is Reason.EXHAUSTED
    training.witnesses.keep(traced, Reason.EXHAUSTED, None, [], call=1)
    assert sampler.reason_to_keep_failure(traced, end, is_kept=False) is None
    assert sampler.reason_to_keep_failure(traced, ValueError(), is_kept=False) is Reason.RAISED


def test_whole_gradients_end_with_the_first_that_does_not_fit():
    timeline = new_timeline(memory_mb=4)
    sampler = Sampler(timeline)
    assert sampler.may_tap_gradients(1 << 20) and sampler.admit_gradient(600_000) and sampler.wants_gradients(SITE)
    assert not sampler.admit_gradient(600_000) and not sampler.wants_gradients(SITE)
    assert [event.subject for event in timeline.events()] == ["whole gradient tensors"]
    assert not Sampler(new_timeline(keep_gradients=0)).may_tap_gradients(4)


def test_numbers_wait_only_if_the_call_was_short_or_a_device_has_them(monkeypatch):
    sampler, wants_tensors = Sampler(new_timeline()), [lambda: True]
    assert sampler.may_put_off(False, 0.001, NUMBERS, [])
    assert sampler.may_put_off(True, 0.001, NUMBERS, wants_tensors)
    assert not sampler.may_put_off(False, 0.001, NUMBERS, wants_tensors)
    assert not sampler.may_put_off(True, 1.0, NUMBERS, [])
    monkeypatch.setattr(tensors, "on_host", lambda _: False)
    assert sampler.may_put_off(True, 1.0, NUMBERS, [])


def test_work_that_was_put_off_keeps_its_stamp_and_its_place_and_rewinds_nothing():
    timeline, seen = new_timeline(), []

    def work(stamp):
        seen.append((timeline.step, timeline.thread.call))
        timeline.emit(Update(OptimizerInfo(0, "SGD", {}, ()), None, None), stamp)

    for timeline.thread.call in (7, 8):
        timeline.later(1, 0, work)
    timeline.thread.call = None
    assert not seen
    timeline.emit(Section("next", True))
    events = timeline.events()
    assert [(event.order, event.step, event.call) for event in events] == [(0, 0, 7), (1, 1, 8), (2, 2, None)]
    assert events[0].time <= events[1].time <= events[2].time
    assert seen == [(2, None), (2, None)] and timeline.step == 2


def test_a_failure_in_work_that_was_put_off_has_that_works_step(monkeypatch):
    monkeypatch.delenv("TFTRACE_STRICT")
    timeline = new_timeline()
    timeline.later(1, 0, lambda stamp: None)
    timeline.later(3, 0, lambda stamp: 1 / 0)
    assert [(type(event), event.step) for event in timeline.events()] == [(InternalError, 1)]
    assert timeline.step == 4


@pytest.mark.parametrize("streamed", [False, True], ids=["put off", "at once"])
def test_each_of_two_updates_in_a_call_has_its_own_step(streamed, tmp_path):
    weights, optimizers = [tf.Variable(1.0), tf.Variable(2.0)], [keras.optimizers.SGD(1e-3) for _ in range(2)]

    @tf.function
    def step():
        for weight, optimizer in zip(weights, optimizers):
            with tf.GradientTape() as tape:
                loss = weight * weight
            optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    with tftrace.record(tmp_path / "run.tftrace" if streamed else None) as log:
        for _ in range(200):
            step()
    events = [event for event in log.events if isinstance(event, (Call, Gradient, Update))][-1000:]
    assert [type(event) for event in events] == [Call, Gradient, Update, Gradient, Update] * 200
    assert [event.step for event in events] == [2 * call + late for call in range(200) for late in (0, 0, 0, 1, 1)]
    assert [event.call - events[0].call for event in events] == np.repeat(range(200), 5).tolist()
