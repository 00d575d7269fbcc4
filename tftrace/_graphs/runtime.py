"""Runs a function's twin in its place."""

from typing import Any, Callable, Optional

import tensorflow as tf

from tftrace._compat import functions, internals, op_traits
from tftrace._graphs import library
from tftrace._graphs.layout import Layout
from tftrace._graphs.library import Library, Registered
from tftrace._graphs.twin import TwinBuilder

Listener = Callable[[list[Any]], None]


class TwinRuntime:
    """Stands in for the eager context of one function. Exports and outer graphs still get the original."""

    def __init__(self, atomic: Any, builder: TwinBuilder, name: str, layout: Layout, extra: int, random: bool) -> None:
        self._context = functions.runtime_of(atomic)
        self._registered = Registered(builder.definitions)
        self._name = name.encode()
        self._extra = extra
        self.layout = layout
        self.withheld = builder.withheld
        # A twin's random kernels have their own state: going back to the original would repeat draws.
        self.is_permanent = random
        self.listener: Optional[Listener] = None
        self.executing_eagerly = self._context.executing_eagerly

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_context"), name)

    def call_function(self, name: bytes, inputs: list[Any], output_count: int) -> Optional[list[Any]]:
        try:
            outputs = self._context.call_function(self._name, inputs, output_count + self._extra)
        except tf.errors.OpError as error:
            internals.reword(error, library.original_name)
            raise
        if self.listener:
            self.listener(outputs[output_count:])
        return outputs[:output_count] or None

    def detach(self, atomic: Any) -> None:
        self.listener = None
        if not self.is_permanent:
            functions.set_runtime(atomic, self._context)


def attached_twin(atomic: Any) -> Optional[TwinRuntime]:
    runtime = functions.runtime_of(atomic)
    return runtime if isinstance(runtime, TwinRuntime) else None


def draws_randomly(source: Library) -> bool:
    return any(op_traits.keeps_random_state(node.op) for _, node in source.nodes())


def attach_twin(atomic: Any, source: Library) -> Optional[TwinRuntime]:
    """None if the function has nothing to tap."""
    builder = TwinBuilder(source)
    built = builder.build()
    if built is None:
        return None
    runtime = TwinRuntime(atomic, builder, *built, draws_randomly(source))
    functions.set_runtime(atomic, runtime)
    return runtime
