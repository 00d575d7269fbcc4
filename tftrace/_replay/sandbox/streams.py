"""Gives the replaying thread its own copies of the process's global random streams.

Rewinding a shared stream after a replay would make another thread, such as one of tf.data, repeat its draws.
"""

import copy
import functools
import random
from types import MethodType, ModuleType
from typing import Callable, Optional

import numpy as np

from tftrace._compat import internals, replaying
from tftrace._compat.patching import Patches

_GREATEST_SEED = 2**31 - 1
# These are plain functions, which call a method of the hidden generator.
_NUMPY_FUNCTIONS = {"seed": "seed", "ranf": "random_sample", "sample": "random_sample"}


class PrivateStreams:
    """Holds the private copies of the global random streams, for one explanation.

    A scope's journal rewinds the copies.
    """

    def __init__(self, is_replaying: Callable[[], bool]) -> None:
        self._is_replaying = is_replaying
        self._start = internals.seed_state()
        self.rewind_seed()
        self.generators: list[object] = []

    def rewind_seed(self) -> None:
        """TensorFlow's global seed becomes what it was when the explanation began."""
        self.set_seed(self._start.seed)
        if self._start.generator:
            self._op_seeds.setstate(self._start.generator_state)

    def set_seed(self, seed: Optional[int]) -> None:
        """Sets the private global seed.

        Unlike `tf.random.set_seed`, it leaves the cached kernels, and so the user's random ops, as they are.
        """
        self._seed, self._op_seeds = seed, random.Random(seed)

    def patch(self, patches: Patches) -> None:
        self._switch(patches, replaying.GLOBAL_SEED, lambda: self._seed)
        self._switch(patches, replaying.OP_SEED, lambda: self._op_seeds.randint(0, _GREATEST_SEED))
        for module in (random, np.random):
            self._patch_module(patches, module)

    def _switch(self, patches: Patches, target: internals.Target, private: Callable[[], Optional[int]]) -> None:
        patches.replace(target.owner, target.name, lambda real: lambda: private() if self._is_replaying() else real())

    def _patch_module(self, patches: Patches, module: ModuleType) -> None:
        """Points a module's random functions at a private generator.

        The module's functions are the methods of one hidden generator.
        """
        shared = getattr(module.random, "__self__", None)
        private = copy.deepcopy(shared)
        self.generators.append(private)
        for name, function in list(vars(module).items()):
            if shared is not None and getattr(function, "__self__", None) is shared:
                patches.replace(module, name, functools.partial(self._method, private, name))
            elif module is np.random and name in _NUMPY_FUNCTIONS:
                patches.replace(module, name, functools.partial(self._method, private, _NUMPY_FUNCTIONS[name]))

    def _method(self, private: object, name: str, real: Callable[..., object]) -> MethodType:
        """Makes a method of the private generator, so that screening knows what the call draws from."""

        def draw(generator: object, *args: object, **kwargs: object) -> object:
            return (getattr(generator, name) if self._is_replaying() else real)(*args, **kwargs)

        draw.__name__ = name
        draw.autograph_info__ = None  # type: ignore[attr-defined]
        return MethodType(draw, private)
