"""Holds a loop against `fit` on real architectures, with other seeds and another order.

The steps must agree, and a planted line must be found, within the default time and memory. Exits with 1 otherwise.

    python perf/two_runs.py [MODEL ...]
"""

import argparse
import inspect
import sys
import time

import models
from models import keras, np, tf
from mutants import about_the_step

import tftrace

MODELS = ("transformer", "resnet50")
STEPS = 5


def plant(model):
    """Makes a layer in the middle of the model clip its output. Returns the line."""
    inner = [layer for layer in model._flatten_layers() if layer.weights and not isinstance(layer, keras.Model)]
    layer = inner[len(inner) // 2]
    call = layer.call

    def clipping(inputs, *args, **kwargs):
        return tf.minimum(call(inputs, *args, **kwargs), 0.05)

    # Keras reads from it which arguments to pass.
    clipping.__signature__ = inspect.signature(call)
    layer.call = clipping
    return inspect.getsourcelines(clipping)[1] + 1


def built(name, seed):
    keras.utils.set_random_seed(seed)
    model, (x, y) = getattr(models, name)()
    chance = np.random.default_rng(0)
    many = np.concatenate([chance.permuted(x, axis=1) for _ in range(STEPS)])
    return model, many, np.tile(y, STEPS), len(x)


def fitted(name):
    model, x, y, batch = built(name, seed=1)
    model.compile("adam", models.loss())
    with tftrace.record(strict=True) as log:
        model.fit(x, y, batch_size=batch, verbose=0)
    return log


def looped(name, is_planted):
    model, x, y, batch = built(name, seed=2)
    line = plant(model) if is_planted else None
    optimizer, loss = keras.optimizers.Adam(), models.loss()

    @tf.function
    def step(inputs, labels):
        with tf.GradientTape() as tape:
            value = loss(labels, model(inputs, training=True))
        optimizer.apply_gradients(zip(tape.gradient(value, model.trainable_weights), model.trainable_weights))

    with tftrace.record(strict=True) as log:
        for inputs, labels in tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(batch):
            step(inputs, labels)
    return log, line


def check(name, reference, is_planted):
    log, line = looped(name, is_planted)
    started = time.perf_counter()
    report = log.explain_divergence(reference)
    seconds = time.perf_counter() - started
    found = about_the_step(report)
    if is_planted:
        holds = [(finding.location.line, finding.confirmed) for finding in found] == [(line, True)]
    else:
        holds = not found and "The steps themselves agree" in " ".join(str(report).split())
    print(f"{name}, {'planted' if is_planted else 'correct'}: {'holds' if holds else report}, {seconds:.0f} s")
    print("".join(f"  unchecked: {gap.subject}: {gap.reason}\n" for gap in report.unchecked), end="", flush=True)
    return holds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    results = []
    for name in parser.parse_args().models:
        reference = fitted(name)
        results += [check(name, reference, is_planted) for is_planted in (False, True)]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
