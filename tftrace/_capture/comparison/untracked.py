"""Finds trainable variables that feed a loss, and that Keras leaves out of their model's weights."""

import hashlib
from dataclasses import dataclass
from typing import Optional

import tensorflow as tf

from tftrace._capture.comparison.description import variable_key
from tftrace._capture.comparison.layer_calls import NotedCall, layers_on_stack
from tftrace._capture.comparison.origins import Origins
from tftrace._capture.taps.gradients import GradientCall
from tftrace._capture.timeline import Timeline
from tftrace._compat import keras, tensors, training
from tftrace._compat.aliases import Layer, Variable
from tftrace._graphs import gradients
from tftrace._log.events import UntrackedVariable

_MOST_SITES = 64
_MOST_VARIABLES = 64


@dataclass
class _Candidate:
    """An untracked variable, with the event that is emitted if its value stays the same."""

    variable: Variable
    event: UntrackedVariable
    # Of its value before the first step. None until it has one.
    digest: Optional[bytes] = None


class UntrackedVariables:
    """Looks once at each gradient site, and at the end of the recording emits the variables that never changed."""

    def __init__(self, timeline: Timeline, origins: Origins) -> None:
        self._timeline, self._origins = timeline, origins
        self._sites: set[int] = set()
        self._candidates: dict[int, _Candidate] = {}

    def on_gradient(self, gradient: GradientCall, calls: list[NotedCall]) -> None:
        if gradient.site.id in self._sites or len(self._sites) >= _MOST_SITES:
            return
        self._sites.add(gradient.site.id)
        called = [layer for call in calls if call.parent is None for layer in (call.layer, *call.callers)]
        for root in _outermost([*layers_on_stack(), *called]):
            self._search(root, gradient)
        if tf.executing_eagerly():
            self.note_first_values()

    def _search(self, root: Layer, gradient: GradientCall) -> None:
        layers = keras.sublayers(root)
        known = {variable_key(weight) for layer in layers for weight, _ in training.own_weights(layer)}
        known.update(source.variable for source in gradient.site.sources)
        frozen = {id(inner) for layer in filter(training.is_frozen, layers) for inner in keras.sublayers(layer)}
        for layer in layers:
            if id(layer) in frozen or training.is_metric(layer):
                continue
            for attribute, variable in training.raw_variables(layer):
                key = variable_key(variable)
                if key is not None and key not in known and variable.trainable:
                    self._consider(f"{type(layer).__name__}.{attribute}", key, variable, root, gradient)

    def _consider(self, name: str, key: int, variable: Variable, root: Layer, gradient: GradientCall) -> None:
        if key in self._candidates or len(self._candidates) >= _MOST_VARIABLES:
            return
        flow, span = gradient.flow, gradient.span
        if flow is None or span is None:
            return
        targets = list(map(tensors.key_of, gradient.targets))
        use = gradients.first_use_on_path(flow, gradient.keys_of(variable), targets, range(span.start, span.stop))
        listed = tuple(key for key in map(variable_key, training.trainable_weights(root)) if key is not None)
        if use is not None and key not in listed:
            created_at = self._origins.created.get(variable)
            event = UntrackedVariable(name, key, gradient.site.id, listed, created_at, use.location)
            self._candidates[key] = _Candidate(variable, event)

    def note_first_values(self) -> None:
        """Notes the values before training.

        Call it before a graph takes gradients, since a variable may have no value yet while that graph is traced.
        """
        for candidate in self._candidates.values():
            if candidate.digest is None:
                candidate.digest = _digest(candidate.variable)

    def stop(self) -> None:
        candidates, self._candidates = self._candidates, {}
        for candidate in candidates.values():
            if candidate.digest is not None and candidate.digest == _digest(candidate.variable):
                self._timeline.emit(candidate.event)


def _outermost(layers: list[Layer]) -> list[Layer]:
    distinct = {id(layer): layer for layer in layers}
    inner = {id(part) for layer in distinct.values() for part in keras.sublayers(layer) if part is not layer}
    return [layer for key, layer in distinct.items() if key not in inner]


def _digest(variable: Variable) -> Optional[bytes]:
    """A digest of a variable's value. None for one that cannot be read now."""
    if not tf.executing_eagerly():
        return None
    part = tensors.components(variable)[0]
    try:
        value = tensors.host_view(tensors.read(part.handle, part.dtype))
    except tf.errors.OpError:
        return None
    return hashlib.blake2b(value.reshape(-1).view("u1").data).digest()
