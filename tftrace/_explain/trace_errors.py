"""trace-error: runs eagerly, raises under tf.function. TensorFlow's message seldom says what happened."""

import re
from collections.abc import Iterator
from typing import Optional

from tftrace._explain.finding import DIVERGENCE, Finding
from tftrace._explain.run import Run
from tftrace._explain.wording import others, quoted
from tftrace._log.events import Failure, Raised, Trace
from tftrace._log.evidence import Evidence

_NO_VALUE = "While tracing, a tensor is symbolic and has no value"
# (a pattern of the error, what happened, the fix)
_CAUSES = (
    (
        r"no attribute '_?numpy'|to a numpy array|numpy\(\) is only available",
        f"{_NO_VALUE}, so neither .numpy() nor a NumPy function can read it.",
        "Use TensorFlow ops here, or wrap the NumPy code in tf.numpy_function.",
    ),
    (
        r"[Ii]terating over a symbolic|Cannot iterate over",
        f"{_NO_VALUE}, so Python cannot iterate over it. AutoGraph converts for statements, but not comprehensions, "
        "unpacking, or code that runs with AutoGraph off.",
        "Use vectorised ops, tf.map_fn, or tf.unstack where the length is fixed.",
    ),
    (
        r"as a Python `?bool",
        f"{_NO_VALUE}, so Python cannot branch on it, and AutoGraph did not convert this test.",
        "Use tf.cond, tf.where or tf.logical_and.",
    ),
    (
        r"out of scope|InaccessibleTensorError",
        "A tensor that was made inside a traced loop, branch or other function{leaked} is used outside it, where it "
        "does not exist.",
        "Collect a loop's results in a tf.TensorArray or use tf.scan; hand other tensors on as return values, and fill "
        "a cache before tracing or under tf.init_scope().",
    ),
    (
        r"singleton tf.Variables|variables on a non-first call",
        "It creates variables, and a tf.function may do so only on its first call, and then only once. A layer or "
        "optimizer creates its variables when it is first used.",
        "Build layers, optimizers and variables before the call, or give each its own tf.function.",
    ),
    (
        r"must also (be initialized|have a return)|must be defined before the loop"
        r"|must have the same .* in the main and|is None at the end of",
        "A condition or loop that depends on a tensor becomes one op, so every path through it must give the same "
        "names, with the same types.",
        "Give the name a value of the right type before the statement, and return from all branches or from none.",
    ),
    (
        r"shape invariant|after one iteration|does not conform with",
        "A loop over a tensor is traced once, so a value that it carries must keep its shape and dtype.",
        "Collect results in a tf.TensorArray, or declare the shape with tf.autograph.experimental.set_loop_options.",
    ),
    (
        r"[Bb]inding inputs|input_signature|Can not cast",
        "The arguments do not fit the function's input_signature, which eager execution ignores.",
        "Cast or reshape the arguments, or loosen the signature.",
    ),
    (
        r"started as non-Tensor|break.* in a Python|not supported in Python for",
        "The loop begins on Python values, so it is unrolled, and then a tensor decides whether it goes on.",
        "Make it a TensorFlow loop from the start: count with tf.range, or start the counter as a tf.constant.",
    ),
    (
        r"maximum recursion depth",
        "Tracing follows both branches of a condition that is a tensor, so a recursion that it should end never ends.",
        "Write the recursion as a while loop, or end it on a Python number.",
    ),
    (
        r"should not modify",
        "It changes a list or dict that it was given, and tf.function works on a copy.",
        "Return a new container instead.",
    ),
    (
        r"NoneType|None values|unknown rank|unknown TensorShape|[Uu]nknown shape|with None|len is not well defined",
        "While tracing, a size that depends on the data or on the batch is None.",
        "Use tf.shape(x) in place of x.shape or len(x).",
    ),
    (
        r"SymbolicTensor|'Tensor' object|not 'Tensor'|not Tensor|is unhashable",
        f"{_NO_VALUE}, so it cannot stand in for a Python number, index, key or array.",
        "Use TensorFlow ops such as tf.cast, tf.gather and tf.range, or pass the value in as a Python argument.",
    ),
    (
        r"does not match type|expected to be a \w+ tensor|same dtype",
        "tf.function turns a NumPy argument into a tensor of its own dtype, where eager ops convert it to fit.",
        "Cast the argument, for example with astype('float32').",
    ),
    (
        r"must return zero or more Tensors|Could not generate a generic TraceType",
        "A tf.function can take and return only tensors, structures of them, and values that it can compare.",
        "Pass and return tensors, tuples, dicts or a tf.experimental.ExtensionType.",
    ),
)
# So many of the first causes are errors that only tracing raises.
_GRAPH_ONLY = 7
_FALLBACK = (
    "Tracing runs this line with symbolic tensors, which have a dtype and a shape but no value.",
    "Write this line with TensorFlow ops, or move it out of the function.",
)


def findings(run: Run) -> Iterator[Finding]:
    proven = {evidence.trace: evidence for evidence in run.evidence_of("trace-error")}
    raised = {event.trace for event in run.of(Raised)}
    for trace in run.traces.values():
        if trace.failure is None or run.is_cleared("trace-error", trace.id, trace.function):
            continue
        evidence = proven.get(trace.id)
        known = _cause(trace) is not None and trace.parent is None and (trace.user_defined or trace.id in raised)
        if evidence or (known and not run.is_explained(trace.id)):
            yield _finding(trace, evidence)


def is_graph_only(failure: Failure) -> bool:
    """Eager code cannot raise this error, whatever else is wrong with it."""
    return any(
        re.search(pattern, f"{failure.type} {_gist(failure.message)}") for pattern, _, _ in _CAUSES[:_GRAPH_ONLY]
    )


def _cause(trace: Trace) -> Optional[tuple[str, str]]:
    text = f"{trace.failure.type} {_gist(trace.failure.message)}" if trace.failure else ""
    return next(((what, fix) for pattern, what, fix in _CAUSES if re.search(pattern, text)), None)


def _gist(message: str) -> str:
    """The error's own words, without the stack that AutoGraph puts before them or what Keras adds after."""
    lines = [line.strip() for line in re.sub(r"\x1b\[\d+m", "", message).splitlines()]
    quoted = {index + offset for index, line in enumerate(lines) if line.startswith('File "') for offset in (0, 1)}
    framing = ("in user code", "Exception encountered when", "•")
    kept = [line for index, line in enumerate(lines) if index not in quoted and not any(f in line for f in framing)]
    text = re.split(r"(?:Call a|A)rguments received by", " ".join(filter(None, kept)))[0]
    return re.sub(r"^\w+Error: ", "", text).strip()


def _finding(trace: Trace, evidence: Optional[Evidence]) -> Finding:
    assert trace.failure is not None
    what, fix = _cause(trace) or _FALLBACK
    leaked = evidence.facts.get("leaked") if evidence else None
    what = what.replace("{leaked}", f" and put into {leaked}" if leaked else "")
    gist = re.split(r"(?<=[a-z'`]\.) ", _gist(trace.failure.message))[0][:200].rstrip(".")
    opening = f"{trace.function} runs eagerly but raises" if evidence else f"{trace.function} raises"
    location = trace.failure.location or trace.call_site
    return Finding(
        "trace-error",
        DIVERGENCE,
        trace.function,
        f'{opening} {trace.failure.type} under tf.function, at {quoted(location)}: "{gist}". {what}',
        fix,
        location,
        others(location, *(evidence.related if evidence else [trace.call_site])),
        evidence is not None,
        trace.step,
    )
