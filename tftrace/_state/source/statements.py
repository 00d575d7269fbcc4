"""Says, for each line of a function, which accesses running that line may make."""

import ast
import copy
import dis
import itertools
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from tftrace._state import places
from tftrace._state.caching import once_for_each
from tftrace._state.places import Owner
from tftrace._state.source import syntax
from tftrace._state.source.accesses import accesses_on_a_line
from tftrace._state.source.paths import Access, Argument, Hop, Path, Use

_NAMED = frozenset(dis.hasname)
_VARIABLES = frozenset({*dis.haslocal, *dis.hasfree})
COMPREHENSIONS = frozenset({"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"})
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")
_CHANGING_CALLS = syntax.CHANGING_METHODS | syntax.CHANGING_FUNCTIONS | syntax.SETTING_BY_NAME | {"acquire", "release"}
_WORD = re.compile(r"\w+")


def instructions_by_line(code: CodeType) -> dict[int, list[dis.Instruction]]:
    """Groups the instructions of the code by their line."""
    grouped: defaultdict[int, list[dis.Instruction]] = defaultdict(list)
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        grouped[line].append(instruction)
    return grouped


def global_or_attribute(instruction: dis.Instruction) -> str:
    """Returns the global or the attribute that an instruction names, or an empty string."""
    return instruction.argval if instruction.opcode in _NAMED else ""


@once_for_each
def names_by_offset(code: CodeType) -> dict[int, tuple[str, ...]]:
    """Returns the names that each instruction uses. One with a large argument begins at the prefix before it."""
    found, start = {}, None
    for instruction in dis.get_instructions(code):
        start = instruction.offset if start is None else start
        if instruction.opcode != dis.EXTENDED_ARG:
            found[start], start = _names_of(instruction), None
    return found


def _names_of(instruction: dis.Instruction) -> tuple[str, ...]:
    if instruction.opcode not in _NAMED and instruction.opcode not in _VARIABLES:
        return ()
    return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)


def likely_accesses(code: CodeType) -> tuple[Access, ...]:
    """Lists what code without source reads, calls and assigns to, for its guards."""
    found = []
    for line, instructions in instructions_by_line(code).items():
        loaded, stored = _paths_in(instructions)
        found += [Access(path, use, line, may_be_skipped=True) for path in loaded for use in (Use.READ, Use.CALL)]
        found += [Access(path, Use.WRITE, line) for path in stored]
    return tuple(found)


def possible_accesses(line: int, instructions: list[dis.Instruction]) -> tuple[Access, ...]:
    """Lists the accesses of a line without source, for a replay.

    Anything that the line names may be called, iterated over or changed in place.
    """
    loaded, stored = _paths_in(instructions)
    arguments = tuple(Argument(path, is_spread=True) for path in loaded)
    found = [Access(path, Use.CALL, line, arguments) for path in loaded]
    found += [Access(path, Use.ITERATE, line) for path in loaded]
    found += [Access(path, Use.WRITE, line) for path in stored]
    return (*found, Access(Path.made_of(loaded), Use.MUTATE, line))


def _paths_in(instructions: list[dis.Instruction]) -> tuple[list[Path], list[Path]]:
    """Returns the paths that may be loaded, and those that may be assigned to."""
    loaded: list[Path] = []
    stored: list[Path] = []
    # What the latest value on the stack may be.
    latest: list[Path] = []
    instructions = [each for each in instructions if each.opcode != dis.EXTENDED_ARG]
    effects = [dis.stack_effect(each.opcode, each.arg) for each in instructions]
    is_in_item = False
    for instruction, effect, next_effect in zip(instructions, effects, [*effects[1:], 0]):
        names, name = _names_of(instruction), global_or_attribute(instruction)
        attributes = [path.then(Hop.ATTRIBUTE, name) for path in latest or [Path.made_of(loaded)]] if name else []
        if is_in_item:
            is_in_item = False
        elif instruction.opcode in dis.hasconst and latest and next_effect == -1:
            latest, is_in_item = [path.then(Hop.ITEM, instruction.argval) for path in latest], True
        elif names and effect < 0:
            stored += [*attributes, *map(Path, names)] if effect == -1 else attributes
            latest = []
        elif name and effect == 0:
            latest = attributes
        else:
            # Loading a method adds to the stack just as loading a global does, so both are kept.
            loaded += [*latest, *map(Path, names[:-1])]
            latest = [*attributes, *map(Path, names[-1:])]
    return [*loaded, *latest], stored


class Statement(NamedTuple):
    """A simple statement, or the head of a compound one, together with any others that share its lines."""

    lines: range
    accesses: tuple[Access, ...]
    # Those that may change something, by their form or their name.
    changing: tuple[Access, ...]
    # For a `with` or a `for`: the lines of its block, from which it is come back to.
    block: range = range(0)
    is_with: bool = False
    # It loops by itself, and its accesses cover every pass.
    covers_its_passes: bool = False
    # It makes a generator, which may run after the statement has ended.
    has_generator: bool = False


class _Piece(NamedTuple):
    """One statement without the blocks under it."""

    node: ast.AST
    lines: range
    block: range


@once_for_each
def statements_of(code: CodeType) -> dict[int, Statement]:
    """Returns the statements of the code, by line.

    Where the source does not show what the code names on a line, all that it names is suspected.
    """
    file = _source_path(code.co_filename)
    is_generated = places.owner_of(code.co_filename) is Owner.GENERATED
    definitions = _source_around(file, code).definitions(code.co_name, code.co_firstlineno)
    pieces = [piece for definition in definitions for piece in _pieces_of(definition)]
    if is_generated:
        pieces = [piece._replace(node=_AsWritten().visit(piece.node)) for piece in pieces]
    by_line: dict[int, Statement] = {}
    for group in _by_shared_lines(pieces):
        statement = _statement_of(group, code)
        by_line.update(dict.fromkeys(statement.lines, statement))
    if is_generated and definitions:
        return by_line
    for line, instructions in instructions_by_line(code).items():
        names = {name for name in map(global_or_attribute, instructions) if name.isidentifier()}
        lines = by_line[line].lines if line in by_line else range(0)
        written = {word for number in lines for word in _WORD.findall(linecache.getline(file, number))}
        if not definitions or not names <= written:
            accesses = possible_accesses(line, instructions)
            by_line[line] = Statement(range(line, line + 1), accesses, accesses, has_generator=not definitions)
    return by_line


@once_for_each
def changes_anything(code: CodeType) -> bool:
    """Says whether a statement of the code may write to something outside its frame."""
    if code.co_name == "<lambda>" and not _names_a_change(code):
        # A lambda assigns to nothing, and its source can be found only by parsing its whole file.
        return False
    return any(statement.changing for statement in statements_of(code).values())


def _names_a_change(code: CodeType) -> bool:
    """Says whether the code, or code inside it, has the name of a call that changes something, or the keyword `out`."""
    names: list[object] = [*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars]
    for constant in code.co_consts:
        if type(constant) is CodeType and _names_a_change(constant):
            return True
        names += constant if type(constant) is tuple else [constant]
    return any(type(name) is str and (name in _CHANGING_CALLS or name == "out") for name in names)


def _source_path(file: str) -> str:
    """Parts of the standard library are frozen into the interpreter, and their source still lies beside the rest."""
    if not file.startswith("<frozen "):
        return file
    module = sys.modules.get(file.removeprefix("<frozen ").removesuffix(">"))
    return getattr(module, "__file__", None) or file


def _source_around(file: str, code: CodeType) -> syntax.SourceFile:
    """Parses the source around a function.

    A replay runs a few functions from each of many long files of Keras, so it parses a function alone if it can.
    """
    lines, first = linecache.getlines(file), code.co_firstlineno
    if 1 < first <= len(lines) and code.co_name != "<lambda>":
        indent = lines[first - 1].removesuffix(lines[first - 1].lstrip())
        last = max(line or first for _, line in dis.findlinestarts(code))
        rest = itertools.takewhile(lambda line: line.startswith((f"{indent} ", f"{indent}\t", "\n")), lines[last:])
        above = "\n" * (first - 2) + ("if True:\n" if indent else "\n")
        alone = syntax.SourceFile("".join([above, *lines[first - 1 : last], *rest]))
        if alone.tree.body:
            return alone
    return syntax.source_file(file)


def _pieces_of(definition: syntax.Definition) -> Iterator[_Piece]:
    if isinstance(definition, ast.Lambda):
        yield _Piece(definition.body, _span([definition]), range(0))
    else:
        for statement in definition.body:
            yield from _pieces(statement)


def _pieces(node: ast.AST) -> Iterator[_Piece]:
    blocks = {name: getattr(node, name) for name in _BLOCKS if hasattr(node, name)}
    if not blocks:
        yield _Piece(node, _span([node]), range(0))
        return
    head = copy.copy(node)
    for name in blocks:
        setattr(head, name, [])
    parts = [part for part in ast.walk(head) if part is not head and hasattr(part, "lineno")]
    if parts:
        lines = _span(parts)
        block = _span(node.body) if isinstance(node, (ast.With, ast.For)) else range(0)
        yield _Piece(head, range(min(lines.start, getattr(node, "lineno", lines.start)), lines.stop), block)
    if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        for inner in (inner for block in blocks.values() for inner in block):
            yield from _pieces(inner)


def _span(nodes: Sequence[ast.AST]) -> range:
    return range(min(vars(node)["lineno"] for node in nodes), max(vars(node)["end_lineno"] for node in nodes) + 1)


def _by_shared_lines(pieces: list[_Piece]) -> list[list[_Piece]]:
    groups: list[list[_Piece]] = []
    for piece in pieces:
        if groups and piece.lines.start < groups[-1][-1].lines.stop:
            groups[-1].append(piece)
        else:
            groups.append([piece])
    return groups


def _statement_of(group: list[_Piece], code: CodeType) -> Statement:
    accesses = accesses_on_a_line(piece.node for piece in group)
    kinds = {type(part) for piece in group for part in ast.walk(piece.node)}
    return Statement(
        range(group[0].lines.start, max(piece.lines.stop for piece in group)),
        accesses,
        tuple(access for access in accesses if _may_change(access, code)),
        block=group[0].block,
        is_with=isinstance(group[0].node, ast.With),
        covers_its_passes=ast.comprehension in kinds or ast.For in kinds,
        has_generator=ast.GeneratorExp in kinds,
    )


def _may_change(access: Access, code: CodeType) -> bool:
    if access.use is Use.WRITE:
        return bool(access.path.hops) or access.path.root not in (*code.co_varnames, *code.co_cellvars)
    if access.use is Use.CALL:
        name = access.path.last_name
        has_output = any(argument.keyword == "out" for argument in access.arguments)
        return has_output or (type(name) is str and name in _CHANGING_CALLS)
    return access.use is Use.MUTATE


class _AsWritten(ast.NodeTransformer):
    """Turns the loads and calls in AutoGraph's code back into the expressions that it made them from."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.func, ast.Attribute) or getattr(node.func.value, "id", "") != "ag__":
            return node
        if node.func.attr == "ld":
            return node.args[0]
        if node.func.attr != "converted_call":
            return node
        callee, positional, named = node.args[:3]
        return ast.copy_location(ast.Call(callee, _listed(positional), getattr(named, "keywords", [])), node)


def _listed(positional: ast.expr) -> list[ast.expr]:
    """Returns the positional arguments of a converted call. AutoGraph writes `f(a, *rest)` as `(a,) + tuple(rest)`."""
    if isinstance(positional, ast.BinOp):
        return [*_listed(positional.left), *_listed(positional.right)]
    if isinstance(positional, ast.Call):
        return [ast.copy_location(ast.Starred(positional.args[0], ast.Load()), positional)]
    return getattr(positional, "elts", [])
