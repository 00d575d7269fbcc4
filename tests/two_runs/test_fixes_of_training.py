"""Faults of training that no other pair shows. Each program takes the way out of its fix that is to be applied."""

import pair_kit as kit
import pytest
from mending import assert_mended
from pair_kit import assert_cause, batches, layers, loop, mlp, table
from stack import KERAS_3, keras, loud, np, tf

X, Y = table()


def reports(program, reference, *ways):
    """The first is about the program as it stands, and the others about it with each way out applied."""
    return [kit.explain(lambda way=way: program(way), reference) for way in (None, *ways)]


def gradients_of(model, x, y, share=1.0):
    with tf.GradientTape() as tape:
        loss = kit.mse(y, model(x, training=True)) * share
    return tape.gradient(loss, model.trainable_weights)


def test_another_batch_size():
    faulty = kit.explain(lambda: loop(mlp(), batches(table(), size=16)), kit.fit_mlp)
    finding = assert_cause(faulty, "data-values", "16 rows")
    assert_mended(finding, "Use the same batch size", kit.twin(kit.loop_mlp, kit.fit_mlp))


def test_a_fit_that_shuffles():
    faulty = kit.explain(lambda: kit.fit(mlp(), table(), shuffle=True), kit.loop_mlp)
    finding = assert_cause(faulty, "data-order", "fit shuffles", line="model.fit(")
    assert_mended(finding, "Pass shuffle=False to fit", kit.explain(kit.fit_mlp, kit.loop_mlp))


def test_one_shuffle_under_fit_and_in_a_loop():
    """One seed is not enough. Each new iterator shuffles again, and fit makes more of them than it has epochs."""

    def report(seed, **options):
        def shuffled(seed):
            return tf.data.Dataset.from_tensor_slices(table(16)).shuffle(16, seed, **options).batch(8)

        def by_hand():
            model, data = mlp(), shuffled(seed)
            loop(model, (batch for _ in range(2) for batch in data))

        return kit.compared(by_hand, lambda: kit.fit(mlp(), [shuffled(1)], batch_size=None))

    finding = assert_cause(report(2), "data-order")
    assert_mended(finding, "reshuffle_each_iteration=False", report(1, reshuffle_each_iteration=False))


def test_another_slice_of_the_rows():
    def program(way):
        x, y = table(40)
        rows = slice(32) if way else np.r_[:20, 28:40]
        loop(mlp(), batches((x[rows], y[rows])))

    faulty, mended = reports(program, kit.fit_mlp, "same slice")
    assert_mended(assert_cause(faulty, "data-values", "different rows"), "Feed both runs the same rows", mended)


def test_a_feed_that_refills_one_array():
    def program(way):
        def feed():
            buffer = np.empty((8, 5), "float32")
            for x, y in batches(table(), 1):
                if way == "new array":
                    buffer = np.empty((8, 5), "float32")
                buffer[:] = x
                yield buffer.copy() if way == "copy" else buffer, y

        # The list reads ahead as fit does, but always equally far.
        loop(mlp(), list(feed()))

    faulty, *mended = reports(program, lambda: loop(mlp(), batches(table(), 1)), "new array", "copy")
    assert_mended(assert_cause(faulty, "data-values", "refills one array"), "Make a new array for each", *mended)


def test_a_normalization_that_was_adapted_on_other_rows():
    def program(way):
        norm = layers.Normalization()
        norm.adapt(X[:6] if way in (None, "copy") else X)
        model = keras.Sequential([keras.Input((5,)), norm, layers.Dense(1)])
        if way == "copy":
            model.set_weights(first_weights)
            # Keras 3 computes with copies of the statistics, which set_weights does not renew.
            norm.finalize_state()
        first_weights[:] = first_weights or model.get_weights()
        loop(model, batches(table(), 1))

    def reference():
        program("adapt")

    first_weights = []
    kit.reference_log(reference)
    faulty, *mended = reports(program, reference, "adapt", "copy")
    assert_mended(assert_cause(faulty, "layer-state"), "Adapt a preprocessing layer on the same data", *mended)


def test_a_layer_that_only_one_model_has():
    faulty = kit.explain(lambda: loop(mlp(layers.ReLU()), batches(table())), kit.fit_mlp)
    finding = assert_cause(faulty, "layer-config", "Only the candidate runs")
    assert_mended(finding, "Give both models the same layers.", kit.twin(kit.loop_mlp, kit.fit_mlp))


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_path_that_leaves_tensorflow():
    def program(way):
        model = mlp()

        def forward(x, training):
            hidden = model.layers[0](x)
            return model.layers[1](hidden if way else tf.constant(hidden.numpy()))

        forward.trainable_variables = model.trainable_variables
        loop(forward, batches(table()))

    faulty, mended = reports(program, kit.fit_mlp, "stay inside")
    finding = next(each for each in loud(faulty) if each.kind == "variable-set")
    assert_mended(finding, "Keep the path from these variables", mended)


def test_a_train_step_that_drops_the_weights_of_the_rows():
    weights = np.linspace(0.2, 2, 32, dtype="float32")

    def program(way):
        class Custom(keras.Sequential):
            def train_step(self, data):
                x, y, sample_weight = data
                with tf.GradientTape() as tape:
                    loss = self.compute_loss(x, y, self(x, training=True), sample_weight if way else None)
                self.optimizer.apply_gradients(zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights))
                return {}

        kit.fit(Custom([keras.Input((5,)), layers.Dense(6, "tanh"), layers.Dense(1)]), table(), sample_weight=weights)

    faulty, mended = reports(program, lambda: kit.fit(mlp(), table(), sample_weight=weights), "pass it on")
    assert_mended(assert_cause(faulty, "loss-definition"), "must pass sample_weight on to compute_loss", mended)


def test_pieces_of_a_batch_that_are_added_up():
    def program(way):
        model, optimizer = mlp(), kit.sgd()
        for batch in batches(table(), 1):
            pieces = [gradients_of(model, *piece, 1 / 2 if way else 1.0) for piece in batches(batch, 1, 4)]
            optimizer.apply_gradients(zip(map(sum, zip(*pieces)), model.trainable_weights))

    faulty, mended = reports(program, lambda: loop(mlp(), batches(table(), 1)), "divide")
    assert_mended(assert_cause(faulty, "loss-reduction", "2 pieces"), "by the number of pieces", mended)


def test_weights_that_are_changed_between_steps():
    def program(changes):
        model, optimizer = mlp(), kit.sgd()
        loop(model, batches(table(), 1), optimizer)
        if changes:
            model.set_weights([array / 2 for array in model.get_weights()])
        loop(model, batches(table(), 1), optimizer)

    faulty, in_neither = kit.explained(kit.fit_mlp, lambda: program(True), lambda: program(False))
    finding = assert_cause(faulty, "optimizer-config", "outside its optimizer", line="set_weights(")
    in_both = kit.compared(lambda: program(True), lambda: program(True))
    assert_mended(finding, "Change the weights between steps", in_both, in_neither)


def test_a_schedule_that_was_written_for_epochs():
    def program(way):
        steps = 4 if way else 1
        rate = keras.optimizers.schedules.ExponentialDecay(0.1, steps, 0.5, staircase=True)
        loop(mlp(), batches(table()), keras.optimizers.SGD(rate))

    def reference():
        kit.fit(mlp(), table(), callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / 2**epoch)])

    faulty, mended = reports(program, reference, "count steps")
    assert_mended(assert_cause(faulty, "optimizer-config", "learning rate"), "A schedule counts steps", mended)


def test_a_new_optimizer_for_each_epoch():
    def program(way):
        model, outside = mlp(), kit.adam()
        for _ in range(2):
            loop(model, batches(table(), 1), outside if way else kit.adam())

    faulty, mended = reports(program, kit.fit_mlp_with_adam, "outside the loop")
    assert_mended(assert_cause(faulty, "optimizer-state", "new optimizer"), "Create the optimizer once", mended)


def test_a_count_of_iterations_that_is_reset():
    def program():
        model, optimizer = mlp(), kit.adam()
        for _ in range(2):
            loop(model, batches(table(), 1), optimizer)
            optimizer.iterations.assign(0)

    finding = assert_cause(kit.explain(program, kit.fit_mlp_with_adam), "optimizer-state", "reset or moved on")
    mended = kit.twin(kit.loop_mlp_with_adam, kit.fit_mlp_with_adam)
    assert_mended(finding, "Leave the optimizer's variables alone", mended)


def test_one_optimizer_that_is_called_for_each_layer():
    def program(way):
        model, shared = mlp(), kit.adam()
        shared.build(model.trainable_weights)
        optimizers = [kit.adam(), kit.adam()] if way else [shared, shared]
        for batch in batches(table()):
            pairs = list(zip(gradients_of(model, *batch), model.trainable_weights))
            for optimizer, group in zip(optimizers, (pairs[:2], pairs[2:])):
                optimizer.apply_gradients(group)

    faulty, its_own = reports(program, kit.fit_mlp_with_adam, "its own optimizer")
    one_call = kit.twin(kit.loop_mlp_with_adam, kit.fit_mlp_with_adam)
    finding = assert_cause(faulty, "optimizer-state", "several times")
    assert_mended(finding, "Apply all gradients in one call", one_call, its_own)


def in_float16(initial_scale, factor=1.0):
    stack = [layers.Dense(6, "tanh", dtype="mixed_float16"), layers.Dense(1, dtype="mixed_float16")]
    model, optimizer = keras.Sequential([keras.Input((5,)), *stack]), keras.optimizers.SGD(0.1 / factor)
    if initial_scale:
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=initial_scale)

    def loss(y, predicted):
        value = factor * kit.mse(y, tf.cast(predicted, tf.float32))
        if initial_scale:
            return optimizer.scale_loss(value) if KERAS_3 else optimizer.get_scaled_loss(value)
        return value

    unscale = optimizer.get_unscaled_gradients if initial_scale and not KERAS_3 else list
    loop(model, batches(table(), 1), optimizer, loss, edit=unscale)


def test_a_scale_that_overflows():
    def program(way):
        in_float16(2.0**8 if way else 2.0**17)

    faulty, mended = reports(program, lambda: in_float16(2.0**7), "lower")
    assert_mended(assert_cause(faulty, "loss-scaling", "overflow"), "lower the scaler's initial_scale", mended)


def test_float16_without_a_scaler():
    def program(way):
        in_float16(2.0**15 if way else None, factor=3e-7)

    faulty, mended = reports(program, lambda: program("wrap"), "wrap")
    assert_mended(assert_cause(faulty, "loss-scaling", "underflow"), "Wrap the optimizer in", mended)


def test_rounding_that_training_magnifies():
    def train(dtype, term):
        weight, optimizer = tf.Variable([0.3, 0.4], dtype=dtype), keras.optimizers.SGD(1.0)

        @tf.function
        def step(rate):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(term(weight, rate))
            optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

        for _ in range(36):
            step(tf.constant([3.9, 3.95], dtype))

    def report(dtype):
        # Descent on either is the logistic map, which doubles an error at about every second step.
        terms = lambda w, r: (1 - r) * w**2 / 2 + r * w**3 / 3, lambda w, r: w * w * (3 - 3 * r + 2 * r * w) / 6
        return kit.compared(*(lambda term=term: train(dtype, term) for term in terms))

    (finding,) = report("float32").findings
    assert_mended(finding, "compare in float64", report("float64"))
