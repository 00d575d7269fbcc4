"""Each program holds something harmless that looks like a cause. Only an experiment can tell it from the real one."""

import random
import threading

import msgspec
import pytest
from every_event import filled
from programs import X, assert_found, explained
from stack import line_of, loud, np, tf

import tftrace
from tftrace._explain.one_run.verdict import explain_run
from tftrace._log import causes
from tftrace._log.causes import CAUSE_TYPES
from tftrace._log.comparison import Weights
from tftrace._log.events import Failure, Gradient, GradientSite, OptimizerInfo, Source, Trace, Update
from tftrace._log.evidence import Evidence, Intervention, Observation, Rule
from tftrace._replay.running.forcing import Forced, forcing
from tftrace._replay.sandbox.sandbox import Sandbox

ANY_LENGTH = [tf.TensorSpec([None])]


def unused_array_write_beside_a_branch():
    @tf.function
    def step(x):
        tf.TensorArray(tf.float32, size=1).write(0, x[0])
        if tf.executing_eagerly():  # here
            x = x * 2
        return x

    step(X)


def idle_branch_before_the_guilty_one():
    @tf.function(input_signature=ANY_LENGTH)
    def step(x):
        if tf.executing_eagerly():
            print("eager")
        if x.shape[0] is None:  # here
            x = x * 2
        return x

    step(X)


def idle_branch_before_a_value():
    @tf.function(input_signature=ANY_LENGTH)
    def step(x):
        if tf.executing_eagerly():
            print("eager")
        return x / (x.shape[0] or 1)  # here

    step(X)


def branch_at_the_end_of_a_with_block():
    weight = tf.Variable(1.0)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * x)
            if tf.executing_eagerly():  # here
                loss += weight**2
        return tape.gradient(loss, weight)

    step(X)


def branch_inside_an_innocent_tensor_loop():
    @tf.function
    def step(x):
        for _ in tf.range(3):
            if tf.inside_function():  # here
                x = x * 2
        return x

    step(X)


def two_branches_that_both_matter():
    @tf.function
    def step(x):
        if tf.executing_eagerly():  # here
            x = x * 2
        if tf.inside_function():
            x = x + 1
        return x

    step(X)


def innocent_loop_nearer_than_the_guilty_one():
    @tf.function
    def step(x):
        marks = []
        for _ in tf.range(3):  # here
            marks.append(1.0)
        for _ in tf.range(2):
            x = x + 1
        return x * len(marks)

    step(X)


def python_counter_in_a_while_loop():
    @tf.function
    def step(x):
        passes = []

        def body(index, total):
            passes.append(None)
            return index + 1, total + len(passes)

        return tf.while_loop(lambda index, _: index < 3, body, (0, x))[1]  # here

    step(X)


def idle_draw_beside_a_counter():
    state, chance = {"calls": 0}, random.Random(0)

    @tf.function
    def step(x):
        chance.random()
        state["calls"] += 1  # here
        return x * state["calls"]

    for _ in range(3):
        step(X)


@pytest.mark.parametrize(
    ("program", "kind", "proof"),
    [
        (unused_array_write_beside_a_branch, "mode-dependent-path", "forced to be false"),
        (idle_branch_before_the_guilty_one, "mode-dependent-path", "forced to be true, the difference in output goes"),
        (idle_branch_before_a_value, "mode-dependent-path", "values first part at this line"),
        (branch_at_the_end_of_a_with_block, "mode-dependent-path", "goes from 2 to 0"),
        (branch_inside_an_innocent_tensor_loop, "mode-dependent-path", "goes from 21 to 0"),
        (two_branches_that_both_matter, "mode-dependent-path", "to 0"),
        (innocent_loop_nearer_than_the_guilty_one, "control-flow", "goes from 10 to 0"),
        (python_counter_in_a_while_loop, "control-flow", "goes from 3 to 0"),
        (idle_draw_beside_a_counter, "lost-side-effect", "each run changed"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_real_cause_is_named_with_its_proof(program, kind, proof):
    report = explained(program)
    assert_found(report, kind)
    (finding,) = loud(report)
    assert finding.location.line == line_of(program, "# here"), str(report)
    assert proof in finding.proof
    assert "proof: " in str(report)


def test_a_loop_that_cannot_be_left_to_python_is_a_suspect():
    @tf.function
    def count(x):
        marks = []
        for _ in tf.range(1000):
            marks.append(1.0)
        return x * len(marks)

    (finding,) = loud(explained(count, X))
    assert (finding.kind, finding.confirmed, finding.proof) == ("control-flow", False, None)


def test_the_fix_follows_what_the_code_calls_and_not_its_names():
    is_ready = tf.executing_eagerly

    @tf.function(input_signature=ANY_LENGTH)
    def step(x):
        executing_eagerly = x.shape[0] is not None
        if executing_eagerly:
            x = x * 2
        return x

    @tf.function
    def other(x):
        isinstance_of_x = is_ready()
        if isinstance_of_x:
            x = x * 2
        return x

    assert "tf.shape(x)" in loud(explained(step, X))[0].fix
    assert "Convert first" not in loud(explained(other, X))[0].fix


def generated(function):
    rows = tf.data.Dataset.from_generator(lambda: [[5, 6]] * 3, output_signature=tf.TensorSpec([2], tf.int32))
    return rows.map(function)


def test_a_fault_that_needs_its_input_is_a_suspect_on_made_up_input():
    def shifted(ids):
        return (tf.cast(ids, tf.float32) + 1e8) - 1e8

    (finding,) = loud(explained(lambda: list(generated(shifted))))
    assert (finding.kind, finding.confirmed) == ("graph-rewrite", False)
    assert "made-up" in finding.message


def test_a_proof_and_an_agreement_say_that_their_input_was_made_up():
    def program(later_shift):
        config = {"shift": 1}
        rows = generated(lambda ids: ids + config["shift"])
        for config["shift"] in (1, later_shift):
            list(rows)

    (finding,) = loud(explained(program, 2))
    assert finding.kind == "stale-state" and "made-up" in finding.proof
    assert any("made-up" in gap.reason for gap in explained(program, 1).unchecked)


def test_a_value_that_changes_past_its_shown_part_is_a_suspect():
    config = {"text": "a" * 300}
    length = tf.function(lambda: tf.strings.length(config["text"]))
    with tftrace.record() as log:
        for config["text"] in ("a" * 300, "a" * 301):
            length()
    assert [finding.kind for finding in loud(log.explain_divergence(replay=False))] == ["stale-state"]


def test_running_the_kernels_leaves_the_programs_own_streams_where_they_were():
    def draws(explain):
        tf.random.set_seed(3)
        views = tf.function(lambda: [tf.random.normal([2], seed=1) for _ in range(2)])
        with tftrace.record() as log:
            views(), tf.random.normal([2], seed=1)
        if explain:
            assert log.explain_divergence().findings[0].numbers[1][0] == "second draw"
        return np.array([*views(), tf.random.normal([2], seed=1), tf.random.normal([2])])

    np.testing.assert_array_equal(draws(explain=True), draws(explain=False))
    tf.random.set_seed(None)


def test_a_forced_branch_is_forced_for_the_replay_alone():
    def sign(number):
        if number > 0:
            return 1
        return -1

    code, replaying, elsewhere = sign.__code__, threading.current_thread(), []
    forced = Forced(__file__, line_of(sign, "if number"), condition=False)
    sandbox = Sandbox(seconds=60, memory_bytes=1 << 20)
    sandbox.is_replaying_thread = lambda: threading.current_thread() is replaying
    with forcing([forced], sandbox):
        thread = threading.Thread(target=lambda: elsewhere.append(sign(5)))
        thread.start(), thread.join()
        assert (sign(5), elsewhere) == (-1, [1])
    assert sign.__code__ is code


def training_for(cause_type):
    """A cause that is found in a training is worded with that training's numbers. Its weights never move."""
    if not issubclass(cause_type, causes.InTraining):
        return []
    site = GradientSite(1, (Source("weight", (), "float32", variable=7),))
    optimizer, events = OptimizerInfo(1, "SGD", {}, ("weight",)), []
    for step in range(5):
        loss = 10.0**step if cause_type is causes.Overshoot else 1.0
        events += [Gradient(site, loss, (), np.ones(1).tobytes()), Update(optimizer), Weights({7: np.ones(1)})]
    return [msgspec.structs.replace(event, order=order) for order, event in enumerate(events)]


@pytest.mark.parametrize("cause_type", CAUSE_TYPES, ids=lambda cause_type: cause_type.__name__)
def test_every_cause_has_words_and_is_confirmed_by_its_basis_alone(cause_type):
    trace = Trace(1, "step", 1, failure=Failure("TypeError", "no"))
    for basis, confirmed in ((Intervention("loss", 2.0, 0.0), True), (Observation(), True), (Rule(), False)):
        evidence = Evidence(filled(cause_type), basis, "step", 1)
        (finding,) = explain_run([trace, *training_for(cause_type), evidence]).findings
        assert (finding.kind, finding.confirmed, bool(finding.proof)) == (cause_type.kind.value, confirmed, confirmed)
        assert finding.message and finding.fix
