"""Each way out that a fix names is applied, and must end the fault. Every wording for one run needs such a program."""

import ast
import functools
import re
from pathlib import Path

import pytest
from fixes import WAYS, of_errors, of_gradients, of_health, of_kernels, of_paths, of_state  # noqa: F401
from programs import assert_quiet, recorded
from stack import KERAS_3, loud, tf

from tftrace._explain.one_run import kinds

# By how each begins: the wordings that name no edit, or whose fault no program here can bring about.
NOT_APPLIED = {
    "Nothing": "names no edit",
    "Look at the values on this line": "names no edit",
    "Run this function eagerly": "needs a graph that fails for no known reason",
    ", or try TF_ENABLE_ONEDNN_OPTS=0": "needs a CPU on which oneDNN changes a result",
    "switch auto-clustering off": "needs a GPU, or a flag for the whole process",
    "See what ": "needs an op with a wrong gradient, other than a loss with labels",
    "If those draws must be independent": "is a note about a library",
    "For a new order each time": "is a note about one version of Keras",
    "Make the object forget it": "needs a cell of Keras 2",
}


@pytest.fixture(autouse=True)
def _no_seed_left_behind():
    tf.random.set_seed(None)
    yield
    tf.random.set_seed(None)


@functools.cache
def findings_of(program):
    tf.random.set_seed(None)
    return loud(recorded(program, None).explain_divergence(replay=WAYS[program][2]))


@pytest.mark.parametrize("program", WAYS, ids=lambda program: program.__name__)
def test_every_way_out_that_the_fix_names_works(program):
    kind, ways, _, beside = WAYS[program]
    if getattr(program, "needs_keras_3", False) and not KERAS_3:
        pytest.skip("Keras 2 does not have this fault")
    finding, *others = findings_of(program)
    assert [other.kind for other in others] == beside
    assert finding.kind == kind and all(way in finding.fix for way in ways), finding
    for way in ways:
        # The fix gives these options as text, ready to be pasted.
        options = (
            ast.literal_eval(finding.fix.partition(f"{way}(")[2][:-2]) if way == "set_experimental_options" else {}
        )
        tf.config.optimizer.set_experimental_options(options)
        tf.random.set_seed(None)
        try:
            assert_quiet(
                program,
                way,
            )
        finally:
            tf.config.optimizer.set_experimental_options({name: not value for name, value in options.items()})


def wordings():
    """For each `Fix(...)` in the source, the pieces of its text that are written out."""
    for file in Path(kinds.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Fix":
                parts = getattr(node.args[0], "values", node.args)
                text = "{}".join(part.value for part in parts if isinstance(part, ast.Constant))
                yield [piece for piece in re.split(r"\{\w*\}", text) if piece]


@pytest.mark.skipif(not KERAS_3, reason="some faults need Keras 3")
def test_every_wording_has_a_program_that_applies_it():
    given = [finding.fix for program in WAYS for finding in findings_of(program)]
    unapplied = [pieces for pieces in wordings() if not any(all(piece in fix for piece in pieces) for fix in given)]
    excuses = {next((start for start in NOT_APPLIED if each[0].startswith(start)), each[0]) for each in unapplied}
    assert excuses == set(NOT_APPLIED)


def test_an_object_with_variables_is_not_to_be_passed_in():
    assert "argument" not in findings_of(of_state.replaced_optimizer)[0].fix


def test_a_pipeline_is_not_told_to_take_an_argument():
    assert "pass it in" not in findings_of(of_state.changed_under_a_pipeline)[0].fix
