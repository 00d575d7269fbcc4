"""A replay is believed only as far as it repeats the real call, and itself."""

import contextlib

import devices
import forked
import pytest
from programs import X
from stack import keras, line_of, loud, np, tf

import tftrace
from tftrace._replay.running.compiled_copy import CompiledCopy


def recorded(program, **options):
    with tftrace.record(**options) as log, contextlib.suppress(tf.errors.OpError):
        program()
    return log


def kinds(report):
    return [(finding.kind, finding.confirmed) for finding in loud(report)]


def convolutional_steps(weight_changes, jit_compile):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((8, 8, 3)), layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Flatten(), layers.Dense(3)]
    )
    optimizer, settings = keras.optimizers.Adam(), {"epoch": 0}
    optimizer.build(model.trainable_variables)
    generator = np.random.default_rng(0)
    x, y = tf.constant(generator.normal(size=(32, 8, 8, 3)), tf.float32), tf.constant(generator.integers(3, size=32))

    @tf.function(jit_compile=jit_compile)
    def step(x, y):
        weight = 1.0 if settings["epoch"] < (1 if weight_changes else 1000) else 0.8
        with tf.GradientTape() as tape:
            loss = weight * tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True)))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
        return loss

    for settings["epoch"] in range(2):
        step(x, y)


@pytest.mark.parametrize("faulty", [False, True], ids=["correct", "faulty"])
@pytest.mark.parametrize(("device", "jit_compile"), [(devices.atomics, False), (devices.tensor_float_32, True)])
def test_a_devices_rounding_is_no_alarm_and_hides_no_fault(device, jit_compile, faulty, monkeypatch):
    log = recorded(lambda: convolutional_steps(faulty, jit_compile))
    devices.imitate(monkeypatch, device())
    report = log.explain_divergence()
    assert (report.verdict, kinds(report)) == (("diverge", [("stale-state", True)]) if faulty else ("agree", [])), (
        report
    )


@pytest.mark.parametrize(("factor", "expected"), [(1.0, []), (2.0, [("wrong-gradient", True)])])
def test_finite_differences_allow_for_tensor_float_32(factor, expected, monkeypatch):
    generator = np.random.default_rng(0)
    kernel = tf.constant(generator.normal(size=(64, 64)), tf.float32)
    rows = tf.Variable(generator.normal(size=(8, 64)).astype("float32"))

    @tf.custom_gradient
    def project(x):
        return tf.matmul(x, kernel), lambda upstream: factor * tf.matmul(upstream, kernel, transpose_b=True)

    def program():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(project(rows * 1.0) ** 2)
        tape.gradient(loss, rows)

    log = recorded(program)
    devices.imitate(monkeypatch, devices.tensor_float_32())
    assert kinds(log.explain_divergence()) == expected


@pytest.mark.parametrize("jit_compile", [False, True])
def test_running_out_of_memory_is_no_divergence(jit_compile, monkeypatch):
    log = recorded(lambda: tf.function(lambda x: x[None] @ x[:, None], jit_compile=jit_compile)(X))
    devices.imitate(monkeypatch, devices.too_little_memory())
    report = log.explain_divergence()
    assert (report.verdict, kinds(report)) == ("inconclusive", []) and "ran out of memory" in report.unchecked[0].reason


def test_a_call_is_replayed_on_its_device(tmp_path):
    program = """
import tensorflow as tf, tftrace
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
with tftrace.record() as log, tf.device("CPU:1"):
    total = tf.Variable(0.0)
    tf.function(lambda x: total.assign_add(x), jit_compile=True)(tf.constant(1.0))
print(log.explain_divergence().verdict)
"""
    (tmp_path / "program.py").write_text(program)
    assert forked.printed_by(tmp_path, "program.py").strip() == "agree"


@pytest.mark.parametrize(
    "sample",
    [
        lambda values: tf.random.categorical(values[None], 64),
        lambda values: tf.random.shuffle(values),
        lambda values: tf.random.gamma([2], tf.abs(values)),
    ],
    ids=["categorical", "shuffle", "gamma"],
)
@pytest.mark.parametrize("later", [1.0, 0.2], ids=["correct", "faulty"])
def test_a_random_op_does_not_hide_its_inputs(sample, later):
    config = {"temperature": 1.0}
    draw = tf.function(lambda x: sample(x / config["temperature"]))
    report = recorded(lambda: [draw(X) for config["temperature"] in (1.0, later)]).explain_divergence()
    assert kinds(report) == ([] if later == 1 else [("stale-state", True)])
    assert report.verdict == ("agree" if later == 1 else "diverge")


@pytest.mark.parametrize("factor", [2.0, 3.0], ids=["correct", "faulty"])
def test_an_implementation_that_grappler_swaps_in_is_held_against_the_real_result(factor):
    def implementation(factor, device):
        attributes = {"api_implements": f"scale_{id(implementation)}", "api_preferred_device": device}
        return tf.function(lambda x: x * factor, autograph=False, experimental_attributes=attributes)

    generic, special = implementation(2.0, "GPU"), implementation(factor, "CPU")

    @tf.function
    def step(x):
        if not tf.executing_eagerly():
            special.get_concrete_function(x).add_to_graph()
        return generic(x) + 1

    report = recorded(lambda: step(X)).explain_divergence()
    assert kinds(report) == ([] if factor == 2 else [("graph-rewrite", True)]), report
    if factor != 2:
        assert report.findings[0].location.line == line_of(step.python_function, "generic(x)")
        assert "implementation_selector" in report.findings[0].fix


def test_a_replay_that_cannot_repeat_the_real_result_does_not_agree():
    weight = tf.Variable(1.0)
    scaled = tf.function(lambda x: x * weight)
    scaled(X)
    # As a state that tftrace does not know of might, this changes the result from outside the graph.
    runs = scaled.get_concrete_function(X)._inference_function
    unpack = runs.call_preflattened
    runs.call_preflattened = lambda *args: unpack(*args) + 1
    report = recorded(lambda: scaled(X)).explain_divergence()
    assert (report.verdict, kinds(report)) == ("inconclusive", [])
    assert "does not give what the recorded call returned" in report.unchecked[0].reason


def test_a_call_whose_batches_were_not_all_kept_is_not_held_against_its_real_result():
    rows = tf.data.Dataset.from_tensor_slices(tf.range(300.0))

    @tf.function
    def epoch(data):
        total = 0.0
        for x in data:
            total += x
        return total

    assert recorded(lambda: epoch(rows), memory_mb=16).explain_divergence().verdict == "agree"
    take, items = tf.function(lambda items: next(items) + 1), iter(rows)
    with tftrace.record(taps=False) as log:
        take(items), take(items)
    assert log.explain_divergence().verdict == "agree"


def test_a_draw_that_xla_needs_as_a_constant_is_not_made_one():
    generator = tf.random.Generator.from_seed(0)

    @tf.function(jit_compile=True)
    def zoom(images):
        side = generator.uniform((), 3, 7, tf.int32)
        return tf.reduce_sum(tf.image.resize(images, [side, side]))

    report = recorded(lambda: zoom(tf.ones([1, 4, 4, 1]))).explain_divergence()
    assert kinds(report) == [("xla", True)] and "constant" in report.findings[0].message, report


def test_independent_faults_in_one_step_are_all_confirmed():
    config = {"gain": 1.0}

    @tf.function
    def step(x):
        return config["gain"] * (x + np.random.rand()), (x + 1e8) - 1e8

    report = recorded(lambda: [step(X) for config["gain"] in (1.0, 1.0, 2.0)]).explain_divergence()
    assert sorted(kinds(report)) == [("frozen-value", True), ("graph-rewrite", True), ("stale-state", True)]


@pytest.mark.parametrize(
    ("later_gain", "offset", "expected"),
    [(1.0, 0.0, []), (2.0, 0.0, [("stale-state", True)]), (1.0, 1e8, [("graph-rewrite", True)])],
)
def test_code_that_uses_tf_gradients_is_checked_as_a_graph(later_gain, offset, expected):
    config = {"gain": 1.0, "epoch": 0}
    residual = tf.function(lambda x: (tf.gradients(config["gain"] * x * x, x)[0] + offset) - offset)
    report = recorded(lambda: [residual(X) for config["gain"] in (1.0, later_gain)]).explain_divergence()
    assert (report.verdict, kinds(report)) == ("diverge" if expected else "agree", expected)
    assert report.unchecked[0].location.file == __file__


def test_a_while_loop_that_passes_a_tensor_array_on_is_replayed():
    @tf.function
    def unroll(x):
        def body(index, rows):
            return index + 1, rows.write(index, x[index])

        return tf.while_loop(lambda index, _: index < 3, body, (0, tf.TensorArray(tf.float32, size=3)))[1].stack()

    assert recorded(lambda: unroll(X)).explain_divergence().verdict == "agree"


def test_an_exception_that_both_modes_raise_is_still_mentioned():
    report = recorded(lambda: tf.function(lambda ids: tf.gather(X, ids))(tf.constant(7))).explain_divergence()
    assert report.verdict == "agree" and "raised InvalidArgumentError" in report.to_dict()["coverage"]


def test_rounding_is_a_finding_and_is_printed_as_one_sentence():
    x = tf.constant(np.random.default_rng(0).normal(size=(64, 64)), tf.float32)
    report = recorded(
        lambda: tf.function(lambda: tf.reduce_sum(tf.tanh(x) / 3), jit_compile=True)()
    ).explain_divergence()
    assert [finding.kind for finding in report.findings] == ["rounding"]
    assert "last bits only" in " ".join(str(report).split()) and "note[" not in str(report)


def squeezed(values, fixed):
    return tf.squeeze(values[:, None], axis=1 if fixed else None)


def through_numpy(values, fixed):
    doubled = tf.numpy_function(lambda array: array * 2, [values], tf.float32)
    return tf.ensure_shape(doubled, [None]) if fixed else doubled


@pytest.mark.parametrize(
    ("lose", "line", "advice"), [(squeezed, "tf.squeeze", "an axis"), (through_numpy, "numpy_function", "ensure_shape")]
)
def test_a_trace_error_points_at_the_line_that_lost_the_rank_and_its_fix_works(lose, line, advice):
    def report(fixed):
        @tf.function(input_signature=[tf.TensorSpec([None])])
        def total(x):
            values = tf.exp(lose(x, fixed)) + 1
            return tf.reduce_sum(values, axis=values.shape.rank - 1)

        with tftrace.record() as log, contextlib.suppress(TypeError):
            total(X)
        return log.explain_divergence()

    (finding,) = loud(report(fixed=False))
    assert (finding.kind, finding.location.line) == ("trace-error", line_of(lose, line))
    assert advice in finding.fix and "shape.rank" in finding.related[0].source
    assert report(fixed=True).verdict == "agree"


def test_an_attribute_that_one_function_loses_for_two_callers_is_one_cause():
    @tf.function
    def mean(values):
        return tf.reduce_mean(values[: getattr(values, "length", 3)])

    def caller(scale):
        @tf.function
        def padded_mean(x):
            padded = x * scale
            padded.length = 2
            return mean(padded)

        return padded_mean

    report = recorded(lambda: (caller(1.0)(X), caller(2.0)(X))).explain_divergence()
    assert kinds(report) == [("mode-dependent-path", True)]


def test_a_compiled_copy_that_does_not_repeat_itself_is_not_believed(monkeypatch):
    log = recorded(lambda: tf.function(lambda x: 2 * x + tf.random.normal([]))(X))
    run, slips = CompiledCopy.run, [1.0]

    def run_with_one_slip(*args):
        slip = slips.pop() if slips else 0.0
        return [output + slip for output in run(*args)]

    monkeypatch.setattr(CompiledCopy, "run", run_with_one_slip)
    report = log.explain_divergence()
    assert report.verdict == "agree" and "than the next" in report.unchecked[0].reason, str(report)
