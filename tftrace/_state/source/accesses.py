"""Lists the accesses in Python source. Recording and replay both learn from here what code reads, calls and writes."""

import ast
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Optional, Union

from tftrace._state.source.paths import NO_ROOT, Access, Argument, Hop, Path, Use
from tftrace._state.source.syntax import CHANGING_METHODS, Body

_Comprehension = Union[ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp]
_READS_EVERY_ATTRIBUTE = {"vars", "asdict", "astuple"}
_CONTAINER_VIEWS = {"items", "values", "keys", "copy"}
# Their values are new, and hold nothing that could be changed.
_SELF_CONTAINED = (ast.Lambda, ast.JoinedStr, ast.Compare, ast.UnaryOp, ast.Slice)


@functools.lru_cache(maxsize=2048)
def accesses_in(definition: Body) -> tuple[Access, ...]:
    """Lists the accesses of a whole function, to be followed as it starts."""
    finder = _FunctionFinder()
    for node in definition.body if isinstance(definition.body, list) else [definition.body]:
        finder.visit_statement(node)
    return tuple(dict.fromkeys(finder.found))


def accesses_on_a_line(nodes: Iterable[ast.AST]) -> tuple[Access, ...]:
    """Lists the accesses of the statements on one line, to be followed just before it runs."""
    first, *others = nodes
    finder = _Finder()
    finder.visit(first)
    with finder.perhaps_skipped():
        for node in others:
            finder.visit(node)
    return tuple(dict.fromkeys(finder.found))


class _Step(NamedTuple):
    """An expression as a hop from another, with the expressions that the hop itself evaluates."""

    base: ast.expr
    hop: Hop
    key: object
    inner: tuple[ast.expr, ...] = ()


class _Finder(ast.NodeVisitor):
    """Visits statements in order, and collects their accesses in `found`, just as they are written."""

    # Whether the accesses are followed before their lines are known to run.
    _READS_AHEAD = False

    def __init__(self) -> None:
        self.found: list[Access] = []
        # Locals that stand for a longer path: `cfg = self.config`, `for block in self.blocks`.
        self._aliases: dict[str, Path] = {}
        self._enclosing_callees: tuple[Path, ...] = ()
        self._may_be_skipped = False

    @contextlib.contextmanager
    def perhaps_skipped(self, may_be_skipped: bool = True) -> Iterator[None]:
        before, self._may_be_skipped = self._may_be_skipped, may_be_skipped
        yield
        self._may_be_skipped = before

    def _path(self, node: ast.AST) -> Path:
        if isinstance(node, ast.Name):
            return self._aliases.get(node.id) or Path(node.id)
        if isinstance(node, ast.Constant):
            return Path.of_constant(node.value)
        if step := self._step(node):
            return self._path(step.base).then(step.hop, step.key)
        if isinstance(node, ast.Call):
            return self._path(node.func).then(Hop.RESULT, self._arguments(node))
        if isinstance(node, ast.NamedExpr):
            return self._path(node.value)
        parts = [] if isinstance(node, _SELF_CONTAINED) else list(ast.iter_child_nodes(node))
        return Path.made_of([self._path(part) for part in parts if isinstance(part, (ast.expr, ast.comprehension))])

    def _step(self, node: ast.AST) -> Optional[_Step]:
        if isinstance(node, ast.Attribute):
            return _Step(node.value, Hop.ATTRIBUTE, node.attr)
        if isinstance(node, ast.Subscript):
            return _Step(node.value, *self._keyed(node.slice, Hop.ITEM, Hop.COMPUTED_ITEM), (node.slice,))
        return None

    def _keyed(self, key: ast.expr, fixed: Hop, computed: Hop) -> tuple[Hop, object]:
        if isinstance(key, ast.Constant):
            return fixed, key.value
        if isinstance(key, ast.UnaryOp) and isinstance(key.op, ast.USub):
            number = getattr(key.operand, "value", None)
            if isinstance(number, int):
                return fixed, -number
        path = self._path(key)
        return computed, path if path.is_plain else None

    def _arguments(self, call: ast.Call) -> tuple[Argument, ...]:
        arguments = []
        for given in call.args:
            if isinstance(given, ast.Starred):
                arguments.append(Argument(self._path(given.value), is_spread=True))
            else:
                arguments.append(Argument(self._path(given)))
        for keyword in call.keywords:
            arguments.append(Argument(self._path(keyword.value), keyword.arg or "", keyword.arg is None))
        return tuple(arguments)

    def _add(self, path: Path, use: Use, node: ast.expr, arguments: tuple[Argument, ...] = ()) -> None:
        passed_to = () if use in (Use.WRITE, Use.MUTATE) else self._enclosing_callees
        self.found.append(Access(path, use, node.lineno, arguments, passed_to, self._may_be_skipped, _last_name(node)))

    def _note(self, node: ast.expr, use: Use, arguments: tuple[Argument, ...] = ()) -> None:
        """Adds the access, and then those inside it: its keys, and the call or expression at which it starts."""
        binds_a_name = isinstance(node, ast.Name) and use is Use.WRITE
        self._add(Path(getattr(node, "id", "")) if binds_a_name else self._path(node), use, node, arguments)
        while step := self._step(node):
            for inner in step.inner:
                self.visit(inner)
            node = step.base
        if not isinstance(node, ast.Name):
            self.visit(node)

    def _forget(self, name: str) -> None:
        self._aliases.pop(name, None)

    def _alias(self, target: ast.expr, path: Path) -> None:
        if isinstance(target, ast.Name):
            self._aliases[target.id] = path
        elif isinstance(target, (ast.Tuple, ast.List)):
            for part in target.elts:
                self._alias(part, path.then(Hop.EACH))

    def _alias_elements(self, target: ast.expr, iterable: ast.expr) -> None:
        self._alias(target, self._path(iterable).then(Hop.EACH))

    def _visit_reference(self, node: Union[ast.Name, ast.Attribute, ast.Subscript]) -> None:
        stores = not isinstance(node.ctx, ast.Load)
        self._note(node, Use.WRITE if stores else Use.READ)
        if stores and isinstance(node, ast.Name):
            self._forget(node.id)

    visit_Name = visit_Attribute = visit_Subscript = _visit_reference

    def visit_Call(self, node: ast.Call) -> None:
        self._note(node.func, Use.CALL, self._arguments(node))
        self._visit_arguments(node)

    def _visit_arguments(self, call: ast.Call) -> None:
        for argument in (*call.args, *call.keywords):
            self.visit(argument)

    def visit_Assign(self, node: ast.Assign) -> None:
        path, unpacks = self._path(node.value), isinstance(node.targets[0], (ast.Tuple, ast.List))
        self._note(node.value, Use.ITERATE if unpacks else Use.READ)
        for target in node.targets:
            self.visit(target)
            self._alias(target, path)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        path = self._path(node.value)
        self.visit(node.value)
        self.visit(node.target)
        if path.is_plain:
            self._alias(node.target, path)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.visit(node.value)
        self._note(node.target, Use.MUTATE)

    def visit_Delete(self, node: ast.Delete) -> None:
        """Counts a deleted item as a change of its container too, whose order it changes."""
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                self._add(self._path(target.value), Use.MUTATE, target)
        self.generic_visit(node)

    def _visit_iteration(self, node: Union[ast.Starred, ast.YieldFrom]) -> None:
        if isinstance(getattr(node, "ctx", None), ast.Store):
            self.visit(node.value)
        else:
            self._note(node.value, Use.ITERATE)

    visit_Starred = visit_YieldFrom = _visit_iteration

    def visit_Compare(self, node: ast.Compare) -> None:
        self.visit(node.left)
        for operator, operand in zip(node.ops, node.comparators):
            if isinstance(operator, (ast.In, ast.NotIn)):
                self._note(operand, Use.ITERATE)
            else:
                self.visit(operand)

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self.visit(node.test)
        with self.perhaps_skipped():
            self.visit(node.body)
            self.visit(node.orelse)

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self.visit(node.values[0])
        with self.perhaps_skipped():
            for operand in node.values[1:]:
                self.visit(operand)

    def visit_withitem(self, node: ast.withitem) -> None:
        self._add(self._path(node.context_expr).then(Hop.ATTRIBUTE, "__enter__"), Use.CALL, node.context_expr)
        self.generic_visit(node)

    def visit_For(self, node: ast.For) -> None:
        self._note(node.iter, Use.ITERATE)
        self.visit(node.target)
        self._alias_elements(node.target, node.iter)
        for statement in (*node.body, *node.orelse):
            self.visit(statement)

    def _visit_comprehension(self, node: _Comprehension) -> None:
        outer = dict(self._aliases)
        # Its instructions may run in a frame of their own, so no name of theirs can be waited for.
        with self.perhaps_skipped(self._may_be_skipped and self._READS_AHEAD):
            for generator in node.generators:
                self._note(generator.iter, Use.ITERATE)
                for name in ast.walk(generator.target):
                    self._forget(getattr(name, "id", ""))
                self._alias_elements(generator.target, generator.iter)
                for condition in generator.ifs:
                    self.visit(condition)
            for part in (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,):
                self.visit(part)
        self._aliases = outer

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_comprehension

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = Path(NO_ROOT).then(Hop.MODULE, "." * node.level + (node.module or ""))
        self.found += [Access(module.then(Hop.ATTRIBUTE, name.name), Use.READ, node.lineno) for name in node.names]

    def visit_Lambda(self, node: ast.Lambda) -> None:
        """Visits only the defaults, since the body is read when it is called."""
        self.visit(node.args)

    def visit_FunctionDef(self, node: Union[ast.FunctionDef, ast.AsyncFunctionDef]) -> None:
        """The body of a nested function is read when it is called."""
        for part in filter(None, (*node.decorator_list, *node.args.defaults, *node.args.kw_defaults)):
            self.visit(part)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        """Visits nothing, since its methods are read when they are called."""


class _FunctionFinder(_Finder):
    """Reads a whole function before its locals are set, and so spells out what they will stand for.

    It also narrows a read to the part that is used, so that a guard watches `config["rate"]` and not all of `config`.
    """

    _READS_AHEAD = True

    def __init__(self) -> None:
        super().__init__()
        # Locals that hold the result of a call: `log = logging.getLogger()`.
        self._results: dict[str, Path] = {}
        # Former aliases that were computed from what they stood for: `h = self.h`, and then `h = cell(h)`.
        self._built_from: dict[str, Path] = {}

    def visit_statement(self, node: ast.AST) -> None:
        """Visits a statement at the top of the function. Whatever follows a branch that returns may be skipped too."""
        self.visit(node)
        self._may_be_skipped |= any(isinstance(part, ast.Return) for part in ast.walk(node))

    def _visit_branching(self, node: Union[ast.If, ast.While]) -> None:
        self.visit(node.test)
        with self.perhaps_skipped():
            for statement in (*node.body, *node.orelse):
                self.visit(statement)

    visit_If = visit_While = _visit_branching

    def _visit_perhaps(self, node: ast.AST) -> None:
        with self.perhaps_skipped():
            self.generic_visit(node)

    # AutoGraph's copy of a lambda cannot be told from another on its line, so its body is read with its function.
    visit_Lambda = visit_ExceptHandler = visit_match_case = _visit_perhaps

    def _path(self, node: ast.AST) -> Path:
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "type" and len(node.args) == 1:
            return self._path(node.args[0]).then(Hop.ATTRIBUTE, "__class__")
        return super()._path(node)

    def _step(self, node: ast.AST) -> Optional[_Step]:
        """Takes `getattr(holder, key)`, `holder.get(key)` and `os.getenv(key)` for hops too."""
        if not isinstance(node, ast.Call):
            return super()._step(node)
        if getattr(node.func, "id", "") == "getattr" and len(node.args) > 1:
            holder, *rest = node.args
            return _Step(holder, *self._keyed(rest[0], Hop.ATTRIBUTE, Hop.COMPUTED_ATTRIBUTE), tuple(rest))
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("get", "getenv") and node.args:
            holder = node.func.value
            if node.func.attr == "getenv":
                holder = ast.copy_location(ast.Attribute(holder, "environ", ast.Load()), node)
            return _Step(holder, *self._keyed(node.args[0], Hop.ITEM, Hop.COMPUTED_ITEM), tuple(node.args))
        return None

    def _forget(self, name: str) -> None:
        super()._forget(name)
        self._results.pop(name, None)

    def _alias_elements(self, target: ast.expr, iterable: ast.expr) -> None:
        if isinstance(iterable, ast.Call):
            name = _last_name(iterable.func)
            parts = target.elts if isinstance(target, ast.Tuple) else []
            if name == "zip":
                for part, argument in zip(parts, iterable.args):
                    self._alias_elements(part, argument)
            elif name == "enumerate" and len(parts) == 2 and iterable.args:
                self._alias_elements(parts[1], iterable.args[0])
            elif name in _CONTAINER_VIEWS and isinstance(iterable.func, ast.Attribute):
                self._alias_elements(parts[-1] if name == "items" and parts else target, iterable.func.value)
        elif isinstance(target, ast.Name) and self._path(iterable).is_plain:
            super()._alias_elements(target, iterable)

    def visit_Call(self, node: ast.Call) -> None:
        if self._step(node):
            self._note(node, Use.READ)
            return
        name = _last_name(node.func)
        if isinstance(node.func, ast.Attribute) and name in CHANGING_METHODS:
            self._note(node.func.value, Use.MUTATE)
        if name in _READS_EVERY_ATTRIBUTE and node.args:
            self._add(self._path(node.args[0]).then(Hop.ATTRIBUTE, "__dict__"), Use.READ, node)
        super().visit_Call(node)

    def _visit_arguments(self, call: ast.Call) -> None:
        outer = self._enclosing_callees
        self._enclosing_callees = (*outer, self._callee(call))
        # The file that `print` writes to is used, and not merely shown.
        files = [keyword for keyword in call.keywords if keyword.arg == "file"]
        for argument in [*call.args, *(keyword for keyword in call.keywords if keyword not in files)]:
            self.visit(argument)
        self._enclosing_callees = outer
        for keyword in files:
            self.visit(keyword)

    def _callee(self, call: ast.Call) -> Path:
        callee = self._path(call.func)
        result = self._results.get(callee.root)
        return callee if result is None else Path(result.root, result.hops + callee.hops)

    def visit_Assign(self, node: ast.Assign) -> None:
        path, target = self._path(node.value), node.targets[0]
        if path.is_plain and isinstance(target, ast.Name) and len(node.targets) == 1:
            # The alias's own uses say which part of the object is read.
            self._note(node.value, Use.CALL)
            self.visit(target)
            self._alias(target, path)
            return
        self.visit(node.value)
        for target in node.targets:
            stored = self._path(target)
            if stored.is_plain and self._builds_on(node.value, stored):
                if isinstance(target, ast.Name) and target.id in self._aliases:
                    # Only the local changes here. The state does when the local is stored back.
                    self._built_from[target.id] = stored
                else:
                    self._note(target, Use.MUTATE)
            self.visit(target)
            if isinstance(target, ast.Name) and path.root != NO_ROOT:
                self._results[target.id] = path

    def _builds_on(self, value: ast.expr, path: Path) -> bool:
        for part in ast.walk(value):
            if isinstance(part, ast.Name) and self._built_from.get(part.id) == path:
                return True
            if (isinstance(part, ast.Name) or self._step(part)) and self._path(part) == path:
                return True
        return False

    def visit_withitem(self, node: ast.withitem) -> None:
        self.generic_visit(node)


def _last_name(node: ast.expr) -> Optional[str]:
    return getattr(node, "attr", None) or getattr(node, "id", None)
