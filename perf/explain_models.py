"""Explains real architectures under fit: no alarm as they are, and a planted mistake found at its line.

    python perf/explain_models.py [MODEL ...] [--policy mixed_float16] [--xla] [--plant] [--against PATH]

Each line gives the CPU seconds of the explanation, their ratio to one trace plus one eager step, and where they went.
With --against, each model is explained in a new process with this checkout, and then with the one at PATH.
"""

import argparse
import collections
import contextlib
import inspect
import os
import subprocess
import sys
import time
from pathlib import Path

import models
from models import keras, np, tf

import tftrace

MODELS = ("lstm", "transformer", "mobilenet_v2", "efficientnet_b0", "resnet50")
STEPS = 3


def plant(model):
    """Makes a layer in the middle of the model clip its output, but only eagerly. Returns the line."""
    inner = [layer for layer in model._flatten_layers() if layer.weights and not isinstance(layer, keras.Model)]
    layer = next(layer for layer in inner[len(inner) // 2 :] if not type(layer).__name__.endswith("Cell"))
    call = layer.call

    def clipping(inputs, *args, **kwargs):
        outputs = call(inputs, *args, **kwargs)
        if tf.executing_eagerly():
            outputs = tf.minimum(outputs, tf.reduce_mean(outputs))
        return outputs

    layer.call = clipping
    return inspect.getsourcelines(clipping)[1] + 2


def trace_and_step_seconds(model, x, y):
    """The CPU seconds of one trace of the training step and one eager step, both without tftrace."""
    batch = tf.constant(x), tf.constant(y)
    started = time.process_time()
    tf.function(model.train_step).get_concrete_function(batch)
    trace = time.process_time() - started
    for _ in range(2):
        started = time.process_time()
        model.train_step(batch)
    return trace + time.process_time() - started


@contextlib.contextmanager
def timed_runs():
    """Yields the CPU seconds that each kind of run took, one entry a run."""
    # Imported here, as another checkout need not have these private names.
    from tftrace._compat.patching import Patches
    from tftrace._replay.running.executors import CompiledGraph, EagerPython, InterpretedGraph
    from tftrace._replay.running.scope import Scope

    runs, patches = collections.defaultdict(list), Patches()

    def timer(kind_of):
        def hook(wrapped, executor, args, kwargs):
            started = time.process_time()
            try:
                return wrapped(*args, **kwargs)
            finally:
                runs[kind_of(executor)].append(time.process_time() - started)

        return hook

    patches.wrap(EagerPython, "run", timer(lambda _: "eager"))
    patches.wrap(Scope, "trace", timer(lambda _: "retraced"))
    patches.wrap(InterpretedGraph, "run", timer(lambda executor: "noisy" if executor.noise else "interpreted"))
    patches.wrap(CompiledGraph, "run", timer(lambda _: "compiled"))
    try:
        yield runs
    finally:
        patches.undo()


def check(name, policy, xla, planted, with_shares):
    keras.mixed_precision.set_global_policy(policy)
    keras.utils.set_random_seed(0)
    model, (x, y) = getattr(models, name)()
    line = plant(model) if planted else None
    model.compile("adam", models.loss(), jit_compile=xla)
    with tftrace.record(strict=True, memory_mb=2048) as log:
        model.fit(np.concatenate([x] * STEPS), np.tile(y, STEPS), batch_size=len(x), verbose=0)
    started = time.process_time()
    with timed_runs() if with_shares else contextlib.nullcontext({}) as runs:
        report = log.explain_divergence(time_budget=900)
    seconds = time.process_time() - started
    loud = [finding for finding in report.findings if finding.severity != "note"]
    right = [finding.location.line for finding in loud] == ([line] if planted else [])
    right = right and len(log.gradients) == STEPS and all(gradient.norms for gradient in log.gradients)
    ratio = seconds / trace_and_step_seconds(model, x, y)
    shares = ", ".join(f"{len(spent)} {kind} {sum(spent) / seconds:.0%}" for kind, spent in runs.items())
    print(
        f"{name:16} {policy:15} xla={xla!s:5} planted={planted!s:5} {'right' if right else 'WRONG'} "
        f"{seconds:6.1f} CPU s {ratio:5.1f}x  {shares}"
    )
    print(*(f"    unchecked: {gap}\n" for gap in report.unchecked), "" if right else report, sep="", end="", flush=True)
    return right


def check_in_checkout(checkout, name, args, with_shares):
    """Runs `check` in a new process that takes tftrace from the checkout."""
    command = [sys.executable, __file__, name, "--policy", args.policy]
    flags = {"--xla": args.xla, "--plant": args.plant, "--no-shares": not with_shares}
    command += [flag for flag, is_set in flags.items() if is_set]
    print(f"{checkout}:", flush=True)
    return subprocess.run(command, env={**os.environ, "PYTHONPATH": str(checkout)}, check=False).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--policy", default="float32")
    parser.add_argument("--xla", action="store_true")
    parser.add_argument("--plant", action="store_true")
    parser.add_argument("--against", type=Path, metavar="PATH", help="another checkout to measure too")
    parser.add_argument("--no-shares", action="store_true", help="do not say where the time went")
    args = parser.parse_args()
    results = []
    for name in args.names:
        if args.against is None:
            results.append(check(name, args.policy, args.xla, args.plant, not args.no_shares))
        else:
            results.append(check_in_checkout(Path(__file__).resolve().parent.parent, name, args, with_shares=True))
            check_in_checkout(args.against.resolve(), name, args, with_shares=False)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
