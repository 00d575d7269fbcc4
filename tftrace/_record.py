"""`record` and `watch`. TensorFlow is imported only when a block is entered."""

import contextlib
import threading
from collections.abc import Collection, Hashable, Iterable, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Callable, Optional, TypeVar, Union

from tftrace._capture.options import Options, check_options
from tftrace._compat.check import require_supported_stack
from tftrace._interrupts import HeldInterrupt
from tftrace._log.events import Event
from tftrace._log.evidence import Evidence
from tftrace._log.same_step import SAME_START, Experiment, StepComparison, StepPair
from tftrace._logbook import Log, PathLike, Recording

if TYPE_CHECKING:
    from tftrace._capture.recorder import Recorder

T = TypeVar("T")
_only_one = threading.Lock()
_active: list["Recorder"] = []


class _Recording:
    """The context manager, and afterwards the log's way to its recorder."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._started: Optional[Recorder] = None
        self._has_lock = False

    @property
    def _recorder(self) -> "Recorder":
        assert self._started is not None, "a log exists only once its block has been entered"
        return self._started

    def __enter__(self) -> Log:
        if self._started is not None:
            raise RuntimeError("a record() block cannot be entered twice; call record() again")
        require_supported_stack()
        from tftrace._capture.recorder import Recorder

        try:
            with HeldInterrupt():
                self._start(Recorder(self._options))
            return Log(self)
        except BaseException as error:
            self._stop(error)
            raise

    def __exit__(self, _: object, error: Optional[BaseException], traceback: Optional[TracebackType]) -> None:
        try:
            with HeldInterrupt():
                self._stop(error)
        finally:
            # For a Ctrl-C that came just before it was held back.
            self._stop(error)

    def _start(self, recorder: "Recorder") -> None:
        self._has_lock = _only_one.acquire(blocking=False)
        if not self._has_lock:
            raise RuntimeError(
                "tftrace is already recording in this process, on every thread; name a part with log.section(name)"
            )
        self._started = recorder
        recorder.start()
        _active.append(recorder)

    def _stop(self, error: Optional[BaseException]) -> None:
        if not self._has_lock:
            return
        try:
            _active.clear()
            if self._recorder.running:
                self._recorder.stop(error)
        finally:
            self._has_lock = False
            _only_one.release()

    @property
    def path(self) -> Optional[Path]:
        stream = self._recorder.timeline.stream
        return stream.path if stream else None

    def events(self) -> list[Event]:
        return self._recorder.events()

    def mark_section(self, name: str, opens: bool) -> None:
        if opens and not self._recorder.running:
            raise RuntimeError("a section can be opened only inside the record() block")
        self._recorder.mark_section(name, opens)

    def replay(self, events: list[Event], seconds: float) -> None:
        from tftrace._capture.handover import hand_over
        from tftrace._replay import session

        session.require_eager_code()
        recorder, timeline = self._recorder, self._recorder.timeline
        with recorder.paused():
            recorded = timeline.safely(hand_over, recorder)
            if recorded is None:
                return
            first = timeline.order
            session.replay(recorded, events, seconds, timeline)
            found = (event for event in timeline.events() if isinstance(event, Evidence) and event.order >= first)
            timeline.safely(recorder.saver.save_faulty, recorder.traces.known.all(), found)

    def experiment(self, reference: Recording, seconds: float) -> Experiment:
        from tftrace._replay import session

        assert isinstance(reference, _Recording)
        session.require_eager_code()
        return _StepsOfTwoRecordings(self._recorder, reference._recorder, seconds)

    def reproducer(self, evidence: Evidence, seconds: float) -> str:
        from tftrace._capture.handover import hand_over
        from tftrace._replay import session
        from tftrace._reproduce import request

        session.require_eager_code()
        with self._recorder.paused():
            return request.from_recording(hand_over(self._recorder), evidence, seconds)


class _StepsOfTwoRecordings:
    """Runs each pair of steps once, with nothing recorded meanwhile, and contains tftrace's own failures."""

    def __init__(self, candidate: "Recorder", reference: "Recorder", seconds: float) -> None:
        from tftrace._replay.same_step.session import LiveExperiment

        self._timeline = candidate.timeline
        own, other = (each.timeline.safely(each.steps.hand_over) or {} for each in (candidate, reference))
        self._experiment = LiveExperiment(own, other, seconds, candidate.timeline.options.memory_bytes)
        self.kept = self._experiment.kept
        self._answers: dict[Hashable, StepComparison] = {}

    def run(self, pair: StepPair) -> StepComparison:
        question = pair.ids, frozenset(pair.variables.items())
        if question not in self._answers:
            with contextlib.ExitStack() as pauses:
                for recorder in _active:
                    pauses.enter_context(recorder.paused())
                answer = self._timeline.safely(self._experiment.run, pair)
            self._answers[question] = answer or StepComparison(obstacle="tftrace failed in it", remedy=SAME_START)
        return self._answers[question]


def record(
    path: Optional[PathLike] = None,
    *,
    taps: bool = True,
    watch: Sequence[Callable[..., object]] = (),
    warn: bool = False,
    keep_gradients: Union[int, Collection[int]] = 2,
    memory_mb: float = 512,
    disk_mb: float = 1024,
    omit: Iterable[str] = (),
    strict: bool = False,
) -> _Recording:
    """Records the training inside a `with` block, and yields its `Log`. See docs/api.md for the arguments."""
    return _Recording(check_options(**locals()))


def steps_recorded() -> int:
    """The steps that the open block has recorded. Without an optimizer, gradients are counted."""
    return sum(recorder.sampler.schedule.steps_in_all for recorder in _active)


def watch(name: str, value: T) -> T:
    """Returns its argument. Inside `record()`, its value at each step goes to `log.values(name)`."""
    if not isinstance(name, str):
        raise TypeError(f"watch takes a name and then a tensor, but the name is a {type(name).__name__}")
    for recorder in _active:
        if recorder.patches.enabled:
            recorder.timeline.safely(recorder.values.watch, name, value)
    return value


# AutoGraph calls a function with this mark as it is, and so does not convert tftrace.
watch.autograph_info__ = None  # type: ignore[attr-defined]
