"""Names and takes apart the sources and results of a gradient, and finds where a path to its target is cut."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import internals, op_traits, tensors
from tftrace._compat.aliases import Tensor, TensorKey, Variable
from tftrace._graphs.dataflow import PASSING, TO_NUMPY, Flow, Node, carries_values
from tftrace._log.events import Shape
from tftrace._state.places import Owner, Spot, owner_of
from tftrace._state.source import syntax

# These have a function for their gradient, which gives None, or have none at all.
_WITHOUT_GRADIENT = frozenset(
    {"Round", "Rint", "Floor", "Ceil", "FloorDiv", "Bucketize", "HistogramFixedWidth", "Bincount", "DenseBincount"}
    | {"Unique", "UniqueV2", "ResizeArea", "RGBToHSV"}
)
_ASSIGNMENTS = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")

# Why a gradient does not pass an op that lies on its path.
Obstacle = Literal["before-tape", "after-tape", "stop-gradient", "no-gradient", "dataset"]


def source_names(sources: Sequence[Union[Tensor, Variable]]) -> list[str]:
    """Gives each source a name of its own, since unnamed variables are all called `Variable`."""
    seen: Counter[str] = Counter()
    names = []
    for index, source in enumerate(sources):
        name = f"source {index}" if tensors.as_variable(source) is None else tensors.variable_name(source)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names


def gradient_parts(gradient: Union[Tensor, tf.IndexedSlices]) -> list[Tensor]:
    """The tensors of a gradient: a dense one alone, or the values and the indices of a sparse one."""
    if isinstance(gradient, tf.Tensor):
        return [gradient]
    if isinstance(gradient, tf.IndexedSlices):
        return [gradient.values, gradient.indices]
    return internals.differentiable_parts([gradient])[:1]


def densify(values: np.ndarray, indices: np.ndarray, shape: Shape) -> np.ndarray:
    known_rows = shape[0] if shape else None
    rows = known_rows or int(indices.max(initial=-1)) + 1
    dense = np.zeros((rows, *values.shape[1:]), values.dtype)
    np.add.at(dense, indices, values)
    return dense


class Cut(NamedTuple):
    """How the path is cut, in the words of a `PathCut` event, and at which op."""

    how: Literal[Obstacle, "numpy", "assigned", "unwatched", "dead-end", "unused"]
    node: Optional[Node]


def find_cut(flow: Flow, source: list[TensorKey], targets: list[TensorKey], taped: range) -> Cut:
    """Finds where the path from a source to a gradient's target is cut.

    `source` holds the keys that stand for one source; `taped` the positions of the ops that the tape saw.
    """
    downstream = flow.descendants(source, carries_values)
    upstream = set(flow.ancestors(targets, carries_values))
    between = [node for node in downstream if node in upstream]
    if between:
        return _cut_on_the_way(flow, source, between, taped)
    # What is read after the gradient, such as a loss for a log, has no part in it.
    downstream = [node for node in downstream if node.position < taped.stop]
    inside = [node for node in downstream if node.position in taped]
    for node in [*inside, *reversed(downstream)]:
        if node.type == TO_NUMPY:
            return Cut("numpy", node)
        if node.type.startswith(_ASSIGNMENTS) and not set(source) & set(node.inputs):
            return Cut("assigned", node)
    working = [node for node in inside if node.type not in PASSING]
    if not working:
        return Cut("unused", None)
    resumed = next((node for node in flow.nodes if node in upstream and node.position > working[-1].position), None)
    spot = _numpy_call_between(working[-1], resumed) if resumed else None
    if spot is None:
        return Cut("dead-end", working[-1])
    return Cut("numpy", Node(TO_NUMPY, (), (), lambda: [spot]))


def first_use_on_path(flow: Flow, source: list[TensorKey], targets: list[TensorKey], taped: range) -> Optional[Node]:
    """The first op by which a gradient of the targets would reach the source. None if it would not."""

    def passes(node: Node) -> bool:
        return carries_values(node) and _obstacle(node, taped) is None

    upstream = set(flow.ancestors(targets, passes))
    return next((node for node in flow.descendants(source, passes) if node in upstream), None)


def _numpy_call_between(ended: Node, resumed: Node) -> Optional[Spot]:
    """Finds the NumPy call at which a path ends.

    NumPy reads a tensor's memory directly, unseen, so this looks in the source before the loss's next op.
    """
    earlier = {(file, function): line for file, line, function in reversed(ended.stack())}
    for file, line, function in resumed.stack():
        if owner_of(file) is Owner.USER:
            found = syntax.numpy_calls(file, earlier.get((file, function), 0), line)
            if found:
                return file, found[0], function
    return None


def _cut_on_the_way(flow: Flow, source: list[TensorKey], between: list[Node], taped: range) -> Cut:
    on_the_way = set(between)

    def passes(node: Node) -> bool:
        return node in on_the_way and _obstacle(node, taped) is None

    reached = flow.descendants(source, passes)
    keys = {*source, *(key for node in reached for key in node.outputs)}
    blocked = [node for node in between if not passes(node) and keys.intersection(node.inputs)]
    if not blocked:
        return Cut("unwatched", between[0])
    # A stop_gradient is meant; any other obstacle is the likelier mistake.
    node = min(blocked, key=lambda node: node.type == "StopGradient")
    return Cut(_obstacle(node, taped) or "unwatched", node)


def _obstacle(node: Node, taped: range) -> Optional[Obstacle]:
    if node.position not in taped:
        return "before-tape" if node.position < taped.start else "after-tape"
    if node.type == "StopGradient":
        return "stop-gradient"
    if op_traits.takes_dataset(node.type):
        return "dataset"
    has_gradient = node.makes_floats and node.type not in _WITHOUT_GRADIENT and op_traits.is_differentiable(node.type)
    return None if has_gradient else "no-gradient"
