"""Picks the attributes of a layer, an optimizer or a metric that may be written to a log as its settings."""

from types import CodeType, FunctionType

from tftrace._state.caching import once_for_each
from tftrace._state.places import Owner, owner_of
from tftrace._state.slots import attributes_of, is_a

# The methods through which Keras uses such an object while it trains or predicts.
_STEPS = ("train_step", "test_step", "predict_step", "update_step")
_ENTRIES = (*_STEPS, "__call__", "call", "build", "compute_loss", "update_state", "result")


def settings_in(owner: object) -> dict[str, object]:
    """The attributes that an object's code works with. Any other, such as a token that it only carries, stays out.

    So does text that only the user's own methods name. A guard has that where it is surely read.
    """
    of_keras, of_user = _names_used_by(type(owner))
    return {
        name: value
        for name, value in (attributes_of(owner) or {}).items()
        if name in of_keras or (name in of_user and not is_a(value, (str, bytes)))
    }


@once_for_each
def _names_used_by(kind: type) -> tuple[frozenset[str], frozenset[str]]:
    """The names in any method of Keras's or TensorFlow's, and those in the other methods that Keras leads to."""
    of_keras: set[str] = set()
    own_methods: dict[str, list[str]] = {}
    for base in kind.__mro__:
        for name, member in vars(base).items():
            code = _code_of(member)
            if code is not None and owner_of(code.co_filename) in (Owner.KERAS, Owner.PLUMBING):
                of_keras.update(names_in(code))
            elif code is not None:
                own_methods.setdefault(name, []).extend(names_in(code))
    reached = list(_ENTRIES)
    for name in reached:
        reached += own_methods.pop(name, ())
    return frozenset(of_keras), frozenset(reached)


def _code_of(member: object) -> "CodeType | None":
    """The code of a method, from under any decorators such as tf.function."""
    member = vars(property)["fget"].__get__(member) if is_a(member, property) else member
    for _ in range(8):
        member = (attributes_of(member) or {}).get("__wrapped__", member)
    return member.__code__ if type(member) is FunctionType else None


@once_for_each
def names_in(code: CodeType) -> tuple[str, ...]:
    inner = [name for constant in code.co_consts if type(constant) is CodeType for name in names_in(constant)]
    return (*code.co_names, *inner)
