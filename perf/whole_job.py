"""Whole jobs on fresh batches, from the start of the block to its end, as ratios to the plain job.

    python perf/whole_job.py [JOB ...] [--rounds N] [--no-peers] [--floor]

A machine's speed drifts by more than the cost that is measured. So each variant runs in a process of its own, and the
processes take short turns. They change variants from round to round. A cell is the median of
the rounds' ratios, and half the distance between their quartiles.

`--floor` adds what a job costs if every hook is taken out after its first step.
"""

import argparse
import contextlib
import functools
import gc
import logging
import multiprocessing
import random
import statistics
import warnings
from typing import Callable, NamedTuple

import autotuner
from blocks import check_numerics, debugger, first_step_only, streamed
from models import keras, layers, np, tf
from turns import Turns, give_turns

import tftrace

# With steps of about 10 ms, this is a job of more than a minute.
LONG_EPOCHS = 50


def small_mlp():
    return [keras.Input((784,)), layers.Dense(128, "relu"), layers.Dropout(0.2), layers.Dense(10)]


def convolutional():
    blocks = [(layers.Conv2D(width, 3, activation="relu"), layers.MaxPooling2D()) for width in (32, 64)]
    return [keras.Input((28, 28, 1)), *blocks[0], *blocks[1], layers.Flatten(), layers.Dropout(0.5), layers.Dense(10)]


def fit(model, x, y, batch, callbacks, epochs=2):
    model.fit(x, y, batch_size=batch, epochs=epochs, verbose=0, callbacks=callbacks)


def predict(model, x, _, batch, callbacks):
    model.predict(x, batch_size=batch, verbose=0, callbacks=callbacks)


def evaluate(model, x, y, batch, callbacks):
    model.evaluate(x, y, batch_size=batch, verbose=0, callbacks=callbacks)


class Job(NamedTuple):
    layers: Callable
    work: Callable
    rows: int
    batch: int


JOBS = {
    "small_mlp": Job(small_mlp, fit, 24_000, 32),
    "convolutional": Job(convolutional, fit, 9_600, 64),
    "long": Job(convolutional, functools.partial(fit, epochs=LONG_EPOCHS), 9_600, 64),
    "small_mlp_predict": Job(small_mlp, predict, 48_000, 32),
    "small_mlp_evaluate": Job(small_mlp, evaluate, 48_000, 32),
    "convolutional_predict": Job(convolutional, predict, 19_200, 64),
    "convolutional_evaluate": Job(convolutional, evaluate, 19_200, 64),
}


PLAIN = {"plain": contextlib.nullcontext, "plain again": contextlib.nullcontext}
RECORDED = {"in memory": tftrace.record, "streamed": streamed}
FLOOR = {"tracing alone": lambda: first_step_only(taps=False), "tracing and twin": lambda: first_step_only(taps=True)}
PEERS = {
    "enable_check_numerics": check_numerics,
    "Debugger V2, NO_TENSOR": lambda: debugger("NO_TENSOR"),
    "Debugger V2, FULL_HEALTH": lambda: debugger("FULL_HEALTH"),
}


def prepared(job, rows):
    """The job as a function of its callbacks, with a new model."""
    model = keras.Sequential(job.layers())
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    generator = np.random.default_rng(0)
    x, y = generator.random((rows, *model.input_shape[1:]), "float32"), generator.integers(0, 10, rows)
    return lambda *callbacks: job.work(model, x, y, job.batch, list(callbacks))


def serve(connection):
    """Runs each (job, variant) that it is sent. The first of a job also warms it up."""
    tf.get_logger().setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    autotuner.switch_off_under_keras()
    warm = set()
    for name, variant in iter(connection.recv, None):
        job, block = JOBS[name], {**PLAIN, **RECORDED, **FLOOR, **PEERS}[variant]
        if name not in warm:
            warm.add(name)
            with streamed():
                prepared(job, 4 * job.batch)()
        work = prepared(job, job.rows)
        gc.collect()
        with Turns(connection) as turns, block() as log:
            work(turns)
        assert log is None or len(log.calls) >= job.rows // job.batch
        del log, work


def start_worker():
    connection, far_end = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(far_end,), daemon=True).start()
    return connection


def race(workers, name, variants):
    """The seconds that each variant takes."""
    running = dict(zip(variants, workers))
    for variant, worker in running.items():
        worker.send((name, variant))
    return give_turns(running)


def cell(ratios):
    low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    return f"{middle:.2f} ±{(high - low) / 2:.2f}"


def measure(workers, name, variants, rounds, peers):
    names, order = [*PLAIN, *variants], random.Random(0)
    times = [race(workers, name, order.sample(names, len(names))) for _ in range(rounds)]
    plain = [(seconds["plain"] + seconds["plain again"]) / 2 for seconds in times]
    row = [f"{statistics.median(plain):.1f}", cell([seconds["plain again"] / seconds["plain"] for seconds in times])]
    row += [cell(np.divide([seconds[variant] for seconds in times], plain)) for variant in variants]
    # Alone, because these slow down the input pipeline, whose threads would run on into the next turn.
    alone = {variant: race(workers, name, [variant])[variant] for variant in ["plain", *peers] if peers}
    return row + [f"{alone[peer] / alone['plain']:.1f}" for peer in peers]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--floor", action="store_true")
    args = parser.parse_args()
    variants = [*RECORDED, *FLOOR] if args.floor else list(RECORDED)
    peers = [] if args.no_peers else list(PEERS)
    head = ["job", "plain seconds", "plain again", *variants, *peers]
    print("| " + " | ".join(head) + " |\n|" + " --- |" * len(head))
    workers = [start_worker() for _ in (*PLAIN, *variants)]
    for name in args.jobs:
        print("| " + " | ".join([name, *measure(workers, name, variants, args.rounds, peers)]) + " |", flush=True)
    for worker in workers:
        worker.send(None)


if __name__ == "__main__":
    main()
