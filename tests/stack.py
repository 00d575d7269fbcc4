"""The TensorFlow and Keras under test: Keras 3, Keras 2, or tf-keras with TF_USE_LEGACY_KERAS=1."""

import inspect
import os

import numpy as np
import tensorflow as tf

if os.environ.get("TF_USE_LEGACY_KERAS") == "1":
    import tf_keras as keras
else:
    import keras

KERAS_3 = keras.__version__.startswith("3.")

_RELEASE = tuple(map(int, keras.__version__.split(".")[:2]))
# Faults of early Keras 3 under tf.distribute, which tftrace rightly reports.
SUMS_OVER_REPLICAS = not (3, 0) <= _RELEASE < (3, 5)
FIT_SCALES_FOR_REPLICAS = not (3, 0) <= _RELEASE < (3, 8)
# Before that, the last call of an epoch fails when it runs out of batches, and so gives no values.
FIT_ENDS_CALLS_CLEANLY = not (3, 0) <= _RELEASE < (3, 8)

__all__ = [
    "FIT_ENDS_CALLS_CLEANLY",
    "FIT_SCALES_FOR_REPLICAS",
    "KERAS_3",
    "SUMS_OVER_REPLICAS",
    "keras",
    "line_of",
    "loud",
    "np",
    "tf",
]


def loud(report):
    """The findings above a note."""
    return [finding for finding in report.findings if finding.severity != "note"]


def line_of(function, text):
    """The number of the one line in a function's source that holds the text."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = [index for index, line in enumerate(lines) if text in line and "line_of" not in line]
    return first + offset
