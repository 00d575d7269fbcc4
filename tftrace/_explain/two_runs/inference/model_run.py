"""Reads one log as the runs of its models: what each was given, what it gave, and what was inside."""

import dataclasses
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Optional, Union

import numpy as np
from msgspec.structs import replace

from tftrace._explain.two_runs.logs import rows
from tftrace._explain.two_runs.logs.rows import RowTable
from tftrace._explain.two_runs.logs.steps import TrainingRun
from tftrace._log.comparison import Column, KeptStep, LayerCall, VariableInfo
from tftrace._log.events import Location
from tftrace._log.inference import Activation, Inference, InferenceBatch, LaterOp, Role, Way


class Weight(NamedTuple):
    """Holds a variable as it was when an inference began."""

    info: VariableInfo
    sketch: np.ndarray
    size: float

    @property
    def value_count(self) -> int:
        return math.prod(self.info.shape)


@dataclass(frozen=True, eq=False)
class ModelRun:
    """Holds one model with one set of weights, on all the rows that it was given. Each table has all those rows."""

    run: TrainingRun
    # The first inference of several, or the first of a chain of models.
    event: Inference
    steps_before: int
    weights: tuple[Weight, ...]
    layers: tuple[LayerCall, ...]
    inputs: list[RowTable]
    labels: list[RowTable]
    outputs: list[RowTable]
    scalars: tuple[float, ...]
    activations: tuple[Activation, ...]
    # The rows that the activations hold.
    probed: np.ndarray
    batch_sizes: tuple[int, ...]
    # No row was left out.
    is_whole: bool
    # False for models that were called one after the other.
    is_one_model: bool = True
    # What the same model did before, with other weights and no training in between.
    earlier: tuple["ModelRun", ...] = ()

    @property
    def way(self) -> Way:
        return self.event.way

    @property
    def name(self) -> str:
        """Returns the name of the recording that it belongs to, such as "candidate"."""
        return self.run.name

    @property
    def row_count(self) -> int:
        return len(self.inputs[0].rows)

    @property
    def line(self) -> Optional[Location]:
        return self.event.callers[0] if self.event.callers else None

    @property
    def kept_step(self) -> Optional[int]:
        """Returns the id under which its first call can be replayed, if it was kept."""
        if not self.is_one_model:
            return None
        return next((each.id for each in self.run.of(KeptStep) if each.inference == self.event.id), None)

    @property
    def is_export(self) -> bool:
        return self.way in (Way.SAVED_MODEL, Way.LITE)

    @cached_property
    def is_quantized(self) -> bool:
        has_steps = any(table.step for table in self.inputs + self.outputs)
        return has_steps or any(each.grid or each.weight_noise for each in self.activations)

    @cached_property
    def knows_layers(self) -> bool:
        """Tells whether its activations are the outputs of Keras layers, and not just of ops."""
        return any(each.layer is not None for each in self.activations)

    @cached_property
    def weight_counts(self) -> Counter[int]:
        """Counts its variables, or a converted model's constants, by their number of values."""
        constants = [constant.size for each in self.activations for constant in each.constants]
        return Counter([math.prod(info.shape) for info in self.variables] or constants)

    @property
    def variables(self) -> tuple[VariableInfo, ...]:
        return self.event.variables

    def layer_of(self, activation: Activation) -> Optional[LayerCall]:
        return None if activation.layer is None else self.layers[activation.layer]

    def places_of(self, role: Role) -> list[int]:
        """Returns the indices of the activations that have this role."""
        return [at for at, each in enumerate(self.activations) if each.role is role]

    def tensor_name(self, activation: Activation) -> str:
        """Returns a short name for an activation. A converter joins the names of the ops that it fuses."""
        if activation.layer is not None:
            return activation.name
        path = activation.name.split(";")[0].split("/")
        return "/".join(path[1:] if self.is_export and len(path) > 1 else path)

    def has_kernel(self, activation: Activation) -> bool:
        """Tells whether an activation's layer has weights that mix its inputs, as those of a normalization do not."""
        return bool(activation.constants) or activation.name in self._layers_with_kernels

    @cached_property
    def _layers_with_kernels(self) -> set[str]:
        return {info.layer for info in self.variables if sum(size > 1 for size in info.shape) > 1}

    def can_be_blamed(self, activation: Activation) -> bool:
        return activation.role not in (Role.LATER, Role.INPUT) and activation.layer not in self.cell_calls

    @cached_property
    def cell_calls(self) -> set[int]:
        """Returns the calls of a layer that another calls again and again.

        A graph has those in a loop, with no samples.
        """
        calls: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        holders: list[int] = []
        for index, call in reversed(list(enumerate(self.layers))):
            while holders and self.layers[holders[-1]].depth >= call.depth:
                holders.pop()
            if holders and not self.layers[holders[-1]].is_model:
                calls[holders[-1], call.name].append(index)
            holders.append(index)
        return {index for indices in calls.values() if len(indices) > 1 for index in indices}

    def is_inside(self, inner: Activation, outer: Activation) -> bool:
        """Tells whether one activation's layer was called by the other's, which must not be a model.

        Layers are listed as they return, so those inside one come just before it.
        """
        if inner.layer is None or outer.layer is None or self.layers[outer.layer].is_model:
            return False
        between = self.layers[inner.layer : outer.layer]
        return bool(between) and all(call.depth > self.layers[outer.layer].depth for call in between)


def model_runs_of(run: TrainingRun) -> list[ModelRun]:
    """Returns the runs of a log's models in the order of time.

    Where a model's weights were changed between two inferences, the later run holds the earlier.
    """
    batches = _batches_by_inference(run)
    groups: list[list[Inference]] = []
    replaced: defaultdict[tuple[int, int], list[list[Inference]]] = defaultdict(list)
    positions = {event.id: run.steps_before(event.step, event.order) for event in run.of(Inference)}
    for event in run.of(Inference):
        if not batches[event.id] or (event.builds and run.steps):
            continue
        siblings = [group for group in groups if group[0].model == event.model]
        siblings = [group for group in siblings if positions[group[0].id] == positions[event.id]]
        outdated = [group for group in siblings if not _same_weights(group[0], event)]
        replaced[event.model, positions[event.id]] += [group for group in outdated if not group[0].builds]
        groups = [group for group in groups if group not in outdated]
        alike = (group for group in groups if group in siblings and _continues(group[0], event, batches))
        group = next(alike, None)
        if group is None:
            groups.append([event])
        else:
            group.append(event)

    def model_run_of(group: list[Inference]) -> ModelRun:
        of_group = [batch for event in group for batch in batches[event.id]]
        return _model_run(run, group[0], positions[group[0].id], of_group)

    found = []
    for group in groups:
        earlier = replaced[group[0].model, positions[group[0].id]]
        found.append(dataclasses.replace(model_run_of(group), earlier=tuple(map(model_run_of, earlier))))
    return found


def _batches_by_inference(run: TrainingRun) -> defaultdict[int, list[InferenceBatch]]:
    """Groups the batches, leaving out those whose rows were omitted as private or are damaged."""
    found: defaultdict[int, list[InferenceBatch]] = defaultdict(list)
    for event in run.events:
        if isinstance(event, InferenceBatch) and _is_whole(event):
            found[event.inference].append(event)
        elif isinstance(event, LaterOp) and found[event.inference]:
            latest = found[event.inference][-1]
            found[event.inference][-1] = replace(latest, activations=(*latest.activations, event.activation))
    return found


def _is_whole(batch: InferenceBatch) -> bool:
    columns = batch.columns + batch.outputs
    if not batch.columns or not batch.columns[0].is_input or not all(map(rows.is_whole, columns)):
        return False
    return all(column.shape for column in columns) and len({len(kept_rows(column)) for column in columns}) == 1


def _same_weights(first: Inference, second: Inference) -> bool:
    shared = first.sketches.keys() & second.sketches.keys()
    return all(np.array_equal(first.sketches[key], second.sketches[key], equal_nan=True) for key in shared)


def _continues(first: Inference, second: Inference, batches: dict[int, list[InferenceBatch]]) -> bool:
    """Tells whether two inferences are one run of a model. An evaluation is always a run of its own."""
    own, other = batches[first.id][0], batches[second.id][0]
    is_alike = _modes(own) == _modes(other) and own.scalars == other.scalars and _form(own) == _form(other)
    return first.way is second.way is not Way.EVALUATE and is_alike


def _modes(batch: InferenceBatch) -> list[tuple[bool, bool, dict[str, str]]]:
    return [(call.training, call.gets_mask, call.settings) for call in batch.layers]


def _form(batch: InferenceBatch) -> tuple[list[bool], int]:
    return [column.is_input for column in batch.columns], len(batch.outputs)


def _model_run(run: TrainingRun, event: Inference, steps_before: int, batches: list[InferenceBatch]) -> ModelRun:
    first = batches[0]
    alike = [batch for batch in batches if _form(batch) == _form(first)]
    given = rows.joined_tables(batch.columns for batch in alike)
    outputs = rows.joined_tables(batch.outputs for batch in alike)
    sketches = {key: sketch for key, sketch in event.sketches.items() if sketch.ndim == 1 and sketch.dtype.kind == "f"}
    weights = [
        Weight(info, np.nan_to_num(sketches[info.key]), event.sizes.get(info.key, 0.0))
        for info in event.variables
        if info.key in sketches
    ]
    activations, probed = _activations(alike)
    return ModelRun(
        run=run,
        event=event,
        steps_before=steps_before,
        weights=tuple(weights),
        layers=first.layers,
        inputs=rows.only_inputs(given),
        labels=rows.only_labels(given),
        outputs=outputs,
        scalars=first.scalars,
        activations=activations,
        probed=probed,
        batch_sizes=tuple(batch.columns[0].shape[0] for batch in alike),
        is_whole=len(alike) == len(batches) and not any(batch.is_last_kept for batch in batches),
    )


def _activations(batches: list[InferenceBatch]) -> tuple[tuple[Activation, ...], np.ndarray]:
    """Joins the activations of all probed batches that ran as the first did.

    It also returns the rows that they hold.
    """
    outline = _outline(batches[0], len(batches[0].layers))
    probes, start = [], 0
    probed: list[int] = []
    for batch in batches:
        count = len(kept_rows(batch.columns[0]))
        if outline and _outline(batch, len(batches[0].layers)) == outline:
            held = min(count, *(len(kept_rows(each)) for each in batch.activations))
            probes.append([kept_rows(each)[:held] for each in batch.activations])
            probed += range(start, start + held)
        start += count
    joined = []
    for each, pieces in zip(batches[0].activations, zip(*probes)):
        if len({piece.shape[1] for piece in pieces}) > 1:
            # Other eager ops followed the later calls.
            break
        joined.append(replace(each, rows=np.nan_to_num(np.concatenate(pieces)).astype(np.float64)))
    return tuple(joined), np.array(probed, int)


def _outline(batch: InferenceBatch, layer_count: int) -> list[tuple[str, int]]:
    """Returns the name and width of each activation, or nothing unless all are there and in order."""
    for index, each in enumerate(batch.activations):
        has_rows = each.rows is not None and each.rows.ndim == 2 and each.rows.dtype.kind == "f" and len(each.rows)
        is_in_order = all(0 <= earlier < index for earlier in each.after)
        has_layer = each.layer is None or 0 <= each.layer < layer_count
        if not (has_rows and is_in_order and has_layer and kept_rows(each).shape[1] > 2):
            return []
    return [(each.name, each.width) for each in batch.activations if each.role is not Role.LATER]


def chained(parts: list[ModelRun]) -> ModelRun:
    """Joins models that were called one after the other into one."""
    first, last = parts[0], parts[-1]
    layers: list[LayerCall] = []
    activations: list[Activation] = []
    has_probes = all(part.activations and np.array_equal(part.probed, first.probed) for part in parts)
    for part in parts:
        offset = len(activations)
        for each in part.activations if has_probes else ():
            if each.role is Role.LATER and part is not last:
                continue
            # Only the first model's inputs and the last one's outputs are those of the whole.
            end = first if each.role is Role.INPUT else last
            role = each.role if part is end else Role.INNER
            after = tuple(offset + earlier for earlier in each.after)
            if not after and offset:
                after = (offset - 1,)
            layer = None if each.layer is None else len(layers) + each.layer
            activations.append(replace(each, after=after, layer=layer, role=role))
        layers += part.layers
    event = replace(
        first.event,
        name=" and ".join(part.event.name for part in parts[:3]),
        variables=tuple(info for part in parts for info in part.variables),
        precision=max(part.event.precision for part in parts),
    )
    return dataclasses.replace(
        first,
        event=event,
        weights=tuple(weight for part in parts for weight in part.weights),
        layers=tuple(layers),
        outputs=last.outputs,
        is_one_model=len(parts) == 1,
        activations=tuple(activations),
    )


def kept_rows(tensor: Union[Column, Activation]) -> np.ndarray:
    """Returns the rows of a tensor that is known to have them."""
    assert tensor.rows is not None
    return tensor.rows
