"""Faults of inference that no other pair shows, each with the ways out of its fix applied."""

import pair_kit as kit
import pytest
from mending import assert_mended
from pair_kit import assert_cause, compared, layers, mlp, table
from stack import KERAS_3, keras, np, tf
from test_pairs_of_exports import serve

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")
X, Y = table()


def against(reference, *candidates):
    log = kit.recorded(reference)
    reports = [kit.recorded(candidate).explain_divergence(log) for candidate in candidates]
    print(*reports, sep="\n=====\n")
    return reports


def test_weights_that_were_never_loaded_or_are_older(tmp_path):
    source, early, late = mlp(), f"{tmp_path}/early.weights.h5", f"{tmp_path}/late.weights.h5"
    source.set_weights([array[::-1] for array in source.get_weights()])
    source.save_weights(early)
    kit.loop(source, kit.batches(table(), 1), keras.optimizers.SGD(0.01))
    source.save_weights(late)

    def loading(path):
        model = mlp()
        if path:
            model.load_weights(path)
        model(X)

    never, older, mended = against(lambda: source(X), *(lambda at=at: loading(at) for at in (None, early, late)))
    assert_mended(assert_cause(never, "initial-weights", "no weights were loaded"), "Load the trained weights", mended)
    assert_mended(assert_cause(older, "initial-weights", "They are close"), "Save or export the weights that", mended)


def test_a_checkpoint_that_is_restored_under_another_name(tmp_path):
    # Not the seed of the recorded runs, which an earlier test may have left: their new weights would equal these.
    keras.utils.set_random_seed(6)
    source = mlp()
    path = tf.train.Checkpoint(body=source.layers[0], head=source.layers[1]).save(f"{tmp_path}/parts")

    def restored(name):
        model = mlp()
        status = tf.train.Checkpoint(body=model.layers[0], **{name: model.layers[1]}).restore(path).expect_partial()
        if name == "head":
            status.assert_existing_objects_matched()
        model(X)

    faulty, mended = against(lambda: source(X), lambda: restored("top"), lambda: restored("head"))
    assert_mended(assert_cause(faulty, "initial-weights", "restored in part"), "Restore under the names", mended)


def test_a_shorter_training():
    def train(epochs):
        model = mlp()
        kit.loop(model, kit.batches(table(), epochs))
        model(X)

    faulty, mended = against(lambda: train(2), lambda: train(1), lambda: train(2))
    assert_mended(assert_cause(faulty, "initial-weights", "stops training"), "Train both equally long", mended)


def test_dropout_that_is_on_in_both_runs():
    def report(seed, training=True):
        def run(seed):
            mlp(layers.Dropout(0.5, seed=seed))(X, training=training)

        return compared(lambda: run(seed), lambda: run(1))

    finding = assert_cause(report(2), "random-draws", confirmed=False)
    assert_mended(finding, "Compare with training=False", report(2, training=False), report(1))


def test_statistics_of_other_batches():
    def report(training):
        def run(size):
            model = mlp(layers.BatchNormalization())
            for rows in kit.batches(X, 1, size):
                model(rows, training=training)

        return compared(lambda: run(16), lambda: run(32))

    finding = assert_cause(report(True), "training-flag", "own statistics", confirmed=False)
    assert_mended(finding, "wherever the model is only evaluated", report(False))


def test_another_argument_beside_the_rows():
    def run(temperature):
        model = mlp()
        tf.function(lambda rows, temperature: model(rows) / temperature)(X, tf.constant(temperature))

    faulty, mended = against(lambda: run(1.0), lambda: run(2.0), lambda: run(1.0))
    assert_mended(assert_cause(faulty, "data-values", "beside them"), "Pass the same arguments", mended)


def test_inputs_that_are_prepared_twice():
    def run(factor):
        model = mlp()
        tf.function(lambda rows: model(rows / factor))(X / 4)

    faulty, mended = against(lambda: mlp()(X / 4), lambda: run(4.0), lambda: tf.function(mlp())(X / 4))
    assert_mended(assert_cause(faulty, "data-values", "changed before"), "Prepare the inputs once", mended)


def test_a_vocabulary_that_was_adapted_again(tmp_path):
    ids = np.array([[3], [3], [3], [5], [5], [7]], "int64")

    def build(rows):
        lookup = layers.IntegerLookup(name="lookup")
        lookup.adapt(rows)
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input((1,), dtype="int64"), lookup, layers.Embedding(4, 2)])

    source, other, same = build(ids), build(10 - ids), build(ids)
    source.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    faulty, *mended = against(*(lambda model=model: model(ids) for model in (source, other, loaded, same)))
    (finding,) = [each for each in faulty.findings if each.confirmed]
    assert_mended(finding, "Save the vocabulary with the model", *mended)


def test_outputs_in_another_order():
    def run(order):
        given = keras.Input((5,))
        keras.Model(given, [layers.Dense(1)(given), layers.Dense(1)(given)][::order])(X)

    faulty, mended = against(lambda: run(1), lambda: run(-1), lambda: run(1))
    assert_mended(assert_cause(faulty, "computation", "holds what"), "Return the outputs under the same", mended)


def test_a_reported_loss_without_the_penalty():
    def decayed():
        return mlp(kernel_regularizer=keras.regularizers.L2(0.05))

    def by_hand(adds_penalty):
        model, mean = decayed(), keras.metrics.Mean(name="loss")
        loss = kit.mse(Y, model(X))
        mean.update_state(loss + sum(model.losses) if adds_penalty else loss)
        float(mean.result())

    def evaluated():
        model = decayed()
        model.compile("sgd", "mse")
        model.evaluate(X, Y, verbose=0)

    faulty, mended = against(evaluated, lambda: by_hand(False), lambda: by_hand(True))
    assert_mended(assert_cause(faulty, "metric", confirmed=False), "Compute both with the same function", mended)


def lite_report(model, rows, **settings):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    for name, value in settings.items():
        setattr(converter if hasattr(converter, name) else converter.target_spec, name, value)
    content = converter.convert()
    return compared(lambda: serve(content, rows), lambda: model(rows))


def test_inputs_of_unlike_sizes_under_dynamic_range_quantization():
    rows = np.random.default_rng(0).uniform(-1, 1, (8, 32)).astype("float32")
    wide = rows * np.float32([1000] + [1] * 31)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((32,)), layers.Dense(64)])
    kernel, bias = model.get_weights()
    model.set_weights([kernel * (np.arange(32) > 0)[:, None], bias])
    finding = assert_cause(lite_report(model, wide), "quantization", "small ones are lost")
    mended = lite_report(model, rows), lite_report(model, wide, supported_types=[tf.float16])
    assert_mended(finding, "Scale the inputs of this layer", *mended)


def test_a_range_that_rare_activations_make_wide():
    usual = np.eye(16, 500, dtype="float32") * np.linspace(0.3, 1, 500, dtype="float32")[::32, None]
    rows = np.concatenate([usual, np.ones((1, 500), "float32")])
    model = keras.Sequential([keras.Input((500,)), layers.Dense(1, kernel_initializer="ones")])
    calibrated = {"representative_dataset": lambda: ([row[None]] for row in rows)}
    (finding,) = lite_report(model, usual, **calibrated).findings
    wider = [tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8]
    assert_mended(finding, "use 16-bit activations", lite_report(model, usual, supported_ops=wider, **calibrated))


@pytest.mark.parametrize("is_adapted", [True, False])
def test_another_vocabulary_in_a_graph_is_the_only_finding(is_adapted):
    ids = np.array([[3], [3], [3], [5], [5], [7]], "int64")

    def predicting(rows):
        lookup = layers.IntegerLookup(vocabulary=None if is_adapted else rows[[0, 3, 5], 0].tolist(), name="lookup")
        if is_adapted:
            lookup.adapt(rows)
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((1,), dtype="int64"), lookup, layers.Embedding(4, 2)])
        return lambda: model.predict(ids, verbose=0)

    faulty, same = against(predicting(ids), predicting(10 - ids), predicting(ids))
    # Keras 2 keeps a vocabulary that it was given as a setting.
    assert_cause(faulty, "layer-state" if is_adapted or KERAS_3 else "layer-config", "lookup")
    kit.assert_same(same)
