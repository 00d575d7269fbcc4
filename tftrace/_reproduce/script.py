"""Puts a script together, from a snippet or in a fixed form, and runs it in a fresh process."""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, Optional

import numpy as np
import tensorflow as tf

from tftrace._child import environment, last_line
from tftrace._compat import python_calls
from tftrace._log import causes
from tftrace._log.disk.call_file import Compilers
from tftrace._log.events import Location
from tftrace._reproduce import source
from tftrace._reproduce.symptoms import Compiled, ending_check
from tftrace._version import __version__

MOST_LINES = 60
_SECONDS_TO_RUN = 180
# It chooses other kernels on a CPU.
_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
# Exits with 10, plus 2 if the script exits with 1 as it is, plus 1 if it does so with every function run eagerly.
_RUN_BOTH_WAYS = """
import runpy, sys
sys.modules["tftrace"] = None
import tensorflow as tf
statuses = []
for eagerly in (False, True):
    tf.config.run_functions_eagerly(eagerly)
    try:
        runpy.run_path("script.py", run_name="__main__")
    except SystemExit as ending:
        statuses.append(ending.code)
sys.exit(10 + 2 * statuses[0] + statuses[1])
"""
_MADE_UP = "The inputs are made up."
_COMPARE = """
eager = {0}
graph = {1}
print("eager:", eager)
print("graph:", graph)
raise SystemExit(0 if np.array_equal(eager, graph) else 1)"""
_DISCARDED_WRITE = """\
def compute(x):
    array = tf.TensorArray(tf.float32, size=2, element_shape=[])
    array = array.write(0, x)
    array.write(1, x)  # The array that this returns is thrown away.
    return array.stack()

"""
_STATELESS_PYTHON = """\
def compute(x, calls):
    tf.numpy_function(lambda value: calls.append(value) or value, [x], tf.float32, stateful=False)
    return x + 1.0


def python_calls(wrap):
    calls = []
    wrap(lambda x: compute(x, calls))(tf.constant(1.0))
    return f"the Python function ran {len(calls)} times"

"""
_PYTHON_UNDER_XLA = """\
def compute(x):
    return tf.{0}(lambda value: value, [x], tf.float32)


inputs = [tf.constant(1.0)]
"""


class NoScript(Exception):
    """Says why a finding cannot become a script."""


class ScriptBody(NamedTuple):
    """The part of a script that is particular to its fault."""

    title: str
    code: str
    # A sentence on where the inputs come from.
    provenance: str
    # It exits with 0 under `run_functions_eagerly`.
    needs_a_graph: bool


def text_of(body: ScriptBody, location: Optional[Location], settings: Compilers) -> str:
    """Puts a whole script together.

    The user's text comes after the second line, above which a comment could name an encoding.
    """
    versions = f"TensorFlow {tf.__version__}, NumPy {np.__version__}, Python {platform.python_version()}"
    device = "a GPU" if tf.config.list_physical_devices("GPU") else "a CPU"
    machine = f"{platform.system()} {platform.machine()} with {device}"
    notes = [
        f"{body.title} Exits with 1 while that is so.",
        f"Seen with {versions}, on {machine}; cut down by tftrace {__version__}.",
    ]
    if _ONEDNN in os.environ:
        notes.append(f"{_ONEDNN} was {os.environ[_ONEDNN]}.")
    if location is not None:
        notes.append(
            f"From {PureWindowsPath(location.file).name}, line {location.line}: {location.source[:100]}".rstrip(": ")
        )
    lines = [*map(source.comment, [*notes, body.provenance]), "import numpy as np", "import tensorflow as tf"]
    if settings.grappler:
        options = ", ".join(f"{source.literal(name)}: {source.literal(on)}" for name, on in settings.grappler.items())
        lines += ["", f"tf.config.optimizer.set_experimental_options({{{options}}})"]
    if not settings.tensor_float_32:
        lines += ["", "tf.config.experimental.enable_tensor_float_32_execution(False)"]
    return "\n".join([*lines, "", "", body.code, ""])


def check_in_fresh_process(text: str, needs_a_graph: bool) -> None:
    """Runs the script in a new process without tftrace, and raises NoScript unless it shows the fault."""
    with tempfile.TemporaryDirectory(prefix="tftrace-") as folder:
        Path(folder, "script.py").write_text(text, encoding="ascii")
        command = [sys.executable, "-c", _RUN_BOTH_WAYS]
        try:
            done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, timeout=_SECONDS_TO_RUN)
        except subprocess.TimeoutExpired:
            raise NoScript(f"the script that was made did not end within {_SECONDS_TO_RUN} seconds") from None
    if done.returncode not in range(10, 14):
        raise NoScript(f"the script that was made fails in a fresh process: {last_line(done.stderr)}")
    if done.returncode != (12 if needs_a_graph else 13):
        raise NoScript("the script that was made does not show the fault in a fresh process")


def fixed_form(cause: causes.Cause) -> Optional[ScriptBody]:
    """Returns the script for a fault that lies in how a call is written.

    Such a script needs nothing of the user's graph or data.
    """
    if isinstance(cause, causes.DiscardedWrite):
        calls = "compute(tf.constant(1.0)).numpy()", "tf.function(compute)(tf.constant(1.0)).numpy()"
        title = "A graph leaves out a write to a TensorArray whose result is not kept."
        return ScriptBody(title, _DISCARDED_WRITE + _COMPARE.format(*calls), _MADE_UP, True)
    if isinstance(cause, causes.PrunedPython):
        calls = "python_calls(lambda function: function)", "python_calls(tf.function)"
        title = "A graph leaves out a stateless Python call whose result is not used."
        return ScriptBody(title, _STATELESS_PYTHON + _COMPARE.format(*calls), _MADE_UP, True)
    if isinstance(cause, causes.XlaRaises) and cause.op in python_calls.OPS:
        code = _PYTHON_UNDER_XLA.format("py_function" if cause.op == "EagerPyFunc" else "numpy_function")
        return ScriptBody(
            "A call of Python runs eagerly, and raises under XLA.",
            code + ending_check(Compiled(xla=True)),
            _MADE_UP,
            True,
        )
    return None
