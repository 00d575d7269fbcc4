"""Defines the events that every recording keeps, so that its training can later be compared with another."""

from typing import Annotated, Optional

import numpy as np
from msgspec import Struct, field

from tftrace._log.events import Event, Location, Shape
from tftrace._log.marks import DATA, PUBLIC, WEIGHTS, WORDS_STAY, Name, Names


class VariableInfo(Struct, frozen=True):
    """Describes a variable of a forward pass. `key` names it in the other events of the same log."""

    key: int
    name: Name
    shape: tuple[int, ...]
    layer: Name = ""
    # Written by the forward pass and not by an optimizer, as a moving mean is.
    is_state: bool = False
    created_at: Optional[Location] = None
    frozen_at: Optional[Location] = None


class LayerCall(Struct, frozen=True):
    """Describes a layer that ran in a forward pass, with the training flag that it had."""

    name: Name
    class_name: Name
    training: bool
    # What the flag switches on: "draws", "statistics", "unknown" in the user's own layer, or nothing.
    mode: Name = ""
    settings: Annotated[dict[str, str], DATA, WEIGHTS, WORDS_STAY] = {}
    # The call that decided the flag, and whether it gave one.
    called_at: Optional[Location] = None
    flag_given: bool = False
    created_at: Optional[Location] = None
    frozen_at: Optional[Location] = None
    # The class is not one of Keras's own, whatever it is called.
    user_defined: bool = False
    # Its `call` has a parameter for a mask; a mask came with its inputs; its output carries one.
    takes_mask: bool = False
    gets_mask: bool = False
    gives_mask: bool = False
    # For a layer that takes a mask and gets none: the line that made its input.
    input_made_at: Optional[Location] = None
    # It looks its inputs up in a table, as a vocabulary is.
    has_table: bool = False
    # It only calls other layers, as a model does.
    is_model: bool = False
    # How many layers it was called inside.
    depth: int = 0
    # For a layer of the user's that was rebuilt from its config: its `get_config`.
    configured_at: Optional[Location] = None
    # The version of the Keras that it is built on.
    keras: Name = ""


class LossOp(Struct, frozen=True):
    """Describes an op between the predictions and the target of a gradient."""

    type: Name
    input_shapes: tuple[Shape, ...]
    shape: Shape
    location: Optional[Location] = None


class Term(Struct, frozen=True):
    """Describes a summand of the loss, with the variables that it depends on."""

    variables: tuple[int, ...]
    location: Optional[Location] = None


class Draw(Struct, frozen=True):
    """Describes a random op that the target of a gradient depends on."""

    op: Name
    feeds: Name  # inputs, model or loss
    location: Optional[Location] = None


class ForwardPass(Event):
    """Says how the target of a gradient site is computed, from here on."""

    site: int
    variables: tuple[VariableInfo, ...]
    # The key of each of the site's sources; None where it is no variable.
    source_keys: tuple[Optional[int], ...]
    layers: tuple[LayerCall, ...] = ()
    loss_ops: tuple[LossOp, ...] = ()
    # The terms that do not compare predictions with labels.
    penalties: tuple[Term, ...] = ()
    draws: tuple[Draw, ...] = ()
    # The loss reads the Keras mask of the predictions.
    masks_loss: bool = False
    # The loss has a place that may be a mistake, which a replay has to test.
    has_doubtful_loss: bool = False
    # Only in logs of format 2.
    terms: tuple[Term, ...] = ()


class Column(Struct, frozen=True):
    """Describes one tensor of a batch."""

    # An input of the model, or else something that only the loss reads.
    is_input: bool
    shape: tuple[int, ...]
    # Two numbers for each row; see `sketches.of_rows`.
    rows: Annotated[Optional[np.ndarray], DATA] = None
    # Minimum, maximum and root mean square.
    extent: Annotated[Optional[np.ndarray], DATA] = None
    # For a quantized tensor, the distance between two values that it can take.
    step: Annotated[float, DATA, WEIGHTS] = 0.0
    # The key of a dict, or the name of a model's input.
    name: Annotated[str, DATA] = ""
    # It holds whole numbers, flags or text, which are compared exactly.
    is_exact: bool = False
    # The rest is kept only for inference and for the first steps. This is each short row as it is. For a long row it
    # is a checksum if that is exact, and otherwise a summary of the row after `sketches.evened`, with its unit.
    values: Annotated[Optional[np.ndarray], DATA] = None
    units: Annotated[Optional[np.ndarray], DATA] = None
    # For each long row: the place of its largest value, and the mean of each channel.
    top: Annotated[Optional[np.ndarray], DATA] = None
    channels: Annotated[Optional[np.ndarray], DATA] = None


class Batch(Event):
    """Says what the next gradient of a site was computed from."""

    site: int
    columns: tuple[Column, ...]
    # Fingerprints, in the order of the forward pass.
    layer_outputs: Annotated[dict[str, np.ndarray], DATA, WEIGHTS] = field(default_factory=dict)
    predictions: Annotated[tuple[np.ndarray, ...], DATA, WEIGHTS] = ()


class Assignment(Struct, frozen=True):
    """Describes a line that gave variables new values, outside any optimizer and forward pass."""

    variables: tuple[int, ...]
    location: Location
    # Each is a single number, as a rate or a count is.
    are_scalars: bool = False


class Weights(Event):
    """Holds sketches of variables by key, between two steps."""

    sketches: Annotated[dict[int, np.ndarray], WEIGHTS] = field(default_factory=dict)
    # Since the last sample, the latest for each variable.
    assignments: tuple[Assignment, ...] = ()


class KeptStep(Event):
    """The step of the next gradient, or the first call of an inference, is kept whole, if it fits."""

    id: int
    inference: Optional[int] = None


class Fit(Event):
    """Describes a call of `fit`, with those of its arguments and of `compile`'s that steer the training."""

    arguments: Annotated[dict[str, str], PUBLIC]
    location: Optional[Location] = None
    compiled_at: Optional[Location] = None
    # The lines at which the user's generator or dataset class hands over a batch.
    batches_from: tuple[Location, ...] = ()
    is_eager: bool = False


class Stage(Struct, frozen=True):
    """Describes a stage of a tf.data pipeline, with the size of its batches or its buffer."""

    name: Name
    size: Optional[int] = None
    draws: bool = False
    location: Optional[Location] = None


class Pipeline(Event):
    """Lists the stages of a tf.data pipeline that the user built, last first."""

    stages: tuple[Stage, ...]


class Hints(Event):
    """Holds lines that no hook sees, by topic. They never decide a cause.

    "data" has the statements that made a batch, and "callers" the user's lines on the stack.
    """

    lines: Annotated[dict[str, tuple[Location, ...]], PUBLIC]


class Saved(Event):
    """A model, its weights or a checkpoint was written to a file."""

    location: Optional[Location] = None
    is_checkpoint: bool = False
    # The variables that the saved layers train and the file does not hold, and the line that made the first.
    left_out: Names = ()
    left_out_at: Optional[Location] = None


class Restored(Event):
    """A model, its weights or a checkpoint was read from a file."""

    location: Optional[Location] = None


class HeldVariable(Struct, frozen=True):
    """Describes a variable that is no weight, and yet carries a training on from step to step."""

    key: int
    is_scalar: bool
    summary: Annotated[Optional[np.ndarray], WEIGHTS] = None


class TrainingState(Event):
    """Holds the variables that are no weights, before a first step or one after a save, a restore or an epoch."""

    # The id of the optimizer that they belong to. None for the states of random streams.
    optimizer: Optional[int]
    variables: tuple[HeldVariable, ...]
