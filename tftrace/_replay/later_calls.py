"""Picks the sampled calls whose Python is run again.

An eager run of a library can cost fifty times what the interpreter needs for the same ops. So once the runs of a trace
have cost a little, only a call that is unlike the others gets one.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from tftrace._compat import tensors
from tftrace._compat.aliases import Tensor
from tftrace._replay.outcomes.outcome import Outcome
from tftrace._witness.calls import Reason, Witness

# Every call is run until the runs have taken so many ops and screened frames, which is about a second.
_CHEAP_WORK = 2000
_MOST_OUTLIERS = 2
# Stands for a NaN or an Inf, so that distances can be computed.
_HUGE = 1e100


class LaterCalls:
    """Knows what the eager runs of one trace have cost so far, and which ways through the graph they have covered."""

    def __init__(self, witnesses: Sequence[Witness]) -> None:
        self._witnesses = witnesses
        self._work = 0
        self._paths: set[Hashable] = set()

    def note_run(self, witness: Witness, eager: Outcome, graph: Outcome) -> None:
        self._work += eager.ops.count + eager.python.frames_screened
        self._paths.add(_path_of(witness, graph))

    def deserves_a_run(self, witness: Witness, graph: Outcome) -> bool:
        """Says whether to run a call's Python, given what its interpreted graph did."""
        if witness.reason is not Reason.SAMPLE or self._work < _CHEAP_WORK:
            return True
        return _path_of(witness, graph) not in self._paths or witness in self.unusual

    @functools.cached_property
    def unusual(self) -> set[Witness]:
        """The latest call, whose variables have moved furthest, and those whose inputs lie furthest out."""
        return {max(self._witnesses, key=lambda witness: witness.call), *_outliers(self._witnesses)}


def _path_of(witness: Witness, graph: Outcome) -> Hashable:
    """Describes a call by the shapes of its inputs, the branches that it took, and whether it raised."""
    shapes = tuple(tensors.static_shape(tensor) for tensor in _inputs_of(witness))
    # A loop counts only by whether it ran at all, since its passes may differ in every call.
    turns = {(turn.step, min(turn.taken, 1) if turn.is_loop else turn.taken) for turn in graph.graph_path.turns}
    return shapes, frozenset(turns), graph.error is None


def _inputs_of(witness: Witness) -> Iterator[Tensor]:
    yield from filter(tensors.is_eager, witness.inputs)
    for batch in witness.batches or ():
        yield from batch


def _outliers(witnesses: Sequence[Witness]) -> list[Witness]:
    """Finds the calls in which the least or the greatest value of some input is furthest from its usual one."""
    ranges: defaultdict[int, dict[Witness, tuple[float, float]]] = defaultdict(dict)
    for witness in witnesses:
        for position, tensor in enumerate(_inputs_of(witness)):
            if (tensor.dtype.is_floating or tensor.dtype.is_integer) and tensors.byte_size(tensor):
                values = tensors.host_view(tensor)
                ranges[position][witness] = float(values.min()), float(values.max())
    distances: defaultdict[Witness, float] = defaultdict(float)
    for by_witness in ranges.values():
        ends = np.nan_to_num(np.array(list(by_witness.values())), nan=_HUGE, posinf=_HUGE, neginf=-_HUGE)
        usual = np.median(ends, axis=0)
        width = np.abs(usual).max() or 1.0
        for witness, distance in zip(by_witness, np.abs(ends - usual).max(axis=1) / width):
            distances[witness] = max(distances[witness], distance)
    furthest = sorted(distances, key=distances.__getitem__, reverse=True)[:_MOST_OUTLIERS]
    return [witness for witness in furthest if distances[witness]]
