"""Pins the generators of Python and NumPy that have no seed."""

import os
import random
import sys
from types import ModuleType
from typing import Callable, Optional, Union

import numpy as np

from tftrace._log.chance import ChanceSource, Inlet
from tftrace._repeat.pins import Pins, replace
from tftrace._state.places import PACKAGE_DIR

Generator = Union[random.Random, np.random.RandomState]


def install(pins: Pins) -> None:
    python = _watch_global(pins, ChanceSource.PYTHON_RANDOM, random, random, "_inst")
    _watch_global(pins, ChanceSource.NUMPY_RANDOM, np.random, np.random.mtrand, "_rand")
    if hasattr(os, "register_at_fork"):
        # As Python does for its own.
        os.register_at_fork(after_in_child=python.seed)

    def numpy_seed(original: Callable[[int], int], bits: int) -> int:
        inlet = pins.inlet(ChanceSource.GENERATOR)
        return original(bits) if inlet is None else pins.seed(inlet, bits)

    original_seed = random.Random.seed

    def python_seed(self: random.Random, a: Optional[int] = None, version: int = 2) -> None:
        inlet = pins.direct_inlet(ChanceSource.GENERATOR, through=["random"]) if a is None else None
        original_seed(self, a if inlet is None else pins.seed(inlet, 128), version)

    # Under a NumPy without this private name, its generators remain a source that is not known.
    if hasattr(np.random.bit_generator, "randbits"):
        replace(np.random.bit_generator, "randbits", numpy_seed)
    python_seed.autograph_info__ = None  # type: ignore[attr-defined]
    random.Random.seed = python_seed  # type: ignore[method-assign, assignment]


def _watch_global(pins: Pins, source: ChanceSource, public: ModuleType, home: ModuleType, name: str) -> Generator:
    """Puts a generator of a subclass in its place. scikit-learn, for one, takes the object and not the functions."""
    old = getattr(home, name)
    base, watcher = type(old), _GlobalGenerator(pins, source)
    methods = [each for each in dir(base) if not each.startswith("_") and callable(getattr(base, each))]
    new = type(base.__name__, (base,), {each: watcher.method(base, each) for each in methods})()
    setattr(home, name, new)
    for each, function in list(vars(public).items()):
        if getattr(function, "__self__", None) is old:
            setattr(public, each, getattr(new, function.__name__))
    return new


class _GlobalGenerator:
    """Until the program seeds it, each line that draws from it gives it a seed of that line's own.

    That is as random as before, and lets the lines be pinned one by one.
    """

    def __init__(self, pins: Pins, source: ChanceSource) -> None:
        self._pins, self._source = pins, source
        self._is_seeded = False
        self._latest: Optional[Inlet] = None

    def method(self, base: type, name: str) -> Callable[..., object]:
        original = getattr(base, name)

        def watched(generator: Generator, *args: object, **kwargs: object) -> object:
            if name in ("seed", "setstate", "set_state"):
                self._is_seeded = any(value is not None for value in (*args[:1], *kwargs.values()))
                self._latest = None
            elif not self._is_seeded and not sys._getframe(1).f_code.co_filename.startswith(PACKAGE_DIR):
                self._seed_for_this_line(generator, base)
                # A program that has taken the state may put it back, and expects the same draws again.
                self._is_seeded = name in ("getstate", "get_state") and self._latest is not None
            elif self._latest is not None:
                self._pins.note_line(self._latest)
            return original(generator, *args, **kwargs)

        watched.__name__ = name
        watched.autograph_info__ = None  # type: ignore[attr-defined]
        return watched

    def _seed_for_this_line(self, generator: Generator, base: type[Generator]) -> None:
        inlet = self._pins.inlet(self._source)
        if inlet is not None and inlet != self._latest:
            self._latest = inlet
            base.seed(generator, self._pins.seed(inlet, 32))  # type: ignore[arg-type]
