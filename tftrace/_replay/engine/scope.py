"""Sets up the variables and the Python state that a witness started from, and afterwards puts everything back."""

import contextlib
import contextvars
import dataclasses
import decimal
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Callable, Optional, TypeVar

import numpy as np

from tftrace._compat import functions, keras, tensors
from tftrace._compat.aliases import Tensor, TensorKey
from tftrace._replay.engine import kernels
from tftrace._replay.engine.compact import Keeper
from tftrace._replay.engine.draws import SharedDraws
from tftrace._replay.engine.feed import Feed
from tftrace._replay.engine.follower import PythonFollower
from tftrace._replay.engine.journal import Journal, Watch
from tftrace._replay.engine.op_runner import OpRunner, RunOptions
from tftrace._replay.engine.outcome import Outcome
from tftrace._replay.engine.playback import Playback
from tftrace._replay.engine.run import RunInProgress
from tftrace._replay.engine.sandbox import Sandbox
from tftrace._replay.engine.stops import Stop
from tftrace._replay.engine.variables import PrivateVariables
from tftrace._state.guards import Route
from tftrace._witness.calls import Batch, Held, PythonCall, VariableValue

T = TypeVar("T")
_PLAIN = RunOptions()


class Scope:
    """Each run in a scope starts from the same variables. Python state and random streams carry on between runs."""

    def __init__(
        self,
        sandbox: Sandbox,
        batches: Sequence[Batch] = (),
        python_calls: Sequence[PythonCall] = (),
        draws: Optional[SharedDraws] = None,
        roots: Sequence[object] = (),
        most_passes: Optional[int] = None,
        keeps_every_value: bool = False,
    ) -> None:
        """`roots` are objects that were there before the call, such as the function and its instance."""
        self._batches, self._python_calls, self._roots = batches, python_calls, roots
        self.sandbox = sandbox
        self.set_seed = sandbox.streams.set_seed
        self._most_passes, self._keeps_every_value = most_passes, keeps_every_value
        self._draws = draws or SharedDraws()
        self._journal = Journal(sandbox.room.for_undoing, sandbox.other_threads)
        self._setup: frozenset[Watch] = frozenset()
        # Context variables that a run sets, such as NumPy's handling of errors, end with this copy.
        self._context = contextvars.copy_context()
        self._starts: dict[TensorKey, Tensor] = {}

    @contextlib.contextmanager
    def entered(
        self, variables: Iterable[VariableValue] = (), state: Iterable[Held] = (), written: Iterable[Route] = ()
    ) -> Iterator["Scope"]:
        """`written` is the state that tracing changed. A run may do so in a way that no screening sees."""
        journal = self._journal
        self.sandbox.other_threads.look()
        with self.sandbox.state_changed(), contextlib.ExitStack() as undo:
            undo.callback(self.sandbox.streams.rewind_seed)
            undo.callback(self._undo_and_check, [(route, route.save()) for route in written])
            self.set_variables(variables)
            for route, saved in state:
                if not route.holds(saved):
                    journal.set_back(route, saved)
            for own in (*self.sandbox.streams.generators, *keras.seed_generators(), *keras.global_state()):
                journal.watch_unshared(own, "the state of Keras or of a random stream")
            self._setup = journal.so_far()
            yield self

    def _undo_and_check(self, expected: list[Held]) -> None:
        self.sandbox.residue += self._journal.undo()
        self.sandbox.residue += [route.name for route, saved in expected if not route.save().equals(saved)]

    def undo_writes(self) -> None:
        """Takes back what the runs so far have written to Python state, and lets their random streams go on."""
        self.sandbox.residue += self._journal.undo(sparing=self._setup, with_draws=False)

    def set_variables(self, variables: Iterable[VariableValue]) -> None:
        """The values that later runs start from."""
        self._starts.update((tensors.key_of(handle), value) for handle, value in variables)

    def run(
        self,
        work: Callable[[RunInProgress], None],
        options: RunOptions = _PLAIN,
        stripped_attributes: Collection[str] = (),
    ) -> Outcome:
        """An error or a stop in `work` becomes part of the outcome."""
        sandbox = self.sandbox
        sandbox.deadline.check()
        options = dataclasses.replace(options, most_passes=self._most_passes)
        playback = Playback(self._python_calls if options.plays_back else ())
        follower = PythonFollower(sandbox, self._journal, self._roots, playback, options.log)
        variables = PrivateVariables(self._starts, sandbox.todays_values)
        ops = OpRunner(Feed(self._batches), self._draws, options, variables, sandbox.room, sandbox.deadline)
        keeper = Keeper(None if self._keeps_every_value else sandbox.room)
        run = RunInProgress(ops, keeper, playback, sandbox.streams, follower, stripped_attributes)
        error, stop = None, None
        try:
            try:
                with sandbox.hosting(run):
                    self._context.run(_run_until_stopped, work, run)
            except Stop as raised:
                stop = raised
            except Exception as raised:
                error = raised
            return run.outcome(error, stop)
        finally:
            follower.close()
            variables.clear()

    def evaluate(self, work: Callable[[], T], options: RunOptions = _PLAIN) -> tuple[Outcome, Optional[T]]:
        """Runs Python of tftrace's own that calls the user's eagerly. Its value is None if it did not finish."""
        with functions.without_autograph():
            return self._value_of(work, dataclasses.replace(options, plays_back=False))

    def trace(self, work: Callable[[], T]) -> tuple[Outcome, Optional[T]]:
        """Runs Python that traces the user's functions afresh."""
        return self._value_of(work, RunOptions(log=True))

    def _value_of(self, work: Callable[[], T], options: RunOptions) -> tuple[Outcome, Optional[T]]:
        values: list[T] = []
        outcome = self.run(lambda run: values.append(run.python(work)), options)
        return outcome, values[0] if values else None


def _run_until_stopped(work: Callable[[RunInProgress], None], run: RunInProgress) -> None:
    # `decimal` keeps a mutable object in its context variable, and NumPy 1 keeps its settings with the thread.
    decimal.setcontext(decimal.getcontext().copy())
    try:
        with np.errstate(**np.geterr()):
            work(run)
    except Exception as error:
        kernels.stop_if_replays_own(error)
        raise
