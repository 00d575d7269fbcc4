"""Trains with libraries from PyPI, and says what tftrace makes of each: `python perf/libraries.py NAME...`.

A driver in `drivers/` has `train(mistake)`, which returns what it learned. With `mistake`, the line that ends in
`# planted` makes its graph differ from eager execution. `.ci/libraries` installs the libraries and runs every driver.
"""

import argparse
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


def measure(name):
    """A row of the table, and the reports that fell short."""
    train = importlib.import_module(f"drivers.{name}").train
    plain = seeded(train, False)
    with tftrace.record() as log:
        recorded = seeded(train, False)
    is_same = len(plain) == len(recorded) and all(map(np.array_equal, plain, recorded))
    started = time.perf_counter()
    correct = log.explain_divergence()
    seconds = time.perf_counter() - started
    is_quiet = correct.verdict == "agree" and all(finding.severity == "note" for finding in correct.findings)

    with tftrace.record() as log:
        seeded(train, True)
    faulty = log.explain_divergence()
    first = faulty.findings[0] if faulty.diverged else None
    is_found = first is not None and first.confirmed and first.location.source.endswith("# planted")

    cells = [
        name,
        "same" if is_same else "DIFFER",
        correct.verdict,
        f"{seconds:.0f}",
        first.kind if is_found else "MISSED",
    ]
    failures = [str(report) for report, is_right in ((correct, is_quiet), (faulty, is_found)) if not is_right]
    return f"| {' | '.join(cells)} |", failures if is_same else [*failures, "Recording changed the weights."]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help="modules of perf/drivers")
    failed = False
    print("| driver | weights | correct program | seconds to explain | planted mistake |")
    for name in parser.parse_args().names:
        row, failures = measure(name)
        print(row, *failures, sep="\n", flush=True)
        failed |= bool(failures)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
