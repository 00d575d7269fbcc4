"""Defines the events that a recording keeps of evaluation and prediction, so that they can be compared."""

import enum
from typing import Annotated, Optional

import numpy as np
from msgspec import Struct, field

from tftrace._log.comparison import Assignment, Column, LayerCall, VariableInfo
from tftrace._log.events import Event, Location
from tftrace._log.marks import DATA, PUBLIC, WEIGHTS, WORDS_STAY, Name, Names

# The subject of an `Unchecked` event about inferences that were not kept.
LEFT_OUT = "repeated evaluation or prediction"


class Way(enum.Enum):
    """Says how a model was run."""

    PREDICT = "predict"
    EVALUATE = "evaluate"
    EAGER = "eager call"
    FUNCTION = "tf.function"
    SAVED_MODEL = "SavedModel"
    LITE = "TFLite model"


class Inference(Event):
    """One model begins to run on some batches without being trained. It is described as it is before the first."""

    id: int
    way: Way
    name: Name
    # Equal for one model, however it is run.
    model: int
    # The user's lines that led here, innermost first.
    callers: tuple[Location, ...] = ()
    variables: tuple[VariableInfo, ...] = ()
    sketches: Annotated[dict[int, np.ndarray], WEIGHTS] = field(default_factory=dict)
    # The root mean square of each variable, which a converter's transposing leaves as it is.
    sizes: Annotated[dict[int, float], WEIGHTS] = field(default_factory=dict)
    # The relative size of the last bit that its arithmetic keeps.
    precision: Annotated[float, PUBLIC] = 2.0**-23
    # What `predict` or `evaluate` was given: "arrays", a "dataset" or a "generator".
    feed: Name = ""
    # The model had no weights until this call.
    builds: bool = False
    # The scopes of a graph whose ops draw random numbers or update moving statistics.
    drawing: Names = ()
    updating: Names = ()
    # The lines that last assigned its variables.
    assignments: tuple[Assignment, ...] = ()
    # How many inferences from the same line were left out just before this one.
    skipped: int = 0
    # A TFLite model has variable tensors, whose values last from one call to the next.
    keeps_state: bool = False


class Grid(Struct, frozen=True):
    """Describes the values that a quantized tensor can take."""

    step: Annotated[float, DATA, WEIGHTS]
    low: Annotated[float, DATA, WEIGHTS]
    high: Annotated[float, DATA, WEIGHTS]
    # The share of its values that lay beyond an end, as far as that can be told from values that sit on one.
    clipped: Annotated[float, DATA, WEIGHTS] = 0.0


class Constant(Struct, frozen=True):
    """Describes weights that a converter has written into an op."""

    size: int
    root_mean_square: Annotated[float, WEIGHTS]


class Role(enum.Enum):
    """Says where a tensor stands in its model."""

    INPUT = "input"
    INNER = "inner"
    OUTPUT = "output"
    # Computed from an eager call's output, after that call had returned.
    LATER = "later"


class Activation(Struct, frozen=True):
    """Holds the first rows of a tensor inside a model."""

    name: Name
    # How many values each row has.
    width: int
    # For each row: its minimum, its maximum, and then its sketch. See `sketches.of_activation`.
    rows: Annotated[Optional[np.ndarray], DATA, WEIGHTS] = None
    # The earlier activations of its batch that it was computed from.
    after: tuple[int, ...] = ()
    role: Role = Role.INNER
    # Its place among the batch's layers, if it is the output of one.
    layer: Optional[int] = None
    grid: Optional[Grid] = None
    # Its op is a softmax, a sigmoid or the like, whose error follows the absolute error of its input.
    is_bounded: bool = False
    constants: tuple[Constant, ...] = ()
    # The relative error that rounding the weights of its op brings.
    weight_noise: Annotated[float, WEIGHTS] = 0.0
    # For a dynamic-range kernel: the error that rounding both its inputs and its weights brings, on these rows.
    rounding_noise: Annotated[float, DATA, WEIGHTS] = 0.0
    # For batch normalization: how far the moving statistics put its output from where the batch's own would, in
    # standard deviations.
    statistics_gap: Annotated[Optional[float], DATA, WEIGHTS] = None
    # For a quantized op with a kernel: the absolute error of its result over that of its input.
    kernel_gain: Annotated[float, WEIGHTS] = 0.0


class InferenceBatch(Event):
    """Describes one call of an inference. Only the first few have activations, and only the very first has layers."""

    inference: int
    # The model's inputs, and then what only a loss or a metric reads.
    columns: tuple[Column, ...]
    outputs: tuple[Column, ...] = ()
    # The inputs that have no rows, such as a temperature.
    scalars: Annotated[tuple[float, ...], DATA] = ()
    layers: tuple[LayerCall, ...] = ()
    activations: tuple[Activation, ...] = ()
    # No later call of this inference is kept.
    is_last_kept: bool = False


class LaterOp(Event):
    """An eager op took the output of the latest batch of an inference, or the result of an earlier such op."""

    inference: int
    activation: Activation


class Reading(Struct, frozen=True):
    """Holds the value of a loss or a metric, as the program got it."""

    name: Name
    value: Annotated[float, PUBLIC]
    class_name: Name = ""
    settings: Annotated[dict[str, str], DATA, WORDS_STAY] = {}
    # The total weight of what it has averaged since it was last reset.
    weight: Annotated[Optional[float], DATA] = None
    created_at: Optional[Location] = None
    # The line that last gave the metric values, where eager code did that.
    fed_at: Optional[Location] = None


class Reported(Event):
    """An epoch or an evaluation ended with these numbers, or the program asked a metric for its result."""

    readings: tuple[Reading, ...]
    location: Optional[Location] = None
    compiled_at: Optional[Location] = None
    # Set for an evaluation. It is -1 where that was not sampled.
    inference: Optional[int] = None
    # Set where the program read a metric: equal for one object.
    metric: Optional[int] = None
    # The order of the next event at the time, as the latest of several readings is emitted only afterwards.
    read_at: int = 0
