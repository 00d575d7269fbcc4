"""A function that is being copied into a twin, with what it has to return so far."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Optional, Union

import tensorflow as tf

from tftrace._compat import internals
from tftrace._compat.aliases import DType, Tensor
from tftrace._graphs.editor import Editor, Ref
from tftrace._graphs.layout import Entry, Layout, Nesting, Opener, optional_value
from tftrace._graphs.taps import BATCHES, CHANNELS, Tap

_GUESSED_DIMENSION = 64


@dataclass(frozen=True)
class BatchRead:
    """The receiver of a tap on an iterator. With `optional`, the one tensor wraps the batch or nothing."""

    dtypes: tuple[DType, ...]
    optional: bool

    def tensors(self, opener: Opener) -> Optional[list[Tensor]]:
        """The batch; empty at the end of the data, None where it was not kept."""
        if not self.dtypes:
            return []
        held = opener()
        if not held or not self.optional:
            return held or None
        has_value = internals.execute("OptionalHasValue", held, (), 1)[0]
        return optional_value(held[0], list(self.dtypes)) if has_value else []


END_OF_DATA = BatchRead((), False)


@dataclass
class Draft:
    """One function of a twin under construction: its copy, and the numbers and tensors that it will return."""

    editor: Editor
    layout: Layout
    vectors: list[Ref] = field(default_factory=list)
    scalars: list[Ref] = field(default_factory=list)
    # The tensors of each channel.
    items: tuple[list[Ref], ...] = field(default_factory=lambda: tuple([] for _ in CHANNELS))
    # A guess at the size of those tensors.
    bytes: int = 0

    def add(
        self, what: Union[Tap, Nesting], children: list[Layout], items: list[list[Ref]], rounds_kept: int = 0
    ) -> None:
        spans = []
        for channel in CHANNELS:
            spans.append(slice(len(self.items[channel]), len(self.items[channel]) + len(items[channel])))
            self.items[channel].extend(items[channel])
            self.layout.dtypes[channel].extend(ref.dtype for ref in items[channel])
        self.layout.entries.append(Entry(what, children, spans, rounds_kept))

    def add_batch(self, read: BatchRead, refs: list[Ref], shapes: Iterable[tf.TensorShape] = ()) -> None:
        self.bytes += sum(map(guessed_bytes, shapes))
        self.add(Tap(read, 0, channel=BATCHES), [], [refs if channel == BATCHES else [] for channel in CHANNELS])

    def add_vector(self, vector: Ref) -> None:
        self._pack_scalars()
        self.vectors.append(vector)

    def _pack_scalars(self) -> None:
        for _, group in itertools.groupby(self.scalars, lambda ref: ref.dtype):
            self.vectors.append(self.editor.cast(self.editor.pack(list(group)), tf.float64))
        self.scalars = []

    def numbers(self) -> Ref:
        self._pack_scalars()
        vector = self.editor.concat(self.vectors)
        self.layout.size = vector.shape[0] if vector.shape else 0
        return vector

    def channel(self, channel: int) -> list[Ref]:
        items = self.items[channel]
        if self.layout.fixed or not items:
            return items
        return [self.editor.add("OptionalFromValue", items, tf.variant, (), Toutput_types=[r.dtype for r in items])]


def guessed_bytes(shape: tf.TensorShape) -> int:
    sizes = shape.as_list() if shape.rank is not None else [None] * 2
    return 4 * math.prod(_GUESSED_DIMENSION if size is None else size for size in sizes)
