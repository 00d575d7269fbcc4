"""transformers: a small DistilBERT in a loop of its own, with a learning rate that warms up."""

import numpy as np
import tensorflow as tf
from transformers import DistilBertConfig, TFDistilBertForSequenceClassification


class Trainer:
    def __init__(self, model, mistake):
        self.model, self.mistake = model, mistake
        self.optimizer = tf.keras.optimizers.Adam()
        self.steps = 0

    @tf.function
    def step(self, tokens, labels):
        if self.mistake:
            self.steps += 1  # planted
            steps = self.steps
        else:
            steps = self.optimizer.iterations + 1
        self.optimizer.learning_rate.assign(1e-3 * tf.cast(steps, tf.float32))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self.model(tokens, attention_mask=tokens > 0, labels=labels, training=True).loss)
        variables = self.model.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
        return loss


def train(mistake):
    config = DistilBertConfig(vocab_size=60, dim=16, n_layers=2, n_heads=2, hidden_dim=32, max_position_embeddings=16)
    model = TFDistilBertForSequenceClassification(config)
    model.build()
    tokens = np.random.default_rng(0).integers(0, 60, (48, 10), dtype="int32")
    trainer = Trainer(model, mistake)
    for batch in tf.data.Dataset.from_tensor_slices((tokens, tokens[:, 0] % 2)).batch(8):
        trainer.step(*batch)
    return model.trainable_variables
