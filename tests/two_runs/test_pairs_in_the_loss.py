"""Runs that part in their loss."""

import pair_kit as kit
import pytest
from mending import assert_mended
from pair_kit import assert_agree, batches, loop, mlp, only_cause, table
from stack import keras, loud, np, tf


def test_sum_reduction_in_compile():
    def candidate():
        kit.fit(mlp(), table(), loss=keras.losses.MeanSquaredError(reduction="sum"))

    only_cause(candidate, kit.fit_mlp, "loss-reduction", "8 times", related='reduction="sum"')


def test_sum_over_the_outputs():
    x, _ = table()

    def wide():
        return keras.Sequential([keras.Input((5,)), kit.layers.Dense(3, "tanh"), kit.layers.Dense(5)])

    def per_row(y, predicted):
        return tf.reduce_mean(tf.reduce_sum(tf.square(y - predicted), axis=1))

    def candidate(loss=per_row):
        loop(wide(), batches((x, x)), loss=loss, wrap=tf.function(jit_compile=True))

    def reference():
        kit.fit(wide(), (x, x))

    finding = only_cause(candidate, reference, "loss-reduction", "5 times", "axis", line="reduce_sum")
    assert_mended(finding, "Reduce the loss alike", kit.explain(lambda: candidate(kit.mse), reference))


def test_one_of_two_losses_summed():
    def uneven(y, predicted):
        return tf.reduce_sum(tf.square(y[0] - predicted[0])) + kit.mse(y[1], predicted[1])

    def candidate():
        loop(kit.two_heads(), batches(kit.two_head_data()), loss=uneven)

    only_cause(candidate, kit.fit_two_heads, "loss-reduction", "one term", "8 times", line="reduce_sum")


def test_fixed_divisor_and_a_short_last_batch():
    def over_eight(y, predicted):
        return tf.reduce_sum(tf.square(y - predicted)) / 8

    def candidate():
        loop(mlp(), batches(table(28)), loss=over_eight)

    only_cause(candidate, lambda: kit.fit(mlp(), table(28)), "loss-reduction", "1/2", line="/ 8", step=3)


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function(reduce_retracing=True)])
def test_flat_labels_against_a_column(wrap):
    x, y = table()
    only_cause(lambda: loop(mlp(), batches((x, y[:, 0])), wrap=wrap), kit.fit_mlp, "loss-broadcast", "(8, 8)")


def test_broadcast_under_fit_with_an_unknown_batch_size():
    def flat(y, predicted):
        return tf.square(tf.reshape(y, [-1]) - predicted)

    def candidate():
        kit.fit(mlp(), table(28), loss=flat)

    only_cause(candidate, lambda: kit.fit(mlp(), table(28)), "loss-broadcast", "(8,)", "(8, 1)", line="tf.reshape(y")


def test_broadcast_inside_a_compiled_loss():
    x, y = table()

    def candidate(loss=kit.mse):
        loop(mlp(), batches((x, y[:, 0])), loss=tf.function(loss))

    finding = only_cause(candidate, kit.fit_mlp, "loss-broadcast", "(8, 8)", line="tf.square(y - predicted)")
    ways = (lambda y, out: kit.mse(y, tf.squeeze(out, -1)), lambda y, out: kit.mse(y[:, None], out))
    assert_mended(
        finding, "Give both operands", *(kit.explain(lambda way=way: candidate(way), kit.fit_mlp) for way in ways)
    )


def test_logits_taken_for_probabilities():
    def candidate():
        loop(kit.recurrent(), batches(kit.sentences()), loss=keras.losses.BinaryCrossentropy())

    only_cause(candidate, kit.fit_recurrent, "loss-definition", "from_logits", line="BinaryCrossentropy()")


def test_softmax_applied_twice():
    def twice(y, logits):
        return kit.cross_entropy(y, tf.nn.softmax(logits))

    def candidate():
        loop(kit.convnet(), batches(kit.images()), kit.adam(), twice)

    finding = only_cause(candidate, kit.fit_convnet, "loss-definition", "Softmax", line="tf.nn.softmax")
    assert_mended(finding, "Compute the loss with the same function", kit.twin(kit.loop_convnet, kit.fit_convnet))


def test_weights_of_two_losses():
    def candidate():
        kit.fit(kit.two_heads(), kit.two_head_data(), loss=["mse", "mse"], compiling={"loss_weights": [1.0, 0.2]})

    only_cause(candidate, kit.fit_two_heads, "loss-definition", "loss_weights", line="compile(", related="loss_weights")


def test_weight_of_a_loss_that_equals_one_over_the_batch_size():
    def candidate():
        kit.fit(kit.two_heads(), kit.two_head_data(), "sgd", ["mse", "mse"], {"loss_weights": [1.0, 0.125]})

    def reference():
        kit.fit(kit.two_heads(), kit.two_head_data(), "sgd", ["mse", "mse"])

    only_cause(candidate, reference, "loss-definition", "loss_weights=[1.0, 0.125]")


def test_weight_written_by_hand_that_equals_one_over_the_batch_size():
    def train(weight):
        def weighted(y, predicted):
            return kit.mse(y[0], predicted[0]) + weight * kit.mse(y[1], predicted[1])

        loop(kit.two_heads(), batches(kit.two_head_data()), loss=weighted)

    only_cause(lambda: train(0.125), lambda: train(1.0), "loss-definition", line="weight * kit.mse")


def test_sample_weights_in_one_run():
    def candidate():
        kit.fit(mlp(), table(), sample_weight=np.linspace(0.2, 2, 32))

    only_cause(candidate, kit.fit_mlp, "loss-definition", "sample_weight")


def test_loss_switched_after_step_50():
    def candidate():
        model, optimizer = mlp(), kit.adam()
        loop(model, batches(table(), 14), optimizer, wrap=tf.function)
        loop(model, batches(table(), 6), optimizer, lambda y, out: tf.reduce_mean(tf.abs(y - out)), tf.function)

    only_cause(candidate, kit.fit_for_long, "loss-definition", "Abs", line="tf.abs", step=56)


def decayed():
    return mlp(kernel_regularizer=keras.regularizers.L2(0.05))


def fit_decayed():
    kit.fit(decayed(), table())


def with_penalty(build, penalty, **options):
    model = build()
    loop(model, batches(table()), loss=lambda y, out: kit.mse(y, out) + penalty(model), **options)


def test_layer_losses_left_out():
    mended = assert_agree(lambda: with_penalty(decayed, lambda model: sum(model.losses)), fit_decayed)
    finding = only_cause(
        lambda: loop(decayed(), batches(table())), fit_decayed, "regularization", "kernel", "L2", related="Dense(6"
    )
    assert_mended(finding, "Differentiate one total", mended)


def test_penalty_by_hand_that_is_half_as_strong():
    def half(model):
        return 0.05 * tf.nn.l2_loss(model.layers[0].kernel)

    mended = assert_agree(lambda: with_penalty(mlp, lambda model: 2 * half(model)), fit_decayed)
    finding = only_cause(
        lambda: with_penalty(mlp, half, wrap=tf.function), fit_decayed, "regularization", line="l2_loss"
    )
    assert_mended(finding, "Add each penalty once", mended)


def test_penalty_on_every_variable():
    def everything(strength):
        return lambda model: strength * tf.add_n([tf.reduce_sum(tf.abs(v)) for v in model.trainable_variables])

    def reference():
        with_penalty(mlp, everything(0.01))

    only_cause(lambda: with_penalty(mlp, everything(0.02)), reference, "regularization", "strength")
    only_cause(reference, kit.fit_mlp, "regularization", "lacks")


def test_summed_loss_beside_a_penalty():
    def candidate():
        model = decayed()
        loop(model, batches(table()), loss=lambda y, out: tf.reduce_sum(tf.square(y - out)) + sum(model.losses))

    only_cause(candidate, fit_decayed, "loss-reduction", "8 times")


def test_two_causes_in_the_loss():
    def candidate():
        loop(decayed(), batches(table()), loss=lambda y, out: tf.square(y - out))

    assert [finding.kind for finding in kit.explain(candidate, fit_decayed).findings] == [
        "loss-reduction",
        "regularization",
    ]


def test_stale_value_in_one_graph_is_the_root():
    def train(wrap):
        scale = {"value": 1.0}

        def feed():
            for index, batch in enumerate(batches(table())):
                scale["value"] = 1.0 if index < 3 else 0.5
                yield batch

        loop(mlp(), feed(), loss=lambda y, out: scale["value"] * kit.mse(y, out), wrap=wrap)

    report = kit.explain(lambda: train(tf.function), lambda: train(lambda step: step), replay=True)
    assert report.findings[0].kind == "stale-state"
    assert "In the candidate" in report.findings[0].message


BACKWARDS = slice(None, None, -1)
ROW_WEIGHTS = np.linspace(0.2, 2, kit.ROWS, dtype="float32")


def classifier():
    return keras.Sequential([keras.Input((5,)), keras.layers.Dense(3)])


def fit_on_weighted_one_hot_rows():
    loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    kit.fit(
        classifier(), (table()[0], np.eye(3, dtype="float32")[kit.images()[1]]), loss=loss, sample_weight=ROW_WEIGHTS
    )


def loop_on_class_numbers(reduce=lambda rows, weights: tf.reduce_mean(rows * weights), order=slice(None)):
    def weighted(given, logits):
        classes, weights = given
        return reduce(-tf.reduce_sum(tf.one_hot(classes, 3) * tf.nn.log_softmax(logits), -1), weights)

    data = table()[0][order], (kit.images()[1][order], ROW_WEIGHTS[order])
    loop(classifier(), batches(data), loss=weighted, wrap=tf.function)


def test_class_numbers_are_not_taken_for_the_weights_of_the_rows():
    assert_agree(loop_on_class_numbers, fit_on_weighted_one_hot_rows)
    report = kit.explain(lambda: loop_on_class_numbers(order=BACKWARDS), fit_on_weighted_one_hot_rows)
    kit.assert_cause(report, "data-order")


def test_weights_and_logits_that_both_losses_take_are_not_blamed():
    def squared(rows, weights):
        return tf.reduce_mean(tf.square(rows) * weights)

    report = kit.explain(lambda: loop_on_class_numbers(squared), fit_on_weighted_one_hot_rows)
    finding = kit.assert_cause(report, "loss-definition", line="tf.square(rows)")
    assert not any(word in finding.message + finding.fix for word in ("sample_weight", "from_logits"))


def test_weights_that_are_left_out_are_blamed_beside_labels_of_another_form():
    report = kit.explain(
        lambda: loop_on_class_numbers(lambda rows, _: tf.reduce_mean(rows)), fit_on_weighted_one_hot_rows
    )
    kit.assert_cause(report, "loss-definition", "sample_weight")


def fit_on_weighted_rows():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    kit.fit(classifier(), (table()[0], kit.images()[1]), loss=loss, sample_weight=ROW_WEIGHTS)


@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize("wrap", [tf.function, lambda step: step], ids=["graph", "eager"])
def test_weights_that_are_used_before_the_labels_are_paired_behind_another_order(wrap, faulty):
    def weighted(given, logits):
        classes, weights = given
        weights = tf.maximum(weights, 0.0)
        if faulty:
            weights = tf.sqrt(weights)
        return tf.reduce_mean(weights * tf.nn.sparse_softmax_cross_entropy_with_logits(classes, logits))

    data = table()[0][BACKWARDS], (kit.images()[1][BACKWARDS], ROW_WEIGHTS[BACKWARDS])
    report = kit.explain(lambda: loop(classifier(), batches(data), loss=weighted, wrap=wrap), fit_on_weighted_rows)
    assert [each.kind for each in loud(report)] == ["loss-definition"] * faulty + ["data-order"]
    assert not faulty or "Sqrt" in report.findings[0].message


def test_heads_whose_losses_are_added_in_another_order_are_paired_behind_another_order():
    x = table()[0]
    labels = tuple(np.sin(x[:, at : at + 1]) for at in range(3))

    def heads():
        given = keras.Input((5,))
        return keras.Model(given, [keras.layers.Dense(1, name=name)(given) for name in "abc"])

    def last_first(y, predicted):
        return sum(kit.mse(y[at], predicted[at]) for at in (2, 0, 1))

    data = tf.nest.map_structure(lambda array: array[BACKWARDS], (x, labels))
    report = kit.compared(
        lambda: loop(heads(), batches(data), loss=last_first), lambda: kit.fit(heads(), (x, labels), loss=["mse"] * 3)
    )
    kit.assert_cause(report, "data-order")
