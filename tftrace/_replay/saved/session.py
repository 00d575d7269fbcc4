"""Does one `tftrace replay`: opens each file beside a log in turn, and runs the experiments that need no Python."""

import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Callable, NamedTuple, Optional, TypeVar

import tensorflow as tf

from tftrace._child import Crashes
from tftrace._compat import devices
from tftrace._errors import LogError
from tftrace._log.disk import call_file
from tftrace._log.disk.call_file import Compilers
from tftrace._log.events import Event, InternalError, Occasion, SavedCall, Trace, saved_calls_in
from tftrace._log.evidence import Agreement, NotReplayed, Obstacle, Replayed, ReplayStarted
from tftrace._replay.compiler_check import CompilerCheck
from tftrace._replay.experiments import non_finite, wrong_gradient
from tftrace._replay.experiments.reporter import Reporter
from tftrace._replay.jobs import Job, JobRunner
from tftrace._replay.ops import kernels
from tftrace._replay.outcomes.comparison import stop_for
from tftrace._replay.running.replayer import Replayer
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._replay.saved import loading
from tftrace._replay.saved.graphs import ForbiddenOp
from tftrace._state import places
from tftrace._witness.calls import Witness
from tftrace._witness.traces import TraceFacts

T = TypeVar("T")


class SavedReplay(NamedTuple):
    """The events to add to the log, and why some files were refused."""

    events: list[Event]
    refusals: list[LogError]


class _Collector:
    """Stamps the events of a replay as the next ones of a log."""

    def __init__(self, earlier: list[Event]) -> None:
        self.events: list[Event] = []
        self._order = max(event.order for event in earlier)
        self._step = max(event.step for event in earlier)

    def emit(self, event: Event) -> None:
        self._order += 1
        event.order, event.step, event.time = self._order, self._step, time.time()
        self.events.append(event)

    def safely(self, work: Callable[..., T], *args: object) -> Optional[T]:
        try:
            return work(*args)
        except Exception as error:
            spot = places.traceback_spots(error.__traceback__)[0]
            self.emit(InternalError("replay of a saved call", places.failure_of(error, places.locate(spot))))
            return None


def saved_calls(events: list[Event]) -> list[SavedCall]:
    """Lists the saved calls of a log, those that matter most first."""
    saved = saved_calls_in(events)
    return sorted(saved, key=lambda event: list(Occasion).index(event.occasion))


def replay(log: Path, events: list[Event], seconds: float, crashes: Optional[Crashes] = None) -> SavedReplay:
    """Replays the saved calls in this process.

    That must be one of tftrace's own, since it takes on the compiler settings of the recorded one.
    """
    return _Session(log, events, seconds, crashes).run()


class _Session:
    """Holds the calls of one file at a time."""

    def __init__(self, log: Path, events: list[Event], seconds: float, crashes: Optional[Crashes]) -> None:
        self._log, self._saved, self._crashes = log, saved_calls(events), crashes
        self._traces = {event.id: event for event in events if isinstance(event, Trace)}
        self._sandbox, self._collector = Sandbox(seconds, loading.MEMORY_BYTES), _Collector(events)
        self._runner = JobRunner(self._sandbox, self._collector)
        self._refusals: list[LogError] = []
        # With TensorFloat-32 allowed, and without.
        self._is_coarse_here: dict[bool, bool] = {}

    def run(self) -> SavedReplay:
        self._runner.emit(ReplayStarted(from_disk=True))
        self._runner.run(list(self._jobs()))
        return SavedReplay(self._collector.events, self._refusals)

    def _jobs(self) -> Iterator[Job]:
        for saved in self._saved:
            if self._crashes and saved.file in self._crashes.fatal:
                self._refuse_fatal(saved)
            elif saved.file:
                yield Job(saved.function, functools.partial(self._replay_file, saved), saved.trace)
            else:
                self._leave_out(saved, f"a call of it ({saved.occasion.value}) was not saved: {saved.obstacle}")

    def _leave_out(self, saved: SavedCall, reason: str) -> None:
        self._runner.emit(NotReplayed(saved.function, reason, Obstacle.STOPPED, saved.trace))

    def _refuse_fatal(self, saved: SavedCall) -> None:
        causes = "its graph is damaged, it needs more memory, or it meets a fault in TensorFlow"
        self._refusals.append(
            LogError(f"the process died while it ran {call_file.path_of(self._log, saved)}: {causes}")
        )
        self._leave_out(saved, "the process died while it ran a file of its saved calls")

    def _allow_for_device(self, saved: SavedCall, settings: Compilers) -> None:
        """Allows for the device on which the call was recorded.

        What the call really returned is as coarse as the device that computed it.
        """
        allowed = settings.tensor_float_32
        if allowed not in self._is_coarse_here:
            self._is_coarse_here[allowed] = kernels.multiplies_coarsely()
        self._sandbox.multiplies_coarsely = settings.multiplied_coarsely or self._is_coarse_here[allowed]
        if settings.device and settings.device != devices.default_type():
            precision = ", with TensorFloat-32 products" if settings.multiplied_coarsely else ""
            reason = (
                f"it ran on a {settings.device}{precision}, and is replayed with a {devices.default_type()}'s kernels"
            )
            self._runner.emit(NotReplayed(saved.function, reason, Obstacle.SAMPLED, saved.trace))

    def _replay_file(self, saved: SavedCall) -> None:
        if self._crashes:
            self._crashes.begin(saved.file)
        try:
            recorded, settings = loading.load(self._log, saved, self._traces)
        except ForbiddenOp as error:
            self._leave_out(saved, f"its saved graph holds {error}")
            return
        except LogError as error:
            self._refusals.append(error)
            self._leave_out(saved, "a file of its saved calls is missing or damaged")
            return
        devices.adopt(settings.auto_clustering, settings.tensor_float_32, settings.grappler)
        self._allow_for_device(saved, settings)

        @functools.cache
        def replayer_for(trace: TraceFacts) -> Replayer:
            return Replayer(self._sandbox, trace, recorded.variable_names, ())

        emit = self._runner.emit
        calls = [(replayer_for(trace), witness) for trace in recorded.traces for witness in trace.witnesses]
        spoiling = [witness for replayer, witness in calls if _examine(replayer, witness, emit)]
        non_finite.first_origins(self._sandbox, recorded, spoiling, replayer_for, emit)


def _examine(replayer: Replayer, witness: Witness, emit: Callable[[Event], None]) -> bool:
    """Returns whether the call turns a weight into NaN."""
    trace, call = replayer.trace, replayer.prepare(witness)
    reporter = Reporter(trace, emit)
    graph = replayer.known_interpreted(call)
    if graph.stop:
        raise graph.stop
    if graph.error and not isinstance(graph.error, tf.errors.OpError):
        raise stop_for("its saved graph", graph.error)
    if call.short_loops:
        reason = f"its loops are long, so each was ended after {call.short_loops.passes} passes"
        reporter.leave_out(Obstacle.SAMPLED, reason)
    checked = CompilerCheck(replayer, reporter).check(call, graph)
    if not checked.differs and graph.error is None:
        wrong_gradient.in_graph(replayer, reporter, call, graph)
    emit(
        Replayed(
            trace=trace.event.id,
            function=trace.event.function,
            outcome=Agreement.DIFFERS if checked.differs else Agreement.SAME,
            compiled=checked.was_compiled,
            eager=False,
            raised=graph.error is not None,
            made_up_input=call.is_made_up,
        )
    )
    return non_finite.spoils_a_weight(trace, graph)
