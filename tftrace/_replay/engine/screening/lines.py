"""What each line of a function names and may change, read from its bytecode."""

import dis
import functools
from collections import defaultdict
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple, Optional

from tftrace._replay.engine.screening.caching import once_for_each
from tftrace._replay.engine.screening.trust import words

# The native methods that change their object.
CHANGING_METHODS = words(
    "add append appendleft byteswap clear difference_update discard extend extendleft fill frombytes fromlist insert "
    "intersection_update itemset move_to_end partition pop popitem popleft put remove resize reverse rotate seek "
    "setdefault setfield sort symmetric_difference_update truncate update write writelines "
    "__setitem__ __delitem__ __iadd__"
)
# The native functions that change an argument.
CHANGING_FUNCTIONS = words(
    "_count_elements delitem heapify heappop heappush heappushpop heapreplace iadd iconcat insort insort_left "
    "insort_right pack_into readinto setitem shuffle"
)
_SETTING_BY_NAME = frozenset({"setattr", "delattr", "__setattr__", "__delattr__"})
_GETTING_BY_NAME = frozenset({"getattr", "attrgetter", "methodcaller", "__getattribute__"})
_LOADS_OF_LOCALS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "STORE_FAST_LOAD_FAST", "LOAD_NAME")
_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_LEAVING = {dis.opmap.get(name) for name in ("WITH_EXCEPT_START", "POP_BLOCK")}
_TAKING_ITEMS = ("BINARY_SUBSCR", "BINARY_SLICE", "GET_ITER", "FOR_ITER", "UNPACK_", "CALL", "LIST_EXTEND", "DICT_")


class LineFacts(NamedTuple):
    """One line, as far as its instructions tell."""

    locals: tuple[str, ...] = ()
    globals: tuple[str, ...] = ()
    # Those that it reads, with the special methods that its statements call.
    attributes: frozenset[str] = frozenset()
    constants: frozenset[object] = frozenset()
    stored_attributes: frozenset[str] = frozenset()
    stored_globals: frozenset[str] = frozenset()
    # It assigns to an item, or works in place.
    changes_items: bool = False
    # The keys of all the items that it assigns to, where they are constants.
    stored_keys: Optional[tuple[object, ...]] = None
    takes_items: bool = True
    iterates: bool = False
    gets_by_name: bool = False
    sets_by_name: bool = False
    builds_text: bool = False
    # Known only once its names have been looked up.
    calls_numpy: bool = False
    # The ids of the locks that have been accounted for. A call on the line may return one of them again.
    locks: frozenset[int] = frozenset()

    @property
    def names(self) -> frozenset[str]:
        return self.attributes.union(self.globals, self.locals)


class CodeFacts(NamedTuple):
    """The lines of one code object."""

    by_line: dict[int, LineFacts]
    # Those that may change something.
    changing: frozenset[int]


def leaves_a_block(frame: FrameType) -> bool:
    """Python may report a line again on the way out of a `with`. A stop there would skip its `__exit__`."""
    return frame.f_code.co_code[frame.f_lasti] in _LEAVING


def jumps_back(frame: FrameType) -> bool:
    """Python 3.13 passes by the handlers of an exception that a trace function raises at such a jump."""
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap.get("JUMP_BACKWARD")


def line_at(frame: FrameType) -> int:
    return max(start for start in dis.findlinestarts(frame.f_code) if start[0] <= frame.f_lasti)[1] or frame.f_lineno


def instructions_by_line(code: CodeType) -> dict[int, list[dis.Instruction]]:
    grouped: defaultdict[int, list[dis.Instruction]] = defaultdict(list)
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname != "EXTENDED_ARG":
            grouped[line].append(instruction)
    return grouped


@once_for_each
def facts_of(code: CodeType) -> CodeFacts:
    grouped = instructions_by_line(code)
    by_line = {line: _read(instructions) for line, instructions in grouped.items()}
    for line, facts in by_line.items():
        if _begins_above(grouped[line]):
            # The rest of an expression, as `.append(x)` is after a line break.
            above = [by_line[other] for other in sorted(by_line) if other < line][-1:]
            by_line[line] = functools.reduce(_joined, above, facts)
    return CodeFacts(by_line, frozenset(line for line, facts in by_line.items() if _may_change(facts)))


def _read(instructions: Sequence[dis.Instruction]) -> LineFacts:
    def arguments(*prefixes: str) -> list[str]:
        given = [item.argval for item in instructions if item.opname.startswith(prefixes)]
        return [name for value in given for name in (value if type(value) is tuple else (value,))]

    def has(*prefixes: str) -> bool:
        return any(item.opname.startswith(prefixes) for item in instructions)

    attributes = set(arguments("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"))
    if has("SETUP_WITH", "BEFORE_WITH"):
        attributes.add("__enter__")
    in_globals = arguments("LOAD_GLOBAL", "LOAD_NAME")
    names = attributes.union(in_globals)
    in_place = has("INPLACE_") or any(item.opname == "BINARY_OP" and "=" in item.argrepr for item in instructions)
    return LineFacts(
        locals=tuple(dict.fromkeys(arguments(*_LOADS_OF_LOCALS))),
        globals=tuple(dict.fromkeys(in_globals)),
        attributes=frozenset(attributes),
        constants=frozenset(value for value in arguments("LOAD_CONST") if type(value) in (str, int)),
        stored_attributes=frozenset(arguments("STORE_ATTR", "DELETE_ATTR")),
        stored_globals=frozenset(arguments("STORE_GLOBAL", "DELETE_GLOBAL")),
        changes_items=in_place or has(*_ITEM_STORES),
        stored_keys=_stored_keys(instructions),
        takes_items=has(*_TAKING_ITEMS),
        iterates=has("GET_ITER", "UNPACK_") or not names.isdisjoint(("next", "__next__", "send")),
        builds_text=has("FORMAT_") or "format" in names or _joins_text(instructions),
        gets_by_name=not names.isdisjoint(_GETTING_BY_NAME),
        sets_by_name=not names.isdisjoint(_SETTING_BY_NAME),
    )


def _stored_keys(instructions: Sequence[dis.Instruction]) -> Optional[tuple[object, ...]]:
    """The key is the last thing loaded before `a[key] = ...` stores, or before `a[key] += ...` copies its operands."""
    keys = [
        first.argval
        for first, second in zip(instructions, instructions[1:])
        if first.opname == "LOAD_CONST" and not second.is_jump_target
        if second.opname in (*_ITEM_STORES, "DUP_TOP_TWO") or (second.opname, second.arg) == ("COPY", 2)
    ]
    stores = sum(item.opname in _ITEM_STORES for item in instructions)
    return tuple(keys) if keys and len(keys) == stores else None


def _joins_text(instructions: Sequence[dis.Instruction]) -> bool:
    """Whether a `+` or a `%` comes soon after a constant text."""
    for index, item in enumerate(instructions):
        if item.opname == "LOAD_CONST" and type(item.argval) is str:
            following = instructions[index + 1 : index + 3]
            if any(other.opname in ("BINARY_ADD", "BINARY_MODULO", "BINARY_OP") for other in following):
                return True
    return False


def _begins_above(instructions: Sequence[dis.Instruction]) -> bool:
    return instructions[0].opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")


def _joined(facts: LineFacts, above: LineFacts) -> LineFacts:
    return facts._replace(
        locals=(*facts.locals, *above.locals),
        globals=(*facts.globals, *above.globals),
        attributes=facts.attributes | above.attributes,
        takes_items=facts.takes_items or above.takes_items,
    )


def _may_change(facts: LineFacts) -> bool:
    stores = facts.stored_attributes or facts.stored_globals or facts.changes_items or facts.sets_by_name
    return bool(stores or facts.attributes & CHANGING_METHODS or facts.names & CHANGING_FUNCTIONS) or (
        "acquire" in facts.attributes or "release" in facts.attributes
    )
