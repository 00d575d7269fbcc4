"""Rewrites the records of a format 1 log as today's, before the codec reads them.

The evidence of format 1 was a kind, a variant and a table of text. What it did not record is worked out as it was then.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Callable, Optional, TypeVar, cast

import msgspec
from msgspec import Struct

from tftrace._log import causes
from tftrace._log.causes import Cause, Mode, ModeTest, NotFinite
from tftrace._log.disk import codec
from tftrace._log.events import GradientSite, Holder, StateChange, Trace
from tftrace._log.evidence import Obstacle, Unrecorded
from tftrace._log.kinds import Kind
from tftrace._log.trace_problems import problem_of

T = TypeVar("T")
# A line of a log, as parsed JSON.
Record = dict[str, object]
_NOT_COMPILED = "Grappler and XLA were not checked"
# By words of the reason. Any other reason was about sampling.
_OBSTACLES = {
    _NOT_COMPILED: Obstacle.NOT_COMPILED,
    "the replay stopped": Obstacle.STOPPED,
    "the time budget ran out": Obstacle.OUT_OF_TIME,
    "the replay was interrupted": Obstacle.OUT_OF_TIME,
    "cannot be compared": Obstacle.UNREPEATABLE,
    "cannot be made the same": Obstacle.UNREPEATABLE,
}
# Format 1 picked the fix of a mode-dependent path by these words in its source.
_TESTS_BY_WORD = {
    "executing_eagerly": ModeTest.EXECUTING_EAGERLY,
    "inside_function": ModeTest.INSIDE_FUNCTION,
    "get_static_value": ModeTest.STATIC_VALUE,
    ".shape": ModeTest.STATIC_SHAPE,
    "isinstance": ModeTest.TYPE,
    "hasattr": ModeTest.ATTRIBUTE,
}


class _OldReplayed(Struct):
    """Holds the fields that are needed to upgrade a `Replayed` record."""

    function: str
    detail: str = ""


class _OldNotReplayed(Struct):
    """Holds the fields that are needed to upgrade a `NotReplayed` record."""

    subject: str
    reason: str


class _OldEvidence(Struct):
    """Holds the fields that are needed to upgrade an `Evidence` record."""

    kind: Kind
    variant: str
    subject: str
    trace: Optional[int] = None
    facts: dict[str, str] = {}
    confirmed: bool = False


class Upgrade:
    """Upgrades the records of one file, in order. Fields that have no use today stay, and the codec passes them by."""

    def __init__(self) -> None:
        self._changed_paths: defaultdict[Optional[int], dict[str, None]] = defaultdict(dict)
        self._latest_traces: dict[str, int] = {}
        self._not_compiled: set[str] = set()
        self._variables: dict[str, int] = {}

    def rewrite(self, record: object) -> None:
        """Changes a record in place. Raises ValueError for one that format 1 never wrote."""
        if not isinstance(record, dict):
            return
        _name_lambdas(record)
        event = record.get("event")
        if record.get("type") == "GradientSite" and event is None:
            self._site(record.get("value"))
        elif event == "Trace":
            self._trace(record)
        elif event == "StateChange":
            self._state_change(record)
        elif event == "ReplayStarted":
            self._not_compiled.clear()
        elif event == "Replayed":
            self._replayed(record)
        elif event == "NotReplayed":
            self._not_replayed(record)
        elif event == "Evidence":
            self._evidence(record)

    def _site(self, record: object) -> None:
        """Numbers the variables. Format 1 knew one by its name, where it had a name of its own."""
        old: GradientSite = codec.build(record, GradientSite)
        for source, fields in zip(old.sources, _records_in(cast(Record, record), "sources")):
            if not source.name.startswith(("Variable", "source ", "argument ")):
                fields["variable"] = self._variables.setdefault(source.name, len(self._variables))

    def _trace(self, record: Record) -> None:
        old: Trace = codec.build(record, Trace)
        self._latest_traces[old.function] = old.id
        # Keras's functions were named as "fit/one_step" is.
        record["for_user"] = old.user_defined or "/" in old.function
        if old.failure is not None:
            problem = problem_of(old.failure.type, old.failure.message)
            cast(Record, record["failure"])["problem"] = problem.value if problem else None
        for change, fields in zip(old.changes, _records_in(record, "changes")):
            fields["is_number"] = change.how == "value" and change.after.lstrip("-")[:1].isdigit()
        for write, fields in zip(old.writes, _records_in(record, "writes")):
            fields["changed"] = write.before != write.value

    def _state_change(self, record: Record) -> None:
        old: StateChange = codec.build(record, StateChange)
        self._changed_paths[old.trace][old.read.path] = None
        holder = Holder.TRAINABLE_FLAG if old.read.path.endswith(".trainable") else Holder.NUMBERS
        record.update(holder=holder.value, differs=old.value != old.read.value or old.value.startswith("array"))

    def _replayed(self, record: Record) -> None:
        old: _OldReplayed = codec.build(record, _OldReplayed)
        size, _, result = old.detail.partition(" in ")
        record.update(compiled=old.function not in self._not_compiled, largest=_parsed(float, size), largest_in=result)

    def _not_replayed(self, record: Record) -> None:
        old: _OldNotReplayed = codec.build(record, _OldNotReplayed)
        obstacle = next((obstacle for words, obstacle in _OBSTACLES.items() if words in old.reason), Obstacle.SAMPLED)
        if obstacle is Obstacle.NOT_COMPILED:
            self._not_compiled.add(old.subject)
        record.update(obstacle=obstacle.value, trace=self._latest_traces.get(old.subject))
        # Format 1 has an error's message inside the reason, where `omit` would not find it.
        with_message = re.fullmatch(r"(.*? raises \w+): (.*)", old.reason, re.DOTALL)
        if with_message:
            record.update(reason=with_message[1], detail=with_message[2])

    def _evidence(self, record: Record) -> None:
        old: _OldEvidence = codec.build(record, _OldEvidence)
        record["cause"] = msgspec.to_builtins(_cause_of(old, self._changed_paths[old.trace]))
        record["basis"] = msgspec.to_builtins(Unrecorded(old.confirmed))


def _records_in(record: Record, field: str) -> list[Record]:
    """Returns a field that `codec.build` has found to be a list of objects, or to be missing."""
    return cast(list[Record], record.get(field, []))


def _name_lambdas(record: object) -> None:
    """Names the function of a line in a lambda that raised. Format 1 wrote null there, and refused its own file."""
    if isinstance(record, dict):
        if "line" in record and record.get("function", "") is None:
            record["function"] = "<lambda>"
        for value in record.values():
            _name_lambdas(value)
    elif isinstance(record, list):
        for item in record:
            _name_lambdas(item)


def _cause_of(old: _OldEvidence, changed_paths: Iterable[str]) -> Cause:
    """Turns a variant and its facts into a cause. Raises ValueError for an unknown variant.

    `changed_paths` are those that went stale in the same trace.
    """
    reader = _CauseReader(old, list(changed_paths))
    readers: dict[Kind, Callable[[], Cause]] = {
        Kind.TRACE_ERROR: reader.trace_error,
        Kind.CONTROL_FLOW: reader.control_flow,
        Kind.LOST_SIDE_EFFECT: reader.lost_side_effect,
        Kind.STALE_STATE: reader.stale_state,
        Kind.FROZEN_VALUE: reader.frozen_value,
        Kind.MODE_DEPENDENT_PATH: reader.other_path,
        Kind.RANDOM_SEED: reader.random_seed,
        Kind.PRUNED_OP: reader.pruned_op,
        Kind.GRAPH_REWRITE: reader.graph_rewrite,
        Kind.XLA: reader.xla,
        Kind.UNEXPLAINED: reader.unexplained,
        Kind.NON_FINITE: reader.non_finite,
        Kind.WRONG_GRADIENT: reader.wrong_gradient,
    }
    if old.kind not in readers:
        raise ValueError(f"no replay finds a cause of the kind {old.kind.value}")
    return readers[old.kind]()


def _parsed(convert: Callable[[str], T], text: Optional[str]) -> Optional[T]:
    """Converts a fact. It returns None for one that is missing, or that `omit` replaced with a placeholder."""
    try:
        return None if text is None else convert(text)
    except ValueError:
        return None


class _CauseReader:
    """Reads the facts of one piece of evidence, with a method for each kind."""

    def __init__(self, old: _OldEvidence, changed_paths: list[str]) -> None:
        self._variant, self._subject, self._facts = old.variant, old.subject, old.facts
        self._changed_paths = changed_paths

    def _text(self, name: str) -> str:
        return self._facts.get(name, "?")

    def _count(self, name: str) -> int:
        return _parsed(int, self._facts.get(name)) or 0

    def _items(self, name: str, separator: str = ", ") -> tuple[str, ...]:
        return tuple(self._facts[name].split(separator)) if name in self._facts else ()

    def trace_error(self) -> Cause:
        return causes.TraceFailed(self._facts.get("leaked"))

    def control_flow(self) -> Cause:
        if self._variant == "raise":
            return causes.RaiseInBranch(self._subject, self._text("condition"))
        if self._variant == "branch-write":
            return causes.WriteInBranch(self._subject, self._text("before"), self._text("traced"))
        if self._variant == "zero-gradient":
            return causes.ZeroGradient(self._subject, self._items("sources"))
        return causes.StagedBody(self._subject, self._items("sources"))

    def lost_side_effect(self) -> Cause:
        path, calls = self._subject, self._count("calls")
        if self._variant == "count":
            return causes.LostCount(path, calls, *map(self._text, ("traced", "start", "once", "twice")))
        if self._variant == "tensor":
            return causes.LostTensor(path)
        if self._variant == "latest":
            return causes.LostLatest(path)
        if self._variant == "first-call":
            return causes.LostFirstCall(path, calls, self._text("before"), self._text("traced"))
        return causes.LostOutput(path, calls)

    def stale_state(self) -> Cause:
        if self._variant == "unseen":
            return causes.UnseenChange(self._subject)
        others = self._facts.get("together_with", "")
        covers = []
        for path in self._changed_paths:
            last_part = path.rsplit(".", 1)[-1]
            if self._subject.endswith(last_part) or path in others:
                covers.append(path)
        return causes.StaleValue(
            path=self._subject,
            holder=self._holder(),
            traced=self._text("traced"),
            now=self._text("now"),
            call=self._count("call"),
            first_change=self._count("first_change"),
            last_clean_call=_parsed(int, self._facts.get("last_clean")),
            together_with=self._items("together_with"),
            covers=tuple(covers),
        )

    def _holder(self) -> Holder:
        class_name = self._facts.get("form", "")
        if self._subject.endswith(".trainable"):
            return Holder.TRAINABLE_FLAG
        if self._variant == "setting":
            return Holder.KERAS_SETTING
        if "Variable" in class_name:
            return Holder.VARIABLE
        is_numbers = class_name in ("bool", "ndarray", "EagerTensor", "") or class_name.startswith(("float", "int"))
        return Holder.NUMBERS if is_numbers else Holder.OTHER

    def frozen_value(self) -> Cause:
        if self._variant == "unseen":
            return causes.UnseenImpurity(self._subject, self._count("calls"))
        if self._variant == "in-loop":
            return causes.FrozenInLoop(self._subject, self._text("loop"))
        return causes.FrozenCall(self._subject, causes.Impurity(self._variant), self._count("calls"))

    def other_path(self) -> Cause:
        facts, subject, origins = self._facts, self._subject, self._items("origins", "; ")
        dispute = None
        if "same_loss" in facts:
            right_side = _parsed(Mode, facts.get("right_side"))
            dispute = causes.GradientDispute(facts["same_loss"], right_side, self._label_sums("The loss's op"))
        eager_op, graph_op = facts.get("eager_op"), facts.get("graph_op")
        taken_in = Mode.EAGER if facts.get("eager_took") == "True" else Mode.GRAPH
        source = " ".join((subject, *origins))
        test = next((test for word, test in _TESTS_BY_WORD.items() if word in source), None)
        if self._variant == "attribute":
            boundary, condition = self._text("boundary"), facts.get("condition")
            return causes.LostAttribute(
                subject, boundary, condition, eager_op=eager_op, graph_op=graph_op, dispute=dispute
            )
        if self._variant == "handler":
            return causes.CaughtInOneMode(subject, taken_in, eager_op=eager_op, graph_op=graph_op, dispute=dispute)
        if self._variant == "branch":
            library = facts.get("library")
            return causes.OtherBranch(
                subject, taken_in, origins, library, test, eager_op=eager_op, graph_op=graph_op, dispute=dispute
            )
        return causes.OtherValue(subject, origins, test, eager_op=eager_op, graph_op=graph_op, dispute=dispute)

    def _label_sums(self, op_if_omitted: str) -> Optional[causes.LabelSums]:
        if "hint" not in self._facts:
            return None
        match = re.fullmatch(r"(\w+) needs .* between (\S+) and (\S+)", self._facts["hint"])
        if match is None:
            return causes.LabelSums(op_if_omitted, None, None)
        return causes.LabelSums(match[1], _parsed(float, match[2]), _parsed(float, match[3]))

    def random_seed(self) -> Cause:
        pair = re.fullmatch(r"\((-?\d{1,19}), (-?\d{1,19})\)", self._text("seeds"))
        seeds = (int(pair[1]), int(pair[2])) if pair else (self._count("traced"), 0)
        later_seed = _parsed(int, self._facts.get("later"))
        pattern = causes.SeedPattern(self._variant)
        return causes.RepeatedDraws(pattern, self._subject, seeds, later_seed, self._count("traces") or 1)

    def pruned_op(self) -> Cause:
        if self._variant == "python":
            return causes.PrunedPython(self._subject)
        if self._variant == "tensor-array":
            return causes.DiscardedWrite()
        return causes.PrunedError(self._subject)

    def graph_rewrite(self) -> Cause:
        passes, special = self._items("grappler_pass", " "), _parsed(NotFinite, self._facts.get("inputs"))
        return causes.RewrittenValue(passes, call=self._count("call"), ops=self._items("ops"), special_input=special)

    def xla(self) -> Cause:
        if self._variant == "skips-error":
            return causes.XlaSkipsError(self._subject, self._count("call"))
        if self._variant == "raises":
            return causes.XlaRaises(self._subject)
        also, special = "also_without" in self._facts, _parsed(NotFinite, self._facts.get("inputs"))
        return causes.XlaValue(also, call=self._count("call"), ops=self._items("ops"), special_input=special)

    def unexplained(self) -> Cause:
        if self._variant == "raises":
            return causes.GraphRaises(self._subject)
        if self._variant == "value":
            return causes.UnexplainedCompiled(call=self._count("call"))
        return causes.UnexplainedPython(self._subject, self._facts.get("eager_op"))

    def non_finite(self) -> Cause:
        return causes.FirstNonFinite(
            phase=causes.Phase(self._variant),
            op=self._subject,
            value=NotFinite(self._text("value")),
            reached=self._text("reached"),
            operands=self._facts.get("operands", ""),
            backward_op=self._facts.get("backward_op"),
            in_float16="narrow" in self._facts,
        )

    def wrong_gradient(self) -> Cause:
        stated, measured = _parsed(float, self._facts.get("stated")), _parsed(float, self._facts.get("measured"))
        if self._variant == "custom":
            return causes.WrongCustomGradient(self._subject, stated=stated, measured=measured)
        label_sums = self._label_sums(self._subject)
        return causes.WrongOpGradient(self._subject, label_sums, stated=stated, measured=measured)
