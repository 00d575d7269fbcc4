"""Names never decide: a program gets the same findings under any names, and from a log that holds no source."""

import ast
import importlib.util
import inspect
import linecache
import random
import sys
from pathlib import Path

import pytest
import test_paths
import test_skipped_python
import test_stale_state
from programs import recorded
from renaming import MISLEADING, renamed
from stack import tf

import tftrace

SEEDS = range(2)
HEADER = "import random\nimport tensorflow as tf\nX = tf.constant([1.0, -2.0, 3.0])\n"
HEADER += "def _three_calls(function):\n    for _ in range(3):\n        function(X)\n"

_SNAPSHOTS = ast.parse((Path(__file__).parents[1] / "snapshots" / "snapshot_programs.py").read_text(encoding="utf-8"))
# The source of a function, and the arguments to call it with.
PROGRAMS = {node.name: (ast.unparse(node), ()) for node in _SNAPSHOTS.body if isinstance(node, ast.FunctionDef)}
HEADER += PROGRAMS.pop("_descend")[0] + "\n"
# Those have no classes or attributes, and none is correct.
for _program in (
    test_stale_state.rebound_variable,
    test_skipped_python.first_call_flag,
    test_skipped_python.replay_buffer_sample,
    test_paths.flag_set_in_a_branch_not_taken,
):
    PROGRAMS[f"{_program.__name__}-faulty"] = inspect.getsource(_program), (True,)
    PROGRAMS[f"{_program.__name__}-corrected"] = inspect.getsource(_program), (False,)


def _summary(report):
    return report.verdict, sorted((finding.kind, finding.severity) for finding in report.findings)


def _summaries(source, args, folder):
    """What tftrace says without replay and with it: first in the process, then from logs without source."""
    folder.mkdir()
    path = folder / "program.py"
    path.write_text(HEADER + source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("renamed_program", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        tf.random.set_seed(None)
        log = recorded(getattr(module, ast.parse(source).body[0].name), *args)
        live = []
        for replay in (False, True):
            live.append(_summary(log.explain_divergence(replay=replay)))
            log.save(folder / f"{replay}.tftrace", omit=["source"])
    finally:
        del sys.modules[spec.name]
    # Whoever opens such a log does not have the file either.
    path.unlink()
    linecache.checkcache(str(path))
    logs = [tftrace.load(folder / f"{replay}.tftrace") for replay in (False, True)]
    return live, [_summary(log.explain_divergence()) for log in logs]


@pytest.mark.parametrize("name", PROGRAMS)
def test_findings_do_not_depend_on_names_or_source(name, tmp_path):
    source, args = PROGRAMS[name]
    expected, loaded = _summaries(source, args, tmp_path / "original")
    _, found_with_replay = expected[1]
    assert bool(found_with_replay) != name.endswith("corrected")
    assert loaded == expected
    for seed in SEEDS:
        other = renamed(source, random.Random(f"{name} {seed}"))
        assert _summaries(other, args, tmp_path / str(seed)) == (expected, expected), other


# A shuffle seldom puts a word where it would mislead, so these put every word in the places that matter most.
TEMPLATES = {
    "stale-state": """
def program():
    class Model:
        gain = 1.0

        def NAME(self, x, gain):
            self.total.assign_add(x * gain)

        @tf.function
        def step(self, x):
            self.NAME(x, self.gain)

    model = Model()
    model.total = tf.Variable(X)
    for model.gain in (1.0, 2.0):
        model.step(X)
""",
    "missing-gradient": """
def program():
    NAME = tf.Variable(2.0, name="NAME")
    with tf.GradientTape() as tape:
        loss = tf.round(NAME)
    tape.gradient(loss, NAME)
""",
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_no_word_is_special(kind, tmp_path):
    expected, _ = _summaries(TEMPLATES[kind].replace("NAME", "plain"), (), tmp_path / "plain")
    _, found_with_replay = expected[1]
    assert [found for found, _ in found_with_replay] == [kind]
    special = {}
    for index, word in enumerate(MISLEADING):
        summaries = _summaries(TEMPLATES[kind].replace("NAME", word), (), tmp_path / str(index))
        if summaries != (expected, expected):
            special[word] = summaries
    assert not special, expected
