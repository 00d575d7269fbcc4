"""The interpreters of `tf.lite` and of `ai_edge_litert`. Imports neither: it looks at what the user has imported."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Optional, Union

import numpy as np

from tftrace._compat.patching import Args, Kwargs

# An `Interpreter` or a `SignatureRunner` of either package.
Interpreter = Any
Runner = Any
# The bytes of a model, or the path of its file.
Model = Union[bytes, str]

SEPARATE_MODULE = "ai_edge_litert.interpreter"
MODULES = ("tensorflow.lite.python.interpreter", SEPARATE_MODULE)
_TARGETS = (
    ("new", "Interpreter", "__init__"),
    ("invoke", "Interpreter", "invoke"),
    ("signature", "SignatureRunner", "__call__"),
)
_MAPPED_FILES = Path("/proc/self/maps")


class LiteTensor(NamedTuple):
    """A tensor of a model. Where it is quantized, a stored number stands for `(number - zero_point) * scale`."""

    number: int
    name: str
    # One for each slice along `axis`, or one for all, or none.
    scales: np.ndarray
    zero_points: np.ndarray
    axis: int
    size: int

    @property
    def step(self) -> float:
        return float(np.sqrt(np.mean(np.square(self.scales, dtype=np.float64)))) if self.scales.size else 0.0

    def real_values(self, stored: np.ndarray) -> np.ndarray:
        if not self.scales.size:
            return stored
        shape = [-1 if axis == min(self.axis, stored.ndim - 1) else 1 for axis in range(stored.ndim)]
        return (stored.astype(np.float32) - self.zero_points.reshape(shape)) * self.scales.reshape(shape)


class LiteOp(NamedTuple):
    """An op of a model, with the numbers of its tensors."""

    type: str
    inputs: list[int]
    outputs: list[int]


def targets(module: str) -> Iterator[tuple[str, type, str]]:
    """The role, class and name of each method that is patched. Empty while the module is not loaded."""
    for role, class_name, method in _TARGETS:
        owner = getattr(sys.modules.get(module), class_name, None)
        if owner is not None and method in vars(owner):
            yield role, owner, method


def tensor_of(details: dict[str, Any]) -> LiteTensor:
    grid = details["quantization_parameters"]
    size = int(np.prod(details["shape"], dtype=np.int64))
    return LiteTensor(
        details["index"], details["name"], grid["scales"], grid["zero_points"], grid["quantized_dimension"], size
    )


def ops_of(interpreter: Interpreter) -> list[LiteOp]:
    return [
        LiteOp(op["op_name"], [number for number in op["inputs"].tolist() if number >= 0], op["outputs"].tolist())
        for op in interpreter._get_ops_details()
    ]


def interpreter_of(runner: Runner) -> Interpreter:
    return runner._interpreter


def runs_main_graph(runner: Runner) -> bool:
    return not runner._subgraph_index


def path_argument(args: Args, kwargs: Kwargs) -> Optional[str]:
    path = args[0] if args else kwargs.get("model_path")
    return os.path.abspath(path) if isinstance(path, (str, os.PathLike)) else None


def model_of(interpreter: Interpreter) -> Optional[Model]:
    """An interpreter forgets the path that it was given. On Linux, the address of a constant leads to the file."""
    content = vars(interpreter).get("_model_content")
    if content or not _MAPPED_FILES.exists():
        return content
    ops = ops_of(interpreter)
    computed = {number for op in ops for number in op.outputs}
    computed.update(details["index"] for details in interpreter.get_input_details())
    for number in (number for op in ops for number in op.inputs if number not in computed):
        address = interpreter.tensor(number)().ctypes.data
        for line in _MAPPED_FILES.read_text(errors="surrogateescape").splitlines():
            span, *_, path = line.split(maxsplit=5)
            start, stop = (int(end, 16) for end in span.split("-"))
            if start <= address < stop and os.path.isfile(path):
                return path
    return None


def open_for_inspection(like: Interpreter, model: Model) -> Interpreter:
    """A private interpreter that keeps every tensor. Delegates are off, since they hide theirs."""
    name = next(base.__module__ for base in type(like).__mro__ if base.__module__ in MODULES)
    module = sys.modules[name]
    return module.Interpreter(
        **{"model_path" if isinstance(model, str) else "model_content": model},
        experimental_op_resolver_type=module.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
