"""One run in progress: gets what the sandbox intercepts, and ends as an outcome."""

import sys
from collections.abc import Collection, Mapping
from types import CodeType
from typing import Callable, NoReturn, Optional, TypeVar

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, internals, op_traits, python_calls, replaying, tensors
from tftrace._compat.aliases import Arguments, Function, Nest, Tensor
from tftrace._compat.replaying import OpCall
from tftrace._graphs.gradients import gradient_parts, source_names
from tftrace._graphs.library import Library
from tftrace._log.events import Source
from tftrace._replay.engine.compact import Keeper
from tftrace._replay.engine.draws import Reseeding
from tftrace._replay.engine.follower import PythonFollower
from tftrace._replay.engine.interpreter import GraphPath, Interpreter, Pins, is_function
from tftrace._replay.engine.op_runner import TABLE_WRITES, OpOrigin, OpRunner
from tftrace._replay.engine.outcome import Carried, Outcome, Results, Role, Written
from tftrace._replay.engine.playback import Playback
from tftrace._replay.engine.program import Program
from tftrace._replay.engine.stops import Stop
from tftrace._replay.engine.streams import PrivateStreams
from tftrace._state import places
from tftrace._witness.gradients import CustomGradient, mark_gradient, note_custom_gradient

T = TypeVar("T")
_NO_ORIGIN = OpOrigin()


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
        self, program: Program, inputs: list[Tensor], pins: Optional[Pins], most_repeated_ops: float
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
            role = Role.OUTPUT if effect.type in TABLE_WRITES else Role.EFFECT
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
                outputs = Interpreter(Program(Library.by_name(op.type)), self.ops, GraphPath()).call(op.type, inputs)
                # A tape needs each output to be a tensor of its own.
                return [self.ops.identity(tensor) for tensor in outputs] or None
            if op.type == "ReduceDataset":
                source = Library(functions.atomic_of(op.settings["f"]), follows_reduce=True)
                interpreter = Interpreter(Program(source), self.ops, GraphPath())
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
        """The user's own function would keep the trace, and count it."""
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
        self.results.add_tensor(Role.LOSS, "loss", targets[0])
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
        """The body of a py_function or numpy_function is run only where the recording has no answer for it."""
        was_intercepting, self.intercepts_ops = self.intercepts_ops, False
        try:
            body, given = python_calls.body_of(function), [_as_tensor(value) for value in inputs]
            recorded = self._playback.answer(body, token, list(map(tensors.plain_values, given)))
            for tensor in given if recorded else ():
                self.results.add_tensor(Role.OUTPUT, f"input of {body.name}", tensor)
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
        self.results.add_tensor(Role.LOSS, "loss", groups[0][0])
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
