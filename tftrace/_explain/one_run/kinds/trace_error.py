"""Words `trace-error`: a function runs eagerly, and raises under tf.function.

TensorFlow's own message seldom says what happened, so each sort of error has its own words here.
"""

import re
import textwrap
from collections.abc import Iterator

import msgspec

from tftrace._explain.finding import Finding, Fix, related_lines
from tftrace._explain.one_run.proof import Words, finding_from
from tftrace._explain.one_run.run import Run
from tftrace._explain.wording import listed, quoted
from tftrace._log.causes import ConvertedValue, NameApart, TraceFailed
from tftrace._log.events import Failure, Raised, Trace
from tftrace._log.evidence import Evidence, Rule
from tftrace._log.kinds import Kind
from tftrace._log.trace_problems import TraceProblem, gist

_LONGEST_QUOTE = 200
_NO_VALUE = "While tracing, a tensor is symbolic and has no value"
# What happened, and the fix.
_WORDING = {
    TraceProblem.READS_VALUE: (
        f"{_NO_VALUE}, so neither .numpy() nor a NumPy function can read it.",
        Fix("Use TensorFlow ops here, or wrap the NumPy code in tf.numpy_function."),
    ),
    TraceProblem.ITERATES: (
        f"{_NO_VALUE}, so Python cannot iterate over it. AutoGraph converts for statements, but not comprehensions, "
        "unpacking, or code that runs with AutoGraph off.",
        Fix("Use vectorised ops, tf.map_fn, or tf.unstack where the length is fixed."),
    ),
    TraceProblem.BRANCHES: (
        f"{_NO_VALUE}, so Python cannot branch on it, and AutoGraph did not convert this test.",
        Fix("Use tf.cond, tf.where or tf.logical_and."),
    ),
    TraceProblem.LEAKED_TENSOR: (
        "A tensor that was made inside a traced loop, branch or other function{leaked} is used outside it, where it "
        "does not exist.",
        Fix(
            "Collect a loop's results in a tf.TensorArray or use tf.scan; hand other tensors on as return values, and "
            "fill a cache before tracing or under tf.init_scope()."
        ),
    ),
    TraceProblem.CREATES_VARIABLES: (
        "It creates variables, and a tf.function may do so only on its first call, and then only once. A layer or "
        "optimizer creates its variables when it is first used.",
        Fix("Build layers, optimizers and variables before the call, or give each its own tf.function."),
    ),
    TraceProblem.UNEVEN_PATHS: (
        "A condition or loop that depends on a tensor becomes one op, so every path through it must give the same "
        "names, with the same types.",
        Fix("Give the name a value of the right type before the statement, and return from all branches or from none."),
    ),
    TraceProblem.LOOP_VARIABLE_CHANGES: (
        "A loop over a tensor is traced once, so a value that it carries must keep its shape and dtype.",
        Fix(
            "Collect results in a tf.TensorArray, or declare the shape with tf.autograph.experimental.set_loop_options."
        ),
    ),
    TraceProblem.SIGNATURE: (
        "The arguments do not fit the function's input_signature, which eager execution ignores.",
        Fix("Cast or reshape the arguments, or loosen the signature."),
    ),
    TraceProblem.PYTHON_LOOP: (
        "The loop begins on Python values, so it is unrolled, and then a tensor decides whether it goes on.",
        Fix("Make it a TensorFlow loop from the start: count with tf.range, or start the counter as a tf.constant."),
    ),
    TraceProblem.RECURSION: (
        "Tracing follows both branches of a condition that is a tensor, so a recursion that it should end never ends.",
        Fix("Write the recursion as a while loop, or end it on a Python number."),
    ),
    TraceProblem.MODIFIES_ARGUMENT: (
        "It changes a list or dict that it was given, and tf.function works on a copy.",
        Fix("Return a new container instead."),
    ),
    TraceProblem.UNKNOWN_SIZE: (
        "While tracing, a size that depends on the data or on the batch is None.",
        Fix("Use tf.shape(x) in place of x.shape or len(x)."),
    ),
    TraceProblem.NEEDS_PYTHON_VALUE: (
        f"{_NO_VALUE}, so it cannot stand in for a Python number, index, key or array.",
        Fix("Use TensorFlow ops such as tf.cast, tf.gather and tf.range, or pass the value in as a Python argument."),
    ),
    TraceProblem.NUMPY_DTYPE: (
        "tf.function turns a NumPy argument into a tensor of its own dtype, where eager ops convert it to fit.",
        Fix("Cast the argument, for example with astype('float32')."),
    ),
    TraceProblem.NOT_A_TENSOR: (
        "A tf.function can take and return only tensors, structures of them, and values that it can compare.",
        Fix("Pass and return tensors, tuples, dicts or a tf.experimental.ExtensionType."),
    ),
}
_FALLBACK = (
    "Tracing runs this line with symbolic tensors, which have a dtype and a shape but no value.",
    Fix("Write this line with TensorFlow ops, or move it out of the function."),
)
_STATE_THE_SHAPE = Fix("Pass the result of that line through tf.ensure_shape, with None for the sizes that vary.")
# By the op that loses it.
_KEEPING_THE_RANK = {
    "Squeeze": Fix("Give tf.squeeze an axis. Without one, a size that is None might be 1, so the rank is unknown."),
    "DecodeImage": Fix("Pass expand_animations=False to decode_image, so that its result always has three dimensions."),
}
_ASK_AT_RUN_TIME = Fix(
    "Read the size with tf.shape(x) where it is needed; if it is in fact fixed, state it with tf.ensure_shape."
)
_KEEPING_THE_SIZE = {
    "Reshape": Fix(
        "Give tf.reshape Python numbers for the sizes that are fixed, as from x.shape, and -1 for the batch."
    ),
    "StridedSlice": Fix("Use tf.slice(x, begin, size) with a size of Python numbers, or tf.ensure_shape after it."),
}


def trace_error_findings(run: Run) -> Iterator[Finding]:
    """Yields a finding for each trace that failed, unless a replay showed that it fails eagerly too."""
    replayed = {evidence.trace: evidence for evidence in run.evidence_of(Kind.TRACE_ERROR)}
    raised = {event.trace for event in run.of(Raised)}
    for trace in run.traces.values():
        if trace.failure is None or run.is_cleared(Kind.TRACE_ERROR, trace.id, trace.function):
            continue
        reached_the_user = trace.parent is None and (trace.user_defined or trace.id in raised)
        if trace.id in replayed:
            yield _finding(trace, trace.failure, replayed[trace.id])
        elif trace.failure.problem is not None and reached_the_user and not run.is_explained(trace.id):
            related = related_lines(None, trace.call_site)
            yield _finding(trace, trace.failure, Evidence(TraceFailed(), Rule(), related=related))


def _finding(trace: Trace, failure: Failure, evidence: Evidence) -> Finding:
    cause = evidence.cause
    assert isinstance(cause, TraceFailed)
    raised_at = failure.location or trace.call_site
    location = evidence.location if cause != TraceFailed() else raised_at
    what, fix = _what_and_fix(failure, cause, quoted(location))
    first_sentence = re.split(r"(?<=[a-z'`]\.) |; ", gist(failure.message))[0].rstrip(".")
    first_sentence = textwrap.shorten(first_sentence, _LONGEST_QUOTE, placeholder=" ...")
    opening = f"{trace.function} runs eagerly but raises" if evidence.confirmed else f"{trace.function} raises"
    words = Words(
        trace.function,
        f'{opening} {failure.type} under tf.function, at {quoted(raised_at)}: "{first_sentence}". {what}',
        fix,
        observation="The call that raised was run again eagerly, with the same arguments, and it returned.",
        doubt="No replay has shown that the same call works eagerly.",
    )
    related = related_lines(location, raised_at, *evidence.related)
    placed = msgspec.structs.replace(evidence, location=location, related=related, at_step=trace.step)
    return finding_from(placed, words)


def _what_and_fix(failure: Failure, cause: TraceFailed, line: str) -> tuple[str, Fix]:
    if cause.rank_lost_by is not None:
        what = (
            f"That line needs a tensor's rank, which is unknown while tracing from {cause.rank_lost_by} on, in {line}."
        )
        return what, _KEEPING_THE_RANK.get(cause.rank_lost_by, _STATE_THE_SHAPE)
    if cause.size_lost_by is not None:
        what = f"That line needs a size, which is None while tracing from {cause.size_lost_by} on, in {line}."
        return what, _KEEPING_THE_SIZE.get(cause.size_lost_by, _ASK_AT_RUN_TIME)
    if cause.converted is not None:
        return _converted(cause.converted, line)
    if cause.apart is not None:
        return _name_apart(cause.apart)
    what, fix = _WORDING[failure.problem] if failure.problem else _FALLBACK
    what = what.replace("{leaked}", f" and put into {cause.leaked_through}" if cause.leaked_through else "")
    if cause.reset_methods:
        methods = listed(f"{method}()" for method in cause.reset_methods)
        fix = Fix(f"Call {methods} before each sequence, as a recurrent layer does for its cell.")
    return what, fix


def _converted(value: ConvertedValue, line: str) -> tuple[str, Fix]:
    eagerly = f"Eagerly {value.name} is a plain {value.python_type}, which an op converts to the dtype that it needs."
    if value.is_argument:
        what = f"{eagerly} tf.function turns a NumPy argument into a tensor of its own dtype, here {value.dtype}."
        return what, _WORDING[TraceProblem.NUMPY_DTYPE][1]
    what = f"{eagerly} A tensor loop, branch or function makes it a tensor of {value.dtype}, from its value in {line}."
    return what, Fix(f"Give {value.name} the dtype that it will meet, as tf.constant(0, dtype=x.dtype) does.")


def _name_apart(apart: NameApart) -> tuple[str, Fix]:
    name = apart.name
    what = f"There {name} is {apart.eager} eagerly, and {apart.traced} while tracing."
    if not apart.was_a_variable:
        return f"{what} A size that depends on the data or on the batch is None then.", _ASK_AT_RUN_TIME
    what += " A variable that is assigned to a name in a tensor branch or loop leaves it as a plain tensor."
    return what, Fix(f"Call assign without binding the name again: drop `{name} =` in the branch or loop.")
