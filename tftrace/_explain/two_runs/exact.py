"""Compares two runs of one script to the last bit, for `tftrace repeat`."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Optional

import numpy as np

from tftrace._explain.finding import NumbersRow
from tftrace._explain.wording import count, listed, short_name
from tftrace._log.comparison import Batch, ForwardPass, VariableInfo, Weights
from tftrace._log.events import Dropped, Event, Gradient, Location, Update
from tftrace._log.inference import Inference, InferenceBatch, Reported


class ExactDifference(NamedTuple):
    """Describes the first numbers in which two runs differ."""

    what: str
    step: int
    # Otherwise only whole runs can show it: in a model's results, in their length, or at a step that is not known.
    is_in_training: bool
    location: Optional[Location]
    # Of the second run and of the first. None where they are only summaries.
    values: Optional[tuple[float, float]] = None

    def numbers(self, names: tuple[str, str]) -> list[NumbersRow]:
        if self.values is None:
            return []
        return [(self.what, f"{names[0]} {self.values[0]:.9g}", f"{names[1]} {self.values[1]:.9g}")]


class _Measure(NamedTuple):
    """Holds some numbers of one event, with their name and line."""

    what: str
    values: object
    location: Optional[Location] = None


class _EventKey(NamedTuple):
    """Identifies an event in both runs, by its step, its type, and its number among those."""

    step: int
    event_type: type
    number: int


def first_difference(first: list[Event], second: list[Event], before_step: Optional[int]) -> Optional[ExactDifference]:
    """Returns the first numbers that differ, or None.

    Only events that both logs hold are compared, since which steps are sampled depends on timing.
    """
    theirs = {key: measures for key, _, measures in _measures_by_event(second)}
    for key, event, measures in _measures_by_event(first):
        if before_step is not None and key.step >= before_step:
            break
        for own, other in zip(measures, theirs.get(key, ())):
            if np.asarray(own.values).tobytes() != np.asarray(other.values).tobytes():
                values = None
                if isinstance(own.values, float) and isinstance(other.values, float):
                    values = other.values, own.values
                is_in_training = isinstance(event, (Batch, Gradient, Update, Weights)) and _can_count_steps(first)
                return ExactDifference(own.what, key.step, is_in_training, own.location, values)
    lengths = _length(second), _length(first)
    if before_step:
        lengths = min(lengths[0], before_step), min(lengths[1], before_step)
    if lengths[0] != lengths[1]:
        return ExactDifference("the number of steps", min(lengths), False, None, lengths)
    calls = _calls_of_models(second), _calls_of_models(first)
    if before_step is None and calls[0] != calls[1]:
        return ExactDifference("the number of calls of a model", _length(first), False, None, calls)
    return None


def compared_in_words(events: list[Event]) -> str:
    """Says what a log offers to compare. It is empty if that is nothing."""
    parts = []
    if _length(events):
        parts.append(
            f"the losses, gradient norms and samples of batches and weights over {count(_length(events), 'step')}"
        )
    calls = _calls_of_models(events)
    if calls:
        parts.append(f"the results of {count(calls, 'call')} of a model")
    return listed(parts)


def _calls_of_models(events: list[Event]) -> int:
    return sum(isinstance(event, InferenceBatch) for event in events)


def _can_count_steps(events: list[Event]) -> bool:
    """Tells whether the steps are numbered reliably. In a thinned log without an optimizer they are not."""
    return any(isinstance(each, Update) for each in events) or not any(isinstance(each, Dropped) for each in events)


def _length(events: list[Event]) -> int:
    """Counts the steps of a log, or its gradients where it has no optimizer."""
    updates = [event.step + 1 for event in events if isinstance(event, Update)]
    return max(updates) if updates else sum(isinstance(event, Gradient) for event in events)


def _measures_by_event(events: list[Event]) -> Iterator[tuple[_EventKey, Event, list[_Measure]]]:
    """Yields each event with its key and its numbers."""
    has_updates = any(isinstance(event, Update) for event in events)
    gradients = 0
    seen: Counter[tuple[int, type]] = Counter()
    variables: dict[int, VariableInfo] = {}
    line: Optional[Location] = None
    for event in events:
        if isinstance(event, ForwardPass):
            variables.update((info.key, info) for info in event.variables)
        if isinstance(event, Inference):
            line = next(iter(event.callers), None)
        step = event.step if has_updates else gradients
        seen[step, type(event)] += 1
        yield _EventKey(step, type(event), seen[step, type(event)]), event, list(_measures(event, variables, line))
        gradients += isinstance(event, Gradient)


def _measures(event: Event, variables: dict[int, VariableInfo], line: Optional[Location]) -> Iterator[_Measure]:
    if isinstance(event, Weights):
        for key, sketch in event.sketches.items():
            if key in variables:
                yield _Measure(f"the values of {short_name(variables[key])}", sketch, variables[key].created_at)
    elif isinstance(event, Batch):
        for column in event.columns:
            yield _Measure("the inputs" if column.is_input else "the labels", _or_nothing(column.rows))
    elif isinstance(event, Gradient):
        yield _Measure("the loss", event.target or 0.0, event.site.location)
        norms = event.norms
        # The backward pass reaches the last variable first.
        for source in reversed(event.site.sources):
            made_at = variables[source.variable].created_at if source.variable in variables else None
            yield _Measure(f"the gradient norm of {source.name}", norms.get(source.name) or 0.0, made_at)
    elif isinstance(event, Update):
        yield _Measure("the learning rate", event.learning_rate or 0.0, event.optimizer.created_at)
    elif isinstance(event, InferenceBatch):
        for what, columns in (("inputs", event.columns), ("outputs", event.outputs)):
            for column in columns:
                yield _Measure(f"the {what} of a model", _or_nothing(column.rows), line)
                yield _Measure(f"the {what} of a model", _or_nothing(column.values), line)
    elif isinstance(event, Reported):
        for reading in event.readings:
            yield _Measure(f"the reported {reading.name}", reading.value, event.location)


def _or_nothing(array: Optional[np.ndarray]) -> np.ndarray:
    return np.empty(0) if array is None else array
