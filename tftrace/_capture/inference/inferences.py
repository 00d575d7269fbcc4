"""Divides the calls of a model into inferences, and decides which of those are kept, and how much of each.

An *inference* is the calls of one model from one line, until training goes on, an evaluation begins, or its first row
comes again. Each line's first inferences are kept, and then those whose number is a power of two.
"""

import contextlib
import itertools
import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Callable, Optional

import numpy as np
import tensorflow as tf

from tftrace._capture.comparison import samples
from tftrace._capture.comparison.origins import Assignments
from tftrace._capture.eager_ops import EagerOps
from tftrace._capture.inference import columns
from tftrace._capture.inference.columns import PROBED_ROWS, Data, Probe
from tftrace._capture.sampling import Schedule
from tftrace._capture.timeline import Timeline
from tftrace._compat import devices, training
from tftrace._compat.aliases import Layer, Nest, Variable
from tftrace._compat.patching import Args, Hook, Kwargs, T
from tftrace._log import sketches
from tftrace._log.comparison import Column, VariableInfo
from tftrace._log.events import Location, Unchecked
from tftrace._log.inference import LEFT_OUT, Inference, InferenceBatch, Way
from tftrace._state import places
from tftrace._state.places import Owner, Spot

MOST_ROWS = 4096
_MOST_CALLS = 256
_MOST_PROBED_CALLS = 4
_DENSE_INFERENCES = 16
_MOST_LINES = 4096
_MOST_CALLERS = 4
# Measured with tracemalloc: a struct with its boxed fields, and a layer with its settings.
_STRUCT_BYTES, _LAYER_BYTES = 400, 2000
_LAST_BITS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


@dataclass(eq=False)
class ModelCall:
    """One call of Keras's `predict` or `evaluate`, which the code here calls an entry."""

    way: Way
    model: Layer
    # Set for an evaluation, which is an inference of its own because it reports numbers for its rows.
    occasion: Optional[int]
    feed: str
    # The id of the inference that it ran, once that is kept.
    inference: int = -1
    # False once no more of its batches are to be kept.
    is_wanted: bool = True


class _ThreadState(threading.local):
    """The innermost entry of this thread."""

    entry: Optional[ModelCall] = None


class Entries:
    """Has the hooks on `predict` and `evaluate`, and a number for each model."""

    def __init__(self, eager_ops: EagerOps) -> None:
        self._eager_ops = eager_ops
        self._thread = _ThreadState()
        self._counter = itertools.count()
        self._numbers: dict[int, tuple[int, weakref.ref[object]]] = {}

    @property
    def current(self) -> Optional[ModelCall]:
        return self._thread.entry

    def hook_for(self, way: Way) -> Hook:
        def on_entry(wrapped: Callable[..., T], model: Layer, args: Args, kwargs: Kwargs) -> T:
            outer = self._thread.entry
            occasion = next(self._counter) if way is Way.EVALUATE else None
            self._thread.entry = ModelCall(way, model, occasion, training.feed_of(args[0] if args else kwargs.get("x")))
            try:
                with self._eager_ops.over_batches():
                    return wrapped(*args, **kwargs)
            finally:
                self._thread.entry = outer

        return on_entry

    def number_of(self, thing: object) -> int:
        """Gives an object a number that, unlike its `id`, is never reused. It keeps nothing alive."""
        numbers, key = self._numbers, id(thing)
        if key not in numbers:
            numbers[key] = next(self._counter), weakref.ref(thing, lambda _: numbers.pop(key, None))
        return numbers[key][0]


@dataclass(eq=False)
class OpenInference:
    """What is known of an inference while it lasts."""

    callers: tuple[Spot, ...]
    # How many came before it from the same line, and how far training was when it began.
    number: int
    progress: tuple[object, ...]
    is_wanted: bool
    # How many were left out since the last that was wanted.
    skipped: int = 0
    event: Optional[Inference] = None
    calls: int = 0
    rows: int = 0
    first_row: bytes = field(default=b"", repr=False)

    @property
    def wants_probe(self) -> bool:
        return self.rows < PROBED_ROWS and self.calls < _MOST_PROBED_CALLS

    @property
    def rows_left(self) -> int:
        return MOST_ROWS - self.rows


class Inferences:
    """The latest inference of each model and line. It emits their events, within the ledger's account."""

    def __init__(self, timeline: Timeline, schedule: Schedule, eager_ops: EagerOps, assignments: Assignments) -> None:
        self._assignments = assignments
        self._timeline, self._schedule, self._ops = timeline, schedule, eager_ops.thread
        self._account = timeline.ledger.inference
        self._latest: dict[object, OpenInference] = {}
        self._ids = itertools.count()

    def forget(self) -> None:
        """Ends all inferences, since a section is read without what came before it."""
        for inference in self._latest.values():
            if not _is_kept(inference.number):
                self._timeline.emit(
                    Unchecked(LEFT_OUT, f"the last {inference.skipped + 1} from one line were not kept")
                )
        self._latest.clear()

    def wanted(self, model: int, occasion: Optional[int] = None) -> Optional[OpenInference]:
        """The inference of a call that is about to run, if more of it is to be kept. A new `occasion` begins one."""
        key, progress = (model, _callers()), (self._timeline.step, self._schedule.gradients, occasion)
        inference = self._latest.get(key)
        if inference is None and len(self._latest) >= _MOST_LINES:
            return None
        if inference is None or inference.progress != progress:
            inference = self._latest[key] = _inference_after(inference, key[1], progress)
        return inference if inference.is_wanted and self.has_room else None

    def restarted(self, inference: OpenInference, model: int, inputs: Nest) -> Optional[OpenInference]:
        """Begins a new inference where a model gets its first row again, since it may have been changed in between."""
        if not inference.calls or inference.progress[-1] is not None or _first_row(inputs) != inference.first_row:
            return inference
        inference = self._latest[model, inference.callers] = _inference_after(
            inference, inference.callers, inference.progress
        )
        return inference if inference.is_wanted else None

    @property
    def has_room(self) -> bool:
        return self._account.used < self._account.limit

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """The ops that take a sample are not the program's, and its values may be NaN."""
        was_paused, self._ops.paused = self._ops.paused, True
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            self._ops.paused = was_paused

    def describe(
        self, inference: OpenInference, way: Way, name: str, model: int, variables: list[tuple[VariableInfo, Variable]]
    ) -> Inference:
        """Describes an inference before its first call, which may change the state.

        The event is emitted with the first batch.
        """
        callers: tuple[Location, ...] = tuple(map(places.locate, inference.callers[:_MOST_CALLERS]))
        event = inference.event = Inference(next(self._ids), way, name, model, callers)
        event.variables = tuple(info for info, _ in variables)
        for info, variable in variables:
            summary = samples.summary_of(variable)
            if summary is not None:
                event.sketches[info.key], event.sizes[info.key] = summary
        event.assignments, event.skipped = self._assignments.of(event.sketches.keys()), inference.skipped
        if way is not Way.LITE and devices.may_use_tensor_float():
            note_dtype(event, "float16")
        return event

    def add_call(self, inference: OpenInference, data: Data, outputs: Nest, probe: Optional[Probe]) -> None:
        inputs = columns.leaves_with_rows(data.inputs)
        rows = columns.row_count(inputs[0]) if inputs else 0
        given = columns.columns_of(data.inputs, rows, inference.rows_left, is_input=True, names=data.names)
        labels = columns.columns_of(data.labels, rows, inference.rows_left, is_input=False)
        results = columns.columns_of(outputs, rows, inference.rows_left, is_input=False)
        if given:
            self.add_batch(inference, inputs, given + labels, results, probe, columns.scalars_in(data.inputs))

    def add_batch(
        self,
        inference: OpenInference,
        inputs: Nest,
        given: list[Column],
        outputs: list[Column],
        probe: Optional[Probe],
        scalars: tuple[float, ...] = (),
    ) -> None:
        event = inference.event
        assert event is not None
        batch = InferenceBatch(event.id, tuple(given), tuple(outputs), scalars)
        if probe is not None:
            batch.activations = tuple(probe.activations)
        if not inference.calls:
            inference.first_row = _first_row(inputs)
            batch.layers = tuple(probe.layers) if probe else ()
            for layer in batch.layers:
                note_dtype(event, layer.settings.get("compute_dtype", ""))
            self._timeline.emit(event)
            self.spend(sum(2 * _STRUCT_BYTES + sketch.nbytes for sketch in event.sketches.values()))
        inference.calls += 1
        inference.rows += given[0].shape[0]
        arrays = sum(_STRUCT_BYTES + each.rows.nbytes for each in batch.activations if each.rows is not None)
        self.spend(arrays + samples.bytes_of(given + outputs) + _LAYER_BYTES * len(batch.layers))
        batch.is_last_kept = inference.rows >= MOST_ROWS or inference.calls >= _MOST_CALLS or not self.has_room
        inference.is_wanted = not batch.is_last_kept
        self._timeline.emit(batch)

    def spend(self, size: int) -> None:
        self._account.add(_STRUCT_BYTES + size)
        if not self.has_room:
            self._timeline.unchecked("later evaluation and prediction", "it does not fit the memory budget")


def note_dtype(event: Inference, dtype: str) -> None:
    event.precision = max(event.precision, _LAST_BITS.get(dtype, 0.0))


def _inference_after(
    earlier: Optional[OpenInference], callers: tuple[Spot, ...], progress: tuple[object, ...]
) -> OpenInference:
    number = 0 if earlier is None else earlier.number + 1
    skipped = 0 if earlier is None or _is_kept(earlier.number) else earlier.skipped + 1
    return OpenInference(callers, number, progress, _is_kept(number), skipped)


def _is_kept(number: int) -> bool:
    return number < _DENSE_INFERENCES or number & (number - 1) == 0


def _first_row(inputs: Nest) -> bytes:
    dense = [leaf for leaf in columns.leaves_with_rows(inputs) if not isinstance(leaf, tf.SparseTensor)]
    rows = [columns.numbers_of(leaf, 1) for leaf in dense]
    # Without a dense input there is nothing to go by, and an inference never starts again.
    return (
        b"".join(sketches.of_rows(row.reshape(1, -1)).tobytes() for row in rows if row.size) or str(id(inputs)).encode()
    )


def _callers() -> tuple[Spot, ...]:
    """The user's lines on the stack, innermost first."""
    found = []
    frame: Optional[FrameType] = sys._getframe(2)
    while frame is not None:
        code = frame.f_code
        if places.owner_of(code.co_filename) is Owner.USER:
            found.append((code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back
    return tuple(found)
