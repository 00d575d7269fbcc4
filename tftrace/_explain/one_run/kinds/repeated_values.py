"""Words the kinds in which values repeat in one mode and not in the other: `frozen-value` and `random-seed`."""

from collections.abc import Iterator

from tftrace._explain.finding import DIVERGENCE, NOTE, Finding, Fix
from tftrace._explain.one_run.proof import Words, finding_from
from tftrace._explain.one_run.run import Run
from tftrace._explain.wording import code_at
from tftrace._log import causes
from tftrace._log.evidence import Evidence, Rule
from tftrace._log.kinds import Kind

_SUSPECTED = {impurity.value: impurity for impurity in causes.Impurity}
_RUNS_DIFFER = (
    "A recorded call was run several times eagerly, from the same inputs and variables, and its results differed. The "
    "graph holds no such call."
)
_ADVANCES = "Run again eagerly, a recorded call went on to the next item here. The graph ran to its end without that."
_STATELESS = Fix("Pass the seed in as a tensor and use a tf.random.stateless_* op, or reset a tf.random.Generator.")


def frozen_value_findings(run: Run) -> Iterator[Finding]:
    """Reports Python that answers differently each time, and whose first answer became a constant of the graph."""
    for evidence in run.evidence_of(Kind.FROZEN_VALUE):
        yield finding_from(evidence, _frozen_value_words(evidence))
    for root, trace in run.untested_traces():
        for call in trace.impure_calls:
            if call.value in _SUSPECTED and not run.is_cleared(Kind.FROZEN_VALUE, root.id, call.path):
                cause = causes.FrozenCall(call.path, _SUSPECTED[call.value], run.calls[root.id])
                suspect = Evidence(cause, Rule(), root.function, root.id, call.location)
                yield finding_from(suspect, _frozen_value_words(suspect))


def _frozen_value_words(evidence: Evidence) -> Words:
    cause = evidence.cause
    if isinstance(cause, causes.FrozenCall):
        return _frozen_call(cause, cause.call or code_at(evidence.location), evidence.function)
    if isinstance(cause, causes.FrozenInLoop):
        call = cause.call or code_at(evidence.location)
        return Words(
            call,
            f"The body of `{cause.loop}` is traced once, so {call} ran once, and its result became a constant that all "
            "passes of the loop share. Eagerly it runs in every pass.",
            Fix("Use a TensorFlow op, such as one of tf.random, or pass in a tensor with one value for each pass."),
            # Eager runs can be compared only where the replay was not stopped before an iterator.
            observation=_RUNS_DIFFER if evidence.differences else _ADVANCES,
        )
    assert isinstance(cause, causes.UnseenImpurity)
    return Words(
        cause.statement,
        f"Python that `{cause.statement}` calls answers differently each time, but it ran only while "
        f"{evidence.function} was traced, so all {cause.calls} calls share its first answer.",
        Fix("Compute the value with TensorFlow ops, or outside the function, and pass it in as a tensor."),
        observation="Two eager runs of a recorded call gave different results. This line's op is the first whose value "
        "the graph never had.",
    )


def _frozen_call(cause: causes.FrozenCall, call: str, function: str) -> Words:
    if cause.impurity is causes.Impurity.RANDOM:
        return Words(
            call,
            f"{call} ran only while {function} was traced, so its draw became a constant that all {cause.calls} calls "
            "share. Eagerly each call draws anew.",
            Fix(
                "Draw with tf.random or a tf.random.Generator, or draw outside the function and pass the result in as "
                "a tensor."
            ),
            observation=_RUNS_DIFFER,
        )
    if cause.impurity is causes.Impurity.CLOCK:
        return Words(
            call,
            f"{call} read the time only while {function} was traced, so all {cause.calls} calls see that one moment. "
            "Eagerly each call reads the clock.",
            Fix("Use tf.timestamp(), or read the clock outside the function and pass it in as a tensor."),
            observation="A recorded call was run eagerly at two different times, and its results differed. The graph "
            "holds no such call.",
        )
    return Words(
        call,
        f"{call} ran only while {function} was traced, so the item that it gave became a constant that all "
        f"{cause.calls} calls share. Eagerly each call takes the next item.",
        Fix("Fetch the item outside the function and pass it in as a tensor, or pass in a tf.data iterator."),
        observation=_ADVANCES,
    )


def random_seed_findings(run: Run) -> Iterator[Finding]:
    """Reports TensorFlow's random ops whose draws repeat in one mode only."""
    for evidence in run.evidence_of(Kind.RANDOM_SEED):
        cause = evidence.cause
        assert isinstance(cause, causes.RepeatedDraws)
        if cause.pattern is causes.SeedPattern.KEPT_DRAW:
            yield finding_from(evidence, _kept_draw(cause, evidence.function))
            continue
        message, fix = _seed_message_and_fix(cause, evidence.function)
        observation = (
            f"Private copies of the {cause.op} kernels were run with the seeds that each mode gave them. The two draws "
            "came out equal in one mode only, and so did the draws that follow them."
        )
        doubt = "This follows from the seeds; running the kernels did not show it."
        severity = NOTE if cause.is_note else DIVERGENCE
        yield finding_from(evidence, Words(cause.op, message, fix, observation=observation, doubt=doubt), severity)


def _kept_draw(cause: causes.RepeatedDraws, function: str) -> Words:
    return Words(
        cause.op,
        f"The graph of {function} draws the {cause.op} in {cause.drawn_in or function} anew in every call. Eagerly an "
        "object keeps what its first call made there, and all later calls use that.",
        Fix(
            "Make the object forget it at the start of each call. A recurrent cell has reset_dropout_mask() and "
            "reset_recurrent_dropout_mask() for that."
        ),
        intervention="Run eagerly with that object's cache emptied",
        observation="A recorded call was run twice eagerly, and only the first run made this draw. Its graph makes it "
        "in every run.",
    )


def _seed_message_and_fix(cause: causes.RepeatedDraws, function: str) -> tuple[str, Fix]:
    op, seeds, pattern = cause.op, cause.seeds, causes.SeedPattern
    reseeding = f"set_seed({'...' if cause.later_seed is None else cause.later_seed})"
    return {
        pattern.SEED_INSIDE: (
            f"Eagerly, set_seed inside {function} restarts the stream, so {op} repeats its numbers. In the graph "
            "set_seed ran only while tracing, and the op moves on to new numbers each time.",
            Fix("For the same numbers each time, use a tf.random.stateless_* op with a fixed seed."),
        ),
        pattern.SHARED_SEED: (
            f"Two {op} ops in the graph of {function} have the same seeds {seeds}. Each keeps its own place in the "
            "stream, so both give the same numbers. Eagerly the second draw follows on from the first, and differs.",
            Fix("Give each draw its own seed, or draw from one tf.random.Generator."),
        ),
        pattern.SHARED_IN_LIBRARY: (
            f"TensorFlow numbers the random ops of each loop, branch and function from 0, so under a global seed two "
            f"{op} ops that a library made in {function} got the same seeds {seeds}, and give the same numbers. "
            "Eagerly they differ.",
            Fix(
                "If those draws must be independent, give the library's function a seed of its own, or set no global "
                "seed."
            ),
        ),
        pattern.EVERY_PASS: (
            f"The seeds {seeds} of {op} were fixed when {function} was traced, and its kernel starts afresh with each "
            "pass over the data, so every pass gets the same numbers. Eagerly each pass gets new ones.",
            Fix(
                "Draw from a tf.random.Generator made outside, or give a stateless op a seed that changes with the "
                "epoch; build a shuffled dataset once, outside the function."
            ),
        ),
        pattern.EVERY_TRACE: (
            f"{function} was traced {cause.traces} times, and each trace gave {op} the same seeds {seeds} and a new "
            "kernel, so each starts with the same numbers. Eagerly every call gets new ones.",
            Fix(
                "Pass what varies as a tensor, so that one trace serves all calls, or draw from a tf.random.Generator."
            ),
        ),
        pattern.SEED_OUTSIDE: (
            f"The global seed {seeds[0]} was built into {op} when {function} was traced. A later {reseeding} only "
            "restarts that op, so the graph repeats the first seed's numbers. Eagerly each seed gives its own.",
            _STATELESS,
        ),
        pattern.SEED_UNDER_XLA: (
            f"XLA ignores the seed of {op}, so {reseeding} does not make {function} repeat its numbers. "
            "Eagerly the same seed gives the same numbers.",
            _STATELESS,
        ),
        pattern.SEED_TOO_LATE: (
            f"{function} was traced before any seed was set, so its {op} has none, and {reseeding} does not "
            "make it repeat. Eagerly the same seed gives the same numbers.",
            _STATELESS,
        ),
    }[cause.pattern]
