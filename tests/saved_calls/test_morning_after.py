"""`tftrace replay` finds, from the files alone, what a live explanation would."""

import json
import os
import signal
import time

import forked
import night_programs as night
import pytest
from programs import X, assert_found, recorded, unchecked
from stack import keras, loud, np, tf

import tftrace
from tftrace._cli.main import main
from tftrace._compat import devices, internals
from tftrace._log.events import SavedCall
from tftrace._replay import child_process
from tftrace._replay.saved import session

IN_A_CHILD = child_process.replay


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """A new process spends seconds on importing TensorFlow."""
    monkeypatch.setattr(child_process, "replay", session.replay)


def replayed(path, status):
    assert main(["replay", str(path)]) == status
    return tftrace.load(path).explain_divergence()


def saved_calls(log):
    return [event for event in log.events if isinstance(event, SavedCall)]


@pytest.mark.parametrize(
    ("program", "op"),
    [
        (night.in_the_loss, "Log1p"),
        (night.in_the_backward_pass, "Sqrt"),
        (night.under_xla, "Log1p"),
        (night.with_dropout, "Log1p"),
        (night.with_steps_per_execution, "Log1p"),
        (night.after_a_loss_scaler_overflowed, "Log1p"),
        (night.with_a_table_and_text, "Log1p"),
        (night.after_the_same_op_from_another_line, "Log1p"),
        (night.with_a_python_call, "Log1p"),
        (night.with_ragged_batches, "Log1p"),
    ],
    ids=lambda item: getattr(item, "__name__", ""),
)
def test_the_first_nan_is_named_at_its_line_and_step(program, op, tmp_path):
    path = recorded(program, path=tmp_path / "night.tftrace").path
    before = tftrace.load(path).explain_divergence()
    assert not loud(before)[0].confirmed and "tftrace replay LOG" in " ".join(str(before).split())
    report = replayed(path, 0)
    assert_found(report, "non-finite", op, f"At step {night.BAD_STEP},")
    assert str(report).startswith("Could not tell whether graph and eager agree, but there is 1 warning.")
    assert report.verdict == "inconclusive" and "would say more" not in " ".join(str(report).split())


JOB = """
import os, signal, time, numpy as np, tensorflow as tf, tftrace
weight = tf.Variable(1.0)

@tf.function
def step(label):
    with tf.GradientTape() as tape:
        loss = tf.square(tf.math.log(label) - weight)
    weight.assign_sub(0.1 * tape.gradient(loss, weight))

with tftrace.record("night.tftrace") as log:
    for number in range(300):
        step(tf.constant(-1.0 if number == 250 else 2.0))
    while b'"occasion":"non-finite"' not in log.path.read_bytes():
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_job_is_explained_and_cut_down_without_its_code(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    assert forked.python(tmp_path, "job.py").returncode == -signal.SIGKILL
    (tmp_path / "job.py").write_text("another program\n" * 20)
    with (tmp_path / "night.tftrace").open("ab") as log:
        log.write(b'{"event":"Call","order":99')
    done = forked.python(tmp_path, "-m", "tftrace", "replay", "--json", "night.tftrace")
    assert done.returncode == 0, done.stderr
    (finding,) = loud(tftrace.load(tmp_path / "night.tftrace").explain_divergence())
    assert finding.confirmed and finding.location.source == "loss = tf.square(tf.math.log(label) - weight)"
    assert json.loads(done.stdout)["findings"][0]["proof"] == finding.proof
    assert forked.python(tmp_path, "-m", "tftrace", "repro", "night.tftrace", "-o", "bug.py").returncode == 0
    assert "tf.math.log(x1)" in (tmp_path / "bug.py").read_text()


def rewritten(faulty):
    big = 1e8 if faulty else 1.0
    layer = keras.layers.Lambda(lambda x: (x + big) - big)  # here
    night.train("mse", layer)


def unchecked_by_xla(faulty):
    lookup = tf.function(lambda ids: tf.gather(X, ids), jit_compile=True)  # here
    lookup(tf.constant([7 if faulty else 1]))


def pruned(faulty):
    @tf.function
    def step(ids):
        tf.gather(X, ids)  # here
        return {"next": ids + 1}

    step(tf.constant([9 if faulty else 2]))


def raises_under_xla(faulty):
    tf.function(lambda x: tf.strings.length(tf.strings.as_string(x)), jit_compile=faulty)(X)  # here


def fused_gradient(faulty):
    def loss(weight):
        labels = tf.constant([[0.0, 3.0 if faulty else 1.0, 0.0]])
        return tf.nn.softmax_cross_entropy_with_logits(labels, weight * X[None])  # here

    night.own_loop(loss, [()])


@pytest.mark.parametrize(
    ("program", "kind", "status"),
    [
        (rewritten, "graph-rewrite", 1),
        (unchecked_by_xla, "xla", 1),
        (raises_under_xla, "xla", 1),
        (pruned, "pruned-op", 1),
        (fused_gradient, "wrong-gradient", 0),
    ],
    ids=lambda item: getattr(item, "__name__", ""),
)
def test_faults_that_need_no_python(program, kind, status, tmp_path):
    assert_found(replayed(recorded(program, True, path=tmp_path / "faulty").path, status), kind)
    report = replayed(recorded(program, False, path=tmp_path / "correct").path, 0)
    assert not loud(report) and report.verdict == "inconclusive"
    assert [gap.reason.split(",")[0] for gap in report.unchecked] == ["its Python was not replayed"]


def test_a_suspect_in_python_stays_one_beside_a_fault_in_the_graph(tmp_path):
    def program():
        settings = {"gain": 1.0}
        step = tf.function(lambda x: ((x + 1e8) - 1e8) * settings["gain"])
        for settings["gain"] in (1.0, 2.0):
            step(X)

    rewrite, stale = loud(replayed(recorded(program, path=tmp_path / "log").path, 1))
    assert (rewrite.kind, rewrite.confirmed, stale.kind, stale.confirmed) == (
        "graph-rewrite",
        True,
        "stale-state",
        False,
    )
    assert "needs your Python" in stale.message


def test_replaying_again_changes_nothing_and_a_live_replay_is_kept(tmp_path):
    log = recorded(rewritten, False, path=tmp_path / "log")
    assert log.explain_divergence().verdict == "agree"
    first, second = replayed(log.path, 0), replayed(log.path, 0)
    assert first.verdict == "agree" and str(first) == str(second)


def test_a_nan_that_needs_a_particular_draw_is_only_a_suspect(tmp_path):
    def loss(weight):
        kept = tf.cast(tf.random.uniform([7]) > 0.5, tf.float32)
        return weight * weight / tf.reduce_sum(kept)  # here

    def program():
        tf.random.set_seed(1)
        night.own_loop(loss, [()] * 600)

    report = replayed(recorded(program, path=tmp_path / "log").path, 0)
    assert_found(report, "non-finite", "RealDiv", "really drew are not kept", confirmed=False)


def test_no_outside_effect_is_repeated(tmp_path, capfd):
    note, writer = tmp_path / "note.txt", tf.summary.create_file_writer(str(tmp_path / "board"))
    touched = tmp_path / "touched"

    def loss(weight, label):
        tf.io.write_file(str(note), "written")
        tf.print("printed by the job")
        tf.py_function(touched.touch, [], [])
        with writer.as_default():
            tf.summary.write("weight", weight, step=0)
        return night.log_error(label, weight)

    path = recorded(night.own_loop, loss, [(tf.constant(1.0),), (tf.constant(-3.0),)], path=tmp_path / "log").path
    writer.flush()
    note.unlink()
    touched.unlink()
    board = [file.read_bytes() for file in (tmp_path / "board").iterdir()]
    capfd.readouterr()
    assert_found(replayed(path, 0), "non-finite", "Log1p")
    writer.flush()
    assert not note.exists() and not touched.exists() and "printed by the job" not in capfd.readouterr().err
    assert board == [file.read_bytes() for file in (tmp_path / "board").iterdir()]


def test_a_graph_that_reads_a_file_is_not_run(tmp_path):
    (tmp_path / "secret").write_text("1")
    read = tf.function(lambda name: tf.strings.to_number(tf.io.read_file(name)))
    report = replayed(recorded(read, tf.constant(str(tmp_path / "secret")), path=tmp_path / "log").path, 0)
    assert any("holds the op ReadFile" in gap.reason for gap in report.unchecked)


@pytest.mark.parametrize("omitted", ["data", "weights"])
def test_nothing_is_saved_without_data_or_weights(omitted, tmp_path, capsys):
    recorded(rewritten, True, path=tmp_path / "log", omit=[omitted])
    assert os.listdir(tmp_path) == ["log"]
    assert main(["replay", str(tmp_path / "log")]) == 2
    assert "neither data nor weights omitted" in capsys.readouterr().err


def test_without_source_no_file_holds_a_line(tmp_path):
    def holds_the_line(folder):
        return [b"log1p(labels)" in file.read_bytes() for file in folder.rglob("*") if file.is_file()]

    for name, omit in (("with", []), ("without", ["source"])):
        (tmp_path / name).mkdir()
        path = recorded(night.with_a_table_and_text, path=tmp_path / name / "log", omit=omit).path
        assert loud(replayed(path, 0))[0].confirmed
    assert all(holds_the_line(tmp_path / "with")) and not any(holds_the_line(tmp_path / "without"))


def test_the_calls_stay_within_disk_mb_and_leave_room_for_the_nan(tmp_path):
    def program():
        table = tf.Variable(np.ones(90_000, "float32"))
        labels = [(tf.constant(label),) for label in (1.0, 1.0, -3.0)]
        night.own_loop(lambda weight, label: night.log_error(label, weight * table[0]), labels)

    log = recorded(program, path=tmp_path / "log", disk_mb=1)
    assert [(call.occasion.value, bool(call.file)) for call in saved_calls(log)] == [
        ("first", False),
        ("step", False),
        ("non-finite", True),
    ]
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) <= 2**20
    report = replayed(log.path, 0)
    assert loud(report)[0].confirmed and any("did not fit disk_mb" in gap.reason for gap in report.unchecked)


def test_a_folder_that_cannot_be_made_does_not_harm_the_job(tmp_path, capsys):
    (tmp_path / "log.calls").write_text("the user's own file")
    log = recorded(unchecked_by_xla, True, path=tmp_path / "log")
    assert_found(log.explain_divergence(), "xla")
    assert (tmp_path / "log.calls").read_text() == "the user's own file"
    assert main(["replay", str(log.path)]) == 2 and "could not be written" in capsys.readouterr().err


def test_a_job_that_is_still_running_keeps_its_log_whole(tmp_path):
    step = tf.function(lambda x: (x + 1e8) - 1e8)  # here
    with tftrace.record(tmp_path / "log") as log:
        step(X)
        deadline = time.monotonic() + 600
        while b"SavedCall" not in log.path.read_bytes() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert forked.python(tmp_path, "-m", "tftrace", "replay", "log").returncode == 1
        for _ in range(50):
            step(X)
    loaded = tftrace.load(log.path)
    assert len(loaded.calls) == 51
    assert_found(loaded.explain_divergence(), "graph-rewrite")


def dying_in_the_first_call(*arguments):
    """Runs in the child."""
    load = session.loading.load

    def die_or_load(log, saved, traces):
        if saved.file.startswith("first"):
            os.kill(os.getpid(), signal.SIGKILL)
        return load(log, saved, traces)

    session.loading.load = die_or_load
    return session.replay(*arguments)


def test_a_file_that_kills_the_replay_is_named_and_the_others_are_replayed(monkeypatch, tmp_path, capsys):
    log = recorded(night.in_the_loss, path=tmp_path / "log")
    forked.start_children_at_once(monkeypatch)
    monkeypatch.setattr(child_process, "replay", IN_A_CHILD)
    monkeypatch.setattr(session, "replay", dying_in_the_first_call)
    report = replayed(log.path, 2)
    assert f"the process died while it ran {log.path}.calls/first-" in capsys.readouterr().err
    assert_found(report, "non-finite", "Log1p")
    assert any("the process died" in gap.reason for gap in report.unchecked)


def through_a_branch(values):
    return tf.math.log(values) * values if tf.reduce_sum(values) > -9 else values  # here


def through_an_updated_slice(values):
    from tensorflow.compiler.tf2xla.python import xla

    return tf.math.log(xla.dynamic_update_slice(values, values[1:], [1]))  # here


def compiled_steps(forward):
    weight = tf.Variable([1.0, 2.0])

    @tf.function(jit_compile=True)
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * forward(weight * x if forward is through_a_branch else x))
        weight.assign_sub(0.1 * tape.gradient(loss, weight))

    for first in (1.0, 1.0, -0.5):
        step(tf.constant([first, 1.0]))


@pytest.mark.parametrize("forward", [through_a_branch, through_an_updated_slice])
def test_the_ops_that_only_a_compiled_step_has_are_replayed(forward, tmp_path):
    path = recorded(compiled_steps, forward, path=tmp_path / "night.tftrace").path
    assert_found(replayed(path, 0), "non-finite", "Log first makes NaN")


def test_a_call_from_another_device_says_so(tmp_path, monkeypatch):
    with monkeypatch.context() as on_a_gpu:
        on_a_gpu.setattr(devices, "default_type", lambda: "GPU")
        on_a_gpu.setattr(devices, "may_use_tensor_float", lambda: True)
        path = recorded(compiled_steps, through_a_branch, path=tmp_path / "night.tftrace").path
    assert "it ran on a GPU, with TensorFloat-32 products, and is replayed with a CPU's" in unchecked(replayed(path, 0))


def test_a_graph_of_a_newer_tensorflow_is_unchecked(tmp_path, monkeypatch):
    def parse_as_if_newer(data):
        definition = parse(data)
        for node in definition.node_def:
            if node.op == "Log":
                node.attr["newer"].b = True
        return definition

    path, parse = recorded(compiled_steps, through_a_branch, path=tmp_path / "log").path, internals.parse_function_def
    monkeypatch.setattr(internals, "parse_function_def", parse_as_if_newer)
    report = replayed(path, 0)
    assert "the op Log with the attribute newer" in unchecked(report)
    assert not any(finding.confirmed for finding in report.findings)
