"""Gives one step the state of the other: its variables, the slots of its optimizer, and its random bits."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple, Optional

import tensorflow as tf

from tftrace._compat import op_traits, tensors
from tftrace._compat.aliases import Tensor, TensorKey
from tftrace._graphs import dataflow
from tftrace._replay.limits import Stop
from tftrace._replay.same_step.marks import Mark
from tftrace._replay.same_step.step_run import Draw, RunnableStep, StepRun
from tftrace._witness.calls import VariableValue

# These hand on the same values in another form.
REFORMING = dataflow.PASSING | {"Reshape", "Squeeze", "ExpandDims", "Cast", "EnsureShape", "(input)"}


class Unpairable(Stop):
    """The two steps cannot be given one state. `detail` says what the user can do."""


class OwnRun(NamedTuple):
    """A step, and its run from its own state."""

    step: RunnableStep
    run: StepRun


def variables_by_use(own: OwnRun, other: OwnRun, known: dict[int, int]) -> dict[int, int]:
    """Adds to `known` the arrays that both forward passes read, paired by their shapes in the order of their use."""
    waiting = defaultdict(list)
    for key, form in _arrays_read(other):
        if key not in known.values():
            waiting[form].append(key)
    paired = dict(known)
    for key, form in _arrays_read(own):
        if key not in paired and waiting[form]:
            paired[key] = waiting[form].pop(0)
    return paired


def _arrays_read(replayed: OwnRun) -> Iterator[tuple[int, tuple[int, ...]]]:
    step, run = replayed
    # A graph may read all its variables first, so what counts is when the value is used.
    uses = [(first_use(run, op.outputs), key) for op in run.ops if op in run.forward for key in op.variables]
    for key in dict.fromkeys(key for _, key in sorted(uses)):
        handle = step.handles[key]
        if tensors.holds_floats(handle) and tensors.variable_shape(handle):
            yield step.log_key(key), tuple(size for size in tensors.variable_shape(handle) if size != 1)


def first_use(run: StepRun, keys: "tuple[TensorKey, ...] | list[TensorKey]") -> tuple[float, int]:
    """Finds the first op of the forward pass that computes with one of the tensors.

    It returns the op's position, and the tensor's place among its inputs.
    """
    uses = [(math.inf, 0)]
    for key in keys:
        for op in run.flow.consumers.get(key, ()):
            is_value = dataflow.carries_values(op) and op.inputs.index(key) not in op_traits.shape_inputs(op.type)
            if op in run.forward and is_value:
                uses.append(first_use(run, op.outputs) if op.type in REFORMING else (op.position, op.inputs.index(key)))
    return min(uses)


def starts_from(host: RunnableStep, guest: RunnableStep, partners: dict[int, int]) -> dict[TensorKey, VariableValue]:
    """Returns the host's value for each of the guest's variables. `partners` has the host's key for each of those."""
    of_host = {host.log_key(key): key for key in host.handles}
    starts = {}
    for key, handle in guest.handles.items():
        partner = of_host.get(partners.get(guest.log_key(key), -1))
        if partner is not None:
            value, own = host.value_of(partner), guest.value_of(key)
            if value.dtype != own.dtype or value.shape != own.shape:
                value = tf.constant(tensors.host_view(value).reshape(own.shape).astype(own.dtype.as_numpy_dtype))
            starts[key] = VariableValue(handle, value)
    return starts


def emptied_slots(replayed: OwnRun, paired: set[int]) -> dict[TensorKey, VariableValue]:
    """Returns zeros for the arrays that only the update keeps, such as momentum.

    Each optimizer has its own form of them.
    """
    step, run = replayed
    read = {key for op in run.forward for key in op.variables}
    written = {key for op in run.ops if op.writes for key in op.variables}
    starts = {}
    for key in written - read:
        handle = step.handles[key]
        if tensors.holds_floats(handle) and tensors.variable_shape(handle) and step.log_key(key) not in paired:
            value = step.value_of(key)
            starts[key] = VariableValue(handle, tf.zeros(value.shape, value.dtype))
    return starts


def exchanged_draws(host: StepRun, guest: StepRun) -> dict[Hashable, list[Tensor]]:
    """Returns other random bits for the draws that the guest reaches in another order than the host.

    A draw is known by the value that it is first combined with, such as the input of a dropout.
    """
    met_by_host, met_by_guest = ({draw: _value_met(run, draw) for draw in run.draw_positions} for run in (host, guest))

    def fits(given: Draw, taker: Draw) -> bool:
        theirs, own = met_by_host[given], met_by_guest[taker]
        return given[0] == taker[0] and own is not None and theirs is not None and own.matches(theirs)

    pairs = [both for both in itertools.product(met_by_host, met_by_guest) if fits(*both)]
    right = [(given, taker) for given, taker in pairs if host.draws[given] is guest.draws[taker]]
    # No bits are given twice: two draws are not the same as one.
    used, served = {given for given, _ in right}, {taker for _, taker in right}
    exchanged: dict[Hashable, list[Tensor]] = {}
    for given, taker in pairs:
        if given not in used and taker not in served:
            exchanged[taker] = host.draws[given]
            used.add(given)
            served.add(taker)
    return exchanged


def _value_met(run: StepRun, draw: Draw) -> Optional[Mark]:
    after = run.flow.descendants(run.ops[run.draw_positions[draw]].outputs, lambda op: op in run.forward)
    given = (key for op in after for key in op.inputs if key in run.marks and run.lineage(key).data)
    return next(map(run.marks.get, given), None)
