"""Trains with each common layer, loss and optimizer under Keras 2 and Keras 3, and has `tftrace diff --replay` compare.

    python perf/keras_versions.py --keras2 OTHER/bin/python [names ...]

Run it with a Python that has Keras 3. Each case is also trained without tftrace, from the same weights, and the report
is held against whether the weights then differ.
"""

import argparse
import contextlib
import functools
import io
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from tftrace._cli.main import main as command

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Relative to how far a variable has moved, and beyond the rounding of its values.
SAME_WEIGHTS, ROUNDING = 1e-3, 2e-6
CASES = Path(__file__).with_name("keras_cases.py")


def weights_differ(folder, name):
    old, new = (np.load(folder / f"{name}.{version}.npz") for version in (2, 3))
    if list(old["sizes"]) != list(new["sizes"]):
        return True
    apart, moved = (np.split(old["end"] - each, np.cumsum(old["sizes"])[:-1]) for each in (new["end"], old["start"]))
    return any(np.linalg.norm(a) > max(SAME_WEIGHTS * np.linalg.norm(m), ROUNDING) for a, m in zip(apart, moved))


def judge(folder, name):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command(["diff", "--replay", "--json", *(str(folder / f"{name}.{version}.tftrace") for version in (2, 3))])
    report = json.loads(printed.getvalue())
    found = [each for each in report["findings"] if each["severity"] == "divergence"]
    differs = weights_differ(folder, name)
    if not found:
        outcome = "missed" if differs else report["verdict"]
    elif not differs:
        outcome = "false"
    else:
        outcome = f"{found[0]['kind']}{'' if found[0]['confirmed'] else ', suspect'}"
    if outcome != "agree":
        told = f"{found[0]['location']['source']} | {found[0]['message']}" if found else report["headline"]
        print(f"{name}: {outcome}: {told}", flush=True)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--keras2", required=True, metavar="PYTHON", help="a Python that has Keras 2 and tftrace")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave the logs")
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(2) as pool:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        pythons = arguments.keras2, sys.executable
        list(pool.map(subprocess.check_call, [[python, CASES, folder, *arguments.names] for python in pythons]))
        names = sorted(path.name.removesuffix(".3.npz") for path in folder.glob("*.3.npz"))
        print(dict(Counter(pool.map(functools.partial(judge, folder), names))))


if __name__ == "__main__":
    main()
