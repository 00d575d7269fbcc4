"""Runs a private copy of the real graph, through Grappler or XLA, with no taps."""

from typing import Any

import tensorflow as tf

from tftrace._compat import functions, internals, pipelines, tensors
from tftrace._graphs import library
from tftrace._graphs.library import Library, Registered
from tftrace._replay.interpreter import NodeId, is_unrepeatable
from tftrace._replay.op_runner import OUTSIDE_EFFECTS
from tftrace._replay.stops import Stop

# In the order in which they most often change results.
PASSES = (
    "arithmetic_optimization",
    "remapping",
    "constant_folding",
    "common_subgraph_elimination",
    "dependency_optimization",
    "layout_optimizer",
    "shape_optimization",
    "loop_optimization",
    "function_optimization",
    "implementation_selector",
    "debug_stripper",
    "auto_mixed_precision",
    "auto_mixed_precision_onednn_bfloat16",
)
EVERY_PASS = "disable_meta_optimizer"


def config_without(passes: tuple[str, ...]) -> Any:
    config = internals.session_config()
    options = config.graph_options.rewrite_options
    for name in passes:
        setattr(options, name, True if name == EVERY_PASS else options.OFF)
    return config


class CompiledCopy:
    """Random draws and Python calls are replaced by `pins`, and prints and file writes are left out."""

    def __init__(self, source: Library, pins: dict[NodeId, list[Any]], xla: bool = True) -> None:
        copies = {name: library.copy_of(source.definition(name)) for name in source.names()}
        for name, definition in copies.items():
            self._neutralise(name, definition, pins)
            for holder in (definition, *definition.node_def) if not xla else ():
                for attr in (functions.XLA_ATTR, "_XlaCompile", "_XlaScope", "_noinline"):
                    holder.attr.pop(attr, None)
            # Copies must not pass for the forward or backward half of another function.
            for attr in ("api_implements", "api_preferred_device"):
                definition.attr.pop(attr, None)
            for node in definition.node_def:
                for callee in library.callee_refs(node):
                    callee.name = copies[callee.name].signature.name
        self._root = copies[source.root]
        self._registered = Registered(list(copies.values()))

    @staticmethod
    def _neutralise(name: str, definition: Any, pins: dict[NodeId, list[Any]]) -> None:
        renamed: dict[str, str] = {}
        for node in list(definition.node_def):
            if node.op in ("MakeIterator", "ReduceDataset"):
                raise Stop("it loops over a dataset, which a compiled copy would have to read")
            if node.op in OUTSIDE_EFFECTS or node.op == "Print":
                renamed.update(zip(library.output_names(node), node.input))
            elif is_unrepeatable(node) and (name, node.name) in pins:
                for index, (old, value) in enumerate(zip(library.output_names(node), pins[name, node.name])):
                    constant = definition.node_def.add(name=f"{node.name}/pinned_{index}", op="Const")
                    constant.attr["dtype"].type = value.dtype.as_datatype_enum
                    constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(tensors.host_view(value), value.dtype))
                    renamed[old] = f"{constant.name}:output:0"
            else:
                continue
            node.op = "NoOp"
            node.input[:] = [given for given in node.input if given.startswith("^")]
            node.ClearField("attr")
            node.ClearField("experimental_type")
        for node in definition.node_def if renamed else ():
            node.input[:] = [renamed.get(given, given) for given in node.input]
        for output, given in list(definition.ret.items()):
            definition.ret[output] = renamed.get(given, given)

    def run(self, inputs: list[Any], served: dict[int, list[list[Any]]], ends: bool, config: Any = None) -> list[Any]:
        """`served` holds, for each of the user's iterators, the batches that a private one gives instead."""
        private = {key: pipelines.private_iterator(batches, not ends) for key, batches in served.items()}
        swapped = [private.get(tensors.key_of(tensor)) for tensor in inputs]
        given = [tensor if own is None else pipelines.iterator_parts(own)[0] for tensor, own in zip(inputs, swapped)]
        signature = self._root.signature
        return internals.execute(signature.name, given, internals.call_attrs(config), len(signature.output_arg)) or []
