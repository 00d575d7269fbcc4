"""Lists the access paths, such as `self.config["warmup"]`, in a function's source."""

import ast
import dis
import enum
import functools
from dataclasses import dataclass
from types import CodeType
from typing import Optional, Union

from tftrace._state.syntax import MUTATORS, Body


class Hop(enum.Enum):
    """One step of a path, from an object to something that it holds or gives."""

    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    # The key or the attribute's name is itself a Path.
    COMPUTED_ITEM = enum.auto()
    COMPUTED_ATTRIBUTE = enum.auto()
    EACH = enum.auto()
    # What a call returns, which is known only once it has run.
    RESULT = enum.auto()


# Each hop with its key: the name of an attribute, the key of an item, the Path that computes either, or None.
Hops = tuple[tuple[Hop, object], ...]


@dataclass(frozen=True)
class Path:
    """An expression such as `self.config["warmup"]`: a name, and the hops from there."""

    root: str
    hops: Hops = ()

    def then(self, hop: Hop, key: object = None) -> "Path":
        return Path(self.root, (*self.hops, (hop, key)))

    @property
    def last_name(self) -> object:
        return self.hops[-1][1] if self.hops else self.root


class Use(enum.Enum):
    """What a line does with the value at the end of a path."""

    READ = enum.auto()
    # The source cannot show this. The observer decides it, once it sees what is called.
    PRINT = enum.auto()
    CALL = enum.auto()
    ITERATE = enum.auto()
    WRITE = enum.auto()
    # A write that builds on the old value: `+=`, `append`.
    MUTATE = enum.auto()


@dataclass(frozen=True)
class Access:
    """One use of a path in the source."""

    path: Path
    use: Use
    line: int
    # The arguments of a call, where each is a plain path.
    arguments: tuple[Optional[Path], ...] = ()
    # What is called by each call that has this access among its arguments.
    passed_to: tuple[Path, ...] = ()


# The root of a path that starts at an expression, as in `(a or b).rate`.
NO_ROOT = ""
_READS_EVERY_ATTRIBUTE = {"vars", "asdict", "astuple"}
_CONTAINER_VIEWS = {"items", "values", "keys", "copy"}


@functools.lru_cache(maxsize=2048)
def accesses_in(definition: Body) -> tuple[Access, ...]:
    finder = _AccessFinder()
    for node in definition.body if isinstance(definition.body, list) else [definition.body]:
        finder.visit(node)
    return tuple(dict.fromkeys(finder.found))


def accesses_in_bytecode(code: CodeType) -> tuple[Access, ...]:
    """For code without source: chains of attributes and constant keys."""
    found: list[Access] = []
    path: Optional[Path] = None
    key: list[object] = []
    line = code.co_firstlineno
    lines = dict(dis.findlinestarts(code))
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if path and not key and name in ("LOAD_ATTR", "LOAD_METHOD"):
            path = path.then(Hop.ATTRIBUTE, argument)
        elif path and not key and name == "LOAD_CONST":
            key = [argument]
        elif path and key and name == "BINARY_SUBSCR":
            path, key = path.then(Hop.ITEM, key[0]), []
        else:
            if path and not key and name == "STORE_ATTR":
                found.append(Access(path.then(Hop.ATTRIBUTE, argument), Use.WRITE, line))
            elif path:
                found += [Access(path, Use.READ, line), Access(path, Use.CALL, line)]
            line = lines.get(instruction.offset) or line
            loads = name.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST"))
            path, key = None, []
            if loads:
                # Python 3.13 can load two locals with one instruction.
                path = Path(argument if isinstance(argument, str) else argument[-1])
    return tuple(found)


def _as_lookup(call: ast.Call) -> Optional[tuple[ast.expr, ast.expr, Hop, Hop]]:
    """For `getattr(holder, key)` and `holder.get(key)`: both, and the hops for a constant and a computed key."""
    if isinstance(call.func, ast.Name) and call.func.id == "getattr" and len(call.args) > 1:
        return call.args[0], call.args[1], Hop.ATTRIBUTE, Hop.COMPUTED_ATTRIBUTE
    if isinstance(call.func, ast.Attribute) and call.func.attr == "get" and call.args:
        return call.func.value, call.args[0], Hop.ITEM, Hop.COMPUTED_ITEM
    return None


class _AccessFinder(ast.NodeVisitor):
    """Visits the statements of one function in order, and collects their accesses in `found`."""

    def __init__(self) -> None:
        self.found: list[Access] = []
        # Locals that stand for a longer path: `cfg = self.config`, `for block in self.blocks`.
        self._aliases: dict[str, Path] = {}
        # Locals that hold the result of a call: `log = logging.getLogger()`.
        self._results: dict[str, Path] = {}
        # Former aliases that were computed from what they stood for: `h = self.h`, and then `h = cell(h)`.
        self._built_from: dict[str, Path] = {}
        self._enclosing_callees: tuple[Path, ...] = ()

    def _add(self, path: Path, use: Use, line: int, arguments: tuple[Optional[Path], ...] = ()) -> None:
        passed_to = () if use in (Use.WRITE, Use.MUTATE) else self._enclosing_callees
        self.found.append(Access(path, use, line, arguments, passed_to))

    def _path(self, node: ast.AST, through_calls: bool = False) -> Optional[Path]:
        if isinstance(node, ast.Name):
            return self._aliases.get(node.id, Path(node.id))
        if isinstance(node, ast.Attribute):
            base = self._path(node.value, through_calls)
            return base and base.then(Hop.ATTRIBUTE, node.attr)
        if isinstance(node, ast.Subscript):
            return self._keyed(self._path(node.value, through_calls), node.slice, Hop.ITEM, Hop.COMPUTED_ITEM)
        if isinstance(node, ast.Call) and (lookup := _as_lookup(node)):
            return self._keyed(self._path(lookup[0], through_calls), *lookup[1:])
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "type" and len(node.args) == 1:
            base = self._path(node.args[0], through_calls)
            return base and base.then(Hop.ATTRIBUTE, "__class__")
        if isinstance(node, ast.Call) and through_calls:
            callee = self._path(node.func, through_calls)
            return callee and callee.then(Hop.RESULT)
        return None

    def _keyed(self, base: Optional[Path], key: ast.AST, fixed: Hop, computed: Hop) -> Optional[Path]:
        if base is None:
            return None
        if isinstance(key, ast.Constant):
            return base.then(fixed, key.value)
        if isinstance(key, ast.UnaryOp) and isinstance(key.op, ast.USub) and isinstance(key.operand, ast.Constant):
            return base.then(fixed, -key.operand.value) if isinstance(key.operand.value, int) else None
        return base.then(computed, self._path(key))

    def _note(self, node: ast.expr, use: Use, arguments: tuple[Optional[Path], ...] = ()) -> None:
        writes = use in (Use.WRITE, Use.MUTATE)
        path = Path(node.id) if isinstance(node, ast.Name) and use is Use.WRITE else self._path(node, True)
        if path is None:
            if isinstance(node, ast.Attribute) and not writes:
                self._add(Path(NO_ROOT).then(Hop.ATTRIBUTE, node.attr), Use.READ, node.lineno)
            if isinstance(node, ast.Call):
                self.visit(node)
            else:
                self.generic_visit(node)
            return
        self._add(path, use, node.lineno, arguments)
        self._visit_inner_expressions(node)

    def _visit_inner_expressions(self, node: ast.expr) -> None:
        """The keys and the arguments inside a path, which are accesses of their own."""
        while not isinstance(node, ast.Name):
            if isinstance(node, ast.Call):
                lookup = _as_lookup(node)
                if lookup is None:
                    self.visit(node)
                    return
                for argument in node.args:
                    if argument is not lookup[0]:
                        self.visit(argument)
                node = lookup[0]
            elif isinstance(node, (ast.Attribute, ast.Subscript)):
                if isinstance(node, ast.Subscript):
                    self.visit(node.slice)
                node = node.value

    def _visit_reference(self, node: Union[ast.Name, ast.Attribute, ast.Subscript]) -> None:
        stores = not isinstance(node.ctx, ast.Load)
        self._note(node, Use.WRITE if stores else Use.READ)
        if stores and isinstance(node, ast.Name):
            self._aliases.pop(node.id, None)
            self._results.pop(node.id, None)

    visit_Name = visit_Attribute = visit_Subscript = _visit_reference

    def visit_Call(self, node: ast.Call) -> None:
        if _as_lookup(node) and self._path(node, True):
            self._note(node, Use.READ)
            return
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if isinstance(node.func, ast.Attribute) and name in MUTATORS and self._path(node.func.value, True):
            self._note(node.func.value, Use.MUTATE)
        self._note(node.func, Use.CALL, tuple(map(self._path, node.args)))
        if name in _READS_EVERY_ATTRIBUTE and node.args and (whole := self._path(node.args[0])):
            self._add(whole.then(Hop.ATTRIBUTE, "__dict__"), Use.READ, node.lineno)
        outer, callee = self._enclosing_callees, self._callee(node)
        if callee is not None:
            self._enclosing_callees = (*outer, callee)
        # The file that `print` writes to is used, and not merely shown.
        files = [keyword for keyword in node.keywords if keyword.arg == "file"]
        for argument in [*node.args, *(keyword for keyword in node.keywords if keyword not in files)]:
            self.visit(argument)
        self._enclosing_callees = outer
        for keyword in files:
            self.visit(keyword)

    def _callee(self, call: ast.Call) -> Optional[Path]:
        callee = self._path(call.func, through_calls=True)
        if callee is None or callee.root not in self._results:
            return callee
        result = self._results[callee.root]
        return Path(result.root, result.hops + callee.hops)

    def visit_Assign(self, node: ast.Assign) -> None:
        path = self._path(node.value)
        target = node.targets[0]
        if path and isinstance(target, ast.Name) and len(node.targets) == 1:
            # The alias's own uses say which part of the object is read.
            self._note(node.value, Use.CALL)
            self.visit(target)
            self._aliases[target.id] = path
            return
        self.visit(node.value)
        for target in node.targets:
            stored = self._path(target)
            if stored and self._builds_on(node.value, stored):
                if isinstance(target, ast.Name) and target.id in self._aliases:
                    # Only the local changes here. The state does when the local is stored back.
                    self._built_from[target.id] = stored
                else:
                    self._note(target, Use.MUTATE)
            self.visit(target)
            if isinstance(target, ast.Name) and (result := self._path(node.value, through_calls=True)):
                self._results[target.id] = result

    def _builds_on(self, value: ast.expr, path: Path) -> bool:
        for part in ast.walk(value):
            if self._path(part) == path or (isinstance(part, ast.Name) and self._built_from.get(part.id) == path):
                return True
        return False

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.visit(node.value)
        self._note(node.target, Use.MUTATE)

    def _visit_loop_head(self, target: ast.expr, iterable: ast.expr) -> None:
        if self._path(iterable):
            self._note(iterable, Use.ITERATE)
        else:
            self.visit(iterable)
        self.visit(target)
        self._alias_elements(target, iterable)

    def _alias_elements(self, target: ast.expr, iterable: ast.expr) -> None:
        if isinstance(iterable, ast.Call):
            name = getattr(iterable.func, "attr", None) or getattr(iterable.func, "id", "")
            parts = target.elts if isinstance(target, ast.Tuple) else []
            if name == "zip":
                for part, argument in zip(parts, iterable.args):
                    self._alias_elements(part, argument)
            elif name == "enumerate" and len(parts) == 2 and iterable.args:
                self._alias_elements(parts[1], iterable.args[0])
            elif name in _CONTAINER_VIEWS and isinstance(iterable.func, ast.Attribute):
                self._alias_elements(parts[-1] if name == "items" and parts else target, iterable.func.value)
            return
        path = self._path(iterable)
        if path and isinstance(target, ast.Name):
            self._aliases[target.id] = path.then(Hop.EACH)

    def visit_For(self, node: ast.For) -> None:
        self._visit_loop_head(node.target, node.iter)
        for statement in [*node.body, *node.orelse]:
            self.visit(statement)

    def _visit_comprehension(self, node: Union[ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp]) -> None:
        outer = dict(self._aliases)
        for generator in node.generators:
            self._visit_loop_head(generator.target, generator.iter)
            for condition in generator.ifs:
                self.visit(condition)
        for part in (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,):
            self.visit(part)
        self._aliases = outer

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_comprehension

    def visit_FunctionDef(self, node: Union[ast.FunctionDef, ast.AsyncFunctionDef]) -> None:
        """The body of a nested function is read when it is called."""
        for part in filter(None, (*node.decorator_list, *node.args.defaults, *node.args.kw_defaults)):
            self.visit(part)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        """Its methods are read when they are called."""
