"""Reads from a trace's graph, once, what each of its calls needs to know."""

from typing import NamedTuple, Optional

from tftrace._capture.taps.updates import UpdateSite
from tftrace._compat import functions, op_traits, python_calls
from tftrace._compat.aliases import ConcreteFunction, Variable
from tftrace._graphs import library
from tftrace._graphs.library import Library
from tftrace._graphs.twin.taps import Tap, remove_taps, taps_of
from tftrace._graphs.twin.tripwires import Tripwire
from tftrace._witness.gradients import GradientTap

_CONTROL_FLOW = frozenset({*library.LOOPS, *library.BRANCHES, "ReduceDataset"})


class GraphFacts(NamedTuple):
    """What a graph does. The defaults stand for a trace that has not been called."""

    taps: tuple[Tap, ...] = ()
    takes_gradients: bool = False
    takes_steps: bool = False
    scales_loss: bool = False
    updates_variables: bool = False
    reads_iterator: bool = False
    has_tripwires: bool = False
    # XLA compiles it, and the shape of an argument is left open.
    compiles_for_each_shape: bool = False
    # Of the `py_function` and `numpy_function` ops in it.
    python_tokens: tuple[str, ...] = ()
    # Where a call may take any number of steps: the update whose optimizer counts them.
    counted_by: Optional[UpdateSite] = None
    # The user's own graph runs, so each tap is reported without its values.
    untapped: bool = False

    def step_counter(self) -> Optional[Variable]:
        """The optimizer's iteration variable, where the steps of a call have to be counted from it."""
        if self.counted_by is None or self.counted_by.counter is None:
            return None
        return self.counted_by.counter()


def taps_in(source: Library) -> tuple[Tap, ...]:
    """The taps that were placed while a graph was traced."""
    return tuple(tap for graph in source.graphs() for tap in taps_of(graph) if type(tap.receiver) is not Tripwire)


def drop_inner_derivatives(source: Library) -> None:
    """Takes the taps off what `tf.gradients` gives for inputs, in a call that also differentiates by variables.

    Such derivatives are parts of the model. A NaN in them shows later anyway, and their taps would stop fusions.
    """
    sites = [tap.receiver.site for tap in taps_in(source) if isinstance(tap.receiver, GradientTap)]
    if any(each.is_variable for site in sites for each in site.sources):
        for graph in source.graphs():
            remove_taps(graph, _is_derivative_by_inputs)


def _is_derivative_by_inputs(receiver: object) -> bool:
    if not isinstance(receiver, GradientTap) or receiver.site.tape is not None:
        return False
    return not any(each.is_variable or each.missing for each in receiver.site.sources)


def python_tokens_in(concrete: ConcreteFunction) -> tuple[str, ...]:
    source = Library(functions.atomic_of(concrete), follows_reduce=True)
    return tuple(node.attr["token"].s.decode() for _, node in source.nodes() if node.op in python_calls.OPS)


def read_graph(concrete: ConcreteFunction, source: Library) -> GraphFacts:
    """The facts of a graph that has no twin yet."""
    placed = taps_in(source)
    nodes = [node for _, node in source.nodes()]
    op_types = {node.op for node in nodes}
    called = [ref.name for node in nodes for ref in library.callee_refs(node)]
    sites = [tap.receiver for tap in placed if isinstance(tap.receiver, UpdateSite)]
    counted_by = None
    if op_types & _CONTROL_FLOW or len(called) > len(set(called)):
        counted_by = next((site for site in sites if site.counter), None)
    arguments = functions.without_captures(concrete, concrete.inputs)
    return GraphFacts(
        compiles_for_each_shape=source.uses_xla and not all(each.shape.is_fully_defined() for each in arguments),
        python_tokens=python_tokens_in(concrete),
        taps=placed,
        takes_gradients=any(isinstance(tap.receiver, GradientTap) for tap in placed),
        takes_steps=bool(sites),
        scales_loss=any(site.optimizer.scales_loss for site in sites),
        updates_variables=any(map(op_traits.writes_variable, op_types)),
        reads_iterator=not op_types.isdisjoint(library.ITERATOR_READS),
        counted_by=counted_by,
        untapped=True,
    )
