"""Gives one step the batch of the other, although each takes its tensors in an order and a form of its own."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Optional

from tftrace._compat import tensors
from tftrace._compat.aliases import Tensor, TensorKey
from tftrace._log.same_step import LoggedColumn
from tftrace._replay.limits import Stop
from tftrace._replay.same_step.batch import BatchPart, PartStage, StepBatch, are_close
from tftrace._replay.same_step.common_state import Unpairable
from tftrace._replay.same_step.marks import Mark, MarkIndex
from tftrace._replay.same_step.step_run import Port, Setup, StepRun

# Inputs whose sizes are further apart than this were prepared in other ways before the step.
_OTHER_SCALE = 8
# Each order of the tensors that could be confused costs a run of the step.
_MOST_RIVALS = 4
_SAME_LOSS = 1e-5


class SharedBatch(NamedTuple):
    """The host's batch, as the guest takes it."""

    pins: dict[Port, Tensor]
    # The host's and the guest's tensors for which the other step has no counterpart.
    lone: tuple[set[Port], set[Port]]
    # Both steps had one batch to begin with.
    is_same: bool
    # See `StepComparison`.
    meets_inside: bool = False
    makes_the_same_labels: bool = False


class _Meeting(NamedTuple):
    """The stage of each step that holds what a log has in one column."""

    source: PartStage
    target: PartStage

    @property
    def is_at_the_start(self) -> bool:
        return self.source.is_given and self.target.is_given


class BatchPairing:
    """Pairs the parts of the host's batch with those of the guest's. The `columns` have the host's rows first."""

    def __init__(self, host: StepBatch, guest: StepBatch, columns: Sequence[LoggedColumn] = ()) -> None:
        self._host, self._guest, self._columns = host, guest, columns
        self._reshaped = {*_reshaped_in_the_step(host, guest), *_reshaped_in_the_step(guest, host)}

    def shared(self, setup: Setup) -> SharedBatch:
        """Gives the guest the host's batch. `setup` has the rest of the host's state."""
        orders = list(_orders(self._host.parts, self._guest.parts))
        batches = itertools.starmap(self._paired, orders)
        batch = next(batches) if len(orders) == 1 else self._closest(setup, batches)
        if batch.lone[1] and not batch.is_same:
            batch = self._with_stand_ins(batch)
        if batch.pins and any(each and not each.is_at_the_start for each in self._meetings):
            return batch._replace(meets_inside=True, makes_the_same_labels=self._makes_the_same_labels())
        return batch

    # What the logs show.

    @functools.cached_property
    def _meetings(self) -> list[Optional[_Meeting]]:
        """For each column, where both steps have its values."""
        found = []
        for column in self._columns:
            source = self._host.stage_with(column.rows[0], column.tolerance)
            target = self._guest.stage_with(column.rows[1], column.tolerance)
            found.append(_Meeting(source, target) if source and target else None)
        return found

    def _where_the_logs_meet(self, taker: BatchPart) -> dict[Port, Tensor]:
        """Pins the stages of a part that the logs show to be the host's, unless it is that from the start."""
        meetings = [each for each in self._meetings if each and each.target.part is taker]
        if any(each.is_at_the_start for each in meetings):
            return {}
        sources = {target.key: source.key for source, target in meetings}
        return {self._guest.run.ports[target]: self._host.value_at(source) for target, source in sources.items()}

    def _makes_the_same_labels(self) -> bool:
        """Says whether both steps have all the labels of one log, which one step makes from those of the other."""
        by_side: list[list[Optional[_Meeting]]] = [[], []]
        for column, meeting in zip(self._columns, self._meetings):
            if not column.is_input:
                by_side[column.side].append(meeting)
        common = [meetings for meetings in by_side if all(meetings)]
        return len(common) == 1 and any(each and not each.is_at_the_start for each in common[0])

    # What running the steps shows.

    def _closest(self, setup: Setup, batches: Iterator[SharedBatch]) -> SharedBatch:
        """Returns the first pairing that gives the host's loss, or else the one that gives most of its values."""
        host = self._host.run
        known = MarkIndex((mark, 0.0) for mark in host.marks.values())
        scored = []
        for batch in batches:
            try:
                run = self._guest.step.run(setup.with_pins(batch.pins))
            except Stop:
                # A wrong pairing can give an op a class that is out of range.
                run = StepRun()
            if run.total_loss and math.isclose(run.total_loss, host.total_loss, rel_tol=_SAME_LOSS):
                return batch
            made = [run.marks[key] for op in run.forward for key in op.outputs if key in run.marks]
            scored.append((sum(known.has(mark, 0.0) for mark in made), batch))
        return max(scored, key=lambda both: both[0])[1]

    def _with_stand_ins(self, batch: SharedBatch) -> SharedBatch:
        """Pairs what only the guest is given, such as a mask of its padding, with what the host computes in its place.

        The host runs on the guest's rows to show which of its values that is.
        """
        host, guest = self._host, self._guest
        computed = [key for part in host.parts for key in host.made_from(part)]
        pins, lone = dict(batch.pins), set(batch.lone[1])
        with contextlib.suppress(Stop):
            on_guests_rows = Setup(pins=BatchPairing(guest, host)._paired(guest.parts, host.parts).pins)
            for port in batch.lone[1]:
                own = tensors.exact_values(guest.run.kept[port])
                keys = {host.run.ports[key]: key for key in computed if host.run.marks[key].size == own.size}
                values = host.step.fetch(on_guests_rows, keys)
                same = [keys[at] for at, value in values.items() if are_close(own, tensors.exact_values(value))]
                if same:
                    pins[port] = host.value_at(same[0])
                    lone.remove(port)
        return batch._replace(pins=pins, lone=(batch.lone[0], lone))

    # What the forms of the tensors suggest.

    def _paired(self, free: list[BatchPart], left: list[BatchPart]) -> SharedBatch:
        """Pairs the host's parts with the guest's, in the orders given. It raises Unpairable."""
        host, guest = self._host, self._guest
        pairs = self._partners(free, left)
        pins: dict[Port, Tensor] = {}
        for own, other in pairs:
            left, free = _without(left, own), _without(free, other)
            if not own.equals(other):
                pins.update(self._where_the_logs_meet(own) or self._at_one_stage(other, own) or self._whole(other, own))
        # One tensor can stand for several, as the numbers of the rows do for the inputs and labels that they pick.
        for own, other in sorted(
            itertools.product(left, free), key=lambda both: both[0].feeds_model != both[1].feeds_model
        ):
            is_left = any(own is each for each in left), any(other is each for each in free)
            if any(is_left) and (own.feeds_model == other.feeds_model or not all(is_left)):
                found = self._at_one_stage(other, own)
                if found and pins.keys().isdisjoint(found):
                    pins.update(found)
                    left, free = _without(left, own), _without(free, other)
        left, free = ([each for each in parts if not each.is_uniform] for parts in (left, free))
        is_same_batch = all(own.equals(other) for own, other in pairs if own.feeds_model) and bool(pairs)
        if left and not is_same_batch and (free or host.step.rows != guest.step.rows or left[0].feeds_model):
            reason = f"one step takes a tensor of shape {left[0].values.shape}, and the other has no counterpart for it"
            raise Unpairable(reason, detail="Feed both runs the same batches, or give both their inputs in one form.")
        return SharedBatch(pins, (host.ports_of(free), guest.ports_of(left)), is_same_batch and not pins)

    def _partners(self, free: list[BatchPart], left: list[BatchPart]) -> list[tuple[BatchPart, BatchPart]]:
        """Gives the guest's parts a partner each: equal ones first, and then by role, width and order."""

        def may_be_one(own: BatchPart, other: BatchPart) -> bool:
            return own.has_role_of(other) and self._reshaped.isdisjoint(own.keys + other.keys)

        pairs = []
        for is_partner in (
            lambda own, other: own.equals(other) and own.feeds_model == other.feeds_model,
            lambda own, other: may_be_one(own, other) and not own.is_uniform and not other.is_uniform,
            lambda own, other: may_be_one(own, other) and not _are_constants(own, other),
            BatchPart.equals,
        ):
            for own in list(left):
                partner = next((other for other in free if is_partner(own, other)), None)
                if partner is not None:
                    pairs.append((own, partner))
                    left, free = _without(left, own), _without(free, partner)
        return pairs

    def _whole(self, given: BatchPart, taker: BatchPart) -> dict[Port, Tensor]:
        return dict.fromkeys(self._guest.ports_of([taker]), self._host.value_at(given.keys[0]))

    def _at_one_stage(self, given: BatchPart, taker: BatchPart) -> dict[Port, Tensor]:
        """Pairs parts that one run prepares inside its step and the other before it, unless they are alike already."""
        host, guest = self._host, self._guest
        to_model = given.feeds_model and taker.feeds_model
        sources, targets = host.on_the_way(given, to_model), guest.on_the_way(taker, to_model)
        options = itertools.product(sources, targets)
        alike = [(one, other) for one, other in options if _are_alike(host.run.marks[one], guest.run.marks[other])]
        if not alike or alike[0] == (given.keys[0], taker.keys[0]):
            return {}
        source, target = min(alike, key=lambda both: sources.index(both[0]) + targets.index(both[1]))
        return {guest.run.ports[target]: host.value_at(source)}


def _orders(given: list[BatchPart], taken: list[BatchPart]) -> Iterator[tuple[list[BatchPart], list[BatchPart]]]:
    """Yields both batches in the order of their use, and then with the parts that could be confused exchanged."""
    rivals = max(_rivals_in(given, taken), _rivals_in(taken, given), key=len)
    if len(rivals) > _MOST_RIVALS:
        rivals = [each for each in rivals if not each.feeds_model][:_MOST_RIVALS]
    for order in itertools.permutations(rivals):
        if all(map(BatchPart.has_role_of, rivals, order)):
            stand_ins = dict(zip(map(id, rivals), order))
            yield [stand_ins.get(id(each), each) for each in given], [stand_ins.get(id(each), each) for each in taken]


def _rivals_in(parts: list[BatchPart], others: list[BatchPart]) -> list[BatchPart]:
    """Returns the parts that have no equal in the other batch, and share their role with another such."""
    unsure = [each for each in parts if not each.is_uniform and not any(map(each.equals, others))]
    return [each for each in unsure if sum(map(each.has_role_of, unsure)) > 1]


def _reshaped_in_the_step(own: StepBatch, other: StepBatch) -> Iterator[TensorKey]:
    """Yields the labels from which a step makes what the other is given, such as one-hot rows from class numbers.

    By their width alone, those would be paired with another tensor, such as the weights of the rows.
    """
    labels = [each for each in own.parts if not each.feeds_model]
    lacking = [each for each in other.parts if not each.feeds_model and not any(map(each.fits, labels))]
    for label, given in itertools.product(labels, lacking):
        wanted = other.run.marks[given.keys[0]]
        if any(_are_alike(own.run.marks[key], wanted) for key in own.on_the_way(label, to_model=False)):
            yield from label.keys


def _without(parts: list[BatchPart], one: BatchPart) -> list[BatchPart]:
    return [each for each in parts if each is not one]


def _are_constants(own: BatchPart, other: BatchPart) -> bool:
    """Says whether both are constants, such as the ones and zeros of a GAN's loss.

    A batch of one class has uniform labels too.
    """
    return own.is_uniform and other.is_uniform and own.values.dtype.kind == "f"


def _are_alike(one: Mark, other: Mark) -> bool:
    """Says whether two tensors have one width, and values of about one size."""
    sizes = sorted(mark.length / math.sqrt(mark.size or 1) for mark in (one, other))
    is_one_width = math.prod(one.shape[1:]) == math.prod(other.shape[1:])
    return is_one_width and (not sizes[0] or sizes[1] < _OTHER_SCALE * sizes[0])
