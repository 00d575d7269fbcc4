"""Decides which calls go to disk, and writes them off the training thread."""

import atexit
import copy
import os
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Callable, Optional

from tftrace._capture.calls.packing import Packer, TableTooLarge
from tftrace._capture.calls.run_up import KeptRunUp, RunUpKeeper
from tftrace._capture.calls.witnesses import opened
from tftrace._capture.timeline import Stamp, Timeline
from tftrace._capture.traced import KeptCall, Traced
from tftrace._compat import devices, tensors
from tftrace._compat.aliases import TensorKey
from tftrace._log import marks
from tftrace._log.disk import call_file
from tftrace._log.disk.call_file import Compilers, Form
from tftrace._log.events import Occasion, SavedCall, Started
from tftrace._log.evidence import Evidence
from tftrace._witness.calls import Reason, VariableValue, may_show
from tftrace._witness.recorded import StepWitness

# The first call of a trace that takes no gradient is saved only up to this size.
_SMALL_BYTES = 4 << 20
_MOST_PER_FUNCTION = 8
_MOST_FIRST_CALLS = 64
_MOST_STEPS = 16

# A file's contents, and what gives its blobs.
_Packed = tuple[bytes, Packer]
# The first fields of a `SavedCall`.
_About = tuple[Occasion, str, int]


class CallSaver:
    """Writes a recording's calls beside its log.

    Each file has a thread, which waits for the one before it and then ends.
    """

    def __init__(
        self, timeline: Timeline, started: Started, run_up: RunUpKeeper, variable_names: Mapping[TensorKey, str]
    ) -> None:
        self._started = started
        self._timeline, self._run_up, self._variable_names = timeline, run_up, variable_names
        self._budget = timeline.options.disk_bytes_for_calls
        self._used = 0
        self._counts: Counter[tuple[Occasion, int]] = Counter()
        self._first_calls = 0
        # The trace and the number of each call that has been queued.
        self._queued: set[tuple[int, int]] = set()
        self._has_run_up = False
        self._latest: Optional[threading.Thread] = None
        self._process = os.getpid()

    @property
    def _is_on(self) -> bool:
        return self._budget > 0 and os.getpid() == self._process

    def note_finished(self, traced: Traced, kept: KeptCall) -> None:
        """Saves a kept call if it is worth that. Its batches and its result, or its error, must be known by now."""
        if not self._is_on or kept not in traced.kept:
            return
        if kept.reason is Reason.RAISED:
            self._save_call(Occasion.RAISED, traced, kept)
        elif kept.reason is Reason.NON_FINITE and not (traced.graph.scales_loss or self._is_in_run_up(traced)):
            self._save_call(Occasion.NON_FINITE, traced, kept)
        elif kept.reason is Reason.TRIPPED:
            self._save_call(Occasion.TRIPPED, traced, kept)
        elif kept.call == 0 and self._first_calls < _MOST_FIRST_CALLS and _is_worth_a_first_call(traced, kept):
            self._first_calls += 1
            self._save_call(Occasion.FIRST, traced, kept)

    def _is_in_run_up(self, traced: Traced) -> bool:
        run_up = self._run_up.before_non_finite
        return run_up is not None and traced in run_up.input_bytes

    def save_run_up(self) -> None:
        """Saves the run-up to the first NaN or Inf, once, if there has been one."""
        run_up = self._run_up.before_non_finite
        if not self._is_on or self._has_run_up or run_up is None or not run_up.calls:
            return
        self._has_run_up = True
        # The batches of the latest calls are known once their outputs have been read.
        self._timeline.flush()
        settings = _settings()
        self._queue(_about(Occasion.NON_FINITE, run_up.calls[-1][0]), lambda: self._pack_run_up(run_up, settings))

    def save_faulty(self, traces: Iterable[Traced], found: Iterable[Evidence]) -> None:
        """Saves the calls in which a replay found something that `tftrace repro` can turn into a script."""
        if not self._is_on:
            return
        by_id = {traced.event.id: traced for traced in traces}
        for evidence in found:
            traced = None if evidence.trace is None else by_id.get(evidence.trace)
            if traced is not None and not traced.stage and evidence.cause.fits_a_script:
                for kept in traced.kept:
                    if may_show(evidence, kept.step, kept.call):
                        self._save_call(Occasion.FINDING, traced, kept)
        self.wait()

    def save_step(self, number: int, witness: Callable[[], StepWitness]) -> None:
        """Saves a whole step.

        Variables that were not kept are saved as they are by then. Any state will do to compare two steps.
        """
        if self._is_on and self._counts[Occasion.STEP, 0] < _MOST_STEPS:
            self._counts[Occasion.STEP, 0] += 1
            settings = _settings()
            self._queue((Occasion.STEP, "a whole step", number), lambda: self._pack_step(number, witness(), settings))

    def wait(self) -> None:
        if self._latest is not None and self._is_on:
            self._latest.join()
            self._latest = None
            atexit.unregister(self.wait)

    def _save_call(self, occasion: Occasion, traced: Traced, kept: KeptCall) -> None:
        counted = occasion, traced.event.function_id
        if (traced.event.id, kept.call) in self._queued or self._counts[counted] >= _MOST_PER_FUNCTION:
            return
        self._queued.add((traced.event.id, kept.call))
        self._counts[counted] += 1
        as_it_is, settings = copy.copy(kept), _settings()
        self._queue(_about(occasion, traced), lambda: self._pack_call(traced, as_it_is, settings))

    def _queue(self, about: _About, pack: Callable[[], Optional[_Packed]]) -> None:
        earlier = self._latest

        def work() -> None:
            if earlier is not None:
                earlier.join()
            event = self._timeline.safely(self._write, about, pack)
            if event is not None:
                self._timeline.emit(event, Stamp.now(self._timeline.step))

        thread = threading.Thread(target=work, name="tftrace-saver", daemon=True)
        thread.start()
        self._latest = thread
        if earlier is None:
            # For a program that ends inside the block.
            atexit.register(self.wait)

    def _write(self, about: _About, pack: Callable[[], Optional[_Packed]]) -> SavedCall:
        (occasion, _, number), stream = about, self._timeline.stream
        assert stream is not None
        try:
            packed = pack()
        except TableTooLarge:
            return SavedCall(*about, obstacle="its lookup table did not fit memory_mb")
        if packed is None:
            return SavedCall(*about, obstacle="its variables did not fit memory_mb")
        contents, packer = packed
        # Half of the room stays free for the calls that go wrong.
        limit = self._budget // 2 if occasion in (Occasion.FIRST, Occasion.STEP) else self._budget
        if self._used + call_file.size_with(contents, packer.blob_sizes) > limit:
            return SavedCall(*about, obstacle="it did not fit disk_mb")
        # If the job is killed before this file's event is in the log, the log must at least know its trace.
        stream.write_queued()
        label = call_file.label_of(self._started, occasion, number)
        try:
            written = call_file.write(stream.path, label, contents, packer.blobs())
        except OSError as error:
            return SavedCall(*about, obstacle=f"it could not be written ({error.strerror or type(error).__name__})")
        self._used += written.size
        return SavedCall(*about, *written)

    def _packer(self, variables: Iterable[VariableValue]) -> Packer:
        options = self._timeline.options
        return Packer(variables, self._variable_names, marks.SOURCE not in options.omit, options.memory_bytes // 4)

    def _pack_call(self, traced: Traced, kept: KeptCall, settings: Compilers) -> Optional[_Packed]:
        if kept.variables is None:
            return None
        packer = self._packer(kept.variables)
        packer.add_call(
            traced,
            kept.step,
            kept.inputs,
            kept.batches,
            kept.python_calls,
            number=kept.call,
            returned=kept.result.returned if kept.result else None,
            raised=kept.failure.type if kept.failure else None,
        )
        form = Form.NON_FINITE if kept.reason is Reason.NON_FINITE else Form.SINGLE
        return packer.contents(form, settings), packer

    def _pack_step(self, number: int, step: StepWitness, settings: Compilers) -> _Packed:
        kept = {tensors.key_of(handle) for handle, _ in step.variables}
        others = [each for each in step.inputs if tensors.variable_dtype(each) and tensors.key_of(each) not in kept]
        todays = [VariableValue(each, tensors.read(each, tensors.variable_dtype(each))) for each in others]
        packer = self._packer([*step.variables, *todays])
        packer.add_step(number, step, is_as_it_was=not others)
        return packer.contents(Form.STEP, settings), packer

    def _pack_run_up(self, run_up: KeptRunUp, settings: Compilers) -> _Packed:
        packer = self._packer(run_up.variables.values())
        for traced, step, inputs, batches, python_calls in run_up.calls:
            packer.add_call(traced, step, inputs, opened(batches), python_calls)
        return packer.contents(Form.RUN_UP, settings, run_up.non_finite_step), packer


def _about(occasion: Occasion, traced: Traced) -> _About:
    return occasion, traced.event.function, traced.event.id


def _is_worth_a_first_call(traced: Traced, kept: KeptCall) -> bool:
    return traced.graph.takes_gradients or (traced.event.for_user and kept.bytes <= _SMALL_BYTES)


def _settings() -> Compilers:
    return Compilers(*devices.settings(), devices.default_type(), devices.may_use_tensor_float())
