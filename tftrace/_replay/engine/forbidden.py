"""The uses of lasting iterators and open files at which a replay stops, and which may be its finding."""

import dis
import re
import sys
from types import CodeType, FrameType
from typing import NamedTuple, Optional

from tftrace._replay.engine.screening.lines import instructions_by_line
from tftrace._replay.engine.stops import Stop

Line = tuple[str, int]


class _Use(NamedTuple):
    """A use on one line, with the names in its source, the last first."""

    stop: Stop
    names: list[str]


class ForbiddenUses:
    """Lives for one run. A line may name a thing and not reach it, as in a lambda or after an `else`.

    So the stop comes at the instruction that loads the name.
    """

    def __init__(self) -> None:
        self._by_line: dict[Line, dict[str, _Use]] = {}
        self._by_offset: dict[tuple[CodeType, int], Stop] = {}

    def add(self, text: str, stop: Stop) -> None:
        assert stop.spot is not None
        names = re.findall(r"[^\W\d]\w*", text.removeprefix("next("))[::-1]
        self._by_line.setdefault(stop.spot[:2], {})[names[0] if names else text] = _Use(stop, names)

    def are_on(self, line: Optional[Line]) -> bool:
        return line in self._by_line

    def before_line(self, frame: FrameType, number: int, line: Line) -> Optional[Stop]:
        """A stop for a use whose instruction cannot be told. For the others, the frame will report each instruction."""
        code = frame.f_code
        instructions = instructions_by_line(code).get(number, [])
        loads = [item for item in instructions if item.opname.startswith("LOAD_") and not _fills_closure(item, code)]
        inner = {name for item in loads if isinstance(item.argval, CodeType) for name in _names_in(item.argval)}
        for stop, names in self._by_line[line].values():
            name = next((name for name in names if name in inner or any(_loads(item, name) for item in loads)), None)
            if name is None and code.co_name not in ("<lambda>", "<genexpr>", "<listcomp>"):
                return stop
            self._by_offset.update(((code, item.offset), stop) for item in loads if name and _loads(item, name))
        frame.f_trace_opcodes = True
        if sys.version_info[:2] == (3, 12):
            # This version notices that flag only when a trace function is set.
            sys.settrace(sys.gettrace())
        return None

    def certain_on(self, frame: FrameType) -> Optional[Stop]:
        """The stop that this line will come to, whichever way it goes."""
        for item in instructions_by_line(frame.f_code).get(frame.f_lineno, []):
            if "JUMP" in item.opname:
                break
            if (frame.f_code, item.offset) in self._by_offset:
                return self._by_offset[frame.f_code, item.offset]
        return None

    def before_instruction(self, frame: FrameType) -> Optional[Stop]:
        code, offset = frame.f_code, frame.f_lasti
        while code.co_code[offset] == dis.EXTENDED_ARG:
            offset += 2
        return self._by_offset.get((code, offset))


def _loads(instruction: dis.Instruction, name: str) -> bool:
    given = instruction.argval
    return name in given if type(given) is tuple else type(given) is str and given == name


def _fills_closure(instruction: dis.Instruction, code: CodeType) -> bool:
    is_cell = instruction.opname.startswith("LOAD_FAST") and instruction.argval in (
        *code.co_cellvars,
        *code.co_freevars,
    )
    return is_cell or instruction.opname == "LOAD_CLOSURE"


def _names_in(code: CodeType) -> set[str]:
    names = {*code.co_names, *code.co_freevars, *(value for value in code.co_consts if type(value) is str)}
    return names.union(*(_names_in(value) for value in code.co_consts if isinstance(value, CodeType)))
