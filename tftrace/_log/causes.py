"""Defines the causes that a replay can find: one struct for each, holding the facts that its wording needs.

A saved log holds each class and field by name: add fields with defaults, and rename none.
"""

import enum
from typing import TYPE_CHECKING, Annotated, ClassVar, Optional, Union

from msgspec import Struct

from tftrace._log.events import Holder, Shape
from tftrace._log.kinds import Kind
from tftrace._log.marks import DATA, KEYED, PUBLIC, SOURCE, WEIGHTS

# The name of a function or an op, or the path to a value, such as `config["rate"]`.
Name = Annotated[str, KEYED]
Names = Annotated[tuple[str, ...], KEYED]
OptionalName = Annotated[Optional[str], KEYED]
# A piece of the user's source.
Code = Annotated[str, SOURCE]
# A Python value, described for a reader.
Shown = Annotated[str, DATA]


class Cause(Struct, frozen=True, kw_only=True, tag=True, tag_field="cause"):
    """Says why graph and eager differ, or what is wrong in both."""

    kind: ClassVar[Kind]
    # It needs none of the user's Python, so a short script can show it.
    fits_a_script: ClassVar[bool] = False

    @property
    def is_note(self) -> bool:
        """Tells whether it lies in code that the user cannot edit, and so settles nothing about their function."""
        return False


class Mode(enum.Enum):
    """Names one of the two ways to run a function."""

    EAGER = "eager"
    GRAPH = "graph"


class NotFinite(enum.Enum):
    """Names a value that is no ordinary number."""

    NAN = "NaN"
    INF = "Inf"


class LabelSums(Struct, frozen=True):
    """An op that needs each row of its labels to sum to 1 got rows that do not."""

    op: Name
    lowest: Annotated[Optional[float], DATA]
    highest: Annotated[Optional[float], DATA]


class GradientDispute(Struct, frozen=True):
    """The modes give the same loss and different gradients."""

    loss: Shown
    # The mode whose gradient finite differences agree with.
    right_side: Optional[Mode] = None
    label_sums: Optional[LabelSums] = None


# trace-error


class ConvertedValue(Struct, frozen=True):
    """Describes a Python or NumPy value that is a tensor while tracing, and so no longer takes on the dtype that it
    meets.
    """

    name: Name
    python_type: Name
    dtype: Name
    is_argument: bool


class NameApart(Struct, frozen=True):
    """Describes a name on the line that raised, with what it holds in each mode."""

    name: Name
    eager: Shown
    traced: Shown
    was_a_variable: bool
    lacks_a_size: bool


class TraceFailed(Cause, frozen=True):
    """A call that works eagerly raises under tf.function. The trace's event holds the error."""

    kind = Kind.TRACE_ERROR
    # The container through which a tensor left the loop, branch or function that made it.
    leaked_through: OptionalName = None
    # The op whose result has no known rank, where the line that raised asked for that rank.
    rank_lost_by: OptionalName = None
    # The same for a size.
    size_lost_by: OptionalName = None
    converted: Optional[ConvertedValue] = None
    # Where a Keras object kept the tensor that leaked: its methods that let go of such tensors.
    reset_methods: Names = ()
    apart: Optional[NameApart] = None


# control-flow


class RaiseInBranch(Cause, frozen=True):
    """A `raise` under a tensor condition fires while tracing."""

    kind = Kind.CONTROL_FLOW
    statement: Code
    condition: Code


class WriteInBranch(Cause, frozen=True):
    """Python state is written under a tensor condition."""

    kind = Kind.CONTROL_FLOW
    path: Name
    before: Shown
    traced: Shown


class ZeroGradient(Cause, frozen=True):
    """A variable that a tensor branch does not use gets zeros in the graph, and None eagerly."""

    kind = Kind.CONTROL_FLOW
    statement: Code
    variables: Names


class StagedBody(Cause, frozen=True):
    """The body of a tensor loop or branch is traced once, and its Python counts on running as it does eagerly."""

    kind = Kind.CONTROL_FLOW
    statement: Code
    changed_containers: Names = ()


class DatasetLoop(Cause, frozen=True):
    """A loop over a dataset lies between a loss and its sources, and no gradient flows through its op."""

    kind = Kind.CONTROL_FLOW
    statement: Code


# lost-side-effect


class LostCount(Cause, frozen=True):
    """Each eager call changes a Python value further."""

    kind = Kind.LOST_SIDE_EFFECT
    path: Name
    calls: int
    traced: Shown
    start: Shown
    once: Shown
    twice: Shown


class LostTensor(Cause, frozen=True):
    """A tensor is stored in Python state."""

    kind = Kind.LOST_SIDE_EFFECT
    path: Name


class LostLatest(Cause, frozen=True):
    """Each eager call sets a Python value that other code reads."""

    kind = Kind.LOST_SIDE_EFFECT
    path: Name


class LostFirstCall(Cause, frozen=True):
    """The function acts on a value that its first call changes."""

    kind = Kind.LOST_SIDE_EFFECT
    path: Name
    calls: int
    before: Shown
    traced: Shown


class LostChangeInPlace(Cause, frozen=True):
    """A statement changes a NumPy argument in place, and the caller passes that array again."""

    kind = Kind.LOST_SIDE_EFFECT
    name: Name
    # The statement as it would make a new array.
    rewritten: Code


class LostOutput(Cause, frozen=True):
    """Python writes to a file, a socket or a queue."""

    kind = Kind.LOST_SIDE_EFFECT
    # None where only its line is known.
    call: OptionalName
    calls: int


# stale-state


class StaleValue(Cause, frozen=True):
    """A value changed after a trace had read it."""

    kind = Kind.STALE_STATE
    path: Name
    holder: Holder
    traced: Shown
    now: Shown
    # The first call at which it makes a difference, and the first at which it had changed.
    call: int
    first_change: int
    # Where only some calls were tried: the last one that showed no difference.
    last_clean_call: Optional[int] = None
    # Other values that must have changed too.
    together_with: Names = ()
    # Every path that this cause accounts for, such as a layer's setting and its sublayers' copies.
    covers: Names = ()
    # The first op that a new trace computes otherwise, and whether a kept call gave another result.
    op: OptionalName = None
    shows_in_a_call: bool = True


class UnseenChange(Cause, frozen=True):
    """A new trace differs from the old one, through a value that had no guard."""

    kind = Kind.STALE_STATE
    statement: Code


# frozen-value


class Impurity(enum.Enum):
    """Says why a Python call answers differently each time."""

    RANDOM = "random"
    CLOCK = "clock"
    ITERATOR = "iterator"


class FrozenCall(Cause, frozen=True):
    """The result of an impure call became a constant of the graph."""

    kind = Kind.FROZEN_VALUE
    # None where only its line is known.
    call: OptionalName
    impurity: Impurity
    calls: int


class FrozenInLoop(Cause, frozen=True):
    """The result of an impure call became a constant that all passes of a tensor loop share."""

    kind = Kind.FROZEN_VALUE
    call: OptionalName
    loop: Code


class UnseenImpurity(Cause, frozen=True):
    """Eager calls differ among themselves, through a call that is not known to be impure."""

    kind = Kind.FROZEN_VALUE
    statement: Code
    calls: int


# mode-dependent-path


class ModeTest(enum.Enum):
    """Says what the code asked, that is answered differently while tracing."""

    EXECUTING_EAGERLY = "executing-eagerly"
    INSIDE_FUNCTION = "inside-function"
    STATIC_VALUE = "static-value"
    STATIC_SHAPE = "static-shape"
    TYPE = "type"
    ATTRIBUTE = "attribute"
    TEXT = "text"


class OtherPath(Cause, frozen=True, kw_only=True):
    """Holds what is common to the causes in which Python goes another way while it is traced."""

    kind = Kind.MODE_DEPENDENT_PATH
    # The first op of each mode whose result the other never had.
    eager_op: OptionalName = None
    graph_op: OptionalName = None
    dispute: Optional[GradientDispute] = None


class LostAttribute(OtherPath, frozen=True):
    """A Python attribute of a tensor does not pass in or out of a tf.function."""

    attribute: Name
    boundary: Name
    condition: Annotated[Optional[str], SOURCE] = None


class CaughtInOneMode(OtherPath, frozen=True):
    """A statement raises in one mode only, and a handler catches the error."""

    statement: Code
    raises_in: Mode


class OtherBranch(OtherPath, frozen=True):
    """A Python condition is true in one mode only."""

    condition: Code
    true_in: Mode
    # The assignments that the condition's names come from.
    origins: Annotated[tuple[str, ...], SOURCE] = ()
    # The function that holds the condition, where that is not the user's.
    library: OptionalName = None
    test: Optional[ModeTest] = None


class ValueApart(OtherPath, frozen=True):
    """An assignment or a `return` gives another Python value in each mode."""

    # None for a `return`.
    target: Annotated[Optional[str], SOURCE]
    eager: Shown
    traced: Shown
    test: Optional[ModeTest] = None


class LateBinding(OtherPath, frozen=True):
    """A lambda finds the last value of a loop's variable eagerly, and that of its own pass under AutoGraph."""

    name: Name
    eager: Shown
    traced: Shown


class SharedArray(OtherPath, frozen=True):
    """A statement changes a NumPy argument in place, which the function also knows by another name."""

    name: Name
    # The statement as it would make a new array.
    rewritten: Code


class OtherValue(OtherPath, frozen=True):
    """One statement computes something else in each mode."""

    statement: Code
    origins: Annotated[tuple[str, ...], SOURCE] = ()
    test: Optional[ModeTest] = None


# random-seed


class SeedPattern(enum.Enum):
    """Says which two draws are equal in one mode and not in the other."""

    SEED_INSIDE = "seed-inside"
    SHARED_SEED = "shared-seed"
    EVERY_PASS = "every-pass"
    EVERY_TRACE = "every-trace"
    SEED_OUTSIDE = "seed-outside"
    SEED_UNDER_XLA = "seed-under-xla"
    SEED_TOO_LATE = "seed-too-late"
    # The same, where TensorFlow chose the seeds and a library made the ops.
    SHARED_IN_LIBRARY = "shared-in-library"
    KEPT_DRAW = "kept-draw"


class RepeatedDraws(Cause, frozen=True):
    """Draws repeat in one mode only."""

    kind = Kind.RANDOM_SEED
    pattern: SeedPattern
    op: Name
    # The global seed and the op's own, as the graph has them.
    seeds: tuple[int, int] = (0, 0)
    # The argument of the last `set_seed` between calls.
    later_seed: Optional[int] = None
    traces: int = 1
    # For a kept draw: the function that makes it.
    drawn_in: OptionalName = None

    @property
    def is_note(self) -> bool:
        return self.pattern is SeedPattern.SHARED_IN_LIBRARY


# pruned-op


class PrunedPython(Cause, frozen=True):
    """A Python call that is marked stateless is left out of the graph."""

    kind = Kind.PRUNED_OP
    fits_a_script = True
    op: Name


class DiscardedWrite(Cause, frozen=True):
    """The array that `TensorArray.write` returns is thrown away."""

    kind = Kind.PRUNED_OP
    fits_a_script = True


class PrunedError(Cause, frozen=True):
    """An op that raises eagerly is left out of the graph."""

    kind = Kind.PRUNED_OP
    fits_a_script = True
    op: Name


# graph-rewrite and xla


class ChangedValue(Cause, frozen=True, kw_only=True):
    """Holds what is common to the causes in which a compiler changes a result."""

    call: int
    # In program order; the last is where the value first goes wrong. Empty if none could be singled out.
    ops: Names = ()
    # The name of the last one's node in the graph.
    node: OptionalName = None
    special_input: Optional[NotFinite] = None


class RewrittenValue(ChangedValue, frozen=True):
    """Grappler, or the runtime, rewrites ops into something with another result."""

    kind = Kind.GRAPH_REWRITE
    fits_a_script = True
    # The options that must be switched for the graph to agree. Empty if it differs with Grappler off.
    passes: Names = ()


class XlaValue(ChangedValue, frozen=True):
    """XLA computes another result than TensorFlow's kernels."""

    kind = Kind.XLA
    fits_a_script = True
    differs_without_xla: bool = False
    # XLA was not asked for with jit_compile, and picked the ops itself.
    automatic: bool = False


class XlaSkipsError(Cause, frozen=True):
    """An op that raises eagerly accepts the same input under XLA."""

    kind = Kind.XLA
    fits_a_script = True
    op: Name
    call: int
    automatic: bool = False


class WeightsDrawnInGraph(Cause, frozen=True):
    """A graph holds the initializers of a layer's variables in place of the variables, and XLA draws other numbers."""

    kind = Kind.XLA


class XlaRaises(Cause, frozen=True):
    """The graph fails under XLA only."""

    kind = Kind.XLA
    fits_a_script = True
    op: OptionalName
    # The op needs a value that is known when the function is compiled.
    needs_constant: bool = False
    automatic: bool = False


# unexplained


class GraphRaises(Cause, frozen=True):
    """The real graph fails where its ops, run one by one, do not."""

    kind = Kind.UNEXPLAINED
    op: OptionalName


class UnexplainedCompiled(ChangedValue, frozen=True):
    """The real graph differs from its ops run one by one, and no compiler stage could be blamed."""

    kind = Kind.UNEXPLAINED


class UnexplainedPython(Cause, frozen=True):
    """Eager code differs from its trace, and no line could be blamed."""

    kind = Kind.UNEXPLAINED
    # The line at which the difference begins, or else the result that differs.
    where: Annotated[str, SOURCE, KEYED]
    eager_op: OptionalName = None


# non-finite


class Phase(enum.Enum):
    """Names the part of a training step in which a value arose."""

    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"
    INPUT = "input"
    WEIGHT = "weight"


class FirstNonFinite(Cause, frozen=True):
    """Names the op at which a NaN or Inf began."""

    kind = Kind.NON_FINITE
    fits_a_script = True
    phase: Phase
    op: Name
    value: NotFinite
    # The loss, gradient or variable that it spoils.
    reached: Name
    operands: Annotated[str, DATA, WEIGHTS] = ""
    # In the backward pass: the op that made it, which belongs to the gradient of `op`.
    backward_op: OptionalName = None
    in_float16: bool = False
    # The replay met it with random numbers that did not make the recorded call go wrong at that point.
    with_other_draws: bool = False


# wrong-gradient


class WrongSlope(Cause, frozen=True, kw_only=True):
    """Holds what is common to the causes in which finite differences contradict a gradient."""

    kind = Kind.WRONG_GRADIENT
    stated: Annotated[Optional[float], DATA]
    measured: Annotated[Optional[float], DATA]


class WrongCustomGradient(WrongSlope, frozen=True):
    """The gradient function of a `tf.custom_gradient` is wrong."""

    function: Name


class WrongOpGradient(WrongSlope, frozen=True):
    """An op that computes its own gradient got inputs that it does not allow for."""

    fits_a_script = True
    op: Name
    label_sums: Optional[LabelSums] = None


class UnsteadyBlock(Cause, frozen=True):
    """A function under `tf.recompute_grad` gives another result when it is run again for the backward pass."""

    kind = Kind.WRONG_GRADIENT
    function: Name
    # The first random op in it, if there is one.
    op: OptionalName
    change: Annotated[Optional[float], DATA]


# A training that does not learn.


class InTraining(Cause, frozen=True):
    """Holds what is common to the causes that a kept step of one training shows."""

    # Of the step's gradient.
    site: int
    # As a report counts steps.
    step: int


class Overshoot(InTraining, frozen=True):
    """An update raises the loss of its own batch, and a share of it lowers that loss."""

    kind = Kind.UNSTABLE_TRAINING
    before: Annotated[float, PUBLIC]
    raised: Annotated[float, PUBLIC]
    lowered: Annotated[float, PUBLIC]
    share: Annotated[float, PUBLIC]
    rate: Annotated[Optional[float], PUBLIC]
    # The step is from before the climb, and was given the climb's rate.
    is_rescaled: bool


class LostUpdate(InTraining, frozen=True):
    """An update writes every weight back as it was."""

    kind = Kind.MISSING_GRADIENT


class Flatness(enum.Enum):
    """Says why an op's output does not change with its input."""

    ONE_UNIT = "one-unit"
    DEAD_UNITS = "dead-units"
    CLIPPED = "clipped"
    ZERO_WEIGHTS = "zero-weights"
    TIMES_ZERO = "times-zero"
    OTHER = "other"


class DeadEnd(InTraining, frozen=True):
    """A change to a variable gets as far as this op, and no further."""

    kind = Kind.MISSING_GRADIENT
    variables: Names
    nudged: Name
    op: Name
    how: Flatness


class PairedRows(Cause, frozen=True):
    """A broadcast pairs each prediction with every label."""

    kind = Kind.LOSS_BROADCAST
    op: Name
    labels: Shape
    predictions: Shape
    result: Shape
    loss: Annotated[Optional[float], PUBLIC]


class SquashedLogits(Cause, frozen=True):
    """A loss for logits is given the result of a softmax or a sigmoid."""

    kind = Kind.LOSS_DEFINITION
    op: Name
    lowest: Annotated[Optional[float], DATA, WEIGHTS]
    highest: Annotated[Optional[float], DATA, WEIGHTS]


class ClippedValues(Cause, frozen=True):
    """A loss for probabilities clips values that lie outside 0 to 1."""

    kind = Kind.LOSS_DEFINITION
    outside: int
    values: int
    lowest: Annotated[Optional[float], DATA, WEIGHTS]
    highest: Annotated[Optional[float], DATA, WEIGHTS]


def _leaves(base: type[Cause]) -> list[type[Cause]]:
    return [leaf for child in base.__subclasses__() for leaf in _leaves(child) or [child]]


# Classes that only hold what others have in common are never written.
CAUSE_TYPES = tuple(_leaves(Cause))
if TYPE_CHECKING:
    AnyCause = Cause
else:
    AnyCause = Union[CAUSE_TYPES]
