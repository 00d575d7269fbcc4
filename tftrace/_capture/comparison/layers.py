"""Describes the layers that ran, and their variables, for training and for inference alike."""

from collections.abc import Iterable, Mapping
from typing import Optional

import tensorflow as tf

from tftrace._capture.comparison.layer_calls import NotedCall
from tftrace._capture.comparison.origins import Origins
from tftrace._compat import functions, keras, tensors, training
from tftrace._compat.aliases import Layer, Variable
from tftrace._log.comparison import LayerCall, VariableInfo
from tftrace._log.events import Location
from tftrace._state import places


def variable_key(value: object) -> Optional[int]:
    variable = tensors.as_variable(value)
    parts = tensors.components(variable) if variable is not None and variable.dtype.is_floating else []
    return tensors.key_of(parts[0].handle) if parts else None


def describe_call(call: NotedCall, origins: Origins) -> LayerCall:
    layer = call.layer
    mode, frozen = training.mode_of(layer), training.is_frozen(layer)
    takes_mask, gets_mask = training.takes_mask(layer.__class__), _gets_mask(call)
    return LayerCall(
        layer.name,
        type(layer).__name__,
        bool(call.flag) and not (mode == "statistics" and frozen),
        mode,
        training.settings_of(layer),
        call.spot and places.locate(call.spot),
        call.given,
        origins.created.get(layer),
        origins.frozen.get(layer) if frozen else None,
        training.is_user_defined(layer),
        takes_mask=takes_mask,
        gets_mask=gets_mask,
        gives_mask=any(training.mask_of(output) is not None for output in tf.nest.flatten(call.outputs)),
        input_made_at=_input_line(call, origins) if takes_mask and not gets_mask else None,
        has_table=not training.is_model(layer) and training.has_table(layer),
        is_model=training.is_model(layer),
        depth=call.depth,
        configured_at=origins.configured.get(layer),
        keras=keras.version_of(layer),
    )


def _gets_mask(call: NotedCall) -> bool:
    passed = tf.nest.flatten([value for name, value in call.kwargs.items() if training.is_mask_parameter(name)])
    attached = map(training.mask_of, tf.nest.flatten([call.args, call.kwargs]))
    return any(hasattr(type(mask), "shape") for mask in (*passed, *attached))


def _input_line(call: NotedCall, origins: Origins) -> Optional[Location]:
    source = training.symbolic_source(call.layer)
    if source is not None:
        return origins.created.get(source)
    given = next(filter(tensors.is_symbolic, tf.nest.flatten(call.inputs)), None)
    return None if given is None else places.user_location(functions.op_stack(given.op))


def describe_variables(
    called: Iterable[Layer], others: Iterable[object], trained_names: Mapping[Optional[int], str], origins: Origins
) -> list[tuple[VariableInfo, Variable]]:
    """Describes the variables in the order in which their layers ran, and then the others that belong to no layer."""
    layers = {id(layer): layer for layer in called}
    for outer in list(layers.values()):
        # A recurrent layer may run its cell without calling it.
        if not training.is_model(outer):
            layers.update((id(inner), inner) for inner in keras.sublayers(outer) if not training.is_metric(inner))
    owned = [(weight, layer, state) for layer in layers.values() for weight, state in training.own_weights(layer)]
    found: dict[int, tuple[VariableInfo, Variable]] = {}
    for weight, layer, is_state in [*owned, *((other, None, False) for other in others)]:
        key, variable = variable_key(weight), tensors.as_variable(weight)
        if key is None or key in found or variable is None or not variable.shape.is_fully_defined():
            continue
        layer_name, frozen_at = "", None
        created_at = origins.created.get(weight) or origins.created.get(variable if layer is None else layer)
        if layer is not None:
            layer_name = layer.name
            frozen_at = origins.frozen.get(layer) if training.is_frozen(layer) else None
        name = trained_names.get(key) or tensors.variable_name(weight)
        holds_state = is_state and key not in trained_names
        info = VariableInfo(key, name, tuple(variable.shape), layer_name, holds_state, created_at, frozen_at)
        found[key] = info, tensors.components(variable)[0]
    return list(found.values())
