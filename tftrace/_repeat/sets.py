"""Pins the order of the sets that the user's code makes.

No hook sees a set being read, so the user's modules are compiled with a call around each expression that makes one.
"""

import ast
import builtins
import os
import zlib
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Callable, NamedTuple, Optional

from tftrace._log.chance import ChanceSource, Inlet
from tftrace._repeat.pins import Pins
from tftrace._state import places
from tftrace._state.places import Owner

HASH_SEED = Inlet(ChanceSource.HASH_SEED)
_HOOK = "__tftrace_made__"
_MAKERS = ("set", "frozenset", "hash")
_OPERATORS = [f"__{side}{name}__" for name in ("or", "and", "sub", "xor") for side in ("", "r")]
_DERIVING = (*_OPERATORS, "copy", "union", "intersection", "difference", "symmetric_difference")


class SetOrder(NamedTuple):
    """One of the orders that a hash seed could give."""

    salt: bytes
    # The second run takes the first run's order backwards, so that two sets never agree by luck.
    is_reversed: bool = False


def install(pins: Pins) -> None:
    usual_order = SetOrder(os.urandom(8))

    def arrange(inlet: Inlet, items: list[object]) -> list[object]:
        if len(items) < 2 or not all(map(_is_hashed_with_the_seed, items)):
            return items
        pins.note_line(inlet)
        salt, is_reversed = pins.lasting_answer(inlet, lambda: usual_order)
        items.sort(key=lambda item: (zlib.crc32(salt + ascii(item).encode()), ascii(item)), reverse=is_reversed)
        return items

    subclasses = {base: _arranging_subclass(base, arrange) for base in (set, frozenset)}

    def made(value: object) -> object:
        if type(value) is int:
            pins.note_line(HASH_SEED)
        inlet = pins.inlet(ChanceSource.SET) if type(value) in subclasses else None
        return value if inlet is None else subclasses[type(value)].made_at(inlet, value)  # type: ignore[attr-defined, index]

    setattr(builtins, _HOOK, made)
    _rewrite_the_users_modules()


def _is_hashed_with_the_seed(item: object) -> bool:
    if type(item) is tuple:
        are_plain = all(isinstance(part, (str, bytes, int, float)) for part in item)
        return are_plain and any(map(_is_hashed_with_the_seed, item))
    return isinstance(item, (str, bytes, os.PathLike))


def _arranging_subclass(base: type, arrange: Callable[[Inlet, list[object]], list[object]]) -> type:
    class Arranged(base):
        """A set that knows the line that made it. It prints and is pickled as a plain one."""

        inlet: Optional[Inlet] = None

        @classmethod
        def made_at(cls, inlet: Optional[Inlet], value: object) -> object:
            if not isinstance(value, base):
                return value
            made = cls(value)
            made.inlet = inlet
            return made

        def __iter__(self) -> Iterator[object]:
            items = list(super().__iter__())
            return iter(items if self.inlet is None else arrange(self.inlet, items))

        def __repr__(self) -> str:
            return repr(base(self))

        def __reduce__(self) -> tuple[type, tuple[list[object]]]:
            return base, (list(super().__iter__()),)

    def deriving(name: str) -> Callable[..., object]:
        return lambda self, *others: Arranged.made_at(self.inlet, getattr(base, name)(self, *others))

    for name in _DERIVING:
        setattr(Arranged, name, deriving(name))
    return Arranged


def _rewrite_the_users_modules() -> None:
    plain_code, plain_compile = SourceFileLoader.get_code, SourceFileLoader.source_to_code

    def source_to_code(loader: SourceFileLoader, source: bytes, path: str, *args: object, **kwargs: object) -> CodeType:
        if places.owner_of(path) is not Owner.USER:
            return plain_compile(loader, source, path, *args, **kwargs)  # type: ignore[arg-type]
        tree = ast.parse(source, path)
        _Rewriter().visit(tree)
        return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)

    def get_code(loader: SourceFileLoader, name: str) -> Optional[CodeType]:
        """The rewritten code must stay out of `__pycache__`."""
        if places.owner_of(loader.path) is not Owner.USER:
            return plain_code(loader, name)
        return source_to_code(loader, loader.get_data(loader.path), loader.path)

    SourceFileLoader.source_to_code, SourceFileLoader.get_code = source_to_code, get_code  # type: ignore[method-assign, assignment]


class _Rewriter(ast.NodeTransformer):
    """Leaves alone lambdas, whose bytecode Keras may save, and decorated functions, which Numba may compile."""

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Lambda) or (isinstance(node, ast.FunctionDef) and node.decorator_list):
            return node
        self.generic_visit(node)
        calls_a_maker = isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in _MAKERS
        if isinstance(node, ast.expr) and (calls_a_maker or isinstance(node, (ast.Set, ast.SetComp))):
            return ast.copy_location(ast.Call(ast.Name(_HOOK, ast.Load()), [node], []), node)
        return node
