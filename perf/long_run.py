"""Peak memory against plain training, memory over a long run, and how explaining and loading grow with the run.

python perf/long_run.py [peaks] [steps] [scaling]      # or the name of one job in peak_jobs.py; needs Linux
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from types import SimpleNamespace

from models import keras, tf
from peak_jobs import JOBS

import tftrace

MIB = 1 << 20
MEMORY_MB = 512
EXPLAINING_SECONDS = 60


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / MIB


def training_step(variables=2, guards=1, size=4):
    weights, optimizer = [tf.Variable(tf.ones(size)) for _ in range(variables)], keras.optimizers.SGD(1e-9)
    settings = [SimpleNamespace(gain=1.0) for _ in range(guards)]

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = sum(setting.gain for setting in settings) * tf.add_n([tf.nn.l2_loss(weight) for weight in weights])
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    return step


def steps():
    step, held = training_step(), []
    with tftrace.record():
        for count in (10_000, 90_000):
            for _ in range(count):
                step()
            held.append(resident_mib())
    print(f"memory from 10,000 to 100,000 steps grows by {held[1] - held[0]:.1f} MiB")


def peak_mib():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def growth_during(work):
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_mib()
    return work(), peak_mib() - before


def _mib_of(variables):
    return sum(tf.TensorShape(v.shape).num_elements() * tf.as_dtype(v.dtype).size for v in variables) / MIB


def plain_job(name, times):
    model, batch = JOBS[name](times)
    peak, slots = peak_mib(), model.optimizer.variables
    _, eager_step = growth_during(lambda: model.train_step(batch))
    variables = _mib_of([*model.weights, *(slots() if callable(slots) else slots)])
    return {"peak": peak, "eager step": eager_step, "variables": variables}


def recorded_job(name, times):
    with tftrace.record(memory_mb=MEMORY_MB, strict=True) as log:
        JOBS[name](times)
    peak = peak_mib()
    report, explaining = growth_during(lambda: log.explain_divergence(time_budget=EXPLAINING_SECONDS))
    return {"peak": peak, "explaining": explaining, "verdict": report.verdict}


def _in_a_new_process(how, name, times):
    printed = subprocess.check_output(
        [sys.executable, __file__, "job", how, name, str(times)], stderr=subprocess.DEVNULL
    )
    return json.loads(printed.splitlines()[-1])


def peaks(names=JOBS):
    """Promise 5: recording adds at most memory_mb; explaining also two copies of the variables and an eager step."""
    print("| job | steps | plain peak | recording adds | explaining adds | allowed for explaining | verdict |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    misses = 0
    for name in names:
        for times in (1, 10):
            plain, recorded = (_in_a_new_process(how, name, times) for how in ("plain", "recorded"))
            added, allowed = recorded["peak"] - plain["peak"], MEMORY_MB + 2 * plain["variables"] + plain["eager step"]
            figures = " | ".join(f"{mib:,.0f}" for mib in (plain["peak"], added, recorded["explaining"], allowed))
            print(f"| {name} | {times}x | {figures} | {recorded['verdict']} |", flush=True)
            misses += added > MEMORY_MB or recorded["explaining"] > allowed
    print(f"In MiB, with memory_mb={MEMORY_MB}. {misses} runs are over.")


def _seconds(count, **sizes):
    step = training_step(**sizes)
    with tftrace.record() as log:
        for _ in range(count):
            step()
    started = time.perf_counter()
    log.explain_divergence()
    explaining = time.perf_counter() - started
    with tempfile.TemporaryDirectory() as folder:
        log.save(Path(folder, "log"))
        loads = timeit.repeat(lambda: tftrace.load(Path(folder, "log")).explain_divergence(), number=1, repeat=7)
        return explaining, min(loads)


def scaling():
    base = {"count": 1000, "variables": 10, "guards": 20}
    _seconds(**base)
    before = _seconds(**base)
    for name in base:
        after = _seconds(**{**base, name: base[name] * 10})
        print(f"ten times the {name}: explaining {after[0] / before[0]:.1f}x, loading {after[1] / before[1]:.1f}x")


if __name__ == "__main__":
    if sys.argv[1:2] == ["job"]:
        print(json.dumps({"plain": plain_job, "recorded": recorded_job}[sys.argv[2]](sys.argv[3], int(sys.argv[4]))))
    else:
        for part in sys.argv[1:] or ("peaks", "steps", "scaling"):
            peaks([part]) if part in JOBS else {"peaks": peaks, "steps": steps, "scaling": scaling}[part]()
