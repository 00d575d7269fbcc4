"""The work of two models side by side: whether their results agree, and how far that could be told."""

import enum
import math
from functools import cached_property
from typing import Optional

import numpy as np

from tftrace._explain.two_runs import rows
from tftrace._explain.two_runs.inference.layer_errors import LayerErrors
from tftrace._explain.two_runs.inference.row_match import RowMatch, Tables, paired_tables
from tftrace._explain.two_runs.inference.work import Work
from tftrace._explain.two_runs.layers import Models
from tftrace._explain.two_runs.matching import without_number
from tftrace._explain.two_runs.rows import Table
from tftrace._log.inference import Role, Way

_ROUNDING, _LAST_BITS_LOST = 1e-4, 30
_LOOSEST = 0.1
# In a low precision, the worst element of a row is off by about this many times the row's own error.
_WORST_ELEMENT = 3
_STANDS_OUT = 20
# A TFLite model whose inside was not seen may be quantized, and off by this much.
_UNSEEN_STEPS = 0.3
# A quantized output this close needs no look at the layers.
_QUANTIZED_CLOSE = 0.03


class Outcome(enum.Enum):
    """What laying the results side by side showed."""

    SAME_OUTPUTS = enum.auto()
    # The outputs are of different things or were not kept, and the layers agree on the probed rows.
    SAME_LAYERS = enum.auto()
    DIFFERENT = enum.auto()
    UNKNOWN = enum.auto()


class WorkPair:
    """Whatever comes in twos has the candidate first. `drift` is how far rounding in training parted the weights."""

    def __init__(self, own: Work, other: Work, match: RowMatch, drift: float) -> None:
        self.own, self.other, self.match, self.drift = own, other, match, drift
        self.works = own, other
        precision = max(own.event.precision, other.event.precision)
        self.tolerance = min(max(_ROUNDING, _LAST_BITS_LOST * max(precision, drift)), _LOOSEST)
        self.is_quantized = own.is_quantized or other.is_quantized

    def opposite(self, work: Work) -> Work:
        return self.other if work is self.own else self.own

    @cached_property
    def layers(self) -> LayerErrors:
        return LayerErrors(self.own, self.other, self.match, self.tolerance)

    @cached_property
    def differing_layers(self) -> list[int]:
        return self.layers.differing()

    @cached_property
    def fused_group(self) -> list[int]:
        """The first activation that differs, and those after it that a converter makes one op of."""
        layers, group = self.layers, self.differing_layers[:1]
        lead, strays = layers.lead, layers.strays()
        if layers.follower.way is not Way.LITE or not group:
            return group
        width = lead.activations[group[0]].width
        fused = next((each.name for at in strays if (each := layers.follower.activations[at]).width == width), "")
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
        """All of them, each as often."""
        are_as_many = sum(self.own.batch_sizes) == sum(self.other.batch_sizes)
        return are_as_many and not self.match.differing and 2 * len(self.match.own) > self.own.row_count

    def row_errors(self, own: Table, other: Table) -> np.ndarray:
        """For each matched row. Where few bits are kept, single elements are far off, so whole rows are judged."""
        own, other = self.match.aligned(own, other)
        if self.is_quantized and not (own.is_exact and other.is_exact):
            return rows.rough_errors(own, other)
        worst = rows.errors(own, other)
        if self.tolerance <= _ROUNDING or own.is_exact:
            return worst
        spread = np.maximum(worst / _WORST_ELEMENT, rows.rough_errors(own, other))
        return np.maximum(spread, self._lone_errors(own, other))

    def _lone_errors(self, own: Table, other: Table) -> np.ndarray:
        """Rounding spreads over a row, so one element that is off alone is beyond it. Zero for any other row."""
        elements = np.sort(rows.element_errors(own, other), axis=1)
        worst, second = elements[:, -1], elements[:, -2:][:, 0]
        # In the sums that a long row is kept as, one element counts for less.
        error = worst if own.is_whole else 3 * worst * math.sqrt(own.width / elements.shape[1])
        return np.where((worst > _STANDS_OUT * second) & (error > 3 * self.tolerance), error, 0.0)

    @cached_property
    def outputs(self) -> Tables:
        return [both for both in paired_tables(self.own.outputs, self.other.outputs) if both[0].width == both[1].width]

    @cached_property
    def output_errors(self) -> Optional[np.ndarray]:
        """By row, for the output that is furthest from its counterpart. None where no output has one."""
        return np.max([self.row_errors(*both) for both in self.outputs], axis=0) if self.outputs else None

    @cached_property
    def models(self) -> Models:
        return Models((self.own.name, self.other.name), (self.own.layers, self.other.layers), is_training=False)

    @property
    def is_beyond_float32(self) -> bool:
        """The outputs are further apart than float32 rounds, though a lower precision may allow for that."""
        return any(rows.errors(*self.match.aligned(*both)).max() > 3 * _ROUNDING for both in self.outputs)

    @cached_property
    def output_error(self) -> float:
        errors = self.output_errors
        if errors is None:
            return 0.0
        # Steps move a few rows much further than the others.
        return float(np.sqrt(np.mean(np.square(errors))) if self.is_quantized else errors.max())

    @cached_property
    def allowed_output_error(self) -> float:
        """Where every layer agrees, their errors show how much rounding has grown."""
        least = _QUANTIZED_CLOSE if self.is_quantized else 3 * self.tolerance
        last = next((each for each in reversed(self.layers.errors) if each.agrees), None)
        if last is None or self.differing_layers or self.match.differing:
            return least
        if not self.is_quantized and any(self._lone_errors(*self.match.aligned(*both)).any() for both in self.outputs):
            return least
        return max(least, last.allowed if self.is_quantized else 10 * last.error)

    @cached_property
    def outcome(self) -> Outcome:
        if self.output_errors is not None:
            differing = (self.layers.lead.activations[at] for at in self.differing_layers)
            # The steps of an output can be too coarse to show anything, as for many classes that are all unlikely.
            hides_fault = self.is_quantized and any(self.layers.lead.has_kernel(each) for each in differing)
            if self.output_error <= self.allowed_output_error and not hides_fault:
                return Outcome.SAME_OUTPUTS
            if self._later_ops_make_up():
                return Outcome.SAME_LAYERS
            is_unseen = any(work.way is Way.LITE and not work.activations for work in self.works)
            is_near = max(rows.rough_errors(*self.match.aligned(*both)).mean() for both in self.outputs) < _UNSEEN_STEPS
            is_unjudged = (self.is_quantized and not self.layers.errors) or (is_unseen and is_near)
            return Outcome.UNKNOWN if is_unjudged else Outcome.DIFFERENT
        if not any(each.activation.role is not Role.INPUT for each in self.layers.errors):
            return Outcome.UNKNOWN
        # One may end earlier than the other, as an encoder does.
        if self.differing_layers and (self.layers.strays() or not self._follower_ends()):
            return Outcome.DIFFERENT
        are_probed_alike = self.match.differing in (0, len(self.match.own))
        return Outcome.SAME_LAYERS if are_probed_alike else Outcome.DIFFERENT

    def _follower_ends(self) -> bool:
        return any(each.role is Role.OUTPUT for each in self.layers.follower.activations)

    def _later_ops_make_up(self) -> bool:
        """Whether the eager ops after one model give what the other returns."""
        layers = self.layers
        if not layers.errors:
            return False
        for mine, theirs in ((Role.LATER, Role.OUTPUT), (Role.OUTPUT, Role.LATER)):
            leads = [at for at, each in enumerate(layers.lead.activations) if each.role is mine]
            followers = [at for at, each in enumerate(layers.follower.activations) if each.role is theirs]
            distances = np.array([[layers.distance(a, b) for b in followers] for a in leads])
            closest = distances.min(axis=0 if mine is Role.LATER else 1) if distances.size else np.array([np.inf])
            if (closest <= self.allowed_output_error).all():
                return True
        return False
