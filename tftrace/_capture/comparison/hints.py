"""Finds lines of the running program that no hook sees, such as NumPy's shuffling or scaling, by their words.

A hint only picks the lines that a finding shows. It must never decide a kind, a severity or a subject.
"""

import ast
import functools
import linecache
import re
from collections.abc import Iterable

from tftrace._log.events import Location
from tftrace._state import places
from tftrace._state.places import Owner, Spot

_NO_LOSS = r"^(?!.*(loss|tf\.reduce_|grad|optimizer|range\(|start)).*"
_TOPICS = {
    "order": r"shuffle|permut|sort|::\s*-1|choice\(|revers|\.integers\(|randint|roll\(|\[(order|idx|ind\w+|perm)\b",
    "batching": r"batch_size|batch\(|^BATCH|drop_remainder|split|\brange\(.*(,|//)|(slice|take|skip|iter)\(",
    "scaling": _NO_LOSS + r"([/*]=? *\d|/ *[\w.]*(std|max|scale)|(?i:normali[sz]|rescal|standardi[sz])|\.map\()",
    "values": _NO_LOSS + r"(\w[\])]* *(/|\*|-|\+)=? *[\w(]|astype|cast\(|\.std\(|\.mean\(|clip\(|log|pad_|::|where\()",
    "yielding": r"\byield\b",
    "loop": r"^for .* in ",
    "start": r"_weights\(|initializer|set_\w*seed|clone_model|restore\(|load_model|\.assign\(",
    "writes": r"(set|load)_weights\(|restore\(|(?<!rate)\.assign(_add|_sub)?\(|aggregat",
    "variables": r"trainable|_variables\[|_weights\[|\.variables\b|\.weights\b|stop_gradient",
    "rate": r"learning_rate|(\b|_)lr\b|\brate\b|^[A-Z_]*(RATE|LR)\b|[Ss]chedul|Decay|Plateau|momentum|beta_|epsilon",
    "update": r"clip|decay|assign_sub|assign_add|\.assign\(|constraint|accum|for \w+ in (grad|tape)",
    "state": r"optimizer\.(variables|iterations|set_weights|build)|zeros_like|\.compile\(|restore\(|load_|_config",
    "seed": r"seed|random\.|Dropout|Noise",
    "penalty": r"regulari[sz]|\.losses\b(?!\.)|add_loss|l2_loss|penalty|decay",
    "loss_choice": r"loss=|losses\.[A-Za-z]|\.compile\(.*[\"']|from_logits|smoothing|loss_weights",
    "reduction": r"reduction|reduce_sum|compute_average_loss",
    "shape": r"reshape|squeeze|expand_dims|ravel|flatten\(\)|None\]|newaxis|keepdims",
    "flag": r"training\s*=",
}
_PATTERNS = {topic: re.compile(pattern) for topic, pattern in _TOPICS.items()}
_NOT_CODE = re.compile(r"$|#|import |from |def |class |@|print\(|[\"']{3}")
_TEXT = re.compile(r"\"[^\"]+\"|'[^']+'")
_OPENS_A_RUN = re.compile(r"\b(record|section)\(")
_MOST_LINES = 12
_LONGEST_FILE = 5000


def hints_for(stack: Iterable[Spot]) -> dict[str, tuple[Location, ...]]:
    """From the user's functions on the stack, out to the recorded block, and the definitions that they name."""
    lines: list[tuple[str, int]] = []
    callers = []
    for file, line, _ in stack:
        if places.owner_of(file) is Owner.USER:
            numbers, is_outermost = _lines_around(file, "".join(linecache.getlines(file)), line)
            lines += [(file, number) for number in numbers]
            callers.append(places.locate((file, line, "")))
            if is_outermost:
                break
    found = {"callers": callers}
    for file, number in dict.fromkeys(lines):
        location = places.locate((file, number, ""))
        for topic in _topics_of(location.source):
            found.setdefault(topic, []).append(location)
    return {topic: tuple(located[:_MOST_LINES]) for topic, located in found.items()}


@functools.lru_cache(maxsize=4096)
def _topics_of(source: str) -> list[str]:
    code = _TEXT.sub('""', source).partition("#")[0]
    return [] if _NOT_CODE.match(code) else [topic for topic, pattern in _PATTERNS.items() if pattern.search(code)]


@functools.lru_cache(maxsize=8)
def _parse(text: str) -> list[ast.stmt]:
    try:
        return ast.parse(text).body if text.count("\n") <= _LONGEST_FILE else []
    except (SyntaxError, ValueError):
        return []


@functools.lru_cache(maxsize=64)
def _lines_around(file: str, text: str, line: int) -> tuple[list[int], bool]:
    """The lines of the enclosing function or recorded block, then of what it names; and whether it is the block."""
    body = _parse(text)
    top = next((node for node in body if line in _span(node)), None)
    if top is None:
        return [], False
    around = [node for node in ast.walk(top) if isinstance(node, ast.stmt) and line in _span(node)]
    blocks = [n for n in around if isinstance(n, ast.With) and _OPENS_A_RUN.search(linecache.getline(file, n.lineno))]
    definitions = {name: node for node in body for name in _defined_names(node)}
    reached: list[ast.stmt] = [blocks[-1] if blocks else top]
    if isinstance(top, ast.FunctionDef):
        # Two runs can be defined side by side in one function.
        functions = [node for node in around if isinstance(node, ast.FunctionDef)]
        if not blocks and len(functions) > 1:
            reached = [functions[1]]
        definitions.update((name, node) for node in top.body for name in _defined_names(node))
    for node in reached:
        for name in ast.walk(node):
            definition = definitions.get(name.id) if isinstance(name, ast.Name) else None
            if definition is not None and definition not in reached:
                reached.append(definition)
    return [number for node in reached for number in _span(node)], bool(blocks)


def _span(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _defined_names(node: ast.stmt) -> list[str]:
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else []
    return [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]
