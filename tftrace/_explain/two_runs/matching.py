"""Pairs the variables and layers of two runs by structure, since their names are numbered automatically."""

import difflib
import re
from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Callable, NamedTuple, Optional

from tftrace._explain.two_runs.training import TrainingRun
from tftrace._log.comparison import LayerCall, VariableInfo

Trait = Callable[[TrainingRun, VariableInfo], Optional[Hashable]]
_MODELS = {"Sequential", "Functional", "Model", "InputLayer"}


class Setting(NamedTuple):
    """A setting of a layer or an optimizer, as each run has it."""

    name: str
    candidate: str
    reference: str


def match_variables(candidate: TrainingRun, reference: TrainingRun) -> dict[int, int]:
    """The reference's key for each of the candidate's. The surest signs are tried first."""
    matched: dict[int, int] = {}

    def match_by(trait: Trait) -> None:
        taken = set(matched.values())
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for key, info in reference.variables.items():
            if key not in taken:
                waiting[trait(reference, info), _form(info)].append(key)
        for key, info in candidate.variables.items():
            sign = None if key in matched else trait(candidate, info)
            if sign is not None and waiting[sign, _form(info)]:
                matched[key] = waiting[sign, _form(info)].popleft()

    match_by(_starting_values)
    layers = {candidate.variables[own].layer: reference.variables[other].layer for own, other in matched.items()}

    def layer_in_the_reference(run: TrainingRun, info: VariableInfo) -> Optional[str]:
        layer = layers.get(info.layer) if run is candidate else info.layer
        return layer or None

    match_by(layer_in_the_reference)
    match_by(lambda _, info: True)
    return matched


def _form(info: VariableInfo) -> tuple[int, ...]:
    return tuple(size for size in info.shape if size != 1)


def _starting_values(run: TrainingRun, info: VariableInfo) -> Optional[bytes]:
    """Zeros and ones tell no variable from another."""
    sketch = run.weights.get(0, {}).get(info.key)
    if sketch is None:
        return None
    distinct_values_needed = 3 if sketch.size >= 3 else 2
    return sketch.tobytes() if len(set(sketch.tolist())) >= distinct_values_needed else None


def match_layers(own: list[LayerCall], other: list[LayerCall]) -> list[tuple[LayerCall, LayerCall]]:
    own, other = inner_layers(own), inner_layers(other)
    names = [[call.class_name for call in calls] for calls in (own, other)]
    pairs: list[tuple[LayerCall, LayerCall]] = []
    for _, start, stop, first, last in difflib.SequenceMatcher(None, names[0], names[1], autojunk=False).get_opcodes():
        if stop - start == last - first:
            pairs += zip(own[start:stop], other[first:last])
    return pairs


def without_number(name: str) -> str:
    """Keras numbers the names of its layers and metrics through a whole process."""
    return re.sub(r"(_\d+)+$", "", name)


def inner_layers(calls: list[LayerCall]) -> list[LayerCall]:
    return [call for call in calls if call.user_defined or call.class_name not in _MODELS]


def differing_settings(own: dict[str, str], other: dict[str, str]) -> list[Setting]:
    """Only settings that both have: Keras versions differ in the others."""
    shared = [Setting(name, value, other[name]) for name, value in own.items() if name in other]
    return [setting for setting in shared if not _same(setting.candidate, setting.reference)]


def _same(own: str, other: str) -> bool:
    if own.startswith("<omitted") or {own, other} <= {"None", "False", "0", "0.0"}:
        return True
    return _rounded(own) == _rounded(other)


def _rounded(text: str) -> str:
    return re.sub(r"\d+\.?\d*(e-?\d+)?", lambda number: f"{float(number.group()):.6g}", text)
