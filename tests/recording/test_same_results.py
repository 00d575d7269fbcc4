"""Promises 1 and 2: recording changes nothing, and leaves nothing behind."""

import gc
import logging
import pickle
import re
import sys
import threading
import weakref

import pytest
import wrapt
from programs import X, fit, regression_data, small_model
from stack import KERAS_3, keras, np, tf

import tftrace
from tftrace._capture.recorder import patch_points
from tftrace._compat import functions, internals
from tftrace._graphs.library import Library
from tftrace._graphs.twin.building import TwinBuilder


def noisy_model():
    return small_model(keras.layers.Dropout(0.3), keras.layers.BatchNormalization())


def as_bytes(arrays):
    return [np.asarray(array).tobytes() for array in arrays]


@pytest.mark.parametrize("taps", [True, False])
@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"steps_per_execution": 2}], ids=str)
def test_weights_and_random_streams_are_bit_identical_inside_and_after_the_block(options, taps):
    def carry_on(model):
        model.fit(*regression_data(), batch_size=8, shuffle=False, verbose=0)
        return as_bytes([*model.get_weights(), tf.random.uniform([2]), np.random.rand()])

    # The first fit in a process differs from later ones, recorded or not.
    fit(noisy_model(), epochs=1)
    plain = carry_on(fit(noisy_model(), optimizer="adam", **options))
    with tftrace.record(taps=taps):
        model = fit(noisy_model(), optimizer="adam", **options)
    assert carry_on(model) == plain


def test_what_is_printed_logged_and_traced_is_the_same(capfd, caplog):
    def program():
        optimizer, weight = keras.optimizers.SGD(), tf.Variable(1.0)
        inner = tf.function(lambda x: x * weight)

        @tf.function
        def step(x):
            print("tracing")
            with tf.GradientTape() as tape:
                loss = tftrace.watch("loss", tf.reduce_sum(inner(x)))
            tf.print("loss", loss)
            optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

        for x in (X, X, X[:2]):
            step(x)
        said = capfd.readouterr(), [record.getMessage() for record in caplog.records]
        caplog.clear()
        return said, step.experimental_get_tracing_count()

    tf.get_logger().addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.WARNING):
            plain = program()
            with tftrace.record():
                assert program() == plain
    finally:
        tf.get_logger().removeHandler(caplog.handler)


def _fails_while_running():
    weight = tf.Variable(X)

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(weight * 2, ids))
        return tape.gradient(loss, weight)

    step(tf.constant([7]))


def _fails_while_tracing():
    inner = tf.function(lambda x: tf.matmul(x, x))
    tf.function(lambda x: inner(x))(X)


@pytest.mark.parametrize("program", [_fails_while_running, _fails_while_tracing])
def test_errors_read_the_same(program):
    def message():
        with pytest.raises((ValueError, tf.errors.OpError)) as caught:
            program()
        # TensorFlow numbers its functions, and lists the frames of this test.
        lines = [line for line in str(caught.value).splitlines() if "in test_errors_read" not in line]
        return caught.type, re.sub(r"_\d+\b", "", "\n".join(lines))

    plain = message()
    with tftrace.record():
        recorded = message()
    if sys.version_info < (3, 11) and program is _fails_while_tracing:
        # Older Pythons cannot take a frame out of a traceback in flight, and AutoGraph quotes tracebacks.
        plain, recorded = ((kind, text.splitlines()[-1]) for kind, text in (plain, recorded))
    assert recorded == plain


@pytest.mark.parametrize(("axis", "index", "loss"), [(0, 1, 14 + 3), (-1, 2, 14 + 4), (-1, -1, 14 + 4), (1, 7, 14 - 1)])
def test_a_lookup_that_only_the_recorded_loss_needs_does_not_raise(axis, index, loss):
    weight = tf.Variable(X)

    @tf.function
    def step(index):
        with tf.GradientTape() as tape:
            offset = tf.gather(tf.stack([X, tf.ones(3)]), index, axis=axis)
            value = tf.reduce_sum(weight * weight) + tf.reduce_sum(offset)
        return tape.gradient(value, weight)

    with tftrace.record() as log:
        assert step(tf.constant(index)).numpy().tolist() == [2, -4, 6]
    assert log.gradients[0].target == loss


def test_taps_wait_for_the_graph_whose_rounding_could_depend_on_timing():
    weights = [tf.Variable(X) for _ in range(3)]

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.add_n(list(map(tf.sin, weights))))
        return tape.gradient(loss, weights)

    with tftrace.record():
        source = Library(functions.atomic_of(step.get_concrete_function()))
    twin = TwinBuilder(source, loop_bytes=0).build()
    norms = [node for definition in twin.definitions for node in definition.node_def if node.op == "L2Loss"]
    assert [node.input[1:] for node in norms] == [["^tftrace/gate"]] * 3


def _patch_points():
    return [*patch_points().values(), sys.getprofile(), sys.gettrace(), print]


def test_every_patched_name_is_the_original_object_again():
    before = _patch_points()
    with pytest.raises(KeyboardInterrupt), tftrace.record(watch=[fit]) as log:
        assert vars(tf.GradientTape)["gradient"] is not before[list(internals.TARGETS).index("gradient")]
        fit(small_model(), epochs=1)
        log.explain_divergence()
        raise KeyboardInterrupt
    assert all(now is then for now, then in zip(_patch_points(), before))


@pytest.mark.parametrize("when", ["before", "during"])
def test_another_librarys_patch_survives(when):
    original, seen = vars(tf.GradientTape)["gradient"], []

    def patch():
        wrapt.wrap_function_wrapper(
            tf.GradientTape, "gradient", lambda f, _, args, kwargs: seen.append(1) or f(*args, **kwargs)
        )

    def differentiate():
        weight = tf.Variable(1.0)
        with tf.GradientTape() as tape:
            loss = weight * 3
        assert tape.gradient(loss, weight) == 3

    try:
        when == "before" and patch()
        with tftrace.record() as log:
            when == "during" and patch()
            differentiate()
        differentiate()
        assert (len(seen), len(log.gradients)) == (2, 1)
        assert vars(tf.GradientTape)["gradient"].__wrapped__ is original
    finally:
        tf.GradientTape.gradient = original


class Scorer(tf.Module):
    def __init__(self):
        self.weight = tf.Variable(X)

    @tf.function(input_signature=[tf.TensorSpec([3])])
    def step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tftrace.watch("noisy", x * self.weight + tf.random.normal([3], stddev=0.0)))
        return tape.gradient(loss, self.weight)


@pytest.mark.parametrize("inside", [True, False])
def test_exports_hold_nothing_of_ours(inside, tmp_path):
    def export():
        tf.saved_model.save(scorer, str(tmp_path / "saved"))
        model.save(tmp_path / "model.keras")
        checkpoint = tf.train.Checkpoint(scorer).write(str(tmp_path / "checkpoint"))
        lite = tf.lite.TFLiteConverter.from_concrete_functions([double.get_concrete_function(X)], scorer).convert()
        return checkpoint, lite, pickle.dumps(model) if KERAS_3 else b""

    scorer, double = Scorer(), tf.function(lambda x: tftrace.watch("double", x * 2))
    with tftrace.record():
        model = fit(noisy_model(), epochs=1)
        scorer.step(X), double(X)
        exported = export() if inside else None
    checkpoint, lite, pickled = exported or export()
    saved = (tmp_path / "saved" / "saved_model.pb").read_bytes()
    assert not any(mark in data for mark in (b"tftrace/", b"_tftrace") for data in (saved, lite, pickled))
    assert tf.saved_model.load(str(tmp_path / "saved")).step(X).numpy().tolist() == [1, -2, 3]
    assert as_bytes(keras.models.load_model(tmp_path / "model.keras").get_weights()) == as_bytes(model.get_weights())
    tf.train.Checkpoint(Scorer()).read(checkpoint).assert_consumed()


def test_no_model_outlives_its_log():
    with tftrace.record() as log:
        model = weakref.ref(fit(noisy_model(), epochs=1))
    log.explain_divergence()
    assert model() is not None
    del log
    keras.backend.clear_session()
    gc.collect()
    assert model() is None


def test_a_second_block_is_refused_while_one_is_open_and_the_first_goes_on():
    errors = []

    def enter():
        with pytest.raises(RuntimeError, match="already recording") as caught, tftrace.record():
            pass
        errors.append(caught.value)

    with tftrace.record() as log:
        enter()
        thread = threading.Thread(target=enter)
        thread.start(), thread.join()
        tf.function(tf.abs)(X)
    assert len(errors) == 2 and len(log.calls) == 1


def test_a_tensorflow_whose_internals_differ_is_refused_with_nothing_patched(monkeypatch):
    monkeypatch.setattr(internals.ConcreteFunction, "_call_flat", lambda self, renamed: None)
    before = _patch_points()
    with pytest.raises(tftrace.UnsupportedError, match="_call_flat no longer takes"), tftrace.record():
        pass
    assert all(now is then for now, then in zip(_patch_points(), before))


@pytest.mark.skipif(not KERAS_3, reason="only Keras 3 has other backends")
def test_keras_on_another_backend_is_refused(monkeypatch):
    monkeypatch.setattr(sys.modules["keras.src.backend.config"], "_BACKEND", "jax")
    with pytest.raises(tftrace.UnsupportedError, match="Keras is running on jax"), tftrace.record():
        pass
