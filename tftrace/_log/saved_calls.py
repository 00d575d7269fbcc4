"""What a file of saved calls holds. `call_file.py` reads and writes it."""

import enum
from typing import Annotated, Optional, Union

from msgspec import Meta, Struct

from tftrace._log.events import Location, Source

# A count, or a place in one of the lists of `Contents` or among the blobs that follow it.
Index = Annotated[int, Meta(ge=0, le=2**53)]


class Dense(Struct, frozen=True, tag=True):
    """A tensor. Its blob has the numbers as they lie in memory, or a MessagePack list of its strings."""

    dtype: str
    shape: Annotated[tuple[Index, ...], Meta(max_length=32)]
    blob: Index


class Packed(Struct, frozen=True, tag=True):
    """A ragged or sparse element of a dataset. Its blob is a TensorProto."""

    blob: Index


class Variable(Struct, frozen=True, tag=True):
    """A variable, as it was before the first of the calls."""

    name: str
    value: Dense
    trainable: bool = False
    is_loss_scale: bool = False
    # In a whole step: what the log's events call it.
    key: Optional[int] = None


class Table(Struct, frozen=True, tag=True):
    """A lookup table."""

    keys: Dense
    values: Dense


class Opaque(Struct, frozen=True, tag=True):
    """An iterator, a summary writer or a dataset. A replay gives the graph an empty one."""

    is_resource: bool


Value = Union[Dense, Packed, Variable, Table, Opaque]


class TakenGradient(Struct, frozen=True):
    """A place in a function where a tape was asked for gradients."""

    sources: tuple[Source, ...]
    # How the function refers to the target, and then to the parts of each gradient that is not missing.
    tensors: tuple[tuple[str, ...], ...]


class Function(Struct, frozen=True):
    """One function of a graph. Its blob is a FunctionDef."""

    blob: Index
    # By the name of each node, the user's line that made it.
    lines: dict[str, Index]
    gradients: tuple[TakenGradient, ...]
    # In a whole step, for a node that a Keras layer made: its name, and the line that called it.
    layers: dict[str, str] = {}
    calls: dict[str, Index] = {}


class Graph(Struct, frozen=True):
    """One trace. The first function is the one that was called."""

    trace: int
    functions: Annotated[tuple[Function, ...], Meta(min_length=1)]
    # The name that a report gives each output, such as `output['loss']`.
    outputs: tuple[str, ...]
    scales_loss: bool
    # For a whole step: no size of a batch is written into its ops.
    takes_any_rows: bool = False
    # For a whole step: every variable has the value that it had then.
    is_as_it_was: bool = True


class Answer(Struct, frozen=True):
    """One run of the body of a `py_function` or a `numpy_function`."""

    token: str
    name: str
    inputs: tuple[Dense, ...]
    returned: Union[Dense, tuple[Dense, ...], None]
    gives_tensors: bool
    error: Optional[str]


class Call(Struct, frozen=True):
    """One call of a graph. Inputs and batches are places in `Contents.values`."""

    graph: Index
    step: Index
    inputs: tuple[Index, ...]
    # None where the call read from an iterator, and the batch did not come out.
    batches: Optional[tuple[tuple[Index, ...], ...]]
    answers: tuple[Answer, ...]
    # How many calls the trace had served before this one.
    number: Index = 0
    # What it returned, by the name of each output.
    result: Optional[dict[str, Dense]] = None
    # The type of the error that it raised.
    raised: Optional[str] = None


class Form(enum.Enum):
    """How the calls of a file belong together."""

    # Each starts from the saved variables.
    SINGLE = "single"
    # The same, for a call that was kept for a NaN or Inf.
    NON_FINITE = "non-finite"
    # Each starts from the variables that the one before it left.
    RUN_UP = "run-up"
    # One call, whose first function holds the eager ops of a whole step.
    STEP = "step"


class Compilers(Struct, frozen=True):
    """The settings of the process that change what a graph computes."""

    auto_clustering: bool = False
    tensor_float_32: bool = True
    # The options of Grappler that the program has set.
    grappler: dict[str, Union[bool, int]] = {}
    # The type of device that ops ran on by default, and whether its products of floats kept only 10 bits.
    device: Annotated[str, Meta(pattern=r"^\w{0,16}$")] = ""
    multiplied_coarsely: bool = False


class Contents(Struct, frozen=True):
    """Everything in a file but its blobs."""

    form: Form
    compilers: Compilers
    lines: tuple[Location, ...]
    graphs: tuple[Graph, ...]
    values: tuple[Value, ...]
    calls: Annotated[tuple[Call, ...], Meta(min_length=1)]
    # For a run-up: the step at which the recording met a NaN or Inf.
    non_finite_step: Index = 0
