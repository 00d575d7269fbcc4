"""Runs the single ops of a replay, for eager code and for the interpreter alike."""

import itertools
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Callable, Optional

import tensorflow as tf

from tftrace._compat import internals, tensors
from tftrace._graphs import library
from tftrace._graphs.dataflow import Node
from tftrace._replay.noise import Noise
from tftrace._replay.stops import Stop
from tftrace._state.places import Spot

OUTSIDE_EFFECTS = frozenset(
    {"PrintV2", "WriteFile", "Save", "SaveV2", "SaveSlices", "MergeV2Checkpoints", "DatasetToTFRecord", "SaveDataset"}
    | {"CreateSummaryFileWriter", "FlushSummaryWriter", "CloseSummaryWriter", "WriteSummary", "WriteRawProtoSummary"}
    | {f"Write{kind}Summary" for kind in ("Scalar", "Histogram", "Image", "Audio", "Graph")}
)
PYTHON_CALLS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_READ_ONLY = ("Identity", "ReadVariableOp", "ResourceGather", "VariableShape", "VarIsInitializedOp", "LookupTableFind")
_READ_ONLY += ("LookupTableSize", "LookupTableExport", "_EagerConst", "DisableCopyOnRead")  # type: ignore[assignment]
_READS_DATASET = ("ReduceDataset", "DatasetToSingleElement")
_version_keys = itertools.count(-1, -1)


@dataclass(eq=False)
class RanOp(Node):
    attrs: tuple[Any, ...] = ()
    input_values: tuple[Any, ...] = ()
    output_values: tuple[Any, ...] = ()
    # Where the op came from a graph: its NodeDef.
    node: Any = None


@dataclass(frozen=True)
class Draw:
    """One run of a stateful random op."""

    type: str
    seeds: tuple[int, int]
    shape: Any
    # Draws with the same kernel advance one stream: eagerly that is decided by the seeds, in a graph by the node.
    kernel: Any
    stack: tuple[Spot, ...]


@dataclass
class Feed:
    """The batches that a call took from iterators, in order."""

    # An empty batch is the end of a dataset. Where there is none, the batches repeat.
    batches: list[list[Any]] = field(default_factory=list)

    @property
    def ends(self) -> bool:
        return any(not batch for batch in self.batches)


@dataclass
class Variables:
    """The value of each variable before a replay first wrote it."""

    saved: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    def save(self, handle: Any, dtype: Any) -> None:
        if tensors.key_of(handle) not in self.saved:
            self.saved[tensors.key_of(handle)] = handle, tensors.read(handle, dtype)

    def restore(self) -> None:
        for handle, value in reversed(self.saved.values()):
            tensors.assign(handle, value)


class OpRunner:
    def __init__(self, feed: Feed, shared_draws: dict[Any, list[Any]], check: Callable[[], None]) -> None:
        self._feed, self._shared_draws, self._check = feed, shared_draws, check
        self.variables = Variables()
        self.log: Optional[list[RanOp]] = None
        self.noise: Optional[Noise] = None
        self.count = 0
        self.types: set[str] = set()
        # Each Draw, and between them the line of each `set_seed`.
        self.draws: list[Any] = []
        self.around_python: Callable[[Callable[[], Any]], Any] = lambda work: work()
        # The inputs of prints, summaries and file writes, which are skipped.
        self.effects: list[tuple[str, list[Any]]] = []
        self.served: dict[int, list[list[Any]]] = {}
        self.failed: Optional[RanOp] = None
        # The latest write of each variable, as a key in the log.
        self.versions: dict[int, int] = {}
        # Set for a trace that failed: the variables that it created never got their values.
        self.stand_ins: Optional[dict[int, Any]] = None
        self._draw_counts: Counter[Any] = Counter()
        self._own_resources: set[int] = set()
        self._aliases: dict[int, Any] = {}
        self._fed = 0

    def run(
        self,
        op_type: str,
        inputs: list[Any],
        attrs: tuple[Any, ...],
        count: int,
        stack: Callable[[], list[Spot]],
        node: Any = None,
        kernel: Any = None,
    ) -> list[Any]:
        self._check()
        self.count += 1
        self.types.add(op_type)
        if self.stand_ins is not None:
            inputs = [self._initialised(t) if t.dtype == tf.resource else t for t in inputs]
        handles = [self._aliases.get(tensors.key_of(t), t) for t in inputs if t.dtype == tf.resource]
        try:
            outputs = self._dispatch(op_type, inputs, handles, attrs, count, stack, kernel)
        except tf.errors.OpError:
            self.failed = self._entry(op_type, inputs, [], attrs, stack, node)
            raise
        for output in outputs:
            if output.dtype == tf.resource:
                self._adopt(output, handles[0] if op_type in ("Identity", "_EagerConst") else None)
        self.note(op_type, inputs, outputs, attrs, stack, node, handles)
        return outputs

    def identity(self, tensor: Any) -> Any:
        return self.run("Identity", [tensor], ("T", tensor.dtype.as_datatype_enum), 1, list)[0]

    def note(
        self, op_type: str, inputs: Any, outputs: Any, attrs: Any, stack: Any, node: Any, handles: Any = ()
    ) -> None:
        if self.log is None:
            return
        entry = self._entry(op_type, inputs, outputs, attrs, stack, node)
        keys = [tensors.key_of(handle) for handle in handles]
        entry.inputs += tuple(self.versions[key] for key in keys if key in self.versions)
        for key in keys if not op_type.startswith(_READ_ONLY) else ():
            self.versions[key] = next(_version_keys)
            entry.outputs += (self.versions[key],)
        self.log.append(entry)

    def _entry(self, op_type: str, inputs: Any, outputs: Any, attrs: Any, stack: Any, node: Any) -> RanOp:
        keys = tuple(map(tensors.key_of, inputs)), tuple(map(tensors.key_of, outputs))
        position = len(self.log or ())
        return RanOp(op_type, *keys, stack, (), (), True, position, attrs, tuple(inputs), tuple(outputs), node)

    def _initialised(self, handle: Any) -> Any:
        assert self.stand_ins is not None
        key, dtype = tensors.key_of(handle), tensors.variable_dtype(handle)
        if key not in self.stand_ins and dtype and not internals.execute("VarIsInitializedOp", [handle], (), 1)[0]:
            self.stand_ins[key] = tf.Variable(tf.zeros(tensors.variable_shape(handle), dtype))
        return self.stand_ins[key].handle if key in self.stand_ins else handle

    def _adopt(self, handle: Any, original: Optional[Any]) -> None:
        if original is None:
            self._own_resources.add(tensors.key_of(handle))
        else:
            self._aliases[tensors.key_of(handle)] = original

    def _dispatch(
        self, op_type: str, inputs: list[Any], handles: list[Any], attrs: Any, count: int, stack: Any, kernel: Any
    ) -> list[Any]:
        if op_type in OUTSIDE_EFFECTS or op_type in ("MakeIterator", "DeleteIterator"):
            self.effects.append((op_type, inputs))
            return []
        if op_type == "Print":
            return inputs[:1]
        if op_type in library.ITERATOR_READS:
            return self._next_batch(op_type, handles[0], attrs)
        if op_type.startswith(("Collective", "Nccl")):
            raise Stop("it needs its peers for a collective op")
        if op_type in _READS_DATASET:
            raise Stop(f"{op_type} would read through a dataset, which can change its order or run its source")
        makes_dataset = "Dataset" in op_type
        if "Shuffle" in op_type and makes_dataset and len(inputs) > 3:
            self.draws.append(Draw("Shuffle", (int(inputs[2]), int(inputs[3])), None, kernel, tuple(stack())))
        if not op_type.startswith(_READ_ONLY) and not makes_dataset:
            for handle in handles:
                self._before_write(op_type, handle)
        if "seed2" in attrs[::2] or op_type == "Timestamp":
            return self._draw(op_type, inputs, attrs, count, stack, kernel)
        if op_type in PYTHON_CALLS:
            return self.around_python(lambda: internals.execute(op_type, inputs, attrs, count)) or []
        if self.noise:
            return self.noise.run(op_type, inputs, lambda given: internals.execute(op_type, given, attrs, count) or [])
        return internals.execute(op_type, inputs, attrs, count) or []

    def _before_write(self, op_type: str, handle: Any) -> None:
        if tensors.key_of(handle) in self._own_resources:
            return
        dtype = tensors.variable_dtype(handle)
        if dtype is None:
            raise Stop(f"{op_type} changes a resource that cannot be put back")
        self.variables.save(handle, dtype)

    def take_batch(self, dtypes: list[Any]) -> list[Any]:
        feed = self._feed
        if not feed.batches:
            raise Stop("it reads from an iterator, and the batch was not kept")
        batch = [] if self._fed >= len(feed.batches) and feed.ends else feed.batches[self._fed % len(feed.batches)]
        self._fed += 1
        if batch and [tensor.dtype for tensor in batch] != list(map(tf.as_dtype, dtypes)):
            raise Stop("it reads from its iterators in another order than the graph did")
        return batch

    def _next_batch(self, op_type: str, handle: Any, attrs: Any) -> list[Any]:
        settings = dict(zip(attrs[::2], attrs[1::2]))
        batch = self.take_batch(settings["output_types"])
        if batch and tensors.key_of(handle) not in self._own_resources:
            self.served.setdefault(tensors.key_of(handle), []).append(batch)
        if op_type.endswith("Optional"):
            if not batch:
                return internals.execute("OptionalNone", [], (), 1)
            return internals.execute("OptionalFromValue", batch, ("Toutput_types", settings["output_types"]), 1)
        if not batch:
            raise tf.errors.OutOfRangeError(None, None, "End of sequence")
        return batch

    def _draw(self, op_type: str, inputs: list[Any], attrs: Any, count: int, stack: Any, kernel: Any) -> list[Any]:
        """Both modes get the same numbers, from kernels that the user's program does not share."""
        settings = dict(zip(attrs[::2], attrs[1::2]))
        seeds = settings.get("seed", 0), settings.get("seed2", 0)
        # Integer inputs are shapes and bounds. Other inputs are data, which may differ by rounding.
        sizes = tuple(str(tensors.host_view(t)) if t.dtype.is_integer else str(t.shape) for t in inputs)
        kind = (op_type, sizes, str(tf.as_dtype(settings["dtype"])) if "dtype" in settings else "")
        key = (kind, self._draw_counts[kind])
        self._draw_counts[kind] += 1
        if "seed2" in settings:
            self.draws.append(Draw(op_type, seeds, sizes, kernel or (op_type, seeds), tuple(stack())))
            settings.update(seed=0x7F7ACE, seed2=zlib.crc32(repr(key).encode()))
        if key not in self._shared_draws:
            private = tuple(part for pair in settings.items() for part in pair)
            self._shared_draws[key] = internals.execute(op_type, inputs, private, count)
        return [_fresh(tensor) for tensor in self._shared_draws[key]]


def _fresh(tensor: Any) -> Any:
    """The same values under a new key."""
    return internals.execute("Identity", [tensor], ("T", tensor.dtype.as_datatype_enum), 1)[0]
