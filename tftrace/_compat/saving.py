"""What a checkpoint or a Keras file holds of the layers that it is made from."""

from collections.abc import Iterator

import tensorflow as tf

from tftrace._compat import keras, tensors, training
from tftrace._compat.aliases import Layer, Variable


def left_out_of_checkpoint(checkpoint: tf.train.Checkpoint) -> Iterator[tuple[Layer, Variable]]:
    """The trainable weights of its layers that it does not reach. Call it after the checkpoint has been written."""
    objects, _ = checkpoint._saver._graph_view.breadth_first_traversal()
    held = {id(tensors.as_variable(each)) for each in objects}
    layers = {id(inner): inner for outer in keras.layers_among(objects) for inner in keras.sublayers(outer)}
    for layer in layers.values():
        for weight, is_state in training.own_weights(layer):
            if not is_state and not training.is_frozen(layer) and id(tensors.as_variable(weight)) not in held:
                yield layer, weight


def left_out_of_keras_file(model: Layer) -> Iterator[tuple[Layer, Variable]]:
    """Keras 3 saves only its own variables, unless a layer has its own way of saving."""
    for layer in keras.sublayers(model):
        saver = getattr(type(layer), "save_own_variables", None)
        if saver is not None and saver.__module__.startswith(keras.PACKAGES):
            yield from ((layer, variable) for _, variable in training.raw_variables(layer))
