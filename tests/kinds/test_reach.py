"""Steps that reduce a dataset, or that loop for a long time, are replayed like any other."""

import gc

import pytest
from programs import X
from stack import keras, loud, np, tf

import tftrace
from tftrace._replay.running import replayer


@pytest.fixture(autouse=True)
def few_ops_make_a_loop_long(monkeypatch):
    monkeypatch.setattr(replayer, "_REPEATED_OPS_PER_SECOND", 5)


def report_of(make_step, faulty):
    """The step is called twice. In the faulty program its gain changes in between."""
    settings = {"gain": 0.5}
    with tftrace.record() as log:
        step = tf.function(make_step(settings))
        step()
        settings["gain"] = 0.25 if faulty else 0.5
        step()
    return log.explain_divergence()


def assert_verdict(report, faulty):
    found = [(finding.kind, finding.confirmed) for finding in loud(report)]
    assert (report.verdict, found) == (("diverge", [("stale-state", True)]) if faulty else ("agree", [])), str(report)


def best_candidate(settings):
    table = tf.Variable(np.arange(12, dtype="float32").reshape(6, 2))
    candidates = tf.data.Dataset.range(6).batch(4).map(lambda ids: tf.gather(table, ids))
    return lambda: settings["gain"] * candidates.reduce(0.0, lambda best, rows: tf.maximum(best, tf.reduce_max(rows)))


def epoch_inside_reduce(settings):
    weight, data = tf.Variable(1.0), tf.data.Dataset.from_tensor_slices(X).shuffle(3).repeat(100)

    def train(total, x):
        with tf.GradientTape() as tape:
            loss = tf.square(weight * x - settings["gain"] + tf.random.normal([], stddev=0.01))
        weight.assign_sub(0.01 * tape.gradient(loss, weight))
        return total + loss

    return lambda: data.reduce(0.0, train)


def numbered_rows(settings):
    counter = tf.Variable(0.0)

    def step():
        counter.assign(0.0)
        numbered = tf.data.Dataset.from_tensor_slices(X).map(lambda x: x * counter.assign_add(1.0))
        return settings["gain"] * numbered.reduce(0.0, tf.add)

    return step


def ragged_rows(settings):
    total = tf.Variable(0.0)
    data = tf.data.Dataset.from_tensor_slices(tf.ragged.constant([[1.0, 2.0], [3.0], [4.0]])).batch(2)

    def step():
        for rows in data:
            total.assign_add(settings["gain"] * tf.reduce_sum(rows))

    return step


def several_epochs(settings):
    total, data = tf.Variable(0.0), tf.data.Dataset.from_tensor_slices(X)

    def step():
        for _ in tf.range(3):
            for x in data:
                total.assign_add(settings["gain"] * x)

    return step


def under_a_lock(settings):
    total, section = tf.Variable(0.0), tf.CriticalSection()
    return lambda: section.execute(lambda: total.assign_add(settings["gain"]))


def single_element(settings):
    return lambda: settings["gain"] * tf.data.Dataset.from_tensor_slices(X).batch(3).get_single_element()


@pytest.mark.parametrize("faulty", [False, True], ids=["correct", "faulty"])
@pytest.mark.parametrize(
    "make_step",
    [best_candidate, epoch_inside_reduce, numbered_rows, single_element, ragged_rows, several_epochs, under_a_lock],
)
def test_a_step_that_reads_a_dataset_or_takes_a_lock(make_step, faulty):
    assert_verdict(report_of(make_step, faulty), faulty)


def test_reducing_a_shuffled_dataset_again_leaves_its_later_orders_alone():
    def third_order(explain):
        data = tf.data.Dataset.range(20).shuffle(20, seed=1)
        with tftrace.record() as log:
            tf.function(lambda: data.reduce(tf.constant(0, tf.int64), tf.add))()
        if explain:
            assert log.explain_divergence().verdict == "agree"
        return list(data.as_numpy_iterator())

    assert third_order(explain=True) == third_order(explain=False)


def test_a_dataset_that_runs_python_is_not_read_again():
    runs = []

    def source():
        runs.append(1)
        yield 1.0

    data = tf.data.Dataset.from_generator(source, output_signature=tf.TensorSpec([]))
    with tftrace.record() as log:
        tf.function(lambda: data.reduce(0.0, tf.add))()
    assert (log.explain_divergence().verdict, runs) == ("inconclusive", [1])


def chaotic(x, settings):
    return tf.sin(7 * x + settings["gain"])


def for_over_a_range(settings):
    def step():
        x, path = X, tf.TensorArray(tf.float32, 2000)
        for index in tf.range(2000):
            x = chaotic(x, settings)
            path = path.write(index, x)
        return path.stack()

    return step


def while_on_a_tensor(settings):
    def step():
        x, count = X, tf.constant(0)
        while count < 2000:
            x, count = chaotic(x, settings), count + 1
        return x

    return step


def nested_loop_ops(settings):
    def inner(x, _):
        return tf.while_loop(lambda x: True, lambda x: [chaotic(x, settings)], [x], maximum_iterations=40)[0]

    return lambda: tf.scan(inner, tf.range(40), X)


def epoch_in_one_call(settings):
    weight, optimizer = tf.Variable(X), keras.optimizers.Adam()
    optimizer.build([weight])
    data = tf.data.Dataset.from_tensor_slices(tf.range(200.0))

    def step():
        for x in data:
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(weight - settings["gain"] * x))
            optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    return step


@pytest.mark.parametrize("faulty", [False, True], ids=["correct", "faulty"])
@pytest.mark.parametrize("make_step", [for_over_a_range, while_on_a_tensor, nested_loop_ops, epoch_in_one_call])
def test_a_long_loop_is_shortened_and_the_report_says_so(make_step, faulty):
    report = report_of(make_step, faulty)
    assert_verdict(report, faulty)
    (gap,) = [gap for gap in report.unchecked if "passes in every mode" in gap.reason]
    assert gap.location.file == __file__


@pytest.mark.parametrize("faulty", [False, True], ids=["correct", "faulty"])
@pytest.mark.parametrize("make_step", [while_on_a_tensor, nested_loop_ops])
def test_loops_are_shortened_in_a_program_that_has_frozen_its_heap(make_step, faulty):
    def make_and_freeze(settings):
        step = make_step(settings)
        gc.freeze()
        return step

    try:
        assert_verdict(report_of(make_and_freeze, faulty), faulty)
    finally:
        gc.unfreeze()


def test_after_one_long_call_less_is_spent_on_finding_out_that_the_next_is_long(monkeypatch):
    limits, within_reach = [], replayer.CallLength.within_reach

    def noting_the_first_limit(length, call, probe):
        tried = []
        shortened = within_reach(length, call, lambda call, ops: tried.append(ops) or probe(call, ops))
        limits.append(tried[0])
        return shortened

    monkeypatch.setattr(replayer.CallLength, "within_reach", noting_the_first_limit)
    with tftrace.record() as log:
        step = tf.function(while_on_a_tensor({"gain": 0.5}))
        step(), step()
    assert log.explain_divergence().verdict == "agree"
    assert len(limits) == 2 and limits[1] < limits[0]


def test_a_changed_length_is_not_cleared_by_a_shortened_loop():
    def make_step(settings):
        def step():
            total = 0.0
            for _ in tf.range(int(4000 * settings["gain"])):
                total += 1
            return total

        return step

    (finding,) = loud(report_of(make_step, faulty=True))
    assert (finding.kind, finding.severity) == ("stale-state", "divergence")


def test_a_loop_that_waits_for_python_ends_although_a_copy_holds_one_answer():
    def make_step(settings):
        clock = {"ticks": 0}

        def is_over():
            clock["ticks"] += 1
            return clock["ticks"] % 5 == 0

        def step():
            total = 0.0
            while not tf.ensure_shape(tf.numpy_function(is_over, [], tf.bool), []):
                total += settings["gain"]
            return total

        return step

    assert_verdict(report_of(make_step, faulty=False), faulty=False)


@pytest.mark.parametrize("faulty", [False, True], ids=["correct", "faulty"])
def test_a_step_that_only_fills_a_table_is_compared_and_leaves_it_alone(faulty):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
    key = tf.constant("sum")

    def make_step(settings):
        def step():
            table.insert(key, table.lookup(key) + settings["gain"])

        return step

    assert_verdict(report_of(make_step, faulty), faulty)
    assert float(table.lookup(key)) == 1.0
