"""Sets up the variables and the Python state that a witness started from, and afterwards puts everything back."""

import contextlib
import dataclasses
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Callable, Optional, TypeVar

import numpy as np

from tftrace._compat import functions, internals, keras, tensors
from tftrace._replay.engine import kernels
from tftrace._replay.engine.draws import SharedDraws
from tftrace._replay.engine.feed import Feed
from tftrace._replay.engine.follower import PythonFollower
from tftrace._replay.engine.journal import Journal
from tftrace._replay.engine.op_runner import RunOptions
from tftrace._replay.engine.outcome import Outcome
from tftrace._replay.engine.run import RunInProgress
from tftrace._replay.engine.sandbox import Sandbox
from tftrace._replay.engine.stops import Stop
from tftrace._replay.engine.variables import SavedVariables
from tftrace._witness.calls import Batch, Held, VariableValue

T = TypeVar("T")
_PLAIN = RunOptions()


class Scope:
    """Each run in a scope starts from the same variables. Python state and random streams carry on between runs."""

    def __init__(
        self,
        sandbox: Sandbox,
        batches: Sequence[Batch] = (),
        draws: Optional[SharedDraws] = None,
        roots: Sequence[object] = (),
        most_passes: Optional[int] = None,
    ) -> None:
        """`roots` are objects that were there before the call, such as the function and its instance."""
        self._sandbox, self._batches, self._roots = sandbox, batches, roots
        self.is_replaying_thread = sandbox.is_replaying_thread
        self._most_passes = most_passes
        self._draws = draws or SharedDraws()
        self._journal = Journal()
        self._variables = SavedVariables()

    @contextlib.contextmanager
    def entered(self, variables: Iterable[VariableValue] = (), state: Iterable[Held] = ()) -> Iterator["Scope"]:
        with self._sandbox.state_changed(), contextlib.ExitStack() as undo:
            undo.callback(internals.restore_seed_state, internals.seed_state())
            undo.callback(self._variables.restore)
            self.set_variables(variables)
            for route, saved in state:
                if not route.holds(saved):
                    undo.enter_context(route.holding(saved))
            undo.callback(self._journal.restore)
            for generator in (*_global_generators(), *keras.seed_generators()):
                self._journal.save(generator, 0)
            for held in keras.global_state():
                self._journal.save(held, 1)
            yield self

    def set_variables(self, variables: Iterable[VariableValue]) -> None:
        for handle, value in variables:
            self._variables.save(handle, value.dtype)
            tensors.assign(handle, value)

    def run(
        self,
        work: Callable[[RunInProgress], None],
        options: RunOptions = _PLAIN,
        stripped_attributes: Collection[str] = (),
    ) -> Outcome:
        """An error or a stop in `work` becomes part of the outcome."""
        sandbox = self._sandbox
        sandbox.check()
        options = dataclasses.replace(options, most_passes=self._most_passes)
        follower = PythonFollower(
            self._journal, self._roots, sandbox.converted, sandbox.check, sandbox.is_over, options.log
        )
        run = RunInProgress(Feed(self._batches), self._draws, options, follower, stripped_attributes)
        error, stop = None, None
        try:
            try:
                with sandbox.hosting(run):
                    _run_until_stopped(work, run)
            except Stop as raised:
                stop = raised
            except Exception as raised:
                error = raised
            return run.outcome(error, stop)
        finally:
            run.ops.variables.restore()

    def evaluate(self, work: Callable[[], T], options: RunOptions = _PLAIN) -> tuple[Outcome, Optional[T]]:
        """Runs Python of tftrace's own that calls the user's eagerly. Its value is None if it did not finish."""
        with functions.without_autograph():
            return self._value_of(work, options)

    def trace(self, work: Callable[[], T]) -> tuple[Outcome, Optional[T]]:
        """Runs Python that traces the user's functions afresh."""
        return self._value_of(work, RunOptions(log=True))

    def _value_of(self, work: Callable[[], T], options: RunOptions) -> tuple[Outcome, Optional[T]]:
        values: list[T] = []
        outcome = self.run(lambda run: values.append(run.python(work)), options)
        return outcome, values[0] if values else None


def _run_until_stopped(work: Callable[[RunInProgress], None], run: RunInProgress) -> None:
    try:
        work(run)
    except Exception as error:
        kernels.stop_if_replays_own(error)
        raise


def _global_generators() -> list[object]:
    """The hidden generators behind `random.random` and `np.random.random`."""
    return [getattr(draw, "__self__", None) for draw in (random.random, np.random.random)]
