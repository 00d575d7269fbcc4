"""trace-error: runs eagerly a call that raised before its graph ran, and finds what tracing lost."""

import ast
import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple, Optional

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, tensors
from tftrace._compat.aliases import Operation, Tensor
from tftrace._log import causes
from tftrace._log.causes import Cause
from tftrace._log.events import Failure, Location
from tftrace._log.evidence import Observation
from tftrace._log.kinds import Kind
from tftrace._log.trace_problems import GRAPH_ONLY, TraceProblem, gist
from tftrace._replay.experiments.reporter import Reporter
from tftrace._replay.outcomes import branches
from tftrace._replay.outcomes.branches import Piece
from tftrace._replay.outcomes.comparison import stop_for
from tftrace._replay.running.executors import EagerPython
from tftrace._replay.running.replayer import Replayer
from tftrace._replay.sandbox.follower import PythonFollower
from tftrace._replay.sandbox.python_values import TENSOR, VARIABLE, glimpse_of, in_words, lacks_a_size
from tftrace._state import places
from tftrace._state.places import Spot
from tftrace._state.saved import SavedValue
from tftrace._state.source import syntax
from tftrace._witness.recorded import Recorded
from tftrace._witness.traces import TensorStore, TraceFacts

_CACHED_FUNCTION = type(functools.cache(id))


class _Explained(NamedTuple):
    """A cause, and the line at which the rank, size, dtype or tensor was lost."""

    cause: Cause
    location: Optional[Location]
    related: tuple[Optional[Location], ...] = ()


def refused_call(replayer: Replayer, reporter: Reporter, recorded: Recorded) -> None:
    """Runs a call that could not be traced eagerly, and reports why only tracing fails."""
    trace = replayer.trace
    failure = trace.event.failure
    assert failure is not None
    call = replayer.prepare(trace.witnesses[0])
    is_leak = failure.problem is TraceProblem.LEAKED_TENSOR
    stores = list(_stores_of_tensors(trace, recorded)) if is_leak else []
    state = [*replayer.state_before_tracing(), *((store.route, store.before) for store in stores)]
    eager = replayer.run(call, EagerPython(call, log=True, after_failed_trace=True), state)
    if eager.stop:
        raise eager.stop
    if eager.error:
        other = places.failure_of(eager.error)
        if failure.problem in GRAPH_ONLY or (other.type != failure.type and other.location != failure.location):
            raise stop_for("eagerly it", eager.error)
        reporter.clear(Kind.TRACE_ERROR, trace.event.function)
        return
    tracing = replayer.retrace(call).tracing.python
    cause, location, related = (
        _raise_in_branch(failure, tracing)
        or _lost_shape(failure, tracing)
        or _lost_dtype(failure, tracing, eager.python, trace.event.call_site)
        or (is_leak and _lost_tensor(failure, stores, list(tracing.staged)))
        or _name_apart(failure, tracing, eager.python)
        or _Explained(causes.TraceFailed(), failure.location)
    )
    related = (failure.location, *related)
    if isinstance(cause, causes.TraceFailed):
        related += (*map(places.locate, list(tracing.staged)[-1:]), trace.event.call_site)
    step = call.witness.step
    reporter.report(
        cause, Observation(), location or failure.location, related=related, step=step, made_up_input=call.is_made_up
    )


def _raise_in_branch(failure: Failure, tracing: PythonFollower) -> Optional[_Explained]:
    at = failure.location
    if at is None or not syntax.raises(at.file, at.line) or not tracing.staged_at_raise:
        return None
    condition = places.locate(tracing.staged_at_raise[0])
    return _Explained(causes.RaiseInBranch(at.source, condition.source), at, (condition,))


def _statements_behind(failure: Failure, run: PythonFollower) -> list[Piece]:
    at = failure.location
    return branches.statements_behind([(at.file, at.line, at.function)], run.lines) if at else []


def _lost_shape(failure: Failure, tracing: PythonFollower) -> Optional[_Explained]:
    """Finds the op at which a rank or a size was lost.

    The shape was asked for under the line that raised, or in an assignment that this line uses.
    """
    speaks_of_unknown = failure.problem is None and re.search(r"\bNone\b|[Uu]nknown", gist(failure.message))
    if failure.location is None or not (failure.problem is TraceProblem.UNKNOWN_SIZE or speaks_of_unknown):
        return None
    # An assignment that reads a shape is a surer sign than the shapes that an op looks at by itself.
    lines = [piece.spot[:2] for piece in _statements_behind(failure, tracing)[1:] if _reads_shape(piece)]
    lines.append((failure.location.file, failure.location.line))
    tensor = next((tracing.vague_tensors[line] for line in lines if line in tracing.vague_tensors), None)
    op = None if tensor is None else _op_that_lost_shape(tensor)
    if tensor is None or op is None:
        return None
    is_rank = tensor.shape.rank is None
    cause = causes.TraceFailed(rank_lost_by=op.type) if is_rank else causes.TraceFailed(size_lost_by=op.type)
    return _Explained(cause, places.user_location(functions.op_stack(op)))


def _reads_shape(piece: Piece) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr in ("shape", "get_shape") for node in ast.walk(piece.node))


def _lost_dtype(
    failure: Failure, tracing: PythonFollower, eager: PythonFollower, call_site: Optional[Location]
) -> Optional[_Explained]:
    """Finds a value that got a fixed dtype by becoming a tensor.

    Eagerly a name on the line that raised holds a number or an array, which ops convert to the dtype they need.
    """
    statements = _statements_behind(failure, tracing) if failure.problem is TraceProblem.NUMPY_DTYPE else []
    if not statements:
        return None
    statement, line = statements[0], statements[0].spot[:2]
    traced, plain = tracing.first_locals.get(line, {}), eager.first_locals.get(line, {})
    for name in (node.id for node in ast.walk(statement.node) if isinstance(node, ast.Name)):
        tensor, value = traced.get(name), plain.get(name)
        if not isinstance(tensor, tf.Tensor) or not isinstance(value, (int, float, np.ndarray, np.generic)):
            continue
        if tensor.dtype.name not in failure.message and not isinstance(value, (np.ndarray, np.generic)):
            continue
        is_argument = _comes_from_an_argument(tensor)
        origin = next((piece for piece in statements[1:] if name in _assigned(piece)), None)
        location = call_site if is_argument else origin and places.locate(origin.spot)
        converted = causes.ConvertedValue(name, type(value).__name__, tensor.dtype.name, is_argument)
        return _Explained(causes.TraceFailed(converted=converted), location)
    return None


def _name_apart(failure: Failure, tracing: PythonFollower, eager: PythonFollower) -> Optional[_Explained]:
    """Finds a name on the line that raised which is a variable or holds a size eagerly, and not while tracing."""
    statements = _statements_behind(failure, tracing)
    if not statements:
        return None
    file, line, function = statements[0].spot
    traced = tracing.locals_at_errors.get((file, line), {})
    # Eager code may have taken another branch, so the names are read at its nearest line of the same function.
    in_file = [number for name, number in eager.first_locals if name == file]
    nearby = [number for number in in_file if syntax.spot_of(file, number) == (file, number, function)]
    if not nearby:
        return None
    plain = eager.first_locals[file, min(nearby, key=lambda number: abs(number - line))]
    for name in (node.id for node in ast.walk(statements[0].node) if isinstance(node, ast.Name)):
        if name not in traced or name not in plain:
            continue
        one, other = glimpse_of(plain[name]), glimpse_of(traced[name])
        was_a_variable, lacks = (in_words(one), in_words(other)) == (VARIABLE, TENSOR), lacks_a_size(one, other)
        if was_a_variable or lacks:
            origin = next((piece for piece in statements[1:] if name in _assigned(piece)), statements[0])
            apart = causes.NameApart(name, in_words(one), in_words(other), was_a_variable, lacks)
            return _Explained(causes.TraceFailed(apart=apart), places.locate(origin.spot))
    return None


def _assigned(piece: Piece) -> set[str]:
    return {node.id for node in ast.walk(piece.node) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _comes_from_an_argument(tensor: Tensor) -> bool:
    while alike := [given for given in tensor.op.inputs if given.dtype == tensor.dtype and given.op.type != "Const"]:
        tensor = alike[0]
    tensor = functions.eager_original(tensor)
    if not tensors.is_symbolic(tensor):
        return False
    return tensor.op.type == "Placeholder" and not functions.is_control_flow_graph(tensor.graph)


def _stores_of_tensors(failed: TraceFacts, recorded: Recorded) -> Iterator[TensorStore]:
    """Yields each place where a trace may have left a symbolic tensor, with what eager code would find there."""
    latest_first = [failed, *reversed(recorded.traces)]
    yield from (store for trace in latest_first for store in trace.tensor_stores)
    for read in (read for trace in latest_first for read in trace.reads):
        uncached = read.traced.value.__wrapped__ if type(read.traced.value) is _CACHED_FUNCTION else None
        if uncached is not None and hasattr(uncached, "__code__"):
            location = places.locate_code(uncached.__code__)
            yield TensorStore(f"the cache of {read.access.path}", read.route, SavedValue(uncached), location)


def _lost_tensor(failure: Failure, stores: list[TensorStore], staged: list[Spot]) -> Optional[_Explained]:
    """Returns the Python container through which a tensor left the loop, branch or function that made it."""
    if stores:
        store = _needed_store(failure, stores)
        alike = [other for other in stores if other.location == store.location]
        resets = tuple(dict.fromkeys(other.reset for other in alike if other.reset))
        return _Explained(causes.TraceFailed(store.path, reset_methods=resets), store.location)
    for file, line, function in staged:
        for name, at in syntax.mutations_under(file, line):
            return _Explained(causes.TraceFailed(name), places.locate((file, at, function)))
    return None


def _needed_store(failure: Failure, stores: list[TensorStore]) -> TensorStore:
    """Picks the store that holds the tensor which the error names."""
    for store in stores:
        if any(tensors.is_symbolic(leaf) and leaf.name in failure.message for leaf in store.route.save().leaves()):
            return store
    return stores[0]


def _op_that_lost_shape(tensor: Tensor) -> Optional[Operation]:
    """Walks back to the op at which a tensor's rank or a size became unknown.

    It returns None where the tensor came into the graph like that, as a batch of any size does.
    """
    while tensor.op.inputs:
        op, vaguest = tensor.op, max(tensor.op.inputs, key=_unknown_sizes)
        unknown_before = _unknown_sizes(vaguest)
        # An op that broadcasts has more unknown sizes than any one input, and yet has lost none.
        may_lose = not unknown_before or tensor.shape.rank is None or any(map(_is_computed_size, op.inputs))
        if unknown_before < _unknown_sizes(tensor) and may_lose:
            return op
        tensor = vaguest
    return None


def _unknown_sizes(tensor: Tensor) -> float:
    shape = tensors.static_shape(tensor)
    return math.inf if shape is None else shape.count(None)


def _is_computed_size(tensor: Tensor) -> bool:
    return tensor.dtype.is_integer and tensor.shape.is_fully_defined() and tf.get_static_value(tensor) is None
