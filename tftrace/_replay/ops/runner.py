"""Runs the single ops of a replay, for eager code and for the interpreter alike, and keeps a log of them."""

import functools
import itertools
import math
import operator
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Callable, NamedTuple, Optional, Union

import numpy as np
import tensorflow as tf

from tftrace._compat import functions, internals, op_traits, python_calls, replaying, tensors
from tftrace._compat.aliases import Attrs, DType, Handle, NodeDef, Tensor, TensorKey
from tftrace._compat.op_traits import OP_SEED, SEED, Randomness
from tftrace._compat.replaying import OpCall
from tftrace._graphs import library
from tftrace._graphs.dataflow import Node
from tftrace._graphs.eager_program import EagerOp, parse
from tftrace._replay.arrays import EPSILON, sample_of
from tftrace._replay.limits import Deadline, Room, Stop, TooLong
from tftrace._replay.ops import datasets, kernels
from tftrace._replay.ops.draws import KernelDraw, Reseeding, SharedDraws, form_of
from tftrace._replay.ops.kernels import Noise
from tftrace._replay.ops.stand_ins import Feed, PrivateVariables, ZeroVariables
from tftrace._state.places import Spot, user_spot
from tftrace._witness.calls import Batch

_ALWAYS_WHOLE_BYTES = 64 << 10
# These are left out in every mode, and what they were given is compared in place of the table.
TABLE_WRITES = frozenset({"LookupTableInsertV2", "LookupTableRemoveV2"})
OUTSIDE_EFFECTS = TABLE_WRITES | frozenset(
    {"PrintV2", "WriteFile", "Save", "SaveV2", "SaveSlices", "MergeV2Checkpoints", "DatasetToTFRecord", "SaveDataset"}
    | {"CreateSummaryFileWriter", "FlushSummaryWriter", "CloseSummaryWriter", "WriteSummary", "WriteRawProtoSummary"}
    | {f"Write{kind}Summary" for kind in ("Scalar", "Histogram", "Image", "Audio", "Graph")}
)
# A variable's value after each write gets a key too. These are negative, so that no tensor has the same.
_version_keys = itertools.count(-1, -1)


@dataclass(eq=False)
class RanOp(Node):
    """An op in the log of a run, with the tensors that it took and gave."""

    attrs: Attrs = ()
    input_values: tuple[Tensor, ...] = ()
    output_values: tuple[Tensor, ...] = ()
    # None for an op of eager code.
    node: Optional[NodeDef] = None
    # False where a sample stands for one of its tensors.
    is_whole: bool = True


class LoggedValues:
    """Keeps the tensors for the log of one run.

    Once its room is full, a large tensor is logged as a sample of its values.
    """

    def __init__(self, room: Room) -> None:
        self._room = room
        self._bytes = 0
        self._logged: dict[TensorKey, Tensor] = {}

    def share(self, tensor: Tensor) -> None:
        """Logs, at no cost, a tensor whose memory is held anyway."""
        self._logged[tensors.key_of(tensor)] = tensor

    def of(self, given: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for tensor in given:
            if tensors.key_of(tensor) not in self._logged:
                self._logged[tensors.key_of(tensor)] = self._admit(tensor)
        return tuple(self._logged[tensors.key_of(tensor)] for tensor in given)

    def _admit(self, tensor: Tensor) -> Tensor:
        size = tensors.byte_size(tensor)
        if size > _ALWAYS_WHOLE_BYTES and self._bytes + size > self._room.for_log:
            self._room.was_short = True
            return _sample(tensor)
        self._bytes += size
        return tensor


def _sample(tensor: Tensor) -> Tensor:
    array = tensors.host_view(tensor)
    sample = sample_of(array).copy()
    if array.dtype.name in EPSILON and not np.isnan(sample).any():
        # The search for a first NaN or Inf must still find it.
        worst = [value for value in (array.min(), array.max()) if not np.isfinite(value)]
        sample[: len(worst)] = worst
    return tf.constant(sample, tensor.dtype)


def rerunnable(op: Node) -> Optional[EagerOp]:
    """Returns a logged op in a form that a tape can follow when it is run again.

    It returns None if it has state, or lacks a tensor.
    """
    return None if functions.is_stateful(op.type) else with_arguments(op)


def with_arguments(op: Node) -> Optional[EagerOp]:
    """Returns a logged op with its inputs and attributes by name.

    It returns None if the log lacks one of its tensors.
    """
    if isinstance(op, RanOp) and op.type != "Const" and op.is_whole:
        call = (None, None, op.type, op.input_values, op.attrs)
        op = parse((False, call, list(op.output_values), op.stack()), op.position)[-1]
    return op if isinstance(op, EagerOp) else None


class OpOrigin(NamedTuple):
    """Where an op comes from."""

    stack: Callable[[], list[Spot]] = list
    # For an op of a graph: its node, and the names of the nodes that lead to it through calls.
    node: Optional[NodeDef] = None
    path: tuple[str, ...] = ()
    function: str = ""


@dataclass(frozen=True)
class RunOptions:
    """How one run treats its ops."""

    # Keep every op with its values.
    log: bool = False
    noise: Optional[Noise] = None
    # The run follows a trace that failed.
    stands_in_for_variables: bool = False
    # The loops of a graph end after this many passes.
    most_passes: Optional[int] = None
    # The run is stopped at its first op after this long.
    most_seconds: float = math.inf
    # False for a run on other inputs than the recorded ones, which needs the true answers of its Python calls.
    plays_back: bool = True


class OpRunner:
    """Runs the ops of one run. It leaves out what would have an effect outside, and notes what the run did."""

    def __init__(
        self,
        feed: Feed,
        shared_draws: SharedDraws,
        options: RunOptions,
        variables: PrivateVariables,
        room: Room,
        deadline: Deadline,
    ) -> None:
        self.feed = feed
        self._shared_draws, self._noise = shared_draws, options.noise
        self._deadline = deadline
        self._zeros = ZeroVariables() if options.stands_in_for_variables else None
        self.variables = variables
        self._logged_values = LoggedValues(room)
        self.log: Optional[list[RanOp]] = [] if options.log else None
        self.count = 0
        # Of those, the ones that wrote, drew or read on, and so cannot be run a second time.
        self.lasting_ops = 0
        self.most_passes = options.most_passes
        # How many times a loop or a reduce was ended early.
        self.cuts = 0
        self._end = time.monotonic() + options.most_seconds
        self.types: set[str] = set()
        self.randomness: set[Randomness] = set()
        self.draws: list[Union[KernelDraw, Reseeding]] = []
        # Prints, summaries and writes to files and tables, which are skipped.
        self.effects: list[OpCall] = []
        self.failed: Optional[RanOp] = None
        # For each variable, the key that the log has for its latest value.
        self.versions: dict[TensorKey, TensorKey] = {}
        self._draw_counts: Counter[Hashable] = Counter()
        # Variables that a dataset's functions write. How far those have got depends on the dataset's threads.
        self.pipeline_variables: set[TensorKey] = set()
        self._writing_functions: set[str] = set()
        self._own_resources: set[TensorKey] = set()
        self._aliases: dict[TensorKey, Handle] = {}

    def run(self, op: OpCall, origin: OpOrigin) -> list[Tensor]:
        self._deadline.check()
        if time.monotonic() > self._end:
            raise TooLong("it takes too long")
        self.count += 1
        self.lasting_ops += _has_lasting_effect(op.type)
        self.types.add(op.type)
        if self._zeros is not None:
            op = op._replace(inputs=[self._zeros.initialised(tensor) for tensor in op.inputs])
        handles = [self._aliases.get(tensors.key_of(handle), handle) for handle in replaying.handles_in(op.inputs)]
        try:
            if handles or not _goes_straight_to_kernel(op.type):
                outputs = self._dispatch(op, handles, origin)
            else:
                outputs = self._compute(op)
        except tf.errors.OpError as error:
            kernels.stop_if_replays_own(error)
            self.failed = self._entry(op, [], origin)
            raise
        for output in replaying.handles_in(outputs):
            if op.type in ("Identity", internals.EAGER_CONST):
                self._aliases[tensors.key_of(output)] = handles[0]
            else:
                self._own_resources.add(tensors.key_of(output))
        if self.log is not None:
            self.note(op, outputs, origin, handles)
        return outputs

    def owns(self, handle: Handle) -> bool:
        """Says whether the resource was made in this run."""
        return tensors.key_of(handle) in self._own_resources

    def identity(self, tensor: Tensor) -> Tensor:
        return self.run(OpCall("Identity", [tensor], ("T", tensor.dtype.as_datatype_enum), 1), OpOrigin())[0]

    def note(self, op: OpCall, outputs: list[Tensor], origin: OpOrigin, handles: Sequence[Handle] = ()) -> None:
        """Adds an op to the log. It depends on the latest write of each variable that it takes."""
        if self.log is None:
            return
        keys = [tensors.key_of(handle) for handle in handles]
        if op.type == "ReadVariableOp" and keys[0] not in self.versions:
            self._logged_values.share(outputs[0])
        entry = self._entry(op, outputs, origin)
        entry.inputs += tuple(self.versions[key] for key in keys if key in self.versions)
        if not op_traits.only_reads(op.type):
            for key in keys:
                self.versions[key] = next(_version_keys)
                entry.outputs += (self.versions[key],)
        self.log.append(entry)

    def _entry(self, op: OpCall, outputs: list[Tensor], origin: OpOrigin) -> RanOp:
        given, made = self._logged_values.of(op.inputs), self._logged_values.of(outputs)
        return RanOp(
            type=op.type,
            inputs=tuple(map(tensors.key_of, op.inputs)),
            outputs=tuple(map(tensors.key_of, outputs)),
            stack=origin.stack,
            position=len(self.log or ()),
            attrs=op.attrs,
            input_values=given,
            output_values=made,
            is_whole=all(map(operator.is_, (*given, *made), (*op.inputs, *outputs))),
            node=origin.node,
        )

    def _dispatch(self, op: OpCall, handles: list[Handle], origin: OpOrigin) -> list[Tensor]:
        if op.type in OUTSIDE_EFFECTS or op.type in ("MakeIterator", "DeleteIterator"):
            self.effects.append(op)
            return []
        if op.type == "Print":
            return op.inputs[:1]
        if op.type == "MutexLock":
            # A lock lasts as long as its tensor, and a log of the ops would hold that for good.
            return internals.execute("OptionalNone", [], (), 1)
        if op.type == "ConsumeMutexLock":
            return []
        if op.type in library.ITERATOR_READS:
            return self.feed.read(op, handles[0], is_users=not self.owns(handles[0]))
        if op_traits.joins_devices(op.type):
            raise Stop("it needs its peers for a collective op")
        if op.type == "DatasetToSingleElement":
            return self._only_element(op)
        if op_traits.has_unknown_effect(op.type):
            raise Stop(f"its op {op.type} may have an effect that cannot be undone", spot=user_spot(origin.stack()))
        if handles and op.type not in ("Identity", internals.EAGER_CONST):
            private = iter(self._private_handles(op, handles))
            op = op._replace(inputs=[next(private) if t.dtype == tf.resource else t for t in op.inputs])
        randomness = op_traits.randomness_of(op)
        self.randomness.add(randomness)
        if randomness in (Randomness.KERNEL, Randomness.DATASET):
            self._note_draw(op, origin, randomness is Randomness.DATASET)
        if randomness is Randomness.KERNEL or op.type == "Timestamp":
            return self._shared_draws.draw(op, self._draw_counts)
        return self._compute(op)

    def _compute(self, op: OpCall) -> list[Tensor]:
        if self._noise and op.type not in python_calls.OPS:
            return self._noise.run(op.type, op.inputs, lambda given: kernels.execute(op._replace(inputs=given)))
        return kernels.execute(op)

    def elements_of(self, dataset: Tensor, dtypes: Sequence[DType]) -> Iterator[Batch]:
        return datasets.elements_of(dataset, dtypes, self._writing_functions)

    def _only_element(self, op: OpCall) -> list[Tensor]:
        elements = list(itertools.islice(self.elements_of(op.inputs[0], op.settings["output_types"]), 2))
        if len(elements) != 1:
            raise tf.errors.InvalidArgumentError(None, None, "The dataset does not have exactly one element.")
        return list(elements[0])

    def _private_handles(self, op: OpCall, handles: list[Handle]) -> list[Handle]:
        """Returns what the op is to get in place of the user's resources."""
        is_stage = "Dataset" in op.type
        writing = datasets.writing_functions(op) if is_stage else []
        self._writing_functions.update(writing)
        writes = bool(writing) if is_stage else not op_traits.only_reads(op.type)
        private = []
        for handle in handles:
            if self.owns(handle) or not writes:
                private.append(self.variables.for_reading(handle))
            elif tensors.variable_dtype(handle):
                private.append(self.variables.for_writing(handle))
                if is_stage:
                    self.pipeline_variables.add(tensors.key_of(handle))
            elif is_stage:
                private.append(handle)
            else:
                raise Stop(f"{op.type} changes a resource that cannot be put back")
        return private

    def _note_draw(self, op: OpCall, origin: OpOrigin, is_dataset: bool) -> None:
        given = op.named_inputs if is_dataset else op.settings
        if is_dataset and OP_SEED not in given:
            return
        seeds = int(given.get(SEED, 0)), int(given.get(OP_SEED, 0))
        form = op.type if is_dataset else form_of(op)
        self.draws.append(
            KernelDraw(op, seeds, form, origin.path or (op.type, seeds), tuple(origin.stack()), is_dataset)
        )


@functools.cache
def _has_lasting_effect(op_type: str) -> bool:
    return functions.is_stateful(op_type) and not op_traits.only_reads(op_type)


@functools.cache
def _goes_straight_to_kernel(op_type: str) -> bool:
    """Says whether an op of this type that takes no resource can go straight to its kernel, as nearly all can."""
    if functions.is_stateful(op_type) or op_type in OUTSIDE_EFFECTS or op_traits.has_unknown_effect(op_type):
        return False
    is_random = op_traits.randomness_of_type(op_type) is not Randomness.NONE
    return not is_random and not op_traits.joins_devices(op_type) and op_type != "DatasetToSingleElement"
