"""The interpreters of `tf.lite` and of `ai_edge_litert`. Imports neither: it looks at what the user has imported."""

import importlib
import importlib.util
import os
import struct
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
COMPILED_MODULE = "ai_edge_litert.compiled_model"
MODULES = ("tensorflow.lite.python.interpreter", SEPARATE_MODULE, COMPILED_MODULE)
_TARGETS = (
    ("new", "Interpreter", "__init__"),
    ("invoke", "Interpreter", "invoke"),
    ("signature", "SignatureRunner", "__call__"),
    ("compiled", "CompiledModel", "run_by_index"),
    ("compiled", "CompiledModel", "run_by_name"),
)
_SCHEMAS = {MODULES[0]: "tensorflow.lite.python.schema_py_generated", MODULES[1]: "ai_edge_litert.schema_py_generated"}
# Where the table of a subgraph notes its list of outputs, and how far a flatbuffer can point.
_OUTPUTS_FIELD, _LONGEST_FLATBUFFER = 8, 2**31 - 1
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
    # NumPy's letter for its type: "S" for text, and "O" for a resource or a variant.
    kind: str

    @property
    def holds_numbers(self) -> bool:
        """The interpreter takes the bytes of any other tensor for text, and can crash on them."""
        return self.kind in "biuf"

    @property
    def step(self) -> float:
        return float(np.sqrt(np.mean(np.square(self.scales, dtype=np.float64)))) if self.scales.size else 0.0

    def real_values(self, stored: np.ndarray) -> np.ndarray:
        if not self.scales.size:
            return stored
        shape = [-1 if axis == min(self.axis, stored.ndim - 1) else 1 for axis in range(stored.ndim)]
        return (stored.astype(np.float32) - self.zero_points.reshape(shape)) * self.scales.reshape(shape)


# For a tensor of which only the values are known.
PLAIN = LiteTensor(0, "", np.empty(0), np.empty(0), 0, 0, "f")


class LiteOp(NamedTuple):
    """An op of a model, with the numbers of its tensors."""

    type: str
    inputs: list[int]
    outputs: list[int]


def targets(module: str) -> Iterator[tuple[str, type, str]]:
    """The role, class and name of each method that is patched. Empty while the module is not loaded."""
    for role, class_name, method in _TARGETS:
        owner = getattr(sys.modules.get(module), class_name, None)
        if owner is not None and owner.__module__ == module and method in vars(owner):
            yield role, owner, method


def tensor_of(details: dict[str, Any]) -> LiteTensor:
    grid = details["quantization_parameters"]
    size = int(np.prod(details["shape"], dtype=np.int64))
    kind, axis = np.dtype(details["dtype"]).kind, grid["quantized_dimension"]
    return LiteTensor(details["index"], details["name"], grid["scales"], grid["zero_points"], axis, size, kind)


def ops_of(interpreter: Interpreter) -> list[LiteOp]:
    return [
        LiteOp(op["op_name"], [number for number in op["inputs"].tolist() if number >= 0], op["outputs"].tolist())
        for op in interpreter._get_ops_details()
    ]


def interpreter_of(runner: Runner) -> Interpreter:
    return runner._interpreter


def runs_main_graph(runner: Runner) -> bool:
    return not runner._subgraph_index


def signature_of(runner: Runner) -> str:
    return str(runner._signature_key)


def signature_names(interpreter: Interpreter, side: str) -> dict[int, str]:
    """What the signature calls each of the main graph's "inputs" or "outputs", by the tensor's number."""
    first: dict[str, dict[str, int]] = next(iter(interpreter._get_full_signature_list().values()), {})
    return {number: name for name, number in first.get(side, {}).items()}


def compiled_call(model: Interpreter, args: Args, kwargs: Kwargs) -> tuple[str, list[dict[str, np.ndarray]]]:
    """The signature that a `CompiledModel` has just run, and what its input and output buffers hold, by name."""
    which, *buffers = (*args, *kwargs.values())
    if not isinstance(which, str):
        signature = model.get_signature_by_index(which)
        which, buffers = (
            signature["key"],
            [dict(zip(signature[side], each)) for side, each in zip(("inputs", "outputs"), buffers)],
        )
    return which, [{name: _contents(buffer) for name, buffer in each.items()} for each in buffers]


def _contents(buffer: Any) -> np.ndarray:
    details = buffer.get_tensor_details()
    return buffer.read(int(np.prod(details["shape"])), np.dtype(details["dtype"]).type).reshape(details["shape"])


def has_variable_tensors(module_name: str, model: Model) -> bool:
    content = Path(model).read_bytes() if isinstance(model, str) else model
    graph = importlib.import_module(_SCHEMAS[module_name]).Model.GetRootAs(content).Subgraphs(0)
    return any(graph.Tensors(index).IsVariable() for index in range(graph.TensorsLength()))


def path_argument(args: Args, kwargs: Kwargs) -> Optional[str]:
    path = args[0] if args else kwargs.get("model_path")
    return os.path.abspath(path) if isinstance(path, (str, os.PathLike)) else None


def model_of(interpreter: Interpreter) -> Optional[Model]:
    """The bytes or the file of an interpreter's model.

    An interpreter forgets the path that it was given. On Linux, the address of a constant leads to the file.
    """
    content = vars(interpreter).get("_model_content")
    if content or not _MAPPED_FILES.exists():
        return content
    ops = ops_of(interpreter)
    computed = {number for op in ops for number in op.outputs}
    computed.update(details["index"] for details in interpreter.get_input_details())
    numeric = {tensor.number for tensor in map(tensor_of, interpreter.get_tensor_details()) if tensor.holds_numbers}
    for number in sorted({number for op in ops for number in op.inputs if number in numeric} - computed):
        address = interpreter.tensor(number)().ctypes.data
        for line in _MAPPED_FILES.read_text(errors="surrogateescape").splitlines():
            span, *_, path = line.split(maxsplit=5)
            start, stop = (int(end, 16) for end in span.split("-"))
            if start <= address < stop and os.path.isfile(path):
                return path
    return None


def module_of(interpreter: Interpreter) -> str:
    return next(base.__module__ for base in type(interpreter).__mro__ if base.__module__ in MODULES)


def open_for_inspection(module_name: str, model: Model) -> Optional[Interpreter]:
    """Opens, in a child process, an interpreter that keeps every tensor. Delegates are off, since they hide theirs.

    None for a model with a Flex op or another custom one, which could write a file or reach a server.
    """
    if "tensorflow" not in sys.modules and module_name != SEPARATE_MODULE:
        # The package's own `__init__` takes seconds, and the interpreter needs nothing of it.
        spec = importlib.util.find_spec("tensorflow")
        assert spec is not None
        sys.modules["tensorflow"] = importlib.util.module_from_spec(spec)
    module, schema = importlib.import_module(module_name), importlib.import_module(_SCHEMAS[module_name])
    content = Path(model).read_bytes() if isinstance(model, str) else model
    parsed = schema.Model.GetRootAs(content)
    if any(parsed.OperatorCodes(index).CustomCode() for index in range(parsed.OperatorCodesLength())):
        return None
    return module.Interpreter(
        model_content=_with_every_result_as_an_output(content, parsed.Subgraphs(0)),
        experimental_op_resolver_type=module.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )


def _with_every_result_as_an_output(content: bytes, graph: Any) -> bytes:
    """Gives a model's main graph a new list of outputs, at the end of its bytes.

    Even if told to preserve all tensors, TensorFlow 2.15 lets an op like ADD write over any input but an output.
    """
    results = [graph.Outputs(index) for index in range(graph.OutputsLength())]
    for op in map(graph.Operators, range(graph.OperatorsLength())):
        results += map(op.Outputs, range(op.OutputsLength()))
    results = list(dict.fromkeys(results))
    padding = bytes(-len(content) % 4)
    listed = struct.pack(f"<I{len(results)}i", len(results), *results)
    start = len(content) + len(padding)
    if not graph.OutputsLength() or start + len(listed) > _LONGEST_FLATBUFFER:
        return content
    field = graph._tab.Pos + graph._tab.Offset(_OUTPUTS_FIELD)
    whole = memoryview(content)
    return b"".join([whole[:field], struct.pack("<I", start - field), whole[field + 4 :], padding, listed])
