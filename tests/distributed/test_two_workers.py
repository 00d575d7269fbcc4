"""MultiWorkerMirroredStrategy, with two real processes on the loopback address."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from stack import KERAS_3, SUMS_OVER_REPLICAS

import tftrace
from tftrace._explain.workers import explain_workers

HERE = Path(__file__).parent
# The workers must import the same tftrace as this process, whether or not it is the installed one.
IMPORT_PATH = os.pathsep.join(map(str, [HERE.parent, Path(tftrace.__file__).parents[1]]))
pytestmark = pytest.mark.skipif(not SUMS_OVER_REPLICAS, reason="this Keras does not add up the gradients of replicas")


def free_addresses():
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{bound.getsockname()[1]}" for bound in (first, second)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, cluster = tmp_path_factory.mktemp("workers"), {"worker": free_addresses()}
    with contextlib.ExitStack() as cleanup:
        workers = []
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            env = {**os.environ, "TF_CONFIG": config, "PYTHONPATH": IMPORT_PATH, "CUDA_VISIBLE_DEVICES": ""}
            out, err = (cleanup.enter_context(open(folder / f"{index}.{name}", "w")) for name in ("out", "err"))
            command = [sys.executable, HERE / "worker_program.py"]
            workers.append(
                subprocess.Popen(command, cwd=folder, env={**env, "no_proxy": "127.0.0.1"}, stdout=out, stderr=err)
            )
            cleanup.callback(workers[-1].kill)
        for index, worker in enumerate(workers):
            assert worker.wait(timeout=150) == 0, (folder / f"{index}.err").read_text()[-3000:]
    return folder


def results_of(job, index):
    return json.loads((job / f"{index}.out").read_text().splitlines()[-1])


def loud_findings(job, fault):
    verdict = explain_workers([tftrace.load(job / f"{fault}-{index}.log").events for index in (1, 0)])
    print(tftrace.Report(verdict))
    return [finding for finding in verdict.findings if finding.severity != "note"]


def test_recording_changes_no_weight_and_adds_no_collective(job):
    for index in range(2):
        results = results_of(job, index)
        assert results["none"] == results["plain"]
        assert results["plain"][1] > 0


@pytest.mark.parametrize(("fault", "parts"), [("none", False), ("rate", True), ("weights", True), ("state", False)])
def test_the_workers_own_results_show_which_faults_part_the_weights(job, fault, parts):
    assert (results_of(job, 0)[fault][0] != results_of(job, 1)[fault][0]) == parts


def test_one_worker_explains_without_its_peer(job):
    assert "unchecked:" in results_of(job, 0)["alone"]
    assert "divergence[" not in results_of(job, 0)["alone"]


def test_workers_with_their_own_batches_stay_together(job):
    assert loud_findings(job, "none") == []


@pytest.mark.parametrize(
    ("fault", "severity", "step", "words"),
    [
        ("rate", "divergence", 3, "0.05 on worker 1"),
        ("weights", "divergence", 2, "assigns its weights"),
        ("state", "warning", 0, "2.0 on worker 1 and 1.0 on worker 0"),
        ("traces", "warning", 4, "worker 1 traces spread again"),
    ],
)
def test_drift_names_the_worker_the_step_and_the_cause(job, fault, severity, step, words):
    (finding,) = loud_findings(job, fault)
    assert (finding.kind, finding.severity, finding.step) == ("replica-drift", severity, step)
    assert "worker 1" in finding.subject and finding.proof
    assert words in finding.message
    assert finding.location.file.endswith("worker_program.py")


@pytest.mark.skipif(KERAS_3, reason="fit in Keras 3 does not run on several workers")
def test_a_callback_on_one_worker_under_fit(job):
    (finding,) = loud_findings(job, "fit")
    assert (finding.kind, finding.severity, finding.step) == ("replica-drift", "divergence", 3)


def test_command_line_takes_the_logs_together(job):
    command = [sys.executable, "-m", "tftrace", "explain", "rate-0.log", "rate-1.log"]
    done = subprocess.run(command, cwd=job, capture_output=True, text=True)
    assert done.returncode == 1
    assert "replica-drift" in done.stdout


def test_one_log_is_not_a_job():
    with pytest.raises(ValueError, match="at least two logs"):
        explain_workers([[]])
