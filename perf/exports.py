"""Holds MobileNetV2 and a small transformer against their own exports, correct and with one planted fault.

    python perf/exports.py [mobilenet] [transformer]

Each export is made before its recording and is given one row at a time if it is a TFLite model. A fault counts as
found when it comes first and names its layer.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tftrace

layers = keras.layers
ROWS = 16


def mobilenet():
    """Without trained weights its activations vanish, so the moving statistics are set from a batch."""
    rng = np.random.default_rng(0)
    coarse = rng.uniform(-1, 1, (4 * ROWS, 6, 6, 3)).astype("float32")
    images = tf.image.resize(coarse, (96, 96)).numpy()
    model = keras.applications.MobileNetV2((96, 96, 3), weights=None, classes=10)
    norms = [layer for layer in model.layers if isinstance(layer, layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.0
        # As in a trained network, most units are on. Otherwise any rounding grows without bound.
        norm.beta.assign(np.ones(norm.beta.shape, "float32"))
    model(images, training=True)
    return model, images, "block_6_depthwise", "block_6_project_BN"


def transformer():
    tokens = np.random.default_rng(0).integers(1, 200, (4 * ROWS, 12)).astype("int32")
    given = keras.Input((12,), dtype="int32")
    x = layers.Embedding(200, 32, embeddings_initializer=keras.initializers.RandomNormal(stddev=1.0))(given)
    for block in range(2):
        attended = layers.MultiHeadAttention(4, 8, name=f"attention_{block}")(x, x)
        x = layers.LayerNormalization(name=f"first_norm_{block}")(layers.Add()([x, attended]))
        wide = layers.Dense(64, "relu", name=f"widen_{block}")(x)
        x = layers.Add()([x, layers.Dense(32, name=f"narrow_{block}")(wide)])
        x = layers.LayerNormalization(name=f"second_norm_{block}")(x)
    model = keras.Model(given, layers.Dense(5, "softmax")(layers.GlobalAveragePooling1D()(x)))
    return model, tokens, "widen_1", "second_norm_0"


def as_keras(model, folder, _):
    model.save(folder / "model.keras")
    loaded = keras.models.load_model(folder / "model.keras")
    return lambda rows: loaded.predict(rows, batch_size=4, verbose=0)


def as_saved_model(model, folder, _):
    model.export(str(folder / "saved"))
    loaded = tf.saved_model.load(str(folder / "saved"))
    return lambda rows: loaded.signatures["serving_default"](tf.constant(rows))


def as_float_lite(model, _, __):
    return row_by_row(tf.lite.TFLiteConverter.from_keras_model(model).convert())


def as_int8_lite(model, _, rows):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([row[None]] for row in rows)
    return row_by_row(converter.convert())


def row_by_row(content):
    interpreter = tf.lite.Interpreter(model_content=content)
    interpreter.allocate_tensors()

    def serve(rows):
        for row in rows:
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], row[None])
            interpreter.invoke()

    return serve


def with_other_weights(model, name):
    copy = copy_of(model, model.get_config())
    kernel, *rest = copy.get_layer(name).get_weights()
    copy.get_layer(name).set_weights([kernel + np.random.default_rng(1).normal(0, kernel.std(), kernel.shape), *rest])
    return copy


def with_other_epsilon(model, name):
    config = model.get_config()
    next(layer for layer in config["layers"] if layer["name"] == name)["config"]["epsilon"] = 0.5
    return copy_of(model, config)


def copy_of(model, config):
    copy = keras.Model.from_config(config)
    copy.set_weights(model.get_weights())
    return copy


def explain(source, export, model, rows):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        serve = export(model, Path(folder), rows)
        with tftrace.record(strict=True) as shipped:
            serve(rows[:ROWS])
    started = time.perf_counter()
    return shipped.explain_divergence(source, replay=False), time.perf_counter() - started


def check(build, show):
    keras.utils.set_random_seed(0)
    model, rows, weighted, normalizing = build()
    with tftrace.record(strict=True) as source:
        model.predict(rows[:ROWS], verbose=0)
    faults = {
        as_keras: (with_other_epsilon, normalizing),
        as_saved_model: (with_other_epsilon, normalizing),
        as_float_lite: (with_other_epsilon, normalizing),
        as_int8_lite: (with_other_weights, weighted),
    }
    for export, (plant, layer) in faults.items():
        correct, seconds = explain(source, export, model, rows)
        faulty, _ = explain(source, export, plant(model, layer), rows)
        first = faulty.findings[0] if faulty.diverged else None
        is_named = first is not None and layer in first.subject
        found = f"{first.kind} at {first.subject}" if first else faulty.verdict
        print(f"| {build.__name__} | {export.__name__[3:]} | {correct.verdict} | {seconds:.2f} | {layer} | {found} |")
        if show:
            print(correct, faulty, sep="\n\n", end="\n\n")
        yield correct.verdict == "agree" and is_named


def main():
    models = {"mobilenet": mobilenet, "transformer": transformer}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(models))
    parser.add_argument("--show", action="store_true", help="print each report")
    arguments = parser.parse_args()
    print("| model | export | correct | seconds to explain | fault planted in | named |", "| --- " * 6 + "|", sep="\n")
    results = [holds for name in arguments.models for holds in check(models[name], arguments.show)]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
