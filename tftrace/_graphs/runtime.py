"""Runs a function's twin in its place."""

from typing import Callable, Optional

import tensorflow as tf

from tftrace._compat import functions, internals, op_traits
from tftrace._compat.aliases import AtomicFunction, Tensor
from tftrace._graphs import library
from tftrace._graphs.library import Library, Registered
from tftrace._graphs.twin import Twin, TwinBuilder

Listener = Callable[[list[Tensor]], None]


class TwinRuntime:
    """Stands in for the eager context of one function. Exports and outer graphs still get the original."""

    def __init__(self, atomic: AtomicFunction, twin: Twin, is_permanent: bool) -> None:
        self._context = functions.runtime_of(atomic)
        self._registered = Registered(twin.definitions)
        self._name = twin.name.encode()
        self._extra = twin.extra_outputs
        self.layout = twin.layout
        self.withheld = twin.withheld
        # A twin's random kernels have their own state: going back to the original would repeat draws.
        self._is_permanent = is_permanent
        # None between recordings, which a permanent twin outlives.
        self._listener: Optional[Listener] = None
        self.executing_eagerly = self._context.executing_eagerly

    def listen(self, listener: Listener) -> None:
        """Until `detach`, gives the extra outputs of each call to the listener."""
        self._listener = listener

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_context"), name)

    def call_function(self, name: bytes, inputs: list[Tensor], output_count: int) -> Optional[list[Tensor]]:
        try:
            outputs = self._context.call_function(self._name, inputs, output_count + self._extra)
        except tf.errors.OpError as error:
            internals.reword(error, library.original_name)
            raise
        if self._listener:
            self._listener(outputs[output_count:])
        return outputs[:output_count] or None

    def detach(self, atomic: AtomicFunction) -> None:
        self._listener = None
        if not self._is_permanent:
            functions.set_runtime(atomic, self._context)


def attached_twin(atomic: AtomicFunction) -> Optional[TwinRuntime]:
    runtime = functions.runtime_of(atomic)
    return runtime if isinstance(runtime, TwinRuntime) else None


def draws_randomly(source: Library) -> bool:
    return any(op_traits.keeps_random_state(node.op) for _, node in source.nodes())


def attach_twin(atomic: AtomicFunction, source: Library) -> Optional[TwinRuntime]:
    """None if the function has nothing to tap."""
    twin = TwinBuilder(source).build()
    if twin is None:
        return None
    runtime = TwinRuntime(atomic, twin, is_permanent=draws_randomly(source))
    functions.set_runtime(atomic, runtime)
    return runtime
