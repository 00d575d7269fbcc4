"""Pairs the variables and layers of two runs by value, name, role and shape."""

import difflib
import re
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Mapping
from typing import Callable, NamedTuple, Optional

import numpy as np

from tftrace._log.comparison import LayerCall, VariableInfo

_MODELS = {"Sequential", "Functional", "Model", "InputLayer"}


class Setting(NamedTuple):
    """A setting of a layer or an optimizer, as each run has it."""

    name: str
    candidate: str
    reference: str


class Variables(NamedTuple):
    """One run's variables in the order in which their layers ran, with a sketch of each by its key."""

    infos: Collection[VariableInfo]
    sketches: Mapping[int, np.ndarray]


def match_variables(candidate: Variables, reference: Variables) -> dict[int, int]:
    """The reference's key for each of the candidate's. The surest signs are tried first."""
    matched: dict[int, int] = {}

    def match_by(trait: Callable[[Variables, VariableInfo], Optional[Hashable]]) -> None:
        taken = set(matched.values())
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for info in reference.infos:
            if info.key not in taken:
                waiting[trait(reference, info), _form(info)].append(info.key)
        for info in candidate.infos:
            sign = None if info.key in matched else trait(candidate, info)
            if sign is not None and waiting[sign, _form(info)]:
                matched[info.key] = waiting[sign, _form(info)].popleft()

    match_by(_distinct_values)
    own_layers, other_layers = ({info.key: info.layer for info in each.infos} for each in (candidate, reference))
    layers = {own_layers[own]: other_layers[other] for own, other in matched.items()}
    match_by(lambda side, info: (layers.get(info.layer) if side is candidate else info.layer) or None)
    match_by(lambda _, info: tuple(map(without_number, re.split("[/#]", info.name)[-2:])))
    match_by(lambda _, info: without_number(info.name.rpartition("/")[2].partition("#")[0]))
    match_by(lambda _, info: True)
    return {info.key: matched[info.key] for info in candidate.infos if info.key in matched}


def in_order_of_making(infos: Collection[VariableInfo]) -> list[VariableInfo]:
    """Keras numbers the layers of one class as they are made, which need not be the order in which they run."""
    return sorted(infos, key=lambda info: [int(number) for number in re.findall(r"_(\d+)", info.layer)])


def _form(info: VariableInfo) -> tuple[int, ...]:
    return tuple(size for size in info.shape if size != 1)


def _distinct_values(side: Variables, info: VariableInfo) -> Optional[bytes]:
    sketch = side.sketches.get(info.key)
    return sketch.tobytes() if sketch is not None and is_distinctive(sketch) else None


def is_distinctive(sketch: np.ndarray) -> bool:
    """Zeros and ones tell no variable from another."""
    return len(np.unique(sketch)) >= min(max(sketch.size, 2), 3)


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
