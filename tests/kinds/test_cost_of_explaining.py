"""Explaining repeats no run whose outcome it knows, and looks at each piece of code once."""

from collections import Counter

import pytest
from programs import X, assert_found, assert_quiet, explained
from stack import keras, np, tf

from tftrace._replay import examination, later_calls
from tftrace._replay.ops.runner import OpRunner
from tftrace._replay.outcomes import comparison
from tftrace._replay.running.executors import EagerPython, InterpretedGraph
from tftrace._replay.running.replayer import Replayer
from tftrace._replay.sandbox import follower
from tftrace._state import places
from tftrace._state.source import statements, syntax


@pytest.fixture
def runs(monkeypatch):
    """Counts the eager and the interpreted runs of an explanation."""
    counts, run = Counter(), Replayer.run

    def counted(replayer, call, executor, *changes):
        if isinstance(executor, EagerPython):
            counts["eager"] += 1
        elif isinstance(executor, InterpretedGraph):
            counts["noisy" if executor.noise else "interpreted"] += 1
        return run(replayer, call, executor, *changes)

    monkeypatch.setattr(Replayer, "run", counted)
    return counts


def calls_of(monkeypatch, owner, name):
    """A list that gets the arguments of each call."""
    calls, original = [], getattr(owner, name)

    def noted(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    # A replay would screen this as the user's code, and take back what it appends.
    noted.__code__ = noted.__code__.replace(co_filename="<frozen abc>")
    monkeypatch.setattr(owner, name, noted)
    return calls


def test_the_run_that_measures_a_loop_is_also_the_one_that_is_compared(runs):
    @tf.function
    def doubled(x):
        for _ in tf.range(5):
            x *= 2.0
        return x

    assert_quiet(doubled, X)
    assert runs == {"eager": 1, "interpreted": 1}


def test_the_run_that_tries_an_array_is_also_the_one_that_is_compared(runs):
    doubled = tf.function(lambda x: x * 2.0)
    assert_quiet(lambda: [doubled(np.full(3, call, "float32")) for call in range(3)])
    assert runs == {"eager": 3, "interpreted": 3}


def test_a_sound_fused_loss_costs_no_second_eager_run(runs):
    logits = tf.Variable([[0.5, -1.0, 2.0]])

    @tf.function
    def step(labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.nn.softmax_cross_entropy_with_logits(labels, logits))
        return tape.gradient(loss, logits)

    assert_quiet(step, tf.constant([[0.1, 0.8, 0.1]]))
    assert runs["eager"] == 1


def test_rounding_is_measured_once_for_the_python_and_the_compilers(runs):
    @tf.function
    def step(x):
        shifted = x
        if tf.executing_eagerly():
            shifted = x + 1.0
        return shifted, (x + 1e8) - 1e8

    report = explained(step, X)
    assert {finding.kind for finding in report.findings} >= {"mode-dependent-path", "graph-rewrite"}
    assert runs["noisy"] <= 5


def test_two_outcomes_are_compared_once(monkeypatch):
    compared = calls_of(monkeypatch, comparison, "mismatches")
    assert_quiet(tf.function(lambda x: x * 2.0), X)
    pairs = [args[:2] for args in compared]
    assert pairs and len(pairs) == len(set(pairs))


def test_code_that_changes_nothing_is_looked_at_once_in_a_run(monkeypatch):
    def entries(calls):
        with monkeypatch.context() as patch:
            entered = calls_of(patch, follower.PythonFollower, "_enter")
            assert_quiet(tf.function(lambda x: tf.nest.map_structure(keras.activations.tanh, [x] * calls)), X)
        return sum(places.owner_of(code.co_filename) is places.Owner.KERAS for _, _, code in entered)

    assert entries(20) == entries(2)


def test_only_ops_with_state_are_checked_for_effects(monkeypatch):
    checked = calls_of(monkeypatch, OpRunner, "_dispatch")
    total = tf.Variable(0.0)
    assert_quiet(tf.function(lambda x: total.assign_add(tf.reduce_sum(tf.exp(x)))), X)
    assert {op.type for _, op, *_ in checked} == {"AssignAddVariableOp", "ReadVariableOp"}


def test_a_lambda_is_parsed_only_if_it_names_a_change(monkeypatch):
    parsed = calls_of(monkeypatch, syntax, "source_file")
    assert not statements.changes_anything((lambda items: len(items)).__code__) and not parsed
    assert statements.changes_anything((lambda items: items.append(1)).__code__)
    assert statements.changes_anything((lambda rows: [row.pop() for row in rows]).__code__)
    assert statements.changes_anything((lambda x: np.exp(x, out=x)).__code__)


@pytest.mark.parametrize("odd_call", [3, 11])
def test_a_fault_that_needs_one_input_in_the_middle_of_the_range_is_found(odd_call):
    @tf.function
    def step(x):
        if tf.executing_eagerly() and np.max(x) == odd_call:  # here
            return x + 1.0
        return x

    assert_found(explained(lambda: [step(tf.fill([2], float(call))) for call in range(16)]), "mode-dependent-path")


def dear(x):
    """Takes so many ops that two eager runs use up `little_work`."""
    for _ in range(40):
        x = tf.identity(x)
    return x


@pytest.fixture
def little_work(monkeypatch):
    monkeypatch.setattr(later_calls, "_CHEAP_WORK", 60)


@pytest.mark.usefixtures("little_work")
def test_dear_python_is_run_again_only_for_calls_that_differ(runs):
    step = tf.function(dear)
    assert_quiet(lambda: [step(X) for _ in range(12)])
    assert runs == {"eager": 3, "interpreted": 12}


@pytest.mark.usefixtures("little_work")
@pytest.mark.parametrize("faulty", [True, False])
@pytest.mark.parametrize("odd", ["value", "branch", "shape", "latest"])
def test_a_fault_in_a_call_that_differs_is_found_in_dear_python(odd, faulty):
    count = tf.Variable(0.0)

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def step(x):
        count.assign_add(1.0)
        sign = {"value": x[0] > 50, "branch": count == 7, "shape": tf.size(x) == 2, "latest": count == 12}[odd]
        shift = tf.cond(sign, lambda: 1.0, lambda: 0.0) if odd == "branch" else tf.cast(sign, tf.float32)
        if faulty and tf.executing_eagerly():  # here
            x += shift
        return dear(x)

    seventh = {"value": 100 * X, "shape": X[1:]}.get(odd, X)

    def program():
        for call in range(12):
            step(seventh if call == 6 else X)

    if faulty:
        assert_found(explained(program), "mode-dependent-path")
    else:
        assert_quiet(program)


def test_an_outlier_is_replayed_where_there_are_too_many_ops_for_all_calls(monkeypatch):
    monkeypatch.setattr(examination, "_SAMPLE_OPS", 100)

    @tf.function
    def step(x):
        if tf.executing_eagerly():  # here
            x = tf.minimum(x, 50.0)
        return dear(x)

    assert_found(explained(lambda: [step(100 * X if call == 9 else X) for call in range(12)]), "mode-dependent-path")


@pytest.mark.parametrize("is_read", [False, True])
def test_a_changing_value_that_no_trace_reads_is_cleared_by_two_traces(monkeypatch, is_read):
    settings, traces = {"round": 0}, calls_of(monkeypatch, Replayer, "retrace")

    @tf.function
    def step(x):
        if (
            is_read and settings["round"] == 5  # here
        ):
            return -x
        return x

    @tf.function
    def switched_off(x):
        if is_read:
            return x * settings["round"]
        return x

    def program():
        for settings["round"] in range(10):
            (step if is_read else switched_off)(X)

    if is_read:
        assert_found(explained(program), "stale-state", "call 5")
    else:
        assert not assert_quiet(program).unchecked and len(traces) == 2
