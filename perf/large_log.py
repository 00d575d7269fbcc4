"""CPU seconds to save, load and show a long run. Needs no TensorFlow."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import tftrace
from tftrace._log.events import Call, Event, Gradient, GradientSite, OptimizerInfo, Source, Update


def long_run(steps: int, variables: int) -> list[Event]:
    names = tuple(f"layer_{n}/kernel" for n in range(variables))
    site = GradientSite(1, tuple(Source(name, (8, 8), "float32") for name in names))
    optimizer = OptimizerInfo(1, "Adam", {}, names)
    random = np.random.default_rng(0)
    events: list[Event] = []
    for step in range(steps):
        events += [
            Gradient(site, random.random(), (), random.random(variables).tobytes(), order=3 * step, step=step),
            Update(optimizer, step, 0.001, order=3 * step + 1, step=step),
            Call("train_step", 1, order=3 * step + 2, step=step),
        ]
    return events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--variables", type=int, default=500)
    arguments = parser.parse_args()
    log = tftrace.Log(long_run(arguments.steps, arguments.variables))
    report = log.explain_divergence()
    with tempfile.TemporaryDirectory() as directory:
        saved, page = Path(directory, "run.tftrace"), Path(directory, "run.html")
        for name, action, file in [
            ("save", log.save, saved),
            ("load", tftrace.load, saved),
            ("html", report.save_html, page),
        ]:
            start = time.process_time()
            action(file)
            print(f"{name}  {time.process_time() - start:.1f} s  {file.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
