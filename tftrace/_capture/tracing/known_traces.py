"""Holds a recording's traces, without keeping more of the user's earlier models alive than the budget allows."""

import gc
import itertools
import weakref
from typing import Callable, Optional

import tensorflow as tf

from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Traced
from tftrace._compat import functions, pipelines, tensors
from tftrace._compat.aliases import ConcreteFunction, TensorKey

_MOST_HELD = 256
_MOST_IN_USE = 8
_ATTRIBUTE = "_tftrace_traced"
# What Python and TensorFlow need for one op of a graph, measured on small Keras models.
_BYTES_PER_OP = 4096
# A program's own few functions are never worth giving up for the size of their graphs.
_FREE_OPS = 20_000


class KnownTraces:
    """A trace that is *held* keeps its model alive. An older one is *lent* to its concrete function instead.

    A lent trace lives for as long as the program itself has a use for it, and is held again when it is called.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        # By the id of each concrete function. A routine call looks here directly.
        self.held: dict[int, Traced] = {}
        self._lent: weakref.WeakKeyDictionary[Traced, Callable[[], object]] = weakref.WeakKeyDictionary()
        # The names of lent traces that are gone, with the sizes of their witnesses.
        self._gone: list[tuple[str, list[int]]] = []

    def add(self, traced: Traced) -> None:
        self.held[id(traced.concrete)] = traced
        if len(self.held) > _MOST_HELD:
            for oldest in self._oldest_first()[:-_MOST_HELD]:
                self._lend(oldest)

    def find(self, concrete: ConcreteFunction) -> Optional[Traced]:
        traced = self.held.get(id(concrete)) or vars(concrete).get(_ATTRIBUTE)
        if traced is not None and traced in self._lent:
            self._take_back(traced)
        return traced

    def all(self) -> list[Traced]:
        self._settle_gone()
        return sorted([*self.held.values(), *self._lent], key=lambda traced: traced.event.id)

    def limit(self, newest: Traced) -> None:
        """Lends the oldest traces until the rest fit the budget.

        Call it when a trace is first used. The model in use costs nothing, since the program holds it too.
        """
        self._settle_gone()
        account = self._timeline.ledger.earlier_models
        account.give_back(account.used)
        newest_first = self._oldest_first()[::-1]
        in_use = _in_use(newest, newest_first)
        counted = {key for traced in in_use for key in _pinned_by(traced)}
        ops, is_full = 0, False
        for traced in (traced for traced in newest_first if traced not in in_use):
            pinned = {} if is_full else {key: size for key, size in _pinned_by(traced).items() if key not in counted}
            ops += traced.event.ops
            size = sum(pinned.values()) + (_BYTES_PER_OP * traced.event.ops if ops > _FREE_OPS else 0)
            is_full = is_full or not account.take(size)
            counted.update(pinned)
            if is_full:
                self._lend(traced)

    def stop(self) -> None:
        """Takes all lent traces back, so that nothing stays on the user's functions.

        Large data that the program has let go is freed first.
        """
        for traced in [traced for traced in self.held.values() if traced.stage]:
            if sum(_pinned_by(traced).values()) > self._timeline.ledger.earlier_models.limit:
                self._lend(traced)
        if self._lent:
            gc.collect()
        for traced in list(self._lent):
            self._take_back(traced)
        self._settle_gone()

    def _oldest_first(self) -> list[Traced]:
        return sorted(self.held.values(), key=lambda traced: max(traced.usage.last_call, traced.event.order))

    def _lend(self, traced: Traced) -> None:
        del self.held[id(traced.concrete)]
        vars(traced.concrete)[_ATTRIBUTE] = traced
        sizes = [kept.bytes for kept in traced.kept]
        self._lent[traced] = weakref.finalize(traced, self._gone.append, (traced.event.function, sizes)).detach

    def _take_back(self, traced: Traced) -> None:
        self._lent.pop(traced)()
        del vars(traced.concrete)[_ATTRIBUTE]
        self.held[id(traced.concrete)] = traced

    def _settle_gone(self) -> None:
        while self._gone:
            function, kept = self._gone.pop()
            self._timeline.ledger.witnesses.give_back(sum(kept))
            if kept:
                self._timeline.unchecked(function, "older traces were let go to stay in the memory budget")


def _in_use(newest: Traced, newest_first: list[Traced]) -> list[Traced]:
    """The newest trace, the latest one that trains, a few more of the same model, and the pipelines that feed them."""
    training = next((traced for traced in (newest, *newest_first) if traced.graph.takes_gradients), newest)
    found = list(dict.fromkeys((newest, training)))
    keys = {key for traced in found for key in _pinned_by(traced)}
    called = [traced for traced in newest_first if traced.usage.calls and not traced.stage and traced not in found]
    for traced in called[:_MOST_IN_USE]:
        pinned = _pinned_by(traced)
        # With an optimizer's slots, a model's own weights may be only a part.
        if 4 * sum(size for key, size in pinned.items() if key in keys) >= sum(pinned.values()):
            found.append(traced)
    earlier = next((traced for traced in called if traced.graph.takes_gradients and traced not in found), None)
    since = itertools.takewhile(lambda traced: traced is not earlier, newest_first)
    return found + [traced for traced in since if traced.stage and traced.replayable][:_MOST_IN_USE]


def _pinned_by(traced: Traced) -> dict[TensorKey, int]:
    """The bytes of each variable, constant and dataset that the trace keeps alive."""
    assert traced.concrete is not None
    parts = [part for variable in functions.variables_of(traced.concrete) for part in tensors.components(variable)]
    sizes = {tensors.key_of(part.handle): (part.shape.num_elements() or 0) * part.dtype.size for part in parts}
    held = [tensor for tensor in traced.concrete.graph.external_captures if tensor.dtype != tf.resource]
    if traced.stage and traced.stage.held_source is not None:
        held += pipelines.source_tensors(traced.stage.held_source)
    sizes.update((tensors.key_of(tensor), tensors.byte_size(tensor)) for tensor in held if tensors.is_eager(tensor))
    return sizes
