"""Trains with libraries from PyPI, and says what tftrace makes of each: `python perf/libraries.py NAME...`.

A driver in `drivers/` has `train(mistake)`, which returns what it learned. With `mistake`, the line that ends in
`# planted` makes its graph differ from eager execution. `.ci/libraries` installs the libraries and runs every driver.
"""

import argparse
import gc
import importlib
import os
import sys
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf

import tftrace


def seeded(train, mistake):
    tf.keras.utils.set_random_seed(0)
    return [np.array(part) for part in train(mistake)]


def timed(work, *arguments):
    # Otherwise a run would pay for freeing the graphs of the one before.
    gc.collect()
    started = time.perf_counter()
    return work(*arguments), time.perf_counter() - started


def recorded_run(train, mistake):
    with tftrace.record() as log:
        learned = seeded(train, mistake)
    return learned, log


def measure(name, rounds):
    """A row of the table, and the reports that fell short."""
    train = importlib.import_module(f"drivers.{name}").train
    # The first run in a process also imports modules and fills AutoGraph's cache.
    seeded(train, False)
    noise, costs = [], []
    for _ in range(rounds):
        plain, before = timed(seeded, train, False)
        (recorded, log), recorded_seconds = timed(recorded_run, train, False)
        _, after = timed(seeded, train, False)
        noise.append(after / before)
        costs.append(2 * recorded_seconds / (before + after))
    is_same = len(plain) == len(recorded) and all(map(np.array_equal, plain, recorded))
    correct, seconds = timed(log.explain_divergence)
    is_quiet = correct.verdict == "agree" and all(finding.severity == "note" for finding in correct.findings)

    _, log = recorded_run(train, True)
    faulty = log.explain_divergence()
    first = faulty.findings[0] if faulty.diverged else None
    is_found = first is not None and first.confirmed and first.location.source.endswith("# planted")

    cells = [
        name,
        "same" if is_same else "DIFFER",
        f"{np.median(noise):.2f}",
        f"{np.median(costs):.2f}",
        correct.verdict,
        f"{seconds:.0f}",
        first.kind if is_found else "MISSED",
    ]
    failures = [str(report) for report, is_right in ((correct, is_quiet), (faulty, is_found)) if not is_right]
    return f"| {' | '.join(cells)} |", failures if is_same else [*failures, "Recording changed the weights."]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help="modules of perf/drivers")
    parser.add_argument("--rounds", type=int, default=3, help="how often to time a recorded run between two plain ones")
    args, failed = parser.parse_args(), False
    print("| driver | weights | plain again | recorded | correct program | seconds to explain | planted mistake |")
    for name in args.names:
        row, failures = measure(name, args.rounds)
        print(row, *failures, sep="\n", flush=True)
        failed |= bool(failures)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
