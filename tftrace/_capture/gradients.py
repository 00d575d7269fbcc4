"""Records each `GradientTape.gradient`."""

import functools
import itertools
import math
import struct
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Callable, Optional

import numpy as np
import tensorflow as tf

from tftrace._capture.eager_ops import EagerOps, TapeSpan
from tftrace._capture.probes import Probes
from tftrace._capture.timeline import Timeline
from tftrace._compat import functions, internals, tensors
from tftrace._graphs import cuts, dataflow
from tftrace._graphs.dataflow import Flow
from tftrace._graphs.eager_program import EagerProgram
from tftrace._graphs.gradients import densify, gradient_parts, source_names
from tftrace._graphs.layout import Opener
from tftrace._graphs.taps import Number
from tftrace._log.events import Gradient, GradientSite, PathCut, Shape, Source
from tftrace._state import frames, places
from tftrace._state.places import Owner
from tftrace._witness.gradients import EagerStep, GradientTap

# Sites outlive a recording inside traced graphs, so their ids are unique in the process.
_site_ids = itertools.count()
_MOST_SITES = 1024
_MOST_EAGER_STEPS = 4


@dataclass
class Taken:
    """One call of `gradient`, while it is happening."""

    site: GradientSite
    targets: list[Any]
    sources: list[Any]
    gradients: list[Any]
    span: Optional[TapeSpan]

    @functools.cached_property
    def flow(self) -> Optional[Flow]:
        if not tf.executing_eagerly():
            return dataflow.flow_of_graph(internals.default_graph())
        return EagerProgram(self.span.entries) if self.span and self.span.entries else None

    def source_keys(self, index: int) -> list[int]:
        """The keys under which the flow knows a source."""
        source = self.sources[index]
        variable = tensors.as_variable(source)
        if variable is None:
            found = [source]
        elif tf.executing_eagerly():
            found = [part.handle for part in tensors.components(variable)]
        else:
            found = [functions.captured_handle(internals.default_graph(), variable)]
        return [tensors.key_of(tensor) for tensor in found if isinstance(tensor, tf.Tensor)]


class GradientRecorder:
    def __init__(self, timeline: Timeline, probes: Probes, eager_ops: EagerOps) -> None:
        self._timeline, self._probes, self._eager_ops = timeline, probes, eager_ops
        probes.handlers[GradientTap] = self
        self.listeners: list[Callable[[Taken], None]] = []
        self.on_non_finite: Callable[[], None] = lambda: None
        self.first_eager_steps: dict[Any, EagerStep] = {}
        self.non_finite_steps: list[EagerStep] = []
        self.names_by_handle: dict[int, str] = {}
        self._sites: dict[Any, GradientSite] = {}
        self._cut_sites: set[int] = set()
        self._kept_bytes = 0
        self._non_finite = 0

    def on_gradient(self, wrapped: Callable[..., Any], tape: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread = self._eager_ops.thread
        paused = thread.paused
        # An outer tape differentiates through this backward pass; otherwise its ops are of no use.
        thread.paused = paused or thread.open_tapes <= internals.is_recording(tape)
        try:
            result = wrapped(*args, **kwargs)
            thread.paused = True
            frames.unprofiled(
                self._timeline.safely, self._record, tape, {**dict(zip(("target", "sources"), args)), **kwargs}, result
            )
        finally:
            thread.paused = paused
        return result

    def _record(self, tape: Any, arguments: dict[str, Any], result: Any) -> None:
        span = self._eager_ops.span_of(tape)
        self._eager_ops.gradient_taken(tape)
        targets = [
            t for t in internals.differentiable_parts(tf.nest.flatten(arguments["target"])) if tensors.is_local(t)
        ]
        sources, gradients = tf.nest.flatten(arguments["sources"]), tf.nest.flatten(result)
        if not targets or len(sources) != len(gradients) or tensors.building_legacy_graph():
            return
        is_inner = functions.gradient_is_for_an_op()
        if is_inner and any(gradient is not None for gradient in gradients):
            return
        taken = Taken(self._site(sources, gradients, span), targets, sources, gradients, span)
        for listener in self.listeners if not is_inner else ():
            self._timeline.safely(listener, taken)
        before = self._non_finite
        self._tap(taken)
        if any(source.missing for source in taken.site.sources) and taken.site.id not in self._cut_sites:
            self._find_cuts(taken)
        if tf.executing_eagerly():
            self._keep_eager_step(taken, self._non_finite > before)

    def _site(self, sources: list[Any], gradients: list[Any], span: Optional[TapeSpan]) -> GradientSite:
        eager = tf.executing_eagerly()
        spot = places.user_spot(places.stack(sys._getframe()))
        names = source_names(sources)
        if span is not None and span.in_py_function and span.location:
            spot = span.location.file, span.location.line, span.location.function
            names = [f"argument {index} of the py_function" for index in range(len(sources))]
        shapes = tuple(map(tensors.static_shape, sources))
        key = (spot, eager, tensors.replica_index(), tuple(names), shapes, tuple(map(type, gradients)))
        if key not in self._sites or not eager:
            if len(self._sites) >= _MOST_SITES:
                self._sites.clear()
            described = tuple(map(_describe, names, shapes, sources, gradients))
            location = spot and places.locate(spot)
            self._sites[key] = GradientSite(
                next(_site_ids), described, location, span.location if span else None, not eager, key[2]
            )
            for name, variable in zip(names, map(tensors.as_variable, sources)):
                for part in tensors.components(variable) if variable is not None else ():
                    self.names_by_handle[tensors.key_of(part.handle)] = name
        return self._sites[key]

    def _tap(self, taken: Taken) -> None:
        target, present = taken.targets[0], [gradient for gradient in taken.gradients if gradient is not None]
        shape = tensors.static_shape(target)
        numbers = [_norm_of(*pair) for pair in zip(taken.gradients, taken.site.sources) if pair[0] is not None]
        numbers += [Number("dim", (target,), axis) for axis, size in enumerate(shape or ()) if size is None]
        numbers += [Number("sum", (tensor,)) for tensor in taken.targets]
        kept = [part for gradient in present for part in gradient_parts(gradient)]
        groups = [] if tf.executing_eagerly() else [[target], *map(gradient_parts, present)]
        names = tuple(tuple(part.name for part in group) for group in groups)
        size = sum(4 * math.prod(size or 1 for size in s.shape or ()) for s in taken.site.sources if not s.sparse)
        wanted = self._timeline.options.gradient_steps
        if wanted and size > self._timeline.options.gradient_bytes:
            self._timeline.unchecked("whole gradient tensors", "they do not fit the memory budget; norms are kept")
        if not wanted or size > self._timeline.options.gradient_bytes or taken.site.replica:
            kept = []
        self._probes.take(GradientTap(taken.site, shape, len(present), names), numbers, kept)

    def wants_tensors(self, _: GradientTap) -> bool:
        options = self._timeline.options
        return self._timeline.step in options.gradient_steps and self._kept_bytes < options.gradient_bytes

    def receive(self, tap: GradientTap, numbers: Optional[list[float]], opener: Opener) -> None:
        site, shape = tap.site, tap.target_shape
        if numbers is None:
            self._timeline.emit(Gradient(site, None, shape))
            return
        count = tap.norms
        rest = numbers[count:]
        if shape and None in shape:
            shape = tuple(int(rest.pop(0)) if size is None else size for size in shape)
        norms = [math.sqrt(2 * half) for half in numbers[:count]]
        whole = self._whole(site, opener()) if self.wants_tensors(tap) else None
        self._timeline.emit(Gradient(site, sum(rest), shape, struct.pack(f"<{count}d", *norms), whole))
        if not math.isfinite(sum(numbers)):
            self._non_finite += 1
            if not math.isfinite(sum(rest)):
                self._timeline.suspect(
                    "non-finite", f"the loss is {sum(rest)} at step {self._timeline.step}", site.location
                )
            self.on_non_finite()

    def _whole(self, site: GradientSite, held: Optional[list[Any]]) -> Optional[dict[str, np.ndarray]]:
        if not held:
            return None
        parts, whole = iter(held), {}
        for source in site.sources:
            if source.missing:
                continue
            array = tensors.host_view(next(parts))
            indices = tensors.host_view(next(parts)) if source.sparse else None
            size = array.itemsize * math.prod(s or 1 for s in source.shape or ()) if source.sparse else array.nbytes
            if self._kept_bytes + size > self._timeline.options.gradient_bytes:
                self._timeline.unchecked("whole gradient tensors", "they do not fit the memory budget; norms are kept")
                self._kept_bytes = self._timeline.options.gradient_bytes
                break
            self._kept_bytes += size
            whole[source.name] = array.copy() if indices is None else densify(array, indices, source.shape)
        return whole or None

    def _find_cuts(self, taken: Taken) -> None:
        span = taken.span
        if span is not None and tf.executing_eagerly() and not span.detailed:
            if self._timeline.first_time(("closer", taken.site.id)):
                self._eager_ops.look_closer()
            return
        self._cut_sites.add(taken.site.id)
        flow = taken.flow if span else None
        if flow is None or span is None:
            return
        targets = list(map(tensors.key_of, taken.targets))
        grouped = defaultdict(list)
        for index, source in enumerate(taken.site.sources):
            if source.missing:
                cut = cuts.find_cut(flow, taken.source_keys(index), targets, range(span.start, span.stop))
                node = cut.node
                owners = [places.owner_of(spot[0]) for spot in (node.stack() if node else ())]
                in_library = next((o for o in owners if o in (Owner.USER, Owner.LIBRARY)), None) is Owner.LIBRARY
                op = node.type if node and cut.how == "no-gradient" else ""
                grouped[cut.how, op, node.location if node else None, in_library].append(source.name)
        for (how, op, location, in_library), names in grouped.items():
            self._timeline.emit(PathCut(taken.site.id, tuple(names), how, op, location, in_library))

    def _keep_eager_step(self, taken: Taken, non_finite: bool) -> None:
        first = taken.site.location not in self.first_eager_steps and len(self.first_eager_steps) < _MOST_EAGER_STEPS
        non_finite = non_finite and len(self.non_finite_steps) < _MOST_EAGER_STEPS
        program = taken.flow if first or non_finite else None
        if program is not None:
            keys = [taken.source_keys(index) for index in range(len(taken.sources))]
            step = EagerStep(program, taken.site, taken.targets, keys, self._timeline.step)
            if first:
                self.first_eager_steps[taken.site.location] = step
            if non_finite:
                self.non_finite_steps.append(step)


def _describe(name: str, shape: Shape, source: Any, gradient: Any) -> Source:
    variable = tensors.as_variable(source)
    parts = [] if variable is None else tensors.components(variable)
    key = tensors.key_of(parts[0].handle) if parts else None
    sparse = isinstance(gradient, tf.IndexedSlices)
    return Source(name, shape, tf.as_dtype(source.dtype).name, variable is not None, gradient is None, sparse, key)


def _norm_of(gradient: Any, source: Source) -> Number:
    if source.sparse:
        return Number("sparse_half_square", tuple(gradient_parts(gradient)), source.shape[0] if source.shape else None)
    return Number("half_square", tuple(gradient_parts(gradient)))
