"""Promises 4 and 5, and hosts that are awkward to run in."""

import cProfile
import inspect
import runpy
import subprocess
import sys
import textwrap
import threading
import tracemalloc

import coverage
import forked
import pytest
from programs import X, assert_found, fit, small_model
from stack import keras, loud, np, tf

import tftrace
from tftrace._capture.timeline import Timeline

_HOOKS_APART = 4


def _without_keras():
    config = {"gain": 1.0}
    step = tf.function(lambda x: tftrace.watch("x", x) * config["gain"])
    results = [step(X) for config["gain"] in (1.0, 2.0)]
    results += tf.data.Dataset.range(2).map(lambda n: n + 1)
    return [result.numpy().tobytes() for result in results]


def _weights_after_fit(**options):
    model = fit(small_model(keras.layers.Dropout(0.2)), epochs=1, **options)
    return [weight.tobytes() for weight in model.get_weights()]


@pytest.mark.parametrize(
    "program",
    [_without_keras, lambda: _weights_after_fit(steps_per_execution=2), lambda: _weights_after_fit(run_eagerly=True)],
    ids=["without_keras", "fit", "eager_fit"],
)
def test_a_failure_in_any_hook_leaves_training_alone_and_is_reported(program, monkeypatch):
    # The first fit in a process differs from later ones, recorded or not.
    program()
    plain, safely, hooks, broken, failed = program(), Timeline.safely, {}, set(), set()

    def sabotaged(timeline, work, *args):
        hooks[work.__qualname__] = None

        def fail():
            failed.add(work.__qualname__)
            raise OSError("injected")

        fail.__qualname__ = work.__qualname__
        return safely(timeline, fail) if work.__qualname__ in broken else safely(timeline, work, *args)

    monkeypatch.setattr(Timeline, "safely", sabotaged)
    monkeypatch.delenv("TFTRACE_STRICT")
    with tftrace.record():
        program()
    assert len(hooks) > 15
    waiting = list(hooks)
    while waiting:
        # Hooks that lie far apart fail in one run. One that the failure of another keeps from running waits.
        broken = set(waiting[::_HOOKS_APART])
        with tftrace.record() as log:
            assert program() == plain, broken
        gaps = [gap for gap in log.explain_divergence(replay=False).unchecked if "injected" in gap.reason]
        reported = {hook for hook in broken if any(gap.subject.endswith(hook) for gap in gaps)}
        assert reported == failed, broken
        assert reported, broken
        failed.clear()
        waiting = [hook for hook in waiting if hook not in reported]
    with pytest.raises(RuntimeError, match="injected"), tftrace.record(strict=True):
        program()


def test_a_long_run_stays_in_its_budget_and_says_what_it_dropped():
    weight, optimizer = tf.Variable(1.0), keras.optimizers.SGD(1e-6)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = weight * weight
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    def held_after(steps):
        for _ in range(steps):
            step()
        return tracemalloc.get_traced_memory()[0]

    with tftrace.record(memory_mb=4) as log:
        held_after(2500)
        tracemalloc.start()
        try:
            early, late = held_after(1000), held_after(3000)
        finally:
            tracemalloc.stop()
    assert late - early < 200_000
    steps = [gradient.step for gradient in log.gradients]
    assert steps[:20] == list(range(20)) and steps[-20:] == list(range(6480, 6500)) and len(steps) < 200
    report = log.explain_divergence()
    assert "6,500 calls" in str(report) and any(gap.subject == "per-step events" for gap in report.unchecked)


def test_variables_past_the_budget_are_replayed_from_todays_values():
    big, config = tf.Variable(tf.ones(1 << 20)), {"gain": 1.0}
    step = tf.function(lambda x: x * config["gain"] * tf.reduce_mean(big))  # here
    with tftrace.record(memory_mb=2) as log:
        for config["gain"] in (1.0, 2.0):
            step(X)
    report = log.explain_divergence()
    assert_found(report, "stale-state")
    assert any("today's values" in gap.reason for gap in report.unchecked)


def test_recording_calls_none_of_an_objects_special_methods():
    calls = []

    def counted(name):
        def method(*_):
            calls.append(name)
            raise RuntimeError(name)

        return method

    names = ["__repr__", "__str__", "__eq__", "__hash__", "__getattr__", "__bool__", "__len__", "__iter__"]
    touchy = type("Touchy", (), {name: counted(name) for name in names})
    holder, loop = touchy(), []
    loop.append(loop)
    holder.gain, holder.other, holder.loop, holder.huge = 1.0, touchy(), loop, list(range(1_000_000))

    @tf.function(autograph=False)
    def step(x):
        return x * holder.gain * len([holder.other, holder.loop]) * len(holder.huge)  # here

    with tftrace.record() as log:
        step(X)
        holder.gain, holder.other = 2.0, touchy()
        step(X)
    assert_found(log.explain_divergence(), "stale-state", "holder.gain")
    assert calls == []


def test_a_gigabyte_global_is_guarded_without_a_copy():
    table = np.zeros(1 << 30, "uint8")
    step = tf.function(lambda x: x * table.shape[0] + float(table[0]))
    step.get_concrete_function(X[:1])
    tracemalloc.start()
    try:
        with tftrace.record() as log:
            step(X), step(X)
        assert not loud(log.explain_divergence())
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


def test_code_without_a_source_file():
    namespace = {"config": {"gain": 1.0}}
    exec(compile("def scale(x):\n    return x * config['gain']", "<typed in>", "exec"), namespace)
    step = tf.function(namespace["scale"], autograph=False)
    with tftrace.record() as log:
        for namespace["config"]["gain"] in (1.0, 2.0):
            step(X)
    (finding,) = loud(log.explain_divergence())
    assert (finding.subject, str(finding.location), finding.confirmed) == ('config["gain"]', "<typed in>:2", True)


def _stale():
    config = {"gain": 1.0}
    step = tf.function(lambda x: x * config["gain"])  # here
    with tftrace.record() as log:
        for config["gain"] in (1.0, 2.0):
            step(X)
    report = log.explain_divergence()
    return report


def test_a_debuggers_trace_function_keeps_working():
    lines, previous = [], sys.gettrace()

    def debugger(frame, event, _):
        lines.append(frame.f_lineno)
        return debugger

    sys.settrace(lambda frame, event, _: debugger if frame.f_code is _stale.__code__ else None)
    try:
        report = _stale()
    finally:
        sys.settrace(previous)
    assert_found(report, "stale-state")
    source, first = inspect.getsourcelines(_stale)
    assert lines[-1] == first + len(source) - 1


def test_a_profiler_keeps_its_hook():
    with cProfile.Profile() as profile:
        report = _stale()
        loud(report)
    assert any(entry.code is loud.__code__ for entry in profile.getstats())
    assert report.diverged and (
        sys.version_info >= (3, 12) or any("profiler" in gap.reason for gap in report.unchecked)
    )


def test_a_generator_may_hold_the_block_open():
    def steps():
        with tftrace.record() as log:
            yield log
            yield log

    running = steps()
    log = next(running)
    tf.function(tf.abs)(X)
    running.close()
    tf.function(tf.abs)(X)
    assert len(log.calls) == 1


def test_a_critical_section_under_an_eager_tape_is_unlocked_again():
    weight, section = tf.Variable(1.0), tf.CriticalSection()

    def train():
        for _ in range(2):
            with tf.GradientTape() as tape:
                loss = section.execute(lambda: weight * weight)
            tape.gradient(loss, weight)

    thread = threading.Thread(target=train, daemon=True)
    with tftrace.record() as log:
        thread.start()
        thread.join(30)
    assert len(log.gradients) == 2


def test_under_coverage_with_a_fork_and_keras_imported_late(tmp_path):
    source = """
        import os, sys, tftrace
        assert "tensorflow" not in sys.modules
        with tftrace.record("run.tftrace") as log:
            import tensorflow as tf
            config = {"gain": 1.0}
            step = tf.function(lambda x: x * config["gain"])
            step(tf.ones(2))
            if not os.fork():
                os._exit(0)
            os.wait()
            config["gain"] = 2.0
            step(tf.ones(2))
            weight = tf.Variable(1.0)
            tf.keras.optimizers.SGD().apply_gradients([(tf.constant(1.0), weight)])
        print(log.explain_divergence().findings[0].kind, len(tftrace.load("run.tftrace").calls), len(log.updates))
        print("covered")
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "coverage", "run", "--include=script.py", "script.py"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=200)
    assert printed.split() == ["stale-state", "2", "1", "covered"]
    data = coverage.CoverageData(str(tmp_path / ".coverage"))
    data.read()
    assert max(data.lines(str(tmp_path / "script.py"))) == len(source.rstrip().splitlines())


def test_pdb_stops_at_a_breakpoint_while_a_function_is_traced(tmp_path):
    source = """
        import io, pdb, sys, tensorflow as tf, tftrace
        config = {"gain": 1.0}
        def scale(x):
            return x * config["gain"]
        def main():
            step = tf.function(scale, autograph=False)
            with tftrace.record() as log:
                for config["gain"] in (1.0, 2.0):
                    step(tf.ones(2))
            return log.explain_divergence()
        typed = io.StringIO("tbreak scale\\ncontinue\\np config\\ncontinue\\n")
        finding = pdb.Pdb(stdin=typed, stdout=sys.stdout, readrc=False).runcall(main).findings[0]
        print(finding.kind, finding.confirmed)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    printed = forked.printed_by(tmp_path, "script.py")
    assert "{'gain': 1.0}" in printed and printed.split()[-2:] == ["stale-state", "True"]


def test_an_equal_function_in_a_second_file_is_reported_there(tmp_path):
    source = "config = {'gain': 1.0}\ndef scale(x):\n    return x * config['gain']\n"
    modules = []
    for name in ("first.py", "second.py"):
        (tmp_path / name).write_text(source)
        modules.append(runpy.run_path(str(tmp_path / name)))
        scale = modules[-1]["scale"]
        step = tf.function(scale)
        with tftrace.record() as log:
            for modules[-1]["config"]["gain"] in (1.0, 2.0):
                step(X)
        assert log.explain_divergence().findings[0].location.file.endswith(name)
