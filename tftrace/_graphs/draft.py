"""A function that is being copied into a twin, with what it has to return so far."""

import itertools
from dataclasses import dataclass, field
from typing import Optional, Union

import tensorflow as tf

from tftrace._compat import internals
from tftrace._compat.aliases import DType, Tensor
from tftrace._graphs.editor import Editor, Ref, bytes_of
from tftrace._graphs.layout import Entry, Layout, Nesting, Opener, bundles, optional_value
from tftrace._graphs.revival import Afterwards
from tftrace._graphs.taps import BATCHES, CHANNELS, Tap

_GUESSED_STRING_BYTES = 1024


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
    # In a loop's body, and in what that calls: the bytes of each channel's tensors, as float64 scalars to add up.
    weights: Optional[tuple[list[Ref], ...]] = None

    def add(
        self,
        what: Union[Tap, Nesting],
        children: list[Layout],
        items: list[list[Ref]],
        afterwards: Optional[Afterwards] = None,
    ) -> None:
        spans = []
        for channel in CHANNELS:
            spans.append(slice(len(self.items[channel]), len(self.items[channel]) + len(items[channel])))
            self.items[channel].extend(items[channel])
            self.layout.dtypes[channel].extend(ref.dtype for ref in items[channel])
            self.weigh(channel, items[channel])
        self.layout.entries.append(Entry(what, children, spans, afterwards))

    def add_tap(self, tap: Tap, refs: list[Ref], afterwards: Optional[Afterwards] = None) -> None:
        self.add(tap, [], [refs if channel == tap.channel else [] for channel in CHANNELS], afterwards)

    def add_batch(self, read: BatchRead, refs: list[Ref]) -> None:
        self.add_tap(Tap(read, 0, channel=BATCHES), refs)

    def weigh(self, channel: int, refs: list[Ref]) -> None:
        """A variant is weighed where it is filled or opened."""
        if self.weights is None:
            return
        editor, plain = self.editor, [ref for ref in refs if ref.dtype not in (tf.variant, tf.resource)]
        known = bytes_of(plain)
        self.weights[channel].append(editor.constant(float(known), tf.float64))
        for ref in (ref for ref in plain if ref.shape is None):
            count = editor.cast(editor.add("Size", [ref], tf.int64, (), T=ref.dtype, out_type=tf.int64), tf.float64)
            each = editor.constant(float(ref.dtype.size or _GUESSED_STRING_BYTES), tf.float64)
            self.weights[channel].append(editor.add("Mul", [count, each], tf.float64, (), T=tf.float64))

    def total_weights(self) -> list[Ref]:
        """One for each channel, or none where this function is not weighed."""
        totals = []
        for parts in self.weights or ():
            parts = parts or [self.editor.constant(0.0, tf.float64)]
            totals.append(self.editor.add("AddN", parts, tf.float64, (), N=len(parts), T=tf.float64))
        return totals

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
        return [self._wrap(items)]

    def _wrap(self, items: list[Ref]) -> Ref:
        optionals = [
            self.editor.add("OptionalFromValue", group, tf.variant, (), Toutput_types=[ref.dtype for ref in group])
            for group in bundles(items)
        ]
        return optionals[0] if len(optionals) == 1 else self._wrap(optionals)
