"""Parsed source files, and questions about them."""

import ast
import functools
import linecache
import warnings
from collections.abc import Container, Iterable, Iterator
from typing import Callable, Optional, Union

from tftrace._state.places import Line, Owner, Spot, owner_of

Definition = Union[ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda]
# A function, or the top level of a file.
Body = Union[Definition, ast.Module]
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class SourceFile:
    """One file, parsed once for all who ask. A file that does not parse counts as empty."""

    def __init__(self, text: str) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            self.tree = ast.Module([], [])

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree))

    def definitions(self, name: str, line: int) -> list[Definition]:
        """The innermost function of that name around the line; every lambda that starts on it."""
        if name == "<lambda>":
            return [node for node in self.around(line) if isinstance(node, ast.Lambda) and node.lineno == line]
        return [node for node in self.around(line) if getattr(node, "name", None) == name][-1:]

    def enclosing(self, line: int) -> Optional[Definition]:
        named = [node for node in self.around(line) if not isinstance(node, ast.Lambda)]
        return named[-1] if named else None

    def around(self, line: int) -> list[Definition]:
        """The functions that hold the line, outermost first."""
        holding: list[ast.AST] = [self.tree]
        for node in holding:
            holding += [child for child in ast.iter_child_nodes(node) if _may_hold(child, line)]
        return [node for node in holding if isinstance(node, _DEFINITIONS)]


def source_file(file: str) -> SourceFile:
    return _parsed("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> SourceFile:
    return SourceFile(text)


def source_around(file: str, line: int) -> SourceFile:
    """Parses only the function that holds a line, since a library's files are long. Failing that, the whole file."""
    lines = linecache.getlines(file)
    # A function's first line may be that of its decorator.
    is_decorator = linecache.getline(file, line).lstrip().startswith("@")
    indices = range(line, len(lines)) if is_decorator else reversed(range(min(line, len(lines))))
    for first in (index for index in indices if lines[index].lstrip().startswith("def ")):
        indent = _indent_of(lines[first])
        end = next((at for at in range(first + 1, len(lines)) if _ends_block(lines[at], indent)), len(lines))
        if line > end:
            continue
        # The blank lines keep the line numbers, and the `if` allows the indentation.
        start = min(first, line - 1)
        before = "\n" * (start - 1) + "if True:\n" if indent else "\n" * start
        alone = _parsed(before + "".join(lines[start:end]))
        if alone.tree.body:
            return alone
        break
    return source_file(file)


def _indent_of(text: str) -> int:
    return len(text) - len(text.lstrip())


def _ends_block(text: str, indent: int) -> bool:
    return _indent_of(text) <= indent and text.lstrip()[:1] not in ("", "#", ")")


def spot_of(file: str, line: int) -> Spot:
    return file, line, getattr(source_file(file).enclosing(line), "name", "<module>")


def class_of_method(file: str, function: Body) -> Optional[str]:
    """The name of the class, where the function is a method that takes an instance first."""
    decorators = {getattr(decorator, "id", None) for decorator in getattr(function, "decorator_list", ())}
    if decorators & {"staticmethod", "classmethod"}:
        return None
    classes = (node for node in source_file(file).nodes if isinstance(node, ast.ClassDef))
    return next((node.name for node in classes if function in node.body), None)


def text_of(node: ast.AST, limit: int = 120) -> str:
    text = " ".join(ast.unparse(node).split())
    return text if len(text) <= limit else text[: limit - 3] + "..."


def lines_that_read(files: Iterable[str], name: str) -> Iterator[Spot]:
    """Yields the lines that read a variable, attribute or key of this name."""
    return _lines_with(files, lambda node: _reads(node, name))


def lines_that_write(files: Iterable[str], name: str, is_variable: bool) -> Iterator[Spot]:
    """Yields the lines that set or change something of this name. A plain assignment can only set a variable."""
    return _lines_with(files, lambda node: _writes(node, name) and (is_variable or not isinstance(node, ast.Name)))


def _lines_with(files: Iterable[str], is_wanted: Callable[[ast.AST], bool]) -> Iterator[Spot]:
    for file in files:
        for node in filter(is_wanted, source_file(file).nodes):
            yield spot_of(file, getattr(node, "lineno", 0))


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The methods of containers, buffers and arrays that change their object.
CHANGING_METHODS = words(
    "add append appendleft byteswap clear difference_update discard extend extendleft fill frombytes fromlist "
    "fromunicode insert intersection_update itemset move_to_end partition pop popitem popleft put remove resize "
    "reverse rotate setdefault setfield sort subtract symmetric_difference_update update "
    "__setitem__ __delitem__ __iadd__ __imul__ __ior__ __iand__ __isub__ __ixor__ __itruediv__"
)
# The native functions that change their first argument.
CHANGING_FUNCTIONS = words(
    "_count_elements _place at copyto delitem heapify heappop heappush heappushpop heapreplace iadd iand iconcat "
    "ifloordiv ilshift imatmul imod imul insort insort_left insort_right ior ipow irshift isub itruediv ixor "
    "pack_into putmask readinto setitem shuffle"
)
SETTING_BY_NAME = words("setattr delattr __setattr__ __delattr__")


def _is_named(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and str(node.slice.value) == name
    return getattr(node, "attr", None) == name or getattr(node, "id", None) == name


def _reads(node: ast.AST, name: str) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load) and _is_named(node, name)


def _writes(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in CHANGING_METHODS:
        return _is_named(node.func.value, name) or any(keyword.arg == name for keyword in node.keywords)
    if not isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
        return False
    return _is_named(node, name) or (isinstance(node, ast.Subscript) and _is_named(node.value, name))


def _may_hold(node: ast.AST, line: int) -> bool:
    if not hasattr(node, "lineno"):
        return True
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return first <= line <= (getattr(node, "end_lineno", None) or first)


def statements_at(file: str, line: int) -> list[ast.stmt]:
    nodes = source_file(file).nodes
    return [node for node in nodes if isinstance(node, ast.stmt) and node.lineno == line]


def loops_around(file: str, line: int) -> list[int]:
    """The first line of each loop or comprehension that holds the line, within the line's own function."""
    source = source_file(file)
    loops = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp)
    inside = ast.walk(source.enclosing(line) or source.tree)
    return [node.lineno for node in inside if isinstance(node, loops) and _may_hold(node, line)]


def raises(file: str, line: int) -> bool:
    """Whether the line is part of a `raise` or an `assert`."""
    nodes = [node for node in source_file(file).nodes if isinstance(node, (ast.Raise, ast.Assert))]
    return any(node.lineno <= line <= (node.end_lineno or 0) for node in nodes)


def cleans_up(file: str, line: int) -> bool:
    """Whether the line is the head of a `with` or a `try`, or lies in a `finally` or an `__exit__`."""
    for node in source_file(file).nodes:
        if isinstance(node, (ast.With, ast.Try)) and node.lineno <= line < max(node.body[0].lineno, node.lineno + 1):
            return True
        is_exit = isinstance(node, ast.FunctionDef) and node.name == "__exit__"
        block = node.body if isinstance(node, ast.FunctionDef) and is_exit else getattr(node, "finalbody", None)
        if block and block[0].lineno <= line <= (block[-1].end_lineno or 0):
            return True
    return False


def begins_a_finally(file: str, line: int) -> bool:
    blocks = (getattr(node, "finalbody", None) for node in source_file(file).nodes)
    return any(block and block[0].lineno == line for block in blocks)


def mutations_under(file: str, line: int) -> Iterator[tuple[str, int]]:
    """Each container that the statement's body adds to, with the line."""
    for statement in statements_at(file, line):
        for node in ast.walk(statement):
            method = node.func if isinstance(node, ast.Call) else None
            if isinstance(method, ast.Attribute) and method.attr in CHANGING_METHODS:
                yield text_of(method.value), method.lineno
            elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
                yield text_of(node.value), node.lineno


def numpy_calls(file: str, first: int, last: int) -> list[int]:
    """The lines in this range, within the function that holds the last, that call `np.something`."""
    source = source_file(file)
    calls = [node for node in ast.walk(source.enclosing(last) or source.tree) if isinstance(node, ast.Call)]
    from_numpy = [call for call in calls if text_of(call.func).startswith(("np.", "numpy.", "scipy."))]
    return sorted(call.lineno for call in from_numpy if first <= call.lineno <= last)


def _own_lines(node: ast.stmt) -> range:
    body = getattr(node, "body", None)
    return range(node.lineno, body[0].lineno if body else (node.end_lineno or 0) + 1)


def statement_lines(file: str, line: int) -> range:
    """The lines of the simple statement, or of a block's head, that hold this one. AutoGraph maps all to the first."""
    is_library = owner_of(file) is Owner.LIBRARY
    nodes = (source_around(file, line) if is_library else source_file(file)).nodes
    spans = (_own_lines(node) for node in nodes if isinstance(node, ast.stmt))
    return next((span for span in spans if line in span), range(line, line + 1))


def has_statement(lines: Container[Line], line: Line) -> bool:
    """Whether any line of the statement that holds this one is among the lines."""
    return any((line[0], number) in lines for number in statement_lines(*line))
