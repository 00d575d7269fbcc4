"""Reads Keras's metrics without running them."""

from typing import Optional, Protocol

from tftrace._compat import tensors
from tftrace._compat.aliases import Layer, Variable
from tftrace._state.saved import describe
from tftrace._state.settings import settings_in
from tftrace._state.slots import is_scalar

_NOT_SETTINGS = {"name", "built", "stateful"}


class Metric(Protocol):
    """A metric of any Keras."""

    name: str


def of_model(model: Layer) -> dict[str, Metric]:
    """By the names under which they are reported. Keras 3 gathers those of `compile` in one."""
    listed = getattr(model, "metrics", ())
    return {inner.name: inner for outer in listed for inner in getattr(outer, "metrics", None) or [outer]}


def settings_of(metric: Metric) -> dict[str, str]:
    attributes = vars(metric)
    public = {name: value for name, value in settings_in(metric).items() if not name.startswith("_")}
    given = {**public, **attributes.get("_fn_kwargs", {})}
    found = {name: describe(value) for name, value in given.items() if is_scalar(value) and name not in _NOT_SETTINGS}
    thresholds = attributes.get("init_thresholds")
    if thresholds is not None:
        found["thresholds"] = describe(thresholds)
    function = getattr(attributes.get("_fn"), "__name__", None)
    return {**found, "function": function} if function else found


def weight_variable(metric: Metric) -> Optional[Variable]:
    """For a mean: the total weight of what it has taken in."""
    variable = tensors.as_variable(vars(metric).get("count"))
    parts = [] if variable is None else tensors.components(variable)
    return parts[0] if len(parts) == 1 and not parts[0].shape.rank else None
