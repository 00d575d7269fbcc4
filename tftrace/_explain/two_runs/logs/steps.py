"""Reads one log as a sequence of training steps."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Callable, Optional, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from tftrace._log.comparison import (
    Assignment,
    Batch,
    Draw,
    Fit,
    ForwardPass,
    HeldVariable,
    Hints,
    KeptStep,
    LayerCall,
    LossOp,
    Restored,
    Term,
    TrainingState,
    VariableInfo,
    Weights,
)
from tftrace._log.events import Call, Dropped, Event, Gradient, Location, Started, Update, Value
from tftrace._log.parts import EventsByType

V = TypeVar("V")
# One sample of a run's weights, by the key of each variable.
Sketches = dict[int, np.ndarray]
# Thinning spares at least this many first gradients, and without updates nothing else numbers them.
_SURELY_UNTHINNED = 100


@dataclass
class Part:
    """Holds one gradient of a step, with the forward pass and the batch that it came from."""

    gradient: Gradient
    forward: ForwardPass
    batch: Optional[Batch]

    @cached_property
    def keys(self) -> dict[str, int]:
        """Maps the name of each variable that got a gradient to its key."""
        pairs = zip(self.gradient.site.sources, self.forward.source_keys)
        return {source.name: key for source, key in pairs if key is not None and not source.missing}

    @property
    def replica(self) -> int:
        return self.gradient.site.replica or 0


@dataclass
class LoggedStep:
    """Holds the gradients and updates until a variable gets its next gradient.

    It can therefore span a GAN's two updates, or several replicas.
    """

    index: int
    parts: list[Part] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)

    @property
    def loss(self) -> Optional[float]:
        targets = [part.gradient.target for part in self.parts]
        return None if None in targets else sum(target or 0.0 for target in targets)

    @property
    def count(self) -> Optional[int]:
        """Returns how many updates its first optimizer had made before, by that optimizer's own count."""
        return updates_before(self.updates[0]) if self.updates else None

    @property
    def replicas(self) -> int:
        return len({part.replica for part in self.parts})

    @property
    def of_first_replica(self) -> "LoggedStep":
        return LoggedStep(self.index, [part for part in self.parts if not part.replica])

    @property
    def gradient_line(self) -> Optional[Location]:
        return self.parts[0].gradient.site.location

    @cached_property
    def is_split(self) -> bool:
        """Tells whether the batch came in pieces, whose gradients were added up out of sight."""
        keys = [key for part in self.parts for key in part.keys.values()]
        return len(keys) != len(set(keys))

    @cached_property
    def norms(self) -> dict[int, float]:
        """Returns the norm of each variable's gradient. It is empty for a step that came in pieces."""
        return {key: norm or 0.0 for key, norm in self._by_key(lambda gradient: gradient.norms).items()}

    @cached_property
    def tensors(self) -> dict[int, np.ndarray]:
        """Returns the gradients that were kept whole. It is empty for a step that came in pieces."""
        return self._by_key(lambda gradient: gradient.tensors or {})

    def _by_key(self, by_name: Callable[[Gradient], Mapping[str, V]]) -> dict[int, V]:
        found: dict[int, V] = {}
        if self.is_split:
            return found
        for part in self.parts:
            for name, value in by_name(part.gradient).items():
                if name in part.keys:
                    found[part.keys[name]] = value
        return found

    @property
    def passes(self) -> list[ForwardPass]:
        return list({id(part.forward): part.forward for part in self.parts}.values())

    @property
    def layers(self) -> list[LayerCall]:
        """Returns the layers that ran, each once for every training flag that it had."""
        calls: dict[tuple[str, bool], LayerCall] = {}
        for forward in self.passes:
            calls.update(((call.name, call.training), call) for call in forward.layers)
        return list(calls.values())

    @property
    def drawing_layers(self) -> list[LayerCall]:
        """Returns the layers that drew random numbers, such as dropout with the training flag on."""
        return [call for call in self.layers if call.mode == "draws" and call.training]

    @property
    def loss_ops(self) -> list[LossOp]:
        return [op for forward in self.passes for op in forward.loss_ops]

    @property
    def penalties(self) -> list[Term]:
        return [penalty for forward in self.passes for penalty in forward.penalties]

    @property
    def masks_loss(self) -> bool:
        return any(forward.masks_loss for forward in self.passes)

    @property
    def draws(self) -> list[Draw]:
        return [draw for forward in self.passes for draw in forward.draws]

    @property
    def batches(self) -> list[Batch]:
        """Returns the batch of each part, or nothing unless every part has one."""
        found = [part.batch for part in self.parts if part.batch and part.batch.columns]
        return found if len(found) == len(self.parts) else []

    @property
    def predictions(self) -> list[np.ndarray]:
        return [output for batch in self.batches for output in batch.predictions]

    @property
    def rows(self) -> Optional[int]:
        return self.batches[0].columns[0].shape[0] if self.batches else None

    @property
    def trained(self) -> set[int]:
        """Returns the variables that got a gradient and, as far as the log tells, an update."""
        keys = {name: key for part in self.parts for name, key in part.keys.items()}
        updated = {name for update in self.updates for name in update.optimizer.variables}
        # Variables without names are numbered anew in each list that they appear in.
        is_ambiguous = len(self.updates) > 1 and any("#" in name for name in keys)
        if is_ambiguous or updated.isdisjoint(keys):
            return set(keys.values())
        return {key for name, key in keys.items() if name in updated}


class TrainingRun(EventsByType):
    """Holds the training in one log: its steps, numbered from 0, and the samples of the weights between them."""

    def __init__(self, name: str, events: list[Event], jumps: Optional[dict[int, int]] = None) -> None:
        """Reads the events.

        `jumps` maps the `order` of a gradient to a new index for the step that begins with it, as after a restore.
        """
        self.name = name
        self._given = events
        self._jumps = jumps or {}
        self.events, self._own_keys = _merge_rebuilt_models(events)
        super().__init__(self.events)
        self.has_updates = bool(self.of(Update))
        self.steps: dict[int, LoggedStep] = {}
        # By the index of the step that they came before.
        self.weights: dict[int, Sketches] = {}
        self.assignments: dict[int, tuple[Assignment, ...]] = {}
        self.variables: dict[int, VariableInfo] = {}
        # By index, the id of each step that was kept whole.
        self.kept_steps: dict[int, int] = {}
        # By the index of the step that they came before.
        self.restores: dict[int, Restored] = {}
        self.states: dict[int, list[TrainingState]] = {}
        self._read()

    def renumbered(self, index: int, new_index: int) -> "TrainingRun":
        """Returns the same run with this step and all later ones moved. Steps that they land on are forgotten."""
        order = self.steps[index].parts[0].gradient.order
        return TrainingRun(self.name, self._given, {**self._jumps, order: new_index})

    @property
    def resumptions(self) -> set[int]:
        """Returns the steps with which the run goes on from a file. The restore may have come before the block."""
        return {*self.restores, *self._jumps.values()} - {0}

    @cached_property
    def lines(self) -> set[tuple[tuple[str, int], str]]:
        """Returns the place and the text of every line that the log names."""
        parts: dict[int, object] = {}
        for event in self.events:
            if isinstance(event, Gradient):
                parts[id(event.site)] = event.site
            elif isinstance(event, Update):
                parts[id(event.optimizer)] = event.optimizer
            elif not isinstance(event, (Batch, Call, Value)):
                parts[id(event)] = event
        return {((line.file, line.line), line.source) for line in _locations_in(tuple(parts.values()))}

    def held_by(self, optimizer: int) -> tuple[HeldVariable, ...]:
        """Returns all variables of an optimizer, as far as they were seen."""
        seen = [event.variables for event in self.of(TrainingState) if event.optimizer == optimizer]
        return max(seen, key=len, default=())

    def _read(self) -> None:
        forwards: dict[int, ForwardPass] = {}
        batches: dict[int, Batch] = {}
        samples: list[Weights] = []
        step: Optional[LoggedStep] = None
        kept: Optional[KeptStep] = None
        restore: Optional[Restored] = None
        states: list[TrainingState] = []
        thinned = not self.has_updates and any(e.what == "per-step events" for e in self.of(Dropped))
        for event in self.events:
            if isinstance(event, ForwardPass):
                forwards[event.site] = event
            elif isinstance(event, Batch):
                batches[event.site] = event
            elif isinstance(event, Weights):
                samples.append(event)
            elif isinstance(event, KeptStep) and event.inference is None:
                kept = event
            elif isinstance(event, Restored):
                restore = event
            elif isinstance(event, TrainingState):
                states.append(event)
            elif isinstance(event, Update) and step is not None:
                step.updates.append(event)
                if states:
                    self.states.setdefault(step.index, []).extend(states)
                states = []
            elif isinstance(event, Gradient) and event.site.id in forwards:
                if thinned and len(self.steps) >= _SURELY_UNTHINNED:
                    return
                batch = batches.pop(event.site.id, None)
                if batch is not None and batch.step != event.step:
                    batch = None
                step = self._add(Part(event, forwards[event.site.id], batch), step, samples)
                if kept is not None and len(step.parts) == 1:
                    self.kept_steps[step.index] = kept.id
                if restore is not None:
                    self.restores[step.index] = restore
                samples, kept, restore = [], None, None
        if step is not None and samples:
            self.weights.setdefault(step.index + 1, {}).update(samples[-1].sketches)
            self.assignments[step.index + 1] = samples[-1].assignments

    def _add(self, part: Part, step: Optional[LoggedStep], samples: list[Weights]) -> LoggedStep:
        """Puts a gradient into the current step or a new one. `samples` were taken since the last gradient."""
        if step is None or self._is_over(step, part):
            if part.gradient.order in self._jumps:
                index = self._jumps[part.gradient.order]
                self._forget_from(index)
            else:
                index = 0 if step is None else _index_after(step, part)
            step = self.steps[index] = LoggedStep(index)
            for sample in samples:
                taken_before = max(0, index - (part.gradient.step - sample.step))
                self.weights.setdefault(taken_before, {}).update(sample.sketches)
                self.assignments[taken_before] = (*self.assignments.get(taken_before, ()), *sample.assignments)
        else:
            for sample in samples:
                self.weights[step.index] = {**sample.sketches, **self.weights.get(step.index, {})}
        if not step.parts or step.parts[-1].forward is not part.forward:
            for info in part.forward.variables:
                self.variables.setdefault(info.key, info)
        step.parts.append(part)
        return step

    def _forget_from(self, first: int) -> None:
        for table in (self.steps, self.weights, self.assignments, self.kept_steps, self.restores, self.states):
            for index in [index for index in table if index >= first]:
                del table[index]

    def _is_over(self, step: LoggedStep, part: Part) -> bool:
        if self.has_updates:
            if not step.updates or len(step.updates) % _accumulation_of(step.updates[0]):
                return False
            if part.gradient.site is step.parts[0].gradient.site:
                return True
        keys = set(part.keys.values())
        earlier = [other for other in step.parts if other.replica == part.replica]
        return not keys or any(not keys.isdisjoint(other.keys.values()) for other in earlier)

    def is_rebuilt_at(self, index: int) -> bool:
        """Tells whether this is the first step of a model that takes the place of an earlier one."""
        own_keys = self.own_keys_at(index)
        return bool(own_keys) and own_keys != self.own_keys_at(index - 1)

    def own_keys_at(self, index: int) -> dict[int, int]:
        """Maps the keys used here to those that a replay knows, for a step of a model that was built again."""
        own_keys: dict[int, int] = {}
        if index in self.steps:
            for part in self.steps[index].parts:
                own_keys.update(self._own_keys.get(part.forward.site, {}))
        return own_keys

    def steps_before(self, step: int, order: int) -> int:
        """Returns how many of the run's steps were over at this point of the log."""
        if not self.steps:
            return 0
        first = self.steps[min(self.steps)]
        if not self.has_updates:
            return first.index + sum(each.parts[0].gradient.order < order for each in self.steps.values())
        begun = bisect.bisect_left(self._first_updates, step)
        if not begun:
            return first.index
        # The steps between may have been dropped for the memory budget.
        latest = self.steps[self._indices[begun - 1]]
        since = round((step - self._first_updates[begun - 1]) / max(1, len(first.updates)))
        return min(latest.index + max(1, since), self._indices[-1] + 1)

    @cached_property
    def _indices(self) -> list[int]:
        return sorted(self.steps)

    @cached_property
    def _first_updates(self) -> list[int]:
        """Returns, for each step, how many updates the whole recording had made before it."""
        return [self.steps[index].parts[0].gradient.step for index in self._indices]

    @cached_property
    def started(self) -> Started:
        """Returns the event that began the recording, or an empty one for a log that lacks it."""
        return next(iter(self.of(Started)), Started({}))

    def assigned_between(self, first: int, last: float) -> list[Assignment]:
        """Returns the assignments that came before each step from `first` to `last`, both included."""
        found: list[Assignment] = []
        for index, assignments in self.assignments.items():
            if first <= index <= last:
                found += assignments
        return found

    @cached_property
    def hints(self) -> dict[str, list[Location]]:
        found: dict[str, list[Location]] = defaultdict(list)
        for event in self.of(Hints):
            for topic, lines in event.lines.items():
                found[topic] += lines
        return found

    def fit_at(self, step: LoggedStep) -> Optional[Fit]:
        earlier = [fit for fit in self.of(Fit) if fit.order < step.parts[0].gradient.order]
        return earlier[-1] if earlier else None

    def fit_argument(self, step: LoggedStep, name: str) -> Optional[str]:
        fit = self.fit_at(step)
        return fit.arguments.get(name) if fit else None

    @cached_property
    def moves(self) -> bool:
        """Tells whether the run changes its weights.

        One that only takes gradients, as a check by hand does, does not.
        """
        if self.has_updates or len(self.weights) < 2:
            return self.has_updates
        return self.has_same_weights_at(min(self.weights), max(self.weights)) is False

    def has_same_weights_at(self, first: int, second: int) -> Optional[bool]:
        """Tells whether the trained weights are equal before two steps. It is None if no variable has both samples."""
        earlier, later = self.weights.get(first, {}), self.weights[second]
        keys = [key for key, info in self.variables.items() if not info.is_state and key in earlier and key in later]
        if not keys:
            return None
        return all(np.array_equal(earlier[key], later[key]) for key in keys)


def updates_before(update: Update) -> Optional[int]:
    """Returns how many updates the optimizer had made before this one, or None if it does not count."""
    return None if update.iteration is None else (update.iteration - 1) // _accumulation_of(update)


def _accumulation_of(update: Update) -> int:
    """Returns how many calls of the optimizer make one update. Keras 3 can accumulate several."""
    setting = update.optimizer.hyperparameters.get("gradient_accumulation_steps", "")
    return max(1, int(setting)) if setting.isdecimal() else 1


def _merge_rebuilt_models(events: list[Event]) -> tuple[list[Event], dict[int, dict[int, int]]]:
    """Makes a model that is built again part-way, as on resuming, count as the same model.

    It returns the events with each new variable under the key of the one that it replaces. For each gradient site of
    such a model, it also returns a map from those keys to the variables' own.
    """
    last_use = {event.site.id: event.order for event in events if isinstance(event, Gradient)}
    passes = [event for event in events if isinstance(event, ForwardPass) and event.site in last_use]
    last_gradients: dict[int, int] = {}
    for forward in passes:
        for info in forward.variables:
            last_gradients[info.key] = max(last_gradients.get(info.key, 0), last_use[forward.site])
    aliases: dict[int, int] = {}
    models: list[ForwardPass] = []
    seen: set[int] = set()
    for forward in passes:
        keys = [info.key for info in forward.variables]
        if seen.isdisjoint(keys):
            earlier = next((model for model in reversed(models) if _replaces(forward, model, last_gradients)), None)
            if earlier is not None:
                aliases.update(zip(keys, [aliases.get(info.key, info.key) for info in earlier.variables]))
            models.append(forward)
        seen.update(keys)
    own_keys: dict[int, dict[int, int]] = {}
    for forward in passes:
        renamed = {aliases[info.key]: info.key for info in forward.variables if info.key in aliases}
        if renamed:
            own_keys.setdefault(forward.site, {}).update(renamed)
    if aliases:
        events = [_renamed(event, aliases) for event in events]
    return events, own_keys


def _replaces(new: ForwardPass, old: ForwardPass, last_gradients: dict[int, int]) -> bool:
    """Tells whether a new model has the shapes of an old one, which got its last gradient before."""
    alike = [info.shape for info in old.variables] == [info.shape for info in new.variables]
    return alike and all(last_gradients[info.key] < new.order for info in old.variables)


def _renamed(event: Event, aliases: dict[int, int]) -> Event:
    def alias(key: int) -> int:
        return aliases.get(key, key)

    if isinstance(event, Weights):
        # Keys rise with time, so the newest variable of a line wins.
        return replace(event, sketches={alias(key): event.sketches[key] for key in sorted(event.sketches)})
    if not isinstance(event, ForwardPass):
        return event
    variables = tuple(replace(info, key=alias(info.key)) for info in event.variables)
    source_keys = tuple(None if key is None else alias(key) for key in event.source_keys)
    penalties = tuple(replace(term, variables=tuple(map(alias, term.variables))) for term in event.penalties)
    return replace(event, variables=variables, source_keys=source_keys, penalties=penalties)


def _locations_in(value: object) -> Iterator[Location]:
    if isinstance(value, Location):
        yield value
    elif isinstance(value, msgspec.Struct):
        yield from _locations_in(msgspec.structs.astuple(value))
    elif isinstance(value, dict):
        yield from _locations_in(tuple(value.values()))
    elif isinstance(value, tuple):
        for item in value:
            yield from _locations_in(item)


def _index_after(step: LoggedStep, part: Part) -> int:
    """Returns the index of the step that a gradient begins. It skips steps that were dropped to save memory."""
    updates_since = part.gradient.step - step.parts[0].gradient.step
    return step.index + max(1, round(updates_since / max(1, len(step.updates))))
