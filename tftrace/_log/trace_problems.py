"""Sorts TensorFlow's tracing errors. This happens when one is recorded, since `omit` may leave its message out."""

import enum
import re
from typing import Optional


class TraceProblem(enum.Enum):
    """Says what an error that was raised while tracing is about."""

    READS_VALUE = "reads-value"
    ITERATES = "iterates"
    BRANCHES = "branches"
    LEAKED_TENSOR = "leaked-tensor"
    CREATES_VARIABLES = "creates-variables"
    UNEVEN_PATHS = "uneven-paths"
    LOOP_VARIABLE_CHANGES = "loop-variable-changes"
    SIGNATURE = "signature"
    PYTHON_LOOP = "python-loop"
    RECURSION = "recursion"
    MODIFIES_ARGUMENT = "modifies-argument"
    UNKNOWN_SIZE = "unknown-size"
    NEEDS_PYTHON_VALUE = "needs-python-value"
    NUMPY_DTYPE = "numpy-dtype"
    NOT_A_TENSOR = "not-a-tensor"


# TensorFlow has few error types, so the message has to tell. The first pattern that fits wins.
_PATTERNS = {
    TraceProblem.READS_VALUE: r"no attribute '_?numpy'|to a numpy array|numpy\(\) is only available",
    TraceProblem.ITERATES: r"[Ii]terating over a symbolic|Cannot iterate over",
    TraceProblem.BRANCHES: r"as a Python `?bool",
    TraceProblem.LEAKED_TENSOR: r"out of scope|InaccessibleTensorError",
    TraceProblem.CREATES_VARIABLES: r"singleton tf.Variables|variables on a non-first call",
    TraceProblem.UNEVEN_PATHS: r"must also (be initialized|have a return)|must be defined before the loop"
    r"|must have the same .* in the main and|is None at the end of",
    TraceProblem.LOOP_VARIABLE_CHANGES: r"shape invariant|after one iteration|does not conform with",
    TraceProblem.SIGNATURE: r"[Bb]inding inputs|input_signature|Can not cast",
    TraceProblem.PYTHON_LOOP: r"started as non-Tensor|break.* in a Python|not supported in Python for",
    TraceProblem.RECURSION: r"maximum recursion depth",
    TraceProblem.MODIFIES_ARGUMENT: r"should not modify",
    TraceProblem.NOT_A_TENSOR: r"must return zero or more Tensors|Could not generate a generic TraceType",
    TraceProblem.UNKNOWN_SIZE: r"NoneType|None values|unknown rank|unknown TensorShape|[Uu]nknown shape|with None"
    r"|len is not well defined|contains no shape",
    TraceProblem.NEEDS_PYTHON_VALUE: r"SymbolicTensor|'Tensor' object|not 'Tensor'|not Tensor|is unhashable",
    TraceProblem.NUMPY_DTYPE: r"does not match type|expected to be a \w+ tensor|same dtype",
}
# Eager code cannot have these, whatever else is wrong with it.
GRAPH_ONLY = frozenset(
    {
        TraceProblem.READS_VALUE,
        TraceProblem.ITERATES,
        TraceProblem.BRANCHES,
        TraceProblem.LEAKED_TENSOR,
        TraceProblem.CREATES_VARIABLES,
        TraceProblem.UNEVEN_PATHS,
        TraceProblem.LOOP_VARIABLE_CHANGES,
    }
)
_FRAMING = ("in user code", "Exception encountered when", "•")


def problem_of(error_type: str, message: str) -> Optional[TraceProblem]:
    """Returns what an error is about, or None if no pattern fits it."""
    text = f"{error_type} {gist(message)}"
    return next((problem for problem, pattern in _PATTERNS.items() if re.search(pattern, text)), None)


def gist(message: str) -> str:
    """Returns an error's own words, without the stack that AutoGraph puts before them or what Keras adds after."""
    lines = [line.strip() for line in re.sub(r"\x1b\[\d+m", "", message).splitlines()]
    # A frame of the stack takes two lines.
    stack = {index + offset for index, line in enumerate(lines) if line.startswith('File "') for offset in (0, 1)}
    kept = [line for index, line in enumerate(lines) if line and index not in stack]
    own = [line for line in kept if not any(words in line for words in _FRAMING)]
    return re.sub(r"^\w+Error: ", "", without_keras_arguments(" ".join(own))).strip()


def without_keras_arguments(message: str) -> str:
    """Cuts off the arguments of the layer's call, which Keras adds to an error from inside it."""
    return re.split(r"(?:Call a|A)rguments received by", message)[0]
