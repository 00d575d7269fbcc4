"""Refuses, before anything is patched, a TensorFlow or Keras that tftrace cannot record."""

import importlib
import sys

from tftrace._errors import UnsupportedError

TESTED = "2.15 to 2.22"


def require_supported_stack() -> None:
    try:
        tensorflow = importlib.import_module("tensorflow")
    except ImportError as error:
        raise UnsupportedError(
            f"recording needs TensorFlow ({error}). Install the build that you train with, such as tensorflow-cpu."
        ) from error
    try:
        importlib.import_module("tftrace._compat.verify").verify()
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"TensorFlow {getattr(tensorflow, '__version__', '?')} differs inside from the versions that tftrace "
            f"knows ({TESTED}): {error}. Nothing was patched."
        ) from error
    if not tensorflow.compat.v1.executing_eagerly_outside_functions():
        raise UnsupportedError("eager execution is switched off (TensorFlow 1 mode), so there is nothing to compare.")
    backend = foreign_keras_backend()
    if backend:
        raise UnsupportedError(
            f"Keras is running on {backend}, and tftrace records TensorFlow only. Set KERAS_BACKEND=tensorflow."
        )
    try:
        importlib.import_module("tftrace._compat.keras").verify()
    except AttributeError as error:
        raise UnsupportedError(
            f"Keras differs inside from the versions that tftrace knows: {error}. Nothing was patched."
        ) from error


def foreign_keras_backend() -> str:
    config = sys.modules.get("keras.src.backend.config")
    backend = config.backend() if config else "tensorflow"
    return "" if backend == "tensorflow" else backend
