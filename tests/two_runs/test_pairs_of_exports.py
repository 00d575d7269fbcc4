"""A model against its own .keras file, SavedModel and TFLite models."""

import functools
import subprocess
import sys
import textwrap

import pair_kit as kit
import pytest
from mending import assert_mended
from pair_kit import assert_cause, assert_same, compared, layers
from stack import KERAS_3, keras, np, tf

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")
X = np.random.default_rng(0).uniform(-1, 1, (64, 6)).astype("float32")


def build(slope=0.1, gain=1.0):
    keras.utils.set_random_seed(3)
    stack = [layers.Dense(16, name="first"), layers.LeakyReLU(slope, name="bend"), layers.Dropout(0.5, name="drop")]
    model = keras.Sequential([keras.Input((6,)), *stack, layers.Dense(12, name="second"), layers.Dense(3, name="last")])
    model.get_layer("second").kernel.assign(model.get_layer("second").kernel * gain)
    return model


def source(rows=X):
    build().predict(rows, verbose=0)


def saved(model, folder, after=lambda outputs: outputs, training=False):
    module = tf.Module()
    module.kept = [tf.Variable(0.0), *(getattr(each, "_value", each) for each in model.variables)]
    spec = [tf.TensorSpec((None, 6))]
    module.serve = tf.function(lambda rows: after(model(rows, training=training)), input_signature=spec)
    tf.saved_model.save(module, str(folder), signatures=module.serve)
    return tf.saved_model.load(str(folder))


def converted(model, calibration=None, integers=False):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if calibration is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([row[None]] for row in calibration)
    if integers:
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    return converter.convert()


@functools.cache
def float_model():
    return converted(build())


@functools.cache
def integer_model():
    return converted(build(), X, integers=True)


def invoke(interpreter, rows=X):
    interpreter.allocate_tensors()
    outputs = []
    for row in rows:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], row[None])
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    return np.concatenate(outputs)


def serve(content, rows=X):
    return invoke(tf.lite.Interpreter(model_content=content), rows)


class Sharpen(layers.Layer):
    def __init__(self, power=1.0, is_kept=False, **options):
        super().__init__(**options)
        self.power, self._is_kept = power, is_kept

    def call(self, rows):
        return tf.nn.softmax(rows * self.power)

    def get_config(self):
        return {"name": self.name, **({"power": self.power} if self._is_kept else {})}


def test_a_setting_that_get_config_leaves_out(tmp_path):
    def report(is_kept):
        model = keras.Sequential([keras.Input((6,)), layers.Dense(3), Sharpen(4.0, is_kept, name="sharpen")])
        model.save(tmp_path / "model.keras")
        loaded = keras.models.load_model(tmp_path / "model.keras", custom_objects={"Sharpen": Sharpen})
        return compared(lambda: loaded.predict(X, verbose=0), lambda: model.predict(X, verbose=0))

    finding = assert_cause(report(False), "layer-config", "sharpen has power=1.0")
    assert_mended(finding, "only those that get_config returns", report(True))


def test_a_saved_model_agrees_through_its_function_and_its_signature(tmp_path):
    loaded = saved(build(), tmp_path)
    assert_same(compared(lambda: loaded.serve(X), source), "SavedModel", "64 rows")
    signature = loaded.signatures["serving_default"]
    assert_same(compared(lambda: signature(rows=tf.constant(X[:10])), source), "SavedModel", "10 rows")


def test_what_is_baked_into_a_saved_model(tmp_path):
    def report(name, model, **options):
        loaded = saved(model, tmp_path / name, **options)
        return compared(lambda: loaded.serve(X), source)

    mended = report("mended", build())
    finding = assert_cause(report("slope", build(slope=0.5)), "layer-config", "bend")
    assert_mended(finding, "Export or convert the model again", mended)
    assert_cause(report("gain", build(gain=2.0)), "initial-weights", "second")
    finding = assert_cause(report("flag", build(), training=True), "training-flag", "drop")
    assert_mended(finding, "in the function that is traced or exported", mended)
    finding = assert_cause(report("softmax", build(), after=tf.nn.softmax), "layer-config", "Softmax")
    assert_mended(finding, "Apply the last step", mended)


def test_ops_after_an_eager_call_may_be_inside_the_export(tmp_path):
    loaded, model = saved(build(), tmp_path, after=tf.nn.softmax), build()
    assert_same(compared(lambda: loaded.serve(X), lambda: tf.nn.softmax(model(X))))


def test_a_float_tflite_model_agrees_and_gives_what_it_gives_unrecorded():
    plain, outputs = serve(float_model()), []
    assert_same(compared(lambda: outputs.append(serve(float_model())), source), "TFLite", "64 rows", "layers")
    assert np.array_equal(plain, outputs[0])


def test_a_signature_runner():
    runner = tf.lite.Interpreter(model_content=float_model()).get_signature_runner()
    (name,) = runner.get_input_details()
    assert_same(compared(lambda: runner(**{name: X}), source), "64 rows")
    assert_cause(compared(lambda: runner(**{name: (X + 1) / 2}), source), "data-values")


@pytest.mark.skipif(sys.platform != "linux", reason="the file is found through /proc")
def test_an_interpreter_that_was_made_from_a_file_before_the_block(tmp_path):
    (tmp_path / "model.tflite").write_bytes(converted(build(slope=0.5)))
    interpreter = tf.lite.Interpreter(str(tmp_path / "model.tflite"))
    assert_cause(compared(lambda: invoke(interpreter), source), "layer-config", "bend")


def test_a_tflite_model_with_older_weights():
    content = converted(build(gain=2.0))
    finding = assert_cause(compared(lambda: serve(content), source), "initial-weights", "second")
    assert_mended(finding, "Export or convert the model again", compared(lambda: serve(float_model()), source))


def test_other_weights_behind_a_folded_normalization():
    def normalized(seed):
        keras.utils.set_random_seed(seed)
        stack = [layers.Dense(8), layers.BatchNormalization(), layers.ReLU(), layers.Dense(2, name="last")]
        return keras.Sequential([keras.Input((6,)), *stack])

    content, model = converted(normalized(1)), normalized(2)
    assert_cause(compared(lambda: serve(content), lambda: model.predict(X, verbose=0)), "initial-weights", "last")


@pytest.mark.parametrize("joins_first", [True, False])
def test_inputs_that_are_swapped_at_an_export(joins_first):
    keras.utils.set_random_seed(0)
    given = [keras.Input((6,), name=name) for name in ("user", "item")]
    parts = given if joins_first else [layers.Dense(size)(each) for size, each in zip((3, 4), given)]
    model = keras.Model(given, layers.Dense(2)(layers.Concatenate()(parts)))
    runner = tf.lite.Interpreter(model_content=converted(model)).get_signature_runner()
    users, items = X, X[::-1] ** 2
    reference = kit.recorded(lambda: model.predict([users, items], verbose=0))
    mended = kit.recorded(lambda: runner(user=users, item=items)).explain_divergence(reference)
    report = kit.recorded(lambda: runner(user=items, item=users)).explain_divergence(reference)
    finding = assert_cause(report, "data-values", "another order")
    assert_mended(finding, "Pass each input by its name", mended)


def test_the_range_that_a_model_was_calibrated_for():
    def report(spread):
        content = converted(build(), X * spread)
        return compared(lambda: serve(content), source)

    mended = report(1.0)
    for spread, word in ((0.1, "calibrated for"), (255.0, "detail is lost")):
        assert_mended(assert_cause(report(spread), "quantization", word), "representative_dataset of real", mended)


def test_an_inner_layer_that_saturates():
    model = build()
    model.layers[0].kernel.assign(np.ones((6, 16), "float32"))
    # Each row spans the inputs' range, and its values cancel in the first layer.
    content = converted(model, np.concatenate([X[:, :3], -0.9 * X[:, :3]], axis=1))
    report = compared(lambda: serve(content), lambda: model.predict(X, verbose=0))
    assert_cause(report, "quantization", "first", "saturates")


def two_branches(gap, join, gain=1.0):
    """Takes the difference of two layers whose kernels are about `gap` apart, with a layer or inside a kernel."""
    keras.utils.set_random_seed(3)
    given, left, right = keras.Input((6,)), layers.Dense(8), layers.Dense(8)
    branches = [left(given), right(given)]
    right.kernel.assign(left.kernel + gap * np.random.default_rng(1).normal(size=(6, 8)).astype("float32"))
    if join == "layer":
        difference = layers.Subtract()(branches)
    else:
        signs = keras.initializers.Constant(np.concatenate([np.eye(8), -np.eye(8)]))
        difference = layers.Dense(8, kernel_initializer=signs)(layers.Concatenate()(branches))
    last = layers.Dense(3, name="last")
    model = keras.Model(given, last(difference))
    last.kernel.assign(last.kernel * gain)
    return model


@pytest.mark.parametrize("join", ["layer", "kernel"])
def test_a_small_difference_of_large_values_keeps_their_rounding(join):
    def report(gap, gain=1.0):
        content, model = converted(two_branches(gap, join, gain), X), two_branches(gap, join)
        return compared(lambda: serve(content), lambda: model.predict(X, verbose=0))

    assert_same(report(0.05))
    assert_same(report(0.002), "nowhere by more than the steps explain")
    assert_cause(report(0.05, gain=2.0), "initial-weights", "last")


def test_a_fault_after_a_sum_is_not_put_down_to_the_term_that_tflite_writes_over():
    def joined(join):
        keras.utils.set_random_seed(3)
        given = keras.Input((6,))
        return keras.Model(given, join(name="join")([layers.Dense(8)(given), layers.Dense(8)(given)]))

    content, model = converted(joined(layers.Add), X), joined(layers.Subtract)
    assert_cause(compared(lambda: serve(content), lambda: model.predict(X, verbose=0)), "layer-config", "join")


def residual_net(images, last_gain=1.0):
    def normalized(layer, rows):
        return layers.BatchNormalization(momentum=0.0)(layer(rows))

    keras.utils.set_random_seed(0)
    given = keras.Input(images.shape[1:])
    rows = layers.ReLU(6.0)(normalized(layers.Conv2D(16, 3, padding="same"), given))
    for block in range(6):
        inner = layers.ReLU(6.0)(normalized(layers.Conv2D(32, 1), rows))
        inner = layers.ReLU(6.0)(normalized(layers.DepthwiseConv2D(3, padding="same"), inner))
        narrow = layers.Conv2D(16, 1, name=f"narrow{block}")
        rows = layers.Add(name=f"sum{block}")([rows, normalized(narrow, inner)])
    model = keras.Model(given, layers.Dense(10)(layers.GlobalAveragePooling2D()(rows)))
    model(images, training=True)
    narrow.kernel.assign(narrow.kernel * last_gain)
    return model


def test_a_layer_that_only_enlarges_an_earlier_error_is_not_blamed_for_it():
    images = np.random.default_rng(0).uniform(0, 1, (32, 16, 16, 3)).astype("float32")
    exported, changed = residual_net(images), residual_net(images, last_gain=1.4)

    def report(content):
        return compared(lambda: serve(content, images), lambda: changed(images))

    finding = assert_cause(report(converted(exported, images)), "unexplained", "grows most at sum5", confirmed=False)
    assert "without quantization" in finding.fix
    assert "narrow5" in report(converted(exported)).findings[0].subject


def test_integer_inputs_must_be_scaled():
    scale, zero = tf.lite.Interpreter(model_content=integer_model()).get_input_details()[0]["quantization"]
    scaled = np.clip(np.round(X / scale + zero), -128, 127).astype("int8")
    mended = compared(lambda: serve(integer_model(), scaled), source)
    cast = np.round(X).astype("int8")
    finding = assert_cause(compared(lambda: serve(integer_model(), cast), source), "quantization", "takes integers")
    assert_mended(finding, "Pass round(x / scale", mended)


def test_litert_imported_inside_the_block_of_another_process(tmp_path):
    pytest.importorskip("ai_edge_litert")
    (tmp_path / "model.tflite").write_bytes(converted(build(slope=0.5)))
    np.save(tmp_path / "rows.npy", X)
    kit.recorded(source).save(tmp_path / "source.tftrace")
    program = """
        import numpy as np, tftrace

        with tftrace.record("shipped.tftrace"):
            from ai_edge_litert.interpreter import Interpreter

            runner = Interpreter("model.tflite").get_signature_runner()
            runner(**dict.fromkeys(runner.get_input_details(), np.load("rows.npy")))
        assert not hasattr(Interpreter.invoke, "__wrapped__")
    """
    (tmp_path / "serve.py").write_text(textwrap.dedent(program))
    subprocess.run([sys.executable, "serve.py"], cwd=tmp_path, check=True)
    command = [sys.executable, "-m", "tftrace", "diff", "source.tftrace", "shipped.tftrace"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "divergence[layer-config]" in done.stdout and "bend" in done.stdout


@pytest.mark.skipif(KERAS_3, reason="only the LSTM of Keras 2 is fused")
def test_a_fused_lstm_that_keeps_its_state():
    model = keras.Sequential([keras.Input((5, 4), batch_size=1), layers.LSTM(8), layers.Dense(2)])
    rows = np.random.default_rng(0).normal(size=(4, 5, 4)).astype("float32")
    interpreter = tf.lite.Interpreter(model_content=tf.lite.TFLiteConverter.from_keras_model(model).convert())
    interpreter.allocate_tensors()

    def served(resets):
        for row in rows:
            if resets:
                interpreter.reset_all_variables()
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], row[None])
            interpreter.invoke()

    def predicted():
        model.predict(rows, batch_size=1, verbose=0)

    finding = assert_cause(compared(lambda: served(False), predicted), "layer-state", "keeps the state")
    assert_mended(finding, "reset_all_variables()", compared(lambda: served(True), predicted))
