"""Gives both modes the same random bits, from kernels that the user's program does not share."""

import zlib
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, Optional

import tensorflow as tf

from tftrace._compat import internals, op_traits, tensors
from tftrace._compat.aliases import Tensor
from tftrace._compat.op_traits import OP_SEED, SEED
from tftrace._compat.replaying import OpCall
from tftrace._graphs import library
from tftrace._graphs.library import Registered
from tftrace._replay.ops import kernels
from tftrace._state.places import Spot

UNSEEDED = (0, 0)
_PRIVATE_SEED = 0x7F7ACE


@dataclass(frozen=True, eq=False)
class KernelDraw:
    """One run of an op that keeps its own place in a random stream."""

    op: OpCall
    seeds: tuple[int, int]
    # Equal for draws of the same sort and size.
    form: Hashable
    # Draws with the same kernel advance one stream. Eagerly the seeds decide that, and in a graph the node.
    kernel: Hashable
    stack: tuple[Spot, ...]
    # The op makes a tf.data stage, whose iterators do the drawing.
    is_dataset: bool = False


class Reseeding(NamedTuple):
    """A call of `tf.random.set_seed`."""

    spot: Optional[Spot]


def form_of(op: OpCall) -> Hashable:
    """Describes a draw by the type of the op, the sizes that it was given and the dtype that it makes."""
    is_bare = op_traits.makes_bare_numbers(op.type)
    sizes = tuple(str(tensors.host_view(t)) if is_bare else str(t.shape) for t in op.inputs)
    dtype = op.settings.get("dtype")
    return op.type, sizes, None if dtype is None else tf.as_dtype(dtype)


class SharedDraws:
    """The random bits for all runs of one witness. The nth draw of a form starts from the same bits in each."""

    def __init__(self, variation: int = 0) -> None:
        """Each `variation` has other bits."""
        self._seed = _PRIVATE_SEED + variation
        self._outputs: dict[Hashable, list[Tensor]] = {}

    def clear(self) -> None:
        self._outputs.clear()

    def draw(self, op: OpCall, counts: Counter[Hashable]) -> list[Tensor]:
        """Runs a random op with the shared bits.

        `counts` belongs to the run, and says how many draws of each form it has made.
        """
        form = form_of(op)
        key = form, counts[form]
        counts[form] += 1
        if OP_SEED in op.settings:
            settings = {**op.settings, SEED: self._seed, OP_SEED: zlib.crc32(repr(key).encode())}
            op = op._replace(attrs=tuple(part for pair in settings.items() for part in pair))
            if not op_traits.makes_bare_numbers(op.type):
                # Its result also follows its inputs, as a sample follows its logits, so it has to run each time.
                return _with_new_kernel(op)
        if key not in self._outputs:
            self._outputs[key] = kernels.execute(op)
        return [_under_new_key(tensor) for tensor in self._outputs[key]]


def _with_new_kernel(op: OpCall) -> list[Tensor]:
    """Runs a random op in a function of its own.

    An eager kernel is cached, and would go on in its stream. One in a new function starts from its seeds.
    """
    definition = library.copy_of(internals.new_function_def("draw"))
    names = [f"input_{index}" for index in range(len(op.inputs))]
    for name, tensor in zip(names, op.inputs):
        definition.signature.input_arg.add(name=name, type=tensor.dtype.as_datatype_enum)
    node = definition.node_def.add(name="draw", op=op.type, input=names)
    declared = internals.op_def(op.type)
    for attr in declared.attr:
        value = op.settings.get(attr.name)
        node.attr[attr.name].CopyFrom(
            attr.default_value if value is None else internals.attr_value(value, attr.type, attr.name)
        )
    for index, (arg, output) in enumerate(zip(declared.output_arg, library.output_names(node))):
        definition.signature.output_arg.add(name=f"output_{index}", type=arg.type or node.attr[arg.type_attr].type)
        definition.ret[f"output_{index}"] = output
    registered = Registered([definition])
    try:
        return kernels.execute(OpCall(definition.signature.name, op.inputs, internals.call_attrs(), op.output_count))
    finally:
        del registered


def _under_new_key(tensor: Tensor) -> Tensor:
    return internals.execute("Identity", [tensor], ("T", tensor.dtype.as_datatype_enum), 1)[0]
