"""Collects the eager ops and the graph calls of one step, with what they started from."""

import functools
from collections.abc import Iterable, Mapping
from typing import Callable, NamedTuple, Optional

import numpy as np
import tensorflow as tf

from tftrace._capture.eager_ops import user_line
from tftrace._compat import internals, op_calls, op_traits, python_calls, tensors
from tftrace._compat.aliases import AtomicFunction, FuncGraph, Handle, Nest, Tensor, TensorKey
from tftrace._compat.patching import Args
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._graphs.step_graph import EagerCall, HiddenRead, InLayer, LayerSpan, Made, Operand, StepGraph
from tftrace._log.events import Source
from tftrace._witness.calls import Batch, PythonCall, VariableValue, size_of
from tftrace._witness.gradients import GraphGradient, gradients_in
from tftrace._witness.recorded import StepWitness

_MOST_CALLS = 100_000
_MOST_EARLY_CALLS = 4096
# Where that many ops go by so often without a tape, or so many graphs, the program is not about to train.
_MOST_RESTARTS = 3
_MOST_EARLY_GRAPHS = 64
# Measured with tracemalloc.
_BYTES_PER_CALL = 600
# Counters, rates and seeds are kept even where the weights do not fit.
_ALWAYS_KEPT_BYTES = 64
# With one of these, a batch is cut out of the whole data.
_SELECTING = frozenset({"GatherV2", "Gather", "StridedSlice", "Slice"})


class EagerGradient(NamedTuple):
    """A gradient that an eager tape gave: the target, and then the parts of each gradient that is not missing."""

    sources: tuple[Source, ...]
    tensors: list[list[Operand]]


class StepOps:
    """Listens to the eager ops of one thread.

    The ops before `begin` are *early*. Only those of them count whose results the step uses, and none that writes.
    """

    def __init__(
        self, function_named: Callable[[str], Optional[AtomicFunction]], layers: list[InLayer], room: int
    ) -> None:
        """`layers` is the thread's stack of running layers. `room` is in bytes."""
        self._function_named, self._layers, self._room = function_named, layers, room
        self._calls: list[EagerCall] = []
        self._made: dict[TensorKey, Made] = {}
        self._given: set[int] = set()
        self._aliases: dict[TensorKey, Handle] = {}
        self._starts: dict[TensorKey, VariableValue] = {}
        self._gradients: list[EagerGradient] = []
        self._outputs: dict[str, Operand] = {}
        self._real_outputs: dict[str, Tensor] = {}
        self._first: Optional[int] = None
        self._end = 0
        self._is_initialising = False
        self._data_bytes = self._variable_bytes = 0
        # The variables that have got a gradient, and those of them that have been written since.
        self.trained: set[TensorKey] = set()
        self.updated: set[TensorKey] = set()
        self.has_all_values = self.is_whole = self.takes_any_rows = self.is_listening = True
        self._restarts = self._graph_calls = self._bytes_at_end = 0

    @property
    def has_begun(self) -> bool:
        return self._first is not None

    @property
    def bytes(self) -> int:
        """The variables count twice, since their handles keep them alive too."""
        return self._data_bytes + 2 * self._variable_bytes * self.has_all_values + _BYTES_PER_CALL * len(self._calls)

    def begin(self) -> None:
        if self._first is None:
            self._first = self._end = len(self._calls)

    def extend(self) -> None:
        """All ops so far belong to the step. Those after the last call of this do not."""
        self._end, self._bytes_at_end = len(self._calls), self._data_bytes
        self.is_whole = self.is_listening

    def before_op(self, fast: bool, args: Args) -> None:
        if self.has_begun and self.is_listening and _may_write(args[op_calls.TYPE_POSITION[fast]]):
            handles = self._variables_in(op_calls.flat_inputs(_inputs_and_attrs(fast, args)[0]))
            have_values = [self._keep_value(handle) for handle in handles]
            self._is_initialising = not all(have_values)

    def after_op(self, fast: bool, args: Args, result: Nest) -> None:
        op_type, is_initialising = op_calls.op_type(fast, args), self._is_initialising
        self._is_initialising = False
        if is_initialising or not self.is_listening or _is_outside_the_step(op_type):
            return
        inputs, attrs = _inputs_and_attrs(fast, args)
        outputs = [] if result is None else op_calls.flat_inputs([result])
        given = op_calls.flat_inputs(inputs)
        if any(output.dtype == tf.resource for output in outputs) and internals.op_def(op_type):
            self._aliases.update(zip(map(tensors.key_of, outputs), self._variables_in(given)))
            return
        function = None if internals.op_def(op_type) else self._function_named(library.original_name(op_type))
        if function is None and not self._belongs(op_type, given):
            return
        operands = [list(map(self.operand, each)) if _is_list(each) else self.operand(each) for each in inputs]
        if function is not None:
            operands = _without_iterators(function, operands)
            self._graph_calls += 1
        made = [Made(tensors.key_of(output), output.dtype) for output in outputs]
        self._made.update((each.key, each) for each in made)
        spot, layer = next(iter(user_line()), None), self._layers[-1] if self._layers else None
        self._calls.append(EagerCall(op_type, operands, tuple(attrs), fast, made, spot, layer, function))
        if self.has_begun:
            self._note_variables(self._calls[-1])
        self._stay_in_room()

    def _belongs(self, op_type: str, given: list[Nest]) -> bool:
        """The result of an op that does not belong counts as data."""
        if internals.op_def(op_type) is None:
            self.is_listening = not self.has_begun
            return False
        outside = [each for each in given if not tensors.is_eager(each) or tensors.key_of(each) not in self._made]
        if any(tensors.is_eager(each) and each.dtype == tf.variant for each in outside):
            return False
        if op_type in _SELECTING and outside and outside[0] is given[0] and not isinstance(given[0], tf.Variable):
            return self.has_begun and size_of(given[:1]) < self._room // 8
        if self.has_begun:
            return True
        # A counter or a seed that was read early has moved on by the time that its value is kept.
        reads_counter = not all(map(tensors.holds_floats, self._variables_in(given)))
        return not reads_counter and not _may_write(op_type)

    def operand(self, value: Nest) -> Operand:
        if isinstance(value, tf.Variable):
            return HiddenRead(value.handle, value.dtype)
        if tensors.is_eager(value):
            key = tensors.key_of(value)
            if key in self._made:
                return self._made[key]
            if key not in self._given:
                self._given.add(key)
                self._data_bytes += tensors.byte_size(value)
            return self._aliases.get(key, value)
        if isinstance(value, np.ndarray):
            self._data_bytes += value.nbytes
            # An array that does not fit ends the listening, and is not used.
            return value.copy() if self._data_bytes <= self._room else 0.0
        return value

    def _variables_in(self, given: Iterable[Nest]) -> list[Handle]:
        handles = (each.handle if isinstance(each, (HiddenRead, tf.Variable)) else each for each in given)
        resources = [each for each in handles if tensors.is_eager(each) and each.dtype == tf.resource]
        aliased = (self._aliases.get(tensors.key_of(each), each) for each in resources)
        return [each for each in aliased if tensors.variable_dtype(each)]

    def _note_variables(self, call: EagerCall) -> None:
        handles = self._variables_in(call.operands())
        for handle in handles:
            self._keep_value(handle)
        written = self.trained.intersection(map(tensors.key_of, handles))
        if written and call.function is None and _may_write(call.type):
            self.updated |= written
            self.extend()

    def _keep_value(self, handle: Handle) -> bool:
        """Keeps the value that a variable has before the step.

        False for one that has none yet; the op that gives it one is no part of the step.
        """
        key = tensors.key_of(handle)
        if key in self._starts:
            return True
        if not tensors.host_view(internals.execute("VarIsInitializedOp", [handle], (), 1)[0]):
            return False
        dtype = tf.as_dtype(tensors.variable_dtype(handle))
        size = int(np.prod(tensors.variable_shape(handle))) * dtype.size
        self._variable_bytes += size
        if self.has_all_values and self.bytes > self._room:
            self.has_all_values = False
            self._starts = {at: _if_small(start) for at, start in self._starts.items()}
        is_kept = self.has_all_values or size <= _ALWAYS_KEPT_BYTES
        self._starts[key] = VariableValue(handle, tensors.to_host(tensors.read(handle, dtype)) if is_kept else None)
        return True

    def _stay_in_room(self) -> None:
        if self.has_begun:
            self.is_listening = self._data_bytes <= self._room and len(self._calls) <= _MOST_CALLS
            return
        has_many_calls = len(self._calls) > _MOST_EARLY_CALLS or self._graph_calls > _MOST_EARLY_GRAPHS
        if has_many_calls or self._data_bytes > self._room // 4:
            for held in (self._calls, self._made, self._given):
                held.clear()
            self._data_bytes, self._restarts = 0, self._restarts + 1
            self.is_listening = self._restarts < _MOST_RESTARTS and self._graph_calls <= _MOST_EARLY_GRAPHS

    def keep_early_values(self, also_used: Iterable[Nest] = ()) -> None:
        """Keeps the values of the variables that only early ops have read. Call it before the first update."""
        used = [self._made.get(tensors.key_of(each)) for each in also_used if tensors.is_eager(each)]
        for call in self._needed(self._calls, list(filter(None, used)), keeps_all=True):
            for handle in self._variables_in(call.operands()):
                self._keep_value(handle)

    def add_gradient(self, sources: tuple[Source, ...], groups: list[list[Tensor]]) -> None:
        self._gradients.append(EagerGradient(sources, [list(map(self.operand, group)) for group in groups]))
        self.extend()

    def add_outputs(self, outputs: Mapping[str, Tensor]) -> None:
        self._outputs = {name: self.operand(tensor) for name, tensor in outputs.items()}
        self._real_outputs = {name: tensors.to_host(tensor) for name, tensor in outputs.items()}
        self._data_bytes += size_of(outputs.values())
        self.extend()

    def close(self) -> None:
        """Lets go of all that the step's results do not need."""
        results = op_calls.flat_inputs(group for gradient in self._gradients for group in gradient.tensors)
        self._calls = self._needed(self._calls[: self._end], [*results, *self._outputs.values()], keeps_all=False)
        used = {tensors.key_of(each) for call in self._calls for each in self._variables_in(call.operands())}
        self._starts = {key: start for key, start in self._starts.items() if key in used}
        self._data_bytes = self._bytes_at_end
        self.takes_any_rows &= all(call.function is not None for call in self._calls)
        for held in (self._made, self._given, self._aliases):
            held.clear()

    def _needed(self, calls: list[EagerCall], results: list[Operand], keeps_all: bool) -> list[EagerCall]:
        """The calls that write (with `keeps_all`, all but the early ones), and those that they or the results need."""
        wanted = {each.key for each in results if isinstance(each, Made)}
        needed = []
        for position in reversed(range(len(calls))):
            call = calls[position]
            is_root = position >= (self._first or 0) and (keeps_all or _may_write(call.type))
            if is_root or any(made.key in wanted for made in call.outputs):
                wanted.update(each.key for each in call.operands() if isinstance(each, Made))
                needed.append(call)
        return needed[::-1]

    def witness(
        self, spans: Mapping[FuncGraph, list[LayerSpan]], batches: list[Batch], answers: list[PythonCall]
    ) -> StepWitness:
        """Makes the witness of a step that has been closed."""
        graph = StepGraph(self._calls, spans)
        own = [
            GraphGradient(sources, [list(map(graph.reference, group)) for group in groups])
            for sources, groups in self._gradients
        ]
        for output in self._outputs.values():
            graph.add_output(output)
        gradients = {name: gradients_in(graph, name) if name != graph.root else own for name in graph.names()}
        variables = tuple(start for start in self._starts.values() if start.value is not None)
        return StepWitness(
            source=graph,
            gradients=gradients,
            inputs=tuple(graph.inputs),
            variables=variables,
            batches=tuple(batches),
            python_calls=tuple(answers),
            outputs=self._real_outputs,
            takes_any_rows=self.takes_any_rows,
            is_as_it_was=self.has_all_values,
        )


def _if_small(start: VariableValue) -> VariableValue:
    is_small = start.value is not None and tensors.byte_size(start.value) <= _ALWAYS_KEPT_BYTES
    return start if is_small else start._replace(value=None)


def _inputs_and_attrs(fast: bool, args: Args) -> tuple[Iterable[Nest], Nest]:
    if not fast:
        return op_calls.slow_inputs_and_attrs(args)
    return op_calls.fast_inputs_and_attrs(args, len(internals.op_def(op_calls.op_type(fast, args)).input_arg))


def _is_list(given: Nest) -> bool:
    return isinstance(given, (list, tuple))


@functools.lru_cache(maxsize=4096)
def _may_write(op_type: "str | bytes") -> bool:
    """Whether an op may write to a resource, as any function may."""
    name = tf.compat.as_str(op_type)
    declared = internals.op_def(name)
    if declared is None:
        return True
    return not op_traits.only_reads(name) and any(each.type == tf.resource for each in declared.input_arg)


@functools.lru_cache(maxsize=4096)
def _is_outside_the_step(op_type: str) -> bool:
    """Whether an op only feeds the step, or tells the world of it."""
    if internals.op_def(op_type) is None:
        return False
    is_plumbing = any(word in op_type for word in ("Dataset", "Iterator", "Summary", "DestroyResource", "Mutex"))
    return is_plumbing or op_type in python_calls.OPS or op_traits.has_unknown_effect(op_type)


def _without_iterators(function: AtomicFunction, operands: list[Nest]) -> list[Nest]:
    """Replaces the iterators among a call's operands.

    An iterator would keep its whole dataset alive, and a replay is served the kept batches.
    """
    source = None
    for index, given in enumerate(operands):
        if tensors.is_eager(given) and given.dtype in (tf.resource, tf.variant) and not tensors.variable_dtype(given):
            source = source or Library(function)
            if any("Iterator" in user.op or op_traits.takes_dataset(user.op) for user in source.users_of_input(index)):
                operands[index] = tensors.placeholder(is_resource=given.dtype == tf.resource)
    return operands
