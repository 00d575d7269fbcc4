"""A feature for each Keras preprocessing layer and each kind of lookup table: a column, and what is done with it."""

import functools
import inspect
import os
import tempfile
from typing import NamedTuple

import numpy as np
import tensorflow as tf

if os.environ.get("TF_USE_LEGACY_KERAS") == "1":
    import tf_keras as keras
else:
    import keras

ROWS = 4
WORDS = np.array(["north", "south", "east", "west"])
# Values for the arguments that have no default, by name.
_ARGUMENTS = {"factor": 0.2, "height_factor": 0.2, "width_factor": 0.2, "height": 4, "width": 4, "scale": 0.5}
_ARGUMENTS |= {"value_range": (0, 255), "num_bins": 5, "max_number": 3}


class Part:
    """Applies a function to a column. `held` is the layer or the table in it."""

    def __init__(self, apply, held=None):
        self.apply, self.held = apply, held

    def __call__(self, column, training):
        return self.apply(column, training)


class Feature(NamedTuple):
    column: np.ndarray
    part: Part


def _keys(chance, dtype):
    picks = chance.integers(0, len(WORDS), (ROWS, 1))
    return WORDS[picks] if dtype == tf.string else picks.astype(dtype.as_numpy_dtype)


def _image(chance):
    return chance.uniform(0, 255, (ROWS, 8, 8, 3)).astype("float32")


def _sound(chance):
    return chance.normal(size=(ROWS, 64)).astype("float32")


_WORDS, _NUMBERS = (functools.partial(_keys, dtype=dtype) for dtype in (tf.string, tf.int64))


def _layer(make, column=_image, apply=None):
    def feature(chance):
        layer = make()
        if apply is not None:
            return Feature(column(chance), Part(lambda given, _: apply(layer, given), layer))
        if "training" in inspect.signature(layer.call).parameters:
            return Feature(column(chance), Part(lambda given, training: layer(given, training=training), layer))
        return Feature(column(chance), Part(lambda given, _: layer(given), layer))

    return feature


def _with_required_arguments(kind):
    parameters = inspect.signature(kind.__init__).parameters.values()
    return kind(**{p.name: _ARGUMENTS[p.name] for p in parameters if p.default is p.empty and p.name in _ARGUMENTS})


def _with_boxes(layer, images):
    boxes = {"boxes": tf.ones((ROWS, 2, 4)), "labels": tf.ones((ROWS, 2))}
    return layer({"images": images, "bounding_boxes": boxes})["bounding_boxes"]["boxes"]


def _adapted_normalization():
    layer = keras.layers.Normalization()
    layer.adapt(_sound(np.random.default_rng(0)))
    return layer


def _particular_layers():
    layers, words = keras.layers, list(WORDS[:3])
    return {
        "StringLookup": _layer(lambda: layers.StringLookup(vocabulary=words, output_mode="one_hot"), _WORDS),
        "IntegerLookup": _layer(lambda: layers.IntegerLookup(vocabulary=[1, 2]), _NUMBERS),
        "StringLookup inverted": _layer(
            lambda: layers.StringLookup(vocabulary=words, invert=True), _NUMBERS, lambda f, x: tf.strings.length(f(x))
        ),
        "StringLookup sparse": _layer(
            lambda: layers.StringLookup(vocabulary=words, output_mode="multi_hot", sparse=True),
            _WORDS,
            lambda layer, given: tf.sparse.to_dense(layer(given)),
        ),
        "TextVectorization": _layer(
            lambda: layers.TextVectorization(vocabulary=words, output_sequence_length=2), _WORDS
        ),
        "TextVectorization tf_idf": _layer(
            lambda: layers.TextVectorization(vocabulary=words, output_mode="tf_idf", idf_weights=[1.0] * 3),
            _WORDS,
        ),
        "Hashing": _layer(lambda: layers.Hashing(5), _WORDS),
        "HashedCrossing": _layer(lambda: layers.HashedCrossing(5), _WORDS, lambda layer, x: layer((x, x[::-1]))),
        "CategoryEncoding": _layer(lambda: layers.CategoryEncoding(4), _NUMBERS),
        "Discretization": _layer(lambda: layers.Discretization([-1.0, 0.0, 1.0]), _sound),
        "Normalization": _layer(_adapted_normalization, _sound),
        # With their defaults, Grappler takes minutes over each of these two.
        "AugMix": _layer(lambda: layers.AugMix(num_chains=1, chain_depth=1)),
        "RandAugment": _layer(lambda: layers.RandAugment(num_ops=1)),
        "RandomPosterization": _layer(lambda: layers.RandomPosterization(4)),
        "RandomCrop": _layer(lambda: layers.RandomCrop(4, 4), apply=lambda f, x: f(x, training=True)),
        "MelSpectrogram": _layer(lambda: layers.MelSpectrogram(32, 16, num_mel_bins=4), _sound),
        "STFTSpectrogram": _layer(lambda: layers.STFTSpectrogram(frame_length=16), lambda c: _sound(c)[..., None]),
        "Pipeline": _layer(lambda: layers.Pipeline([layers.Rescaling(0.1), layers.RandomFlip()])),
        "MaxNumBoundingBoxes": _layer(
            lambda: layers.MaxNumBoundingBoxes(3, bounding_box_format="xyxy"), apply=_with_boxes
        ),
        # Their output has another size in each call, which no Dense layer could follow.
        "RandomHeight": _layer(lambda: layers.RandomHeight(0.2), apply=lambda f, x: f(x, training=True)[:, :4]),
        "RandomWidth": _layer(lambda: layers.RandomWidth(0.2), apply=lambda f, x: f(x, training=True)[:, :, :4]),
    }


def _layers():
    """Every preprocessing layer that this Keras has. Those that are not listed take images."""
    kinds = {name: kind for name, kind in vars(keras.layers).items() if inspect.isclass(kind)}
    kinds = {name: kind for name, kind in kinds.items() if ".preprocessing." in kind.__module__}
    found = {name: _layer(functools.partial(_with_required_arguments, kind)) for name, kind in kinds.items()}
    return found | {name: feature for name, feature in _particular_layers().items() if name.split()[0] in kinds}


def _entries(key_type, value_type):
    keys, values = (WORDS[:3] if dtype == tf.string else np.arange(3) for dtype in (key_type, value_type))
    return tf.constant(keys, key_type), tf.constant(values, value_type)


def _default(value_type):
    return tf.constant("none" if value_type == tf.string else 0, value_type)


def _static(key_type, value_type, **options):
    initializer = tf.lookup.KeyValueTensorInitializer(*_entries(key_type, value_type))
    return tf.lookup.StaticHashTable(initializer, _default(value_type), **options)


def _with_buckets(key_type, value_type):
    return tf.lookup.StaticVocabularyTable(tf.lookup.KeyValueTensorInitializer(*_entries(key_type, value_type)), 2)


def _from_file(key_type, value_type):
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        file.write("\n".join(WORDS[:3]))
        file.flush()
        columns = tf.lookup.TextFileIndex
        initializer = tf.lookup.TextFileInitializer(
            file.name, key_type, columns.WHOLE_LINE, value_type, columns.LINE_NUMBER
        )
        return tf.lookup.StaticHashTable(initializer, -1)


def _mutable(key_type, value_type, width=()):
    table = tf.lookup.experimental.MutableHashTable(key_type, value_type, tf.fill(width, _default(value_type)))
    keys, values = _entries(key_type, value_type)
    table.insert(keys, tf.stack([values] * width[0], 1) if width else values)
    return table


def _dense(key_type, value_type):
    spare = ("", "-") if key_type == tf.string else (-1, -2)
    table = tf.lookup.experimental.DenseHashTable(key_type, value_type, _default(value_type), *spare, 8)
    table.insert(*_entries(key_type, value_type))
    return table


def _table(make, key_type, value_type):
    def feature(chance):
        table = make(key_type, value_type)

        def look_up(keys, _):
            found = table.lookup(keys)
            return tf.strings.length(found) if value_type == tf.string else found

        return Feature(_keys(chance, key_type), Part(look_up, table))

    return feature


def _tables():
    text, wide, narrow, real = tf.string, tf.int64, tf.int32, tf.float32
    kinds = {
        "StaticHashTable": (_static, [(text, wide), (wide, text), (narrow, real), (text, text)]),
        "anonymous StaticHashTable": (functools.partial(_static, experimental_is_anonymous=True), [(wide, real)]),
        "StaticVocabularyTable": (_with_buckets, [(text, wide), (wide, wide)]),
        "StaticHashTable from a file": (_from_file, [(text, wide)]),
        "MutableHashTable": (_mutable, [(text, real), (wide, text)]),
        "MutableHashTable of vectors": (functools.partial(_mutable, width=(2,)), [(wide, real)]),
        "DenseHashTable": (_dense, [(text, wide), (wide, real)]),
    }
    return {
        f"{name}, {key.name} to {value.name}": _table(make, key, value)
        for name, (make, pairs) in kinds.items()
        for key, value in pairs
    }


@functools.cache
def every_feature():
    """By name, functions from a random generator to a feature."""
    return _layers() | _tables()
