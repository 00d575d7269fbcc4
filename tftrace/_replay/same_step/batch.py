"""Finds the tensors of a step's batch, and the stages that the step takes each of them through."""

import functools
import math
from typing import NamedTuple, Optional

import numpy as np

from tftrace._compat import tensors
from tftrace._compat.aliases import Tensor, TensorKey
from tftrace._log import sketches
from tftrace._replay.same_step.common_state import OwnRun, first_use
from tftrace._replay.same_step.step_run import Port, Setup


class BatchPart(NamedTuple):
    """One tensor of the batch. An eager step may hold it several times."""

    keys: list[TensorKey]
    values: np.ndarray
    feeds_model: bool

    @property
    def is_uniform(self) -> bool:
        return bool((self.values == self.values.flat[0]).all())

    def fits(self, other: "BatchPart") -> bool:
        is_text = [_is_text(each.values) for each in (self, other)]
        return self.values[0:1].size == other.values[0:1].size and is_text[0] == is_text[1]

    def has_role_of(self, other: "BatchPart") -> bool:
        return self.fits(other) and self.feeds_model == other.feeds_model

    def equals(self, other: "BatchPart") -> bool:
        return self.fits(other) and len(self.values) == len(other.values) and are_close(self.values, other.values)


def _is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "OSU"


def are_close(own: np.ndarray, other: np.ndarray) -> bool:
    """Compares two arrays of one size, whatever their shapes."""
    own, other = own.ravel(), other.ravel()
    if own.dtype.kind == "f" and not _is_text(other):
        return bool(np.allclose(own, other, 1e-6, 0, True))
    return np.array_equal(own, other)


class PartStage(NamedTuple):
    """A part of the batch, or a tensor that the step computes from that part alone."""

    part: BatchPart
    key: TensorKey

    @property
    def is_given(self) -> bool:
        return self.key in self.part.keys


class StepBatch:
    """The batch that a step really had, in the order in which the step uses its parts."""

    def __init__(self, replayed: OwnRun) -> None:
        self.step, self.run = replayed
        self.parts = self._find_parts()

    def _find_parts(self) -> list[BatchPart]:
        run = self.run
        uses = {key: first_use(run, [key]) for key in run.batch}
        found: list[BatchPart] = []
        for key in sorted(run.batch, key=uses.__getitem__):
            new = BatchPart([key], tensors.exact_values(run.kept[run.ports[key]]), key in run.model_inputs)
            same = next((at for at, each in enumerate(found) if each.equals(new)), None)
            if same is not None:
                known = found[same]
                found[same] = BatchPart([*known.keys, key], new.values, known.feeds_model or new.feeds_model)
            elif uses[key][0] < math.inf and new.values.size:
                found.append(new)
        return found

    def made_from(self, part: BatchPart) -> list[TensorKey]:
        """Returns the tensors with a row for each example that the forward pass computes from this part alone."""
        run, own = self.run, set(part.keys)
        ops = run.flow.descendants(own, lambda op: op in run.forward)
        made = [(key, run.lineage(key)) for op in ops for key in op.outputs if key in run.marks]
        pure = [key for key, lineage in made if lineage.data and lineage.data <= own and not any(lineage[1:])]
        return [key for key in pure if run.marks[key].shape[:1] == (self.step.rows,)]

    def on_the_way(self, part: BatchPart, to_model: bool) -> list[TensorKey]:
        """Returns the part and what is computed from it alone, on the way to the model or else to the loss."""
        run = self.run
        made = [key for key in self.made_from(part) if (run.flow.producers[key] in run.model) == to_model]
        return [part.keys[0], *made] if part.feeds_model == to_model else made

    def value_at(self, key: TensorKey) -> Tensor:
        port = self.run.ports[key]
        if port in self.run.kept:
            return self.run.kept[port]
        return self.step.fetch(Setup(), [port])[port]

    def ports_of(self, parts: list[BatchPart]) -> set[Port]:
        return {self.run.ports[key] for part in parts for key in part.keys}

    def stage_with(self, logged: np.ndarray, tolerance: float) -> Optional[PartStage]:
        """Finds the first stage whose rows have these fingerprints. A row of NaN fits any."""
        for stage, rows in self._fingerprints:
            if rows.shape == logged.shape and np.nanmax(np.abs(rows - logged)) <= tolerance:
                return stage
        return None

    @functools.cached_property
    def _fingerprints(self) -> list[tuple[PartStage, np.ndarray]]:
        stages = [PartStage(part, part.keys[0]) for part in self.parts]
        stages += [PartStage(part, key) for part in self.parts for key in self.made_from(part)]
        values = self.step.fetch(Setup(), {self.run.ports[stage.key] for stage in stages})
        found = []
        for stage in stages:
            array = tensors.host_view(values[self.run.ports[stage.key]])
            if array.size and array.dtype.kind in "biuf" and np.isfinite(array).all():
                found.append((stage, sketches.of_rows(array.reshape(len(array), -1))))
        return found


def other_arrays(replayed: OwnRun) -> list[TensorKey]:
    """Returns the constants, and the data with no row for each example, that the forward pass takes."""
    step, run = replayed
    given = [key for key in map(tensors.key_of, step.witness.inputs) if key in run.marks and run.marks[key].shape]
    return [key for key in given if first_use(run, [key])[0] < math.inf and run.marks[key].shape[0] != step.rows]
