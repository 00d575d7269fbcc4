"""Records each `GradientTape.gradient` and `tf.gradients`."""

import functools
import itertools
import math
import struct
import sys
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Callable, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._capture.calls.run_up import RunUpKeeper
from tftrace._capture.eager_ops import EagerOps, TapeSpan
from tftrace._capture.sampling import Sampler
from tftrace._capture.taps import handlers
from tftrace._capture.timeline import Stamp, Timeline
from tftrace._compat import functions, internals, tensors
from tftrace._compat.aliases import Nest, Tensor, TensorKey, Variable
from tftrace._compat.patching import Args, Kwargs, T
from tftrace._graphs import dataflow, gradients
from tftrace._graphs.dataflow import Flow, Node
from tftrace._graphs.eager_program import EagerProgram
from tftrace._graphs.gradients import densify, gradient_parts, source_names
from tftrace._graphs.twin.layout import Opener
from tftrace._graphs.twin.taps import GRADIENTS, WITHHELD, Number, Reduction
from tftrace._log.events import Gradient, GradientSite, Location, PathCut, Shape, Source
from tftrace._state import frames, places
from tftrace._state.places import Owner
from tftrace._witness.gradients import EagerStep, GradientTap, describe_source

# Sites outlive a recording inside traced graphs, so their ids are unique in the process.
_site_ids = itertools.count()
_MOST_SITES = 1024
_MOST_EAGER_STEPS = 4

Differentiated = Union[Tensor, Variable]
# None where no path leads from the source to the target.
GradientValue = Union[Tensor, tf.IndexedSlices, None]


@dataclass
class GradientCall:
    """One call of `tape.gradient`, while it is happening. All of its lists are flat."""

    site: GradientSite
    targets: list[Tensor]
    sources: list[Differentiated]
    gradients: list[GradientValue]
    span: Optional[TapeSpan]

    @functools.cached_property
    def flow(self) -> Optional[Flow]:
        if not tf.executing_eagerly():
            return dataflow.flow_of_graph(internals.default_graph())
        return EagerProgram(self.span.entries) if self.span and self.span.entries else None

    def source_keys(self, index: int) -> list[TensorKey]:
        """The keys under which the flow knows a source."""
        return self.keys_of(self.sources[index])

    @staticmethod
    def keys_of(source: Differentiated) -> list[TensorKey]:
        variable = tensors.as_variable(source)
        if variable is None:
            found = [source]
        elif tf.executing_eagerly():
            found = [part.handle for part in tensors.components(variable)]
        else:
            found = [functions.captured_handle(internals.default_graph(), variable)]
        return [tensors.key_of(tensor) for tensor in found if isinstance(tensor, tf.Tensor)]


class GradientRecorder:
    """Emits a `Gradient` for each call, explains missing ones, and keeps a few eager steps for replay.

    Each listener is told of every call that is the user's own, before its tap is placed.
    """

    def __init__(
        self,
        timeline: Timeline,
        sampler: Sampler,
        run_up: RunUpKeeper,
        eager_ops: EagerOps,
        listeners: Sequence[Callable[[GradientCall], None]],
        names_by_handle: dict[TensorKey, str],
    ) -> None:
        """`names_by_handle` is filled with the name of each variable that is a source."""
        self._timeline, self._sampler, self._run_up, self._eager_ops = timeline, sampler, run_up, eager_ops
        self._listeners = listeners
        self.first_eager_steps: dict[Optional[Location], EagerStep] = {}
        self.non_finite_steps: list[EagerStep] = []
        self._names_by_handle = names_by_handle
        self._sites: dict[Hashable, GradientSite] = {}
        self._cut_sites: set[int] = set()
        self._non_finite = 0
        self._has_room_for_steps = True

    def on_gradient(self, wrapped: Callable[..., T], tape: tf.GradientTape, args: Args, kwargs: Kwargs) -> T:
        thread = self._eager_ops.thread
        paused = thread.paused
        # An outer tape differentiates through this backward pass; otherwise its ops are of no use.
        thread.paused = paused or thread.open_tapes <= internals.is_recording(tape)
        try:
            result = wrapped(*args, **kwargs)
            thread.paused = True
            arguments = {**dict(zip(("target", "sources"), args)), **kwargs}
            frames.unprofiled(self._timeline.safely, self._record, tape, arguments, result)
        finally:
            thread.paused = paused
        return result

    def on_graph_gradient(self, wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        result = wrapped(*args, **kwargs)
        if functions.is_call_of_tf_gradients():
            arguments = dict(zip(("target", "sources"), args))
            frames.unprofiled(self._timeline.safely, self._record, None, arguments, result)
        return result

    def _record(self, tape: Optional[tf.GradientTape], arguments: Kwargs, result: Nest) -> None:
        span = None
        if tape is not None:
            span = self._eager_ops.span_of(tape)
            self._eager_ops.gradient_taken(tape)
        parts = internals.differentiable_parts(tf.nest.flatten(arguments["target"]))
        targets = list(filter(tensors.is_local, parts))
        sources, gradients = tf.nest.flatten(arguments["sources"]), tf.nest.flatten(result)
        if not targets or len(sources) != len(gradients) or tensors.building_legacy_graph():
            return
        is_inner = functions.gradient_is_for_an_op()
        if is_inner and any(gradient is not None for gradient in gradients):
            return
        call = GradientCall(self._site(sources, gradients, span), targets, sources, gradients, span)
        if not is_inner:
            for listener in self._listeners:
                self._timeline.safely(listener, call)
        before = self._non_finite
        self._tap(call)
        if any(source.missing for source in call.site.sources) and call.site.id not in self._cut_sites:
            self._find_cuts(call)
        if tf.executing_eagerly():
            self._keep_eager_step(call, self._non_finite > before)

    def _site(
        self, sources: list[Differentiated], gradients: list[GradientValue], span: Optional[TapeSpan]
    ) -> GradientSite:
        eager = tf.executing_eagerly()
        spot = places.user_spot(places.stack(sys._getframe()))
        names = source_names(sources)
        if span is not None and span.in_py_function and span.location:
            spot = span.location.file, span.location.line, span.location.function
            names = [f"argument {index} of the py_function" for index in range(len(sources))]
        shapes = tuple(map(tensors.static_shape, sources))
        replica = tensors.replica_index()
        key = (spot, eager, replica, tuple(names), shapes, tuple(map(type, gradients)))
        if key not in self._sites or not eager:
            if len(self._sites) >= _MOST_SITES:
                self._sites.clear()
            described = tuple(map(describe_source, names, shapes, sources, gradients))
            location = spot and places.locate(spot)
            tape_location = span.location if span else None
            self._sites[key] = GradientSite(next(_site_ids), described, location, tape_location, not eager, replica)
            self._note_names(names, sources)
        return self._sites[key]

    def _note_names(self, names: list[str], sources: list[Differentiated]) -> None:
        for name, variable in zip(names, map(tensors.as_variable, sources)):
            if variable is not None:
                for part in tensors.components(variable):
                    self._names_by_handle[tensors.key_of(part.handle)] = name

    def _tap(self, call: GradientCall) -> None:
        site, target = call.site, call.targets[0]
        shape = tensors.static_shape(target)
        numbers, present = [], []
        for gradient, source in zip(call.gradients, site.sources):
            if gradient is not None:
                present.append(gradient_parts(gradient))
                numbers.append(_norm_of(present[-1], source))
        numbers += [Number(Reduction.DIM, (target,), axis) for axis, size in enumerate(shape or ()) if size is None]
        numbers += [Number(Reduction.SUM, (tensor,)) for tensor in call.targets]
        names: tuple[tuple[str, ...], ...] = ()
        if not tf.executing_eagerly():
            names = tuple(tuple(part.name for part in parts) for parts in [[target], *present])
        dense_bytes = sum(4 * _element_count(source.shape) for source in site.sources if not source.sparse)
        kept = []
        if self._sampler.may_tap_gradients(dense_bytes) and not site.replica:
            kept = [part for parts in present for part in parts]
        if not tf.executing_eagerly() and len({part.device for part in kept} - {""}) > 1:
            self._timeline.unchecked("whole gradient tensors", "they lie on several devices; norms are kept")
            kept = []
        handlers.take(self._timeline, self, GradientTap(site, shape, len(present), names), numbers, kept, GRADIENTS)

    def wants_tensors(self, tap: GradientTap) -> bool:
        return self._sampler.wants_gradients(tap.site)

    def receive(self, tap: GradientTap, numbers: Optional[list[float]], opener: Opener, stamp: Optional[Stamp]) -> None:
        """The numbers are half of each squared norm, the target's unknown sizes, and the sum of each target."""
        site, shape = tap.site, tap.target_shape
        if numbers is None or WITHHELD in numbers[: tap.norms]:
            self._timeline.emit(Gradient(site, None, shape), stamp)
            return
        norms = [math.sqrt(2 * half) for half in numbers[: tap.norms]]
        rest = numbers[tap.norms :]
        has_loss = WITHHELD not in rest
        if shape and None in shape and has_loss:
            shape = tuple(int(rest.pop(0)) if size is None else size for size in shape)
        loss, whole = sum(rest), None
        if stamp is None and self._sampler.wants_gradients(site):
            whole = self._whole(site, opener())
            self._sampler.note_gradients(site)
        packed = struct.pack(f"<{tap.norms}d", *norms)
        self._timeline.emit(Gradient(site, loss if has_loss else None, shape, packed, whole), stamp)
        if not math.isfinite(sum(numbers)):
            self._note_non_finite(site, loss, stamp.step if stamp else self._timeline.step)

    def _note_non_finite(self, site: GradientSite, loss: float, step: int) -> None:
        self._non_finite += 1
        if not math.isfinite(loss):
            self._timeline.suspect("non-finite", f"the loss is {loss} at step {step}", site.location)
        self._sampler.note_non_finite()
        self._run_up.pin(step, in_loss=not math.isfinite(loss))

    def _whole(self, site: GradientSite, held: Optional[list[Tensor]]) -> Optional[dict[str, np.ndarray]]:
        if not held:
            return None
        parts, whole = iter(held), {}
        for source in site.sources:
            if source.missing:
                continue
            array = tensors.host_view(next(parts))
            indices = tensors.host_view(next(parts)) if source.sparse else None
            size = array.itemsize * _element_count(source.shape) if source.sparse else array.nbytes
            if not self._sampler.admit_gradient(size):
                break
            whole[source.name] = array.copy() if indices is None else densify(array, indices, source.shape)
        return whole or None

    def _find_cuts(self, call: GradientCall) -> None:
        span = call.span
        if span is not None and tf.executing_eagerly() and not span.detailed:
            if self._timeline.first_time(("closer", call.site.id)):
                self._eager_ops.look_closer()
            return
        self._cut_sites.add(call.site.id)
        flow = call.flow if span else None
        if flow is None or span is None:
            return
        targets = list(map(tensors.key_of, call.targets))
        grouped = defaultdict(list)
        for index, source in enumerate(call.site.sources):
            if source.missing:
                cut = gradients.find_cut(flow, call.source_keys(index), targets, range(span.start, span.stop))
                if cut.how == "unused" and not tf.executing_eagerly():
                    cut = self._cut_before_trace(call.sources[index], flow, targets) or cut
                op, location, in_library = "", None, False
                if cut.node is not None:
                    op = cut.node.type if cut.how == "no-gradient" else ""
                    location, in_library = cut.node.location, _is_in_library(cut.node)
                grouped[cut.how, op, location, in_library].append(source.name)
        for (how, op, location, in_library), names in grouped.items():
            self._timeline.emit(PathCut(call.site.id, tuple(names), how, op, location, in_library))

    def _cut_before_trace(
        self, source: Differentiated, flow: Flow, targets: list[TensorKey]
    ) -> Optional[gradients.Cut]:
        """The eager op that read a variable, where the graph's loss uses only a captured result of that."""
        variable = tensors.as_variable(source)
        if variable is None:
            return None
        used = {key for node in flow.ancestors(targets, dataflow.carries_values) for key in node.inputs}
        captured = [
            tensors.key_of(functions.eager_original(outer))
            for outer, inner in internals.default_graph().captures
            if tensors.key_of(inner) in used
        ]
        handles = [tensors.key_of(part.handle) for part in tensors.components(variable)]
        after_every_op = range(sys.maxsize, sys.maxsize)
        cut = gradients.find_cut(self._eager_ops.untaped_ops(), handles, captured, after_every_op)
        return cut if cut.how == "before-tape" else None

    def _keep_eager_step(self, call: GradientCall, non_finite: bool) -> None:
        first = call.site.location not in self.first_eager_steps and len(self.first_eager_steps) < _MOST_EAGER_STEPS
        non_finite = non_finite and len(self.non_finite_steps) < _MOST_EAGER_STEPS
        program = call.flow if (first and self._has_room_for_steps) or non_finite else None
        if isinstance(program, EagerProgram):
            keys = [call.source_keys(index) for index in range(len(call.sources))]
            step = EagerStep(program, call.site, call.targets, keys, self._timeline.step)
            if not self._timeline.ledger.eager_steps.take(step.bytes):
                self._timeline.unchecked("ops under an eager tape", "there is no room to keep a step for replay")
                self._has_room_for_steps = False
                return
            if first:
                self.first_eager_steps[call.site.location] = step
            if non_finite:
                self.non_finite_steps.append(step)


def _norm_of(parts: list[Tensor], source: Source) -> Number:
    if source.sparse:
        return Number(Reduction.SPARSE_HALF_SQUARE, tuple(parts), source.shape[0] if source.shape else None)
    return Number(Reduction.HALF_SQUARE, tuple(parts))


def _element_count(shape: Shape) -> int:
    """The number of elements in a shape, where an unknown size counts as one."""
    return math.prod([size or 1 for size in shape or ()])


def _is_in_library(node: Node) -> bool:
    """Whether a library, and not the user's own code, made the op."""
    for file, _, _ in node.stack():
        owner = places.owner_of(file)
        if owner in (Owner.USER, Owner.LIBRARY):
            return owner is Owner.LIBRARY
    return False
