"""A log holds nothing that the recorded code did not read, only its owner can read it, and nothing of it is lost."""

import argparse
import os
import shutil
import stat
import time

import forked
import pytest
from programs import X, assert_found, fit, recorded, small_model
from stack import keras, tf

import tftrace
from tftrace._log.disk import call_file
from tftrace._log.events import SavedCall

SECRET = "made-up-" + "secret".upper()


def scaled(x, settings):
    return x * (settings["gain"] if isinstance(settings, dict) else settings.gain)


def twice(step, *arguments):
    for _ in range(2):
        step(X, *arguments)


def namespace_handed_on():
    settings = argparse.Namespace(password=SECRET, name=SECRET, gain=0.1)
    twice(tf.function(lambda x: scaled(x, settings)))


def dict_handed_on_whose_secret_changes():
    settings = {"token": SECRET, "gain": 0.1}
    step = tf.function(lambda x: scaled(x, settings))
    step(X)
    settings["token"] += " renewed"
    step(X)


def dict_as_an_argument():
    twice(tf.function(scaled), {"token": SECRET, "gain": 0.1})


def object_as_an_argument():
    twice(tf.function(scaled), type("Settings", (), {"token": SECRET, "gain": 0.1})())


def list_of_which_only_the_length_counts():
    words = ["--password", SECRET]
    twice(tf.function(lambda x: x * len(words)))


def branch_not_taken():
    settings = argparse.Namespace(upload=False, token=SECRET)

    def step(x):
        if settings.upload:
            print(settings.token.strip(), len(settings.token))
        return x

    twice(tf.function(step))


def written_dict():
    state = {"token": SECRET}
    twice(tf.function(lambda x: state.update(calls=1) or x))


def keras_objects_that_carry_a_token():
    class Uploading(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.token, self.gain = SECRET, 2.0

        def call(self, x):
            return x * self.gain

        def upload(self):
            return self.token

    model, optimizer, metric = small_model(Uploading()), keras.optimizers.SGD(), keras.metrics.MeanSquaredError()
    model.layers[0].api_key = optimizer.api_key = metric.api_key = SECRET
    fit(model, optimizer=optimizer, epochs=1, metrics=[metric])


@pytest.mark.parametrize(
    "program",
    [
        *(namespace_handed_on, dict_handed_on_whose_secret_changes, dict_as_an_argument, object_as_an_argument),
        *(list_of_which_only_the_length_counts, branch_not_taken, written_dict, keras_objects_that_carry_a_token),
    ],
)
def test_a_secret_that_was_not_read_is_in_no_file(program, tmp_path):
    log = recorded(program, path=tmp_path / "log")
    log.explain_divergence().save_html(tmp_path / "report.html")
    assert log.calls
    assert [file.name for file in tmp_path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()] == []


def test_text_that_was_read_is_shown():
    settings = {"mode": "sum", "token": SECRET}
    step = tf.function(lambda x: getattr(tf, "reduce_" + settings["mode"])(x))  # here
    report = recorded(lambda: [step(X) for settings["mode"] in ("sum", "max")]).explain_divergence()
    assert_found(report, "stale-state", "'sum'", "'max'")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def rewritten():
    tf.function(lambda x: (x + 1e8) - 1e8)(X)  # here


@pytest.mark.skipif(os.name != "posix", reason="needs permissions")
def test_files_are_their_owners_alone_and_overwriting_keeps_a_mode(tmp_path):
    log = recorded(rewritten, path=tmp_path / "log")
    log.save(tmp_path / "copy")
    log.explain_divergence().save_html(tmp_path / "report.html")
    assert {mode_of(path) for path in tmp_path.rglob("*")} == {0o600, 0o700}
    (tmp_path / "copy").chmod(0o640)
    log.save(tmp_path / "copy", overwrite=True)
    assert mode_of(tmp_path / "copy") == 0o640


def test_run_says_that_it_saved_data_and_where(tmp_path):
    (tmp_path / "job.py").write_text("import tensorflow as tf\ntf.function(lambda x: x * 2)(tf.ones(2))")
    said = forked.python(tmp_path, "-m", "tftrace", "run", "--no-replay", "job.py").stderr
    assert "your data and your weights are saved in job.tftrace.calls" in said


def test_an_explanation_that_runs_out_of_time_erases_nothing(tmp_path):
    log = recorded(rewritten, path=tmp_path / "log")
    log.explain_divergence()
    for report in (log.explain_divergence(time_budget=1e-9), tftrace.load(log.path).explain_divergence()):
        assert_found(report, "graph-rewrite")
    assert_found(log.explain_divergence(), "graph-rewrite")


def test_an_earlier_agreement_stands_only_until_further_calls():
    step = tf.function(lambda x: x * 2)
    with tftrace.record() as log:
        step(X)
        log.explain_divergence()
        assert log.explain_divergence(time_budget=1e-9).verdict == "agree"
        step(X)
        assert log.explain_divergence(time_budget=1e-9).verdict == "inconclusive"


def test_explaining_one_section_keeps_the_evidence_of_another():
    with tftrace.record() as log:
        with log.section("faulty"):
            rewritten()
        with log.section("correct"):
            tf.function(lambda x: x * 2)(X)
    log["faulty"].explain_divergence(), log["correct"].explain_divergence()
    assert_found(log.explain_divergence(replay=False), "graph-rewrite")


def test_a_log_whose_folder_is_made_anew_is_written_again_while_the_job_runs(tmp_path):
    folder, step = tmp_path / "out", tf.function(lambda x: x * 2)
    folder.mkdir()
    with tftrace.record(folder / "log", omit=["data"]) as log:
        step(X)
        shutil.rmtree(folder)
        folder.mkdir()
        deadline = time.monotonic() + 60
        while not log.path.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert log.path.exists()
        step(X)
    assert len(tftrace.load(folder / "log").calls) == 2


def test_a_log_that_is_deleted_is_written_again_at_the_end(tmp_path):
    with tftrace.record(tmp_path / "log") as log:
        log.path.unlink()
        rewritten()
    log.explain_divergence()
    assert_found(tftrace.load(tmp_path / "log").explain_divergence(), "graph-rewrite")


def test_a_log_whose_folder_is_gone_is_reported_lost(tmp_path):
    (tmp_path / "out").mkdir()
    with pytest.warns(UserWarning, match="its folder was removed"), tftrace.record(tmp_path / "out" / "log") as log:
        shutil.rmtree(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert "its folder was removed" in " ".join(str(log.explain_divergence()).split())


def saved_calls(path):
    saved = [event for event in tftrace.load(path).events if isinstance(event, SavedCall)]
    return [event for event in saved if event.occasion.value != "step"]


def test_a_saved_call_is_found_without_its_event_but_not_for_a_later_log_of_the_same_name(tmp_path):
    path = recorded(rewritten, path=tmp_path / "log").path
    (listed,) = saved_calls(path)
    path.write_bytes(b"".join(line for line in path.read_bytes().splitlines(True) if b"SavedCall" not in line))
    (found,) = saved_calls(path)
    assert (found.file, found.trace, found.occasion) == (listed.file, listed.trace, listed.occasion)
    assert call_file.read(path, found) == call_file.read(path, listed)
    path.unlink()
    (later,) = saved_calls(recorded(rewritten, path=path).path)
    assert later.file != listed.file


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_the_calls_of_a_log_are_found_through_a_link(tmp_path):
    (tmp_path / "latest").symlink_to(recorded(rewritten, path=tmp_path / "log").path)
    (saved,) = saved_calls(tmp_path / "latest")
    assert call_file.read(tmp_path / "latest", saved)[0].calls
