"""What is known about one trace, and about the traces that it calls."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Optional

from tftrace._compat import pipelines
from tftrace._compat.aliases import ConcreteFunction, Dataset, DatasetFunction, Function, Signature, TensorKey, Variable
from tftrace._log.events import Holder, Location, StateAccess, Trace
from tftrace._state.guards import Moment, Route
from tftrace._state.observer import ImpureCall, Write
from tftrace._state.places import Spot
from tftrace._state.saved import SavedValue
from tftrace._state.slots import FREED
from tftrace._witness.calls import Held, Witness


class DatasetStage:
    """The function of a `map` or a `filter`, and the dataset whose elements it gets."""

    def __init__(self, function: DatasetFunction, source: Optional[Dataset], most_bytes: int) -> None:
        """A dataset that holds more than `most_bytes` in memory is known only for as long as the program keeps it."""
        self.function = function
        self._weak_source = None if source is None else weakref.ref(source)
        is_small = source is not None and pipelines.bytes_held_by(source) <= most_bytes
        self.held_source = source if is_small else None

    @property
    def source(self) -> Optional[Dataset]:
        return None if self._weak_source is None else self._weak_source()


class TensorStore(NamedTuple):
    """A place in Python state in which tracing left a symbolic tensor, and what it held before."""

    path: str
    route: Route
    before: SavedValue
    location: Optional[Location]
    # The method that empties it, where a Keras object keeps the tensor.
    reset: Optional[str] = None


@dataclass(frozen=True, eq=False)
class Read:
    """A Python value that a trace read, and what it became afterwards."""

    route: Route
    traced: SavedValue
    access: StateAccess
    # The last attribute, key or variable name on the route.
    name: str
    # Keras itself read it, from one of its layers, optimizers or variables.
    is_keras_setting: bool
    holder: Holder
    lines: tuple[Spot, ...]
    # Empty if it never changed. A long history is thinned.
    history: tuple[Moment, ...]
    history_is_whole: bool
    written_at: Optional[Location]

    @property
    def can_be_put_back(self) -> bool:
        return self.traced.value is not FREED


@dataclass(frozen=True, eq=False)
class TraceFacts:
    """One trace. Its reads, writes, impurities and loops include those of the traces that it calls.

    The defaults stand for a graph whose Python is not known.
    """

    event: Trace
    # None where tracing failed. For a call that was read from disk, a `SavedGraph`.
    concrete: Optional[ConcreteFunction]
    signature: Optional[Signature] = None
    # None for a tf.data function, and for a trace that was called as a concrete function.
    function: Optional[Function] = None
    # The object whose method was traced.
    instance: Optional[object] = None
    stage: Optional[DatasetStage] = None

    runs_users_code: bool = False
    reads: tuple[Read, ...] = ()
    writes: tuple[Write, ...] = ()
    tensor_stores: tuple[TensorStore, ...] = ()
    # The dicts in which Keras 2 objects keep one value for eager code and one for each graph.
    context_caches: tuple[Route, ...] = ()
    impurities: tuple[ImpureCall, ...] = ()
    # Libraries name clocks and generators in many branches that never run, so these count only once a run shows them.
    library_impurities: tuple[ImpureCall, ...] = ()
    # For each (file, line) that was traced inside a loop of the graph, that loop.
    loops: Mapping[tuple[str, int], Location] = field(default_factory=dict)
    # The Keras models that it used, as they were compiled then.
    models: tuple[Held, ...] = ()
    # For a failed trace: the Keras objects that it began to build, as they were before.
    unbuilt: tuple[Held, ...] = ()

    variables: tuple[Variable, ...] = ()
    reads_iterator: bool = False
    # It takes gradients.
    trains: bool = False
    # The keys of the handles of the variables that hold a dynamic loss scale.
    loss_scales: frozenset[TensorKey] = frozenset()
    scales_loss: bool = False
    calls: int = 0
    # Two of its calls were given the same NumPy array, or parts of one.
    is_passed_an_array_again: bool = False
    # For a tf.data function: how many iterators have run it.
    passes: int = 0
    witnesses: tuple[Witness, ...] = ()

    @property
    def is_reused(self) -> bool:
        """Whether its Python would eagerly have run more often than the one time that it was traced."""
        return self.calls > 1 or self.event.for_dataset

    def impure_call_at(self, spot: Spot) -> Optional[str]:
        return next((item.text for item in self.impurities if item.spot[:2] == spot[:2]), None)

    @property
    def bytes(self) -> int:
        return sum(witness.bytes for witness in self.witnesses)
