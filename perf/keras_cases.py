"""The cases of keras_versions.py. Trains each with this Python's Keras, plainly and recorded, into a folder."""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers, losses, optimizers

import tftrace

rng = np.random.default_rng(0)
ROWS, STEPS, IMAGES = (rng.normal(size=(16, *shape)).astype("float32") for shape in [(5,), (6, 4), (6, 6, 2)])
TOKENS = (rng.integers(1, 9, (16, 6)) * (np.arange(6) < rng.integers(2, 7, (16, 1)))).astype("int32")
classes = rng.integers(0, 3, 16)
# The labels, and the activation that fits them.
NUMBERS = rng.normal(size=(16, 3)).astype("float32"), None
FLAGS = rng.integers(0, 2, (16, 3)).astype("float32"), "sigmoid"
ONE_HOT = np.eye(3, dtype="float32")[classes], "softmax"
CLASSES = classes, "softmax"
SEQUENCES = TOKENS % 3, "softmax"


def twice(layer):
    return lambda rows: layer(rows, rows)


def in_a_list(layer):
    return lambda rows: layer([rows, rows])


def train(layer=lambda rows: rows, inputs=ROWS, loss="mse", labels=NUMBERS, optimizer=None):
    """Returns all weights before and after four steps."""
    given = keras.Input(inputs.shape[1:], dtype=inputs.dtype.name)
    first = layers.Embedding(9, 4, mask_zero=True) if inputs is TOKENS else layers.Dense(inputs.shape[-1])
    hidden = layer(first(given))
    if labels is not SEQUENCES:
        hidden = layers.Flatten()(hidden)
    model = keras.Model(given, layers.Dense(3, labels[1])(hidden))
    start = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(start.normal(0, 0.3, tuple(weight.shape)).astype("float32"))
    before = model.get_weights()
    model.compile(optimizer or optimizers.SGD(0.05), loss)
    model.fit(inputs, labels[0], batch_size=4, shuffle=False, verbose=0)
    start, end = (np.concatenate([array.ravel() for array in each]) for each in (before, model.get_weights()))
    return {"start": start, "end": end, "sizes": [array.size for array in before]}


CASES = {
    "dense": lambda: train(layer=layers.Dense(4), inputs=ROWS),
    "batch_normalization": lambda: train(layer=layers.BatchNormalization(), inputs=ROWS),
    "layer_normalization": lambda: train(layer=layers.LayerNormalization(), inputs=ROWS),
    "unit_normalization": lambda: train(layer=layers.UnitNormalization(), inputs=ROWS),
    "leaky_relu": lambda: train(layer=layers.LeakyReLU(), inputs=ROWS),
    "prelu": lambda: train(layer=layers.PReLU(), inputs=ROWS),
    "elu_layer": lambda: train(layer=layers.ELU(), inputs=ROWS),
    "relu_layer": lambda: train(layer=layers.ReLU(6.0), inputs=ROWS),
    "softmax_layer": lambda: train(layer=layers.Softmax(), inputs=ROWS),
    "rescaling": lambda: train(layer=layers.Rescaling(0.5, 1.0), inputs=ROWS),
    "normalization": lambda: train(layer=layers.Normalization(mean=0.5, variance=2.0), inputs=ROWS),
    "einsum_dense": lambda: train(layer=layers.EinsumDense("ab,bc->ac", 4, bias_axes="c"), inputs=ROWS),
    "l1_l2_penalty": lambda: train(
        layer=layers.Dense(4, kernel_regularizer=keras.regularizers.L1L2(0.01, 0.02)), inputs=ROWS
    ),
    "activity_penalty": lambda: train(layer=layers.Dense(4, activity_regularizer="l2"), inputs=ROWS),
    "max_norm": lambda: train(layer=layers.Dense(4, kernel_constraint=keras.constraints.MaxNorm(0.5)), inputs=ROWS),
    "relu": lambda: train(layer=layers.Activation("relu"), inputs=ROWS),
    "sigmoid": lambda: train(layer=layers.Activation("sigmoid"), inputs=ROWS),
    "tanh": lambda: train(layer=layers.Activation("tanh"), inputs=ROWS),
    "gelu": lambda: train(layer=layers.Activation("gelu"), inputs=ROWS),
    "selu": lambda: train(layer=layers.Activation("selu"), inputs=ROWS),
    "softplus": lambda: train(layer=layers.Activation("softplus"), inputs=ROWS),
    "softsign": lambda: train(layer=layers.Activation("softsign"), inputs=ROWS),
    "swish": lambda: train(layer=layers.Activation("swish"), inputs=ROWS),
    "mish": lambda: train(layer=layers.Activation("mish"), inputs=ROWS),
    "hard_sigmoid": lambda: train(layer=layers.Activation("hard_sigmoid"), inputs=ROWS),
    "exponential": lambda: train(layer=layers.Activation("exponential"), inputs=ROWS),
    "conv1d": lambda: train(layer=layers.Conv1D(3, 2, padding="causal"), inputs=STEPS),
    "separable_conv1d": lambda: train(layer=layers.SeparableConv1D(3, 2), inputs=STEPS),
    "max_pooling1d": lambda: train(layer=layers.MaxPooling1D(), inputs=STEPS),
    "global_average_pooling1d": lambda: train(layer=layers.GlobalAveragePooling1D(), inputs=STEPS),
    "simple_rnn": lambda: train(layer=layers.SimpleRNN(3), inputs=STEPS),
    "lstm": lambda: train(layer=layers.LSTM(3), inputs=STEPS),
    "gru": lambda: train(layer=layers.GRU(3), inputs=STEPS),
    "gru_without_reset_after": lambda: train(layer=layers.GRU(3, reset_after=False), inputs=STEPS),
    "bidirectional": lambda: train(layer=layers.Bidirectional(layers.LSTM(3, return_sequences=True)), inputs=STEPS),
    "time_distributed": lambda: train(layer=layers.TimeDistributed(layers.Dense(3)), inputs=STEPS),
    "group_normalization": lambda: train(layer=layers.GroupNormalization(2), inputs=STEPS),
    "multi_head_attention": lambda: train(layer=twice(layers.MultiHeadAttention(2, 3)), inputs=STEPS),
    "attention": lambda: train(layer=in_a_list(layers.Attention()), inputs=STEPS),
    "additive_attention": lambda: train(layer=in_a_list(layers.AdditiveAttention()), inputs=STEPS),
    "multiply": lambda: train(layer=in_a_list(layers.Multiply()), inputs=STEPS),
    "dot": lambda: train(layer=in_a_list(layers.Dot(2, normalize=True)), inputs=STEPS),
    "concatenate": lambda: train(layer=in_a_list(layers.Concatenate()), inputs=STEPS),
    "embedding": lambda: train(layer=layers.Flatten(), inputs=TOKENS),
    "masked_lstm": lambda: train(layer=layers.LSTM(3), inputs=TOKENS),
    "masked_gru_sequences": lambda: train(layer=layers.GRU(3, return_sequences=True), inputs=TOKENS),
    "masked_lstm_sequences": lambda: train(layer=layers.LSTM(3, return_sequences=True), inputs=TOKENS),
    "masked_loss_after_lstm": lambda: train(
        layers.LSTM(3, return_sequences=True), TOKENS, "sparse_categorical_crossentropy", SEQUENCES
    ),
    "masked_loss_after_gru": lambda: train(
        layers.GRU(3, return_sequences=True), TOKENS, "sparse_categorical_crossentropy", SEQUENCES
    ),
    "masked_loss_after_dense": lambda: train(layers.Dense(3), TOKENS, "sparse_categorical_crossentropy", SEQUENCES),
    "masked_bidirectional": lambda: train(layer=layers.Bidirectional(layers.GRU(3)), inputs=TOKENS),
    "masked_average_pooling": lambda: train(layer=layers.GlobalAveragePooling1D(), inputs=TOKENS),
    "masked_attention": lambda: train(layer=twice(layers.MultiHeadAttention(2, 3)), inputs=TOKENS),
    "masked_batch_normalization": lambda: train(layer=layers.BatchNormalization(), inputs=TOKENS),
    "conv2d": lambda: train(layer=layers.Conv2D(3, 3, 2, "same"), inputs=IMAGES),
    "conv2d_transpose": lambda: train(layer=layers.Conv2DTranspose(2, 3, 2, "same"), inputs=IMAGES),
    "depthwise_conv2d": lambda: train(layer=layers.DepthwiseConv2D(3), inputs=IMAGES),
    "separable_conv2d": lambda: train(layer=layers.SeparableConv2D(3, 3), inputs=IMAGES),
    "max_pooling2d": lambda: train(layer=layers.MaxPooling2D(), inputs=IMAGES),
    "average_pooling2d": lambda: train(layer=layers.AveragePooling2D(3, 2, "same"), inputs=IMAGES),
    "global_max_pooling2d": lambda: train(layer=layers.GlobalMaxPooling2D(), inputs=IMAGES),
    "up_sampling2d": lambda: train(layer=layers.UpSampling2D(interpolation="bilinear"), inputs=IMAGES),
    "zero_padding2d": lambda: train(layer=layers.ZeroPadding2D(), inputs=IMAGES),
    "cropping2d": lambda: train(layer=layers.Cropping2D(1), inputs=IMAGES),
    "resizing": lambda: train(layer=layers.Resizing(4, 4), inputs=IMAGES),
    "center_crop": lambda: train(layer=layers.CenterCrop(3, 3), inputs=IMAGES),
    "batch_normalization_of_images": lambda: train(layer=layers.BatchNormalization(), inputs=IMAGES),
    "mean_squared_error": lambda: train(loss=losses.MeanSquaredError(), labels=NUMBERS),
    "mean_absolute_error": lambda: train(loss=losses.MeanAbsoluteError(), labels=NUMBERS),
    "mean_absolute_percentage_error": lambda: train(loss=losses.MeanAbsolutePercentageError(), labels=NUMBERS),
    "huber": lambda: train(loss=losses.Huber(), labels=NUMBERS),
    "log_cosh": lambda: train(loss=losses.LogCosh(), labels=NUMBERS),
    "cosine_similarity": lambda: train(loss=losses.CosineSimilarity(), labels=NUMBERS),
    "binary_crossentropy": lambda: train(loss=losses.BinaryCrossentropy(label_smoothing=0.1), labels=FLAGS),
    "binary_focal_crossentropy": lambda: train(loss=losses.BinaryFocalCrossentropy(), labels=FLAGS),
    "hinge": lambda: train(loss=losses.Hinge(), labels=FLAGS),
    "squared_hinge": lambda: train(loss=losses.SquaredHinge(), labels=FLAGS),
    "poisson": lambda: train(loss=losses.Poisson(), labels=FLAGS),
    "mean_squared_logarithmic_error": lambda: train(loss=losses.MeanSquaredLogarithmicError(), labels=FLAGS),
    "categorical_crossentropy": lambda: train(loss=losses.CategoricalCrossentropy(label_smoothing=0.1), labels=ONE_HOT),
    "categorical_focal_crossentropy": lambda: train(loss=losses.CategoricalFocalCrossentropy(), labels=ONE_HOT),
    "categorical_hinge": lambda: train(loss=losses.CategoricalHinge(), labels=ONE_HOT),
    "kl_divergence": lambda: train(loss=losses.KLDivergence(), labels=ONE_HOT),
    "sparse_categorical_crossentropy": lambda: train(loss=losses.SparseCategoricalCrossentropy(), labels=CLASSES),
    "ignored_class": lambda: train(loss=losses.SparseCategoricalCrossentropy(ignore_class=0), labels=CLASSES),
    "sgd_momentum": lambda: train(optimizer=optimizers.SGD(0.05, momentum=0.9)),
    "sgd_nesterov": lambda: train(optimizer=optimizers.SGD(0.05, momentum=0.9, nesterov=True)),
    "adam": lambda: train(optimizer=optimizers.Adam()),
    "amsgrad": lambda: train(optimizer=optimizers.Adam(amsgrad=True)),
    "adamw": lambda: train(optimizer=optimizers.AdamW()),
    "adamax": lambda: train(optimizer=optimizers.Adamax()),
    "nadam": lambda: train(optimizer=optimizers.Nadam()),
    "rmsprop": lambda: train(optimizer=optimizers.RMSprop()),
    "rmsprop_centered": lambda: train(optimizer=optimizers.RMSprop(momentum=0.5, centered=True)),
    "adagrad": lambda: train(optimizer=optimizers.Adagrad(0.05)),
    "adadelta": lambda: train(optimizer=optimizers.Adadelta(1.0)),
    "adafactor": lambda: train(optimizer=optimizers.Adafactor()),
    "ftrl": lambda: train(optimizer=optimizers.Ftrl(0.05)),
    "lion": lambda: train(optimizer=optimizers.Lion()),
    "clipnorm": lambda: train(optimizer=optimizers.SGD(0.05, clipnorm=0.1)),
    "global_clipnorm": lambda: train(optimizer=optimizers.SGD(0.05, global_clipnorm=0.1)),
    "weight_decay": lambda: train(optimizer=optimizers.SGD(0.05, weight_decay=0.1)),
    "cosine_decay": lambda: train(optimizer=optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 3))),
    "exponential_decay": lambda: train(optimizer=optimizers.SGD(optimizers.schedules.ExponentialDecay(0.1, 2, 0.5))),
}

if __name__ == "__main__":
    folder, version = Path(sys.argv[1]), keras.__version__[0]
    for name in sys.argv[2:] or CASES:
        np.savez(folder / f"{name}.{version}.npz", **CASES[name]())
        with tftrace.record(folder / f"{name}.{version}.tftrace"):
            CASES[name]()
