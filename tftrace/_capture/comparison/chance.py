"""Records the sources of chance that a program uses, so that two logs of it can name suspects."""

import ast
import os
import random
import sys
import zlib
from collections.abc import Iterable
from typing import Callable, Optional

import numpy as np

from tftrace._capture.comparison.data_lines import SourceStatement, statements_behind, with_helpers
from tftrace._capture.comparison.origins import Origins
from tftrace._capture.timeline import Timeline
from tftrace._compat import chance, op_traits, training
from tftrace._compat.aliases import Dataset
from tftrace._compat.internals import Target
from tftrace._compat.patching import Args, Hook, Kwargs, T
from tftrace._log.chance import Chance, ChanceSource, Inlet
from tftrace._log.events import Location
from tftrace._state import impure, places

_MOST_INLETS = 64
_PYTHON_SEED = Target(random.Random, "seed")
_OF_NUMPY = (chance.NUMPY_SEED, chance.LEGACY_BIT_GENERATOR)
_IS_NUMPY_KNOWN = all(target.name in vars(target.owner) for target in _OF_NUMPY)
TARGETS = (_PYTHON_SEED, chance.SEEDS_OF_AN_OP, chance.GENERATOR_STATE, *(_OF_NUMPY if _IS_NUMPY_KNOWN else ()))


class ChanceRecorder:
    """Emits each inlet once. It only looks: every source answers as it always would."""

    def __init__(self, timeline: Timeline, origins: Origins) -> None:
        self._timeline, self._origins = timeline, origins
        self._is_in_legacy_generator = False
        self.begin_section()

    def begin_section(self) -> None:
        """Forgets what has been emitted, since a section is read without what came before it."""
        self._said: set[object] = set()
        # `RandomState` may be about to give these a seed.
        self._undecided: dict[Inlet, np.random.BitGenerator] = {}

    def hooks(self) -> Iterable[tuple[Target, Hook]]:
        of_numpy = self._on_system_seed, self._on_legacy_generator
        return zip(TARGETS, (self._on_python_seed, self._on_op_seed, self._on_system_seed, *of_numpy))

    def _on_system_seed(self, wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        if not self._is_in_legacy_generator:
            self._timeline.safely(self._note_here, ChanceSource.GENERATOR)
        return wrapped(*args, **kwargs)

    def _on_legacy_generator(self, wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        self._is_in_legacy_generator = True
        try:
            made = wrapped(*args, **kwargs)
        finally:
            self._is_in_legacy_generator = False
        self._timeline.safely(self._put_off, made)
        return made

    def _put_off(self, bit_generator: np.random.BitGenerator) -> None:
        if len(self._undecided) < _MOST_INLETS:
            self._undecided[_inlet_here(ChanceSource.GENERATOR)] = bit_generator

    def _on_python_seed(self, wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        if all(value is None for value in (*args[:1], kwargs.get("a"))):
            self._timeline.safely(self._note_python_generator)
        return wrapped(*args, **kwargs)

    def _note_python_generator(self) -> None:
        """The standard library makes some for itself, as for the names of temporary files."""
        if places.is_called_directly(sys._getframe(), through=("tftrace", "wrapt", "random")):
            self._note_here(ChanceSource.GENERATOR)

    def _on_op_seed(self, wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        seeds = wrapped(*args, **kwargs)
        if seeds == (None, None):
            self._timeline.safely(self._note_here, ChanceSource.TENSORFLOW_RANDOM)
        return seeds

    def _note_here(self, source: ChanceSource) -> None:
        spot = places.user_spot(places.stack(sys._getframe()))
        if spot is not None and self._is_new((source, spot)):
            self._emit(_inlet_here(source))

    def note_pipeline(self, dataset: Dataset) -> None:
        for stage, _, _, graphs in training.pipeline_stages(dataset):
            line = self._origins.created.get(stage)
            if line is None or not chance.runs_in_parallel(stage):
                continue
            if any(op_traits.shares_state(op.type) for graph in graphs for op in graph.get_operations()):
                self._emit(Inlet(ChanceSource.PARALLEL_STAGE, line))
            elif not chance.keeps_order(stage, dataset):
                self._emit(Inlet(ChanceSource.UNORDERED_STAGE, line))

    def note_seed(self, line: Optional[Location]) -> None:
        """Notes the sources of chance behind a seed. Call it from inside the call that sets the seed."""
        if self._is_new(line):
            self.note_statements(statements_behind(sys._getframe(), takes_numbers=True))

    def note_statements(self, statements: list[SourceStatement]) -> None:
        """Notes the sources of chance in the statements that made a batch or a seed.

        No hook sees a set, a clock, or a draw from a generator.
        """
        for statement in with_helpers(statements):
            for node in statement.expressions():
                found = _source_in(node, statement)
                if found is not None:
                    self._emit(Inlet(found[0], places.locate((statement.file, node.lineno, ""))), found[1])

    def end_part(self) -> None:
        for inlet, bit_generator in self._undecided.items():
            if chance.has_system_seed(bit_generator):
                self._emit(inlet)
        self._undecided = {}

    def _is_new(self, key: object) -> bool:
        if key in self._said or len(self._said) >= 2 * _MOST_INLETS:
            return False
        self._said.add(key)
        return True

    def _emit(self, inlet: Inlet, state: Optional[str] = None) -> None:
        if inlet.location is not None and self._is_new(inlet):
            self._timeline.emit(Chance(inlet, state))


def _inlet_here(source: ChanceSource) -> Inlet:
    spot, inside = places.user_and_library_spots(sys._getframe())
    return Inlet(source, spot and places.locate(spot), inside and places.locate(inside))


def _source_in(node: ast.expr, statement: SourceStatement) -> Optional[tuple[ChanceSource, Optional[str]]]:
    """The source that an expression takes from, and its `Chance.state`."""
    callee = statement.value_of(node.func) if isinstance(node, ast.Call) else None
    if isinstance(node, (ast.Set, ast.SetComp)) or callee is set:
        return ChanceSource.SET, str(hash(__name__))
    if callee is hash:
        return ChanceSource.HASH_SEED, str(hash(__name__))
    if not isinstance(node, ast.Call):
        return None
    name = getattr(node.func, "attr", "")
    receiver = statement.value_of(node.func.value) if isinstance(node.func, ast.Attribute) else None
    if impure.lists_a_folder(callee):
        return ChanceSource.FOLDER, None
    source = impure.source_of_call(callee, receiver, name, has_arguments=True)
    generator = next(filter(impure.is_generator, (receiver, getattr(callee, "__self__", None))), None)
    if source == impure.RANDOM and generator is not None:
        state = str(zlib.crc32(str(impure.generator_state(generator)).encode()))
        return _GLOBAL_GENERATORS.get(id(generator), ChanceSource.GENERATOR), state
    return (ChanceSource.CLOCK, None) if source in (impure.CLOCK, impure.RANDOM) or callee is os.getpid else None


_GLOBAL_GENERATORS = {
    id(random.random.__self__): ChanceSource.PYTHON_RANDOM,  # type: ignore[attr-defined]
    id(np.random.random.__self__): ChanceSource.NUMPY_RANDOM,  # type: ignore[attr-defined]
}
