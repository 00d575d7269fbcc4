"""`tftrace run`, compared with plain Python where the two should agree."""

import os
import signal
import subprocess
import sys

import pytest

import tftrace

ABOUT_ITSELF = """
import atexit, sys
atexit.register(print, "at exit")
print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path[0])
print(sys.modules["__main__"].__dict__ is globals(), "tensorflow" in sys.modules)
"""
STALE = """
import os, sys
assert "tensorflow" not in sys.modules
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
{first_import}
import tensorflow as tf

scale = 1.0

@tf.function
def scaled(x):
    return x * scale

scaled(tf.ones(2))
scale = 2.0
print(scaled(tf.ones(2)).numpy())
os.chdir("..")
"""


def python(directory, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, text=True, timeout=600)


def run(directory, *arguments):
    return python(directory, "-m", "tftrace", "run", *arguments)


@pytest.mark.parametrize("program", [["app/train.py"], ["-m", "app.train"], ["-m", "app"], ["./app"]], ids=" ".join)
def test_a_program_sees_what_it_sees_under_python(tmp_path, program):
    (tmp_path / "app").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(ABOUT_ITSELF)
    arguments = [*program, "-o", "theirs", "--help", "--", "-m"]
    recorded = run(tmp_path, *arguments)
    assert recorded.stdout.replace("/./", "/") == python(tmp_path, *arguments).stdout.replace("/./", "/")
    assert recorded.stderr == "tftrace: nothing was recorded: the program never imported TensorFlow\n"
    assert os.listdir(tmp_path) == ["app"]


@pytest.mark.parametrize(
    "ending", ["raise SystemExit(7)", "raise SystemExit('gave up')", "1 / 0", "raise KeyboardInterrupt", "def ("]
)
def test_a_program_ends_as_it_does_under_python(tmp_path, ending):
    (tmp_path / "train.py").write_text(ending + "\n")
    plain, recorded = python(tmp_path, "train.py"), run(tmp_path, "train.py")
    assert recorded.returncode == plain.returncode != 0
    assert [
        line for line in recorded.stderr.splitlines() if not line.startswith("tftrace:")
    ] == plain.stderr.splitlines()


def test_the_explanation_waits_for_the_programs_threads_and_is_not_repeated_by_a_fork(tmp_path):
    program = """
import concurrent.futures, os, sys, threading
if hasattr(os, "fork"):
    os.wait() if os.fork() else sys.exit()
idle_pool = concurrent.futures.ThreadPoolExecutor()
idle_pool.submit(int)
threading.Timer(0.2, print, ["late"], {"file": sys.stderr}).start()
"""
    (tmp_path / "train.py").write_text(program)
    lines = run(tmp_path, "train.py").stderr.splitlines()
    assert [line.split(":")[0] for line in lines if line.startswith(("late", "tftrace"))] == ["late", "tftrace"]


def test_a_run_is_recorded_explained_and_saved_with_its_evidence(tmp_path):
    (tmp_path / "train.py").write_text(STALE.format(first_import="import keras"))
    (tmp_path / "train.tftrace").write_text("an earlier run")
    result = run(tmp_path, "--check", "train.py")
    assert (result.returncode, result.stdout) == (1, "[1. 1.]\n"), result.stderr
    assert "divergence[stale-state]" in result.stderr
    log = tftrace.load(tmp_path / "train.1.tftrace")
    assert "keras" in log.events[0].versions
    (found,) = log.explain_divergence().findings
    assert (found.kind, found.location.source.strip(), found.confirmed) == ("stale-state", "return x * scale", True)
    assert (tmp_path / "train.tftrace").read_text() == "an earlier run"


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_an_interrupted_run_is_explained_too(tmp_path):
    interrupt = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\nsignal.raise_signal(2)\n"
    (tmp_path / "train.py").write_text(STALE.format(first_import="") + interrupt)
    result = run(tmp_path, "-o", "out.tftrace", "--omit", "source", "train.py")
    assert result.returncode == -signal.SIGINT
    assert result.stderr.index("KeyboardInterrupt") < result.stderr.index("divergence[stale-state]")
    assert "x * scale" not in (tmp_path / "out.tftrace").read_text()


def test_the_time_budget_limits_the_explanation(tmp_path):
    (tmp_path / "train.py").write_text(STALE.format(first_import=""))
    done = run(tmp_path, "--time-budget", "1e-9", "train.py")
    assert done.returncode == 0 and "the time budget ran out" in done.stderr
