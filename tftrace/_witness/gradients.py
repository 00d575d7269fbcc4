"""What a replay needs in order to find and check gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Callable, NamedTuple, Optional

from tftrace._compat import functions, replaying
from tftrace._compat.aliases import Nest, Tensor, TensorKey
from tftrace._graphs import library, taps
from tftrace._graphs.eager_program import EagerProgram
from tftrace._graphs.library import Library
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


class GraphGradient(NamedTuple):
    """A gradient that a function of a graph takes."""

    sources: tuple[Source, ...]
    # How the function refers to the target, and then to the parts of each gradient that is not missing.
    tensors: Sequence[Sequence[str]]


def gradients_in(source: Library, function: str) -> list[GraphGradient]:
    graph, definition = source.graph(function), source.definition(function)
    placed = [tap.receiver for tap in taps.taps_of(graph) if isinstance(tap.receiver, GradientTap)]
    nodes = {node.name: node for node in definition.node_def} if placed else {}
    return [
        GraphGradient(
            tap.site.sources,
            [[library.reference(definition, nodes, graph, part) for part in group] for group in tap.tensor_names],
        )
        for tap in placed
    ]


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
