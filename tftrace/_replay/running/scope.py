"""Makes runs from the variables and the Python state that a witness started from, and puts everything back.

A run in progress gets what the sandbox intercepts, and ends as an outcome.
"""

import contextlib
import contextvars
import dataclasses
import decimal
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Callable, NoReturn, Optional, TypeVar

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, internals, keras, op_traits, python_calls, replaying, tensors
from tftrace._compat.aliases import Arguments, Function, Nest, Tensor, TensorKey
from tftrace._compat.replaying import OpCall
from tftrace._graphs.gradients import gradient_parts, source_names
from tftrace._graphs.library import Library
from tftrace._log.events import Source
from tftrace._replay.limits import Stop
from tftrace._replay.ops import kernels
from tftrace._replay.ops.draws import Reseeding, SharedDraws
from tftrace._replay.ops.interpreter import GraphPath, Interpreter, Pins, PreparedGraph, is_function
from tftrace._replay.ops.runner import TABLE_WRITES, OpOrigin, OpRunner, RunOptions
from tftrace._replay.ops.stand_ins import Feed, Playback, PrivateVariables
from tftrace._replay.outcomes.outcome import Carried, Keeper, Outcome, ResultRole, Results, Written
from tftrace._replay.sandbox.follower import PythonFollower
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._replay.sandbox.streams import PrivateStreams
from tftrace._replay.sandbox.undoing import Journal, Watch
from tftrace._state import places
from tftrace._state.guards import Route
from tftrace._witness.calls import Batch, Held, PythonCall, VariableValue
from tftrace._witness.gradients import CustomGradient, mark_gradient, note_custom_gradient

_NO_ORIGIN = OpOrigin()
T = TypeVar("T")
_PLAIN = RunOptions()


class RunInProgress:
    """The sandbox's guest while an executor runs. Every tf.function that Python calls in it runs eagerly."""

    def __init__(
        self,
        ops: OpRunner,
        keeper: Keeper,
        playback: Playback,
        streams: PrivateStreams,
        follower: PythonFollower,
        stripped_attributes: Collection[str],
    ) -> None:
        self.ops = ops
        self.results = Results(keeper)
        self._keeper, self._playback, self._streams = keeper, playback, streams
        # True while the user's Python runs, and false while tftrace runs an op for it.
        self.intercepts_ops = False
        self._follower = follower
        self._stripped_attributes = frozenset(stripped_attributes)
        self._graph_path = GraphPath()
        # How many tf.functions are being called eagerly, one inside the other.
        self._depth = 0
        self._carried: list[Carried] = []
        self._custom_gradients: dict[CodeType, CustomGradient] = {}
        # By the id of each of the user's tf.functions: that function, and its private copy.
        self._copies: dict[int, tuple[Function, Function]] = {}

    # What executors call.

    def python(self, work: Callable[[], T]) -> T:
        """Runs the user's Python, with its state followed and its ops intercepted."""
        before, self.intercepts_ops = self.intercepts_ops, True
        try:
            return self._follower.follow(work)
        finally:
            self.intercepts_ops = before

    def interpret(
        self, program: PreparedGraph, inputs: list[Tensor], pins: Optional[Pins], most_repeated_ops: float
    ) -> list[Tensor]:
        interpreter = Interpreter(
            program, self.ops, self._graph_path, pins, self._note_graph_gradient, most_repeated_ops
        )
        return interpreter.call(program.source.root, inputs)

    def outcome(self, error: Optional[BaseException], stop: Optional[Stop]) -> Outcome:
        written = {}
        for key in self.ops.variables.written:
            before, after = map(tensors.host_view, self.ops.variables.give_up(key))
            written[key] = Written(before, self._keeper.changed(before, after), self.ops.versions.get(key))
        for effect in self.ops.effects:
            role = ResultRole.OUTPUT if effect.type in TABLE_WRITES else ResultRole.EFFECT
            for tensor in effect.inputs:
                self.results.add_tensor(role, f"input of {effect.type}", tensor)
        return Outcome(
            ops=self.ops,
            python=self._follower,
            graph_path=self._graph_path,
            results=self.results.by_name,
            written=written,
            carried=tuple(self._carried),
            custom_gradients=self._custom_gradients,
            error=error,
            # The user's code may have swallowed the stop with a bare `except`.
            stop=stop or self._follower.stop,
        )

    # What the sandbox calls.

    def op(self, op: OpCall) -> Optional[list[Tensor]]:
        needs_stack = self.ops.log is not None or op_traits.keeps_random_state(op.type)
        origin = OpOrigin(self._follower.stack_from(sys._getframe(2))) if needs_stack else _NO_ORIGIN
        if not replaying.are_eager(op.inputs):
            op = op._replace(inputs=[value.handle if isinstance(value, tf.Variable) else value for value in op.inputs])
        inputs = op.inputs
        self.intercepts_ops = False
        try:
            if is_function(op.type):
                outputs = Interpreter(PreparedGraph(Library.by_name(op.type)), self.ops, GraphPath()).call(
                    op.type, inputs
                )
                # A tape needs each output to be a tensor of its own.
                return [self.ops.identity(tensor) for tensor in outputs] or None
            if op.type == "ReduceDataset":
                source = Library(functions.atomic_of(op.settings["f"]), follows_reduce=True)
                interpreter = Interpreter(PreparedGraph(source), self.ops, GraphPath())
                return interpreter.reduce(source.root, inputs, op.output_count)[0]
            return self.ops.run(op, origin)
        except Stop as stop:
            stop.spot = stop.spot or places.user_spot(places.stack(sys._getframe()))
            self.halt(stop)
        finally:
            self.intercepts_ops = True

    def call(self, function: Function, arguments: Arguments, run_as_graph: Callable[..., Nest]) -> Nest:
        args, kwargs = arguments
        if any(function is copy for _, copy in self._copies.values()):
            return run_as_graph(*args, **kwargs)
        if not internals.executing_eagerly():
            return self._private_copy(function)(*args, **kwargs)
        if functions.belongs_to_tensorflow(function):
            # Such as the one inside `jacobian`, which works only as a graph.
            return run_as_graph(*args, **kwargs)
        args, kwargs = self._cross_boundary(function, arguments)
        may_need_a_graph = self._depth > 0 and functions.belongs_to_a_library(function)
        ops_before = self.ops.lasting_ops
        self._depth += 1
        try:
            return self._cross_boundary(function, function.python_function(*args, **kwargs))
        except (AttributeError, RuntimeError, TypeError):
            if not may_need_a_graph or self.ops.lasting_ops != ops_before:
                raise
            # Eager programs call it as a graph too, as they do the samplers of tensorflow-probability.
            return self._private_copy(function)(*args, **kwargs)
        finally:
            self._depth -= 1

    def _private_copy(self, function: Function) -> Function:
        """Returns a copy of a tf.function for the replay to call.

        The user's own function would keep the trace, and count it.
        """
        if id(function) not in self._copies:
            self._copies[id(function)] = function, functions.fresh_copy(function)
        return self._copies[id(function)][1]

    def gradient(self, target: Nest, sources: Nest, result: Nest) -> None:
        targets = internals.differentiable_parts(tf.nest.flatten(target))
        flat_sources, gradients = tf.nest.flatten(sources), tf.nest.flatten(result)
        if not targets or not tensors.is_local(targets[0]):
            return
        if not tensors.is_eager(targets[0]):
            if len(flat_sources) == len(gradients) and not tensors.building_legacy_graph():
                mark_gradient(targets[0], flat_sources, gradients)
            return
        self.results.add_tensor(ResultRole.LOSS, "loss", targets[0])
        for name, source, gradient in zip(source_names(flat_sources), flat_sources, gradients):
            parts = None if gradient is None else gradient_parts(gradient)
            self.results.add_gradient(name, tensors.static_shape(source), parts)

    def custom_gradient(
        self, function: Callable[..., Nest], args: tuple[Nest, ...], kwargs: Mapping[str, Nest]
    ) -> None:
        note_custom_gradient(self._custom_gradients, function, args, kwargs)

    def seed(self, seed: Optional[int]) -> None:
        self._streams.set_seed(None if seed is None else int(seed))
        self.ops.draws.append(Reseeding(places.user_spot(places.stack(sys._getframe()))))

    def halt(self, stop: Stop) -> NoReturn:
        self._follower.halt(stop)

    def python_call(self, function: object, token: Optional[str], inputs: Nest, run_body: Callable[[], Nest]) -> Nest:
        """Answers for a Python call of a graph.

        The body of a py_function or numpy_function is run only where the recording has no answer for it.
        """
        was_intercepting, self.intercepts_ops = self.intercepts_ops, False
        try:
            body, given = python_calls.body_of(function), [_as_tensor(value) for value in inputs]
            recorded = self._playback.answer(body, token, list(map(tensors.plain_values, given)))
            if recorded is not None:
                for tensor in given:
                    self.results.add_tensor(ResultRole.OUTPUT, f"input of {body.name}", tensor)
        finally:
            self.intercepts_ops = was_intercepting
        if recorded is None:
            self._follower.screen_call(function)
            return self.python(run_body)
        if recorded.error is not None:
            raise RuntimeError(f"{body.name} raised {recorded.error} in the recorded call")
        return tf.nest.map_structure(
            lambda part: part.copy() if isinstance(part, np.ndarray) else part, recorded.returned
        )

    def _note_graph_gradient(self, sources: tuple[Source, ...], groups: list[list[Tensor]]) -> None:
        self.results.add_tensor(ResultRole.LOSS, "loss", groups[0][0])
        present = iter(groups[1:])
        for source in sources:
            self.results.add_gradient(source.name, source.shape, None if source.missing else next(present))

    def _cross_boundary(self, function: Function, value: Nest) -> Nest:
        """Notes the Python attributes of the tensors that pass, and takes off those that this run is to lose."""
        names = [name for leaf in _leaves(value) if tensors.is_eager(leaf) for name in tensors.python_attributes(leaf)]
        self._carried += [Carried(name, function) for name in names]
        if self._stripped_attributes.isdisjoint(names):
            return value
        return tf.nest.map_structure(lambda leaf: self._stripped(leaf) if tensors.is_eager(leaf) else leaf, value)

    def _stripped(self, tensor: Tensor) -> Tensor:
        bare = tf.raw_ops.Identity(input=tensor)
        for name, value in tensors.python_attributes(tensor).items():
            if name not in self._stripped_attributes:
                vars(bare)[name] = value
        return bare


def _as_tensor(value: Nest) -> Tensor:
    return value if tensors.is_eager(value) else tf.convert_to_tensor(value)


def _leaves(value: Nest) -> list[Nest]:
    try:
        return tf.nest.flatten(value)
    except (TypeError, ValueError):
        # A dict whose keys cannot be sorted: tf.function refuses it, but eager code need not.
        return []


class Scope:
    """Sets up the variables and the Python state for some runs, and afterwards puts everything back.

    Each run in a scope starts from the same variables. Python state and random streams carry on between runs.
    """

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
        """Sets the state up, and undoes all changes at the end.

        `written` is the state that tracing changed. A run may do so in a way that no screening sees.
        """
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
        """Sets the values that later runs start from."""
        self._starts.update((tensors.key_of(handle), value) for handle, value in variables)

    def run(
        self,
        work: Callable[[RunInProgress], None],
        options: RunOptions = _PLAIN,
        stripped_attributes: Collection[str] = (),
    ) -> Outcome:
        """Makes one run. An error or a stop in `work` becomes part of the outcome."""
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


@places.entry_of_a_replay
def _run_until_stopped(work: Callable[[RunInProgress], None], run: RunInProgress) -> None:
    # `decimal` keeps a mutable object in its context variable, and NumPy 1 keeps its settings with the thread.
    decimal.setcontext(decimal.getcontext().copy())
    try:
        with np.errstate(**np.geterr()):
            work(run)
    except Exception as error:
        kernels.stop_if_replays_own(error)
        raise
