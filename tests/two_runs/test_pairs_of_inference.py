"""Prediction, evaluation and eager calls of Keras models, each fault with its corrected twin."""

import pair_kit as kit
import pytest
from mending import assert_mended
from pair_kit import assert_cause, assert_same, compared, layers, mlp, table
from stack import keras, np, tf

import tftrace

X, Y = table()
PADDED = np.array([[3, 4, 0, 0], [5, 0, 0, 0], [6, 7, 8, 0], [9, 1, 2, 3]], "int32")


@pytest.fixture(autouse=True)
def seeded():
    """Models that are built outside a recording get other weights than those inside one."""
    keras.utils.set_random_seed(11)


def predict(model, rows=X, **options):
    return model.predict(rows, verbose=0, **options)


def evaluate(model, metrics=(), y=Y, **options):
    model.compile("sgd", "mse", metrics=list(metrics))
    model.evaluate(X, y, verbose=0, **options)


def in_a_function(model, **options):
    serve = tf.function(lambda rows: model(rows), **options)
    for start in range(0, len(X), 16):
        serve(X[start : start + 16])


def in_several_steps(model):
    model.compile(steps_per_execution=2)
    predict(model, batch_size=4)


WAYS = {
    "predict in other batches": lambda model: predict(model, batch_size=5),
    "predict on a dataset": lambda model: predict(model, tf.data.Dataset.from_tensor_slices(X).batch(8)),
    "predict_on_batch": lambda model: model.predict_on_batch(X),
    "steps_per_execution": in_several_steps,
    "eager": lambda model: model(X),
    "eager, row by row": lambda model: [model(row[None]) for row in X],
    "tf.function": in_a_function,
    "xla": lambda model: in_a_function(model, jit_compile=True),
    "evaluate": evaluate,
}


def normalized(epsilon=1e-3):
    return mlp(layers.LayerNormalization(epsilon=epsilon, name="norm"))


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_run_a_model_agrees_with_predict_and_shows_another_setting(way):
    reference = kit.recorded(lambda: predict(normalized()))
    assert_same(kit.recorded(lambda: WAYS[way](normalized())).explain_divergence(reference, replay=False), "Compared")
    report = kit.recorded(lambda: WAYS[way](normalized(0.5))).explain_divergence(reference, replay=False)
    assert_cause(report, "layer-config", "norm has epsilon=0.5", line="LayerNormalization(")


def test_a_model_that_was_traced_before_the_block():
    model = mlp()
    predict(model)
    mended = assert_same(compared(lambda: predict(model), lambda: model(X)), "32 rows")
    finding = assert_cause(compared(lambda: predict(model, X * 255), lambda: model(X)), "data-values", "255")
    assert_mended(finding, "what tf.data or NumPy does", mended)


def test_weights_that_were_restored_in_part():
    source = mlp()

    def restored(count):
        model = mlp()
        for own, saved in list(zip(model.layers, source.layers))[:count]:
            own.set_weights(saved.get_weights())
        predict(model)

    assert_same(compared(lambda: restored(2), lambda: predict(source)))
    assert_cause(compared(lambda: restored(1), lambda: predict(source)), "initial-weights", "restored in part")


def test_moving_statistics_that_were_not_copied():
    source = mlp(layers.BatchNormalization(momentum=0.0, name="norm"))
    source(X, training=True)

    def copied(which):
        model = mlp(layers.BatchNormalization(momentum=0.0, name="norm"))
        for own, saved in zip(getattr(model, which), getattr(source, which)):
            own.assign(saved)
        predict(model)

    mended = compared(lambda: copied("weights"), lambda: predict(source))
    report = compared(lambda: copied("trainable_weights"), lambda: predict(source))
    finding = assert_cause(report, "layer-state", "moving statistics", "first values", line="BatchNormalization(")
    assert_mended(finding, "Copy or save all weights", mended)


def test_normalization_that_was_adapted_on_other_rows():
    def adapted(rows, copies=False):
        norm = layers.Normalization(name="norm")
        norm.adapt(rows)
        if copies:
            source = layers.Normalization()
            source.adapt(X)
            norm.set_weights(source.get_weights())
            norm.finalize_state()
        predict(keras.Sequential([keras.Input((5,)), norm, layers.Dense(2)]))

    mended = compared(lambda: adapted(X[:6], copies=True), lambda: adapted(X))
    finding = assert_cause(compared(lambda: adapted(X[:6]), lambda: adapted(X)), "layer-state", "norm")
    assert_mended(finding, "finalize_state() on an adapted layer", mended)


def test_recurrent_state_that_was_not_reset():
    series = X[:4, :, None]

    def forecaster(is_warm, resets=False):
        given = keras.Input(batch_shape=series.shape)
        model = keras.Model(given, layers.GRU(3, stateful=True, name="memory")(given))
        if is_warm:
            model(series[::-1])
        if resets:
            model.layers[-1].reset_states()
        return model

    def report(resets):
        keras.utils.set_random_seed(1)
        own = forecaster(True, resets)
        keras.utils.set_random_seed(1)
        other = forecaster(False)
        return compared(lambda: own(series), lambda: predict(other, series, batch_size=4))

    finding = assert_cause(report(resets=False), "layer-state", "untrained state")
    assert_mended(finding, "Reset a stateful layer", report(resets=True))


def test_dropout_left_on():
    model = mlp(layers.Dropout(0.5, name="drop"))
    mended = compared(lambda: model(X, training=False), lambda: predict(model))
    finding = assert_cause(compared(lambda: model(X, training=True), lambda: predict(model)), "training-flag", "drop")
    assert_mended(finding, "wherever the model is only evaluated", mended)


class Halve(layers.Layer):
    def __init__(self, keeps_mask):
        super().__init__(name="halve")
        self.supports_masking = keeps_mask

    def call(self, rows):
        return rows / 2


def reader(keeps_mask):
    stack = [layers.Embedding(10, 4, mask_zero=True), Halve(keeps_mask), layers.GRU(3, name="reader")]
    return keras.Sequential([keras.Input((4,), dtype="int32"), *stack])


@pytest.mark.filterwarnings("ignore:.*mask")
def test_a_layer_that_drops_the_mask():
    assert_same(compared(lambda: reader(True)(PADDED), lambda: predict(reader(True), PADDED)))
    report = compared(lambda: reader(False)(PADDED), lambda: predict(reader(True), PADDED))
    assert_cause(report, "mask", "reader", "halve")


@pytest.mark.filterwarnings("ignore:.*mask")
def test_a_mask_that_is_lost_in_numpy():
    embed, read = layers.Embedding(10, 4, mask_zero=True), layers.GRU(3, name="reader")
    whole = keras.Sequential([keras.Input((4,), dtype="int32"), embed, read])
    programs = lambda: read(embed(PADDED).numpy()), lambda: predict(whole, PADDED)
    finding = assert_cause(compared(*programs), "mask", "reader")
    by_hand = compared(lambda: read(embed(PADDED).numpy(), mask=embed.compute_mask(PADDED)), programs[1])
    assert_mended(finding, "Pass the mask on by hand", by_hand, compared(lambda: read(embed(PADDED)), programs[1]))
    # Now the trace is older than the block, so its masks are not seen.
    assert_cause(compared(*programs), "mask", "reader", confirmed=False)


SPECIAL_ROWS = {
    "strings": (lambda words: tf.constant(words), lambda rows: tf.cast(tf.strings.length(rows), tf.float32)),
    "ragged": (
        lambda words: tf.strings.unicode_decode(words, "UTF-8"),
        lambda rows: tf.cast(tf.reduce_sum(rows, axis=1), tf.float32),
    ),
    "sparse": (
        lambda words: tf.strings.unicode_decode(words, "UTF-8").to_sparse(),
        lambda rows: tf.cast(tf.sparse.reduce_sum(rows, axis=1), tf.float32),
    ),
}


@pytest.mark.parametrize("sort", SPECIAL_ROWS)
def test_rows_that_are_no_dense_numbers_are_matched_across_batches(sort):
    encode, measure = SPECIAL_ROWS[sort]
    words, scale = ["ant", "beetle", "cricket", "dragonfly", "earwig", "flea"], tf.Variable(0.5)

    def run(given, size):
        serve = tf.function(lambda rows: scale * measure(rows))
        for start in range(0, len(given), size):
            serve(encode(given[start : start + size]))

    assert_same(compared(lambda: run(words, 2), lambda: run(words, 6)), "6 rows")
    spaced = [f" {word}" for word in words]
    assert_cause(compared(lambda: run(spaced, 2), lambda: run(words, 6)), "data-values")


def test_predict_on_a_shuffled_dataset():
    shuffled = tf.data.Dataset.from_tensor_slices(X).shuffle(32, seed=1).batch(8)
    finding = assert_cause(compared(lambda: predict(mlp(), shuffled), lambda: predict(mlp())), "data-order")
    in_order = tf.data.Dataset.from_tensor_slices(X).batch(8)
    assert_mended(
        finding, "Do not shuffle what you pass", compared(lambda: predict(mlp(), in_order), lambda: predict(mlp()))
    )


def test_another_threshold_of_a_metric():
    def scored(threshold):
        evaluate(mlp(), [keras.metrics.BinaryAccuracy(threshold=threshold)], y=(Y > 0).astype("float32"))

    mended = assert_same(compared(lambda: scored(0.5), lambda: scored(0.5)), "reported metric")
    finding = assert_cause(
        compared(lambda: scored(0.0), lambda: scored(0.5)), "metric", "threshold=0.0", "threshold=0.5"
    )
    assert_mended(finding, "Use one metric object", mended)


def test_the_mean_of_batches_of_unequal_size():
    def by_hand(weighs):
        model, mean = mlp(), keras.metrics.Mean(name="loss")
        for rows in (slice(0, 30), slice(30, 32)):
            mean.update_state(kit.mse(Y[rows], model(X[rows])), sample_weight=len(X[rows]) if weighs else None)
        float(mean.result())

    mended = assert_same(compared(lambda: by_hand(True), lambda: evaluate(mlp())), "reported metric")
    finding = assert_cause(compared(lambda: by_hand(False), lambda: evaluate(mlp())), "metric", "means of its batches")
    assert_mended(finding, "Weight each batch by its rows", mended)


def test_other_labels_for_the_same_rows():
    finding = assert_cause(
        compared(lambda: evaluate(mlp(), y=Y[::-1]), lambda: evaluate(mlp())), "data-values", "other labels"
    )
    assert_mended(finding, "Keep each row with its label", compared(lambda: evaluate(mlp()), lambda: evaluate(mlp())))


def test_two_unrelated_models_are_not_compared_layer_by_layer():
    wide = keras.Sequential([keras.Input((5,)), layers.Dense(40), layers.Dense(1)])
    finding = assert_cause(compared(lambda: predict(wide), lambda: predict(mlp())), "variable-set", "different models")
    assert_mended(finding, "Check which model or file", compared(lambda: predict(mlp()), lambda: predict(mlp())))


def test_work_that_only_one_run_did_is_no_divergence():
    def more():
        model = mlp()
        predict(model)
        predict(model, X[:3] ** 2)
        layers.Dense(3)(X)

    assert_same(compared(more, lambda: predict(mlp())))


@pytest.mark.parametrize(("omit", "verdict"), [([], "diverge"), (["source"], "diverge"), (["data"], "inconclusive")])
def test_saved_logs_compare_as_far_as_they_hold_rows(omit, verdict, tmp_path):
    for name, epsilon in (("own", 0.5), ("other", 1e-3)):
        kit.recorded(lambda epsilon=epsilon: predict(normalized(epsilon))).save(tmp_path / name, omit=omit)
    assert tftrace.load(tmp_path / "own").explain_divergence(tftrace.load(tmp_path / "other")).verdict == verdict


def test_a_layer_without_weights_after_a_model_counts_only_where_the_other_run_has_it():
    body, soften = keras.Sequential([keras.Input((5,)), layers.Dense(3)]), layers.Softmax()
    whole, squashed = (keras.Sequential([keras.Input((5,)), body, end]) for end in (soften, layers.ReLU()))
    assert_same(compared(lambda: soften(body(X)), lambda: predict(whole)), "32 rows")
    assert_same(compared(lambda: soften(body(X)), lambda: predict(body)), "32 rows")
    assert compared(lambda: soften(body(X)), lambda: predict(squashed)).diverged


def test_statistics_that_only_follow_an_earlier_setting():
    def warmed(activation):
        stack = [layers.Dense(4, activation, name="first"), layers.BatchNormalization(momentum=0.5)]
        model = keras.Sequential([keras.Input((5,)), *stack])
        model(X, training=True)
        return model

    keras.utils.set_random_seed(1)
    own = warmed("relu")
    keras.utils.set_random_seed(1)
    other = warmed("tanh")
    assert_cause(compared(lambda: predict(own), lambda: predict(other)), "layer-config", "first has activation")
