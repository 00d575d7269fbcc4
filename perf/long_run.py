"""Memory over a long run and on a large model, and how explaining and loading grow with the run.

python perf/long_run.py [steps] [model] [scaling]
"""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from types import SimpleNamespace

from models import keras, tf

import tftrace

MIB = 1 << 20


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


def peak(recorded):
    step = training_step(variables=10, size=10_000_000)
    with tftrace.record() if recorded == "recorded" else contextlib.nullcontext():
        for _ in range(6):
            step()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def model():
    plain, recorded = (
        float(subprocess.check_output([sys.executable, __file__, "peak", how])) for how in ("", "recorded")
    )
    print(f"100 million parameters: the peak grows by {recorded - plain:.0f} MiB; the gradients take {4e8 / MIB:.0f}")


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
    if sys.argv[1:2] == ["peak"]:
        peak(sys.argv[2])
    else:
        for part in sys.argv[1:] or ("steps", "model", "scaling"):
            {"steps": steps, "model": model, "scaling": scaling}[part]()
