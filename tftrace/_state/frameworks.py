"""The private names by which the state of Keras, TensorFlow and absl is recognised, all in one place.

`_compat` builds on this package, so they cannot live there. Each is only looked for: one that is gone costs a guard
or a name in a report, and raises nothing.
"""

# Keras keeps these for its own bookkeeping, and changes them as it runs.
KERAS_BOOKKEEPING = {"built", "name", "stop_training", "stop_evaluating", "stop_predicting", "history", "compiled"}
KERAS_TRAINABLE = "_trainable"
# Settings that Keras holds under a private name, with the name that users know.
KERAS_PRIVATE_SETTINGS = {KERAS_TRAINABLE: "trainable", "_learning_rate": "learning_rate"}
# Keras calls these methods of a layer itself, while tracing or saving.
KERAS_LAYER_METHODS = ("call", "build", "get_config")
# The proxies that tf.Module and Keras 2 put around containers.
CONTAINER_PROXIES = ("_DictWrapper", "_TupleWrapper")
# Theirs for lists is a subclass of list that stays empty, and keeps its items in an attribute.
LIST_PROXY, LIST_PROXY_ITEMS = "ListWrapper", "_storage"
# The class of Keras 2 that keeps one value for eager code and one for each graph, and the attribute that holds them.
CONTEXT_CACHE, CONTEXT_CACHE_VALUES = "ContextValueCache", "data"
REPLICA_THREAD = "_MirroredReplicaThread"
# Part of the name of the class that `as_numpy_iterator` returns.
NUMPY_ITERATOR = "NumpyIterator"
# The modules whose functions `info`, `error` and so on write to a log.
LOGGING_MODULES = ("logging", "absl.logging", "tensorflow.python.platform.tf_logging")
# Where absl keeps the values of flags.
FLAG_HOLDER, FLAG_HOLDER_VALUES, FLAG_HOLDER_NAME = "FlagHolder", "_flagvalues", "_name"
FLAG_VALUES, FLAG_VALUES_TABLE, FLAG_VALUE = "FlagValues", "__flags", "_value"
# The classes of tensors, and the attribute that holds a variable's name.
EAGER_TENSOR, GRAPH_TENSORS = "EagerTensor", ("SymbolicTensor", "Tensor")
PLAIN_VALUES = (EAGER_TENSOR, *GRAPH_TENSORS, "TensorShape", "DType")
VARIABLE_NAME, UNNAMED_VARIABLE = "_handle_name", "Variable:0"


def is_unbuilt(attributes: dict[str, object]) -> bool:
    """Whether a Keras object with these attributes is not built yet.

    A Keras 2 optimizer has no flag until it is built.
    """
    return attributes.get("built", attributes.get("_built", "_iterations" not in attributes)) is False


def keras_name(owner: object, attributes: dict[str, object]) -> str:
    keys = ("_path", "name", "_name") if "Variable" in type(owner).__name__ else ("name", "_name")
    names = (attributes.get(key) for key in keys)
    return next((name for name in names if type(name) is str), type(owner).__name__)
