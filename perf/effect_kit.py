"""Things that a program can act on. Each has a statement that acts on `THING`, and a way to see what came of it."""

import array
import collections
import concurrent.futures
import contextvars
import csv
import ctypes
import decimal
import functools
import heapq
import io
import itertools
import logging
import mmap
import multiprocessing
import multiprocessing.pool
import operator
import os
import queue
import random
import socket
import sqlite3
import threading
import types
import warnings
from typing import Callable, NamedTuple

import h5py
import numpy as np
import scipy.io
import scipy.linalg
import tensorflow as tf


class Thing(NamedTuple):
    value: object
    look: Callable[[], object]
    after_tracing: Callable[[], object] = lambda: None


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


class Cursor:
    def __init__(self):
        self.rows, self.at = {}, 0

    def move_on(self):
        self.at += 1


class Stack(list):
    def push(self):
        super().append(1)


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


def _setting(statement, value, read, write):
    """A setting of the whole process. It is set back after tracing, so that a replay which makes it again shows."""

    def make(folder, closing):
        usual = read()
        closing.callback(write, usual)
        return Thing(value, read, lambda: write(usual))

    return Act(statement, make)


def _setter(get_owner, name):
    return lambda value: setattr(get_owner(), name, value)


def _set_filters(filters):
    warnings.filters[:] = filters


def _context_variable():
    return contextvars.ContextVar("calls", default=0)


def _quiet_logger():
    return logging.Logger("effects")


def _layer():
    return tf.keras.layers.Dense(1)


def _matrix():
    return np.asfortranarray([[4.0, 1.0], [2.0, 3.0]])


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
    "computed key": _state("THING[KEY].append(THING['loss'][0])", lambda: {"loss": [1], "acc": []}),
    "key from an expression": _state("THING[KEY[:1] + 'cc'].append(1)", lambda: {"acc": []}),
    "key that a call changes": _state("THING.rows[THING.at] = THING.move_on()", Cursor, lambda it: repr(vars(it))),
    "deleted key": _state("del THING[next(iter(THING))]", lambda: dict.fromkeys(range(99))),
    "reordered": _state("THING.move_to_end(next(iter(THING)))", lambda: collections.OrderedDict.fromkeys(range(9))),
    "alias on one line": _state("push = THING.append; push(1)", list),
    "unbound method": _state("list.append(THING, 1)", list),
    "either": _state("(None or THING).append(1)", lambda: [1]),
    "copy of a list of lists": _state("list(THING)[0].append(1)", lambda: [[]]),
    "comprehension": _state("[row.append(1) for _, row in enumerate(THING)]", lambda: [[], []]),
    "generator run later": _state("later = (row.append(1) for row in THING); x * 2; list(later)", lambda: [[]]),
    "mapped method": _state("tf.nest.map_structure(THING.append, [1, 2])", list),
    "subclass": _state("THING.push()", Stack),
    "cached getter": _state("THING().append(1)", lambda: functools.cache(list), lambda getter: repr(getter())),
    "full deque": _state("THING.append(THING[-1] + 1)", lambda: collections.deque([1, 2], 2)),
    "operator.imul": _state("operator.imul(THING, 2.0)", lambda: np.ones(3)),
    "operator.ior": _state("operator.ior(THING, {len(THING)})", set),
    "out=": _state("np.multiply(THING, 2, out=THING)", lambda: np.ones(3)),
    "out= of a large array": _state("np.add(THING, 1, out=THING)", lambda: np.zeros(2200000), np.sum),
    "out by position": _state("np.cumsum(THING, 0, None, THING)", lambda: np.ones(3)),
    "out of a method": _state("THING.dot(2 * np.eye(3), THING)", lambda: np.ones(3)),
    "ufunc.at": _state("np.add.at(THING, [0], 1)", lambda: np.zeros(3)),
    "fill_diagonal": _state("np.fill_diagonal(THING, THING[0, 0] + 1)", lambda: np.zeros((2, 2))),
    "transposed": _state("THING.T.fill(THING[0] + 1)", lambda: np.zeros(3)),
    "overwritten by SciPy": _state("scipy.linalg.lu_factor(THING, overwrite_a=True)", _matrix),
    "Keras object": _state("THING.trainable = not THING.trainable", _layer, lambda layer: layer.trainable),
    "logger's handlers": _state("THING.addHandler(logging.NullHandler())", _quiet_logger, lambda it: len(it.handlers)),
    "logger's level": _state("THING.setLevel(THING.level + 1)", _quiet_logger, lambda logger: logger.level),
    "ContextVar": _state("THING.set(THING.get() + 1)", _context_variable, lambda variable: variable.get()),
    "np.seterr": _setting("np.seterr(over=THING)", "ignore", np.geterr, lambda old: np.seterr(**old)),
    "np.set_printoptions": _setting(
        "np.set_printoptions(THING)", 3, lambda: np.get_printoptions()["precision"], np.set_printoptions
    ),
    "decimal": _setting(
        "decimal.getcontext().prec = THING", 5, lambda: decimal.getcontext().prec, _setter(decimal.getcontext, "prec")
    ),
    "warning filters": _setting(
        "warnings.filterwarnings('ignore', THING)", "made up", lambda: list(warnings.filters), _set_filters
    ),
    "environment": _setting(
        "os.environ['EFFECTS'] = THING", "on", lambda: os.getenv("EFFECTS"), lambda _: os.environ.pop("EFFECTS", None)
    ),
    "TensorFloat-32": _setting(
        "tf.config.experimental.enable_tensor_float_32_execution(THING)",
        False,
        tf.config.experimental.tensor_float_32_execution_enabled,
        tf.config.experimental.enable_tensor_float_32_execution,
    ),
    "Grappler": _setting(
        "tf.config.optimizer.set_experimental_options({'remapping': THING})",
        False,
        lambda: tf.config.optimizer.get_experimental_options().get("remapping", True),
        lambda old: tf.config.optimizer.set_experimental_options({"remapping": old}),
    ),
    "Keras's epsilon": _setting(
        "tf.keras.backend.set_epsilon(THING)", 1e-3, tf.keras.backend.epsilon, tf.keras.backend.set_epsilon
    ),
    "mmwrite": Act("scipy.io.mmwrite(str(THING / str(len(os.listdir(THING)))), np.eye(2))", _folder),
    "savetxt": Act("np.savetxt(THING / str(len(os.listdir(THING))), [1])", _folder),
    "conjured module": Act("__import__('os').write(THING, b'x')", _descriptor),
    "protocol buffer": Act("THING.features.feature['n'].int64_list.value.append(1)", _plain(tf.train.Example)),
    "field of a protocol buffer": Act("THING.version += 1", _plain(tf.compat.v1.GraphDef)),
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
NAMES = {module.__name__: module for module in (decimal, h5py, heapq, logging, operator, os, random, scipy, warnings)}
NAMES |= {"np": np, "tf": tf, "KEY": "acc"}
