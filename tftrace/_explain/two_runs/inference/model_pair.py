"""Lays two model runs side by side: finds the rows that both were given, and says whether their results agree."""

import enum
import math
from functools import cached_property
from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.finding import NumbersRow
from tftrace._explain.two_runs.inference.layer_errors import LayerErrors
from tftrace._explain.two_runs.inference.model_run import ModelRun
from tftrace._explain.two_runs.logs import rows
from tftrace._explain.two_runs.logs.layers import ModelLayers
from tftrace._explain.two_runs.logs.rows import RowTable
from tftrace._explain.wording import count, percent, without_number
from tftrace._log.events import Location
from tftrace._log.inference import Role, Way

_CLOSE = 1e-5
_SAME_ELEMENT = 1e-4
_ROWS_AT_ONCE = 256
Tables = list[tuple[RowTable, RowTable]]
_ROUNDING, _LAST_BITS_LOST = 1e-4, 30
_LOOSEST = 0.1
# In a low precision, the worst element of a row is off by about this many times the row's own error.
_WORST_ELEMENT = 3
_STANDS_OUT = 20
# A TFLite model whose inside was not seen may be quantized, and off by this much.
_UNSEEN_STEPS = 0.3
# A quantized output this close needs no look at the layers.
_QUANTIZED_CLOSE = 0.03


class RowMatch(NamedTuple):
    """Pairs rows of the candidate with rows of the reference, by their indices."""

    own: np.ndarray
    other: np.ndarray
    inputs: Tables
    # How many of these pairs have other inputs, and are paired only because they stand in the same place.
    differing: int = 0
    # The same tensors go to other inputs.
    is_swapped: bool = False

    @property
    def is_in_order(self) -> bool:
        return bool((np.diff(self.other) >= 0).all())

    def aligned(self, own: RowTable, other: RowTable) -> tuple[RowTable, RowTable]:
        """Returns the matched rows of two tables, in one order."""
        return own.take(self.own), other.take(self.other)

    def differing_inputs(self) -> Optional[tuple[RowTable, RowTable]]:
        """Returns the first pair of inputs in which a matched row differs, aligned row by row."""
        for own, other in self.inputs:
            own, other = self.aligned(own, other)
            if not _are_same(own, other).all():
                return own, other
        return None


class ModelAgreement(enum.Enum):
    """Says what laying the results of two model runs side by side showed."""

    SAME_OUTPUTS = enum.auto()
    # The outputs are of different things or were not kept, and the layers agree on the probed rows.
    SAME_LAYERS = enum.auto()
    DIFFERENT = enum.auto()
    UNKNOWN = enum.auto()


class ModelPair:
    """Compares two model runs on their matched rows.

    Whatever comes in twos has the candidate first. `drift` is how far rounding in training has parted the weights.
    """

    def __init__(self, own: ModelRun, other: ModelRun, match: RowMatch, drift: float) -> None:
        self.own, self.other, self.match, self.drift = own, other, match, drift
        self.models = own, other
        precision = max(own.event.precision, other.event.precision)
        self.tolerance = min(max(_ROUNDING, _LAST_BITS_LOST * max(precision, drift)), _LOOSEST)
        self.is_quantized = own.is_quantized or other.is_quantized

    def opposite(self, model: ModelRun) -> ModelRun:
        return self.other if model is self.own else self.own

    @cached_property
    def layers(self) -> LayerErrors:
        same_rows = list(zip(self.match.own.tolist(), self.match.other.tolist()))
        return LayerErrors(self.own, self.other, same_rows, self.tolerance)

    @cached_property
    def differing_layers(self) -> list[int]:
        return self.layers.differing()

    @cached_property
    def fused_group(self) -> list[int]:
        """Returns the first activation that differs, and those after it that a converter makes one op of."""
        layers, group = self.layers, self.differing_layers[:1]
        lead, unmatched = layers.lead, layers.unmatched_in_follower()
        if layers.follower.way is not Way.LITE or not group:
            return group
        width = lead.activations[group[0]].width
        tensors = [layers.follower.activations[at] for at in unmatched]
        fused = next((tensor.name for tensor in tensors if tensor.width == width), "")
        for index in self.differing_layers[1:3]:
            activation = lead.activations[index]
            call = lead.layer_of(activation)
            if call is None or call.is_model or activation.after != (group[-1],) or activation.width != width:
                break
            is_named = ";" in fused and f"/{without_number(call.name)}" in fused
            has_weights = any(info.layer == call.name for info in lead.variables)
            if call.mode != "statistics" and (has_weights or not is_named):
                break
            group.append(index)
        return group

    @property
    def has_same_rows(self) -> bool:
        """Tells whether both were given the same rows, each as often."""
        are_as_many = sum(self.own.batch_sizes) == sum(self.other.batch_sizes)
        return are_as_many and not self.match.differing and 2 * len(self.match.own) > self.own.row_count

    def row_errors(self, own: RowTable, other: RowTable) -> np.ndarray:
        """Returns the error of each matched row.

        In low precision single elements are far off, so whole rows are judged.
        """
        own, other = self.match.aligned(own, other)
        if self.is_quantized and not (own.is_exact and other.is_exact):
            return rows.rough_errors(own, other)
        worst = rows.errors(own, other)
        if self.tolerance <= _ROUNDING or own.is_exact:
            return worst
        spread = np.maximum(worst / _WORST_ELEMENT, rows.rough_errors(own, other))
        return np.maximum(spread, self._lone_errors(own, other))

    def _lone_errors(self, own: RowTable, other: RowTable) -> np.ndarray:
        """Returns the error of each row in which one element alone is off, as rounding would not do.

        It is 0 elsewhere.
        """
        elements = np.sort(rows.element_errors(own, other), axis=1)
        worst, second = elements[:, -1], elements[:, -2:][:, 0]
        # In the sums that a long row is kept as, one element counts for less.
        error = worst if own.is_whole else 3 * worst * math.sqrt(own.width / elements.shape[1])
        return np.where((worst > _STANDS_OUT * second) & (error > 3 * self.tolerance), error, 0.0)

    @cached_property
    def outputs(self) -> Tables:
        pairs = _paired_tables(self.own.outputs, self.other.outputs)
        return [(own, other) for own, other in pairs if own.width == other.width]

    @cached_property
    def output_errors(self) -> Optional[np.ndarray]:
        """Returns each row's error in its worst output, or None where no output has a counterpart."""
        return np.max([self.row_errors(*both) for both in self.outputs], axis=0) if self.outputs else None

    @cached_property
    def model_layers(self) -> ModelLayers:
        return ModelLayers((self.own.name, self.other.name), (self.own.layers, self.other.layers), is_training=False)

    @property
    def is_beyond_float32(self) -> bool:
        """Tells whether the outputs are further apart than float32 rounds. A lower precision may allow for that."""
        return any(rows.errors(*self.match.aligned(*both)).max() > 3 * _ROUNDING for both in self.outputs)

    @cached_property
    def output_error(self) -> float:
        errors = self.output_errors
        if errors is None:
            return 0.0
        # Quantization moves a few rows much further than the others.
        return float(np.sqrt(np.mean(np.square(errors))) if self.is_quantized else errors.max())

    @cached_property
    def allowed_output_error(self) -> float:
        """Returns the output error that rounding explains. Where all layers agree, they show how far it has grown."""
        least = _QUANTIZED_CLOSE if self.is_quantized else 3 * self.tolerance
        last = next((each for each in reversed(self.layers.errors) if each.agrees), None)
        if last is None or self.differing_layers or self.match.differing:
            return least
        if not self.is_quantized and any(self._lone_errors(*self.match.aligned(*both)).any() for both in self.outputs):
            return least
        return max(least, last.allowed if self.is_quantized else 10 * last.error)

    @cached_property
    def agreement(self) -> ModelAgreement:
        """Judges the two by their outputs, or by their layers where no output has a counterpart."""
        return self._agreement_of_outputs() if self.outputs else self._agreement_of_layers()

    def _agreement_of_outputs(self) -> ModelAgreement:
        differing = (self.layers.lead.activations[at] for at in self.differing_layers)
        # A quantized output can be too coarse to show anything, as for many classes that are all unlikely.
        hides_fault = self.is_quantized and any(self.layers.lead.has_kernel(each) for each in differing)
        if self.output_error <= self.allowed_output_error and not hides_fault:
            return ModelAgreement.SAME_OUTPUTS
        if self._later_ops_make_up():
            return ModelAgreement.SAME_LAYERS
        is_unseen = any(model.way is Way.LITE and not model.activations for model in self.models)
        is_near = max(rows.rough_errors(*self.match.aligned(*both)).mean() for both in self.outputs) < _UNSEEN_STEPS
        is_unjudged = (self.is_quantized and not self.layers.errors) or (is_unseen and is_near)
        return ModelAgreement.UNKNOWN if is_unjudged else ModelAgreement.DIFFERENT

    def _agreement_of_layers(self) -> ModelAgreement:
        if all(each.activation.role is Role.INPUT for each in self.layers.errors):
            return ModelAgreement.UNKNOWN
        if self.differing_layers:
            # One may end earlier than the other, as an encoder does.
            ends_earlier = self.layers.follower.places_of(Role.OUTPUT) and not self.layers.unmatched_in_follower()
            if not ends_earlier:
                return ModelAgreement.DIFFERENT
        are_probed_alike = self.match.differing in (0, len(self.match.own))
        return ModelAgreement.SAME_LAYERS if are_probed_alike else ModelAgreement.DIFFERENT

    @property
    def agrees(self) -> bool:
        return self.agreement in (ModelAgreement.SAME_OUTPUTS, ModelAgreement.SAME_LAYERS)

    def _later_ops_make_up(self) -> bool:
        """Tells whether the eager ops after one model give what the other returns."""
        layers = self.layers
        if not layers.errors:
            return False
        for mine, theirs in ((Role.LATER, Role.OUTPUT), (Role.OUTPUT, Role.LATER)):
            leads, followers = layers.lead.places_of(mine), layers.follower.places_of(theirs)
            distances = np.array([[layers.distance(a, b) for b in followers] for a in leads])
            # Every output must be close to one of the later tensors.
            axis = 0 if mine is Role.LATER else 1
            if distances.size and (distances.min(axis=axis) <= self.allowed_output_error).all():
                return True
        return False

    def calling_lines(self, first: Optional[ModelRun] = None) -> list[Optional[Location]]:
        """Returns the line at which each run calls its model, and then the first callers that differ."""
        own = first or self.own
        other = self.opposite(own)
        apart = next((both for both in zip(own.event.callers, other.event.callers) if both[0] != both[1]), ())
        return [own.line, other.line, *apart]

    def effect_sentence(self) -> str:
        """Says for a proof how far the outputs differ, or else the first layer."""
        errors = self.output_errors
        if errors is None or self.output_error <= self.allowed_output_error:
            return self.first_difference_sentence()
        differing = int((errors > self.allowed_output_error).sum())
        return (
            f"The outputs differ for {differing} of {count(len(errors), 'row')}, by up to "
            f"{percent(float(errors.max()))} of their size.{self._top_classes()}"
        )

    def _top_classes(self) -> str:
        for both in self.outputs:
            own, other = map(rows.top_classes, self.match.aligned(*both))
            if own is not None and other is not None:
                share = float((own != other).mean())
                return f" The largest score is at another place in {percent(share)} of the rows."
        return ""

    def first_difference_sentence(self) -> str:
        """Says for a proof which layer differs first. It is empty if none does."""
        if not self.differing_layers:
            return ""
        layers = self.layers
        # Of layers that are fused, only the last has a tensor to be held against.
        index = min(self.fused_group, key=lambda at: layers.errors[at].error)
        found = layers.errors[index]
        agreeing = sum(each.agrees and each.activation.layer is not None for each in layers.errors[:index])
        name, probed = layers.lead.tensor_name(found.activation), count(layers.row_count, "row")
        if found.closest is None:
            told = f"On {probed}, the {layers.follower.name} has no tensor the size of the output of {name}"
        else:
            told = f"On {probed}, the output of {name} differs by {percent(found.error)}"
        return f"{told}, and that of {count(agreeing, 'earlier layer')} does not." if agreeing else f"{told}."

    def output_numbers(self) -> list[NumbersRow]:
        """Returns the range of both runs' first output, for the numbers of a finding."""
        if not self.own.outputs or not self.other.outputs:
            return []
        own, other = (f"{model.outputs[0].low:.4g} to {model.outputs[0].high:.4g}" for model in self.models)
        if own == other:
            return []
        return [("outputs", f"{self.own.name} {own}", f"{self.other.name} {other}")]


def _are_same(own: RowTable, other: RowTable) -> np.ndarray:
    """Tells for each row of two aligned tables whether it is the same in both."""
    is_close = (np.abs(own.rows - other.rows) <= _closeness(own, other)).all(axis=1)
    if own.step or other.step:
        return is_close
    return is_close & (rows.errors(own, other) <= _SAME_ELEMENT)


def _closeness(own: RowTable, other: RowTable) -> float:
    """Returns how far the fingerprints of one row may be apart."""
    return _CLOSE * max(own.scale, other.scale) + rows.STEPS * (own.step + other.step) or 1e-30


def match_rows(own: ModelRun, other: ModelRun) -> Optional[RowMatch]:
    """Finds which rows of two model runs are the same, whatever the batches were.

    It returns None where they have no row in common, and cannot be paired by position either.
    """
    are_as_many = own.row_count == other.row_count and own.is_whole and other.is_whole
    inputs = _paired_tables(own.inputs, other.inputs) or [(own.inputs[0], other.inputs[0])]
    match = _match(inputs, are_as_many)
    if (match is None or match.differing) and max(len(own.inputs), len(other.inputs)) > 1:
        # A function may take labels too, and tensors may have been passed in another order.
        by_value = _paired_by_value(own.inputs, other.inputs)
        second = _match(by_value, are_as_many) if len(by_value) == len(inputs) else None
        if second is not None and not second.differing:
            return second._replace(is_swapped=len(own.inputs) == len(other.inputs))
    return match


def _paired_tables(own: list[RowTable], other: list[RowTable]) -> Tables:
    """Pairs tables by name where one run has all the names of the other, and else by position and width."""
    own_names, other_names = _by_name(own), _by_name(other)
    if own_names and other_names and (own_names.keys() <= other_names.keys() or other_names.keys() <= own_names.keys()):
        return [(table, other_names[name]) for name, table in own_names.items() if name in other_names]
    pairs, free = [], list(other)
    for table in own:
        partner = next((each for each in free if each.width == table.width), None)
        if partner is not None:
            free.remove(partner)
            pairs.append((table, partner))
    return pairs


def _by_name(tables: list[RowTable]) -> dict[str, RowTable]:
    """Returns the tables by name, or nothing unless each has a name of its own."""
    named = {table.name: table for table in tables}
    return named if "" not in named and len(named) == len(tables) else {}


def _match(inputs: Tables, are_as_many: bool) -> Optional[RowMatch]:
    counts = [len(table.rows) for table in inputs[0]]
    places = np.arange(min(counts))
    in_place = _are_same_in_all(inputs, places, places)
    if in_place.all():
        return RowMatch(places, places, inputs)
    mine, theirs = _look_up(inputs)
    is_shifted = len(mine) > np.count_nonzero(in_place)
    if is_shifted and (not are_as_many or 2 * len(mine) >= counts[0]):
        return RowMatch(mine, theirs, inputs)
    is_rescaled = any(rows.linear_relation(own.take(places), other.take(places)) for own, other in inputs)
    if are_as_many or is_rescaled or 2 * np.count_nonzero(in_place) >= len(places):
        return RowMatch(places, places, inputs, int(np.count_nonzero(~in_place)))
    return RowMatch(mine, theirs, inputs) if len(mine) else None


def _are_same_in_all(inputs: Tables, mine: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return np.all([_are_same(own.take(mine), other.take(theirs)) for own, other in inputs], axis=0)


def _look_up(inputs: Tables) -> tuple[np.ndarray, np.ndarray]:
    """Returns the candidate's rows that the reference has too, and where it has each."""
    own_keys = np.hstack([own.rows / _closeness(own, other) for own, other in inputs])
    other_keys = np.hstack([other.rows / _closeness(own, other) for own, other in inputs])
    nearest = []
    for start in range(0, len(own_keys), _ROWS_AT_ONCE):
        block = own_keys[start : start + _ROWS_AT_ONCE]
        apart = sum(np.abs(block[:, [column]] - other_keys[:, column]) for column in range(block.shape[1]))
        nearest.append(np.argmin(apart, axis=1))
    mine, theirs = np.arange(len(own_keys)), np.concatenate(nearest)
    found = _are_same_in_all(inputs, mine, theirs)
    return mine[found], theirs[found]


def _paired_by_value(own: list[RowTable], other: list[RowTable]) -> Tables:
    pairs, free = [], list(other)
    for table in own:
        first = table.take(np.arange(min(len(table.rows), _ROWS_AT_ONCE)))
        counts = [len(_look_up([(first, each)])[0]) if each.width == table.width else 0 for each in free]
        if any(counts):
            pairs.append((table, free.pop(int(np.argmax(counts)))))
    return pairs
