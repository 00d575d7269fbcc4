"""Names for the types of TensorFlow and Keras that tftrace handles."""

from collections.abc import Sequence
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, function_pb2, node_def_pb2, op_def_pb2
from tensorflow.core.function.polymorphism import function_type
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.data.ops import structured_function
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    concrete_function,
    polymorphic_function,
    tracing_compilation,
)
from tensorflow.python.framework import func_graph

Tensor = tf.Tensor
# A tensor of dtype resource, which stands for a variable, a table or an iterator.
Handle = tf.Tensor
# What `tensors.key_of` gives.
TensorKey = int
Variable = tf.Variable
DType = tf.DType
TensorSpec = tf.TensorSpec
Operation = tf.Operation
Dataset = tf.data.Dataset
DatasetIterator = tf.data.Iterator
EagerContext = context.Context

Function = polymorphic_function.Function
ConcreteFunction = concrete_function.ConcreteFunction
AtomicFunction = atomic_function.AtomicFunction
FuncGraph = func_graph.FuncGraph
# The types of a trace's parameters, and the type of one of them.
Signature = function_type.FunctionType
TraceType = tf.types.experimental.TraceType
TracingOptions = tracing_compilation.TracingOptions
# How tf.data holds the function of a `map` or a `filter`.
DatasetFunction = structured_function.StructuredFunctionWrapper

FunctionDef = function_pb2.FunctionDef
NodeDef = node_def_pb2.NodeDef
AttrValue = attr_value_pb2.AttrValue
# The attribute by which a node names a function.
FunctionRef = attr_value_pb2.NameAttrList
OpDef = op_def_pb2.OpDef
ArgDef = op_def_pb2.OpDef.ArgDef
ConfigProto = config_pb2.ConfigProto

# An op's attributes as eager execution takes them: name, value, name, value.
Attrs = tuple[Any, ...]
# Tensors and Python values in any nesting of lists, tuples and dicts, as `tf.nest` takes them.
Nest = Any
# The positional and keyword arguments of a call.
Arguments = tuple[tuple[Nest, ...], dict[str, Nest]]


class Layer(Protocol):
    """A layer or a model of any Keras. tftrace never imports Keras, so it names only what it uses."""

    name: str
    weights: Sequence[tf.Variable]
    trainable_weights: Sequence[tf.Variable]

    def _flatten_layers(self) -> Sequence["Layer"]: ...


class Optimizer(Protocol):
    """An optimizer of any Keras or of TensorFlow 1. `keras.py` reads its attributes without running its code."""

    def apply_gradients(self, grads_and_vars: Nest) -> object: ...
