"""Runs the call behind a finding again, and cuts from its log the snippets in which its fault may show."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, internals, op_traits, replaying, tensors
from tftrace._compat.aliases import ArgDef, DType, Nest, OpDef, Tensor, TensorKey
from tftrace._compat.op_traits import OP_SEED, SEED
from tftrace._graphs.dataflow import Flow, Node
from tftrace._log import causes
from tftrace._log.causes import Phase
from tftrace._log.evidence import Evidence
from tftrace._replay.experiments import non_finite
from tftrace._replay.ops.interpreter import is_unrepeatable
from tftrace._replay.ops.runner import with_arguments
from tftrace._replay.outcomes.outcome import Outcome
from tftrace._replay.running.replayer import Replayer
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._reproduce import symptoms
from tftrace._reproduce.snippet import Leaf, Operand, Snippet, SnippetStep, has_values
from tftrace._reproduce.symptoms import Compiled, FaultSign
from tftrace._witness.calls import Witness, may_show
from tftrace._witness.recorded import Recorded
from tftrace._witness.traces import TraceFacts

# How many ops before and after the one that a finding names. A compiler may need some on each side for its rewrite.
_WINDOWS = ((2, 0), (5, 0), (3, 1), (5, 2), (12, 4), (40, 8))
_WHOLE = (10_000, 0)
# For a NaN, the op alone says little, so its script begins a little earlier where it can.
_NAN_WINDOWS = ((3, 0), (1, 0), (0, 0))
_NAN_GRADIENT_WINDOWS = (*_NAN_WINDOWS, (1, 1), (2, 2), (2, 4))
# One node runs once for each pass of a loop.
_MOST_ANCHORS = 64
_MOST_STEPS = 2000
_MOST_ENDS = 3
_ALIASES = ("Identity", internals.EAGER_CONST)
# TensorFlow calls these stateful only so that they are never left out.
_CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")


class Case(NamedTuple):
    """A snippet, and what it may show."""

    symptom: FaultSign
    snippet: Snippet
    # Its steps are there to be read, and are not to be taken out.
    keeps_steps: bool = False


def cases_for(evidence: Evidence, recorded: Recorded, sandbox: Sandbox) -> list[Case]:
    """Lists the snippets in which a finding's fault may show.

    The list is empty if these calls do not hold the fault, or its ops cannot stand alone.
    """

    @functools.cache
    def replayer_for(trace: TraceFacts) -> Replayer:
        return Replayer(sandbox, trace, recorded.variable_names, ())

    cause = evidence.cause
    calls = [
        (trace, witness)
        for trace in recorded.traces
        for witness in trace.witnesses
        if trace.event.id == evidence.trace and may_show(evidence, witness.step, witness.call)
    ]
    if isinstance(cause, causes.FirstNonFinite):
        return _for_non_finite(evidence, cause, recorded, sandbox, [witness for _, witness in calls], replayer_for)
    if isinstance(cause, causes.WrongOpGradient) and evidence.trace is None:
        return [case for step in recorded.first_eager_steps for case in _for_slope(evidence, cause, step.program)]
    for trace, witness in calls:
        replayer = replayer_for(trace)
        logged = replayer.interpreted(replayer.prepare(witness), log=True)
        if logged.stop:
            raise logged.stop
        return list(_in_call(evidence, logged))
    return []


def _in_call(evidence: Evidence, logged: Outcome) -> Iterator[Case]:
    cause, flow, failed = evidence.cause, logged.flow, logged.ops.failed
    if isinstance(cause, causes.ChangedValue):
        anchors = [op for op in flow.nodes if op.node is not None and op.node.name == cause.node]
        windows, xla = Windows(flow), isinstance(cause, causes.XlaValue)
        # Where no op was singled out, the node only gives the result that is wrong.
        snippets = list(_snippets(windows, _through_aliases(flow, anchors), (*_WINDOWS, _WHOLE)))
        for is_slight, is_loose in ((False, False), (False, True), (True, False)):
            yield from (
                Case(symptoms.DifferentValue(Compiled(xla, is_loose), is_slight), snippet) for snippet in snippets
            )
    elif isinstance(cause, causes.XlaRaises):
        snippets = list(_snippets(Windows(flow, allows_draws=True), _named(flow, cause.op, evidence)[:1], _WINDOWS))
        yield from (
            Case(symptoms.DifferentEnding(Compiled(xla=True), raises_eagerly=False), snippet) for snippet in snippets
        )
    elif isinstance(cause, causes.WrongOpGradient):
        yield from _for_slope(evidence, cause, flow)
    elif failed is not None:
        xla = isinstance(cause, causes.XlaSkipsError)
        for above, is_loose in itertools.product((0, 2, 5), (False, True)):
            for snippet in Windows(flow).around(failed, above, 0, returns=xla):
                yield Case(symptoms.DifferentEnding(Compiled(xla, is_loose), raises_eagerly=True), snippet)


def _through_aliases(flow: Flow, ops: list[Node]) -> list[Node]:
    found = []
    for op in ops:
        while op.type in ("Identity", "AssignVariableOp") and (producer := _producer_of_value(flow, op)):
            op = producer
        found.append(op)
    return found


def _producer_of_value(flow: Flow, op: Node) -> Optional[Node]:
    return flow.producers.get(op.inputs[1 if op.type == "AssignVariableOp" else 0])


def _named(flow: Flow, op_type: Optional[str], evidence: Evidence) -> list[Node]:
    return [op for op in flow.nodes if op.type == op_type and op.location == evidence.location]


def _snippets(windows: "Windows", anchors: Sequence[Node], sizes: Sequence[tuple[int, int]]) -> Iterator[Snippet]:
    for above, below in sizes:
        for anchor in anchors[: _MOST_ANCHORS if not below else 4]:
            yield from (snippet for snippet in windows.around(anchor, above, below) if snippet.steps)


def _for_slope(evidence: Evidence, cause: causes.WrongOpGradient, flow: Flow) -> Iterator[Case]:
    for snippet in _snippets(Windows(flow), _named(flow, cause.op, evidence), [(0, 0)]):
        # Every input is cast to float64, so none can stay inside the function.
        loose = {key: leaf._replace(is_constant=False) for key, leaf in snippet.leaves.items()}
        yield Case(symptoms.GradientOffSlope(), snippet.with_leaves(loose))


def _for_non_finite(
    evidence: Evidence,
    cause: causes.FirstNonFinite,
    recorded: Recorded,
    sandbox: Sandbox,
    witnesses: list[Witness],
    replayer_for: Callable[[TraceFacts], Replayer],
) -> list[Case]:
    for found in non_finite.search(sandbox, recorded, witnesses, replayer_for):
        if found is None or found.flow is None or found.origin.cause.op != cause.op:
            continue
        if found.origin.location not in (None, evidence.location):
            continue
        by_position = {op.position: op for op in found.flow.nodes}
        ops, windows = [by_position[position] for position in found.origin.positions], Windows(found.flow)
        cases = []
        if found.origin.cause.phase is Phase.BACKWARD:
            snippets = _snippets(windows, ops[:1], _NAN_GRADIENT_WINDOWS)
            cases += [Case(symptoms.NonFiniteGradient(), snippet, keeps_steps=True) for snippet in snippets]
        # For a gradient that only a large upstream one spoils, the backward op itself shows it.
        snippets = _snippets(windows, ops[-1:], _NAN_WINDOWS)
        return [*cases, *(Case(symptoms.NonFiniteValue(), snippet, keeps_steps=True) for snippet in snippets)]
    return []


class Windows:
    """Serves the log of one run. With `allows_draws`, random ops become steps and not leaves."""

    def __init__(self, flow: Flow, allows_draws: bool = False) -> None:
        self._flow, self._allows_draws = flow, allows_draws
        self._steps: dict[Node, Optional[SnippetStep]] = {}
        self._tensors: dict[TensorKey, Tensor] = {}
        self._literals: set[TensorKey] = set()
        # Real keys count up from 0, and a variable's versions down from it.
        self._new_keys = itertools.count(-(2**62))

    def around(self, anchor: Node, above: int, below: int, returns: bool = True) -> Iterator[Snippet]:
        """Snippets that begin `above` ops before the anchor, and end up to `below` ops after it."""
        step = self._step(anchor)
        if step is None:
            return
        for end in self._ends(anchor, below):
            ops = self._ancestors({anchor, end}, above + (below if end is not anchor else 0))
            if ops is not None:
                yield self._snippet(ops, anchor, self._result(end) if returns else None)

    def _result(self, op: Node) -> Optional[TensorKey]:
        step = self._steps[op]
        assert step is not None
        return next((key for key in step.outputs if key not in self._tensors or has_values(self._tensors[key])), None)

    def _ends(self, anchor: Node, below: int) -> list[Node]:
        level = [anchor]
        for _ in range(below):
            following = [user for op in level for user in self._users(op) if self._step(user)]
            level = list(dict.fromkeys(following))[:_MOST_ENDS] or level
        return level

    def _users(self, op: Node) -> Iterator[Node]:
        for user in (user for key in op.outputs for user in self._flow.consumers.get(key, ())):
            yield from self._users(user) if user.type in _ALIASES else [user]

    def _ancestors(self, ops: set[Node], depth: int) -> Optional[list[Node]]:
        """Collects the ops that lead to these, so many levels up.

        It returns None if they need a list or a resource that no step can make.
        """
        found, level = set(ops), list(ops)
        while level and len(found) < _MOST_STEPS:
            keys = [key for step in filter(None, map(self._step, level)) for key in step.inputs]
            level = []
            for key in keys:
                producer, is_needed = self._flow.producers.get(key), not has_values(self._tensors[key])
                if (depth > 0 or is_needed) and producer is not None and self._step(producer):
                    if producer not in found:
                        level.append(producer)
                    found.add(producer)
                elif is_needed:
                    return None
            depth -= 1
        return None if level else sorted(found, key=lambda op: (op.position, op in ops))

    def _snippet(self, ops: list[Node], anchor: Node, result: Optional[TensorKey]) -> Snippet:
        steps = [step._replace(is_anchor=op is anchor) for op in ops if (step := self._steps[op])]
        made = {key for step in steps for key in step.outputs}
        leaves = {key: self._leaf(key) for step in steps for key in step.inputs if key not in made}
        return Snippet(tuple(steps), leaves, result).pruned()

    def _leaf(self, key: TensorKey) -> Leaf:
        tensor, producer = self._tensors[key], self._flow.producers.get(key)
        is_constant = key in self._literals or (producer is not None and producer.type == "Const")
        return Leaf(tensors.exact_values(tensor), tensor.dtype, is_constant)

    def _step(self, op: Node) -> Optional[SnippetStep]:
        if op not in self._steps:
            self._steps[op] = self._new_step(op) if self._can_stand_alone(op) else None
        return self._steps[op]

    def _can_stand_alone(self, op: Node) -> bool:
        definition = internals.op_def(op.type)
        if definition is None or op.type in _ALIASES or not hasattr(tf.raw_ops, op.type):
            return False
        if any(attr.type in ("func", "list(func)", "tensor") for attr in definition.attr):
            return False
        if op_traits.draws_numbers(op.type):
            return self._allows_draws and all(map(has_values, getattr(op, "input_values", ())))
        # A lookup that failed has no output, and is the op that a finding is about.
        is_failed_lookup = op.type == "ResourceGather" and not op.outputs
        return (
            op.type in _CHECKS or is_failed_lookup or not (functions.is_stateful(op.type) or is_unrepeatable(op.type))
        )

    def _new_step(self, op: Node) -> Optional[SnippetStep]:
        named = with_arguments(op)
        if named is None or named.arguments is None:
            return None
        op_type, arguments = _without_state(op.type, dict(named.arguments))
        definition = internals.op_def(op_type)
        accepted = replaying.raw_op_parameters(op_type)
        given = [(arg, arguments[arg.name]) for arg in definition.input_arg]
        dtypes = {arg.type_attr: value.dtype for arg, value in given if arg.type_attr and tf.is_tensor(value)}
        operands = {}
        for arg, value in given:
            dtype = tf.as_dtype(arg.type) if arg.type else dtypes.get(arg.type_attr)
            operands[arg.name] = self._operand(arg, value, dtype)
        attrs = _attrs_to_write(definition, {name: value for name, value in arguments.items() if name in accepted})
        self._tensors.update((tensors.key_of(tensor), tensor) for tensor in named.output_values)
        outputs = named.outputs or tuple(next(self._new_keys) for _ in definition.output_arg)
        return SnippetStep(op_type, operands, attrs, outputs)

    def _operand(self, arg: ArgDef, value: Nest, dtype: Optional[DType]) -> Operand:
        if arg.number_attr or arg.type_list_attr:
            if dtype is None and arg.number_attr:
                dtype = next((item.dtype for item in value if tf.is_tensor(item)), None)
            return tuple(self._key(item, dtype) for item in value)
        return self._key(value, dtype)

    def _key(self, value: Nest, dtype: Optional[DType]) -> TensorKey:
        """Returns the key of an operand, past any Identity ops. Eager code can give an op Python numbers and arrays."""
        tensor = value if tensors.is_eager(value) else tf.convert_to_tensor(value, dtype)
        key = tensors.key_of(tensor)
        self._tensors[key] = tensor
        while (producer := self._flow.producers.get(key)) and producer.type == "Identity" and producer.input_values:
            tensor = producer.input_values[0]
            if tensor.shape != self._tensors[key].shape or tensors.key_of(tensor) == key:
                break
            key = tensors.key_of(tensor)
            self._tensors[key] = tensor
        is_eager_number = producer is not None and producer.type == internals.EAGER_CONST and not tensor.shape.rank
        if not tensors.is_eager(value) or is_eager_number:
            self._literals.add(key)
        return key


def _without_state(op_type: str, arguments: dict[str, Nest]) -> tuple[str, dict[str, Nest]]:
    if op_type == "ResourceGather":
        params = tensors.read(arguments["resource"], tf.as_dtype(arguments["dtype"]))
        axis = arguments.get("batch_dims") or 0
        return "GatherV2", {"params": params, "indices": arguments["indices"], "axis": axis, "batch_dims": axis}
    if op_type == "Assert":
        # Its data only words the message, from the user's names and values.
        return op_type, {"condition": arguments["condition"], "data": ["the check failed"]}
    return op_type, arguments


def _attrs_to_write(definition: OpDef, arguments: dict[str, Nest]) -> dict[str, object]:
    """Returns the attributes that a script must give.

    Seeds are left out, so that no kernel is shared with the user's.
    """
    attrs = {}
    for attr in definition.attr:
        if attr.name in (SEED, OP_SEED) or attr.name not in arguments:
            continue
        if arguments[attr.name] is None and attr.type != "shape":
            continue
        value = _plain(arguments[attr.name], attr.type)
        if value is None or internals.attr_value(value, attr.type, attr.name) != attr.default_value:
            attrs[attr.name] = value
    return attrs


def _plain(value: Nest, kind: str) -> object:
    """Converts an attribute to a value as a script can write it."""
    if kind.startswith("list("):
        return [_plain(item, kind[5:-1]) for item in value]
    if kind == "type":
        return tf.as_dtype(value)
    if kind == "shape":
        shape = tf.TensorShape(value)
        return None if shape.rank is None else shape.as_list()
    if kind == "string":
        text = tf.compat.as_bytes(value)
        return text.decode() if text.isascii() else text
    return np.asarray(value).item()
