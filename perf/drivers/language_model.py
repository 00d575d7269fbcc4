"""keras-hub: a small GPT-2 under `fit`, which is meant to freeze its embedding after the first epoch."""

import keras
import keras_hub
import numpy as np


def train(mistake):
    backbone = keras_hub.models.GPT2Backbone(
        vocabulary_size=50, num_layers=2, num_heads=2, hidden_dim=16, intermediate_dim=32, max_sequence_length=12
    )
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    tokens = np.random.default_rng(0).integers(1, 50, (32, 13))
    inputs = {"token_ids": tokens[:, :-1], "padding_mask": np.ones((32, 12), "int32")}

    def compile_model():
        model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    compile_model()
    model.fit(inputs, tokens[:, 1:], batch_size=8, shuffle=False, verbose=0)
    backbone.token_embedding.trainable = False  # planted
    if not mistake:
        compile_model()
    model.fit(inputs, tokens[:, 1:], batch_size=8, shuffle=False, verbose=0)
    return model.get_weights()
