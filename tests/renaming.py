"""Rewrites a test program with other names, and leaves what it does as it was."""

import ast

# Words that suggest logging, shapes, the mode, randomness or a part of training to a tool that reads names.
MISLEADING = (
    *("error", "info", "debug", "warning", "log", "logger", "print_summary", "write", "append"),
    *("shape_of", "shape", "rank", "lora_rank", "ndim", "dtype", "numpy", "executing_eagerly", "is_tensor"),
    *("Variable", "Variable_x", "loss_scale", "loss_weights", "zeros", "mask", "_keras_mask", "optimizer"),
    *("seed", "set_seed", "uniform", "now", "drop_path_rate", "cache", "built", "training", "stop_gradient"),
)

# The attributes of these are the library's, even where the program has one of the same name.
_LIBRARIES = ("tf", "np", "keras", "random")


def _root(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def _fields_with_names(tree):
    """Yields (node, field, whether the program defines the name there) for each place that holds a name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            yield node, "id", isinstance(node.ctx, ast.Store)
        elif isinstance(node, ast.arg):
            yield node, "arg", True
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node, "name", not node.name.startswith("__")
        elif isinstance(node, ast.Attribute) and _root(node) not in _LIBRARIES:
            yield node, "attr", isinstance(node.ctx, ast.Store)
        elif isinstance(node, ast.keyword) and node.arg == "name":
            yield node.value, "value", True
        elif isinstance(node, ast.Dict):
            yield from ((key, "value", True) for key in node.keys)
        elif isinstance(node, ast.Subscript) and isinstance(getattr(node.slice, "value", None), str):
            yield node.slice, "value", False


def renamed(source, chance):
    """The source with a misleading name for each variable, attribute, function, class, key and tf.Variable."""
    tree = ast.parse(source)
    fields = list(_fields_with_names(tree))
    used = {getattr(node, field) for node, field, _ in fields}
    own = sorted({getattr(node, field) for node, field, defines in fields if defines})
    new_names = dict(zip(own, chance.sample([name for name in MISLEADING if name not in used], len(own))))
    for node, field, _ in fields:
        name = getattr(node, field)
        setattr(node, field, new_names.get(name, name))
    return ast.unparse(tree)
