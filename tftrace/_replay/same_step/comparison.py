"""Runs two steps from one state, and finds every place at which they part.

Each result that differs is walked back to the first values that only one step has. The reference's value is then put
in there. If the ops that follow now agree, that is the place, and the search goes on for the next.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Optional

import numpy as np

from tftrace._compat import op_traits, tensors
from tftrace._compat.aliases import Tensor
from tftrace._log.same_step import LoggedColumn, OpDifference, ShownOp, StepComparison, StepPair, StepPhase
from tftrace._replay.arrays import EPSILON
from tftrace._replay.ops.draws import SharedDraws
from tftrace._replay.ops.kernels import Noise
from tftrace._replay.same_step import common_state, walk
from tftrace._replay.same_step.batch import StepBatch, other_arrays
from tftrace._replay.same_step.common_batch import BatchPairing
from tftrace._replay.same_step.common_state import OwnRun, Unpairable
from tftrace._replay.same_step.marks import mark_of, ratio_of
from tftrace._replay.same_step.step_run import Port, ResultId, RunnableStep, Setup, Sort, StepOp, StepResult, StepRun
from tftrace._replay.same_step.walk import Region, View
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._witness.recorded import StepWitness

# How far above the measured rounding a difference must be.
_MARGIN = 6
_MOST_EXCHANGES = 16
_MOST_ROUNDS = 10
# A real step was fused or compiled, and so rounds otherwise than its replay.
_FAITHFUL, _FAITHFUL_IN_16_BITS = 1e-3, 0.1
# Two ways of writing one update round a small gradient differently.
_SAME_UPDATE = 1e-3
# An optimizer that divides by the size of the gradients undoes a factor only as far as its epsilon allows.
_UNDONE = 0.02
# Where rounding may move the gradients by more than this share, their agreeing says nothing.
_MOST_NOISE = 0.5
_TOO_NOISY = "rounding alone changes their gradients too much"


def compare_steps(sandbox: Sandbox, pair: StepPair, witnesses: tuple[StepWitness, StepWitness]) -> StepComparison:
    """Runs two steps from one state, and finds where they part. It raises Stop if they cannot be run so."""
    draws = SharedDraws()
    steps = [RunnableStep(sandbox, witnesses[at], pair.rows[at], pair.replicas[at], draws) for at in (0, 1)]
    own, other = (OwnRun(step, step.run(Setup())) for step in steps)
    for replayed, loss in zip((own, other), pair.losses):
        _check_against_real(replayed, loss)
    by_name = common_state.variables_by_use(own, other, pair.variables)
    found = _Comparison(own, other, by_name, pair.columns).run()
    by_use = {**by_name, **common_state.variables_by_use(own, other, {})}
    if found.differences and by_use != by_name and not pair.is_paired_by_value:
        # Variables of one shape can have been paired wrongly. No wrong pairing makes two steps agree.
        second = _Comparison(own, other, by_use, pair.columns).run()
        if len(second.differences) < len(found.differences):
            return second
    return found


def _check_against_real(replayed: OwnRun, loss: Optional[float]) -> None:
    """Raises Unpairable unless the step, from its own state, gives what it really gave."""
    step, run = replayed
    # XLA makes other random numbers of the same seed.
    if run.has_new_draws or (run.draws and step.witness.source.uses_xla) or not step.witness.is_as_it_was:
        return
    allowed = _FAITHFUL_IN_16_BITS if _is_coarse(run) or step.sandbox.multiplies_coarsely else _FAITHFUL
    is_faithful = loss is None or math.isclose(run.total_loss, loss, rel_tol=allowed, abs_tol=1e-6) or math.isnan(loss)
    for index, real in enumerate(step.witness.outputs.values()):
        result = run.results.get(ResultId(Sort.OUTPUT, index))
        is_faithful &= result is None or result.mark.share_apart(mark_of(tensors.host_view(real))) <= allowed
    if not is_faithful:
        remedy = "Explain each run by itself first."
        raise Unpairable("a step that is run again, op by op, does not give what it really gave", detail=remedy)


def _is_coarse(run: StepRun) -> bool:
    return any(mark.is_float and mark.floor > mark.length * EPSILON["float16"] for mark in run.marks.values())


def _non_finite_count(run: StepRun) -> int:
    return sum(not result.mark.is_finite for result in run.results.values())


def _seeds_of(op: StepOp) -> list[object]:
    return [value for name, value in sorted(zip(op.attrs[::2], op.attrs[1::2])) if name.startswith("seed")]


def _are_equal(own: list[Tensor], other: list[Tensor]) -> bool:
    return all(np.array_equal(tensors.host_view(mine), tensors.host_view(theirs)) for mine, theirs in zip(own, other))


class _Partners(NamedTuple):
    """One result, as each step names it."""

    own: ResultId
    other: ResultId


class _Comparison:
    """Compares one pair of steps. The candidate comes first in every pair, and only its run ever changes."""

    def __init__(self, own: OwnRun, other: OwnRun, partners: dict[int, int], columns: Sequence[LoggedColumn]) -> None:
        self._steps, self._first_runs, self._partners = (own.step, other.step), (own, other), partners
        self._paired_keys = set(partners), set(partners.values())
        self._setups = [Setup(), Setup()]
        self._lone: list[set[Port]] = [set(), set()]
        self._noise: list[dict[Port, float]] = [{}, {}]
        self._result_noise: dict[ResultId, float] = {}
        self._is_measured = False
        self._found: list[OpDifference] = []
        self._share_state(columns)

    # The common state.

    def _share_state(self, columns: Sequence[LoggedColumn]) -> None:
        """Gives one step, the guest, the state of the other, the host.

        The step that can take any batch is the guest. An eager step knows only the batch that it had.
        """
        steps = self._steps
        host = min(
            (1, 0), key=lambda side: (-steps[side].replicas, steps[side].witness.takes_any_rows, steps[side].rows)
        )
        guest, runs = 1 - host, self._first_runs
        partners = self._partners if host else {theirs: mine for mine, theirs in self._partners.items()}
        if self._repeats_rows(steps[host], steps[guest]):
            self._setups[guest] = Setup(marked_rows=steps[host].rows)
        starts = common_state.starts_from(steps[host], steps[guest], partners)
        setup = self._setups[guest]._replace(starts=starts, draws=runs[host].run.draws)
        columns = [each._replace(rows=(each.rows[host], each.rows[guest])) for each in columns]
        self._batch = BatchPairing(StepBatch(runs[host]), StepBatch(runs[guest]), columns).shared(setup)
        self._lone[host], self._lone[guest] = self._batch.lone
        self._setups[guest] = setup.with_pins(self._batch.pins)
        self._runs = [replayed.run for replayed in runs]
        if any(run.takes_turns for run in self._runs):
            self._setups = self._with_empty_slots(passes=1)
            self._runs[host] = steps[host].run(self._setups[host])
        self._runs[guest] = steps[guest].run(self._setups[guest])
        self._share_draws_by_value(runs[host].run, guest)

    def _share_draws_by_value(self, host: StepRun, guest: int) -> None:
        """Mends the order of the guest's random bits. A draw behind a wrong one is known only in a later round."""
        for _ in range(_MOST_ROUNDS):
            run, setup = self._runs[guest], self._setups[guest]
            if run.total_loss == host.total_loss or not (exchanged := common_state.exchanged_draws(host, run)):
                return
            self._setups[guest] = setup._replace(draws={**setup.draws, **exchanged})
            self._runs[guest] = self._steps[guest].run(self._setups[guest])

    def _repeats_rows(self, host: RunnableStep, guest: RunnableStep) -> bool:
        """Says whether the guest takes the host's rows over and over, to fill a batch of its own size.

        It raises Unpairable.
        """
        if host.rows == guest.rows and host.replicas == guest.replicas:
            return False
        if host.replicas > 1:
            if host.rows * host.replicas == guest.rows * guest.replicas and not guest.rows % host.rows:
                return True
        elif guest.witness.takes_any_rows or host.witness.outputs:
            return not guest.witness.takes_any_rows
        own, other = (step.rows * step.replicas for step in self._steps)
        reason = f"their batches have {own} and {other} rows, and neither step takes another size"
        raise Unpairable(reason, detail="Use one batch size in both runs.")

    def _views(self, own: Optional[StepRun] = None) -> tuple[View, View]:
        runs = own or self._runs[0], self._runs[1]
        return View(self._steps[0], runs[0], self._noise[0]), View(self._steps[1], runs[1], self._noise[1])

    def _measure_rounding(self) -> None:
        """Runs the reference again with the last bits of every op disturbed, and the candidate too if it is coarser."""
        self._is_measured = True
        is_coarser = _is_coarse(self._runs[0]) and not _is_coarse(self._runs[1])
        sides = [1, 0] if is_coarser else [1]
        for side in sides:
            step, clean = self._steps[side], self._runs[side]
            noisy = step.run(self._setups[side], Noise(0, 2, True, step.sandbox.multiplies_coarsely))
            if _non_finite_count(noisy) > _non_finite_count(clean):
                continue
            shaken = {port: noisy.marks.get(key) for key, port in noisy.ports.items()}
            for key, port in clean.ports.items():
                if key in clean.marks and (mark := shaken.get(port)) and mark.size == clean.marks[key].size:
                    self._noise[side][port] = _MARGIN * mark.distance(clean.marks[key])
            for both in self._paired(*Sort):
                if both[side] in noisy.results:
                    spread = _MARGIN * noisy.results[both[side]].mark.distance(clean.results[both[side]].mark)
                    self._result_noise[both.own] = max(spread, self._result_noise.get(both.own, 0.0))

    # The results.

    def _paired(self, *sorts: Sort) -> list[_Partners]:
        """Pairs the results of these sorts, in the order in which the candidate computes them."""
        own, other = self._runs
        found = []
        for at in own.results:
            partner = self._partner_of(at) if at.sort in sorts else None
            if partner in other.results:
                found.append(_Partners(at, partner))
        producers = own.flow.producers

        def position(both: _Partners) -> int:
            key = own.results[both.own].keys[0]
            return producers[key].position if key in producers else 0

        return sorted(found, key=position)

    def _partner_of(self, at: ResultId) -> Optional[ResultId]:
        own, other = self._runs
        if at.sort is Sort.OUTPUT:
            named = [each for each, result in other.results.items() if result.name == own.results[at].name]
            return named[0] if named else at
        if at.sort is not Sort.LOSS:
            return at._replace(subject=self._partners.get(at.subject, -1))
        # Each loss is listed just before its gradients.
        gradient, listed = ResultId(Sort.GRADIENT, self._partners.get(at.subject, -1), at.repeat), list(other.results)
        earlier = listed[: listed.index(gradient)] if gradient in listed else []
        return next((each for each in reversed(earlier) if each.sort is Sort.LOSS), None)

    def _results(self, both: _Partners, own: Optional[StepRun] = None) -> tuple[StepResult, StepResult]:
        return (own or self._runs[0]).results[both.own], self._runs[1].results[both.other]

    def _agree(self, both: _Partners, own: Optional[StepRun] = None) -> bool:
        mine, theirs = (result.mark for result in self._results(both, own))
        if both.own.sort is Sort.CHANGE and self._setups[0].passes > 1:
            return mine.matches(theirs, _SAME_UPDATE * theirs.length)
        if not mine.matches(theirs) and not self._is_measured:
            self._measure_rounding()
        return mine.matches(theirs, self._result_noise.get(both.own, 0.0))

    def _apart(self, both: _Partners) -> float:
        mine, theirs = self._results(both)
        return mine.mark.share_apart(theirs.mark)

    def _is_trained(self, both: _Partners) -> bool:
        return all(at._replace(sort=Sort.GRADIENT) in run.results for at, run in zip(both, self._runs))

    # The search.

    def run(self) -> StepComparison:
        gradients = self._paired(Sort.GRADIENT)
        changes = [both for both in self._paired(Sort.CHANGE) if self._is_trained(both)]
        counts = {sort: len(self._paired(sort)) for sort in (Sort.OUTPUT, Sort.LOSS)}
        if not any(counts.values()):
            raise Unpairable("the two steps have no result in common", detail="Compare two runs of one model.")
        marks = [[self._results(both)[side].mark for both in gradients] for side in (0, 1)]
        ratio = ratio_of(marks[0], marks[1], _FAITHFUL_IN_16_BITS if any(map(_is_coarse, self._runs)) else _FAITHFUL)
        gradients_agree = all(map(self._agree, gradients))
        cancels = bool(gradients) and (gradients_agree or (bool(changes) and self._is_undone(changes, ratio)))
        for both in self._paired(Sort.OUTPUT, Sort.LOSS, Sort.GRADIENT):
            # Where the forward passes differ, so must the gradients.
            if both.own.sort is not Sort.GRADIENT or not self._found:
                self._search(both)
        if not self._found:
            for both in self._paired(Sort.CHANGE):
                if not self._is_trained(both) and self._search(both, StepPhase.STATE):
                    cancels = False
                    break
        is_mended = gradients_agree or not cancels
        if changes and is_mended and self._search_update():
            cancels = False
        if self._found and not self._batch.is_same:
            self._check_other_arrays()
        noise = math.hypot(*(self._result_noise.get(both.own, 0.0) for both in gradients))
        if not self._found and noise > _MOST_NOISE * math.hypot(*(mark.length for mark in marks[1])):
            raise Unpairable(_TOO_NOISY, detail="Compare the runs in a higher precision.")
        tally = counts[Sort.OUTPUT], counts[Sort.LOSS], len(gradients), len(changes)
        return StepComparison(
            differences=tuple(self._found),
            tally=tally,
            gradient_ratio=ratio,
            cancels=cancels and bool(self._found),
            other_draws=self._other_draws(),
            meets_inside=self._batch.meets_inside,
            makes_the_same_labels=self._batch.makes_the_same_labels,
        )

    def _check_other_arrays(self) -> None:
        """Raises Unpairable if the steps still take different data.

        The parts of a ragged or sparse batch have no rows, and so each step has kept its own.
        """
        views = [View(step, run, {}) for step, run in self._first_runs]
        for first, view, other in zip(self._first_runs, views, views[::-1]):
            if all(view.shares(key, other) for key in other_arrays(first)):
                return
        reason = "each takes arrays that have no row for each example, and these differ"
        raise Unpairable(reason, detail="Feed both runs the same batches.")

    def _other_draws(self) -> Optional[ShownOp]:
        own, other = self._first_runs
        drawing = [[op for op in run.ops if op_traits.always_draws(op.type)] for _, run in self._first_runs]
        if own.run.has_new_draws or other.run.has_new_draws:
            # What a kernel's own stream really gave is not known, but its seeds are.
            differing = [mine for mine, theirs in zip(*drawing) if _seeds_of(mine) != _seeds_of(theirs)]
        else:
            draws = zip(drawing[0], own.run.draws.items())
            differing = [op for op, (key, mine) in draws if not _are_equal(mine, other.run.draws.get(key, mine))]
        return View(own.step, own.run, {}).shown(differing[0]) if differing else None

    def _with_empty_slots(self, passes: int = 2) -> list[Setup]:
        """Gives both optimizers one state. Momentum then shows only in the second pass."""
        slots = [common_state.emptied_slots(*each) for each in zip(self._first_runs, self._paired_keys)]
        return [own._replace(starts={**own.starts, **empty}, passes=passes) for own, empty in zip(self._setups, slots)]

    def _is_undone(self, changes: list[_Partners], ratio: Optional[float]) -> bool:
        """Says whether other gradients lead to the same weights, as those of a summed loss do under a smaller rate."""
        setups = self._with_empty_slots()
        has_slots = any(common_state.emptied_slots(*each) for each in zip(self._first_runs, self._paired_keys))
        if has_slots and ratio is None:
            return False
        runs = [step.run(setup) for step, setup in zip(self._steps, setups)] if has_slots else self._runs
        marks = [(runs[0].results[both.own].mark, runs[1].results[both.other].mark) for both in changes]
        # A gradient that is only rounding moves its variable at random under Adam.
        sizes = [
            self._results(_Partners(*(at._replace(sort=Sort.GRADIENT) for at in both)))[1].mark.length
            for both in changes
        ]
        marks = [both for both, size in zip(marks, sizes) if size > 1e-5 * max(sizes)]
        apart = math.hypot(*(mine.distance(theirs) for mine, theirs in marks))
        rounding = math.hypot(*(theirs.floor for _, theirs in marks))
        share = _UNDONE if ratio else _SAME_UPDATE / 10
        return apart <= max(share * math.hypot(*(theirs.length for _, theirs in marks)), rounding)

    def _search_update(self) -> bool:
        """Gives the candidate the reference's gradients, and compares what each makes of them."""
        self._setups, self._is_measured = self._with_empty_slots(), True
        if not self._run_with_foreseen_gradients():
            self._runs = [step.run(setup) for step, setup in zip(self._steps, self._setups)]
            if self._gradients_differ_at_all():
                self._put_in(self._pins_for(self._gradient_ports()))
        unequal = {both.own.subject for both in self._paired(Sort.GRADIENT) if self._apart(both) > _SAME_UPDATE / 100}
        changes = [both for both in self._paired(Sort.CHANGE) if self._is_trained(both)]
        return any(self._search(both) for both in changes if both.own.subject not in unequal)

    def _run_with_foreseen_gradients(self) -> bool:
        """Runs two passes with the reference's gradients put in, and says whether that worked.

        One pass shows where two will have their gradients, which spares two runs.
        """
        if not self._gradients_differ_at_all():
            return False
        (own, other), ports = self._runs, self._gradient_ports()
        ports.update([(own.in_next_pass(mine), other.in_next_pass(theirs)) for mine, theirs in ports.items()])
        other = self._steps[1].run(self._setups[1]._replace(kept=set(ports.values())))
        if not other.kept.keys() >= set(ports.values()):
            return False
        setup = self._setups[0].with_pins({mine: other.kept[theirs] for mine, theirs in ports.items()})
        self._runs = [self._steps[0].run(setup), other]
        if self._gradient_ports() != ports:
            return False
        self._setups[0] = setup
        return True

    def _gradients_differ_at_all(self) -> bool:
        return any(mine.mark.distance(theirs.mark) for mine, theirs in map(self._results, self._paired(Sort.GRADIENT)))

    def _gradient_ports(self) -> dict[Port, Port]:
        """Maps each of the candidate's gradients to the one of the reference's that can take its place."""
        own, other = self._runs
        ports: dict[Port, Port] = {}
        for mine, theirs in map(self._results, self._paired(Sort.GRADIENT)):
            # A sparse gradient fits only another with as many rows.
            parts = list(zip(mine.keys, theirs.keys)) if len(mine.keys) == len(theirs.keys) else []
            if all(a in own.ports and b in other.ports and own.marks[a].size == other.marks[b].size for a, b in parts):
                ports.update((own.ports[a], other.ports[b]) for a, b in parts)
        return ports

    def _pins_for(self, exchanged: dict[Port, Port]) -> dict[Port, Tensor]:
        values = self._steps[1].fetch(self._setups[1], set(exchanged.values()))
        return {mine: values[theirs] for mine, theirs in exchanged.items() if theirs in values}

    def _put_in(self, pins: dict[Port, Tensor], run: Optional[StepRun] = None) -> None:
        self._setups[0] = self._setups[0].with_pins(pins)
        self._runs[0] = run or self._steps[0].run(self._setups[0])

    def _search(self, both: _Partners, phase: Optional[StepPhase] = None) -> bool:
        """Takes away one difference after another until this result agrees. Returns whether there was any."""
        found: list[OpDifference] = []
        for _ in range(_MOST_ROUNDS):
            if self._agree(both):
                break
            views, results = self._views(), self._results(both)
            regions = Region(views[0], views[1], results[0]), Region(views[1], views[0], results[1])
            place = self._exchange(both, regions)
            difference = walk.describe(both.own, regions, place, self._lone)
            if difference and (not found or walk.is_another_cause(difference)):
                is_known = any(walk.is_same_place(each, difference) for each in (*self._found, *found))
                if not is_known:
                    found.append(difference._replace(phase=phase or difference.phase))
            if place is None:
                break
        else:
            if not found and not self._found and not self._agree(both):
                raise Unpairable(_TOO_NOISY, detail="Compare the runs in a higher precision.")
        after = 0.0 if self._agree(both) else self._apart(both)
        self._found += [each._replace(after=after if each.was_exchanged else each.after) for each in found]
        return bool(found)

    def _exchange(self, both: _Partners, regions: tuple[Region, Region]) -> Optional[tuple[walk.Link, walk.Link]]:
        """Puts the reference's tensors in, one by one, until the result or the next ops agree.

        It returns that pair of tensors.
        """
        for mine, theirs in itertools.islice(walk.exchanges(*regions), _MOST_EXCHANGES):
            ports = regions[0].repeats_of(mine), regions[1].repeats_of(theirs)
            exchanged = dict(zip(*ports)) if len(ports[0]) == len(ports[1]) else {ports[0][0]: ports[1][0]}
            pins = self._pins_for(exchanged)
            trial = self._steps[0].run(self._setups[0].with_pins(pins))
            if both.own not in trial.results:
                continue
            if self._agree(both, trial) or regions[1].is_followed_alike(theirs, self._views(trial)[0]):
                self._put_in(pins, trial)
                return mine, theirs
        return None
