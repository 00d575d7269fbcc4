"""Edits single statements of replayed Python: to go as they go in the other mode, or to end a long loop early."""

import ast
import contextlib
import functools
import itertools
import linecache
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Callable, NamedTuple, Optional

from tftrace._compat import replaying
from tftrace._compat.aliases import Tensor
from tftrace._compat.patching import Patches
from tftrace._replay.ops.interpreter import Turn
from tftrace._replay.sandbox.python_values import Glimpse, overlaid
from tftrace._replay.sandbox.sandbox import Sandbox
from tftrace._state import places
from tftrace._state.places import Spot
from tftrace._witness.calls import Batch

_ItemOf = Callable[[object, int], Tensor]


@dataclass(frozen=True, eq=False)
class Replacements:
    """What an assignment or a `return` is to give at each of its runs, or else a name that a lambda closes over."""

    values: Sequence[Glimpse]
    closed_over: str = ""


@dataclass(frozen=True)
class Forced:
    """What a statement is to do: raise `error`, end after `most_passes`, give `values`, or test `condition`."""

    file: str
    line: int
    condition: bool = False
    error: Optional[BaseException] = None
    most_passes: Optional[int] = None
    values: Optional[Replacements] = None
    # Set where `condition` is for the expression that begins here, and not for the head of the statement.
    column: Optional[int] = None


class Switch:
    """Decides what an edited statement does each time that it runs.

    It acts only on the replay, so other threads run the same code as they always did.
    """

    def __init__(self, forced: Forced, is_replaying: Callable[[], bool]) -> None:
        self.forced, self._is_replaying = forced, is_replaying
        self.is_on = True
        self.uses = 0

    def _acts(self) -> bool:
        acts = self.is_on and self._is_replaying()
        self.uses += acts
        return acts

    def test(self, value: object) -> object:
        return self.forced.condition if self._acts() else value

    def items(self, value: object) -> object:
        """Gives a `for` its items. A loop can be made to skip its body, but not to enter it."""
        return () if not self.forced.condition and self._acts() else value

    def value(self, value: object) -> object:
        assert self.forced.values is not None
        values = self.forced.values.values
        return overlaid(value, values[min(self.uses, len(values)) - 1]) if self._acts() else value

    def fail(self) -> None:
        if self.forced.error is not None and self._acts():
            raise self.forced.error

    def first_items(self, items: Iterable[object]) -> Iterator[object]:
        for index, item in enumerate(items):
            if index == self.forced.most_passes and self._acts():
                return
            yield item

    def passes(self) -> Iterator[bool]:
        """Yields, for one run of a `while`, whether it may take each further pass."""
        return (index != self.forced.most_passes or not self._acts() for index in itertools.count())


# The switches of every `forcing` that is open. An inner one compiles them in again.
_open_switches: list[Switch] = []


@contextlib.contextmanager
def forcing(statements: Sequence[Forced], sandbox: Sandbox) -> Iterator[list[Switch]]:
    """Temporarily gives the functions around these statements code that is compiled from an edited source.

    A switch that was never used shows that its statement could not be forced.
    """
    switches = [Switch(forced, sandbox.is_replaying_thread) for forced in statements]
    originals: list[tuple[FunctionType, CodeType]] = []
    files = {forced.file for forced in statements}
    _open_switches.extend(switches)
    try:
        for file in files:
            in_file = {switch.forced: switch for switch in _open_switches if switch.forced.file == file}
            edited = _edited_code(file, in_file)
            for function in sandbox.functions_in(file):
                old = function.__code__
                new = edited.get((old.co_name, old.co_firstlineno))
                if new is not None and new.co_freevars == old.co_freevars:
                    originals.append((function, old))
                    function.__code__ = new
        yield switches
    finally:
        for function, code in originals:
            function.__code__ = code
        for switch in switches:
            switch.is_on = False
            _open_switches.remove(switch)


def _edited_code(file: str, switches: dict[Forced, Switch]) -> dict[tuple[str, int], CodeType]:
    """Compiles the file with its switches.

    It returns the code of each function that holds one, by name and first line.
    """
    by_mark = {_mark(forced): switch for forced, switch in switches.items()}
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
        _Editor(list(switches)).generic_visit(tree)
        module = compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        # A notebook cell need not be plain Python.
        return {}
    found: dict[tuple[str, int], CodeType] = {}

    def with_switches(constant: object) -> object:
        if not isinstance(constant, CodeType):
            return by_mark.get(constant, constant) if type(constant) is str else constant
        constants = tuple(map(with_switches, constant.co_consts))
        if all(new is old for new, old in zip(constants, constant.co_consts)):
            return constant
        code = found[constant.co_name, constant.co_firstlineno] = constant.replace(co_consts=constants)
        return code

    with_switches(module)
    return found


def _mark(forced: Forced) -> str:
    """Returns the text that stands for a switch until the code is made, since the compiler takes only literals."""
    return f"tftrace's switch for line {forced.line}, {forced.most_passes}"


class _Editor(ast.NodeTransformer):
    """Puts a call of its switch into each forced statement."""

    def __init__(self, statements: list[Forced]) -> None:
        self._by_line = {forced.line: forced for forced in statements}

    def visit(self, node: ast.AST) -> object:
        forced = self._take_for(node)
        self.generic_visit(node)
        if forced is None:
            return node
        if isinstance(node, ast.expr) and forced.column is not None:
            return _call(forced, "test", node, node)
        if forced.values is not None:
            return _with_other_values(forced, forced.values.closed_over, node)
        if forced.error is not None:
            return [ast.copy_location(ast.Expr(_call(forced, "fail", node)), node), node]
        if forced.most_passes is not None:
            return _ending_early(forced, node)
        if isinstance(node, (ast.If, ast.While)):
            node.test = _call(forced, "test", node.test, node.test)
        elif isinstance(node, ast.For):
            node.iter = _call(forced, "items", node.iter, node.iter)
        return node

    def _take_for(self, node: ast.AST) -> Optional[Forced]:
        forced = self._by_line.get(getattr(node, "lineno", 0))
        if forced is None:
            return None
        if forced.column is not None:
            fits = isinstance(node, ast.expr) and node.col_offset == forced.column
        elif forced.values is not None and forced.values.closed_over:
            fits = isinstance(node, ast.Lambda)
        else:
            fits = isinstance(node, ast.stmt)
        return self._by_line.pop(forced.line) if fits else None


def _with_other_values(forced: Forced, name: str, node: ast.AST) -> ast.AST:
    if isinstance(node, ast.Lambda):
        # `(lambda name: body)(switch.value(name))`
        inner = ast.Lambda(ast.arguments([], [ast.arg(name)], None, [], [], None, []), node.body)
        given = _call(forced, "value", node.body, ast.Name(name, ast.Load()))
        node.body = ast.copy_location(ast.Call(inner, [given], []), node.body)
    elif isinstance(node, (ast.Assign, ast.Return)) and node.value is not None:
        node.value = _call(forced, "value", node.value, node.value)
    return node


def _ending_early(forced: Forced, node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.For):
        node.iter = _call(forced, "first_items", node.iter, node.iter)
    if not isinstance(node, ast.While):
        return [node]
    # The count is a local, since one statement can run inside itself, as that of `tf.while_loop` does.
    name = f"tftrace_passes_{forced.line}"
    start = ast.Assign([ast.Name(name, ast.Store())], _call(forced, "passes", node))
    may_go_on = ast.Call(ast.Attribute(ast.Name(name, ast.Load()), "__next__", ast.Load()), [], [])
    node.test = ast.copy_location(ast.BoolOp(ast.And(), [node.test, may_go_on]), node.test)
    return [ast.copy_location(start, node), node]


def _call(forced: Forced, method: str, place: ast.AST, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Constant(_mark(forced)), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), place)


class ShortLoops(NamedTuple):
    """Ends every loop of a call after the same number of passes in every mode.

    A chain of a thousand steps would take minutes eagerly, and its rounding would grow until any two runs differed.
    """

    passes: int
    # Where those loops were made.
    spots: tuple[Spot, ...] = ()

    @contextlib.contextmanager
    def in_eager_code(self, sandbox: Sandbox) -> Iterator[list[Switch]]:
        """Limits the loops of eager code.

        Eagerly each is a Python loop: the statement that AutoGraph converted, or the one in `tf.while_loop`.
        """
        lines = {replaying.eager_while_line(), *(spot[:2] for spot in self.spots)}
        patches = Patches()
        try:
            patches.replace(*replaying.ARRAY_ITEM[:2], functools.partial(_sharing_zeros, sandbox.is_replaying_thread))
            with forcing([Forced(*line, most_passes=self.passes) for line in lines], sandbox) as switches:
                yield switches
        finally:
            patches.undo()


def _sharing_zeros(is_replaying: Callable[[], bool], original: _ItemOf) -> _ItemOf:
    """Makes the unwritten items of a TensorArray share one tensor of zeros.

    A loop that ends early leaves most of its TensorArrays unwritten, and each gap would cost ops of its own.
    """
    zeros: weakref.WeakKeyDictionary[object, Tensor] = weakref.WeakKeyDictionary()

    def item_of(array: object, index: int) -> Tensor:
        items = replaying.array_items(array)
        if items[index] is None and is_replaying():
            items[index] = zeros[array] = zeros[array] if array in zeros else original(array, index)
        return original(array, index)

    return item_of


def spots_of(turns: Iterable[Turn]) -> tuple[Spot, ...]:
    """Returns where the loops were made, the longest first."""
    loops = sorted((turn for turn in turns if turn.is_loop), key=lambda turn: -turn.taken)
    stacks = dict.fromkeys(turn.step.stack for turn in loops)
    outside = (places.caller_spot(stack()) for stack in stacks)
    return tuple(dict.fromkeys(filter(None, outside)))


def first_batches(batches: Sequence[Batch], count: int) -> tuple[Batch, ...]:
    """Ends each pass over a dataset after so many batches. Without an end in them, a loop's own count ends it."""
    if all(batches):
        return tuple(batches)
    kept, in_pass = [], 0
    for batch in batches:
        in_pass = in_pass + 1 if batch else 0
        if in_pass <= count:
            kept.append(batch)
    return tuple(kept)
