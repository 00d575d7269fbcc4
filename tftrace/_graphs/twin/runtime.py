"""Runs a function's twin in its place."""

import re
from typing import Callable, Optional

import tensorflow as tf

from tftrace._compat import functions, internals, op_traits
from tftrace._compat.aliases import AtomicFunction, Tensor
from tftrace._compat.op_traits import Randomness
from tftrace._graphs import library
from tftrace._graphs.library import Library, Registered
from tftrace._graphs.twin.building import Twin, TwinBuilder

Listener = Callable[[list[Tensor]], None]
# Is told the type of the error for which a twin was given up.
FailureListener = Callable[[str], None]
_IN_A_TAP = re.compile(r"\{\{node [^}]*tftrace/")
# How TensorFlow says that it could not set a function up, and so has run nothing of it.
_NOT_STARTED = (
    "Cannot assign a device",
    "Could not satisfy device",
    "No OpKernel was registered",
    "Unable to find any dev",
)


class TwinRuntime:
    """Stands in for the eager context of one function. Exports and outer graphs still get the original."""

    def __init__(self, atomic: AtomicFunction, twin: Twin, is_permanent: bool, is_repeatable: bool) -> None:
        self._context = functions.runtime_of(atomic)
        self._registered = Registered(twin.definitions)
        self._name = twin.name.encode()
        self._extra = twin.extra_outputs
        self.layout = twin.layout
        self.withheld = twin.withheld
        # A twin's random kernels have their own state: going back to the original would repeat draws.
        self._is_permanent = is_permanent
        # A call that fails changes nothing, so it can be made again.
        self._is_repeatable = is_repeatable
        self._has_run = self.has_failed = False
        self._on_failure: Optional[FailureListener] = None
        # None between recordings, which a permanent twin outlives.
        self._listener: Optional[Listener] = None
        self.executing_eagerly = self._context.executing_eagerly

    def listen(self, listener: Listener, on_failure: FailureListener) -> None:
        """Gives the extra outputs of each call to the listener, until `detach`."""
        self._listener, self._on_failure = listener, on_failure

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_context"), name)

    def call_function(self, name: bytes, inputs: list[Tensor], output_count: int) -> Optional[list[Tensor]]:
        if self.has_failed:
            return self._context.call_function(name, inputs, output_count)
        try:
            outputs = self._context.call_function(self._name, inputs, output_count + self._extra)
        except tf.errors.OpError as error:
            failure = type(error).__name__
            if not self._may_run_again(error):
                if _IN_A_TAP.search(error.message):
                    self._give_up(failure)
                internals.reword(error, library.original_name)
                raise
            outputs = None
        if outputs is None:
            # Outside the handler, so that an error of the user's own graph does not come with the twin's attached.
            outputs = self._context.call_function(name, inputs, output_count)
            self._give_up(failure)
            return outputs
        self._has_run = True
        if self._listener:
            self._listener(outputs[output_count:])
        return outputs[:output_count] or None

    def _may_run_again(self, error: tf.errors.OpError) -> bool:
        return self._is_repeatable or (not self._has_run and any(words in error.message for words in _NOT_STARTED))

    def _give_up(self, failure: str) -> None:
        self.has_failed = True
        if self._on_failure:
            self._on_failure(failure)

    def detach(self, atomic: AtomicFunction) -> None:
        self._listener = self._on_failure = None
        if not self._is_permanent:
            functions.set_runtime(atomic, self._context)


def attached_twin(atomic: AtomicFunction) -> Optional[TwinRuntime]:
    runtime = functions.runtime_of(atomic)
    return runtime if isinstance(runtime, TwinRuntime) else None


def draws_randomly(source: Library) -> bool:
    return any(op_traits.randomness_of(node) in (Randomness.KERNEL, Randomness.DATASET) for _, node in source.nodes())


def _is_repeatable(source: Library) -> bool:
    """Whether a call that failed has changed nothing. XLA writes a function's variables only when all of it has run."""
    if library.is_compiled(source.definition(source.root)):
        return True
    stateful = [node for _, node in source.nodes() if functions.is_stateful(node.op) and not library.callee_refs(node)]
    return all(op_traits.only_reads(node.op) for node in stateful)


def attach_twin(atomic: AtomicFunction, source: Library, loop_bytes: int) -> Optional[TwinRuntime]:
    """Builds a function's twin and puts it in place. None if the function has nothing to tap."""
    twin = TwinBuilder(source, loop_bytes).build()
    if twin is None:
        return None
    runtime = TwinRuntime(atomic, twin, draws_randomly(source), _is_repeatable(source))
    functions.set_runtime(atomic, runtime)
    return runtime
