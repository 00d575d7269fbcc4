"""Lets Keras jobs in several processes run one at a time, in short turns that end between two batches."""

import ctypes
import os
import time

from models import keras

TURN_SECONDS = 0.05
# Calls through PyDLL keep the GIL, so that a log's writer thread cannot work in another job's turn.
_LIBC = ctypes.PyDLL(None)


class Turns(keras.callbacks.Callback):
    """A job's side. As a block, it waits for the first turn, and reports the seconds of all turns at its end."""

    def __init__(self, connection):
        super().__init__()
        self._connection = connection
        self._seconds = self._began = 0.0

    def __enter__(self):
        self._wait()
        return self

    def __exit__(self, *_):
        self._connection.send(self._seconds + time.perf_counter() - self._began)

    def _wait(self):
        self._connection.send(None)
        if _LIBC.read(self._connection.fileno(), ctypes.create_string_buffer(1), 1) != 1:
            raise EOFError("no further turn was given")
        self._began = time.perf_counter()

    def on_train_batch_begin(self, batch, logs=None):
        spent = time.perf_counter() - self._began
        if spent > TURN_SECONDS:
            self._seconds += spent
            self._wait()

    on_test_batch_begin = on_predict_batch_begin = on_train_batch_begin


def give_turns(connections):
    """Goes round the jobs until all have ended. Returns the seconds of each, under its connection's name."""
    seconds = {name: connection.recv() for name, connection in connections.items()}
    while None in seconds.values():
        for name, connection in connections.items():
            if seconds[name] is None:
                os.write(connection.fileno(), b"!")
                seconds[name] = connection.recv()
    return seconds
