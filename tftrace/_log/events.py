"""What a recording writes. A saved log holds these fields by name: add fields with defaults, rename none."""

import enum
import math
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Optional

import numpy as np
from msgspec import Struct

from tftrace._log.marks import DATA, PUBLIC, SOURCE, WEIGHTS, Name, Names, Place
from tftrace._log.trace_problems import TraceProblem

Shape = Optional[tuple[Optional[int], ...]]


class Location(Struct, frozen=True):
    """A line of source. The text travels with it, so a log reads the same on another machine."""

    file: Name
    line: int
    function: Name = ""
    source: Annotated[str, SOURCE] = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Event(Struct, kw_only=True, tag=True, tag_field="event"):
    """Something that happened in a recording, stamped with its place in it."""

    order: int = 0
    time: Annotated[float, PUBLIC] = 0.0
    thread: int = 0
    step: int = 0
    call: Optional[int] = None


class Started(Event):
    """A recording began."""

    versions: Annotated[dict[str, str], PUBLIC]
    location: Optional[Location] = None
    taps: bool = True
    worker: Annotated[Optional[str], PUBLIC] = None
    # Summaries of tensors can be compared only if this is equal. It is 1 in logs of formats 1 and 2.
    summaries: int = 1


class Progress(Event):
    """The exact totals so far, which thinning the per-step events does not disturb."""

    calls_by_trace: dict[int, int]
    finished: bool = False


class Section(Event):
    """A named part of the recording opens or closes."""

    name: Name
    opens: bool


class Failure(Struct, frozen=True):
    """An exception, as far as a log can hold it."""

    type: Name
    # Error messages quote both lines of code and values.
    message: Annotated[str, SOURCE, DATA]
    location: Optional[Location] = None
    problem: Optional[TraceProblem] = None


class StateAccess(Struct, frozen=True):
    """Python state that a trace read or wrote, or an impure call that it made."""

    path: Place
    value: Annotated[str, DATA]
    location: Location
    before: Annotated[str, DATA] = ""
    # The tensor-dependent `if` or loop that the access was traced under.
    under: Optional[Location] = None
    only_printed: bool = False
    # For a write: it stores a tensor; it builds on the old value; code outside the trace reads it.
    holds_tensor: bool = False
    accumulates: bool = False
    read_outside: Optional[Location] = None
    # That line's path was followed to the very slot that is written. Otherwise it only has the same name.
    reader_is_certain: bool = False
    # For a write: the value is not what it was. The two descriptions are cut short, and cannot tell.
    changed: bool = True
    # For a read of plain data: equal for equal values, in any process.
    fingerprint: Annotated[Optional[str], DATA] = None


class SignatureChange(Struct, frozen=True):
    """One argument in which a trace differs from the closest earlier one."""

    argument: Place
    how: Name  # shape, dtype, value, object, structure, type or context
    before: Annotated[str, DATA]
    after: Annotated[str, DATA]
    # For a Python value: the new one is a number.
    is_number: bool = False


class UnrolledLoop(Struct, frozen=True):
    """A Python loop whose body a graph holds once for each pass."""

    passes: int
    ops: int
    location: Location


class LargeConstant(Struct, frozen=True):
    """An array that a graph holds among its ops."""

    shape: Shape
    bytes: int
    location: Optional[Location]


class Trace(Event):
    """A function was traced, or tracing it failed."""

    id: int
    function: Name
    # Shared by the traces of one tf.function object.
    function_id: int
    definition: Optional[Location] = None
    call_site: Optional[Location] = None
    parent: Optional[int] = None
    for_dataset: bool = False
    user_defined: bool = True
    # False for a trace made before the block: its Python was not seen.
    observed: bool = True
    jit_compile: bool = False
    inputs: Annotated[dict[str, str], DATA] = {}
    outputs: Name = ""
    variables: Names = ()
    tensors: Names = ()
    seconds: Annotated[float, PUBLIC] = 0.0
    ops: int = 0
    # Equal for traces whose graphs hold the same ops and constants.
    digest: Annotated[str, DATA, WEIGHTS] = ""
    closest: Optional[int] = None
    changes: tuple[SignatureChange, ...] = ()
    reads: tuple[StateAccess, ...] = ()
    writes: tuple[StateAccess, ...] = ()
    impure_calls: tuple[StateAccess, ...] = ()
    failure: Optional[Failure] = None
    # It runs the user's code or model. TensorFlow also traces functions of its own, as for making variables.
    for_user: bool = True
    # The user wrote the function, or made this call of it, and so can change its signature or its arguments.
    in_users_reach: bool = True
    # Its trainable variables, each as in `Source.variable`.
    weights: tuple[int, ...] = ()
    unrolled: Optional[UnrolledLoop] = None
    constants: tuple[LargeConstant, ...] = ()
    # For one of Keras's own functions: the method that traced it, such as "fit".
    keras_method: Name = ""

    @property
    def is_keras_stage(self) -> bool:
        """Whether it is a tf.data function that runs nothing of the user's. Only those that Keras wrote get guards."""
        return self.for_dataset and not self.for_user


class Call(Event):
    """A tf.function was called."""

    function: Name
    trace: Optional[int] = None
    eager: bool = False
    seconds: Annotated[float, PUBLIC] = 0.0


class NewShapes(Event):
    """A call gave a compiled trace arguments of shapes that it had not had, for which XLA compiles it again."""

    trace: int
    shapes: tuple[Shape, ...]


class Holder(enum.Enum):
    """What sort of value went stale, which decides the fix."""

    NUMBERS = "numbers"
    VARIABLE = "variable"
    TRAINABLE_FLAG = "trainable-flag"
    KERAS_SETTING = "keras-setting"
    # Such as a model or an optimizer.
    OBJECT = "object"
    OTHER = "other"


class StateChange(Event):
    """A call was served by a trace although state that the trace read has changed."""

    trace: int
    read: StateAccess
    value: Annotated[str, DATA]
    written_at: Optional[Location] = None
    # False where the value has come back to what the trace read.
    differs: bool = True
    holder: Holder = Holder.NUMBERS
    # Of the new value, as in `StateAccess`.
    fingerprint: Annotated[Optional[str], DATA] = None


class Tripped(Event):
    """A compiled call gave an op an input for which it raises eagerly. Only the first such call is noted."""

    trace: int
    op: Name
    location: Optional[Location] = None


class Seeded(Event):
    """`tf.random.set_seed` was called."""

    seed: Optional[int]
    location: Optional[Location] = None


class Source(Struct, frozen=True):
    """Something that a gradient was taken with respect to."""

    name: Name
    shape: Shape
    dtype: Name
    is_variable: bool = True
    missing: bool = False
    sparse: bool = False
    # Equal wherever one variable is a source, whatever it is named. None for a tensor.
    variable: Optional[int] = None


class GradientSite(Struct, frozen=True):
    """What stays the same from step to step at one `tape.gradient` call."""

    id: int
    sources: tuple[Source, ...]
    location: Optional[Location] = None
    tape: Optional[Location] = None
    in_graph: bool = False
    replica: Optional[int] = None


class Gradient(Event):
    """A tape gave gradients."""

    site: GradientSite
    # The sum of the target, which is what the tape differentiates. None where no value came out.
    target: Annotated[Optional[float], PUBLIC] = None
    target_shape: Shape = ()
    # Little-endian float64 norms, one for each source that is not missing.
    packed_norms: Annotated[bytes, PUBLIC] = b""
    tensors: Annotated[Optional[dict[str, np.ndarray]], WEIGHTS] = None

    @property
    def norms(self) -> dict[str, Optional[float]]:
        """The L2 norm of each source by its name, and None for a missing gradient.

        It is empty where no value came out.
        """
        if self.target is None and not self.packed_norms:
            return {}
        values = iter(np.frombuffer(self.packed_norms, "<f8").tolist())
        return {source.name: None if source.missing else next(values, None) for source in self.site.sources}

    @property
    def non_finite(self) -> tuple[str, ...]:
        return tuple(name for name, norm in self.norms.items() if norm is not None and not math.isfinite(norm))


class PathCut(Event):
    """Why some sources of a gradient get None."""

    site: int
    sources: Names
    # before-tape, after-tape, numpy, no-gradient, stop-gradient, assigned, unwatched, dead-end or unused
    how: Name
    op: Name = ""
    location: Optional[Location] = None
    in_library: bool = False


class UntrackedVariable(Event):
    """A trainable variable that a layer holds and Keras does not list. It fed a loss, and its value never changed."""

    name: Place
    # As in `Source.variable`.
    variable: int
    # The gradient site whose target it fed.
    site: int
    # The trainable weights that Keras does list for the outermost layer or model that holds it.
    listed: tuple[int, ...] = ()
    created_at: Optional[Location] = None
    used_at: Optional[Location] = None


class OptimizerInfo(Struct, frozen=True):
    """What stays the same from step to step at one optimizer update."""

    id: int
    class_name: Name
    hyperparameters: Annotated[dict[str, str], PUBLIC]
    variables: Names
    # Variables that were handed over with a gradient of None.
    without_gradient: Names = ()
    scales_loss: bool = False
    location: Optional[Location] = None
    created_at: Optional[Location] = None
    # For a loss scaler: its first scale, the line of each call that scaled this step's loss, and of each that
    # divided its gradients by the scale.
    loss_scale: Annotated[Optional[float], PUBLIC] = None
    scaled_at: tuple[Optional[Location], ...] = ()
    unscaled_at: tuple[Optional[Location], ...] = ()
    # The key of the variable that holds its learning rate.
    rate_variable: Optional[int] = None


class Update(Event):
    """An optimizer applied gradients, which ends a step."""

    optimizer: OptimizerInfo
    # The optimizer's own count of updates, this one included.
    iteration: Optional[int] = None
    learning_rate: Annotated[Optional[float], PUBLIC] = None


class Summary(Struct, frozen=True):
    """What is left of a watched array once its values are dropped."""

    shape: tuple[int, ...]
    dtype: Name
    minimum: Annotated[Optional[float], DATA] = None
    maximum: Annotated[Optional[float], DATA] = None
    mean: Annotated[Optional[float], DATA] = None
    non_finite: int = 0


class Watching(Event):
    """A function, layer or model was named in `record(watch=...)`."""

    name: Name


class Value(Event):
    """The value of a watched tensor."""

    name: Name
    summary: Summary
    # None once the value has been dropped for the memory budget.
    array: Annotated[Optional[np.ndarray], DATA] = None


class Raised(Event):
    """An exception left a call, or the block."""

    failure: Failure
    function: Annotated[Optional[str], PUBLIC] = None
    trace: Optional[int] = None
    left_block: bool = False


class Occasion(enum.Enum):
    """Why a call was saved beside the log."""

    NON_FINITE = "non-finite"
    RAISED = "raised"
    # XLA let an input through that an eager kernel refuses.
    TRIPPED = "tripped"
    FIRST = "first"
    # A replay found a fault in it.
    FINDING = "finding"
    # A whole step, for a comparison with another run. `trace` is then the id of its `KeptStep`.
    STEP = "step"


class SavedCall(Event):
    """A call, or a run-up, is whole on disk. Where it could not be saved, there is an obstacle in place of a file."""

    occasion: Occasion
    function: Name
    trace: int
    file: Name = ""
    size: int = 0
    sha256: Name = ""
    obstacle: Name = ""


class InternalError(Event):
    """A piece of tftrace's own work failed, and the program went on."""

    where: Name
    failure: Failure


class Unchecked(Event):
    """Something that the recording could not look at."""

    subject: Name
    reason: Name


class Dropped(Event):
    """Events or arrays that a budget had no room for."""

    what: Name
    count: int
    reason: Name


def dropped_totals(notices: Iterable[Dropped]) -> list[Dropped]:
    """Adds up what was dropped. A file tells of its losses as they grow, each time with those since the last."""
    counts: Counter[tuple[str, str]] = Counter()
    for notice in notices:
        counts[notice.what, notice.reason] += notice.count
    return [Dropped(what, count, reason) for (what, reason), count in counts.items()]


def is_per_step(event: Event) -> bool:
    """Whether an event comes with every step, so that a long run thins it."""
    return isinstance(event, (Call, Gradient, Raised, Seeded, Update, Value))


def saved_calls_in(events: Iterable[Event]) -> list[SavedCall]:
    """The saved calls, without the saved steps, which serve only a comparison with another run."""
    return [event for event in events if isinstance(event, SavedCall) and event.occasion is not Occasion.STEP]
