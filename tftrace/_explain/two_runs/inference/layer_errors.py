"""Goes through one model's layers, and finds each one's output among the tensors of the other.

Tensors are matched by their values, because an export renames, fuses and drops layers. A layer with no match is
no fault if one that is computed from it has a match.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Optional

import numpy as np

from tftrace._explain.two_runs.inference.model_run import ModelRun, kept_rows
from tftrace._explain.two_runs.logs.layers import match_layers
from tftrace._log.inference import Activation, Role, Way

# A layer may enlarge a float error by this much, up to the second number.
_GAIN, _MOST_ROUNDING = 8.0, 1e-2
# The same for the error of a quantized model, of which the second number limits the growth.
_QUANTIZED_GAIN, _LARGEST_GROWTH = 4.0, 0.25
# The margin on an absolute error that was followed through the ops, which is known more closely.
_ABSOLUTE_MARGIN = 2.0
# The terms of an op cancel if they are this many times its result. The margin on a relative error covers less.
_CANCELLING = 3.0
# With a larger allowance, unrelated tensors would match.
_MEANINGFUL = 0.6
_MOST_UPSTREAM_NOISE = 0.1
# For each row that two model runs share, its index in each.
RowPairs = list[tuple[int, int]]


@dataclass(frozen=True)
class LayerError:
    """Pairs one activation of the leading model with the closest tensor of the other."""

    activation: Activation
    # The index of that tensor, how far it is relative to their size, and how far rounding could have put it.
    closest: Optional[int]
    error: float
    allowed: float
    agrees: bool
    is_blank: bool
    # How far its inputs were already.
    inherited: float

    @property
    def may_be_inherited(self) -> bool:
        """Tells whether a correct layer could have made this error out of that of its inputs."""
        return self.error <= _GAIN * self.inherited

    @property
    def is_conclusive(self) -> bool:
        """Tells whether its agreeing shows that what it was computed from is right too."""
        return self.agrees and not self.is_blank and self.allowed < _MEANINGFUL


class LayerErrors:
    """Compares the activations of two model runs, on the rows that both sampled.

    The `lead` is the one that knows most about its layers, and the other is the `follower`.
    """

    def __init__(self, own: ModelRun, other: ModelRun, same_rows: RowPairs, tolerance: float) -> None:
        self.lead, self.follower = own, other
        if _fitness_to_lead(other) > _fitness_to_lead(own):
            self.lead, self.follower = other, own
        self._tolerance = tolerance
        own_places, other_places = _shared_probes(own, other, same_rows)
        self.row_count = len(own_places)
        self._values = {
            own: [kept_rows(each)[own_places] for each in own.activations],
            other: [kept_rows(each)[other_places] for each in other.activations],
        }
        # The index of the follower's layer for each of the lead's.
        self.partners = self._match_layers()
        # The absolute error of each of the follower's tensors that has a match.
        self._matched: dict[int, float] = {}
        self.errors: list[LayerError] = []
        if self.row_count:
            self._walk()

    def _match_layers(self) -> dict[int, int]:
        lead = {id(call): at for at, call in enumerate(self.lead.layers)}
        follower = {id(call): at for at, call in enumerate(self.follower.layers)}
        pairs = match_layers(self.lead.layers, self.follower.layers)
        return {lead[id(mine)]: follower[id(theirs)] for mine, theirs in pairs}

    @property
    def has_a_conclusive_layer(self) -> bool:
        """Tells whether some layer agrees in a way that shows the model's inputs to agree too."""
        return any(each.is_conclusive and each.activation.role is not Role.INPUT for each in self.errors)

    def values(self, model: ModelRun, index: int) -> np.ndarray:
        """Returns the minimum, the maximum and the sketch of each shared row of an activation."""
        return self._values[model][index]

    def distance(self, lead: int, follower: int) -> float:
        """Returns the relative distance between an activation of the lead and one of the follower."""
        mine, theirs = self._values[self.lead][lead][:, 2:], self._values[self.follower][follower][:, 2:]
        if mine.shape != theirs.shape:
            return math.inf
        return float(np.linalg.norm(mine - theirs) / (max(np.linalg.norm(mine), np.linalg.norm(theirs)) or 1.0))

    def _walk(self) -> None:
        # For each activation of the lead, the distance to each tensor that could be its match, and that one's index.
        options = []
        for index, activation in enumerate(self.lead.activations):
            options.append([(self.distance(index, at), at) for at in self._candidates(activation)])
        nearest: dict[int, float] = {}
        for distance, at in itertools.chain.from_iterable(options):
            nearest[at] = min(distance, nearest.get(at, math.inf))
        carried: list[float] = []
        for index, activation in enumerate(self.lead.activations):
            inherited = max((carried[earlier] for earlier in activation.after), default=0.0)
            # A layer that was fused away resembles the result of the fused op, which belongs to a later layer.
            own = [(distance, at) for distance, at in options[index] if distance <= nearest[at] + self._tolerance]
            if self.follower.is_quantized and all(distance >= _MEANINGFUL for distance, _ in own):
                own = self._drowned_in_noise(index, options[index]) or own
            error, closest = min(own or options[index], default=(math.inf, None))
            allowed = self._allowance(index, inherited, closest)
            agrees = allowed >= _MEANINGFUL or (bool(own) and error <= allowed)
            is_blank = not _root_mean_square(self._values[self.lead][index])
            if agrees and closest is not None:
                for distance, at in own:
                    if distance <= max(2 * error, self._tolerance):
                        self._matched[at] = distance * self._size(at)
            carried.append(min(error, 1.0) if agrees and own and not is_blank else inherited)
            self.errors.append(LayerError(activation, closest, error, allowed, agrees, is_blank, inherited))

    def _drowned_in_noise(self, index: int, options: list[tuple[float, int]]) -> list[tuple[float, int]]:
        """Returns the option that is nearest in absolute terms, if rounding explains why it has no likeness left."""
        size = _root_mean_square(self._values[self.lead][index])
        nearest = sorted(options, key=lambda option: option[0] * max(size, self._size(option[1])))[:1]
        return [(distance, at) for distance, at in nearest if self._absolute_allowance(size, at) >= _MEANINGFUL]

    def _candidates(self, activation: Activation) -> list[int]:
        tensors = self.follower.activations
        of_partner = []
        if activation.layer in self.partners:
            of_partner = [at for at, each in enumerate(tensors) if each.layer == self.partners[activation.layer]]
        return [at for at in of_partner or range(len(tensors)) if tensors[at].width == activation.width]

    def _allowance(self, index: int, inherited: float, closest: Optional[int]) -> float:
        """Returns the largest error that rounding can explain."""
        if closest is None or not self.follower.is_quantized:
            return max(self._tolerance, min(_GAIN * inherited, _MOST_ROUNDING))
        tensors, unmatched = self.follower.activations, self._since_last_match(closest)
        upstream = math.hypot(*(min(self._quantization_noise(at), _MOST_UPSTREAM_NOISE) for at in unmatched))
        bounded = [tensors[at] for at in (closest, *unmatched) if tensors[at].is_bounded]
        gain = max([1.0, *(self._size(earlier) for tensor in bounded for earlier in tensor.after)])
        given = gain * math.hypot(inherited, min(upstream, _MOST_UPSTREAM_NOISE))
        size = _root_mean_square(self._values[self.lead][index])
        expected = math.hypot(given, self._quantization_noise(closest, size))
        relative = min(_QUANTIZED_GAIN * expected, expected + _LARGEST_GROWTH)
        return max(self._tolerance, relative, self._absolute_allowance(size, closest))

    def _absolute_allowance(self, size: float, index: int) -> float:
        """Returns the distance from a layer of this size that the absolute errors behind a follower's tensor explain.

        Where large values cancel, the result is small and keeps all of their error.
        """
        errors = dict(self._matched)
        for at in (*sorted(self._since_last_match(index)), index):
            tensor = self.follower.activations[at]
            terms = [tensor.grid.step / math.sqrt(12) if tensor.grid else 0.0]
            for earlier, gain in zip(tensor.after, self._gains[at]):
                terms += [gain * errors[earlier], gain * tensor.weight_noise * self._size(earlier)]
            errors[at] = math.hypot(*terms)
        expected = errors[index] / (max(size, self._size(index)) or math.inf)
        return min(_ABSOLUTE_MARGIN * expected, expected + _LARGEST_GROWTH)

    @cached_property
    def _gains(self) -> list[list[float]]:
        """Returns the factor by which each of the follower's ops passes on the absolute error of each input.

        A slope overstates it, as it ignores a fused ReLU, and that would add up over many ops. So an op passes on the
        relative error unless its terms cancel.
        """
        found = []
        for index, tensor in enumerate(self.follower.activations):
            gains = {at: self._size(index) / (self._size(at) or math.inf) for at in tensor.after}
            gains.update((at, slope) for at, slope in self._slopes(index) if slope > _CANCELLING * gains[at])
            found.append([gains[at] for at in tensor.after])
        return found

    def _slopes(self, index: int) -> list[tuple[int, float]]:
        """Returns the inputs of a follower's op for which it is known how fast its result moves with them.

        Without a kernel, the result is fitted to the inputs of its own width. Sketches are linear, so they will do.
        """
        tensors, values = self.follower.activations, self._values[self.follower]
        tensor = tensors[index]
        if tensor.kernel_gain:
            # Indices that look rows up in a kernel are exact, and have no grid.
            return [(at, tensor.kernel_gain) for at in tensor.after if tensors[at].grid]
        form = tensor.width, values[index].shape
        alike = [at for at in tensor.after if (tensors[at].width, values[at].shape) == form]
        if not alike:
            return []
        inputs = np.column_stack([values[at][:, 2:].ravel() for at in alike])
        slopes = np.linalg.lstsq(inputs, values[index][:, 2:].ravel(), rcond=None)[0]
        return list(zip(alike, np.abs(slopes).tolist()))

    def _since_last_match(self, index: int) -> set[int]:
        """Returns the follower's unmatched tensors that this one is computed from."""
        tensors = self.follower.activations
        behind, pending = set(), list(tensors[index].after)
        while pending:
            earlier = pending.pop()
            if earlier not in behind and earlier not in self._matched:
                behind.add(earlier)
                pending += tensors[earlier].after
        return behind

    def _size(self, index: int) -> float:
        return _root_mean_square(self._values[self.follower][index])

    def _quantization_noise(self, index: int, least_size: float = 0.0) -> float:
        """Returns the relative error that quantizing one tensor and its weights brings.

        Rounding to the nearest step leaves an error that is spread evenly over one step.
        """
        tensor, size = self.follower.activations[index], max(self._size(index), least_size)
        step = tensor.grid.step / math.sqrt(12) if tensor.grid else 0.0
        return math.hypot(step / max(size, step) if step > 0 else 0.0, tensor.weight_noise)

    def steepest_before(self, index: int) -> Activation:
        """Returns the activation behind this one that adds most to the error of its inputs, and still agrees."""
        behind = [self.errors[at] for at in sorted(_with_ancestors(self.lead, {index}))]
        matched = [each for each in behind if each.agrees and each.error <= each.allowed]
        return max(matched or behind, key=lambda each: each.error - each.inherited).activation

    def differing(self) -> list[int]:
        """Returns the lead's activations that have no match, and from which nothing with a match is computed."""
        if self.follower.way is not Way.LITE:
            return self._unmatched_in_lead
        # A converter also fuses a layer into the op that follows it.
        widths = {self.follower.activations[at].width for at in self.unmatched_in_follower()}
        later = itertools.dropwhile(lambda at: self.lead.activations[at].width not in widths, self._unmatched_in_lead)
        return list(later) or self._unmatched_in_lead

    @cached_property
    def _unmatched_in_lead(self) -> list[int]:
        if self.follower.is_quantized:
            cleared: set[int] = set()
            for at, each in enumerate(self.errors):
                if each.agrees:
                    cleared |= self._fused_with(at)
        else:
            cleared = _with_ancestors(self.lead, {at for at, each in enumerate(self.errors) if each.is_conclusive})
        counted = [at for at, each in enumerate(self.errors) if self.lead.can_be_blamed(each.activation)]
        return [at for at in counted if at not in cleared and not self.errors[at].agrees]

    def _fused_with(self, index: int) -> set[int]:
        """Returns the layers that a converter may have fused into this one.

        Those are the ones inside it, and those back to the second kernel before it, as no op holds two kernels.
        Quantization allows so much error that a match says nothing about layers further back.
        """
        activations = self.lead.activations
        found: set[int] = set()
        pending = [(index, self.lead.has_kernel(activations[index]))]
        while pending:
            at, has_passed_kernel = pending.pop()
            for earlier in set(activations[at].after) - found:
                is_inside = self.lead.is_inside(activations[earlier], activations[index])
                has_kernel = not is_inside and self.lead.has_kernel(activations[earlier])
                if not (has_kernel and has_passed_kernel) and (is_inside or not self.errors[earlier].agrees):
                    found.add(earlier)
                    pending.append((earlier, has_passed_kernel or has_kernel))
        return found

    def unmatched_in_follower(self) -> list[int]:
        """Returns the follower's tensors that have no match, and from which nothing with a match is computed."""
        # Quantization allows so much error that a layer after a faulty one can match by chance.
        trusted = len(self.errors)
        if self.follower.is_quantized and self._unmatched_in_lead:
            trusted = self._unmatched_in_lead[0]
        confirmed = {each.closest for each in self.errors[:trusted] if each.is_conclusive and each.closest is not None}
        cleared = _with_ancestors(self.follower, confirmed).union(self._matched)
        tensors = enumerate(self.follower.activations if self.errors else ())
        return [at for at, each in tensors if at not in cleared and self.follower.can_be_blamed(each)]


def _fitness_to_lead(model: ModelRun) -> tuple[bool, bool, bool]:
    return model.knows_layers, not model.is_quantized, bool(model.weights)


def _shared_probes(own: ModelRun, other: ModelRun, same_rows: RowPairs) -> tuple[list[int], list[int]]:
    """Returns where each model run's activations hold the rows that both sampled."""
    mine = {row: at for at, row in enumerate(own.probed.tolist())}
    theirs = {row: at for at, row in enumerate(other.probed.tolist())}
    if not own.activations or not other.activations:
        return [], []
    shared = [(a, b) for a, b in same_rows if a in mine and b in theirs]
    return [mine[row] for row, _ in shared], [theirs[row] for _, row in shared]


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values[:, 2:]))))


def _with_ancestors(model: ModelRun, indices: set[int]) -> set[int]:
    found = set(indices)
    for index in reversed(range(len(model.activations))):
        if index in found:
            found.update(model.activations[index].after)
    return found
