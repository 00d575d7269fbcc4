"""How a twin's extra outputs are laid out, and how to read them.

A twin returns a vector of numbers and, for each channel, either one variant that wraps the tensors
without copying them, or the tensors themselves where XLA allows no variant.
"""

import enum
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Callable, Optional, TypeVar, Union

import tensorflow as tf

from tftrace._compat import internals, tensors
from tftrace._compat.aliases import DType, Tensor
from tftrace._graphs.twin.taps import CHANNELS, Tap

# Gives the items of one channel when called; None where they were not kept.
Opener = Callable[[], Optional[list[Tensor]]]
# One run of a tap, with its numbers and its tensors. Every call makes several, so it is a plain tuple.
Firing = tuple[Tap, Optional[list[float]], Opener]
# Grappler's shape inference is very slow for an optional with hundreds of tensors, so more than this are nested.
MOST_IN_ONE_OPTIONAL = 32
_Item = TypeVar("_Item")


class Nesting(enum.Enum):
    """How a function runs the functions inside it."""

    CALL = enum.auto()
    BRANCH = enum.auto()
    LOOP = enum.auto()


def nothing() -> None:
    return None


@dataclass(eq=False)
class Layout:
    """One function's share of the extra outputs: its entries in program order."""

    # Inside XLA every size is fixed: a branch not taken leaves zeros, and a loop leaves its last round.
    fixed: bool
    entries: list["Entry"] = field(default_factory=list)
    dtypes: tuple[list[DType], ...] = field(default_factory=lambda: tuple([] for _ in CHANNELS))
    size: int = 0

    def width(self, channel: int) -> int:
        """How many outputs the channel takes."""
        return len(self.dtypes[channel]) if self.fixed else min(1, len(self.dtypes[channel]))

    @functools.cached_property
    def output_spans(self) -> list[slice]:
        """Where each channel lies among the extra outputs, which begin with the numbers."""
        ends = list(itertools.accumulate(map(self.width, CHANNELS), initial=1))
        return list(map(slice, ends, ends[1:]))

    def unwrap(self, channel: int, wrapped: list[Tensor]) -> Optional[list[Tensor]]:
        return _nested_values(wrapped[0], self.dtypes[channel]) if wrapped else None

    def is_straight(self) -> bool:
        """Whether every tap runs exactly once in a call."""
        calls = [entry for entry in self.entries if not isinstance(entry.what, Tap)]
        return all(entry.what is Nesting.CALL and entry.children[0].is_straight() for entry in calls)

    def taps(self) -> Iterator[Tap]:
        for entry in self.entries:
            if isinstance(entry.what, Tap):
                yield entry.what
            for child in entry.children:
                yield from child.taps()


@dataclass
class Entry:
    """A tap, or a node that runs functions with taps in them."""

    what: Union[Tap, Nesting]
    children: list[Layout]
    # For each channel, the entry's items among the function's.
    spans: list[slice]
    # For a tap whose tensors are computed only when they are read: makes them from its items.
    afterwards: Optional[Callable[[list[Tensor]], Optional[list[Tensor]]]] = None

    def share(self, channel: int, items: list[Tensor]) -> list[Tensor]:
        return items[self.spans[channel]]


# Takes the number of a channel and its items at one place, and gives its items further inside.
_Step = Callable[[int, list[Tensor]], Optional[list[Tensor]]]


class _Way:
    """The steps from a twin's outputs to the items of one run of a function. It holds no tensor."""

    __slots__ = ("outer", "step")

    def __init__(self, outer: Optional["_Way"], step: _Step) -> None:
        self.outer, self.step = outer, step


class _Channel:
    """One channel of one call. An opener holds only its own, so that a kept batch keeps no gradient alive."""

    __slots__ = ("_items", "_number")

    def __init__(self, number: int, outputs: list[Tensor]) -> None:
        self._number = number
        self._items: dict[Optional[_Way], Optional[list[Tensor]]] = {None: outputs}

    def tensors_of(self, tap: Entry, way: Optional[_Way]) -> Optional[list[Tensor]]:
        items = self._items_at(way)
        if items is None:
            return None
        own = items[tap.spans[self._number]]
        return tap.afterwards(own) if tap.afterwards else own

    def _items_at(self, way: Optional[_Way]) -> Optional[list[Tensor]]:
        if way is not None and way not in self._items:
            outer = self._items_at(way.outer)
            self._items[way] = None if outer is None else way.step(self._number, outer)
        return self._items[way]


def firings(layout: Layout, outputs: list[Tensor]) -> list[Firing]:
    """Each tap that ran, in program order. Tensors are unwrapped only when an opener is called."""
    reader = _Reader(layout, outputs)
    reader.read(layout, 0, None)
    return reader.found


class _Reader:
    """Goes through the numbers of one call. Each method is told where its numbers begin, and returns their end."""

    def __init__(self, layout: Layout, outputs: list[Tensor]) -> None:
        self._numbers: list[float] = tensors.host_view(outputs[0]).tolist()
        self._channels = [_Channel(number, outputs[span]) for number, span in enumerate(layout.output_spans)]
        self.found: list[Firing] = []

    def read(self, layout: Layout, at: int, way: Optional[_Way]) -> int:
        """Adds the firings of one run of a function."""
        if not layout.fixed:
            way = _Way(way, layout.unwrap)
        for entry in layout.entries:
            what = entry.what
            if isinstance(what, Tap):
                end = at + len(what.numbers)
                opener = functools.partial(self._channels[what.channel].tensors_of, entry, way)
                self.found.append((what, self._numbers[at:end], opener))
                at = end
            elif what is Nesting.CALL:
                at = self.read(entry.children[0], at, _Way(way, entry.share))
            elif what is Nesting.BRANCH:
                at = self._read_branch(entry.children, layout.fixed, at, _Way(way, entry.share))
            elif layout.fixed:
                at = self._read_fixed_loop(entry.children[0], at, _Way(way, entry.share))
            else:
                at = self._read_loop(entry.children[0], at, _Way(way, entry.share))
        return at

    def _read_branch(self, branches: list[Layout], fixed: bool, at: int, way: _Way) -> int:
        """The index of the branch that was taken comes first. In a fixed layout, the others leave zeros."""
        taken, at = int(self._numbers[at]), at + 1
        if not fixed:
            return self.read(branches[taken], at, way)

        def share_of_branch(channel: int, items: list[Tensor]) -> list[Tensor]:
            start = sum(other.width(channel) for other in branches[:taken])
            return items[start : start + branches[taken].width(channel)]

        self.read(branches[taken], at + sum(other.size for other in branches[:taken]), _Way(way, share_of_branch))
        return at + sum(other.size for other in branches)

    def _read_fixed_loop(self, body: Layout, at: int, way: _Way) -> int:
        """The number of rounds comes first. Only the last round has values."""
        rounds, first = int(self._numbers[at]), len(self.found)
        at = self.read(body, at + 1, way)
        last = self.found[first:]
        del self.found[first:]
        if rounds:
            self.found += [(tap, None, nothing) for tap, _, _ in last] * (rounds - 1)
            self.found += last
        return at

    def _read_loop(self, body: Layout, at: int, way: _Way) -> int:
        """Each round starts with a 1, and a 0 follows the last."""
        index, latest = 0, None
        while self._numbers[at]:
            latest = _Way(way, functools.partial(_items_of_round, index))
            at = self.read(body, at + 1, latest)
            index += 1
        if latest is not None:
            latest.step = functools.partial(_items_of_round, None)
        return at + 1


def _items_of_round(index: Optional[int], _: int, rounds: list[Tensor]) -> Optional[list[Tensor]]:
    """Takes one round out of a loop's list. Late rounds share its last place, which an index of None asks for."""
    if not rounds:
        return None
    last = int(internals.execute("TensorListLength", rounds[:1], (), 1)[0]) - 1
    if index is not None and index >= last:
        return None
    inputs = [rounds[0], tf.constant(last if index is None else index), tf.constant(-1)]
    return internals.execute("TensorListGetItem", inputs, ("element_dtype", tf.variant.as_datatype_enum), 1)


def bundles(items: list[_Item]) -> list[list[_Item]]:
    """The items that share each optional."""
    return [items[start : start + MOST_IN_ONE_OPTIONAL] for start in range(0, len(items), MOST_IN_ONE_OPTIONAL)]


def _nested_values(optional: Tensor, dtypes: list[DType]) -> list[Tensor]:
    """Undoes `Draft.channel`."""
    groups = bundles(dtypes)
    inner = [optional] if len(groups) <= 1 else _nested_values(optional, [tf.variant] * len(groups))
    return [tensor for wrapped, group in zip(inner, groups) for tensor in optional_value(wrapped, group)]


def optional_value(optional: Tensor, dtypes: list[DType]) -> list[Tensor]:
    attrs = ("output_types", [dtype.as_datatype_enum for dtype in dtypes], "output_shapes", [None] * len(dtypes))
    return internals.execute("OptionalGetValue", [optional], attrs, len(dtypes))
