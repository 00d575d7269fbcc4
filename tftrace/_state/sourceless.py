"""Guesses at the accesses of code whose source is missing, or is no longer what was compiled.

It goes by the names on each line, and by how each instruction moves the stack. Both mean the same in every Python.
"""

import dis
from collections import defaultdict
from types import CodeType

from tftrace._state.caching import once_for_each
from tftrace._state.paths import Access, Argument, Hop, Path, Use

_NAMED = frozenset(dis.hasname)
_VARIABLES = frozenset({*dis.haslocal, *dis.hasfree})


def instructions_by_line(code: CodeType) -> dict[int, list[dis.Instruction]]:
    grouped: defaultdict[int, list[dis.Instruction]] = defaultdict(list)
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        grouped[line].append(instruction)
    return grouped


def global_or_attribute(instruction: dis.Instruction) -> str:
    """Empty for an instruction that names neither."""
    return instruction.argval if instruction.opcode in _NAMED else ""


@once_for_each
def names_by_offset(code: CodeType) -> dict[int, tuple[str, ...]]:
    """The names that each instruction uses. One with a large argument begins at the prefix before it."""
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
    """For guards: what the code reads, calls and assigns to."""
    found = []
    for line, instructions in instructions_by_line(code).items():
        loaded, stored = _paths_in(instructions)
        found += [Access(path, use, line, may_be_skipped=True) for path in loaded for use in (Use.READ, Use.CALL)]
        found += [Access(path, Use.WRITE, line) for path in stored]
    return tuple(found)


def possible_accesses(line: int, instructions: list[dis.Instruction]) -> tuple[Access, ...]:
    """For a replay: anything that the line names may be called, iterated over or changed in place."""
    loaded, stored = _paths_in(instructions)
    arguments = tuple(Argument(path, is_spread=True) for path in loaded)
    found = [Access(path, Use.CALL, line, arguments) for path in loaded]
    found += [Access(path, Use.ITERATE, line) for path in loaded]
    found += [Access(path, Use.WRITE, line) for path in stored]
    return (*found, Access(Path.made_of(loaded), Use.MUTATE, line))


def _paths_in(instructions: list[dis.Instruction]) -> tuple[list[Path], list[Path]]:
    """The paths that may be loaded, and those that may be assigned to."""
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
