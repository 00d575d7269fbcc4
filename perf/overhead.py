"""Recorded against plain step time, beside TensorFlow's own debugging tools.

    python perf/overhead.py [WORKLOAD ...] [--modes loop fit xla eager] [--no-peers]

Every variant has its own copy of the model. They take short turns in one process, in shuffled order, and each
round gives one ratio to plain. A cell is the median ratio, and half the distance between its quartiles.
"""

import argparse
import contextlib
import gc
import logging
import random
import statistics
import tempfile
import time

import models
from models import keras, np, tf

import tftrace
from tftrace._compat import internals
from tftrace._compat import keras as keras_internals

WORKLOADS = ("tiny_mlp", "large_mlp", "convolutional", "transformer", "sparse_embedding", "many_variables")
MODES = ("loop", "fit", "xla", "eager")
# Steps before timing starts in a block. Its first steps are recorded in more detail.
SETTLING_STEPS = 140


class Trainer:
    def __init__(self, workload, mode, run_eagerly=False):
        keras.utils.set_random_seed(0)
        self.model, batch = getattr(models, workload)()
        self.batch, self.mode = tuple(map(tf.constant, batch)), mode
        optimizer, loss = keras.optimizers.Adam(1e-4), models.loss()
        self.model.compile(optimizer, loss, run_eagerly=run_eagerly, jit_compile=False)
        self.data = tf.data.Dataset.from_tensors(self.batch).repeat()

        def step(x, y):
            with tf.GradientTape() as tape:
                value = loss(y, self.model(x, training=True))
            variables = self.model.trainable_variables
            optimizer.apply_gradients(zip(tape.gradient(value, variables), variables))
            return value

        self.step = step if mode == "eager" or run_eagerly else tf.function(step, jit_compile=mode == "xla")

    def seconds_per_step(self, steps, untimed=0):
        marks = []
        if self.mode == "fit":
            clock = keras.callbacks.LambdaCallback(
                on_train_batch_begin=lambda *_, **__: marks.append(time.perf_counter())
            )
            self.model.fit(self.data, steps_per_epoch=untimed + steps + 1, shuffle=False, verbose=0, callbacks=[clock])
            return (marks[-1] - marks[untimed]) / steps
        for _ in range(untimed + steps):
            marks.append(time.perf_counter())
            value = self.step(*self.batch)
        value.numpy()
        return (time.perf_counter() - marks[untimed]) / steps


@contextlib.contextmanager
def debugger(tensor_debug_mode):
    with tempfile.TemporaryDirectory() as folder:
        tf.debugging.experimental.enable_dump_debug_info(folder, tensor_debug_mode, circular_buffer_size=1000)
        try:
            yield
        finally:
            tf.debugging.experimental.disable_dump_debug_info()


@contextlib.contextmanager
def check_numerics():
    tf.debugging.enable_check_numerics()
    try:
        yield
    finally:
        tf.debugging.disable_check_numerics()


PEERS = {
    "NO_TENSOR": lambda: debugger("NO_TENSOR"),
    "FULL_HEALTH": lambda: debugger("FULL_HEALTH"),
    "check_numerics": check_numerics,
    "run_eagerly": contextlib.nullcontext,
}


def patch_points():
    points = [target[:2] for target in internals.TARGETS.values()] + list(internals.TRACING_HOT_SPOTS)
    points += [
        target[1:] for package in keras_internals.loaded_packages() for target in keras_internals.targets(package)
    ]
    return {(owner, name): vars(owner)[name] for owner, name in points}


ORIGINALS = patch_points()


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


def first_call(workload, mode, context):
    trainer = Trainer(workload, mode)
    gc.collect()
    with context():
        started = time.perf_counter()
        trainer.seconds_per_step(1)
        return trainer, time.perf_counter() - started


def measure(workload, mode, rounds, turn_seconds, peers):
    contexts = {"plain": contextlib.nullcontext, "noise": contextlib.nullcontext, "tftrace": tftrace.record}
    first_call(workload, mode, contextlib.nullcontext)
    firsts = {name: first_call(workload, mode, context) for name, context in contexts.items()}
    trainers = {name: trainer for name, (trainer, _) in firsts.items()}
    step = trainers["plain"].seconds_per_step(3, untimed=2)
    steps = max(2, int(turn_seconds / step))
    times = {name: [] for name in (*contexts, "after")}
    order = random.Random(0)
    # One block holds all turns, as a long run would. The other variants run with its hooks switched out.
    with tftrace.record() as log:
        trainers["tftrace"] = Trainer(workload, mode)
        trainers["tftrace"].seconds_per_step(1, untimed=min(SETTLING_STEPS, max(6, int(4 / step))))
        for _ in range(rounds):
            for name in order.sample(list(contexts), len(contexts)):
                with contextlib.nullcontext() if name == "tftrace" else unpatched():
                    times[name].append(trainers[name].seconds_per_step(steps, untimed=1))
    assert log.gradients[-1].norms
    after = [
        trainers["tftrace"].seconds_per_step(steps, 1) / trainers["plain"].seconds_per_step(steps, 1)
        for _ in range(rounds // 2)
    ]
    row = [f"{statistics.median(times['plain']) * 1e3:.2f}"]
    row += [cell(np.divide(times[name], times["plain"])) for name in ("noise", "tftrace")]
    row += [cell(after), f"{2 * firsts['tftrace'][1] / (firsts['plain'][1] + firsts['noise'][1]):.2f}"]
    return row + [peer_ratio(workload, mode, name, trainers["plain"], steps) for name in peers]


def peer_ratio(workload, mode, name, plain, steps):
    if name == "run_eagerly" and mode == "eager":
        return "-"
    trainer = Trainer(workload, mode, run_eagerly=name == "run_eagerly")
    before = plain.seconds_per_step(steps, untimed=1)
    try:
        # One block for all turns: a graph goes on writing to the folder that it was traced with.
        with PEERS[name]():
            turns = [trainer.seconds_per_step(max(1, steps // 8), untimed=2) for _ in range(3)]
    except (tf.errors.OpError, ValueError, TypeError) as error:
        return f"raises {type(error).__name__}"
    return f"{2 * statistics.median(turns) / (before + plain.seconds_per_step(steps, untimed=1)):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--turn-seconds", type=float, default=0.08)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    tf.get_logger().setLevel(logging.ERROR)
    peers = [] if args.no_peers else list(PEERS)
    head = ["workload", "mode", "plain ms", "plain again", "tftrace", "after the block", "first call", *peers]
    print("| " + " | ".join(head) + " |\n|" + " --- |" * len(head))
    for workload in args.workloads:
        for mode in args.modes:
            row = measure(workload, mode, args.rounds, args.turn_seconds, peers)
            print("| " + " | ".join([workload, mode, *row]) + " |", flush=True)


if __name__ == "__main__":
    main()
