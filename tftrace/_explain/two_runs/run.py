"""One log, as a sequence of training steps."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Optional, TypeVar

import numpy as np

from tftrace._explain.two_runs.successors import merge_successors
from tftrace._log.comparison import Batch, Fit, ForwardPass, Hints, LayerCall, Pipeline, VariableInfo, Weights
from tftrace._log.events import Dropped, Event, Gradient, Location, Update

E = TypeVar("E", bound=Event)
Sketches = dict[int, np.ndarray]
# Thinning spares at least this many first gradients, and without updates nothing else numbers them.
_SURELY_UNTHINNED = 100


@dataclass
class Part:
    """One gradient of a step."""

    gradient: Gradient
    forward: ForwardPass
    batch: Optional[Batch]

    @cached_property
    def keys(self) -> dict[str, int]:
        """The variables that got a gradient, by name."""
        pairs = zip(self.gradient.site.sources, self.forward.source_keys)
        return {source.name: key for source, key in pairs if key is not None and not source.missing}


@dataclass
class Step:
    """Runs until a variable gets its next gradient, so it can span a GAN's two updates, or several replicas."""

    index: int
    parts: list[Part] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)

    @property
    def loss(self) -> Optional[float]:
        targets = [part.gradient.target for part in self.parts]
        return None if None in targets else sum(target or 0.0 for target in targets)

    @cached_property
    def is_split(self) -> bool:
        """The batch came in pieces, whose gradients were added up out of sight."""
        keys = [key for part in self.parts for key in part.keys.values()]
        return len(keys) != len(set(keys))

    @cached_property
    def norms(self) -> dict[int, float]:
        parts = [] if self.is_split else self.parts
        return {p.keys[name]: norm or 0.0 for p in parts for name, norm in p.gradient.norms.items() if name in p.keys}

    @cached_property
    def tensors(self) -> dict[int, np.ndarray]:
        whole = [(part, part.gradient.tensors or {}) for part in ([] if self.is_split else self.parts)]
        return {part.keys[name]: array for part, held in whole for name, array in held.items() if name in part.keys}

    @property
    def passes(self) -> list[ForwardPass]:
        return list({id(part.forward): part.forward for part in self.parts}.values())

    @property
    def layers(self) -> list[LayerCall]:
        return list({(call.name, call.training): call for one in self.passes for call in one.layers}.values())

    @property
    def batches(self) -> list[Batch]:
        """Empty unless every part has one."""
        found = [part.batch for part in self.parts if part.batch and part.batch.columns]
        return found if len(found) == len(self.parts) else []

    @property
    def rows(self) -> Optional[int]:
        return self.batches[0].columns[0].shape[0] if self.batches else None

    @property
    def trained(self) -> set[int]:
        keys = {name: key for part in self.parts for name, key in part.keys.items()}
        named = {name for update in self.updates for name in update.optimizer.variables}
        # Variables without names are numbered anew in each list that they appear in.
        if not named or (any("#" in name for name in keys) and len(self.updates) > 1) or not named & keys.keys():
            return set(keys.values())
        return {key for name, key in keys.items() if name in named}


def accumulation_of(update: Update) -> int:
    """Keras 3 can count several calls of an optimizer as one update."""
    setting = update.optimizer.hyperparameters.get("gradient_accumulation_steps", "")
    return max(1, int(setting)) if setting.isdecimal() else 1


class Run:
    def __init__(self, name: str, events: list[Event]) -> None:
        self.name = name
        self.events, self._rebuilt_sites = merge_successors(events)
        self.has_updates = any(isinstance(event, Update) for event in events)
        self.steps: dict[int, Step] = {}
        # By the index of the step that they came before.
        self.weights: dict[int, Sketches] = defaultdict(dict)
        self.variables: dict[int, VariableInfo] = {}
        self._read()
        self.weights = dict(self.weights)

    def _read(self) -> None:
        forwards: dict[int, ForwardPass] = {}
        batches: dict[int, Batch] = {}
        pending: list[Weights] = []
        step: Optional[Step] = None
        thinned = not self.has_updates and any(e.what == "per-step events" for e in self.of(Dropped))
        for event in self.events:
            if isinstance(event, ForwardPass):
                forwards[event.site] = event
            elif isinstance(event, Batch):
                batches[event.site] = event
            elif isinstance(event, Weights):
                pending.append(event)
            elif isinstance(event, Update) and step is not None:
                step.updates.append(event)
            elif isinstance(event, Gradient) and event.site.id in forwards:
                batch = batches.pop(event.site.id, None)
                part = Part(event, forwards[event.site.id], batch if batch and batch.step == event.step else None)
                if thinned and len(self.steps) >= _SURELY_UNTHINNED:
                    return
                step = self._add(part, step, pending)
                pending = []
        if step is not None and pending:
            self.weights[step.index + 1].update(pending[-1].sketches)

    def _add(self, part: Part, step: Optional[Step], pending: list[Weights]) -> Step:
        if step is None or self._is_over(step, part):
            # More than one where the steps between were dropped for the memory budget.
            passed = 0 if step is None else part.gradient.step - step.parts[0].gradient.step
            index = 0 if step is None else step.index + max(1, round(passed / max(1, len(step.updates))))
            step = self.steps[index] = Step(index)
            for sample in pending:
                self.weights[max(0, index - (part.gradient.step - sample.step))].update(sample.sketches)
        else:
            for sample in pending:
                self.weights[step.index] = {**sample.sketches, **self.weights[step.index]}
        if not step.parts or step.parts[-1].forward is not part.forward:
            self.variables.update((v.key, v) for v in part.forward.variables if v.key not in self.variables)
        step.parts.append(part)
        return step

    def _is_over(self, step: Step, part: Part) -> bool:
        if self.has_updates:
            if not step.updates or len(step.updates) % accumulation_of(step.updates[0]):
                return False
            if part.gradient.site is step.parts[0].gradient.site:
                return True
        keys, replica = set(part.keys.values()), part.gradient.site.replica or 0
        earlier = [other for other in step.parts if (other.gradient.site.replica or 0) == replica]
        return not keys or any(not keys.isdisjoint(other.keys.values()) for other in earlier)

    def is_rebuilt_at(self, index: int) -> bool:
        """Whether this is the first step of a model that takes the place of an earlier one."""
        now, before = ({part.forward.site for part in self.steps.get(at, Step(at)).parts} for at in (index, index - 1))
        return bool((now - before) & self._rebuilt_sites)

    def of(self, event_type: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, event_type)]

    @cached_property
    def hints(self) -> dict[str, list[Location]]:
        found: dict[str, list[Location]] = defaultdict(list)
        for event in self.of(Hints):
            for topic, lines in event.lines.items():
                found[topic] += lines
        return found

    @cached_property
    def pipelines(self) -> list[Pipeline]:
        return self.of(Pipeline)

    @cached_property
    def _fits(self) -> list[Fit]:
        return self.of(Fit)

    def fit_at(self, step: Step) -> Optional[Fit]:
        earlier = [fit for fit in self._fits if fit.order < step.parts[0].gradient.order]
        return earlier[-1] if earlier else None

    def fit_argument(self, step: Step, name: str) -> Optional[str]:
        fit = self.fit_at(step)
        return fit.arguments.get(name) if fit else None

    @cached_property
    def moves(self) -> bool:
        """False for a run that only takes gradients, as a check by hand does."""
        samples = [self.weights[index] for index in sorted(self.weights)]
        keys = [key for key, info in self.variables.items() if not info.is_state]
        if self.has_updates or len(samples) < 2:
            return self.has_updates
        first, last = samples[0], samples[-1]
        return any(key in first and key in last and not np.array_equal(first[key], last[key]) for key in keys)
