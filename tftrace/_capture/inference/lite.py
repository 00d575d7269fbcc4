"""Records the calls of a TFLite interpreter. The user's is only read; a child process shows the tensors inside."""

import os
import re
import threading
import weakref
from collections.abc import Iterable
from typing import Callable, NamedTuple, Optional

import numpy as np

from tftrace._capture.inference import columns, lite_probe
from tftrace._capture.inference.columns import PROBED_ROWS, Probe
from tftrace._capture.inference.inferences import Entries, Inferences, OpenInference, note_dtype
from tftrace._capture.inference.lite_probe import Filled, LiteTensors, Request
from tftrace._capture.timeline import Timeline
from tftrace._child import Child, ChildDied
from tftrace._compat import lite
from tftrace._compat.lite import Interpreter, Runner
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._log.comparison import Column
from tftrace._log.inference import Way

_INSIDE = "the layers of a TFLite model"
_SECONDS_FOR_ONE_CALL = 60


class _KeptCall(NamedTuple):
    """A call that is about to run."""

    inference: OpenInference
    interpreter: Interpreter
    inputs: list[Filled]
    may_probe: bool = True
    signature: str = ""


class _Signature:
    """Stands for one signature of an interpreter, for as long as that lives."""


class LiteInference:
    """The hooks on an interpreter and on its signature runners."""

    def __init__(self, timeline: Timeline, inferences: Inferences, entries: Entries) -> None:
        self._timeline, self._inferences, self._entries = timeline, inferences, entries
        self._paths: weakref.WeakKeyDictionary[Interpreter, str] = weakref.WeakKeyDictionary()
        self._signatures: weakref.WeakKeyDictionary[Interpreter, dict[str, _Signature]] = weakref.WeakKeyDictionary()
        self._child, self._child_lock, self._process = Child(), threading.Lock(), os.getpid()
        # Those whose layers could not be sampled, and are not tried again.
        self._opaque: weakref.WeakSet[Interpreter] = weakref.WeakSet()

    def stop(self) -> None:
        if os.getpid() == self._process:
            with self._child_lock:
                self._child.close()

    def on_new(self, wrapped: Callable[..., T], interpreter: Interpreter, args: Args, kwargs: Kwargs) -> T:
        result = wrapped(*args, **kwargs)
        self._timeline.safely(self._note_path, interpreter, args, kwargs)
        return result

    def _note_path(self, interpreter: Interpreter, args: Args, kwargs: Kwargs) -> None:
        path = lite.path_argument(args, kwargs)
        if path is not None:
            self._paths[interpreter] = path

    def on_invoke(self, wrapped: Callable[..., T], interpreter: Interpreter, args: Args, kwargs: Kwargs) -> T:
        kept = self._timeline.safely(self._before_invoke, interpreter)
        result = wrapped(*args, **kwargs)
        if kept is not None:
            self._timeline.safely(self._after_invoke, kept)
        return result

    def _before_invoke(self, interpreter: Interpreter) -> Optional[_KeptCall]:
        inference = self._inferences.wanted(self._number_of(interpreter, ""))
        if inference is None:
            return None
        try:
            return _KeptCall(inference, interpreter, _read(interpreter, interpreter.get_input_details(), "inputs"))
        except (ValueError, RuntimeError):
            # Its tensors are not allocated, which the call itself is about to say.
            return None

    def _after_invoke(self, kept: _KeptCall) -> None:
        self._add(kept, _read(kept.interpreter, kept.interpreter.get_output_details(), "outputs"))

    def on_signature(self, wrapped: Callable[..., T], runner: Runner, args: Args, kwargs: Kwargs) -> T:
        result = wrapped(*args, **kwargs)
        self._timeline.safely(self._after_signature, runner, kwargs, result)
        return result

    def _after_signature(self, runner: Runner, given: Kwargs, result: dict[str, np.ndarray]) -> None:
        interpreter, signature = lite.interpreter_of(runner), lite.signature_of(runner)
        inference = self._inferences.wanted(self._number_of(interpreter, signature))
        if inference is None:
            return
        inputs, outputs = (
            _in_order(Filled(lite.tensor_of(details[name]), np.asarray(values[name]), name) for name in details)
            for details, values in ((runner.get_input_details(), given), (runner.get_output_details(), result))
        )
        self._add(_KeptCall(inference, interpreter, inputs, lite.runs_main_graph(runner), signature), outputs)

    def on_compiled(self, wrapped: Callable[..., T], model: Interpreter, args: Args, kwargs: Kwargs) -> T:
        result = wrapped(*args, **kwargs)
        self._timeline.safely(self._after_compiled, model, args, kwargs)
        return result

    def _after_compiled(self, model: Interpreter, args: Args, kwargs: Kwargs) -> None:
        """Keeps the inputs and outputs of a `CompiledModel`, which tells neither its file nor how it is quantized."""
        inference = self._inferences.wanted(self._number_of(model, str([*args, *kwargs.values()][0])))
        if inference is not None:
            signature, buffers = lite.compiled_call(model, args, kwargs)
            inputs, outputs = (
                _in_order(Filled(lite.PLAIN, array, name) for name, array in each.items()) for each in buffers
            )
            self._add(_KeptCall(inference, model, inputs, False, signature), outputs)

    def _number_of(self, interpreter: Interpreter, signature: str) -> int:
        """Each signature is a model of its own."""
        return self._entries.number_of(self._signatures.setdefault(interpreter, {}).setdefault(signature, _Signature()))

    def _add(self, kept: _KeptCall, outputs: list[Filled]) -> None:
        inference = kept.inference
        rows = next(filter(None, (columns.row_count(each.stored) for each in kept.inputs)), 0)
        if not rows:
            return
        with self._inferences.sampling():
            given = _columns(kept.inputs, rows, inference, is_input=True)
            if not given:
                return
            if not inference.calls:
                number = self._number_of(kept.interpreter, kept.signature)
                self._inferences.describe(inference, Way.LITE, kept.signature or "the model", number, [])
            probe = self._probe(kept, rows, outputs) if inference.wants_probe and kept.may_probe else None
            self._inferences.add_batch(inference, [], given, _columns(outputs, rows, inference, is_input=False), probe)

    def _probe(self, kept: _KeptCall, rows: int, outputs: list[Filled]) -> Optional[Probe]:
        # A forked process shares the pipes of its parent's child.
        if kept.interpreter in self._opaque or os.getpid() != self._process:
            return None
        inside = self._look_inside(kept, rows, outputs)
        if inside.obstacle:
            self._opaque.add(kept.interpreter)
            self._timeline.unchecked(_INSIDE, inside.obstacle)
            return None
        assert kept.inference.event is not None
        kept.inference.event.keeps_state = inside.keeps_state
        for dtype in inside.dtypes:
            note_dtype(kept.inference.event, dtype)
        probe = Probe(rows)
        probe.add_all(inside.activations)
        return probe

    def _look_inside(self, kept: _KeptCall, rows: int, outputs: list[Filled]) -> LiteTensors:
        try:
            model = self._paths.get(kept.interpreter) or lite.model_of(kept.interpreter)
        except (ValueError, RuntimeError):
            model = None
        if model is None:
            return LiteTensors(obstacle="its interpreter was made from a file, before the block")
        room = self._timeline.ledger.eager_steps.room
        request = Request(lite.module_of(kept.interpreter), model, kept.inputs, outputs, rows, PROBED_ROWS, room)
        try:
            with self._child_lock:
                return self._child.call(_SECONDS_FOR_ONE_CALL, lite_probe.look_inside, request)
        except ChildDied:
            return LiteTensors(obstacle="the process that ran it again died, or took too long")


def _read(interpreter: Interpreter, details: list[dict[str, object]], side: str) -> list[Filled]:
    names = lite.signature_names(interpreter, side)
    readable = [tensor for tensor in map(lite.tensor_of, details) if tensor.holds_numbers or tensor.kind == "S"]
    return _in_order(Filled(each, interpreter.get_tensor(each.number), names.get(each.number, "")) for each in readable)


def _in_order(filled: Iterable[Filled]) -> list[Filled]:
    """Sorts tensors by the numbers in their names.

    A converter lists them in an order of its own. Numbered names still have that of the source.
    """
    return sorted(filled, key=lambda each: re.sub(r"\d+", lambda number: number.group().zfill(9), each.name))


def _columns(filled: list[Filled], rows: int, inference: OpenInference, is_input: bool) -> list[Column]:
    found = [
        columns.column_of(tensor.real_values(stored), inference.rows_left, is_input, name, tensor.step)
        for tensor, stored, name in filled
        if columns.row_count(stored) == rows
    ]
    return [column for column in found if column is not None]
