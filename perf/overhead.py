"""Recorded and streamed against plain step time, beside TensorFlow's own debugging tools.

    python perf/overhead.py [WORKLOAD ...] [--modes loop fit xla eager] [--no-peers]

The variants train one model, each through its own trace. They take short turns in one process, in shuffled order,
and each round gives one ratio to plain. A cell is the median ratio, and half the distance between its quartiles.
"By hand" has no tftrace: the step returns its gradients' norms, which is the floor for recording them.
"""

import argparse
import contextlib
import gc
import logging
import random
import statistics
import time

import autotuner
import models
from blocks import check_numerics, debugger, streamed
from models import keras, np, tf

from tftrace._capture.recorder import patch_points

WORKLOADS = ("tiny_mlp", "large_mlp", "convolutional", "transformer", "sparse_embedding", "many_variables")
MODES = ("loop", "fit", "xla", "eager")
# The first 128 steps of a block are recorded in more detail. An eager run settles as far as these seconds allow.
SETTLING_STEPS, SETTLING_SECONDS = 140, 8
FIRST_CALL_PAIRS, FIRST_CALL_SECONDS = 3, 8
ORIGINALS = patch_points()


class Workload:
    def __init__(self, name, mode):
        keras.utils.set_random_seed(0)
        self.model, batch = getattr(models, name)()
        self.batch, self.mode = tuple(map(tf.constant, batch)), mode
        self.optimizer, self.loss = keras.optimizers.Adam(1e-4), models.loss()
        self.model.compile(self.optimizer, self.loss, jit_compile=False)
        self.data = tf.data.Dataset.from_tensors(self.batch).repeat()


class Variant:
    """One way to train a workload. Sharing the weights keeps their place in memory out of the comparison."""

    def __init__(self, workload, by_hand=False, run_eagerly=False):
        model, optimizer = workload.model, workload.optimizer
        self.workload, self.run_eagerly, self.train_function = workload, run_eagerly, None

        def step(x, y):
            with tf.GradientTape() as tape:
                value = workload.loss(y, model(x, training=True))
            variables = model.trainable_variables
            gradients = tape.gradient(value, variables)
            optimizer.apply_gradients(zip(gradients, variables))
            return tf.stack([value, *map(half_square, gradients)]) if by_hand else value

        is_eager = workload.mode == "eager" or run_eagerly
        self.step = step if is_eager else tf.function(step, jit_compile=workload.mode == "xla")

    def seconds_per_step(self, steps, untimed=1):
        if self.workload.mode == "fit":
            return self._fit(steps, untimed)
        marks = []
        for _ in range(untimed + steps):
            marks.append(time.perf_counter())
            value = self.step(*self.workload.batch)
        value.numpy()
        return (time.perf_counter() - marks[untimed]) / steps

    def _fit(self, steps, untimed):
        model, marks = self.workload.model, []
        model.train_function, model.run_eagerly = self.train_function, self.run_eagerly
        clock = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: marks.append(time.perf_counter()))
        model.fit(self.workload.data, steps_per_epoch=untimed + steps + 1, shuffle=False, verbose=0, callbacks=[clock])
        self.train_function = model.train_function
        return (marks[-1] - marks[untimed]) / steps


def half_square(gradient):
    return tf.nn.l2_loss(gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient)


PEERS = {
    "NO_TENSOR": lambda: debugger("NO_TENSOR"),
    "FULL_HEALTH": lambda: debugger("FULL_HEALTH"),
    "check_numerics": check_numerics,
    "run_eagerly": contextlib.nullcontext,
}


@contextlib.contextmanager
def unpatched():
    patched = patch_points()
    for (owner, name), original in ORIGINALS.items():
        setattr(owner, name, original)
    try:
        yield
    finally:
        for (owner, name), hook in patched.items():
            setattr(owner, name, hook)


def cell(ratios):
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{middle:.2f} ±{(high - low) / 2:.2f}"


def first_call_seconds(name, mode, context):
    variant = Variant(Workload(name, mode))
    gc.collect()
    with context():
        started = time.perf_counter()
        variant.seconds_per_step(1, untimed=0)
        return time.perf_counter() - started


def first_call_ratio(name, mode):
    ratios, started = [], time.perf_counter()
    while len(ratios) < FIRST_CALL_PAIRS and time.perf_counter() - started < FIRST_CALL_SECONDS:
        plain = first_call_seconds(name, mode, contextlib.nullcontext)
        ratios.append(first_call_seconds(name, mode, streamed) / plain)
    return statistics.median(ratios)


def take_turns(variants, rounds, steps):
    """Seconds per step, by variant and round. All but the recorded one run with the hooks switched out."""
    times, order = {name: [] for name in variants}, random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(variants), len(variants)):
            with contextlib.nullcontext() if name == "tftrace" else unpatched():
                times[name].append(variants[name].seconds_per_step(steps))
    return times


def measure(name, mode, rounds, turn_seconds, peers):
    workload = Workload(name, mode)
    variants = {"plain": Variant(workload), "again": Variant(workload)}
    if mode != "fit":
        variants["by hand"] = Variant(workload, by_hand=True)
    step = min(variant.seconds_per_step(3, untimed=2) for variant in variants.values())
    steps = max(1, int(turn_seconds / step))
    # One block holds all turns, as a long run would.
    with streamed() as log:
        recorded = variants["tftrace"] = Variant(workload)
        settling = min(SETTLING_STEPS, max(8, int(SETTLING_SECONDS / step)))
        early = recorded.seconds_per_step(settling, untimed=2)
        with unpatched():
            early /= variants["plain"].seconds_per_step(settling // 4)
        times = take_turns(variants, rounds, steps)
    assert log.gradients[-1].norms
    times.update(take_turns({"plain after": variants["plain"], "after": recorded}, rounds // 2, steps))
    row = [f"{statistics.median(times['plain']) * 1e3:.2f}"]
    row += [
        cell(np.divide(times[key], times["plain"])) if key in times else "-" for key in ("again", "by hand", "tftrace")
    ]
    row += [
        cell(np.divide(times["after"], times["plain after"])),
        f"{early:.2f}",
        f"{first_call_ratio(name, mode):.2f}",
    ]
    return row + [peer_ratio(peer, variants["plain"], steps) for peer in peers]


def peer_ratio(name, plain, steps):
    if name == "run_eagerly" and plain.workload.mode == "eager":
        return "-"
    variant = Variant(plain.workload, run_eagerly=name == "run_eagerly")
    before = plain.seconds_per_step(steps)
    try:
        # One block for all turns: a graph goes on writing to the folder that it was traced with.
        with PEERS[name]():
            turns = [variant.seconds_per_step(max(1, steps // 8), untimed=int(not turn)) for turn in range(3)]
    except (tf.errors.OpError, ValueError, TypeError):
        return "raises"
    return f"{2 * statistics.median(turns) / (before + plain.seconds_per_step(steps)):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--turn-seconds", type=float, default=0.04)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    autotuner.switch_off_under_keras()
    tf.get_logger().setLevel(logging.ERROR)
    peers = [] if args.no_peers else list(PEERS)
    head = ["workload", "mode", "plain ms", "plain again", "by hand", "tftrace", "after the block"]
    head += ["first steps", "first call", *peers]
    print("| " + " | ".join(head) + " |\n|" + " --- |" * len(head))
    for workload in args.workloads:
        for mode in args.modes:
            row = measure(workload, mode, args.rounds, args.turn_seconds, peers)
            print("| " + " | ".join([workload, mode, *row]) + " |", flush=True)


if __name__ == "__main__":
    main()
