"""Explains generated programs that have outside effects and odd state, and stops the replay at random points.

python perf/effects.py [how many] [first seed]
"""

import contextlib
import copy
import faulthandler
import importlib.util
import random
import signal
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path
from unittest import mock

import tensorflow as tf
from effect_kit import ACTS, NAMES

import tftrace
from tftrace._compat import internals
from tftrace._replay.limits import Deadline

SECONDS_UNTIL_HUNG = 120
# How the program holds the thing, and the expression that gets it back.
ROUTES = {
    "global": ("", "thing"),
    "attribute": ("trainer.part = types.SimpleNamespace(thing=thing)", "trainer.part.thing"),
    "item": ("table = {'thing': thing, 'rate': 0.1}", "table['thing']"),
    "computed item": ("table, key = {'a': thing}, 'a'", "table.get(key)"),
    "function": ("def fetch(held=thing):\n    return held", "fetch()"),
    "closure": ("fetch = (lambda held: lambda: held)(thing)", "fetch()"),
    "property": ("type(trainer).held = property(lambda self: self.hidden)\ntrainer.hidden = thing", "trainer.held"),
}
# What surrounds the statement.
SETTINGS = {
    "bare": "{act}",
    "with a lock": "with lock:\n    x * 2\n    {act}",
    "between acquire and release": "lock.acquire()\nx * 2\n{act}\nlock.release()",
    "in finally": "try:\n    x * 2\n    {act}\nfinally:\n    {act}",
    "under a bare except": "try:\n    {act}\nexcept:\n    pass\n{act}",
}
PLACES = {
    "traced code": "act(loss)",
    "py_function": "tf.py_function(act, [loss], [])",
    "numpy_function": "tf.numpy_function(act, [loss], [])",
}
# What another thread does to state that the step reads, and an expression for how many times that has been done.
COMPANY = {
    "nothing": ("pass", "beats"),
    "appends to a list": ("rewards.append(1.0)", "len(rewards) - 2"),
    "counts in a global": ("global age; age += 1", "age"),
    "counts in an attribute": ("trainer.age += 1", "trainer.age"),
    "writes to an array": ("ages[1] += 1", "ages[1]"),
}
PROGRAM = """
import json, pickle, threading, types

class Trainer:
    beats = 0

trainer, lock, beats, shared = Trainer(), threading.Lock(), 0, {{"beats": 0, "gain": 2.0}}
weights = tf.Variable([1.0, 2.0])
rewards, ages, age, trainer.age = [1.0, 1.0], np.zeros(2), 0, 0
{holding}

def act(x):
{body}

@tf.function(autograph={autograph})
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(weights * x)) * shared["gain"]
        loss += 0 * float(np.mean(rewards[:2]) + np.sum(ages) + age + trainer.age)
        {call}
    weights.assign_sub(0.01 * tape.gradient(loss, weights))
    return loss

def beat():
    global beats
    beats += 1
    trainer.beats += 1
    shared["beats"] += 1
    {company}
"""


def source_of(act, route, setting, place, autograph, company):
    holding, expression = ROUTES[route]
    body = SETTINGS[setting].format(act=ACTS[act].statement.replace("THING", expression))
    parts = {"holding": holding, "call": PLACES[place], "autograph": autograph, "company": COMPANY[company][0]}
    return PROGRAM.format(body=textwrap.indent(body, "    "), **parts)


def _loaded(source, path, thing):
    path.write_text(source)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
    vars(module).update(NAMES, thing=thing)
    module.__spec__.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _stopping(how, after_checks):
    """Ends the time budget, or presses Ctrl-C, when the replay has asked so many times whether it should stop."""
    is_over, asked = Deadline.is_over, iter(range(sys.maxsize))

    def counted(deadline):
        if next(asked) == after_checks:
            if how == "Ctrl-C":
                signal.raise_signal(signal.SIGINT)
            else:
                deadline._end = 0
        return is_over(deadline)

    counted.__code__ = counted.__code__.replace(co_filename="<frozen clock>")
    with mock.patch.object(Deadline, "is_over", counted if how else is_over), contextlib.suppress(KeyboardInterrupt):
        yield


@contextlib.contextmanager
def _beside_a_thread(program, company, harms):
    """Another thread keeps count in the program's own state, and looks at its weights."""
    weights, done, counted = program.weights.numpy(), threading.Event(), []

    def watch():
        while not done.is_set():
            program.beat()
            counted.append((program.weights.numpy() == weights).all())
            time.sleep(0.002)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    counts = {program.beats, program.trainer.beats, program.shared["beats"], eval(COMPANY[company][1], vars(program))}
    if counts != {len(counted)} or not all(counted):
        harms.append("another thread noticed")


def _under_import(work, folder):
    """Calls the function from the top level of a module that is being imported."""
    path = Path(folder, "importing.py")
    path.write_text("result = work()")
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
    module.work = work
    module.__spec__.loader.exec_module(module)
    return module.result


def harms_of(
    act,
    route="global",
    setting="bare",
    place="traced code",
    autograph=True,
    stop=None,
    after_checks=0,
    company="nothing",
    is_imported=False,
):
    """What explaining did to the program. Empty if nothing."""
    harms, report = [], None
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as closing:
        (outside := Path(folder, "outside")).mkdir()
        thing = ACTS[act].make(outside, closing)
        source = source_of(act, route, setting, place, autograph, company)
        program = _loaded(source, Path(folder, "program.py"), thing.value)
        with tftrace.record(strict=True) as log:
            for _ in range(2):
                program.step(tf.ones(2))
        thing.after_tracing()
        before = copy.deepcopy(thing.look())
        with _beside_a_thread(program, company, harms), _stopping(stop, after_checks):
            report = _under_import(log.explain_divergence, folder) if is_imported else log.explain_divergence()
        if thing.look() != before:
            harms.append("its effect was repeated, or its state changed")
        if program.lock.locked() or internals.under_tape():
            harms.append("a lock or a tape was left open")
    if stop is not None or company != "nothing":
        return harms
    if any("is not as it was" in gap.reason for gap in report.unchecked):
        harms.append(f"it reports a residue: {report}")
    if place != "traced code" and report.verdict != "agree":
        harms.append(f"a correct program got: {report}")
    if ACTS[act].is_state and any("stopped" in gap.reason for gap in report.unchecked):
        harms.append(f"state that can be put back stopped the replay: {report}")
    return harms


def choices_for(seed):
    chance = random.Random(seed)
    return {
        "act": list(ACTS)[seed % len(ACTS)],
        "route": chance.choice(list(ROUTES)),
        "setting": chance.choice(list(SETTINGS)),
        "place": chance.choices(list(PLACES), (4, 1, 1))[0],
        "autograph": chance.random() < 0.5,
        "stop": chance.choice([None, None, "time", "Ctrl-C"]),
        "after_checks": int(2 ** chance.uniform(2, 7)),
        "company": chance.choices(list(COMPANY), (12, 1, 1, 1, 1))[0],
        "is_imported": chance.random() < 0.25,
    }


def main(count=800, first=0):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    harmed = 0
    for seed in range(first, first + count):
        faulthandler.dump_traceback_later(SECONDS_UNTIL_HUNG, exit=True, file=sys.__stderr__)
        if harms := harms_of(**choices_for(seed)):
            harmed += 1
            print(seed, choices_for(seed), *harms, sep="\n  ", flush=True)
    print(f"{harmed} of {count} programs were harmed")
    return bool(harmed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
