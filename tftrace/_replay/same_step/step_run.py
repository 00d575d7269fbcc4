"""Runs a kept step op by op, from any state, and notes every op with a mark of each tensor."""

import enum
import functools
import re
from collections import Counter
from collections.abc import Collection, Container, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import internals, op_traits, tensors
from tftrace._compat.aliases import Attrs, Tensor, TensorKey
from tftrace._compat.replaying import OpCall
from tftrace._graphs import dataflow, library
from tftrace._graphs.dataflow import Flow, Node
from tftrace._graphs.gradients import densify
from tftrace._log.events import Source
from tftrace._replay.arrays import EPSILON
from tftrace._replay.limits import Stop
from tftrace._replay.ops.draws import SharedDraws
from tftrace._replay.ops.interpreter import GraphPath, Interpreter, SavedGraph
from tftrace._replay.ops.kernels import Noise
from tftrace._replay.ops.runner import OpOrigin, OpRunner, RunOptions
from tftrace._replay.outcomes.comparison import stop_for
from tftrace._replay.running.scope import RunInProgress, Scope
from tftrace._replay.same_step.marks import Mark, mark_of
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._witness.calls import VariableValue
from tftrace._witness.recorded import StepWitness

# The nodes that lead to an op, and how often it had run before. It is the same in every run of one step.
OpId = tuple[tuple[str, ...], int]
# One output of an op.
Port = tuple[OpId, int]
# The sort and size of a random draw, and how many such came before it.
Draw = tuple[Hashable, int]
INPUT = "(input)"
_CHANGE = "the change of a variable"
_MOST_OPS = 200_000
_LARGEST_DENSE_GRADIENT = 1 << 22
_SEEDS = ("seed", "key", "counter")
_OPAQUE = (tf.resource, tf.variant)


class Sort(enum.Enum):
    """What a result of a step is."""

    OUTPUT = enum.auto()
    LOSS = enum.auto()
    GRADIENT = enum.auto()
    # How a variable was changed.
    CHANGE = enum.auto()


class ResultId(NamedTuple):
    """Names a result. A loss goes by the first variable that it was differentiated for."""

    sort: Sort
    # A variable's key in the log, or the place of an output.
    subject: int
    repeat: int = 0


class StepResult(NamedTuple):
    """One result of a run, with the keys of the tensors that hold it."""

    name: str
    mark: Mark
    keys: tuple[TensorKey, ...]


class Setup(NamedTuple):
    """How one run differs from what the step really started from."""

    starts: Mapping[TensorKey, VariableValue] = {}
    # Values that take the place of these outputs.
    pins: Mapping[Port, Tensor] = {}
    # The random bits of the other step.
    draws: Mapping[Hashable, list[Tensor]] = {}
    passes: int = 1
    # The other step's batch has only so many rows. They are repeated, and only the first of each tensor are marked.
    marked_rows: Optional[int] = None
    # The variables whose values after the step are kept whole.
    wanted_variables: Collection[TensorKey] = ()
    # The outputs that are kept whole, besides the batch.
    kept: Container[Port] = ()

    def with_pins(self, pins: Mapping[Port, Tensor]) -> "Setup":
        return self._replace(pins={**self.pins, **pins})


class Lineage(NamedTuple):
    """What a tensor was computed from."""

    # The keys of the tensors of the batch.
    data: frozenset[TensorKey] = frozenset()
    is_learned: bool = False
    is_drawn: bool = False


@dataclass(eq=False)
class StepOp(Node):
    """An op of one run. A write to a variable has an output that stands for the new value, and later reads take it."""

    id: OpId = ((), 0)
    origin: OpOrigin = field(default_factory=OpOrigin)
    attrs: Attrs = ()
    variables: tuple[TensorKey, ...] = ()
    writes: bool = False


@dataclass(eq=False)
class StepRun:
    """What one run of a step did."""

    ops: list[StepOp] = field(default_factory=list)
    marks: dict[TensorKey, Mark] = field(default_factory=dict)
    lineages: dict[TensorKey, Lineage] = field(default_factory=dict)
    ports: dict[TensorKey, Port] = field(default_factory=dict)
    # In the order in which they came about.
    results: dict[ResultId, StepResult] = field(default_factory=dict)
    # The tensors of the batch, and those that were asked for.
    kept: dict[Port, Tensor] = field(default_factory=dict)
    batch: list[TensorKey] = field(default_factory=list)
    draws: dict[Hashable, list[Tensor]] = field(default_factory=dict)
    # The place among `ops` of each draw whose bits are shared.
    draw_positions: dict[Draw, int] = field(default_factory=dict)
    values_after: dict[TensorKey, np.ndarray] = field(default_factory=dict)
    total_loss: float = 0.0
    # It drew from a kernel's own stream, whose real numbers were not kept.
    has_new_draws: bool = False

    @functools.cached_property
    def flow(self) -> Flow:
        return Flow(self.ops)

    def lineage(self, key: TensorKey) -> Lineage:
        return self.lineages.get(key, Lineage())

    @functools.cached_property
    def _times_run(self) -> Counter[tuple[str, ...]]:
        return Counter(op.id[0] for op in self.ops)

    def in_next_pass(self, port: Port) -> Port:
        """Returns where a further pass would have this output, if it took the same turns."""
        (path, earlier), index = port
        return (path, earlier + self._times_run[path]), index

    def behind(self, *sorts: Sort) -> set[StepOp]:
        """Returns the ops that results of these sorts are computed from, as far back as the variables."""
        keys = [key for at, result in self.results.items() if at.sort in sorts for key in result.keys]
        return set(self.flow.ancestors(keys, lambda op: not op.writes))

    @functools.cached_property
    def forward(self) -> set[StepOp]:
        return self.behind(Sort.LOSS, Sort.OUTPUT)

    @property
    def takes_turns(self) -> bool:
        """Says whether a loss reads what an update of the same step wrote, as a GAN's second loss does."""
        makers = [self.flow.producers.get(key) for op in self.forward for key in op.inputs]
        writes = [maker for maker in makers if maker and maker.writes]
        return any(self.lineage(key).data for write in writes for key in write.inputs)

    @functools.cached_property
    def model(self) -> set[StepOp]:
        """Returns the forward pass up to the last op in which data meets a weight."""
        return set(self.flow.ancestors(self._after_weights, lambda op: not op.writes and dataflow.carries_values(op)))

    @functools.cached_property
    def _after_weights(self) -> list[TensorKey]:
        return [key for op in self.forward if self._meets_a_weight(op) for key in op.outputs]

    @functools.cached_property
    def model_inputs(self) -> frozenset[TensorKey]:
        """Returns the tensors of the batch that reach a weight. The others are labels, or weights of the rows."""
        return frozenset().union(*(self.lineage(key).data for key in self._after_weights))

    def _meets_a_weight(self, op: StepOp) -> bool:
        given = [(self.lineage(key), self.marks[key]) for key in op.inputs if key in self.marks]
        has_data = any(lineage.data and mark.shape for lineage, mark in given)
        has_weight = any(lineage.is_learned and not lineage.data and mark.shape for lineage, mark in given)
        return has_data and (has_weight or bool(op.variables))


class _Enough(Stop):
    """The run has given what it was made for."""


class RunnableStep:
    """One run's step, for the length of one comparison."""

    def __init__(
        self, sandbox: Sandbox, witness: StepWitness, rows: Optional[int], replicas: int, draws: SharedDraws
    ) -> None:
        """With several replicas, its results are the first one's loss and gradients, times their number."""
        self.sandbox, self.witness, self.replicas, self._draws = sandbox, witness, replicas, draws
        self.program = SavedGraph(witness.source, witness.gradients, ())
        given = [tensor for tensor in (*sum(witness.batches[:1], ()), *witness.inputs) if _has_rows(tensor)]
        self.rows = rows or (int(max(given, key=tensors.byte_size).shape[0]) if given else 0)
        self.handles = {tensors.key_of(each): each for each in witness.inputs if tensors.variable_dtype(each)}
        self._starts = {tensors.key_of(start.handle): start for start in witness.variables}

    def log_key(self, handle: TensorKey) -> int:
        return self.witness.log_keys.get(handle, handle)

    def layer_of(self, op: StepOp) -> str:
        """Returns the name of the innermost Keras layer that ran an op, if any did."""
        return self.witness.source.layer(op.origin.function, op.origin.node.name) if op.origin.node else ""

    def value_of(self, handle: TensorKey) -> Tensor:
        if handle in self._starts:
            return self._starts[handle].value
        return tensors.read(self.handles[handle], tensors.variable_dtype(self.handles[handle]))

    def run(self, setup: Setup, noise: Optional[Noise] = None, only: Optional[Collection[Port]] = None) -> StepRun:
        """Runs the step, and raises Stop if it cannot.

        With `only`, it marks nothing, and ends once it has kept those tensors.
        """
        run = StepRun()
        scope = Scope(self.sandbox, self.witness.batches, self.witness.python_calls, self._draws)
        # What a Python call once answered holds only for the inputs that it had.
        options = RunOptions(noise=noise, plays_back=not (setup.starts or setup.pins or setup.passes > 1))
        with scope.entered({**self._starts, **setup.starts}.values()):
            outcome = scope.run(lambda running: _Runner(self, setup, only, running, run).run(), options)
        if outcome.stop and not isinstance(outcome.stop, _Enough):
            raise outcome.stop
        if outcome.error is not None:
            if not isinstance(outcome.error, tf.errors.OpError):
                raise outcome.error
            raise stop_for("its step", outcome.error)
        return run

    def values_after(self, handles: Collection[TensorKey]) -> dict[TensorKey, np.ndarray]:
        """Returns the whole values that the step leaves in those of these variables that it writes."""
        return self.run(Setup(wanted_variables=handles)).values_after

    def fetch(self, setup: Setup, ports: Collection[Port]) -> dict[Port, Tensor]:
        kept = self.run(setup._replace(kept=ports), only=ports).kept if ports else {}
        return {port: kept[port] for port in ports if port in kept}


class _Runner:
    """Stands between the interpreter and the ops for one run, and fills its `StepRun`."""

    def __init__(
        self, step: RunnableStep, setup: Setup, only: Optional[Collection[Port]], running: RunInProgress, run: StepRun
    ) -> None:
        self._step, self._setup, self._only, self._run = step, setup, only, run
        self._ops: OpRunner = running.ops
        self._counts: Counter[Hashable] = Counter()
        self._versions: dict[TensorKey, TensorKey] = {}
        self._optional_batches: set[TensorKey] = set()
        self._has_gradient = False

    def run(self) -> None:
        step = self._step
        try:
            inputs = [self._argument(index, tensor) for index, tensor in enumerate(step.witness.inputs)]
            for _ in range(self._setup.passes):
                self._pass(inputs)
            if self._only is None and step.replicas == 1:
                self._note_changes()
        finally:
            self._ops.variables.written.clear()

    def _pass(self, inputs: list[Tensor]) -> None:
        program, self._has_gradient, self._ops.feed.taken = self._step.program, False, 0
        interpreter = Interpreter(program, self._ops, GraphPath(), on_gradient=self._note_gradient, run_op=self._run_op)
        try:
            outputs = interpreter.call(program.source.root, inputs)
        except _NextStep:
            return
        for index, (name, tensor) in enumerate(zip(self._step.witness.outputs, outputs)):
            self._add_result(Sort.OUTPUT, index, name, [tensor])

    def _argument(self, index: int, tensor: Tensor) -> Tensor:
        if not _has_rows(tensor) or tensor.shape[0] != self._step.rows:
            return tensor
        op, origin = OpCall(INPUT, [], (), 1), OpOrigin(path=(f"{INPUT} {index}",))
        return self._finish(op, origin, [tensors.alias_of(tensor)], is_batch=True)[0]

    def _run_op(self, op: OpCall, origin: OpOrigin) -> list[Tensor]:
        reads_batch = op.type in library.ITERATOR_READS
        if reads_batch and self._has_gradient and self._ops.feed.taken >= len(self._step.witness.batches):
            raise _NextStep
        if self._step.replicas > 1 and op_traits.joins_devices(op.type):
            # What comes of it is no result, as the update is not compared.
            return [tensors.alias_of(op.inputs[0])]
        outputs = self._draw(op, origin) if op_traits.always_draws(op.type) else self._ops.run(op, origin)
        is_batch = reads_batch or (bool(op.inputs) and tensors.key_of(op.inputs[0]) in self._optional_batches)
        if is_batch:
            self._optional_batches.update(tensors.key_of(each) for each in outputs if each.dtype == tf.variant)
        return self._finish(op, origin, outputs, is_batch)

    def _draw(self, op: OpCall, origin: OpOrigin) -> list[Tensor]:
        """Runs a random op.

        Both steps get the same bits for their nth draw of one sort and size, however each is seeded.
        """
        names = [argument.name for argument in internals.op_def(op.type).input_arg]
        self._run.has_new_draws |= op_traits.keeps_random_state(op.type)
        if set(names) <= {"shape", "alg", "algorithm", "resource", *_SEEDS}:
            outputs = self._ops.run(op, origin)
            family = re.sub(r"State(less|ful)|Random|Standard|V\d", "", op.type)
            shape = tuple(outputs[0].shape)
            if self._setup.marked_rows and shape[:1] == (self._step.rows,):
                shape = (self._setup.marked_rows, *shape[1:])
            key = self._numbered((family, shape, outputs[0].dtype.is_floating))
            self._run.draw_positions[key] = len(self._run.ops)
            shared = self._run.draws[key] = self._setup.draws.get(key, outputs)
            return [_fitted(shared[0], outputs[0], may_change_rows=False)]
        seeds = [index for index, name in enumerate(names) if name in _SEEDS and len(names) == len(op.inputs)]
        key, inputs = self._numbered(op.type), list(op.inputs)
        self._run.draws[key] = self._setup.draws.get(key, [inputs[index] for index in seeds])
        for index, seed in zip(seeds, self._run.draws[key]):
            inputs[index] = _fitted(seed, inputs[index], may_change_rows=False)
        return self._ops.run(op._replace(inputs=inputs), origin)

    def _numbered(self, sort: Hashable) -> tuple[Hashable, int]:
        self._counts[sort] += 1
        return sort, self._counts[sort] - 1

    def _finish(self, op: OpCall, origin: OpOrigin, outputs: list[Tensor], is_batch: bool) -> list[Tensor]:
        """Puts the pins in, and notes the op."""
        op_id: OpId = origin.path, self._numbered(origin.path)[1]
        pins, takes_any_rows = self._setup.pins, self._step.witness.takes_any_rows and not self._setup.marked_rows
        outputs = list(outputs)
        for index, output in enumerate(outputs):
            port = op_id, index
            if port in pins:
                outputs[index] = _fitted(pins[port], output, may_change_rows=is_batch and takes_any_rows)
            if port in self._setup.kept or (self._only is None and is_batch and _has_rows(output)):
                self._run.kept[port] = outputs[index]
        if self._only is None:
            self._note(op, origin, op_id, outputs, is_batch)
        elif len(self._run.kept) == len(self._only):
            raise _Enough("it has what was asked for")
        return outputs

    def _note(self, op: OpCall, origin: OpOrigin, op_id: OpId, outputs: list[Tensor], is_batch: bool) -> None:
        run = self._run
        if len(run.ops) > _MOST_OPS:
            raise Stop(f"its step has more than {_MOST_OPS:,} ops")
        handles = tuple(key for key in map(tensors.key_of, op.inputs) if key in self._step.handles)
        inputs = (*map(tensors.key_of, op.inputs), *(self._versions[key] for key in handles if key in self._versions))
        made = tuple(map(tensors.key_of, outputs))
        lineage = self._lineage_after(op, handles)
        for index, (key, output) in enumerate(zip(made, outputs)):
            run.ports[key], run.lineages[key] = (op_id, index), lineage
            if is_batch and _has_rows(output):
                run.batch.append(key)
                run.lineages[key] = Lineage(frozenset([key]))
        for tensor in (*op.inputs, *outputs):
            self._mark(tensor)
        writes = bool(handles) and not op_traits.only_reads(op.type)
        if writes:
            made += (-len(run.ops) - 1,)
            self._versions.update(dict.fromkeys(handles, made[-1]))
        noted = StepOp(op.type, inputs, made, origin.stack, position=len(run.ops), id=op_id, origin=origin)
        noted.attrs, noted.variables, noted.writes = op.attrs, handles, writes
        run.ops.append(noted)

    def _lineage_after(self, op: OpCall, handles: tuple[TensorKey, ...]) -> Lineage:
        if op.type in dataflow.SHAPE_ONLY:
            return Lineage()
        given = [self._run.lineage(tensors.key_of(op.inputs[index])) for index in _value_inputs(op)]
        reads_floats = any(tensors.holds_floats(self._step.handles[key]) for key in handles)
        return Lineage(
            frozenset().union(*(each.data for each in given)),
            reads_floats or any(each.is_learned for each in given),
            op_traits.always_draws(op.type) or any(each.is_drawn for each in given),
        )

    def _mark(self, tensor: Tensor) -> Optional[Mark]:
        key, rows = tensors.key_of(tensor), self._setup.marked_rows
        if key not in self._run.marks and tensor.dtype not in _OPAQUE:
            array = tensors.host_view(tensor)
            is_cut = rows and array.ndim and self._run.lineage(key).data and not len(array) % self._step.rows
            part = array[: len(array) // self._step.rows * (rows or 0)] if is_cut else array
            self._run.marks[key] = mark_of(part, array.shape)
        return self._run.marks.get(key)

    def _note_gradient(self, sources: tuple[Source, ...], groups: list[list[Tensor]]) -> None:
        variables = [source.variable for source in sources if source.variable is not None and not source.missing]
        if not variables:
            return
        self._has_gradient = True
        replicas = self._step.replicas
        if self._only is not None or (replicas > 1 and self._counts[Sort.GRADIENT, variables[0]]):
            return
        loss = tensors.host_view(groups[0][0])
        total = np.asarray(loss.sum(dtype=np.float64))
        self._run.total_loss += float(total)
        mark = mark_of(total.astype(loss.dtype), loss.shape)
        self._add_result(Sort.LOSS, variables[0], "the loss", groups[0], mark)
        for source, parts in zip((source for source in sources if not source.missing), groups[1:]):
            if source.variable is not None:
                sparse = _sparse_mark(parts, source) if len(parts) > 1 else None
                self._add_result(Sort.GRADIENT, source.variable, f"the gradient of {source.name}", parts, sparse)

    def _add_result(
        self, sort: Sort, subject: int, name: str, parts: list[Tensor], mark: Optional[Mark] = None
    ) -> None:
        mark = mark or (self._mark(parts[0]) if self._only is None else None)
        if mark is not None:
            at = ResultId(sort, subject, self._numbered((sort, subject))[1])
            self._run.results[at] = StepResult(name, mark.times(self._step.replicas), tuple(map(tensors.key_of, parts)))

    def _note_changes(self) -> None:
        for key in list(self._ops.variables.written):
            before, after = map(tensors.host_view, self._ops.variables.give_up(key))
            if key in self._setup.wanted_variables:
                self._run.values_after[key] = after
            if key in self._versions and before.dtype.name in EPSILON and before.shape == after.shape:
                mark = mark_of(after - before)
                # The change is rounded as the whole value is.
                floor = max(mark.floor, mark_of(after).floor / 8) if mark.length else 0.0
                at = ResultId(Sort.CHANGE, self._step.log_key(key))
                self._run.results[at] = StepResult(_CHANGE, mark._replace(floor=floor), (self._versions[key],))


class _NextStep(Exception):
    """A call that takes several steps has come to its second."""


def _has_rows(tensor: Tensor) -> bool:
    return tensor.dtype not in _OPAQUE and bool(tensor.shape.rank)


def _value_inputs(op: OpCall) -> Collection[int]:
    """Returns the places of the inputs that are no shapes or axes."""
    return [index for index in range(len(op.inputs)) if index not in op_traits.shape_inputs(op.type)]


def _fitted(value: Tensor, like: Tensor, may_change_rows: bool) -> Tensor:
    """Returns the value with the other's type and shape. Rows are repeated or left out where their number must stay."""
    array = tensors.exact_values(value)
    if may_change_rows and like.shape.rank:
        array = array.reshape(len(array), *like.shape[1:])
    else:
        array = array.reshape(like.shape) if array.size == like.shape.num_elements() else np.resize(array, like.shape)
    return tf.constant(array if like.dtype == tf.string else array.astype(like.dtype.as_numpy_dtype), like.dtype)


def _sparse_mark(parts: list[Tensor], source: Source) -> Mark:
    values, indices = map(tensors.host_view, parts)
    if np.prod([size or 1 for size in source.shape or ()]) <= _LARGEST_DENSE_GRADIENT:
        return mark_of(densify(values, indices, source.shape))
    rows, places = np.unique(indices, return_inverse=True)
    return mark_of(densify(values, places, (len(rows),)))
