"""Changes one line of a training step at random, and asks tftrace for the line.

Half of the candidates also have other seeds and another order. Whether a mutant changes the result is settled without
tftrace, by training it from the reference's seed. Exits with 1 if a target is missed.

    python perf/mutants.py [--count 200] [--seed 0] [--part 0/2]
"""

import argparse
import collections
import functools
import importlib.util
import random
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf
from mutant_programs import PROGRAMS, REWRITES, mutants_of

import tftrace

MODES = {"eager": lambda step: step, "graph": tf.function}
CHANCE = ("initial-weights", "data-order", "random-draws")
REFERENCE_SEED, OTHER_SEED = 1, 2
# Of the distance that the weights travel.
CHANGED, UNCHANGED = 1e-3, 1e-5
LEAST_FOUND = 0.95


class Bench:
    """Holds the files of the programs, and each reference's log."""

    def __init__(self, folder):
        self._folder, self._files = Path(folder), 0
        self.reference = functools.cache(lambda name, mode: self.record(PROGRAMS[name], REFERENCE_SEED, mode))

    def load(self, text):
        self._files += 1
        path = self._folder / f"program_{self._files}.py"
        path.write_text(text)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.train

    def record(self, text, seed, mode):
        train = self.load(text)
        with tftrace.record(strict=True) as log:
            weights = train(seed, MODES[mode])
        return log, weights

    def effect_of(self, name, text):
        """How far the mutant's weights end from the reference's. None if it raises, or is not finite."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                _, ends = self.load(text)(REFERENCE_SEED, MODES["eager"])
            starts, wanted = (
                np.concatenate([each.ravel() for each in side]) for side in self.reference(name, "eager")[1]
            )
            apart = np.concatenate([each.ravel() for each in ends]) - wanted
            effect = np.linalg.norm(apart) / np.linalg.norm(wanted - starts)
        except Exception:
            return None
        return effect if np.isfinite(effect) else None

    def explain(self, name, text, chance, has_other_seeds):
        modes = chance.choice(list(MODES)), chance.choice(list(MODES))
        log, _ = self.record(text, OTHER_SEED if has_other_seeds else REFERENCE_SEED, modes[0])
        return log.explain_divergence(self.reference(name, modes[1])[0]), f"{modes[0]} against {modes[1]}"


def about_the_step(report):
    return [finding for finding in report.findings if finding.severity != "note" and finding.kind not in CHANCE]


def judge_mutant(report, line):
    found = about_the_step(report)
    if report.verdict == "agree":
        return "agree"
    if not found:
        return "missed"
    if found[0].location.line != line:
        return "other line"
    return "found" if found[0].confirmed else "suspect"


def run(count, seed, part=(0, 1), rewrites=None, show=False):
    """Returns how often each outcome came about."""
    chance, outcomes = random.Random(seed), collections.Counter()
    mutants = [(name, *mutant) for name in PROGRAMS for mutant in mutants_of(name)]
    harmless = [(name, 0, PROGRAMS[name].replace(*both)) for name in PROGRAMS for both in [("", ""), *REWRITES[name]]]
    harmless = [each for each in harmless for _ in range(2)]
    chance.shuffle(mutants)
    wanted = count // part[1]
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(folder)
        for index, (name, line, text) in enumerate([*harmless[:rewrites], *mutants]):
            if index // 2 % part[1] != part[0] or (line and outcomes["mutants"] >= wanted):
                continue
            effect = bench.effect_of(name, text) if line else 0.0
            if effect is None or UNCHANGED < effect < CHANGED:
                outcomes["left out"] += 1
                continue
            has_other_seeds = bool((outcomes["mutants"] if line else index) % 2)
            report, modes = bench.explain(name, text, random.Random(f"{seed} {index}"), has_other_seeds)
            if effect >= CHANGED:
                outcome = judge_mutant(report, line)
                outcomes["mutants"] += 1
            elif line:
                # Such a line computes something else, and the difference dies before it reaches a weight.
                outcome = "without effect"
            else:
                is_clear = report.verdict == "agree" or (
                    has_other_seeds and "The steps themselves agree" in " ".join(str(report).split())
                )
                outcome = "false alarm" if about_the_step(report) else "cleared" if is_clear else "not cleared"
            outcomes[outcome] += 1
            if outcome not in ("found", "cleared", "without effect"):
                changed = [each for each in text.splitlines() if each not in PROGRAMS[name].splitlines()]
                print(f"{outcome}: {name}, {modes}, other seeds {has_other_seeds}, line {line}: {changed}", flush=True)
                print(report if show else "", end="\n" * show)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=200, help="mutants that change the result")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--part", default="0/1", help="run only this share, so that several processes can divide the work"
    )
    parser.add_argument("--rewrites", type=int, help="run only so many of the harmless programs")
    parser.add_argument("--show", action="store_true", help="print the report of each miss")
    given = parser.parse_args()
    outcomes = run(given.count, given.seed, tuple(map(int, given.part.split("/"))), given.rewrites, given.show)
    print(dict(outcomes))
    return outcomes["found"] < LEAST_FOUND * outcomes["mutants"] or bool(outcomes["agree"] + outcomes["false alarm"])


if __name__ == "__main__":
    sys.exit(main())
