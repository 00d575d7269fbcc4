"""Writes small TensorFlow programs from a seed, with or without a planted fault.

A program combines where its state lives, how the traced code reaches it, how it is run, and what happens to it.
It defines `run()`, which returns numbers. The lines at which a fault may be reported end in `# here`.
"""

import random
import textwrap
from dataclasses import dataclass

# name -> (set-up code, the expression that reads and assigns the value, a declaration needed to assign it)
HOMES = {
    "global": ("VALUE = 1.0", "VALUE", "global VALUE"),
    "closure": ("", "value", "nonlocal value"),
    "nested attribute": ("config = SimpleNamespace(loss=SimpleNamespace(value=1.0))", "config.loss.value", ""),
    "slots": ("class Slim:\n    __slots__ = ('value',)\nslim = Slim()\nslim.value = 1.0", "slim.value", ""),
    "dataclass": ("@dataclass\nclass Config:\n    value: float = 1.0\nconfig = Config()", "config.value", ""),
    "property": (
        "class Box:\n    _value = 1.0\n    @property\n    def value(self):\n        return self._value  # here\n"
        "    @value.setter\n    def value(self, new):\n        self._value = new  # here\nbox = Box()",
        "box.value",
        "",
    ),
    "dict item": ("table = {'a1': 1.0, 'b': 5.0}\nprefix = 'a'", "table[prefix + '1']", ""),
    "list item": ("items = [5.0, 1.0]\nindex = 1", "items[index]", ""),
    "class attribute": ("class Defaults:\n    value = 1.0", "Defaults.value", ""),
    "default argument": ("def cell(held=[1.0]):\n    return held", "cell()[0]", ""),
    "module attribute": ("settings = ModuleType('settings')\nsettings.value = 1.0", "settings.value", ""),
    "thread-local": ("scope = threading.local()\nscope.value = 1.0", "scope.value", ""),
    "array": ("weights = np.ones(3, 'float32')", "weights[1]", ""),
}
# Each defines `apply(x)` around {body}, the statements that compute `y` from `x`.
REACHES = {
    "helper": "def helper(x):\n{body}\n    return y\ndef apply(x):\n    return helper(x)",
    "lambda": "def helper(x):\n{body}\n    return y\napply = lambda x: (lambda z: helper(z))(x)",
    "nested def": "def apply(z):\n    def inner(x):\n{deep}\n        return y\n    return inner(z)",
    "comprehension": "def helper(x):\n{body}\n    return y\ndef apply(x):\n    return [helper(z) for z in [x]][0]",
    "decorator": (
        "def logged(function):\n    @functools.wraps(function)\n    def wrapper(*args):\n        "
        "return function(*args)\n"
        "    return wrapper\n@logged\ndef apply(x):\n{body}\n    return y"
    ),
    "partial": "def helper(unused, x):\n{body}\n    return y\napply = functools.partial(helper, None)",
    "inherited method": (
        "class Base:\n    def apply(self, x):\n{deep}\n        return y\nclass Child(Base):\n    "
        "pass\napply = Child().apply"
    ),
    "layer": (
        "class Scale(keras.layers.Layer):\n    def call(self, x):\n{deep}\n        return y\n"
        "    def compute_output_shape(self, shape):\n        return shape\napply = Scale()"
    ),
    "loss": (
        "class Scaled(keras.losses.Loss):\n    def call(self, unused, x):\n{deep}\n        return y\n"
        "scaled = Scaled()\napply = lambda x: x * scaled(x, x)"
    ),
}
_LOOP = """
weight = tf.Variable(0.5)
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square({call}(x * weight) - 1))
    weight.assign_sub(0.001 * tape.gradient(loss, weight))
    return loss
step = tf.function(step{options})
results = []
for epoch in range(3):
    results += [float(step(tf.constant([[1.0], [2.0]]) + n)) for n in range(2)]
    between()
return results + [snapshot()]"""
RUNNERS = {
    "loop": _LOOP.format(call="apply", options=""),
    "nested function": "inner = tf.function(lambda x: apply(x))" + _LOOP.format(call="inner", options=""),
    "autograph=False": _LOOP.format(call="apply", options=", autograph=False"),
    "XLA": _LOOP.format(call="apply", options=", jit_compile=True"),
    "fit with a callback": """
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer='ones')])
loss = lambda y, prediction: tf.square(apply(prediction) - y)
model.compile(keras.optimizers.SGD(0.001), loss, run_eagerly=tf.config.functions_run_eagerly())
callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: between())
x = np.arange(4, dtype='float32')[:, None]
history = model.fit(x, x + 1, batch_size=2, epochs=3, shuffle=False, verbose=0, callbacks=[callback])
return history.history['loss'] + [snapshot()]""",
}
# name -> (kind, the traced statements, what happens between epochs)
PLOTS = {
    "changed": ("stale-state", "y = x * {value}  # here", "{value} = {value} + 0.5  # here"),
    "threshold": ("stale-state", "y = x * 2.0 if {value} > 1.7 else x  # here", "{value} = {value} + 0.5  # here"),
    "counted": ("lost-side-effect", "{declare}\n{value} += 0.25  # here\ny = x", "pass"),
    "drawn": ("frozen-value", "y = x * ({value} + np.random.rand())  # here", "pass"),
    "mode": ("mode-dependent-path", "y = x * {value}\nif tf.executing_eagerly():  # here\n    y = y + 0.5", "pass"),
    "constant": (None, "y = x * {value}", "pass"),
    "set to the same": (None, "y = x * {value}", "{value} = {value} + 0.0"),
    "below threshold": (None, "y = x * 2.0 if {value} > 9.0 else x", "{value} = {value} + 0.5"),
    "only printed": (None, "print({value})\ny = x", "{value} = {value} + 0.5"),
    "scratch list": (None, "parts = []\nparts.append(x * {value})\ny = parts[0]", "pass"),
}
_HEAD = """import functools
import threading
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
import numpy as np
import tensorflow as tf
keras = tf.keras
"""


@dataclass(frozen=True)
class Program:
    name: str
    # The kind that must come first in the report; None for a correct program.
    kind: object
    source: str


def generate(seed):
    choose = random.Random(seed).choice
    home, reach, runner, plot = (choose(list(table)) for table in (HOMES, REACHES, RUNNERS, PLOTS))
    set_up, value, declare = HOMES[home]
    kind, body, between = PLOTS[plot]
    body, between = (text.format(value=value, declare=declare) for text in (body, between))
    indent = textwrap.indent
    parts = [
        "np.random.seed(0)\nvalue = 1.0",
        REACHES[reach].format(body=indent(body, " " * 4), deep=indent(body, " " * 8)),
        f"def between():\n    {declare}\n    {between}",
        f"def snapshot():\n    return float({value})",
        RUNNERS[runner],
    ]
    source = f"{_HEAD}{set_up}\ndef run():\n" + indent("\n".join(parts), " " * 4) + "\n"
    return Program(f"{seed}: {home}, {reach}, {runner}, {plot}", kind, source)


# Faults that the first few calls do not show.

_CALLS = 150
# Each runs `compute(x)` on the inputs 0, 1, 2 and so on, and `before(call)` ahead of each call and after the last.
_LONG_LOOP = """
step = tf.function(compute{options})
results = []
for call in range(CALLS):
    before(call)
    results.append(float(step(tf.constant([[float(call)]]))[0, 0]))
before(CALLS)
return results"""
LONG_RUNNERS = {
    "loop": _LONG_LOOP.format(options=""),
    "XLA": _LONG_LOOP.format(options=", jit_compile=True"),
    "fit": """
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer='ones')])
loss = lambda y, prediction: tf.abs(prediction) * compute(y)
model.compile(keras.optimizers.SGD(1e-6), loss, run_eagerly=tf.config.functions_run_eagerly())
results = []
callback = keras.callbacks.LambdaCallback(
    on_batch_begin=lambda call, logs: before(call), on_batch_end=lambda _, logs: results.append(float(logs['loss']))
)
y = np.arange(CALLS, dtype='float32')[:, None]
model.fit(np.ones_like(y), y, batch_size=1, shuffle=False, verbose=0, callbacks=[callback])
before(CALLS)
return results""",
}
# name -> (set-up code, what `compute` returns, the change)
HIDDEN_PLOTS = {
    "late": ("", "x * {value}", "{value} = 3.0"),
    "for some inputs": ("", "x * tf.where(x > CALLS - 5.0, {value}, 1.0)", "{value} = 3.0"),
    "one element": ("many = np.ones({size}, 'float32')", "x * tf.reduce_max(many)", "many[{element}] = 3.0"),
    "one item": ("many = [1.0] * {items}", "x * max(many)", "many[{element} % {items}] = 3.0"),
}


def generate_hidden(seed):
    """Half of these are correct: their change comes after the last call, or never."""
    draw = random.Random(seed)
    home, runner, plot = (draw.choice(list(table)) for table in (HOMES, LONG_RUNNERS, HIDDEN_PLOTS))
    set_up, value, declare = HOMES[home]
    size, items = draw.choice((10, 1000, 100_000)), draw.choice((10, 1000, 5000))
    when = draw.choice((draw.randrange(70, 140), draw.randrange(70, 140), _CALLS, None))
    filled = {"value": value, "size": size, "items": items, "element": draw.randrange(size)}
    own, result, change = (text.format(**filled) for text in HIDDEN_PLOTS[plot])
    parts = [
        f"CALLS, value = {_CALLS}, 1.0\n{own}",
        f"def compute(x):\n    return {result}  # here",
        f"def before(call):\n    {declare}\n    if call == {when}:\n        {change}  # here",
        LONG_RUNNERS[runner],
    ]
    source = f"{_HEAD}{set_up}\ndef run():\n" + textwrap.indent("\n".join(parts), " " * 4) + "\n"
    kind = "stale-state" if when not in (None, _CALLS) else None
    return Program(f"{seed}: {home}, {runner}, {plot} of {size} or {items}, at call {when}", kind, source)
