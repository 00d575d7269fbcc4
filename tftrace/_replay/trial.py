"""Runs a subject from the witness's state, and afterwards puts everything back."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Callable, Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, internals, keras, tensors
from tftrace._graphs.gradients import gradient_parts, source_names
from tftrace._graphs.library import Library
from tftrace._replay.interpreter import Interpreter, Program, is_function
from tftrace._replay.journal import Journal
from tftrace._replay.noise import Noise
from tftrace._replay.op_runner import Feed, OpRunner, Variables
from tftrace._replay.outcome import EFFECT, LOSS, Outcome
from tftrace._replay.sandbox import Sandbox
from tftrace._replay.stops import Stop
from tftrace._replay.tracer import Tracer
from tftrace._state import places
from tftrace._state.guards import Route
from tftrace._state.saved import Saved
from tftrace._witness.gradients import GradientTap, note_custom_gradient

State = Iterable[tuple[Route, Saved]]


class Trial:
    """Each run starts from the same variables. Python state and random streams carry on from run to run."""

    def __init__(self, sandbox: Sandbox, feed: Feed, draws: dict[Any, list[Any]], roots: list[Any]) -> None:
        self._sandbox, self._feed, self._draws, self._roots = sandbox, feed, draws, roots
        self._journal = Journal()
        self._variables = Variables()

    @contextlib.contextmanager
    def entered(self, variables: Iterable[tuple[Any, Any]] = (), state: State = ()) -> Iterator["Trial"]:
        with contextlib.ExitStack() as undo:
            undo.callback(internals.restore_seed_state, internals.seed_state())
            undo.callback(self._variables.restore)
            self.set_variables(variables)
            for route, saved in state:
                if not route.holds(saved):
                    undo.enter_context(route.holding(saved))
            undo.callback(self._journal.restore)
            for generator in (random.random.__self__, np.random.random.__self__, *keras.seed_generators()):  # type: ignore[attr-defined]
                self._journal.save(generator, 0)
            for held in keras.global_state():
                self._journal.save(held, 1)
            yield self

    def set_variables(self, variables: Iterable[tuple[Any, Any]]) -> None:
        for handle, value in variables:
            self._variables.save(handle, value.dtype)
            tensors.assign(handle, value)

    def set_seed(self, seed: Optional[int]) -> None:
        internals.reseed_without_clearing_kernels(seed, random.Random(seed))

    def python(
        self,
        work: Callable[[], Any],
        *,
        log: bool = False,
        strip: Iterable[str] = (),
        tracing: bool = False,
        bare: bool = False,
        after_failure: bool = False,
    ) -> tuple[Outcome, Any]:
        """Runs Python with every tf.function called eagerly, or with `tracing`, traced afresh.

        What `work` returns is compared as the call's output, unless it is `bare`.
        """
        with self._running(log) as guest:
            guest.strip, guest.tracing, guest.intercepts_ops = frozenset(strip), tracing, True
            guest.outcome.runner.stand_ins = {} if after_failure else None
            assert guest.outcome.tracer is not None
            guest.outcome.tracer.with_keras_lines = log or tracing
            mode = contextlib.nullcontext() if tracing else functions.without_autograph()
            with mode:
                returned = guest.outcome.tracer.follow(work)
            guest.intercepts_ops = False
            if not tracing and not bare:
                guest.outcome.add_outputs(returned)
            return guest.outcome, returned
        return guest.outcome, None

    def interpret(
        self,
        program: Program,
        concrete: Any,
        inputs: list[Any],
        *,
        log: bool = False,
        noise: Optional[Noise] = None,
        pins: Optional[dict[Any, list[Any]]] = None,
    ) -> Outcome:
        with self._running(log) as guest:
            outcome = guest.outcome
            outcome.runner.noise = noise
            outcome.interpreter = Interpreter(program, outcome.runner, pins)
            outcome.interpreter.on_gradient = guest.graph_gradient
            outcome.runner.around_python = guest.following_python
            flat = outcome.interpreter.call(program.source.root, inputs)
            outcome.add_outputs(functions.pack_outputs(concrete, flat))
        return guest.outcome

    def compiled(self, run: Callable[[], list[Any]], concrete: Any, inputs: list[Any]) -> Outcome:
        """Runs a real graph, which must touch nothing but the variables among `inputs`."""
        with self._running(False) as guest:
            for handle in inputs:
                if dtype := tensors.variable_dtype(handle):
                    guest.outcome.runner.variables.save(handle, dtype)
            guest.outcome.add_outputs(functions.pack_outputs(concrete, run()))
        return guest.outcome

    @contextlib.contextmanager
    def _running(self, log: bool) -> Iterator["_Guest"]:
        sandbox = self._sandbox
        sandbox.check()
        runner = OpRunner(self._feed, self._draws, sandbox.check)
        runner.log = [] if log else None
        outcome = Outcome(runner, Tracer(self._journal, self._roots, sandbox.converted, sandbox.check))
        sandbox.guest = guest = _Guest(outcome)
        try:
            yield guest
        except Stop as stop:
            outcome.stop = stop
        except Exception as error:
            outcome.error = error
        finally:
            sandbox.guest = None
            outcome.stop = outcome.stop or (outcome.tracer.stop if outcome.tracer else None)
            try:
                _collect_writes(outcome)
            finally:
                runner.variables.restore()


def _collect_writes(outcome: Outcome) -> None:
    runner = outcome.runner
    for key, (handle, before) in runner.variables.saved.items():
        after = tensors.read(handle, before.dtype)
        outcome.written[key] = tensors.host_view(before), tensors.host_view(after), runner.versions.get(key)
    for op_type, inputs in runner.effects:
        for tensor in inputs:
            outcome.add_tensor(EFFECT, f"input of {op_type}", tensor)


class _Guest:
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.intercepts_ops = False
        self.tracing = False
        self.strip: frozenset[str] = frozenset()
        self._copies: dict[int, tuple[Any, Any]] = {}

    def op(self, op_type: str, inputs: list[Any], attrs: tuple[Any, ...], count: int) -> Any:
        runner = self.outcome.runner
        wanted = runner.log is not None or "seed2" in attrs[::2] or "Shuffle" in op_type
        stack = list(places.stack(sys._getframe(2))) if wanted else []
        inputs = [value.handle if isinstance(value, tf.Variable) else value for value in inputs]
        self.intercepts_ops = False
        runner.around_python = self._as_eager_code
        try:
            if is_function(op_type):
                outputs = Interpreter(Program(Library.by_name(op_type)), runner).call(op_type, inputs)
                # A tape needs each output to be a tensor of its own.
                return [runner.identity(tensor) for tensor in outputs] or None
            return runner.run(op_type, inputs, attrs, count, lambda: stack) or None
        except Stop as stop:
            self.halt(stop)
        finally:
            self.intercepts_ops = True

    def _as_eager_code(self, work: Callable[[], Any]) -> Any:
        before, self.intercepts_ops = self.intercepts_ops, True
        try:
            return work()
        finally:
            self.intercepts_ops = before

    def following_python(self, work: Callable[[], Any]) -> Any:
        """For the body of a py_function, which a graph does run on every call."""
        assert self.outcome.tracer is not None
        return self.outcome.tracer.follow(lambda: self._as_eager_code(work))

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[..., Any]) -> Any:
        if not internals.executing_eagerly():
            # The user's own function would keep the trace, and count it.
            if any(function is copy for _, copy in self._copies.values()):
                return run(*args, **kwargs)
            return self._copies.setdefault(id(function), (function, functions.fresh_copy(function)))[1](*args, **kwargs)
        if functions.belongs_to_tensorflow(function):
            # Such as the one inside `jacobian`, which works only as a graph.
            return run(*args, **kwargs)
        args, kwargs = self._cross_boundary(function, (args, kwargs))
        return self._cross_boundary(function, function.python_function(*args, **kwargs))

    def _cross_boundary(self, function: Any, value: Any) -> Any:
        carried = [leaf for leaf in _leaves(value) if tensors.is_eager(leaf) and tensors.python_attributes(leaf)]
        self.outcome.attributes += [(name, function) for leaf in carried for name in tensors.python_attributes(leaf)]
        if not any(self.strip.intersection(tensors.python_attributes(leaf)) for leaf in carried):
            return value
        return tf.nest.map_structure(lambda leaf: self._stripped(leaf) if tensors.is_eager(leaf) else leaf, value)

    def _stripped(self, tensor: Any) -> Any:
        bare = tf.raw_ops.Identity(input=tensor)
        vars(bare).update((n, v) for n, v in tensors.python_attributes(tensor).items() if n not in self.strip)
        return bare

    def gradient(self, arguments: dict[str, Any], result: Any) -> None:
        targets = internals.differentiable_parts(tf.nest.flatten(arguments["target"]))
        sources = tf.nest.flatten(arguments["sources"])
        if targets and tensors.is_eager(targets[0]):
            self.outcome.add_tensor(LOSS, "loss", targets[0])
            for name, source, gradient in zip(source_names(sources), sources, tf.nest.flatten(result)):
                parts = None if gradient is None else gradient_parts(gradient)
                self.outcome.add_gradient(name, tensors.static_shape(source), parts)

    def graph_gradient(self, tap: GradientTap, groups: list[list[Any]]) -> None:
        self.outcome.add_tensor(LOSS, "loss", groups[0][0])
        present = iter(groups[1:])
        for source in tap.site.sources:
            self.outcome.add_gradient(source.name, source.shape, None if source.missing else next(present))

    def custom_gradient(self, function: Any, args: Any, kwargs: Any) -> None:
        note_custom_gradient(self.outcome.custom_gradients, function, args, kwargs)

    def seed(self, seed: Any) -> None:
        seed = None if seed is None else int(seed)
        internals.reseed_without_clearing_kernels(seed, random.Random(seed))
        self.outcome.runner.draws.append(places.user_spot(places.stack(sys._getframe())) or ("", 0, ""))

    def halt(self, stop: Stop) -> None:
        assert self.outcome.tracer is not None
        self.outcome.tracer.halt(stop)


def _leaves(value: Any) -> list[Any]:
    try:
        return tf.nest.flatten(value)
    except (TypeError, ValueError):
        # A dict whose keys cannot be sorted: tf.function refuses it, but eager code need not.
        return []
