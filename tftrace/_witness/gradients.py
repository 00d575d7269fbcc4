"""What a replay needs in order to find and check gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Callable, NamedTuple, Optional

import tensorflow as tf

from tftrace._compat import functions, internals, replaying, tensors
from tftrace._compat.aliases import Nest, Tensor, TensorKey
from tftrace._graphs import library
from tftrace._graphs.eager_program import EagerProgram
from tftrace._graphs.gradients import gradient_parts, source_names
from tftrace._graphs.library import Library
from tftrace._graphs.twin import taps
from tftrace._log.events import GradientSite, Location, Shape, Source
from tftrace._state.places import Owner, here, owner_of
from tftrace._witness.calls import size_of


@dataclass(frozen=True)
class GradientTap:
    """Marks the place in a graph where a tape was asked for gradients."""

    site: GradientSite
    target_shape: Shape
    # How many of its numbers are norms.
    norms: int
    # The names of the target and of each gradient's parts.
    tensor_names: tuple[tuple[str, ...], ...] = ()


def describe_source(name: str, shape: Shape, source: Nest, gradient: Nest) -> Source:
    variable = tensors.as_variable(source)
    parts = [] if variable is None else tensors.components(variable)
    key = tensors.key_of(parts[0].handle) if parts else None
    sparse = isinstance(gradient, tf.IndexedSlices)
    return Source(name, shape, tf.as_dtype(source.dtype).name, variable is not None, gradient is None, sparse, key)


def mark_gradient(target: Tensor, sources: list[Nest], gradients: list[Nest]) -> None:
    """Marks a gradient in a graph that a replay is tracing, so that it is a result as those of a recorded graph are."""
    described = map(describe_source, source_names(sources), map(tensors.static_shape, sources), sources, gradients)
    present = [gradient_parts(gradient) for gradient in gradients if gradient is not None]
    names = tuple(tuple(part.name for part in parts) for parts in [[target], *present])
    tap = GradientTap(GradientSite(-1, tuple(described)), tensors.static_shape(target), len(present), names)
    taps.place_tap(internals.default_graph(), tap, [], [], taps.GRADIENTS)


class GraphGradient(NamedTuple):
    """A gradient that a function of a graph takes."""

    sources: tuple[Source, ...]
    # How the function refers to the target, and then to the parts of each gradient that is not missing.
    tensors: Sequence[Sequence[str]]


def gradients_in(source: Library, function: str) -> list[GraphGradient]:
    graph, definition = source.graph(function), source.definition(function)
    placed = [tap.receiver for tap in taps.taps_of(graph) if isinstance(tap.receiver, GradientTap)]
    nodes = {node.name: node for node in definition.node_def} if placed else {}
    found = []
    for tap in placed:
        groups = [[library.reference(definition, nodes, graph, part) for part in group] for group in tap.tensor_names]
        found.append(GraphGradient(tap.site.sources, groups))
    return found


@dataclass(frozen=True, eq=False)
class EagerStep:
    """The forward pass behind one eager gradient."""

    program: EagerProgram
    site: GradientSite
    targets: list[Tensor]
    source_keys: list[list[TensorKey]]
    step: int

    @property
    def bytes(self) -> int:
        return size_of(self.program.tensors())


@dataclass(frozen=True, eq=False)
class CustomGradient:
    """One call of a function of the user's that is decorated with `tf.custom_gradient` or `tf.recompute_grad`."""

    function: Callable[..., Nest]
    args: tuple[Nest, ...]
    kwargs: Mapping[str, Nest]
    # Set for `tf.recompute_grad`: the user's line that called it.
    recomputed_at: Optional[Location] = None


def note_custom_gradient(
    found: dict[CodeType, CustomGradient],
    function: Callable[..., Nest],
    args: tuple[Nest, ...],
    kwargs: Mapping[str, Nest],
) -> None:
    """Keeps the first call of each function that the user wrote."""
    block = replaying.recomputed_block(function)
    if block is not None:
        code = getattr(functions.innermost(block)[0], "__code__", None)
        if code is not None and code not in found and (location := here()):
            found[code] = CustomGradient(block, args, kwargs, location)
        return
    code = getattr(function, "__code__", None)
    if code is not None and owner_of(code.co_filename) is Owner.USER:
        found.setdefault(code, CustomGradient(function, args, kwargs))
