"""`tftrace repeat`. Most runs here start from a process that has imported TensorFlow already, which saves seconds."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import forked
import pytest
from chance_programs import LIBRARY, PROGRAMS, SEED, TEMPLATE

from tftrace._cli.main import main
from tftrace._repeat import child, runs

# A forked process has the hash seed of its parent.
NEED_A_NEW_PROCESS = {"hashing_trick"}
COMMAND = [sys.executable, "-m", "tftrace", "repeat"]


def run_forked(folder, working_folder, environment):
    os.setsid()
    os.chdir(working_folder)
    os.environ.update(environment)
    os.dup2(os.open(Path(folder, "output"), os.O_WRONLY), 2)
    os.dup2(2, 1)
    sys.argv[1:] = [folder]
    sys.path.append(str(Path(working_folder, "site-packages")))
    if Path("shards").exists():
        shuffle_listings()
    child.main()


def shuffle_listings():
    """As another file system would."""
    scan, order = os.scandir, random.Random(os.urandom(8))

    class Shuffled(list):
        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

    def shuffled(path):
        entries = Shuffled(scan(path))
        order.shuffle(entries)
        return entries

    os.scandir = shuffled


class ForkedProcess:
    def __init__(self, command, env, **_):
        self._process = forked.CONTEXT.Process(target=run_forked, args=(command[-1], os.getcwd(), env))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def wait(self, seconds=None):
        self._process.join(seconds)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("script", seconds)
        return self._process.exitcode


@pytest.fixture
def repeat(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "augmenter.py").write_text(LIBRARY)

    def run(source, *options, is_forked=True):
        Path("job.py").write_text(source)
        capfd.readouterr()
        with monkeypatch.context() as patches:
            if is_forked:
                patches.setattr(runs.subprocess, "Popen", ForkedProcess)
            status = main(["repeat", "--json", *options, "job.py"])
        printed = capfd.readouterr()
        print(printed.err)
        return status, json.loads(printed.out) if printed.out else printed.err

    return run


def script(body, seed=SEED):
    return TEMPLATE.format(seed=seed, body=body)


def named(report):
    assert all(each["kind"] == "nondeterminism" and each["confirmed"] for each in report["findings"]), report
    return [(each["subject"], each["location"]["source"]) for each in report["findings"]]


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_source_is_named_at_its_line_and_its_fix_makes_the_runs_agree(name, repeat):
    program, is_forked = PROGRAMS[name], name not in NEED_A_NEW_PROCESS
    if name == "folder":
        Path("shards").mkdir()
        for number in range(8):
            Path("shards", str(number)).touch()
    status, report = repeat(program.source(), is_forked=is_forked)
    assert status == 1, report
    ((subject, line),) = named(report)
    assert subject == program.subject and program.line in line
    assert program.quote in report["findings"][0]["fix"]
    for cure in (program.cure, *program.other_cures):
        status, report = repeat(program.source(cure), is_forked=is_forked)
        assert (status, report["verdict"], report["findings"]) == (0, "agree", [])


def test_a_script_that_restores_what_its_last_run_saved(repeat):
    restoring = "if os.path.exists('out/w.weights.h5'):\n    model.load_weights('out/w.weights.h5')\nmodel.compile"
    source = script("import shutil\nos.makedirs('out', exist_ok=True)").replace("model.compile", restoring)
    source += "model.save_weights('out/w.weights.h5')\n"
    cure = SimpleNamespace(
        quote="begin with an empty folder", edit=("os.makedirs", "shutil.rmtree('out', True)\nos.makedirs")
    )
    (finding,) = repeat(source)[1]["findings"]
    assert cure.quote in finding["fix"] and "load_weights" in finding["location"]["source"]
    assert repeat(source.replace(*cure.edit))[0] == 0


def test_two_sources_at_once_are_both_named(repeat):
    one, other = PROGRAMS["default_rng"], PROGRAMS["parallel_map"]
    _, report = repeat(script(f"{one.body}\n{other.body}"))
    assert [subject for subject, _ in named(report)] == [one.subject, other.subject]


def test_a_script_that_only_predicts_is_compared_by_its_results(repeat):
    source = script("", seed="").split("model.compile")[0] + "model.predict(x, verbose=0)\n"
    _, report = repeat(source)
    assert [subject for subject, _ in named(report)] == ["Python's random module"]


def test_one_more_call_of_a_model_is_a_difference(repeat):
    calls = "import os\nfor _ in range(1 + os.path.exists('ran')):\n    model.predict(x, verbose=0)\nopen('ran', 'w')\n"
    status, report = repeat(script("").split("model.compile")[0] + calls, "--time-budget", "600")
    assert status == 1 and "the number of calls of a model" in report["headline"]


def test_further_runs_end_soon_after_the_step_at_which_the_first_two_parted(repeat):
    ending = "model.fit(x, y, batch_size=2, verbose=0)\nopen('ends', 'a').write('.')\n"
    _, report = repeat(PROGRAMS["default_rng"].source() + ending)
    assert named(report) and Path("ends").read_text() == ".."


def test_a_source_that_cannot_be_pinned_gives_a_suspect(repeat):
    status, report = repeat(script("x = x + np.frombuffer(open('/dev/urandom', 'rb').read(3), 'uint8') / 255"))
    (finding,) = report["findings"]
    assert (status, finding["kind"], finding["confirmed"]) == (1, "nondeterminism", False)
    assert any("/dev/urandom" in line["source"] for line in (finding["location"], *finding["related"]))


def test_a_script_that_outlasts_the_budget_is_compared_as_far_as_it_came(repeat):
    endless = script("") + "model.fit(x, y, epochs=10**6, verbose=0)\n"
    status, report = repeat(endless, "--time-budget", "15", "--fail-inconclusive")
    assert (status, report["verdict"]) == (3, "inconclusive") and "--time-budget" in report["headline"]


def test_a_script_that_does_not_train_has_nothing_to_judge(repeat):
    status, report = repeat("import tensorflow")
    assert status == 2 and report["headline"].startswith("Nothing was compared")


def test_a_module_that_fails_shows_its_own_error(tmp_path):
    (tmp_path / "job.py").write_text("import sys\nprint('loading', sys.argv[1:])\n{}['missing']\n")
    done = subprocess.run([*COMMAND, "--json", "-m", "job", "--fast"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.index("will happen each time") < done.stderr.index("loading ['--fast']")
    assert "KeyError: 'missing'" in done.stderr and "_repeat" not in done.stderr
    assert not list(tmp_path.rglob("*.pyc"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_when_the_command_is_ended(number, tmp_path):
    helper = "subprocess.Popen(['sleep', '100']).pid"
    (tmp_path / "job.py").write_text(
        f"import os, subprocess, time\nprint(os.getpid(), {helper}, flush=True)\ntime.sleep(100)"
    )
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [*COMMAND, "job.py"], cwd=tmp_path, stderr=subprocess.PIPE, text=True, env=environment
    ) as command:
        processes = next(line for line in command.stderr if line[0].isdigit()).split()
        command.send_signal(number)
        assert "Traceback" not in command.stderr.read()
    deadline = time.monotonic() + 10
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_running, processes))
    assert number == signal.SIGKILL or not list(tmp_path.glob("tftrace-*"))


def is_running(process):
    status = Path(f"/proc/{process}/status")
    return status.exists() and "zombie" not in status.read_text()
