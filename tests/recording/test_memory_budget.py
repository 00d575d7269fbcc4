"""Promise 5, by what is held. perf/long_run.py measures the process."""

import gc
import weakref

import devices
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import X, assert_found, fit, small_model, unchecked
from stack import keras, loud, np, tf

import tftrace
from tftrace._capture.handover import hand_over
from tftrace._graphs import library
from tftrace._graphs.twin.building import TwinBuilder
from tftrace._log.events import Section
from tftrace._replay.arrays import distance
from tftrace._replay.limits import Room
from tftrace._replay.outcomes.outcome import Extremes, Keeper, Outcome, Rows, aligned

MIB = 1 << 20


def kept_by(log):
    return hand_over(log._source._recorder)


def training_step(weights):
    optimizer = keras.optimizers.SGD(1e-3)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(weights * tf.reduce_mean(x) - 1))
        optimizer.apply_gradients([(tape.gradient(loss, weights), weights)])

    return step


def megabyte_batches():
    return iter(tf.data.Dataset.range(999).map(lambda index: tf.fill([256, 1024], tf.cast(index, tf.float32))))


@pytest.mark.parametrize(("memory_mb", "fits"), [(8, True), (2, False)])
def test_batches_from_an_iterator_are_counted(memory_mb, fits):
    step, batches = training_step(tf.Variable(1.0)), megabyte_batches()
    train = tf.function(lambda iterator: step(next(iterator)))
    with tftrace.record(memory_mb=memory_mb) as log:
        for _ in range(70):
            train(batches)
            recorder = log._source._recorder
            assert len(recorder.timeline._pending) <= 1
            assert len(recorder.run_up._current.calls) <= max(1, memory_mb // 4)
    assert (MIB if fits else 0) <= kept_by(log).bytes <= memory_mb * MIB * 3 // 8
    report = log.explain_divergence()
    assert report.verdict == "agree" and ("batches that it read did not fit" in unchecked(report)) != fits


@pytest.mark.parametrize(
    "optimizer",
    [lambda: keras.optimizers.SGD(0.01), lambda: keras.optimizers.Adam(global_clipnorm=0.5)],
    ids=["sgd", "adam"],
)
def test_large_gradients_in_a_loop_are_measured_before_the_optimizer_gets_them(optimizer, monkeypatch):
    def trained():
        model = small_model(keras.layers.Dense(256, "tanh"), keras.layers.Dense(256, "tanh"))
        fit(model, optimizer=optimizer(), steps_per_execution=3, jit_compile=False)
        return [weight.tobytes() for weight in model.get_weights()]

    def norms_and_twins(memory_mb):
        twins = []
        with monkeypatch.context() as patch, tftrace.record(memory_mb=memory_mb) as log:
            patch.setattr(TwinBuilder, "build", lambda self: twins.append(build(self)) or twins[-1])
            assert trained() == plain
        return [gradient.norms for gradient in log.gradients], twins

    def waits_for_a_norm(twins):
        """For each function that takes norms, whether some of its own ops run after one."""
        for definition in (definition for twin in filter(None, twins) for definition in twin.definitions):
            norms = {node.name for node in definition.node_def if node.name.startswith("tftrace/L2Loss")}
            later = set(norms)
            for node in library.in_order(definition.node_def):
                if later.intersection(map(library.producer_name, node.input)):
                    later.add(node.name)
            if norms:
                yield any(not name.startswith("tftrace/") for name in later)

    build = TwinBuilder.build
    # The first fit in a process differs from later ones, recorded or not.
    trained()
    plain = trained()
    (early, tight), (late, roomy) = norms_and_twins(4), norms_and_twins(512)
    assert any(waits_for_a_norm(tight)) and not any(waits_for_a_norm(roomy))
    assert len(early) == 9 and [list(norms.values()) for norms in early] == [list(norms.values()) for norms in late]


def test_a_witness_does_not_keep_its_iterator_alive():
    batches = megabyte_batches()
    with tftrace.record() as log:
        tf.function(lambda iterator: tf.reduce_sum(next(iterator)))(batches)
    reference, batches = weakref.ref(batches), None
    gc.collect()
    assert reference() is None and log.explain_divergence().verdict == "agree"


def test_a_loop_keeps_rounds_by_their_real_size():
    @tf.function(input_signature=[tf.TensorSpec([None])])
    def grow(x):
        for _ in tf.range(20):
            x = tftrace.watch("x", x + 1)
        return x

    for size, kept in ((4, 20), (1 << 16, 4)):
        with tftrace.record(memory_mb=32) as log:
            tf.function(grow.python_function, input_signature=grow.input_signature)(tf.zeros(size))
        firsts = [event.array[0] for event in log.events if type(event).__name__ == "Value"]
        assert firsts == [*range(1, kept), 20]


def test_a_search_frees_its_earlier_models_and_keeps_those_in_use():
    def trained():
        weights = tf.Variable(tf.ones(MIB // 4))
        step = tf.function(training_step(weights))
        step(X)
        return weakref.ref(weights), step

    with tftrace.record(memory_mb=24) as log:
        _, in_use = trained()
        references = [trained()[0] for _ in range(8)]
        in_use(X)
    alive = [reference() is not None for reference in references]
    assert alive[:5] == [False] * 5 and alive[-2:] == [True, True]
    assert "_tftrace_traced" not in vars(in_use.get_concrete_function(X))
    report = log.explain_divergence()
    assert report.verdict == "agree" and "older traces were let go" in unchecked(report)
    assert all(trace.observed for trace in log.traces)


def test_the_first_and_the_latest_sections_stay():
    with tftrace.record(memory_mb=1) as log, log.section("all"):
        for index in range(500):
            with log.section(f"step {index}"):
                pass
    names = [event.name for event in log.events if isinstance(event, Section)]
    assert names[:3] == ["all", "step 0", "step 0"] and names[-3:] == ["step 499", "step 499", "all"]
    assert f"sections: {501 - len(names) // 2} were dropped" in unchecked(log.explain_divergence()) and len(names) < 100


def test_an_array_too_large_for_memory_reaches_the_disk(tmp_path):
    with tftrace.record(tmp_path / "run.tftrace", memory_mb=1) as log:
        for index in range(3):
            tftrace.watch(f"large {index}", tf.fill([MIB // 4], float(index)))
    loaded = tftrace.load(log.path)
    assert log.values("large 0") == {}
    assert [loaded.values(f"large {index}")[0].mean() for index in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("sparse", [False, True])
def test_a_fault_is_found_in_results_that_do_not_fit(sparse):
    table, optimizer, config = tf.Variable(tf.ones([1 << 14, 32])), keras.optimizers.SGD(0.1), {"gain": 1.0}

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            rows = tf.gather(table, ids) if sparse else tf.square(table)
            loss = tf.reduce_sum(rows)
        gradient = tape.gradient(loss, table)
        optimizer.apply_gradients([(tf.math.scalar_mul(config["gain"], gradient), table)])  # here

    with tftrace.record(memory_mb=4) as log:
        for config["gain"] in (1.0, 1.0, 2.0):
            step(tf.constant([77, 5, 5]))
    report = log.explain_divergence()
    assert_found(report, "stale-state")
    assert ("only some values were compared" in unchecked(report)) != sparse


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 4095), max_size=5), st.integers(0, 4095), st.sampled_from([3.0, -3.0, np.nan, np.inf]))
def test_every_form_of_a_result_shows_a_value_that_stands_out(rows, odd_row, value):
    before = np.random.default_rng(0).uniform(-1, 1, (4096, 64)).astype("f4")
    after = before.copy()
    after[rows] *= 0.5
    odd = after.copy()
    odd[odd_row, 7] = value

    def forms(array):
        return [
            Keeper(None).dense(array),
            Keeper(None).changed(before, array),
            Keeper(Room(MIB)).dense(array),
            Keeper(Room(1)).dense(array),
        ]

    assert [type(kept.form) for kept in forms(after)] == [type(None), Rows, Extremes, Extremes]
    for kept in forms(after):
        assert not any(distance(*(side.array for side in aligned(kept, same)))[0] for same in forms(after))
        assert all(distance(*(side.array for side in aligned(kept, other)))[0] >= 2 for other in forms(odd))


def test_the_training_step_and_its_pipeline_outlive_their_function_whatever_their_size():
    def program():
        weights = tf.Variable(tf.ones(MIB))
        rows = tf.data.Dataset.from_tensor_slices(tf.ones([4, MIB // 4])).map(lambda row: 2 * row[:3])
        tf.function(training_step(weights))(next(iter(rows)))
        tf.function(lambda: tf.reduce_sum(weights))()
        tf.function(lambda x: x + 1)(X)

    with tftrace.record(memory_mb=4) as log:
        program()
    assert "let go" not in unchecked(log.explain_divergence()) and len(kept_by(log).traces) >= 4


def test_a_loop_without_an_optimizer_keeps_the_whole_gradients_of_its_first_calls_only():
    weight = tf.Variable(tf.ones(1000))

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight**2)
        weight.assign_sub(0.01 * tape.gradient(loss, weight))

    with tftrace.record() as log:
        for _ in range(20):
            step()
    assert [bool(gradient.tensors) for gradient in log.gradients] == [True] * 2 + [False] * 18


@pytest.mark.parametrize("taps", [True, False])
def test_a_log_does_not_keep_large_data_that_the_program_has_let_go(taps):
    step = tf.function(lambda batches: tf.reduce_sum(next(batches)))
    with tftrace.record(memory_mb=1, taps=taps) as log:
        source = tf.data.Dataset.from_tensor_slices(tf.ones((1000, 300)))
        step(iter(source.map(lambda row: row * 2)))
    source = weakref.ref(source)
    gc.collect()
    assert source() is None and not loud(log.explain_divergence())


def in_a_branch(look_up, ids):
    return tf.cond(ids[0] >= 0, lambda: look_up(ids), lambda: look_up(ids) * 2)


def in_a_loop(look_up, ids):
    return tf.while_loop(lambda n, _: n < 2, lambda n, x: (n + 1, x + look_up(ids)), (0, look_up(ids)))[1]


def in_a_call(look_up, ids):
    return tf.function(look_up, jit_compile=True)(ids)


def over_a_dataset(look_up, ids):
    return tf.data.Dataset.from_tensors(ids).reduce(tf.zeros((2, 100)), lambda total, ids: total + look_up(ids))


@pytest.mark.parametrize("nested", [in_a_branch, in_a_loop, in_a_call, over_a_dataset])
def test_a_large_constant_is_an_argument_of_the_compiled_copy(nested, monkeypatch):
    table, sizes, register = np.arange(100_000, dtype="f4").reshape(-1, 100), [], library.Registered.__init__

    def measured(registered, definitions):
        sizes.extend(definition.ByteSize() for definition in definitions)
        register(registered, definitions)

    with tftrace.record(memory_mb=8) as log:
        tf.function(lambda ids: nested(lambda ids: tf.gather(table, ids), ids))(tf.constant([3, 900]))
    monkeypatch.setattr(library.Registered, "__init__", measured)
    assert log.explain_divergence().verdict == "agree"
    assert sizes and max(sizes) < table.nbytes // 10


def test_a_loop_of_steps_does_not_carry_gradients_that_it_could_not_keep():
    weight, optimizer = tf.Variable(tf.ones(100_000)), keras.optimizers.SGD(0.1)
    optimizer.build([weight])

    @tf.function
    def steps():
        for _ in tf.range(2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(weight**2)
            optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    with tftrace.record(memory_mb=4) as log:
        steps()
    assert [(len(gradient.norms), gradient.tensors) for gradient in log.gradients] == [(1, None)] * 2


def test_no_kernel_gets_the_batch_that_a_witness_holds_since_a_device_would_keep_its_copy(monkeypatch):
    step = tf.function(lambda items: next(items) * 2)
    batches = iter(tf.data.Dataset.from_tensor_slices(tf.ones((3, 2))))
    with tftrace.record() as log:
        step(batches)
    (traced,) = log._source._recorder.traces.known.all()
    kept, given = traced.kept[0].batches[0][0], []
    devices.imitate(monkeypatch, lambda op: given.extend(op.inputs) or op)
    assert log.explain_divergence().verdict == "agree"
    assert given and not any(tensor is kept for tensor in given)


@pytest.mark.parametrize("changes", [False, True])
def test_the_copies_of_python_arrays_fit_the_budget_and_a_change_is_still_seen(changes):
    tables = [np.ones(100_000, "f4") for _ in range(12)]
    step = tf.function(lambda x: x * sum(table[1] for table in tables))
    with tftrace.record(memory_mb=8) as log:
        step(tf.ones(2))
        tables[-1][1] += changes
        step(tf.ones(2))
    (traced,) = log._source._recorder.traces.known.all()
    copies = {id(part): part.bytes for guard in traced.all_guards() for part in guard.current.contents}
    assert 0 < sum(copies.values()) < 1 << 20
    assert (log.explain_divergence().verdict == "agree") is not changes


def in_a_step():
    step = tf.function(training_step(tf.Variable(1.0)))
    for call in range(20):
        step(tf.fill([4], float(call)))


def in_a_pipeline():
    for _ in tf.data.Dataset.range(20).map(lambda index: tf.fill([4], index)):
        pass


@pytest.mark.parametrize("program", [in_a_step, in_a_pipeline, lambda: fit(small_model())])
def test_the_runs_of_a_replay_are_freed_without_the_garbage_collector(program):
    """The collector counts objects and not bytes, so it lets dozens of large batches pile up."""
    with tftrace.record() as log:
        program()
    gc.collect()
    gc.disable()
    try:
        before = sum(type(each) is Outcome for each in gc.get_objects())
        assert log.explain_divergence().verdict == "agree"
        assert sum(type(each) is Outcome for each in gc.get_objects()) == before
    finally:
        gc.enable()
