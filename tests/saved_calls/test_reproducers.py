"""Findings become scripts. Most are cut down and run in this process, since each new one has to import TensorFlow."""

import ast
import os
import runpy
import sys

import forked
import night_programs as night
import pytest
from programs import X, recorded
from stack import keras, loud, np, tf

import tftrace
from tftrace._cli.main import main
from tftrace._log.disk.call_file import Compilers
from tftrace._log.events import Location
from tftrace._replay import examination
from tftrace._reproduce import request, script
from tftrace._reproduce.minimizer import Minimizer
from tftrace._reproduce.script import NoScript, ScriptBody


@pytest.fixture(autouse=True)
def few_sampled_calls(monkeypatch):
    """Most of these programs train well for twenty steps first, and replaying those shows nothing about a script."""
    monkeypatch.setattr(examination, "_SAMPLE_OPS", 1000)


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(request, "from_disk", request._script_from_files)
    monkeypatch.setattr(request, "_minimized", lambda task: Minimizer(task).body())
    monkeypatch.setattr(script, "check_in_fresh_process", lambda text, needs_a_graph: None)


def status_of(path, eagerly=False):
    tf.config.run_functions_eagerly(eagerly)
    try:
        with pytest.raises(SystemExit) as ending:
            runpy.run_path(str(path), run_name="__main__")
    finally:
        tf.config.run_functions_eagerly(False)
    return ending.value.code


def script_for(program, folder, kind):
    log = recorded(program)
    finding = loud(log.explain_divergence())[0]
    assert finding.kind == kind
    log.save_reproducer(finding, folder / "bug.py")
    text = (folder / "bug.py").read_text()
    imported = [node.names[0].name for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import)]
    assert imported == ["numpy", "tensorflow"] and len(text.splitlines()) <= 60 and tf.__version__ in text
    assert status_of(folder / "bug.py") == 1, text
    assert status_of(folder / "bug.py", eagerly=True) == (finding.severity == "warning"), text
    return text


def steps_in(text):
    return len(next(node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)).body)


def rewrite_between_convolutions():
    layers = keras.layers
    rounded = layers.Lambda(lambda x: (x + 1e8) - 1e8)
    model = keras.Sequential(
        [keras.Input((9, 9, 3)), layers.Conv2D(6, 3), rounded, layers.Conv2D(2, 3), layers.Flatten()]
    )
    model.compile("sgd", "mse")
    model.fit(np.random.default_rng(0).random((4, 9, 9, 3)), np.zeros((4, 50)), verbose=0)


def rewrite_in_a_loop_of_a_later_call():
    best = tf.Variable(0.0)

    @tf.function
    def track(x):
        for turn in tf.range(3.0):
            best.assign_add(tf.reduce_max(tf.sqrt(x - turn)))

    for call in range(7):
        track(tf.abs(X) + (0.5 if call == 5 else 9))


def rewrite_of_a_comparison():
    tf.function(lambda x: tf.logical_not(x < 1))(X * np.nan)


def rewrite_in_float16():
    tf.function(lambda x: x * np.float16(1024) / np.float16(1024), jit_compile=True)(tf.cast(X * 100, tf.float16))


def nan_in_argmax():
    scores = np.random.default_rng(0).random((30, 500), "float32")
    scores[17, 401] = np.nan
    tf.function(lambda x: tf.argmax(x * 2, axis=1), jit_compile=True)(tf.constant(scores))


def label_out_of_range():
    loss = tf.function(tf.nn.sparse_softmax_cross_entropy_with_logits, jit_compile=True)
    tf.function(lambda labels: loss(labels, tf.tile(X[None], [4, 1])))(tf.constant([0, 1, 5, 2]))


def row_out_of_a_table():
    table = tf.Variable(tf.ones((3000, 16)))
    tf.function(lambda ids: tf.reduce_sum(tf.gather(table, ids)), jit_compile=True)(tf.constant([[4, 3007], [2, 1]]))


def assert_under_xla():
    tf.function(lambda x: [tf.debugging.assert_positive(x), x * 2][1], jit_compile=True)(X)


def op_that_xla_lacks():
    tf.function(lambda x: tf.strings.length(tf.strings.as_string(x)), jit_compile=True)(X)


def python_under_xla():
    tf.function(lambda x: tf.numpy_function(np.sort, [x], tf.float32), jit_compile=True)(X)


def unused_shape_check():
    @tf.function(input_signature=[tf.TensorSpec([None])])
    def step(x):
        tf.ensure_shape(x, [2])
        return x * 2

    step(X)


def unused_parse_in_a_pipeline():
    def parse(text):
        tf.strings.to_number(text)
        return tf.strings.length(text)

    list(tf.data.Dataset.from_tensor_slices(["1", "x", "3"]).map(parse))


def stateless_python_call():
    tf.function(lambda x: [tf.numpy_function(print, [x], [], stateful=False), x][1])(X)


def discarded_write():
    @tf.function
    def doubled(x):
        array = tf.TensorArray(tf.float32, size=1, element_shape=[])
        array.write(0, x[0] * 2)
        return array.stack()

    doubled(X)


def eagerly(loss_of):
    def program():
        weight = tf.Variable([[0.5, -1.0, 2.0]])
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(loss_of(weight))
        tape.gradient(loss, weight)

    return program


def heavy_labels(logits):
    return tf.nn.softmax_cross_entropy_with_logits(tf.constant([[0.0, 3.0, 0.0]]), logits * X)


PROGRAMS = {
    "graph-rewrite": [rewrite_between_convolutions, rewrite_in_a_loop_of_a_later_call, rewrite_of_a_comparison],
    "xla": [
        *(rewrite_in_float16, nan_in_argmax, label_out_of_range, row_out_of_a_table),
        *(assert_under_xla, op_that_xla_lacks, python_under_xla),
    ],
    "pruned-op": [unused_shape_check, unused_parse_in_a_pipeline, stateless_python_call, discarded_write],
    "non-finite": [
        *(night.in_the_backward_pass, night.under_xla, night.with_dropout, night.with_steps_per_execution),
        eagerly(lambda weight: tf.math.log(weight + 0.25)),
        eagerly(lambda weight: tf.where(weight > 0, tf.math.log(weight + 1), 0.0)),
        eagerly(lambda weight: tf.acos(tf.tanh(weight * 40))),
        lambda: night.own_loop(lambda weight, x: weight * x, [(X,), (X * [1, np.nan, 1],)]),
    ],
    "wrong-gradient": [
        eagerly(heavy_labels),
        lambda: night.own_loop(lambda weight: heavy_labels(weight[None, None]), [()]),
    ],
}


@pytest.mark.parametrize(
    ("kind", "program"),
    [(kind, program) for kind, programs in PROGRAMS.items() for program in programs],
    ids=lambda item: getattr(item, "__name__", item),
)
def test_a_finding_becomes_a_short_script_on_made_up_inputs(kind, program, tmp_path, in_this_process):
    text = script_for(program, tmp_path, kind)
    assert steps_in(text) <= 7 and "# The inputs are made up." in text, text


def test_a_script_exits_with_0_once_it_is_mended(tmp_path, in_this_process):
    text = script_for(night.in_the_backward_pass, tmp_path, "non-finite")
    (tmp_path / "mended.py").write_text(text.replace("tf.math.sqrt(", "tf.math.sqrt(1e-6 + "))
    assert status_of(tmp_path / "mended.py") == 0


def test_real_data_that_had_to_stay_is_named(tmp_path, in_this_process):
    text = script_for(
        eagerly(lambda weight: 1 / (weight * tf.constant([[1.0, 1.0, 18.5]]) - 37.0)), tmp_path, "non-finite"
    )
    assert "Real data from the run had to stay in x" in text


def test_users_text_stays_text(tmp_path, in_this_process):
    hostile = "'\"\n\r\x0c\u2028raise SystemExit(7) # coding: utf-7 \u00e9"

    def program():
        tf.function(lambda x: tf.debugging.check_numerics(x, hostile), jit_compile=True)(X * np.nan)

    assert ascii(hostile.encode()) in script_for(program, tmp_path, "xla")
    body = ScriptBody("A title.", "raise SystemExit(1)", "Made up.", True)
    (tmp_path / "named.py").write_text(script.text_of(body, Location(hostile, 1, hostile, hostile), Compilers()))
    assert status_of(tmp_path / "named.py") == 1


def test_a_script_that_does_not_fail_in_a_fresh_process_is_not_handed_over():
    with pytest.raises(NoScript, match="does not show the fault"):
        script.check_in_fresh_process("raise SystemExit(1)", needs_a_graph=True)


class Crashing:
    """A symptom that every snippet has, and whose second trial ends the process as a failed check in a kernel does."""

    title, needs_a_graph = "A title.", False

    def seen_in(self, snippet):
        return os.abort() if sys._getframe(1).f_locals["self"]._trials == 2 else True

    def check(self, snippet):
        return "raise SystemExit(1)"


def test_a_trial_that_kills_the_process_is_left_out(monkeypatch, tmp_path):
    forked.start_children_at_once(monkeypatch)
    minimized = request._minimized

    def with_crash(task):
        return minimized(task._replace(cases=[task.cases[0]._replace(symptom=Crashing())]))

    monkeypatch.setattr(request, "_minimized", with_crash)
    monkeypatch.setattr(script, "check_in_fresh_process", lambda text, needs_a_graph: None)
    log = recorded(rewrite_of_a_comparison)
    log.save_reproducer(loud(log.explain_divergence())[0], tmp_path / "bug.py")
    assert "A title." in (tmp_path / "bug.py").read_text()


def test_the_command_uses_the_call_that_a_live_replay_found(tmp_path, capsys, in_this_process):
    log = recorded(rewrite_in_a_loop_of_a_later_call, path=tmp_path / "log")
    assert "tftrace repro LOG -o bug.py" in " ".join(str(log.explain_divergence()).split())
    command = ["repro", str(log.path), "-o", str(tmp_path / "bug.py")]
    assert main(command) == 0 and status_of(tmp_path / "bug.py") == 1
    (tmp_path / "bug.py").write_text("mine")
    assert main(command) == 2 and "pass --force" in capsys.readouterr().err
    assert main(["repro", str(log.path), "-o", str(log.path), "--force"]) == 2
    assert (tmp_path / "bug.py").read_text() == "mine"
    assert main([*command, "--force"]) == 0 and status_of(tmp_path / "bug.py") == 1


def test_what_cannot_become_a_script_is_refused_and_nothing_is_written(tmp_path, capsys):
    def stale():
        gain = [1.0]
        step = tf.function(lambda x: x * gain[0])
        for gain[0] in (1.0, 2.0):
            step(X)

    log = recorded(stale, path=tmp_path / "log")
    report = log.explain_divergence()
    assert "repro" not in str(report).replace(__name__, "")
    with pytest.raises(ValueError, match="stale-state finding cannot become a script: only findings of"):
        log.save_reproducer(report.findings[0], tmp_path / "bug.py")
    with pytest.raises(TypeError, match="one of report"):
        log.save_reproducer(report, tmp_path / "bug.py")
    assert main(["repro", str(log.path), "-o", str(tmp_path / "bug.py")]) == 2
    assert "cannot become a script" in capsys.readouterr().err

    log = recorded(rewrite_of_a_comparison)
    finding = log.explain_divergence().findings[0]
    log.save(tmp_path / "in_memory")
    with pytest.raises(ValueError, match="was not saved with this log"):
        tftrace.load(tmp_path / "in_memory").save_reproducer(finding, tmp_path / "bug.py")
    with pytest.raises(FileExistsError):
        log.save_reproducer(finding, tmp_path / "in_memory")
    with pytest.raises(ValueError, match="time budget ran out"):
        log.save_reproducer(finding, tmp_path / "bug.py", time_budget=1e-9)
    assert not (tmp_path / "bug.py").exists()
