"""Every wording of a fix for two runs is quoted by a test that applies it. This only reads source, and runs nothing."""

import ast
import functools
from pathlib import Path

import tftrace

PACKAGE, TESTS = Path(tftrace.__file__).parent, Path(__file__).parents[1]
SOURCES = ("_explain/two_runs/**/*.py", "_explain/within_run.py", "_explain/workers.py", "_repeat/*.py")
FOLDERS = ("two_runs", "origins", "distributed")
# The wordings that name no edit, or whose fault no program here can bring about.
NOT_APPLIED = {
    "Nothing, unless the optimizer changes": "names no edit",
    "Nothing, if you put the results back in order": "names no edit",
    "Look at what this line takes": "names no edit",
    "Look for threads or processes": "names no edit",
    "Record both runs with log.section": "names no edit, and asks for a recording that shows more",
    "Record both again on a few rows": "names no edit, and asks for a recording that shows more",
    "Record both again with that row first": "names no edit, and asks for a recording that shows more",
    "Convert the same model without quantization": "names no edit, and asks for a recording that shows more",
    "install tf-keras": "needs Keras 3 and Keras 2 side by side, and its edit is to the installation",
    "'s result, install {}": "needs two versions of TensorFlow, and its edit is to the installation",
}


def nodes_in(files):
    return [node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))]


@functools.cache
def source_nodes():
    return nodes_in(file for pattern in SOURCES for file in PACKAGE.glob(pattern))


def calls_of(name, nodes):
    return [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") == name]


def text_of(node):
    """What a string literal has written out. Empty for any other node."""
    parts = node.values if isinstance(node, ast.JoinedStr) else [node]
    return "{}".join(part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str))


@functools.cache
def wordings():
    return list(filter(None, (text_of(call.args[0]) for call in calls_of("Fix", source_nodes()))))


@functools.cache
def quotes():
    nodes = nodes_in(file for folder in FOLDERS for file in (TESTS / folder).glob("*.py"))
    given = [call.args[1] for call in calls_of("assert_mended", nodes)]
    given += [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "quote"]
    return set(filter(None, map(text_of, given)))


def test_every_wording_is_applied_or_excused():
    assert [text for text in wordings() if not any(quote in text for quote in (*quotes(), *NOT_APPLIED))] == []


def test_each_quote_and_each_excuse_stands_for_one_wording():
    found = {quote: [text for text in wordings() if quote in text] for quote in (*quotes(), *NOT_APPLIED)}
    assert {quote: texts for quote, texts in found.items() if len(texts) != 1} == {}


def test_no_wording_that_is_applied_is_also_excused():
    excused = [text for text in wordings() if any(excuse in text for excuse in NOT_APPLIED)]
    assert [text for text in excused if any(quote in text for quote in quotes())] == []


def test_no_wording_lacks_its_mark():
    """mypy sees to those that go straight into a finding, but not to one that replaces a finding's own."""
    values = [node.value for node in source_nodes() if isinstance(node, ast.keyword) and node.arg == "fix"]
    for node in source_nodes():
        if isinstance(node, (ast.Assign, ast.AugAssign)):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if ast.unparse(target).lower().endswith("fix"):
                values.append(node.value)
    assert list(filter(None, map(text_of, values))) == []
