"""The blocks that the benchmarks run in: recordings, and TensorFlow's own debugging tools."""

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


@contextlib.contextmanager
def first_step_only(taps):
    """A recording whose hooks are all taken out after the first step. With taps, the later steps still run the twin."""
    # With less, the pipeline would count as an earlier model, and the block would end with a garbage collection.
    recording = tftrace.record(taps=taps, memory_mb=2048)
    with recording:
        recorder = recording._recorder
        deliver = recorder.tapping._emit_call

        def unhook_after_step(call):
            deliver(call)
            if call.traced.event.for_user:
                recorder.patches.undo()

        recorder.tapping._emit_call = unhook_after_step
        yield
        assert not recorder.patches.enabled
