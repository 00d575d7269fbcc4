"""Gives one step the batch of the other, although each takes its tensors in an order and a form of its own."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Optional

import numpy as np

from tftrace._compat import tensors
from tftrace._compat.aliases import Tensor, TensorKey
from tftrace._replay.limits import Stop
from tftrace._replay.same_step.common_state import OwnRun, Unpairable, first_use
from tftrace._replay.same_step.marks import MarkIndex
from tftrace._replay.same_step.step_run import Port, Setup, StepOp, StepRun

# Inputs whose sizes are further apart than this were prepared in other ways before the step.
_OTHER_SCALE = 8
# Each order of the tensors that could be confused costs a run of the step.
_MOST_RIVALS = 4
_SAME_LOSS = 1e-5


class _Input(NamedTuple):
    """One tensor of the batch. An eager step may hold it several times."""

    keys: list[TensorKey]
    values: np.ndarray
    feeds_model: bool

    @property
    def is_uniform(self) -> bool:
        return bool((self.values == self.values.flat[0]).all())

    def fits(self, other: "_Input") -> bool:
        is_text = [each.values.dtype.kind in "OSU" for each in (self, other)]
        return self.values[0:1].size == other.values[0:1].size and is_text[0] == is_text[1]

    def has_role_of(self, other: "_Input") -> bool:
        return self.fits(other) and self.feeds_model == other.feeds_model

    def equals(self, other: "_Input") -> bool:
        return self.fits(other) and len(self.values) == len(other.values) and _are_close(self.values, other.values)


def _are_close(own: np.ndarray, other: np.ndarray) -> bool:
    """Compares two arrays of one size, whatever their shapes."""
    own, other = own.ravel(), other.ravel()
    if own.dtype.kind == "f" and other.dtype.kind not in "OSU":
        return bool(np.allclose(own, other, 1e-6, 0, True))
    return np.array_equal(own, other)


class SharedBatch(NamedTuple):
    """The host's batch, as the guest takes it."""

    pins: dict[Port, Tensor]
    # The host's and the guest's tensors for which the other step has no counterpart.
    lone: tuple[set[Port], set[Port]]
    # Both steps had one batch to begin with.
    is_same: bool


def batch_from(host: OwnRun, guest: OwnRun, setup: Setup, have_same_rows: bool) -> SharedBatch:
    """Gives the guest the host's batch. `setup` has the rest of the host's state.

    Where the tensors can be paired in several ways, each is run. See `StepPair` for `have_same_rows`.
    """
    orders = list(_orders(_inputs_of(host.run), _inputs_of(guest.run)))
    batches = (_paired(host, guest, *order, have_same_rows) for order in orders)
    batch = next(batches) if len(orders) == 1 else _closest(host, guest, setup, batches)
    if batch.lone[1] and not batch.is_same:
        return _with_stand_ins(host, guest, batch)
    return batch


def _closest(host: OwnRun, guest: OwnRun, setup: Setup, batches: Iterator[SharedBatch]) -> SharedBatch:
    """Returns the first pairing that gives the host's loss, or else the one that gives most of the host's values."""
    known = MarkIndex((mark, 0.0) for mark in host.run.marks.values())
    scored = []
    for batch in batches:
        try:
            run = guest.step.run(setup.with_pins(batch.pins))
        except Stop:
            # A wrong pairing can give an op a class that is out of range.
            run = StepRun()
        if run.total_loss and math.isclose(run.total_loss, host.run.total_loss, rel_tol=_SAME_LOSS):
            return batch
        made = [run.marks[key] for op in run.forward for key in op.outputs if key in run.marks]
        scored.append((sum(known.has(mark, 0.0) for mark in made), batch))
    return max(scored, key=lambda both: both[0])[1]


def _with_stand_ins(host: OwnRun, guest: OwnRun, batch: SharedBatch) -> SharedBatch:
    """Pairs what only the guest is given, such as the mask of its padding, with what the host computes in its place.

    The host runs on the guest's rows to show which of its values that is.
    """
    given, taken = _inputs_of(host.run), _inputs_of(guest.run)
    computed = [key for each in given for key in _made_from(host, each)]
    pins, lone = dict(batch.pins), set(batch.lone[1])
    with contextlib.suppress(Stop):
        on_guests_rows = Setup(pins=_paired(guest, host, taken, given, have_same_rows=False).pins)
        for port in batch.lone[1]:
            own = guest.run.kept[port]
            ports = [host.run.ports[key] for key in computed if host.run.marks[key].size == own.shape.num_elements()]
            values = host.step.fetch(on_guests_rows, ports)
            same = [each for each, value in values.items() if _are_close(*map(tensors.exact_values, (own, value)))]
            if same:
                (pins[port],) = host.step.fetch(Setup(), same[:1]).values()
                lone.remove(port)
    return batch._replace(pins=pins, lone=(batch.lone[0], lone))


def _orders(given: list[_Input], taken: list[_Input]) -> Iterator[tuple[list[_Input], list[_Input]]]:
    """Yields both batches in the order of their use, and then with the tensors that could be confused exchanged."""
    rivals = max(_rivals_in(given, taken), _rivals_in(taken, given), key=len)
    if len(rivals) > _MOST_RIVALS:
        rivals = [each for each in rivals if not each.feeds_model][:_MOST_RIVALS]
    for order in itertools.permutations(rivals):
        if all(map(_Input.has_role_of, rivals, order)):
            stand_ins = dict(zip(map(id, rivals), order))
            yield [stand_ins.get(id(each), each) for each in given], [stand_ins.get(id(each), each) for each in taken]


def _rivals_in(inputs: list[_Input], others: list[_Input]) -> list[_Input]:
    """Returns the tensors that have no equal in the other batch, and share their role with another such."""
    unsure = [each for each in inputs if not each.is_uniform and not any(map(each.equals, others))]
    return [each for each in unsure if sum(map(each.has_role_of, unsure)) > 1]


def _paired(host: OwnRun, guest: OwnRun, free: list[_Input], left: list[_Input], have_same_rows: bool) -> SharedBatch:
    """Pairs the host's tensors with the guest's: equal ones first, and then by role, width and order."""
    pairs: list[tuple[_Input, _Input]] = []
    reshaped = {*_reshaped_in_the_step(guest, left, host, free), *_reshaped_in_the_step(host, free, guest, left)}

    def may_be_one(own: _Input, other: _Input) -> bool:
        return own.has_role_of(other) and reshaped.isdisjoint(own.keys + other.keys)

    for is_partner in (
        lambda own, other: own.equals(other) and own.feeds_model == other.feeds_model,
        lambda own, other: may_be_one(own, other) and _both_vary(own, other),
        lambda own, other: may_be_one(own, other) and not _are_constants(own, other),
        _Input.equals,
    ):
        for own in list(left):
            partner = next((other for other in free if is_partner(own, other)), None)
            if partner is not None:
                pairs.append((own, partner))
                left, free = _without(left, own), _without(free, partner)
    pins: dict[Port, Tensor] = {}
    is_same_batch = all(own.equals(other) for own, other in pairs if own.feeds_model) and bool(pairs)
    for own, other in pairs:
        if not own.equals(other):
            at_the_models = _at_the_models(host, guest, other, own) if have_same_rows else None
            pins.update(
                at_the_models or _at_one_stage(host, guest, other, own) or _whole(host.run, guest.run, other, own)
            )
    # One tensor can stand for several, as the numbers of the rows do for the inputs and labels that they pick.
    for own, other in sorted(
        itertools.product(left, free), key=lambda both: both[0].feeds_model != both[1].feeds_model
    ):
        is_left = any(own is each for each in left), any(other is each for each in free)
        if any(is_left) and (own.feeds_model == other.feeds_model or not all(is_left)):
            found = _at_one_stage(host, guest, other, own)
            if found and pins.keys().isdisjoint(found):
                pins.update(found)
                left, free = _without(left, own), _without(free, other)
    left, free = ([each for each in inputs if not each.is_uniform] for inputs in (left, free))
    if left and not is_same_batch and (free or host.step.rows != guest.step.rows or left[0].feeds_model):
        reason = f"one step takes a tensor of shape {left[0].values.shape}, and the other has no counterpart for it"
        raise Unpairable(reason, detail="Feed both runs the same batches, or give both their inputs in one form.")
    lone = _ports_of(host.run, free), _ports_of(guest.run, left)
    return SharedBatch(pins, lone, is_same_batch and not pins)


def _reshaped_in_the_step(
    own: OwnRun, own_inputs: list[_Input], other: OwnRun, other_inputs: list[_Input]
) -> Iterator[TensorKey]:
    """Yields the labels from which a step makes what the other is given, such as one-hot rows from class numbers.

    By their width alone, those would be paired with another tensor, such as the weights of the rows.
    """
    labels = [each for each in own_inputs if not each.feeds_model]
    lacking = [each for each in other_inputs if not each.feeds_model and not any(map(each.fits, labels))]
    for label, given in itertools.product(labels, lacking):
        if any(_are_alike(own, stage, other, given.keys[0]) for stage in _stages(own, label, feeds_model=False)):
            yield from label.keys


def _ports_of(run: StepRun, inputs: list[_Input]) -> set[Port]:
    return {run.ports[key] for each in inputs for key in each.keys}


def other_arrays(replayed: OwnRun) -> list[TensorKey]:
    """Returns the constants, and the data with no row for each example, that the forward pass takes."""
    step, run = replayed
    given = [key for key in map(tensors.key_of, step.witness.inputs) if key in run.marks and run.marks[key].shape]
    return [key for key in given if first_use(run, [key])[0] < math.inf and run.marks[key].shape[0] != step.rows]


def _without(inputs: list[_Input], one: _Input) -> list[_Input]:
    return [each for each in inputs if each is not one]


def _both_vary(own: _Input, other: _Input) -> bool:
    return not own.is_uniform and not other.is_uniform


def _are_constants(own: _Input, other: _Input) -> bool:
    """Says whether both are constants, such as the ones and zeros of a GAN's loss.

    A batch of one class has uniform labels too.
    """
    return own.is_uniform and other.is_uniform and own.values.dtype.kind == "f"


def _inputs_of(run: StepRun) -> list[_Input]:
    uses = {key: first_use(run, [key]) for key in run.batch}
    found: list[_Input] = []
    for key in sorted(run.batch, key=uses.__getitem__):
        new = _Input([key], tensors.exact_values(run.kept[run.ports[key]]), key in run.model_inputs)
        same = next((at for at, each in enumerate(found) if each.equals(new)), None)
        if same is not None:
            found[same] = _Input([*found[same].keys, key], new.values, found[same].feeds_model or new.feeds_model)
        elif uses[key][0] < math.inf and new.values.size:
            found.append(new)
    return found


def _whole(host: StepRun, guest: StepRun, given: _Input, taker: _Input) -> dict[Port, Tensor]:
    return {guest.ports[key]: host.kept[host.ports[given.keys[0]]] for key in taker.keys}


def _at_one_stage(host: OwnRun, guest: OwnRun, given: _Input, taker: _Input) -> Optional[dict[Port, Tensor]]:
    """Pairs inputs that one run prepares inside its step and the other before it.

    It returns None where they are alike already.
    """
    feeds_model = given.feeds_model and taker.feeds_model
    stages = [_stages(host, given, feeds_model), _stages(guest, taker, feeds_model)]
    options = [(one, other) for one in stages[0] for other in stages[1] if _are_alike(host, one, guest, other)]
    if not options or options[0] == (given.keys[0], taker.keys[0]):
        return None
    source, target = min(options, key=lambda both: stages[0].index(both[0]) + stages[1].index(both[1]))
    return _handed_over(host, source, guest, target)


def _at_the_models(host: OwnRun, guest: OwnRun, given: _Input, taker: _Input) -> Optional[dict[Port, Tensor]]:
    """Pairs inputs where they enter each Keras model. It returns None where neither step prepares them before that."""
    source, target = _entry_of_the_model(host, given), _entry_of_the_model(guest, taker)
    if source is None or target is None or (source in given.keys and target in taker.keys):
        return None
    return _handed_over(host, source, guest, target) if _are_alike(host, source, guest, target) else None


def _entry_of_the_model(replayed: OwnRun, given: _Input) -> Optional[TensorKey]:
    step, run = replayed
    for key in _stages(replayed, given, feeds_model=True):
        if any(step.layer_of(op) and op in run.model for op in run.flow.consumers.get(key, ())):
            return key
    return None


def _handed_over(host: OwnRun, source: TensorKey, guest: OwnRun, target: TensorKey) -> dict[Port, Tensor]:
    (value,) = host.step.fetch(Setup(), [host.run.ports[source]]).values()
    return {guest.run.ports[target]: value}


def _stages(replayed: OwnRun, given: _Input, feeds_model: bool) -> list[TensorKey]:
    """Returns the input, and what is computed from it alone, on the way to the model or else to the loss."""
    run = replayed.run
    on_the_way = [key for key in _made_from(replayed, given) if (run.flow.producers[key] in run.model) == feeds_model]
    return [given.keys[0], *on_the_way] if given.feeds_model == feeds_model else on_the_way


def _made_from(replayed: OwnRun, given: _Input) -> list[TensorKey]:
    """Returns the tensors with a row for each example that the forward pass computes from this input alone."""
    run, own = replayed.run, set(given.keys)
    ops: list[StepOp] = run.flow.descendants(own, lambda op: op in run.forward)
    made = [(key, run.lineage(key)) for op in ops for key in op.outputs if key in run.marks]
    pure = [key for key, lineage in made if lineage.data and lineage.data <= own and not any(lineage[1:])]
    return [key for key in pure if run.marks[key].shape[:1] == (replayed.step.rows,)]


def _are_alike(host: OwnRun, given: TensorKey, guest: OwnRun, taken: TensorKey) -> bool:
    one, other = host.run.marks[given], guest.run.marks[taken]
    sizes = sorted(mark.length / math.sqrt(mark.size or 1) for mark in (one, other))
    is_one_width = math.prod(one.shape[1:]) == math.prod(other.shape[1:])
    return is_one_width and (not sizes[0] or sizes[1] < _OTHER_SCALE * sizes[0])
