"""Things that a program can act on. Each has a statement that acts on `THING`, and a way to see what came of it."""

import array
import collections
import concurrent.futures
import csv
import ctypes
import functools
import heapq
import io
import itertools
import logging
import mmap
import multiprocessing
import multiprocessing.pool
import os
import queue
import random
import socket
import sqlite3
import threading
import types
from typing import Callable, NamedTuple

import h5py
import numpy as np
import tensorflow as tf


class Thing(NamedTuple):
    value: object
    look: Callable[[], object]


class Act(NamedTuple):
    statement: str
    # Takes a folder, and an ExitStack for what must be closed.
    make: Callable[..., Thing]
    # A replay can undo it, and so need not stop.
    is_state: bool = False


class Counter:
    def __init__(self):
        self.count = 0


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


def _seen(value, look=repr):
    return Thing(value, lambda: look(value))


def _file(folder, closing, **options):
    file = closing.enter_context(open(folder / "file", **options))  # noqa: SIM115
    return Thing(file, lambda: (file.flush(), (folder / "file").read_bytes())[1])


def _text_file(folder, closing):
    return _file(folder, closing, mode="w")


def _descriptor(folder, closing):
    file = _text_file(folder, closing)
    return file._replace(value=file.value.fileno())


def _around(make, wrap):
    def wrapped(folder, closing):
        thing = make(folder, closing)
        return thing._replace(value=wrap(thing.value))

    return wrapped


def _logger(file):
    logger = logging.Logger("effects")
    logger.addHandler(logging.StreamHandler(file))
    return logger


def _records(folder, closing):
    writer = closing.enter_context(tf.io.TFRecordWriter(str(folder / "records")))
    return Thing(writer, lambda: (writer.flush(), (folder / "records").stat().st_size)[1])


def _hdf5(folder, closing):
    table = closing.enter_context(h5py.File(folder / "h5", "w")).create_dataset("loss", (1,), "f4", maxshape=(None,))
    return _seen(table, lambda table: table[:].tolist())


def _database(folder, closing):
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    closing.callback(connection.close)
    connection.execute("create table steps (loss)")
    return _seen(connection, lambda connection: connection.total_changes)


def _socket(folder, closing):
    near, far = map(closing.enter_context, socket.socketpair())
    near.send(b"first")
    return Thing(near, lambda: far.recv(4096, socket.MSG_PEEK))


def _pipe(folder, closing):
    near, far = map(closing.enter_context, multiprocessing.Pipe())
    received = []

    def look():
        while far.poll():
            received.append(far.recv())
        return len(received)

    return Thing(near, look)


def _pool(make, wait):
    def made(folder, closing):
        pool, done = closing.enter_context(make(1)), []
        return Thing(types.SimpleNamespace(pool=pool, job=lambda: done.append(1)), lambda: (wait(pool), len(done))[1])

    return made


def _mapped(folder, closing):
    (folder / "mapped").write_bytes(bytes(8))
    file = closing.enter_context((folder / "mapped").open("r+b"))
    return _seen(closing.enter_context(mmap.mmap(file.fileno(), 8)), lambda _: (folder / "mapped").read_bytes())


def _folder(folder, closing):
    return _seen(folder, lambda _: {path.name: path.stat().st_size for path in folder.iterdir()})


def _plain(make, look=repr):
    return lambda folder, closing: _seen(make(), look)


def _state(statement, make, look=repr):
    return Act(statement, _plain(make, look), is_state=True)


def _counts(counters):
    return [counter.count for counter in counters]


def _nested(depth):
    return [0] if not depth else types.SimpleNamespace(inner=_nested(depth - 1))


ACTS = {
    "file": Act("THING.write('x')", _text_file),
    "print to a file": Act("print('x', file=THING)", _text_file),
    "descriptor": Act("os.write(THING, b'x')", _descriptor),
    "partial": Act("THING()", _around(_descriptor, lambda number: functools.partial(os.write, number, b"x"))),
    "mapped call": Act("list(map(os.write, [THING], [b'x']))", _descriptor),
    "bound method": Act("THING('x')", _around(_text_file, lambda file: file.write)),
    "method by name": Act("getattr(THING, 'write')('x')", _text_file),
    "csv": Act("THING.writerow('x')", _around(_text_file, csv.writer)),
    "json": Act("json.dump([1], THING)", _text_file),
    "logger": Act("THING.error('x')", _around(_text_file, _logger)),
    "pickle": Act("pickle.dump(1, THING)", functools.partial(_file, mode="wb")),
    "numpy.save": Act("np.save(THING, np.ones(2))", functools.partial(_file, mode="wb")),
    "new file": Act("(THING / str(len(os.listdir(THING)))).write_text('x')", _folder),
    "tofile": Act("np.ones(2).tofile(str(THING / str(len(os.listdir(THING)))))", _folder),
    "gfile": Act("tf.io.gfile.makedirs(str(THING / str(len(os.listdir(THING)))))", _folder),
    "new HDF5 file": Act("h5py.File(THING / str(len(os.listdir(THING))), 'w').close()", _folder),
    "TFRecord": Act("THING.write(b'x')", _records),
    "HDF5 resize": Act("THING.resize((len(THING) + 1,))", _hdf5),
    "HDF5 item": Act("THING[0] += 1", _hdf5),
    "database": Act("THING.execute('insert into steps values (1)')", _database),
    "socket": Act("THING.sendall(b'x')", _socket),
    "pipe": Act("THING.send(1)", _pipe),
    "executor": Act(
        "THING.pool.submit(THING.job)", _pool(concurrent.futures.ThreadPoolExecutor, lambda p: p.submit(int).result())
    ),
    "pool": Act("THING.pool.apply(THING.job)", _pool(multiprocessing.pool.ThreadPool, lambda pool: pool.apply(int))),
    "queue": Act("THING.put(1)", _plain(queue.Queue, queue.Queue.qsize)),
    "simple queue": Act("THING.put(1)", _plain(queue.SimpleQueue, queue.SimpleQueue.qsize)),
    "semaphore": Act("THING.release()", _plain(threading.Semaphore, lambda semaphore: semaphore._value)),
    "shared value": Act("THING.value += 1", _plain(lambda: multiprocessing.Value("i", 0), lambda shared: shared.value)),
    "ctypes": Act("THING.value += 1", _plain(ctypes.c_int)),
    "mapped file": Act("THING[0] += 1", _mapped),
    "memmap": Act(
        "THING[0] += 1", lambda folder, _: _seen(np.memmap(folder / "array", "u1", "w+", shape=4), np.ndarray.tolist)
    ),
    "count": Act("next(THING)", _plain(itertools.count)),
    "iterators in a list": Act("[next(one) for one in THING]", _plain(lambda: [itertools.count(), itertools.count()])),
    "list": _state("THING.append(1)", list),
    "list in place": _state("THING[len(THING) :] = [1]", list),
    "dict": _state("THING[len(THING)] = 1", dict),
    "constant key": _state("THING['n'] = THING.get('n', 0) + 1", dict),
    "setdefault": _state("THING.setdefault('a', []).append(1)", lambda: {"a": []}),
    "defaultdict": _state("THING[len(THING)]", lambda: collections.defaultdict(int)),
    "Counter": _state("THING.update('ab')", collections.Counter),
    "OrderedDict": _state("THING[len(THING)] = 1", collections.OrderedDict),
    "deque": _state("THING.appendleft(1)", collections.deque),
    "set": _state("THING.add(len(THING))", set),
    "heap": _state("heapq.heappush(THING, 1)", list),
    "shuffle": _state("random.shuffle(THING)", lambda: list(range(20))),
    "numpy shuffle": _state("np.random.shuffle(THING)", lambda: np.arange(20)),
    "array.array": _state("THING.append(1.0)", lambda: array.array("f")),
    "bytearray": _state("THING.extend(b'x')", bytearray),
    "memoryview": _state("THING[0] += 1", lambda: memoryview(bytearray(2)), bytes),
    "BytesIO": Act("THING.write(b'x')", _plain(io.BytesIO, io.BytesIO.getvalue)),
    "ndarray": _state("THING[1:][0] += 1", lambda: np.zeros(3)),
    "ufunc output": _state("np.add(THING, 1, THING)", lambda: np.zeros(3)),
    "copyto": _state("np.copyto(THING, THING + 1)", lambda: np.zeros(3)),
    "600 objects": _state("for one in THING: one.count += 1", lambda: [Counter() for _ in range(600)], _counts),
    "picked object": _state("max(THING, key=id).count += 1", lambda: [Counter() for _ in range(3)], _counts),
    "setattr": _state("setattr(THING, 'count', THING.count + 1)", Counter, vars),
    "vars": _state("vars(THING)['count'] += 1", Counter, vars),
    "slots": _state("THING.count += 1", Slotted, lambda slotted: slotted.count),
    "class attribute": _state("THING.count += 1", lambda: type("Tally", (), {"count": 0}), lambda kind: kind.count),
    "deep": _state("THING.inner.inner.inner.inner.inner.inner[0] += 1", lambda: _nested(6)),
    "module's list": _state("THING.seen.append(1)", lambda: _module(), lambda module: list(module.seen)),
    "SeedSequence": _state("THING.spawn(1)", lambda: np.random.SeedSequence(0)),
    "Generator": _state("THING.random()", np.random.default_rng, lambda generator: generator.bit_generator.state),
    "Random": _state("THING.gauss(0, 1)", random.Random, random.Random.getstate),
    "global streams": _state(
        "np.random.rand(), random.random(), THING",
        object,
        lambda _: (np.random.get_state()[1:3][1], np.random.get_state()[1].tobytes(), random.getstate()),
    ),
}


def _module():
    module = tf.Module()
    module.seen = []
    return module


# What the statements use.
NAMES = {"heapq": heapq, "h5py": h5py, "np": np, "os": os, "random": random, "tf": tf}
