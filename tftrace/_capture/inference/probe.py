"""Collects the first rows of the tensors inside a model, during one call."""

from collections.abc import Iterable, Sequence
from typing import Optional

import numpy as np
from msgspec.structs import replace

from tftrace._capture.inference import columns
from tftrace._compat import tensors, training
from tftrace._compat.aliases import Layer, Nest
from tftrace._log import sketches
from tftrace._log.comparison import LayerCall
from tftrace._log.inference import Activation, Role

PROBED_ROWS = 8
MOST_ACTIVATIONS = 2000
_MOST_SOURCES = 16
_MOST_STATISTICS_VALUES = 1 << 18
# With fewer values for each channel, a batch's own statistics say too little.
_FEWEST_STATISTICS_VALUES = 16


class Probe:
    """The layers and activations of one call, each after those that it was computed from."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.layers: list[LayerCall] = []
        self.activations: list[Activation] = []

    def add(
        self, name: str, value: Nest, after: Iterable[int], layer: Optional[int] = None, role: Role = Role.INNER
    ) -> Optional[int]:
        """The activation's index. None where the value does not have the batch's rows, or there is no room."""
        made = activation_of(name, value, self.rows) if len(self.activations) < MOST_ACTIVATIONS else None
        if made is None:
            return None
        self.activations.append(replace(made, after=tuple(sorted(after))[-_MOST_SOURCES:], layer=layer, role=role))
        return len(self.activations) - 1

    def add_all(self, activations: Sequence[Activation]) -> None:
        """For an empty probe, and activations that were sampled elsewhere."""
        self.activations = [replace(each, after=each.after[-_MOST_SOURCES:]) for each in activations[:MOST_ACTIVATIONS]]

    def change(self, index: int, **fields: object) -> None:
        self.activations[index] = replace(self.activations[index], **fields)


def activation_of(name: str, value: Nest, rows: int) -> Optional[Activation]:
    if not rows or columns.row_count(value) != rows:
        return None
    array = columns.numbers_of(value, PROBED_ROWS)
    if not array.size:
        return None
    table = array.reshape(len(array), -1)
    return Activation(name, table.shape[1], sketches.of_activation(table))


def statistics_gap(layer: Layer, given: Nest) -> Optional[float]:
    """For a batch normalization and its input; see `Activation.statistics_gap`."""
    statistics = training.moving_statistics(layer)
    if statistics is None or not columns.row_count(given):
        return None
    mean, variance, axis, epsilon = statistics
    moving_mean, moving_variance = (
        tensors.host_view(tensors.read(each.handle, each.dtype)) for each in (mean, variance)
    )
    most_rows = max(1, _MOST_STATISTICS_VALUES // max(1, int(np.prod(given.shape[1:]))))
    array = np.moveaxis(columns.numbers_of(given, most_rows), axis, -1)
    values = array.reshape(-1, array.shape[-1]).astype(np.float64)
    if len(values) < _FEWEST_STATISTICS_VALUES:
        return None
    with_moving = (values - moving_mean.ravel()) / np.sqrt(moving_variance.ravel() + epsilon)
    with_own = (values - values.mean(axis=0)) / np.sqrt(values.var(axis=0) + epsilon)
    return float(np.sqrt(np.mean(np.square(with_moving - with_own))))
