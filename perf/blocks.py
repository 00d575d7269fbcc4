"""The blocks that the benchmarks run in: a streamed recording, and TensorFlow's own debugging tools."""

import contextlib
import os
import tempfile

from models import tf

import tftrace


@contextlib.contextmanager
def debugger(tensor_debug_mode):
    with tempfile.TemporaryDirectory() as folder:
        tf.debugging.experimental.enable_dump_debug_info(folder, tensor_debug_mode, circular_buffer_size=1000)
        try:
            yield
        finally:
            tf.debugging.experimental.disable_dump_debug_info()


@contextlib.contextmanager
def check_numerics():
    tf.debugging.enable_check_numerics()
    try:
        yield
    finally:
        tf.debugging.disable_check_numerics()


@contextlib.contextmanager
def streamed():
    with tempfile.TemporaryDirectory() as folder, tftrace.record(os.path.join(folder, "job.tftrace")) as log:
        yield log
