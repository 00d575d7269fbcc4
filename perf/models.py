"""The models that the benchmarks train, each with a batch of made-up data."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf

keras = tf.keras
layers = keras.layers


def _batch(shape, classes=10, tokens=0):
    generator = np.random.default_rng(0)
    x = generator.integers(1, tokens, shape) if tokens else generator.normal(size=shape)
    return x.astype("int32" if tokens else "float32"), generator.integers(0, classes, shape[0]).astype("int32")


def _stack(shape, *inner, dtype="float32"):
    x = inputs = keras.Input(shape, dtype=dtype)
    for layer in inner:
        x = layer(x)
    return keras.Model(inputs, layers.Dense(10, dtype="float32")(x))


def tiny_mlp():
    return _stack((32,), layers.Dense(32, "relu"), layers.Dense(32, "relu")), _batch((32, 32))


def large_mlp():
    return _stack((784,), layers.Dense(1024, "relu"), layers.Dense(1024, "relu")), _batch((128, 784))


def convolutional():
    inner = [layers.Conv2D(16, 3, activation="relu"), layers.MaxPooling2D(), layers.Conv2D(32, 3, activation="relu")]
    return _stack((28, 28, 1), *inner, layers.GlobalAveragePooling2D()), _batch((32, 28, 28, 1))


def _encoder_block(x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 16, dropout=0.1)(x, x))
    return layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.Dense(32)(layers.Dense(64, "gelu")(x))))


def transformer():
    inner = [layers.Embedding(500, 32), _encoder_block, _encoder_block, layers.GlobalAveragePooling1D()]
    return _stack((32,), *inner, dtype="int32"), _batch((16, 32), tokens=500)


def sparse_embedding():
    inner = [layers.Embedding(50_000, 32), layers.GlobalAveragePooling1D()]
    return _stack((20,), *inner, dtype="int32"), _batch((128, 20), tokens=50_000)


def many_variables():
    return _stack((16,), *(layers.Dense(16, "tanh") for _ in range(155))), _batch((32, 16))


def lstm():
    inner = [layers.Embedding(200, 16), layers.LSTM(32, return_sequences=True), layers.Dropout(0.2), layers.LSTM(32)]
    return _stack((20,), *inner, dtype="int32"), _batch((8, 20), tokens=200)


def _application(build):
    body = build(include_top=False, weights=None, input_shape=(32, 32, 3), pooling="avg")
    return _stack((32, 32, 3), body, layers.Dropout(0.2)), _batch((8, 32, 32, 3))


def resnet50():
    return _application(keras.applications.ResNet50)


def efficientnet_b0():
    return _application(keras.applications.EfficientNetB0)


def mobilenet_v2():
    return _application(keras.applications.MobileNetV2)


def loss():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
