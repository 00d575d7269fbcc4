"""A replay undoes what it wrote, and nothing else."""

import array
import collections
import importlib.util
import random
import sys
import threading
import types

import devices
import effects
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import X, assert_found, assert_quiet, recorded, unchecked
from stack import keras, np, tf

from tftrace._replay.sandbox import trust
from tftrace._replay.sandbox.undoing import change_to
from tftrace._state import places
from tftrace._state.source.syntax import CHANGING_METHODS


@pytest.mark.parametrize("company", list(effects.COMPANY)[1:])
def test_another_thread_may_write_what_the_step_reads(company):
    assert effects.harms_of("list", company=company) == []


def test_a_program_under_import_is_guarded_too():
    assert effects.harms_of("savetxt", is_imported=True) == []


@pytest.fixture
def between_ops(monkeypatch):
    """Has a new thread do something during each of a replay's products, as a pool's worker might."""

    def arrange(action):
        def change(op):
            if op.type == "Mul":
                thread = threading.Thread(target=action)
                # The thread is the device's doing, and the guard on new threads must not take it for the replay's.
                with monkeypatch.context() as patch:
                    patch.setattr("tftrace._replay.sandbox.sandbox._audited", [])
                    thread.start()
                thread.join()
            return op

        devices.imitate(monkeypatch, change)

    return arrange


def test_what_an_unforeseen_thread_adds_to_a_keras_object_or_beside_the_replays_writes_stays(between_ops):
    class Agent(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.frames = 0

        def call(self, x):
            shared.append("step")
            return x * 2

    agent, shared, added = Agent(), [], []
    agent.memory = collections.deque()
    log = recorded(lambda step: (step(X), step(X)), tf.function(lambda x: agent(x)))
    before = list(shared)

    def act():
        added.append(1)
        shared.append("actor")
        agent.memory.append(1)
        agent.frames += 1

    between_ops(act)
    log.explain_divergence()
    assert added and shared == before + ["actor"] * len(added)
    assert len(agent.memory) == agent.frames == len(added)


def test_a_write_that_cannot_be_told_from_another_threads_is_reported(between_ops):
    state = types.SimpleNamespace(count=0)

    def step(x):
        state.count += 1
        return x * 2

    log = recorded(tf.function(step), X)
    between_ops(lambda: setattr(state, "count", state.count + 100))
    assert "state.count is not as it was before the replay" in unchecked(log.explain_divergence())


def test_a_value_that_a_running_thread_uses_is_not_set_back():
    config, done, seen = {"gain": 1.0, "other": 1}, threading.Event(), set()

    def watch(key):
        while not done.wait(0.001):
            seen.add(config["gain"] if key == "gain" else config["other"])

    def only_the_other():
        while not done.wait(0.001):
            seen.add(config["other"])

    step = tf.function(lambda x: x * config["gain"])  # here
    log = recorded(lambda: [step(X) for config["gain"] in (1.0, 2.0)])
    reports = []
    for target in (lambda: watch("gain"), only_the_other):
        done.clear()
        thread = threading.Thread(target=target)
        thread.start()
        reports.append(log.explain_divergence())
        done.set()
        thread.join()
    assert "which another thread uses" in unchecked(reports[0]) and seen <= {2.0, 1} and config["gain"] == 2.0
    assert not any(finding.confirmed for finding in reports[0].findings)
    assert_found(reports[1], "stale-state")


def test_a_file_that_was_edited_after_its_import_is_still_screened(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("seen = []\ndef step(x):\n    seen.append(1)\n    return x\n")
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("edited", path))
    module.__spec__.loader.exec_module(module)
    path.write_text("seen = []\ndef step(x):\n    x = x + 0\n    return x\n")
    recorded(tf.function(module.step, autograph=False), X).explain_divergence()
    assert module.seen == [1]


@pytest.mark.parametrize(
    "statement",
    ["rows[key].append(1)", "rows['a'] += [1]", "box.count += 1", "list(rows.values())[0].append(1)", "values[0] += 1"],
)
def test_code_without_source_is_undone(statement):
    names = {"rows": {"a": []}, "key": "a", "box": types.SimpleNamespace(count=0), "values": np.zeros(1)}
    exec(compile(f"def step(x):\n    {statement}\n    return x", "<typed in>", "exec"), names)
    log = recorded(tf.function(names["step"], autograph=False), X)
    before = repr([names[name] for name in ("rows", "box", "values")])
    assert "stopped" not in unchecked(log.explain_divergence())
    assert repr([names[name] for name in ("rows", "box", "values")]) == before


def test_a_nested_branch_of_a_library_is_screened_on_a_later_visit(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    source = "import os\nn = [0]\ndef note(fd):\n    n[0] += 1\n    if n[0] > 3:\n        os.write(fd, b'x')\n"
    (tmp_path / "site-packages" / "noting.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    noting = importlib.import_module("noting")
    del sys.modules["noting"]
    with open(tmp_path / "file", "wb") as file:
        number = file.fileno()
        log = recorded(tf.function(lambda x: (noting.note(number), noting.note(number), x)[2], autograph=False), X)
        log.explain_divergence()
    assert (tmp_path / "file").read_bytes() == b""


def test_an_op_that_would_reach_a_server_is_not_run():
    def step(x):
        if tf.executing_eagerly():
            data = tf.data.experimental.to_variant(tf.data.Dataset.range(1))
            # With no such protocol, the op could reach nothing even if it were run.
            tf.raw_ops.RegisterDataset(dataset=data, address="nowhere", protocol="none", external_state_policy=0)
        return x

    assert "its op RegisterDataset" in unchecked(recorded(tf.function(step), X).explain_divergence())


def test_a_folder_named_tensorflow_does_not_make_its_packages_tensorflow():
    packages = "/home/me/envs/tensorflow/lib/python3.11/site-packages"
    assert not places.is_tensorflow(f"{packages}/numpy/lib/npyio.py")
    assert places.is_tensorflow(tf.__file__)


def test_the_questions_of_os_path_are_trusted_on_windows_too():
    asking = ["nt._path_exists", "nt._path_isdir", "nt._path_normpath", "nt._getfullpathname", "_winapi.LCMapStringEx"]
    assert all(map(trust.only_computes, asking))
    assert not any(map(trust.only_computes, ["nt.write", "nt.unlink", "_winapi.CreateFile", "google.cloud.x.upload"]))


def test_tables_and_scientific_functions_keep_the_verdict():
    import pandas as pd
    import scipy.linalg
    import scipy.special
    import scipy.stats
    from sklearn.preprocessing import StandardScaler

    frame, scaler = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 5.0]}), StandardScaler().fit([[0.0], [2.0]])
    config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=2)

    def step(x):
        tf.debugging.assert_shapes([(x, ("n",))])
        tf.nest.assert_same_structure([x], [x])
        numbers = [frame["a"].mean(), frame.to_numpy().sum(), scaler.transform([[1.0]])[0, 0], scipy.special.erf(1)]
        numbers += [scipy.linalg.inv(np.eye(2))[0, 0], scipy.stats.norm.cdf(1), config.HasField("gpu_options")]
        return x * float(sum(numbers) + config.intra_op_parallelism_threads)

    assert not assert_quiet(tf.function(step, autograph=False), X).unchecked


@pytest.mark.parametrize(
    "make",
    [
        lambda: [2, 1],
        lambda: {0: 1, 1: 2},
        lambda: collections.OrderedDict({0: 1, 1: 2}),
        lambda: {0, 1},
        lambda: collections.deque([2, 1]),
        lambda: bytearray([2, 1]),
        lambda: array.array("b", [2, 1]),
        lambda: np.array([2, 1]),
    ],
)
def test_every_method_that_changes_a_container_is_listed(make):
    changing = set()
    for name in (name for name in dir(make()) if not name.startswith("_") and name not in ("dump", "tofile")):
        for arguments in [(), (0,), (1,), (7,), ([0],), ([7],), ({7: 7},), (b"x",), (0, 7), (7, 7)]:
            container = make()
            try:
                getattr(container, name)(*arguments)
            except Exception:
                continue
            if repr(container) != repr(make()):
                changing.add(name)
    assert changing and changing <= CHANGING_METHODS


EDITS = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3), st.integers(0, 3)), max_size=4)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(size=st.integers(0, 8), edits=EDITS, later=st.integers(0, 3), kind=st.sampled_from([list, collections.deque]))
def test_any_edit_of_a_sequence_is_undone_and_later_appends_stay(size, edits, later, kind):
    sequence = kind(object() for _ in range(size))
    before, change, edited = list(sequence), change_to(sequence), list(sequence)
    for start, removed, added in edits:
        edited[start : start + removed] = [object() for _ in range(added)]
    sequence.clear()
    sequence.extend(edited)
    change.close()
    appended = [object() for _ in range(later)]
    sequence.extend(appended)
    assert change.undo() and list(sequence) == before + appended


def test_only_the_elements_that_were_written_are_undone():
    values = np.array([np.nan, 1.0, 2.0])
    change = change_to(values)
    values[1] = 5
    change.close()
    values[2] = 7
    assert change.undo() and np.array_equal(values, [np.nan, 1, 7], equal_nan=True)


def test_a_generator_from_which_another_has_drawn_since_is_not_rewound():
    generator = random.Random(0)
    change = change_to(generator)
    generator.random()
    change.close()
    theirs = generator.random()
    assert not change.undo() and generator.random() != theirs
