"""Names for the types of TensorFlow and Keras that tftrace handles."""

from typing import Any

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, function_pb2, node_def_pb2
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.data.ops import structured_function
from tensorflow.python.eager.polymorphic_function import atomic_function, concrete_function, polymorphic_function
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

Function = polymorphic_function.Function
ConcreteFunction = concrete_function.ConcreteFunction
AtomicFunction = atomic_function.AtomicFunction
FuncGraph = func_graph.FuncGraph
# How tf.data holds the function of a `map` or a `filter`.
DatasetFunction = structured_function.StructuredFunctionWrapper

FunctionDef = function_pb2.FunctionDef
NodeDef = node_def_pb2.NodeDef
AttrValue = attr_value_pb2.AttrValue
ConfigProto = config_pb2.ConfigProto

# An op's attributes as eager execution takes them: name, value, name, value.
Attrs = tuple[Any, ...]
# Tensors and Python values in any nesting of lists, tuples and dicts, as `tf.nest` takes them.
Nest = Any
# The positional and keyword arguments of a call.
Arguments = tuple[tuple[Nest, ...], dict[str, Nest]]
