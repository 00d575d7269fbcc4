"""Says what sort of value a guard watches, which decides the fix when it goes stale."""

import numpy as np

from tftrace._compat import tensors
from tftrace._log.events import Holder
from tftrace._state.guards import Guard
from tftrace._state.slots import CONTAINERS, is_a, is_scalar

_PLAIN = (*CONTAINERS, tuple, np.ndarray)


def holder_of(guard: Guard) -> Holder:
    value = guard.traced.value
    if guard.owner is not None:
        return Holder.TRAINABLE_FLAG if guard.name == "trainable" else Holder.KERAS_SETTING
    if tensors.as_variable(value) is not None:
        return Holder.VARIABLE
    is_numbers = is_a(value, (int, float, np.number, np.bool_, np.ndarray)) or tensors.is_eager(value)
    if is_numbers:
        return Holder.NUMBERS
    is_plain = all(is_scalar(leaf) or is_a(leaf, _PLAIN) or tensors.is_eager(leaf) for leaf in guard.traced.leaves())
    return Holder.OTHER if is_plain else Holder.OBJECT
