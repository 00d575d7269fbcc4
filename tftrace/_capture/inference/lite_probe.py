"""Runs a TFLite model again in a child process, and samples each tensor with the grid that it is quantized to.

This module does not import TensorFlow, so that the process starts quickly.
"""

import math
from typing import NamedTuple, Optional

import numpy as np

from tftrace._compat import lite
from tftrace._compat.lite import Interpreter, LiteOp, LiteTensor, Model
from tftrace._log import sketches
from tftrace._log.inference import Activation, Constant, Grid, Role

_BYTES_PER_VALUE = 4
# Delegates round in their own way, and in a quantized model that grows from layer to layer.
_FAITHFUL, _FAITHFUL_QUANTIZED = 0.01, 0.5
_SHAPE_OPS = ("SHAPE", "RANK", "ZEROS_LIKE")
# These reach the ends of their grids by design.
_BOUNDED_OPS = ("LOGISTIC", "TANH", "SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION")
_RELU_6 = 6.0


class Filled(NamedTuple):
    """A tensor with the numbers that it stores."""

    tensor: LiteTensor
    stored: np.ndarray
    # For an input or an output, what the signature calls it.
    name: str = ""


class Request(NamedTuple):
    """One call of the user's interpreter, and how much of it to sample."""

    module: str
    model: Model
    inputs: list[Filled]
    outputs: list[Filled]
    rows: int
    sampled_rows: int
    room_bytes: int


class LiteTensors(NamedTuple):
    """What the model computed, or why that is not known."""

    activations: tuple[Activation, ...] = ()
    # Those of the model's constants.
    dtypes: frozenset[str] = frozenset()
    obstacle: str = ""
    keeps_state: bool = False


def look_inside(request: Request) -> LiteTensors:
    try:
        private = lite.open_for_inspection(request.module, request.model)
        if private is None:
            return LiteTensors(obstacle="it has a Flex or custom op, which is never run a second time")
        if not _run(private, request.inputs, request.room_bytes):
            return LiteTensors(obstacle="their outputs do not fit the memory budget")
    except (ValueError, RuntimeError, OSError):
        return LiteTensors(obstacle="it needs a delegate, or its file is gone")
    if not _gives(private, request.outputs):
        return LiteTensors(obstacle="a fresh interpreter gives other outputs, as with a stateful model")
    with np.errstate(all="ignore"):
        return _read_all(private, request)._replace(
            keeps_state=lite.has_variable_tensors(request.module, request.model)
        )


def _run(private: Interpreter, inputs: list[Filled], room: int) -> bool:
    """Runs the private interpreter, unless its tensors would take more than `room` bytes. Returns whether it ran."""
    declared = {details["index"]: lite.tensor_of(details).size for details in private.get_input_details()}
    growth = max(stored.size / max(declared[tensor.number], 1) for tensor, stored, _ in inputs)
    sizes = {details["index"]: lite.tensor_of(details).size for details in private.get_tensor_details()}
    computed = sum(sizes.get(number, 0) for op in lite.ops_of(private) for number in op.outputs)
    if _BYTES_PER_VALUE * (sum(sizes.values()) + computed * (growth - 1)) > room:
        return False
    for tensor, stored, _ in inputs:
        private.resize_tensor_input(tensor.number, stored.shape)
    private.allocate_tensors()
    for tensor, stored, _ in inputs:
        private.set_tensor(tensor.number, stored)
    private.invoke()
    return True


def _gives(private: Interpreter, real_outputs: list[Filled]) -> bool:
    """The control: whether the private interpreter gave what the user's did."""
    is_quantized = any(lite.tensor_of(details).step for details in private.get_tensor_details())
    for tensor, stored, _ in real_outputs:
        own = private.get_tensor(tensor.number)
        if own.shape != stored.shape:
            return False
        if own.dtype.kind == "f" or tensor.step:
            real, again = (np.nan_to_num(tensor.real_values(array).astype(np.float64)) for array in (stored, own))
            allowed = (_FAITHFUL_QUANTIZED if is_quantized else _FAITHFUL) * np.linalg.norm(real)
            if np.linalg.norm(real - again) > allowed + tensor.step * math.sqrt(real.size):
                return False
    return True


def _read_all(private: Interpreter, request: Request) -> LiteTensors:
    reader = _Reader(private, request)
    for details in private.get_input_details():
        reader.add(details["index"], None, Role.INPUT)
    outputs = {each.tensor.number for each in request.outputs}
    for op in lite.ops_of(private):
        if op.type in _SHAPE_OPS:
            continue
        if not any(number in reader.marks for number in op.inputs):
            reader.note_constant_op(op)
            continue
        for number in op.outputs:
            reader.add(number, op, Role.OUTPUT if number in outputs else Role.INNER)
    return LiteTensors(tuple(reader.activations), frozenset(reader.dtypes))


def _kernel_gain(result: np.ndarray, weights: list[Optional[Filled]]) -> float:
    """Returns the factor by which an op's kernel enlarges independent errors of its inputs, or 0 if it has none.

    A constant that broadcasts to the result is applied element by element, and is no kernel.
    """
    for tensor, stored, _ in filter(None, weights):
        sizes = zip(reversed(stored.shape), reversed(result.shape))
        if stored.ndim > 1 and any(own not in (1, wanted) for own, wanted in sizes):
            return float(np.linalg.norm(tensor.real_values(stored))) / math.sqrt(result.shape[-1])
    return 0.0


class _Reader:
    """Goes through the ops of an interpreter that has run."""

    def __init__(self, private: Interpreter, request: Request) -> None:
        self._private, self._request = private, request
        self.activations: list[Activation] = []
        self._tensors = {details["index"]: lite.tensor_of(details) for details in private.get_tensor_details()}
        # For each tensor that depends on the data, the nearest activations behind it.
        self.marks: dict[int, set[int]] = {}
        # Weights that an op widens or rearranges are judged as they are stored.
        self._stored_as: dict[int, int] = {}
        self.dtypes: set[str] = set()

    def note_constant_op(self, op: LiteOp) -> None:
        if len(op.inputs) == 1:
            self._stored_as.update(dict.fromkeys(op.outputs, op.inputs[0]))

    def _read(self, number: int) -> Optional[Filled]:
        tensor = self._tensors.get(number)
        if tensor is None or not tensor.holds_numbers:
            return None
        try:
            return Filled(tensor, self._private.get_tensor(number))
        except ValueError:
            # A tensor of a branch that was not taken.
            return None

    def add(self, number: int, op: Optional[LiteOp], role: Role) -> None:
        sources = op.inputs if op else []
        self.marks[number] = set().union(*(self.marks.get(source, ()) for source in sources))
        filled = self._read(number)
        if filled is None or not filled.stored.ndim or not filled.stored.size:
            return
        tensor, stored, _ = filled
        if len(stored) % self._request.rows:
            return
        # The converter often merges the rows with the next axis.
        table = tensor.real_values(stored).reshape(self._request.rows, -1)[: self._request.sampled_rows]
        weights = [self._read(self._stored_as.get(source, source)) for source in sources if source not in self.marks]
        constants, noise = self._describe_weights([each for each in weights if each is not None])
        grid = self._grid(filled, op) if tensor.step and stored.dtype.kind in "iu" else None
        activation = Activation(
            tensor.name,
            table.shape[1],
            sketches.of_activation(table),
            after=tuple(sorted(self.marks[number])),
            role=role,
            grid=grid,
            is_bounded=op is not None and op.type in _BOUNDED_OPS,
            constants=constants,
            weight_noise=noise,
            kernel_gain=_kernel_gain(stored, weights) if grid else 0.0,
            rounding_noise=self._rounding_noise(filled, sources, weights) if noise and not tensor.step else 0.0,
        )
        self.marks[number] = {len(self.activations)}
        self.activations.append(activation)

    def _describe_weights(self, weights: list[Filled]) -> tuple[tuple[Constant, ...], float]:
        constants, noise = [], 0.0
        for tensor, stored, _ in weights:
            if not stored.size or not (stored.dtype.kind == "f" or tensor.step):
                continue
            self.dtypes.add(stored.dtype.name)
            values = tensor.real_values(stored)
            size = float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
            constants.append(Constant(stored.size, size))
            if size and stored.dtype.itemsize == 1:
                noise = max(noise, tensor.step / math.sqrt(12) / size)
        return tuple(constants), noise

    def _rounding_noise(self, result: Filled, sources: list[int], weights: list[Optional[Filled]]) -> float:
        """Each step leaves an error that is spread evenly over it, and a sum adds up those of its terms."""
        given = self._read(next(source for source in sources if source in self.marks))
        kernel = next(each for each in weights if each is not None and each.stored.dtype.itemsize == 1)
        if given is None or given.stored.dtype.kind != "f":
            return 0.0
        inputs, values = given.stored.astype(np.float64), kernel.tensor.real_values(kernel.stored)
        input_step = np.abs(inputs).max() / 127
        per_term = input_step**2 * np.mean(np.square(values)) + kernel.tensor.step**2 * np.mean(np.square(inputs))
        return float(np.sqrt(values[0].size * per_term / 12 / (np.mean(np.square(result.stored)) or 1.0)))

    def _grid(self, filled: Filled, op: Optional[LiteOp]) -> Grid:
        tensor, stored, _ = filled
        limits = np.iinfo(stored.dtype)
        low, high = tensor.real_values(np.array([limits.min, limits.max])).tolist()
        source = self._read(op.inputs[0]) if op and op.type == "QUANTIZE" else None
        if source is not None:
            exact = source.tensor.real_values(source.stored)
            beyond = (exact < low - tensor.step) | (exact > high + tensor.step)
        elif op and op.type in _BOUNDED_OPS:
            beyond = np.zeros(1, bool)
        else:
            # A fused ReLU puts values on 0, and a ReLU6 on 6 as well.
            at_low = (stored == limits.min) & (low < -tensor.step)
            beyond = at_low | ((stored == limits.max) & (high > tensor.step) & (abs(high - _RELU_6) > tensor.step))
        return Grid(tensor.step, low, high, float(beyond.mean()))
