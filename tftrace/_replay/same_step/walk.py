"""Walks back from a result that differs through the values that only one step has, and describes that place."""

import difflib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Optional

import numpy as np

from tftrace._compat import internals, op_traits
from tftrace._compat.aliases import TensorKey
from tftrace._graphs import dataflow
from tftrace._log.same_step import OpDifference, ShownOp, StepPhase, Trail
from tftrace._replay.arrays import excerpt
from tftrace._replay.same_step.common_state import REFORMING
from tftrace._replay.same_step.marks import Mark, MarkIndex, ratio_of
from tftrace._replay.same_step.step_run import Lineage, Port, ResultId, RunnableStep, Sort, StepOp, StepResult, StepRun
from tftrace._state import places

_NEAREST_OPS = 64
_SHOWN_BEFORE = 4
_MOST_SHOWN = 24
_SMALL = 8
# They steer which kernel runs, or follow from the inputs.
_IDLE_ATTRS = ("N", "use_locking", "use_cudnn_on_gpu", "grad_a", "grad_b", "grad_x", "grad_y", "Truncate")
_MOST_LINES = 3
# Rounding flips a ReLU for some element, and so makes like ops part by up to about this much.
_KINK = 0.05
_ONE_FACTOR = 1e-3
_CUTS = ("StopGradient", "PreventGradient")


class View:
    """One run of one step, with how far rounding was seen to move each of its tensors."""

    def __init__(self, step: RunnableStep, run: StepRun, noise: Mapping[Port, float]) -> None:
        self.step, self.run, self._noise = step, run, noise

    def noise_of(self, key: TensorKey) -> float:
        return self._noise.get(self.run.ports[key], 0.0) if key in self.run.ports else 0.0

    def _index_of(self, keys: Iterable[TensorKey]) -> MarkIndex:
        return MarkIndex((self.run.marks[key], self.noise_of(key)) for key in keys)

    @functools.cached_property
    def _all_values(self) -> MarkIndex:
        return self._index_of(self.run.marks)

    @functools.cached_property
    def _forward_values(self) -> MarkIndex:
        return self._index_of(key for key in self.run.marks if self._is_forward(key) or not self._is_learned(key))

    def _is_forward(self, key: TensorKey) -> bool:
        return self.run.flow.producers.get(key) in self.run.forward

    def _is_learned(self, key: TensorKey) -> bool:
        return self.run.lineage(key).is_learned

    def shares(self, key: TensorKey, other: "View") -> bool:
        """Says whether the other step has this value. One on the way to the loss must be on that way there too."""
        values = other._forward_values if self._is_forward(key) and self._is_learned(key) else other._all_values
        return key in self.run.marks and values.has(self.run.marks[key], self.noise_of(key))

    def computes(self, op: StepOp) -> bool:
        """Says whether an op does more than hand values on or work out a shape."""
        marks = [(self.run.marks[key], self.run.lineage(key)) for key in op.outputs if key in self.run.marks]
        has_values = any(mark.is_float or mark.size > _SMALL or lineage.data for mark, lineage in marks)
        is_plumbing = op.type in REFORMING or op.type.startswith(("TensorList", "Optional", "Iterator"))
        return op.writes or (has_values and not is_plumbing)

    def phase_of(self, op: StepOp, result: Sort) -> StepPhase:
        run = self.run
        if op in run.model:
            lineage = run.lineage(op.outputs[0])
            return StepPhase.INPUT if lineage.data and not lineage.is_learned else StepPhase.FORWARD
        if op in run.forward:
            return StepPhase.FORWARD if result is Sort.OUTPUT else StepPhase.LOSS
        return StepPhase.BACKWARD if op in run.behind(Sort.GRADIENT) else StepPhase.UPDATE

    def text_of(self, op: StepOp) -> str:
        """Describes an op by its type, its small constant operands, and the attributes that were set."""
        small = [key for key in op.inputs if key in self.run.marks and not self.run.lineage(key).data]
        marks = [] if op_traits.always_draws(op.type) else [self.run.marks[key] for key in small]
        parts = []
        for mark in marks:
            most = 1 if mark.is_float else len(mark.first_values)
            if 0 < mark.size <= most:
                parts.append(excerpt(mark.first_values.reshape(mark.shape), digits=6))
        node, declared = op.origin.node, internals.op_def(op.type)
        settings = dict(zip(op.attrs[::2], op.attrs[1::2]))
        attrs = declared.attr if declared else ()
        for attr in attrs:
            is_set = node is not None and attr.name in settings and node.attr[attr.name] != attr.default_value
            if is_set and "type" not in attr.type and attr.name not in _IDLE_ATTRS and "seed" not in attr.name:
                value = settings[attr.name]
                parts.append(f"{attr.name}={value.decode() if isinstance(value, bytes) else _rounded(value)}")
        return f"{op.type}({', '.join(parts)})" if parts else op.type

    def shown(self, op: StepOp) -> ShownOp:
        run = self.run
        shapes = [run.marks[key].shape for key in op.inputs if key in run.marks]
        made = next((run.marks[key].shape for key in op.outputs if key in run.marks), ())
        lines = [*map(places.locate, op.stack()[:2]), None, None]
        layer = self.step.layer_of(op)
        lineage = run.lineage(op.outputs[0]) if op.outputs else Lineage()
        reads = bool(lineage.data), bool(lineage.data - run.model_inputs), lineage.is_learned
        return ShownOp(op.type, self.text_of(op), made, tuple(shapes), lines[0], layer, lines[1], *reads)


def _rounded(value: object) -> object:
    return f"{value:.6g}" if isinstance(value, float) else value


class Region:
    """The ops of one step behind a result whose values, and all after them, the other step never had."""

    def __init__(self, view: View, other: View, result: StepResult) -> None:
        self.view, self.result, self.other = view, result, other
        producers = view.run.flow.producers
        # The result differs even if the other step has its value somewhere else.
        last = producers.get(result.keys[0])
        while last is not None and last.type in REFORMING and last.inputs and last.inputs[0] in producers:
            last = producers[last.inputs[0]]
        self.last: Optional[StepOp] = last
        self.ops = self.behind(last) if last else []
        self._members = set(self.ops)

    def behind(self, end: StepOp) -> list[StepOp]:
        """Returns this op and those of the region that it is computed from, in order."""
        found, pending, producers = {end}, [end], self.view.run.flow.producers
        while pending:
            for key in pending.pop().inputs:
                op = producers.get(key)
                if op is None or op in found or not dataflow.carries_values(op):
                    continue
                if not self.view.shares(key, self.other):
                    found.add(op)
                    pending.append(op)
        return sorted(found, key=lambda op: op.position)

    def trail_to(self, end: Optional[StepOp]) -> list[StepOp]:
        """Returns the ops between the values that both steps have and this op, with it."""
        if end is None or end not in self._members:
            return []
        if end is self.last and not end.writes and self.view.shares(end.outputs[0], self.other):
            return []
        return [op for op in self.behind(end) if self.view.computes(op)] or [end]

    def next_ops(self, op: StepOp) -> list[StepOp]:
        """Returns the nearest ops of the region that compute with this one's results."""
        found: list[StepOp] = []
        pending = [op]
        while pending:
            for key in pending.pop().outputs:
                takers = [each for each in self.view.run.flow.consumers.get(key, ()) if each in self._members]
                found += filter(self.view.computes, takers)
                pending += itertools.filterfalse(self.view.computes, takers)
        return found

    def is_followed_alike(self, link: "Link", trial: View) -> bool:
        """Says whether a run of the other step that was given this tensor makes what this step makes of it."""
        marks = self.view.run.marks
        made = [key for op in self.next_ops(link.op) for key in op.outputs[:1] if key in marks]
        new = [key for key in made if not marks[key].matches(marks[link.key]) and not self.view.shares(key, self.other)]
        return any(self.view.shares(key, trial) for key in new)

    def first_values(self) -> list["Link"]:
        """Returns the tensors at which the difference may have begun, those nearest to shared values first."""
        depths: dict[TensorKey, int] = {}
        found = []
        for op in self.ops:
            depth = max((depths.get(key, 0) for key in op.inputs), default=0) + self.view.computes(op)
            depths.update(dict.fromkeys(op.outputs, depth))
            if self.view.computes(op):
                used = [key for key in op.outputs if key in self.view.run.marks and self._is_used(key, op)]
                found += [Link(op, key, depth) for key in used]
        return sorted(found, key=lambda value: value.depth)[:_NEAREST_OPS]

    def given_values(self) -> list["Link"]:
        """Returns the shared tensors that the region starts from.

        Where this step leaves an op out, one takes its place.
        """
        run = self.view.run
        keys = dict.fromkeys(key for op in self.ops for key in op.inputs if key in run.marks and any(run.lineage(key)))
        given = [Link(run.flow.producers[key], key, 0) for key in keys if key in run.flow.producers]
        return [value for value in given if value.op not in self._members][:_NEAREST_OPS]

    def _is_used(self, key: TensorKey, op: StepOp) -> bool:
        takers = self.view.run.flow.consumers.get(key, ())
        return op is self.last or (not self._members.isdisjoint(takers) and not self.view.shares(key, self.other))

    def repeats_of(self, value: "Link") -> list[Port]:
        """Returns the same output of each like op of the region, as a loop or a shared function makes them."""
        run, index = self.view.run, value.op.outputs.index(value.key)
        if not value.depth:
            return [run.ports[value.key]]

        def outline(op: StepOp) -> object:
            return self.view.text_of(op), run.marks[op.outputs[index]].shape, op.stack()

        alike = [op for op in self.ops if op.type == value.op.type and len(op.outputs) == len(value.op.outputs)]
        wanted = outline(value.op)
        later = [op for op in alike if op.position >= value.op.position and op.outputs[index] in run.marks]
        return [run.ports[op.outputs[index]] for op in later if outline(op) == wanted]


class Link(NamedTuple):
    """A tensor of a region, with the number of ops between it and the values that both steps have."""

    op: StepOp
    key: TensorKey
    depth: int


def exchanges(own: Region, other: Region) -> Iterator[tuple[Link, Link]]:
    """Returns pairs of tensors that may stand for each other, the likeliest first.

    Like ops take both of a likely pair.
    """
    values = [[*region.given_values(), *region.first_values()] for region in (own, other)]
    own_takers = {value: _types_after(own, value) for value in values[0]}
    other_takers = {value: _types_after(other, value) for value in values[1]}
    ranked = []
    for (rank, mine), (other_rank, theirs) in itertools.product(*map(enumerate, values)):
        if own.view.run.marks[mine.key].size != other.view.run.marks[theirs.key].size:
            continue
        are_taken_alike = bool(own_takers[mine] & other_takers[theirs])
        if not (mine.depth and theirs.depth):
            # A given tensor stands for an op that only the other step runs, and runs once.
            depth = mine.depth + theirs.depth
            if depth != 1 or len(own.repeats_of(mine)) != len(other.repeats_of(theirs)):
                continue
        ranked.append(((not are_taken_alike, mine.depth + theirs.depth, rank + other_rank), mine, theirs))
    return ((mine, theirs) for _, mine, theirs in sorted(ranked, key=lambda each: each[0]))


def _types_after(region: Region, value: Link) -> set[str]:
    return {op.type for op in region.next_ops(value.op)}


def _unlike_ops(views: tuple[View, View], ops: tuple[list[StepOp], list[StepOp]]) -> tuple[list[StepOp], list[StepOp]]:
    """Returns the ops of each trail that the other lacks, or that take other tensors there."""
    texts = [[view.text_of(op) for op in each] for view, each in zip(views, ops)]
    unlike: tuple[list[StepOp], list[StepOp]] = [], []
    for tag, start, stop, first, last in difflib.SequenceMatcher(
        None, texts[0], texts[1], autojunk=False
    ).get_opcodes():
        mine, theirs = ops[0][start:stop], ops[1][first:last]
        if tag == "equal":
            rewired = [both for both in zip(mine, theirs) if _take_other_tensors(views, *both)]
            mine, theirs = [own for own, _ in rewired], [other for _, other in rewired]
        unlike[0].extend(mine)
        unlike[1].extend(theirs)
    return unlike


def _take_other_tensors(views: tuple[View, View], own: StepOp, other: StepOp) -> bool:
    """Says whether two like ops take different inputs.

    An input that neither step shares with the other is passed over, unless no op that is shown has made it.
    """
    for mine, theirs in zip(own.inputs, other.inputs):
        own_mark, other_mark = views[0].run.marks.get(mine), views[1].run.marks.get(theirs)
        noise = views[0].noise_of(mine) + views[1].noise_of(theirs)
        differ = own_mark and other_mark and not own_mark.matches(other_mark, noise)
        if differ and _is_given(views[0], mine, views[1]) and _is_given(views[1], theirs, views[0]):
            return True
    return False


def _is_given(view: View, key: TensorKey, other: View) -> bool:
    maker = _maker_of(view.run, key)
    return maker is None or not view.computes(maker) or view.shares(key, other)


def _maker_of(run: StepRun, key: TensorKey) -> Optional[StepOp]:
    """Returns the op that computed the values, whichever ops have handed them on since."""
    maker = run.flow.producers.get(key)
    while maker is not None and maker.type in REFORMING and maker.inputs:
        maker = run.flow.producers.get(maker.inputs[0])
    return maker


def _trail_of(
    region: Region, ops: list[StepOp], unlike: list[StepOp], end: Optional[StepOp], values: np.ndarray
) -> Trail:
    """Describes one step's side of a difference: its ops, those before them, and their neighbours."""
    view = region.view
    given: tuple[TensorKey, ...] = ()
    if ops:
        given = (unlike or ops)[0].inputs
    elif end:
        given = end.outputs
    earlier = [op for op in view.run.flow.ancestors(given, dataflow.carries_values) if view.computes(op)]
    on_the_way = [op for op in earlier if op not in ops and view.run.lineage(op.outputs[0]).data]
    on_the_way = [op for op in on_the_way[-_NEAREST_OPS:] if view.shares(op.outputs[0], region.other)]
    taken = list(given)
    for op in ops:
        taken += op.inputs
    makers = [_maker_of(view.run, key) for key in taken if any(view.run.lineage(key))]
    neighbours = region.next_ops(end) if end else []
    neighbours += [op for op in makers if op and op not in ops]
    groups = ops[:_MOST_SHOWN], unlike[:_MOST_SHOWN], on_the_way[-_SHOWN_BEFORE:], neighbours[:_MOST_SHOWN]
    shown = [tuple(map(view.shown, group)) for group in groups]
    return Trail(shown[0], shown[1], shown[2], shown[3], excerpt(values))


def describe(
    result: ResultId,
    regions: tuple[Region, Region],
    exchanged: Optional[tuple[Link, Link]],
    lone_inputs: list[set[Port]],
) -> Optional[OpDifference]:
    """Describes a place at which two steps part.

    It returns None where like ops take equal inputs, and so differ only by rounding.
    """
    views = regions[0].view, regions[1].view
    ends = [region.last for region in regions]
    marks = [region.result.mark for region in regions]
    apart = marks[0].share_apart(marks[1])
    if exchanged:
        ends = [value.op for value in exchanged]
        marks = [view.run.marks[value.key] for view, value in zip(views, exchanged)]
    ops = regions[0].trail_to(ends[0]), regions[1].trail_to(ends[1])
    unlike = _unlike_ops(views, ops)
    if not any(unlike) and marks[0].share_apart(marks[1]) < _KINK:
        return None
    if not any(ops):
        # Each step has the other's value too, and takes the wrong one.
        ops = unlike = list(filter(None, ends[:1])), list(filter(None, ends[1:]))
    side = 0 if unlike[0] or (ops[0] and not unlike[1]) else 1
    phase = views[side].phase_of((unlike[side] or ops[side])[0], result.sort) if ops[side] else StepPhase.BACKWARD
    if phase is StepPhase.BACKWARD:
        # TensorFlow writes the backward ops. Where only one forward pass cuts the gradient, the user wrote that.
        cuts = list(_cuts_of_one(views[0], views[1])), list(_cuts_of_one(views[1], views[0]))
        if any(cuts):
            ops = unlike = cuts
    own, other = (_trail_of(regions[at], ops[at], unlike[at], ends[at], _few(marks[at])) for at in (0, 1))
    lines = {tuple(op.stack()[:1]) for op in unlike[0] or unlike[1]}
    return OpDifference(
        phase=phase,
        trails=(own, other),
        result=regions[0].result.name,
        variable=None if result.sort in (Sort.LOSS, Sort.OUTPUT) else result.subject,
        before=apart,
        after=apart,
        was_exchanged=exchanged is not None,
        ratio=ratio_of(marks[:1], marks[1:], _ONE_FACTOR),
        is_located=0 < len(lines) <= _MOST_LINES,
        reads_lone_input=any(_reads(views[at].run, ops[at], lone_inputs[at]) for at in (0, 1)),
    )


def is_another_cause(later: OpDifference) -> bool:
    """Says whether a later difference is a cause of its own.

    Like ops of an update take other tensors wherever an earlier difference has reached the optimizer's state.
    """
    return later.is_located and not (later.phase is StepPhase.UPDATE and later.has_like_ops)


def is_same_place(earlier: OpDifference, later: OpDifference) -> bool:
    """Says whether two differences are at one place. A line that runs several times is one cause."""
    for known, new in zip(earlier.trails, later.trails):
        if not {(op.location, op.text) for op in new.unlike} <= {(op.location, op.text) for op in known.unlike}:
            return False
    return True


def _reads(run: StepRun, ops: list[StepOp], inputs: set[Port]) -> bool:
    lineages = [run.lineage(output) for op in ops for output in op.outputs]
    return any(run.ports[key] in inputs for lineage in lineages for key in lineage.data)


def _cuts_of_one(view: View, other: View) -> Iterator[StepOp]:
    theirs = [other.run.marks[op.outputs[0]] for op in _cuts_in(other.run)]
    for op in _cuts_in(view.run):
        if not any(view.run.marks[op.outputs[0]].matches(mark, view.noise_of(op.outputs[0])) for mark in theirs):
            yield op


def _cuts_in(run: StepRun) -> list[StepOp]:
    return [op for op in run.ops if op.type in _CUTS and op in run.forward and run.lineage(op.outputs[0]).is_learned]


def _few(mark: Mark) -> np.ndarray:
    return mark.first_values.reshape(()) if mark.size == 1 else mark.first_values
