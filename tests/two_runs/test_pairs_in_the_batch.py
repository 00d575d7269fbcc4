"""Runs that part in their data or their forward pass."""

import pair_kit as kit
import pytest
from mending import assert_mended
from pair_kit import assert_agree, batches, layers, loop, mlp, only_cause, table
from stack import keras, loud, np, tf


def test_rows_sorted_by_label():
    def candidate():
        x, y = kit.images()
        order = np.argsort(y)
        loop(kit.convnet(), batches((x[order], y[order]), size=8), kit.adam(), kit.cross_entropy)

    finding = only_cause(candidate, kit.fit_convnet, "data-order", "another order", line="x[order]", related="argsort")
    assert_mended(finding, "Shuffle or sort in neither", kit.twin(kit.loop_convnet, kit.fit_convnet))


def test_shuffled_batches_of_dict_inputs():
    def candidate():
        feed = tf.data.Dataset.from_tensor_slices(kit.two_head_data()).shuffle(32, seed=1).batch(8).repeat(2)
        loop(kit.two_heads(), feed, loss=kit.both_heads, wrap=tf.function)

    only_cause(candidate, kit.fit_two_heads, "data-order", "buffer of 32", line="shuffle(32")


def test_shuffling_that_begins_after_step_50():
    def candidate():
        x, y = table()
        order = np.random.default_rng(0).permutation(len(x))
        feed = [*batches((x, y), 15), *batches((x[order], y[order]), 5)]
        loop(mlp(), feed, kit.adam(), wrap=tf.function)

    only_cause(candidate, kit.fit_for_long, "data-order", line="x[order]", related="permutation", step=60)


def test_order_is_told_from_values_in_a_long_epoch():
    x, y = table(1200)

    def reference():
        loop(mlp(), batches((x, y), 1), wrap=tf.function)

    only_cause(lambda: loop(mlp(), batches((x[::-1], y[::-1]), 1), wrap=tf.function), reference, "data-order")


def test_other_shuffle_seed_with_a_dropped_remainder():
    def train(seed):
        loop(mlp(), tf.data.Dataset.from_tensor_slices(table(28)).shuffle(28, seed).batch(8, drop_remainder=True))

    only_cause(lambda: train(1), lambda: train(2), "data-order", line="shuffle(28")


def test_inputs_swapped():
    def train(order):
        inputs = [keras.Input((2,)), keras.Input((2,))]
        model, (x, y) = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(inputs))), table()
        loop(model, batches(([x[:, :2], x[:, 2:4]][::order], y), 1))

    finding = only_cause(lambda: train(-1), lambda: train(1), "data-values", "swapped", line="Concatenate")
    assert_mended(finding, "Pass the inputs in the same order", kit.compared(lambda: train(1), lambda: train(1)))


def test_inputs_on_another_scale():
    def candidate():
        x, y = kit.images()
        pixels = x * 255
        loop(kit.convnet(), batches((pixels, y)), kit.adam(), kit.cross_entropy, wrap=tf.function)

    report = kit.explain(candidate, kit.fit_convnet)
    assert report.findings[0].kind == "data-values"
    assert "255 times" in report.findings[0].message
    assert "x * 255" in report.findings[0].location.source
    assert_mended(report.findings[0], "the same scaling, normalization", kit.twin(kit.loop_convnet, kit.fit_convnet))


def test_labels_on_another_scale():
    def candidate():
        x, y = table()
        loop(mlp(), batches((x, y / 10)))

    only_cause(candidate, kit.fit_mlp, "data-values", "labels", "1/10", line="y / 10")


def test_second_head_with_shifted_labels():
    def candidate():
        x, (price, size) = kit.two_head_data()
        kit.fit(kit.two_heads(), (x, (price, size + 1)), loss=["mse", "mse"])

    only_cause(candidate, kit.fit_two_heads, "data-values", "labels", "shifted by 1")


def test_labels_shuffled_without_their_inputs():
    def candidate():
        x, y = table()
        np.random.shuffle(y)
        loop(mlp(), batches((x, y)))

    finding = only_cause(candidate, kit.fit_mlp, "data-values", "other labels", line="shuffle(y)")
    assert_mended(finding, "Prepare the labels", kit.twin(kit.loop_mlp, kit.fit_mlp))


def test_validation_split():
    def candidate():
        kit.fit(mlp(), table(), validation_split=0.25)

    only_cause(candidate, kit.fit_mlp, "data-values", "validation_split", step=3)


def test_iterator_made_anew_for_each_step():
    def candidate():
        dataset = tf.data.Dataset.from_tensor_slices(table()).batch(8)
        loop(mlp(), (next(iter(dataset)) for _ in range(8)))

    finding = only_cause(candidate, kit.fit_mlp, "data-values", "same batch again", related="next(iter(", step=1)

    def mended():
        iterator = iter(tf.data.Dataset.from_tensor_slices(table()).batch(8).repeat())
        loop(mlp(), (next(iterator) for _ in range(8)))

    assert_mended(finding, "make the iterator once", kit.explain(mended, kit.fit_mlp))


def test_remainder_dropped():
    def train(epochs, drop):
        loop(mlp(), tf.data.Dataset.from_tensor_slices(table(28)).batch(8, drop_remainder=drop).repeat(epochs))

    only_cause(lambda: train(2, True), lambda: train(2, False), "data-values", "remainder", "4", step=3)
    finding = only_cause(lambda: train(1, True), lambda: train(1, False), "data-values", "remainder", "4 rows", step=3)
    assert_mended(
        finding, "Keep the short batch in both", kit.compared(lambda: train(1, False), lambda: train(1, False))
    )


def test_normalization_without_the_flag():
    def candidate():
        loop(kit.convnet(), batches(kit.images()), kit.adam(), kit.cross_entropy, tf.function, training=None)

    finding = only_cause(
        candidate, kit.fit_convnet, "training-flag", "norm", "moving statistics", line="training=training"
    )
    assert_mended(finding, "Pass the same training flag", kit.twin(kit.loop_convnet, kit.fit_convnet))


class Jitter(layers.Layer):
    def call(self, x, training=False):
        return x + tf.random.normal(tf.shape(x), seed=4) if training else x


class Block(layers.Layer):
    def __init__(self, forced):
        super().__init__()
        self.forced, self.dropout = forced, layers.Dropout(0.5, seed=2)

    def call(self, x, training=None):
        return self.dropout(x, training=False if self.forced else training)


def test_flag_read_by_a_layer_of_the_user():
    def reference():
        loop(mlp(Jitter()), batches(table()))

    only_cause(lambda: loop(mlp(Jitter()), batches(table()), training=False), reference, "training-flag", "jitter")


def test_flag_fixed_inside_a_layer():
    def reference():
        kit.fit(mlp(Block(False)), table())

    only_cause(lambda: kit.fit(mlp(Block(True)), table()), reference, "training-flag", line="self.dropout(x")


def test_evaluation_that_moves_the_statistics():
    def candidate():
        model, (x, y) = kit.convnet(), kit.images()
        loop(model, batches((x, y)), kit.adam(), kit.cross_entropy)
        for _ in range(3):
            model(x, training=True)

    finding = only_cause(
        candidate, kit.fit_convnet, "training-flag", "moving_", line="model(x, training=True)", confirmed=False
    )
    assert "training=False" in finding.fix


def with_dropout(seed, wrap=tf.function):
    loop(mlp(layers.Dropout(0.3, seed=seed)), batches(table()), wrap=wrap)


def dropout_with_seed_1():
    with_dropout(1)


def test_other_dropout_seed():
    mended = assert_agree(lambda: with_dropout(1), dropout_with_seed_1)
    finding = only_cause(lambda: with_dropout(2), dropout_with_seed_1, "random-draws", "dropout", line="Dropout(0.3")
    assert_mended(finding, "Give each random layer or op one seed", mended)


def test_other_masks_inside_a_recurrent_layer():
    def train(skipped):
        model, (x, y) = kit.recurrent(dropout=0.4), kit.sentences()
        for _ in range(skipped):
            model(x, training=True)
        loop(model, batches((x, y), 1), loss=kit.binary)

    only_cause(lambda: train(1), lambda: train(0), "random-draws", "simple_rnn", line="SimpleRNN(")


def test_other_noise_in_the_inputs():
    def train(seed):
        noisy = tf.data.Dataset.from_tensor_slices(table()).map(lambda x, y: (x + tf.random.normal([5], seed=seed), y))
        loop(mlp(), noisy.batch(8))

    finding = only_cause(
        lambda: train(1), lambda: train(2), "random-draws", "noise", line="tf.random.normal", confirmed=False
    )

    def stateless():
        def noisy(step, batch):
            return batch[0] + tf.random.stateless_normal([8, 5], [step, 0]), batch[1]

        loop(mlp(), tf.data.Dataset.from_tensor_slices(table()).batch(8).enumerate().map(noisy))

    seeded = kit.compared(lambda: train(2), lambda: train(2))
    assert_mended(finding, "Give the draws one seed", seeded, kit.compared(stateless, stateless))


def test_other_activation_names_the_layer():
    def candidate():
        model = keras.Sequential([keras.Input((5,)), layers.Dense(6, "relu", name="hidden"), layers.Dense(1)])
        loop(model, batches(table()))

    only_cause(candidate, kit.fit_mlp, "layer-config", "hidden", "activation=relu", line='"relu"')


def test_towers_that_run_in_another_order_are_paired_behind_another_order():
    rng = np.random.default_rng(4)
    data = (rng.integers(0, 9, 32), rng.integers(0, 9, 32)), table()[1][:, 0]

    class Towers(keras.Model):
        def __init__(self, order):
            super().__init__()
            self.users, self.items = (keras.layers.Embedding(9, 3, name=name) for name in ("users", "items"))
            self.users.build(None), self.items.build(None)
            self.order = order

        def call(self, ids):
            first, second = ((self.users, self.items)[at](ids[at]) for at in self.order)
            return tf.reduce_sum(first * second, -1)

    backwards = tf.nest.map_structure(lambda array: array[::-1], data)
    report = kit.compared(
        lambda: loop(Towers((1, 0)), batches(backwards), wrap=tf.function), lambda: kit.fit(Towers((0, 1)), data)
    )
    kit.assert_cause(report, "data-order")


def test_labels_that_the_step_cuts_out_first_are_not_taken_for_its_inputs():
    tokens = np.random.default_rng(5).integers(0, 9, (32, 6))
    next_token = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def model():
        return keras.Sequential([keras.Input((5,), dtype="int64"), keras.layers.Embedding(9, 4), keras.layers.Dense(9)])

    def candidate():
        net, optimizer = model(), kit.sgd()

        @tf.function
        def step(rows):
            with tf.GradientTape() as tape:
                loss = next_token(rows[:, 1:], net(rows[:, :-1]))
            optimizer.apply_gradients(zip(tape.gradient(loss, net.trainable_variables), net.trainable_variables))

        for rows in batches(tokens[::-1]):
            step(rows)

    report = kit.compared(candidate, lambda: kit.fit(model(), (tokens[:, :-1], tokens[:, 1:]), loss=next_token))
    kit.assert_cause(report, "data-order")


@pytest.mark.parametrize("wrap", [tf.function, lambda step: step], ids=["graph", "eager"])
@pytest.mark.parametrize("scaled_before", [True, False])
def test_inputs_that_one_run_scales_inside_its_step_count_only_if_the_other_does_not_scale_them(scaled_before, wrap):
    x, y = table()

    def candidate():
        model, optimizer = mlp(), kit.sgd()

        @wrap
        def step(rows, labels):
            with tf.GradientTape() as tape:
                loss = kit.mse(labels, model(rows / 2 - 1))
            optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))

        for rows, labels in batches((x[::-1], y[::-1])):
            step(tf.constant(rows), labels)

    report = kit.compared(candidate, lambda: kit.fit(mlp(), (x / 2 - 1 if scaled_before else x, y)))
    kit.assert_cause(report, "data-order" if scaled_before else "data-values")


@pytest.mark.parametrize("faulty", [False, True])
def test_a_mask_that_one_run_is_given_and_the_other_computes_is_paired_behind_another_order(faulty):
    tokens = np.random.default_rng(6).integers(0, 4, (32, 6))

    def train(mask_of, labels, rows):
        def masked(given, predicted):
            return tf.reduce_mean(tf.square(predicted[..., 0] - 1) * mask_of(given))

        model = keras.Sequential([keras.Input((6,), dtype="int64"), layers.Embedding(4, 3), layers.Dense(1)])
        loop(model, batches((rows, labels)), loss=masked, wrap=tf.function)

    given_mask = (tokens[::-1] > faulty).astype("float32")
    report = kit.compared(
        lambda: train(lambda mask: mask, given_mask, tokens[::-1]),
        lambda: train(lambda ids: tf.cast(ids > 0, tf.float32), tokens, tokens),
    )
    assert [each.kind for each in loud(report)] == ["data-values"] * faulty + ["data-order"]


@pytest.mark.parametrize("rate", [0.3, 0.5], ids=["correct", "faulty"])
def test_dropouts_that_the_runs_reach_in_another_order_get_the_same_bits(rate):
    class Branches(keras.Model):
        def __init__(self, order, last_rate):
            super().__init__()
            self.order, self.first = order, [layers.Dense(4, name=f"first_{at}") for at in (0, 1)]
            self.dropouts = [layers.Dropout(each) for each in (0.3, 0.3, 0.3, last_rate)]
            for layer in self.first:
                layer.build((None, 5))

        def call(self, x, training=False):
            total = 0.0
            for at in self.order:
                hidden = self.dropouts[at](self.first[at](x), training=training)
                total += self.dropouts[2 + at](tf.tanh(hidden + 1), training=training)
            return tf.reduce_sum(total, -1, keepdims=True)

    def train(*arguments):
        return lambda: loop(Branches(*arguments), batches(table()), wrap=tf.function)

    report = kit.compared(train((1, 0), rate), train((0, 1), 0.3))
    causes = [each for each in loud(report) if each.kind != "random-draws"]
    assert [each.kind for each in causes] == ([] if rate == 0.3 else ["layer-config"])


def test_two_dropouts_of_one_tensor_do_not_pass_for_one():
    class Averaged(keras.Model):
        def __init__(self, times):
            super().__init__()
            self.times, self.dense, self.dropout = times, layers.Dense(4), layers.Dropout(0.5)

        def call(self, x, training=False):
            hidden = self.dense(x)
            dropped = [self.dropout(hidden, training=training) for _ in range(self.times)]
            return tf.reduce_sum(sum(dropped) / self.times, -1, keepdims=True)

    report = kit.compared(lambda: loop(Averaged(2), batches(table())), lambda: loop(Averaged(1), batches(table())))
    assert loud(report)[0].kind != "random-draws" and "themselves agree" not in " ".join(str(report).split())


def with_labels_made_in_the_step(rows, make, is_under_the_tape, wrap):
    model, optimizer = mlp(), kit.sgd()

    @wrap
    def step(x, given):
        made = given if is_under_the_tape else make(given)
        with tf.GradientTape() as tape:
            loss = kit.mse(make(given) if is_under_the_tape else made, model(x))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))

    for x, given in batches(rows):
        step(tf.constant(x), tf.constant(given))


@pytest.mark.parametrize("wrap", [tf.function, lambda step: step], ids=["graph", "eager"])
@pytest.mark.parametrize("is_under_the_tape", [False, True])
@pytest.mark.parametrize("is_right", [True, False])
def test_labels_that_one_step_makes_count_only_if_they_are_not_the_other_runs(is_right, is_under_the_tape, wrap):
    x, y = table()
    stored = np.sinh(y) if is_right else y

    def candidate():
        with_labels_made_in_the_step((x[::-1], stored[::-1]), tf.asinh, is_under_the_tape, wrap)

    own, other = kit.recorded(candidate), kit.reference_log(kit.fit_mlp)
    for report in own.explain_divergence(other), other.explain_divergence(own):
        causes = [each for each in loud(report) if each.kind != "data-order"]
        assert report.verdict == "diverge" and bool(causes) != is_right, str(report)


def test_labels_that_a_step_makes_from_those_of_other_rows_are_found():
    x, y = table()
    report = kit.compared(
        lambda: with_labels_made_in_the_step((x[::-1], np.sinh(y)), tf.asinh, True, tf.function), kit.fit_mlp
    )
    assert "data-values" in [each.kind for each in loud(report)]


def test_a_fault_beside_labels_that_the_step_makes_is_found_alone():
    x, y = table()

    def absolute_error(given, predicted):
        return tf.reduce_mean(tf.abs((given - 1) / 2 - predicted))

    report = kit.compared(
        lambda: loop(mlp(), batches((x[::-1], 2 * y[::-1] + 1)), loss=absolute_error, wrap=tf.function), kit.fit_mlp
    )
    assert [each.kind for each in loud(report)] == ["loss-definition", "data-order"]
    assert "Abs" in loud(report)[0].message and "RealDiv" not in loud(report)[0].message


@pytest.mark.parametrize("power", [1, 2], ids=["correct", "faulty"])
def test_other_weights_of_rows_are_found_behind_another_order(power):
    x, y = table()
    weights = np.linspace(0.5, 2, len(x), dtype="float32")

    def weighted(given, predicted):
        return tf.reduce_mean(tf.square(given[0] - predicted)[:, 0] * given[1])

    rows = x[::-1], (y[::-1], weights[::-1] ** power)
    report = kit.compared(
        lambda: loop(mlp(), batches(rows), loss=weighted, wrap=tf.function),
        lambda: kit.fit(mlp(), (x, y), sample_weight=weights),
    )
    assert [each.kind for each in loud(report)] == ["data-values"] * (power - 1) + ["data-order"]
    assert ("weights of rows" in loud(report)[0].message) == (power == 2)


def test_a_later_step_that_makes_its_labels_is_a_gap_where_the_runs_share_none_of_its_rows():
    x, y = table()
    rows = np.concatenate([x[::-1], x + 1]), np.sinh(np.concatenate([y[::-1], y]))
    report = kit.compared(
        lambda: with_labels_made_in_the_step(rows, tf.asinh, False, tf.function),
        lambda: kit.fit(mlp(), (np.concatenate([x, x + 2]), np.concatenate([y, y]))),
    )
    assert "loss-definition" not in [each.kind for each in loud(report)]
    assert any("where they meet" in gap.reason for gap in report.unchecked)
