"""Scores tftrace on generated programs. The oracle is each program itself, run as a graph and eagerly.

python perf/generated.py [COUNT] [--first SEED] [--hidden]

With --hidden the faults begin late, touch one element, or matter for some inputs only. Such a fault counts as missed
only where the verdict is "agree", and a correct program as an alarm only where it is "diverge".
"""

import argparse
import contextlib
import io
import logging
import os
import runpy
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf
from generator import generate, generate_hidden

import tftrace


def _run(path, eagerly=False):
    tf.config.run_functions_eagerly(eagerly)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return runpy.run_path(str(path))["run"]()
    finally:
        tf.config.run_functions_eagerly(False)


def faults_in(program, folder, is_hidden=False):
    """What went wrong with one program; empty if nothing did."""
    path = Path(folder, f"program_{program.name.split(':')[0]}.py")
    path.write_text(program.source)
    plain = _run(path)
    if np.allclose(plain, _run(path, eagerly=True), rtol=1e-4) != (program.kind is None):
        return ["oracle: the program does not do what its plot says"]
    with tftrace.record(strict=True) as log:
        recorded = _run(path)
    faults = [] if recorded == plain else ["changed: the recorded result differs"]
    report = log.explain_divergence()
    if is_hidden:
        wrong = {"agree": "missed"} if program.kind else {"diverge": "alarm"}
        named = {**wrong, "inconclusive": "inconclusive"}.get(report.verdict)
        return [*faults, f"{named}: {report.verdict}"] if named else faults
    loud = [finding for finding in report.findings if finding.severity != "note"]
    if program.kind is None:
        return faults + [f"alarm: {finding.kind}" for finding in loud]
    if not loud or loud[0].kind != program.kind or not loud[0].confirmed:
        return [*faults, f"missed: {[finding.kind for finding in loud]}"]
    return faults if loud[0].location.source.endswith("# here") else [*faults, f"missed: at {loud[0].location.source}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("count", type=int, nargs="?", default=520)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--hidden", action="store_true")
    args = parser.parse_args()
    tf.get_logger().setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    tally = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for program in map(generate_hidden if args.hidden else generate, range(args.first, args.first + args.count)):
            faults = faults_in(program, folder, args.hidden)
            tally["correct" if program.kind is None else "planted"] += 1
            tally.update({fault.split(":")[0] for fault in faults})
            if faults:
                print(program.name, faults, flush=True)
    found = f"did not agree ({tally['inconclusive']} of all programs inconclusive)"
    print(
        f"{tally['planted'] - tally['missed']} of {tally['planted']} planted faults "
        f"{found if args.hidden else 'first, with kind, line and proof'}; "
        f"{tally['alarm']} alarms on {tally['correct']} correct programs; {tally['changed']} results changed; "
        f"{tally['oracle']} programs unlike their plot"
    )
    return int(tally["missed"] > 0.02 * tally["planted"] or any(tally[name] for name in ("alarm", "changed", "oracle")))


if __name__ == "__main__":
    sys.exit(main())
