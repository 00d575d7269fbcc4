"""Refusing by default must not cost ordinary programs their verdict."""

import collections
import contextlib
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import hashlib
import inspect
import io
import itertools
import json
import logging
import math
import operator
import os
import pathlib
import platform
import pprint
import random
import re
import statistics
import sys
import textwrap
import threading
import time
import traceback
import types
import warnings
import weakref

import pytest
from programs import X, assert_quiet, small_model
from stack import keras, np, tf


@dataclasses.dataclass
class Config:
    rate: float = 0.5
    sizes: tuple = (1, 2)
    log_file: object = sys.stderr

    @functools.cached_property
    def total(self):
        return sum(self.sizes)


class Mode(enum.Enum):
    TRAIN = 1


@contextlib.contextmanager
def scope(name):
    with tf.name_scope(name):
        yield


def in_contexts():
    with scope("a"), np.errstate(all="ignore"), contextlib.ExitStack() as stack, LOCK, warnings.catch_warnings():
        stack.enter_context(tf.device("CPU:0"))
        return 1


def position_table():
    table = np.zeros((4, 4))
    table[:, 0::2] = np.sin(np.arange(4)[:, None] / 10 ** np.arange(2))
    return np.linalg.norm(np.pad(np.tril(table), 1)) + np.einsum("ii", table) + np.percentile(table, 50)


def to_text():
    with io.StringIO() as text:
        json.dump({"a": 1}, text)
        pprint.pprint([1], text)
        return len(text.getvalue())


CONFIG, LOCK, LOCAL, TABLE = Config(), threading.RLock(), threading.local(), np.arange(6.0)
PATTERN, SETTINGS = re.compile("a+"), {"rate": 2, "workers": collections.deque([1]), "out": io.BytesIO()}
MODEL = small_model()
USES = {
    "dataclass": lambda: dataclasses.replace(CONFIG, rate=2).rate + Config().total + len(dataclasses.fields(CONFIG)),
    "containers": lambda: len(collections.Counter("aab").most_common()) + len(copy.deepcopy({"a": [1]})),
    "settings": lambda: SETTINGS.get("rate") + len(list(SETTINGS.items())) + getattr(CONFIG, "rate", 0),
    "functions": lambda: functools.reduce(operator.mul, itertools.chain([2], map(math.sqrt, [4]))),
    "numbers": lambda: float(fractions.Fraction(1, 2)) + float(decimal.Decimal("1")) + statistics.mean([1, 2]),
    "text": lambda: len(PATTERN.findall("aa")) + len(textwrap.dedent(re.sub("b", "", "ab"))) + to_text(),
    "hash": lambda: int(hashlib.md5(b"a").hexdigest()[:2], 16),
    "contexts": in_contexts,
    "numpy": lambda: position_table() + TABLE.reshape(2, 3).T.sum() + np.cumsum(TABLE)[-1] + np.finfo("f4").eps,
    "seeded": lambda: np.random.default_rng(0).normal() + random.Random(0).random() + np.random.RandomState(0).rand(),
    "system": lambda: (
        len(os.environ.get("NONE", "")) + os.path.exists("/") + pathlib.Path(__file__).resolve().is_file()
    ),
    "platform": lambda: len(platform.machine()) + (os.cpu_count() > 0) + len(threading.current_thread().name),
    "clock": lambda: print(time.time(), datetime.datetime.now().strftime("%Y"), flush=True) or sys.stdout.flush() or 1,
    "logging": lambda: logging.getLogger("job").info("%s", CONFIG) or tf.get_logger().debug("a") or 1,
    "looking": lambda: len(inspect.signature(scope).parameters) + bool(traceback.format_stack(limit=1)) + Mode(1).value,
    "objects": lambda: types.SimpleNamespace(a=1).a + getattr(LOCAL, "a", 1) + len(weakref.WeakKeyDictionary()),
    "devices": lambda: len(tf.config.list_physical_devices("CPU")) + tf.distribute.get_strategy().num_replicas_in_sync,
    "keras": lambda: len(MODEL.get_config()) + MODEL.count_params() + len(keras.backend.floatx()),
    "structures": lambda: (
        len([leaf.dtype for leaf in tf.nest.flatten({"a": X})]) + len(list(zip(MODEL.layers, X.shape)))
    ),
}


@pytest.mark.parametrize("use", USES)
def test_it_keeps_the_verdict(use):
    step = tf.function(lambda x: x * float(USES[use]()), autograph=False)
    report = assert_quiet(lambda: (step(X), step(X)))
    assert not report.unchecked, str(report)
