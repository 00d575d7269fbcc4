"""How a twin's extra outputs are laid out, and how to read them.

A twin returns a vector of numbers and, for each channel, either one variant that wraps the tensors
without copying them, or the tensors themselves where XLA allows no variant.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Callable, Optional, TypeVar, Union

import tensorflow as tf

from tftrace._compat import internals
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


def firings(layout: Layout, numbers: list[float], outputs: list[Tensor]) -> list[Firing]:
    """Each tap that ran, in program order. Tensors are unwrapped only when an opener is called."""
    openers, start = [], 0
    for channel in CHANNELS:
        openers.append(_held(outputs[start : start + layout.width(channel)]))
        start += layout.width(channel)
    found: list[Firing] = []
    _read(layout, numbers, 0, openers, found)
    return found


def open_firing(layout: Layout, numbers: list[float], outputs: list[Tensor], index: int) -> Optional[list[Tensor]]:
    _, _, opener = firings(layout, numbers, outputs)[index]
    return opener()


def _read(layout: Layout, numbers: list[float], at: int, outputs: list[Opener], found: list[Firing]) -> int:
    """Adds the firings of one function, whose numbers begin at `at`, and returns where they end."""
    items = outputs if layout.fixed else [_unwrap(outputs[c], layout.dtypes[c]) for c in CHANNELS]
    for entry in layout.entries:
        what = entry.what
        if isinstance(what, Tap):
            end = at + len(what.numbers)
            opener = _part(items[what.channel], entry.spans[what.channel])
            found.append((what, numbers[at:end], _finished(opener, entry.afterwards) if entry.afterwards else opener))
            at = end
            continue
        own = [_part(items[channel], entry.spans[channel]) for channel in CHANNELS]
        if what is Nesting.CALL:
            at = _read(entry.children[0], numbers, at, own, found)
        elif what is Nesting.BRANCH:
            at = _read_branch(layout, entry, numbers, at, own, found)
        elif layout.fixed:
            at = _read_fixed_loop(entry, numbers, at, own, found)
        else:
            at = _read_loop(entry, numbers, at, own, found)
    return at


def _read_branch(
    layout: Layout, entry: Entry, numbers: list[float], at: int, own: list[Opener], found: list[Firing]
) -> int:
    taken, at = int(numbers[at]), at + 1
    child = entry.children[taken]
    if not layout.fixed:
        return _read(child, numbers, at, own, found)
    before = entry.children[:taken]
    starts = [sum(other.width(channel) for other in before) for channel in CHANNELS]
    own = [_part(own[c], slice(starts[c], starts[c] + child.width(c))) for c in CHANNELS]
    _read(child, numbers, at + sum(other.size for other in before), own, found)
    return at + sum(other.size for other in entry.children)


def _read_fixed_loop(entry: Entry, numbers: list[float], at: int, own: list[Opener], found: list[Firing]) -> int:
    """The number of rounds comes first. Only the last round has values."""
    rounds = int(numbers[at])
    last: list[Firing] = []
    at = _read(entry.children[0], numbers, at + 1, own, last)
    if rounds:
        found += [(tap, None, nothing) for tap, _, _ in last] * (rounds - 1)
        found += last
    return at


def _read_loop(entry: Entry, numbers: list[float], at: int, own: list[Opener], found: list[Firing]) -> int:
    """Each round starts with a 1, and a 0 follows the last. Late rounds share one place for their tensors."""
    body, starts = entry.children[0], []
    while numbers[at]:
        starts.append(at + 1)
        at = _read(body, numbers, at + 1, [nothing] * len(CHANNELS), [])
    for index, start in enumerate(starts):
        is_last = index == len(starts) - 1
        _read(body, numbers, start, [_round(opener, None if is_last else index) for opener in own], found)
    return at + 1


def _held(items: list[Tensor]) -> Opener:
    return lambda: items


def _part(opener: Opener, span: slice) -> Opener:
    def part() -> Optional[list[Tensor]]:
        items = opener()
        return None if items is None else items[span]

    return part


def _finished(opener: Opener, finish: Callable[[list[Tensor]], Optional[list[Tensor]]]) -> Opener:
    def finished() -> Optional[list[Tensor]]:
        items = opener()
        return None if items is None else finish(items)

    return finished


def _unwrap(opener: Opener, dtypes: list[DType]) -> Opener:
    opened: list[Tensor] = []

    def unwrap() -> Optional[list[Tensor]]:
        if not opened:
            wrapped = opener()
            if not wrapped:
                return None
            opened.extend(_nested_values(wrapped[0], dtypes))
        return opened

    return unwrap


def _round(opener: Opener, index: Optional[int]) -> Opener:
    """The last place holds the last round, whose index is given as None."""

    def item() -> Optional[list[Tensor]]:
        rounds = opener()
        if not rounds:
            return None
        last = int(internals.execute("TensorListLength", rounds[:1], (), 1)[0]) - 1
        if index is not None and index >= last:
            return None
        inputs = [rounds[0], tf.constant(last if index is None else index), tf.constant(-1)]
        return internals.execute("TensorListGetItem", inputs, ("element_dtype", tf.variant.as_datatype_enum), 1)

    return item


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
