"""Turns a prepared call into results: by eager Python, by the interpreter, or by a compiled copy."""

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Optional, Protocol

from tftrace._compat import functions, tensors
from tftrace._compat.aliases import ConfigProto, TensorKey
from tftrace._replay.ops.interpreter import Pins
from tftrace._replay.ops.kernels import Noise
from tftrace._replay.ops.runner import RunOptions
from tftrace._replay.outcomes.outcome import Outcome
from tftrace._replay.running.compiled_copy import CompiledCopy
from tftrace._replay.running.prepared_call import BoundGraph, PreparedCall
from tftrace._replay.running.scope import RunInProgress, Scope
from tftrace._witness.calls import Batch, CallResult


class Executor(Protocol):
    """One call, ready to be run in one mode."""

    def run(self, scope: Scope) -> Outcome: ...


@dataclass(frozen=True)
class EagerPython:
    """The user's Python, with every tf.function in it called eagerly."""

    call: PreparedCall
    log: bool = False
    # Python attributes that tensors lose at each tf.function, as they do in a graph.
    stripped_attributes: Collection[str] = ()
    after_failed_trace: bool = False
    most_seconds: float = math.inf
    plays_back: bool = True

    def run(self, scope: Scope) -> Outcome:
        def work(run: RunInProgress) -> None:
            loops = self.call.short_loops
            shortening = loops.in_eager_code(scope.sandbox) if loops else contextlib.nullcontext(())
            with functions.without_autograph(), shortening as switches:
                returned = run.python(self.call.run_python)
            run.ops.cuts += sum(switch.uses for switch in switches)
            run.results.add_outputs(returned)

        options = RunOptions(
            self.log,
            stands_in_for_variables=self.after_failed_trace,
            most_seconds=self.most_seconds,
            plays_back=self.plays_back,
        )
        return scope.run(work, options, self.stripped_attributes)


@dataclass(frozen=True)
class InterpretedGraph:
    """The graph as it was traced, op by op with the eager kernels. Nothing is rewritten or pruned."""

    graph: BoundGraph
    log: bool = False
    noise: Optional[Noise] = None
    pins: Optional[Pins] = None
    most_repeated_ops: float = math.inf

    def run(self, scope: Scope) -> Outcome:
        def work(run: RunInProgress) -> None:
            flat = run.interpret(self.graph.program, self.graph.inputs, self.pins, self.most_repeated_ops)
            run.results.add_outputs(self.graph.pack_outputs(flat))

        return scope.run(work, RunOptions(self.log, self.noise))


@dataclass(frozen=True)
class RecordedCall:
    """Runs nothing, and gives what the real call returned. It knows nothing of what that call wrote."""

    result: CallResult

    def run(self, scope: Scope) -> Outcome:
        def work(run: RunInProgress) -> None:
            run.results.add_outputs(self.result.returned)

        return scope.run(work)


@dataclass(frozen=True)
class CompiledGraph:
    """A private copy of the real graph, through Grappler or XLA. It touches nothing but private variables."""

    graph: BoundGraph
    copy: CompiledCopy
    # For each of the user's iterators, the batches that a private one gives instead.
    batches: Mapping[TensorKey, list[Batch]]
    config: ConfigProto

    def run(self, scope: Scope) -> Outcome:
        def work(run: RunInProgress) -> None:
            variables = run.ops.variables
            inputs = [variables.for_writing(t) if tensors.variable_dtype(t) else t for t in self.graph.inputs]
            flat = self.copy.run(inputs, self.batches, run.ops.feed.ends, self.config)
            run.results.add_outputs(self.graph.pack_outputs(flat))

        return scope.run(work)
