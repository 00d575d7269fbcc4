"""Records a model for every Keras preprocessing layer, lookup table and odd input, each in a process of its own.

Each model is trained, evaluated, exported and served, first plain and then recorded to a file. No process may die,
and no result may change.

python perf/preprocessing.py [how many mixed models] [first seed]
"""

import contextlib
import itertools
import multiprocessing
import random
import sys
import tempfile
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf
from preprocessing_kit import ROWS, every_feature, keras

import tftrace

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tensorflow", "tftrace._capture.recorder", "tftrace._replay.session"])


class Model(keras.Model):
    """Joins what each feature makes of its column."""

    def __init__(self, features):
        super().__init__()
        self.parts = [feature.part for feature in features]
        self.head = keras.layers.Dense(1)

    def call(self, columns, training=False):
        made = [part(column, training) for part, column in zip(self.parts, columns)]
        return self.head(tf.concat([tf.reshape(tf.cast(each, tf.float32), [ROWS, -1]) for each in made], 1))


def _trained(names, seed):
    """The model, its columns, and what it gave."""
    keras.utils.set_random_seed(seed)
    features = [every_feature()[name](np.random.default_rng(seed)) for name in names]
    model, columns = Model(features), tuple(tf.constant(feature.column) for feature in features)
    model(columns)
    model.compile(keras.optimizers.SGD(1e-7), "mse", jit_compile=False)
    data = tf.data.Dataset.from_tensors((columns, tf.ones((ROWS, 1))))
    losses = model.fit(data.repeat(4), shuffle=False, verbose=0).history["loss"]
    return model, columns, [losses, model.evaluate(data, verbose=0), model.predict(data, verbose=0), model(columns)]


def _exports(model, columns, folder):
    """By name, functions that each call an export. An export that does not work plain is left out."""
    named = {f"column{index}": column.numpy() for index, column in enumerate(columns)}
    specs = [tf.TensorSpec(column.shape, column.dtype, name) for name, column in zip(named, columns)]
    module = tf.Module()
    module.serve = tf.function(lambda *given: model(given), input_signature=specs)
    module.captured = _trackables_of(model)
    exports = {}
    with contextlib.suppress(Exception):
        tf.saved_model.save(module, folder, signatures=module.serve)
        # Each call gets a copy of its own, since a layer that draws would go on from the call before.
        loaded = itertools.cycle([tf.saved_model.load(folder) for _ in range(3)])
        next(loaded).serve(*columns)
        exports["SavedModel"] = lambda: next(loaded).serve(*columns)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
        content = converter.convert()
        tf.lite.Interpreter(model_content=content).get_signature_runner()(**named)
        exports["TFLite"] = lambda: tf.lite.Interpreter(model_content=content).get_signature_runner()(**named)
    return exports


def _trackables_of(model):
    """Keras 3 does not tell a SavedModel of its variables and tables."""
    held = [part.held for part in model.parts]
    layers = [inner for each in held if isinstance(each, keras.layers.Layer) for inner in each._flatten_layers()]
    variables = [variable for layer in (model.head, *layers) for variable in layer.variables]
    tables = [layer.lookup_table for layer in layers if hasattr(layer, "lookup_table")]
    others = [each for each in held if each is not None and not isinstance(each, keras.layers.Layer)]
    return [*(getattr(variable, "_value", variable) for variable in variables), *tables, *others]


def _as_bytes(results):
    return [np.asarray(part).tobytes() for part in tf.nest.flatten(results)]


def _compare(names, seed):
    """Runs in the process of its own. Returns the ways in which the model ran, and what went wrong."""
    with tempfile.TemporaryDirectory() as folder:
        # The first fit in a process differs from later ones, recorded or not.
        _trained(names, seed)
        model, columns, plain = _trained(names, seed)
        exports = _exports(model, columns, str(Path(folder, "export")))
        plain += [serve() for serve in exports.values()]
        with tftrace.record(Path(folder, "run.tftrace"), strict=True):
            recorded = _trained(names, seed)[2] + [serve() for serve in exports.values()]
    return ["Keras", *exports], "" if _as_bytes(recorded) == _as_bytes(plain) else "a result changed"


def outcome_of(names, seed=0):
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        try:
            return pool.submit(_compare, names, seed).result()
        except BrokenProcessPool:
            return [], "the process died"
        except Exception as error:
            return [], f"it raised {error!r:.300}"


def mixed(seed):
    """Tables are what a recording has to tell apart, so at least two of the features have one."""
    chance, names = random.Random(seed), sorted(every_feature())
    with_tables = [name for name in names if "Table" in name or "Lookup" in name]
    return [*chance.sample(with_tables, 2), *chance.sample(names, chance.randint(1, 3))]


def main(count=20, first=0):
    cases = [([name], 0) for name in every_feature()] + [(mixed(seed), seed) for seed in range(first, first + count)]
    outcomes = []
    for names, seed in cases:
        ways, problem = outcome_of(names, seed)
        print("FAIL" if problem else "ok  ", " + ".join(names), f"({', '.join(ways)})", problem, flush=True)
        outcomes.append((ways, problem))
    failed = sum(bool(problem) for _, problem in outcomes)
    saved, lite = (sum(way in ways for ways, _ in outcomes) for way in ("SavedModel", "TFLite"))
    print(f"{failed} of {len(cases)} models failed; {saved} also ran as SavedModels, and {lite} under TFLite")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
