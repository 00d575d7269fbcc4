"""A training that does not learn gets a warning, however it is run. Healthy ones that look alike get none."""

import itertools

import pytest
from programs import assert_found, assert_quiet, explained, recorded
from stack import keras, loud, np, tf
from training_ways import CLASSES, INPUTS, ROWS, TARGETS, WAYS_TO_TRAIN, seeded_dense, squared_error, stacked, train

import tftrace
from tftrace._replay.health import kept_steps

layers, optimizers, losses = keras.layers, keras.optimizers, keras.losses
ZEROS = {"kernel_initializer": "zeros"}


def high_rate(way):
    optimizer = optimizers.SGD(2.0)  # here
    train(way, stacked(seeded_dense(1)), squared_error, optimizer, epochs=2)


def high_rate_with_momentum_and_dropout(way):
    optimizer = optimizers.SGD(1.0, momentum=0.9)  # here
    train(way, stacked(seeded_dense(8), layers.Dropout(0.1), seeded_dense(1)), squared_error, optimizer)


def high_rate_of_adam(way):
    optimizer = optimizers.Adam(20.0)  # here
    train(way, stacked(seeded_dense(16, "relu"), seeded_dense(1)), squared_error, optimizer)


def rate_raised_late(way):
    optimizer = optimizers.SGD(0.05)  # here

    def raise_it(epoch):
        optimizer.learning_rate.assign(3.0 if epoch >= 8 else 0.05)

    train(way, stacked(seeded_dense(1)), squared_error, optimizer, epochs=11, after_epoch=raise_it)


def softmax_over_one_unit(way):
    def squashed(values):
        return tf.nn.softmax(values)  # here

    train(way, stacked(seeded_dense(3), seeded_dense(1), layers.Lambda(squashed)), squared_error, optimizers.SGD(0.1))


def cross_entropy_over_one_class(way):
    loss = losses.CategoricalCrossentropy()  # here
    train(way, stacked(seeded_dense(1, "softmax")), loss, optimizers.SGD(0.1), y=np.ones_like(TARGETS))


def dead_relus(way):
    dead = layers.Dense(5, "relu", bias_initializer=keras.initializers.Constant(-50.0))  # here
    train(way, stacked(seeded_dense(3), dead, seeded_dense(1)), squared_error, optimizers.Adam())


def clip_that_always_binds(way):
    def loss(labels, predictions):
        return tf.minimum(squared_error(labels, predictions), 1e-4)  # here

    train(way, stacked(seeded_dense(1)), loss, optimizers.SGD(0.1))


def all_weights_zero(way):
    last = layers.Dense(1, **ZEROS)  # here
    train(way, stacked(seeded_dense(5, "tanh", **ZEROS), last), squared_error, optimizers.SGD(0.1))


def rate_of_zero(way):
    optimizer = optimizers.Adam(0.0)  # here
    train(way, stacked(seeded_dense(1)), squared_error, optimizer)


def rate_lost_in_rounding(way):
    optimizer = optimizers.SGD(1e-12)  # here
    train(way, stacked(seeded_dense(1, bias_initializer="ones")), squared_error, optimizer)


def flat_labels(way):
    def loss(labels, predictions):
        return tf.reduce_mean(tf.abs(tf.reshape(labels, [-1]) - predictions))  # here

    train(way, stacked(seeded_dense(1)), loss, optimizers.SGD(0.1))


def flat_predictions_in_a_cross_entropy(way):
    def loss(labels, logits):
        p = tf.sigmoid(logits[:, 0])
        return -tf.reduce_mean(labels * tf.math.log(p) + (1 - labels) * tf.math.log(1 - p))  # here

    train(way, stacked(seeded_dense(1)), loss, optimizers.SGD(0.1), y=(TARGETS > 0).astype("float32"))


def logits_for_probabilities(way):
    loss = losses.SparseCategoricalCrossentropy()  # here
    train(way, stacked(seeded_dense(3)), loss, optimizers.SGD(0.1), y=CLASSES)


def logits_for_probabilities_of_yes(way):
    loss = losses.BinaryCrossentropy()  # here
    train(way, stacked(seeded_dense(1)), loss, optimizers.SGD(0.1), y=(TARGETS > 0).astype("float32"))


def logits_for_one_hot_probabilities(way):
    loss = losses.CategoricalCrossentropy()  # here
    train(way, stacked(seeded_dense(3)), loss, optimizers.SGD(0.01), y=np.eye(3, dtype="float32")[CLASSES])


def softmax_for_logits(way):
    def loss(labels, outputs):
        flat = tf.cast(tf.reshape(labels, [-1]), tf.int32)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(flat, outputs))  # here

    train(way, stacked(seeded_dense(3, "softmax")), loss, optimizers.SGD(0.1), y=CLASSES)


def sigmoid_for_logits(way):
    def loss(labels, outputs):
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, outputs))  # here

    train(way, stacked(seeded_dense(1, "sigmoid")), loss, optimizers.SGD(0.1), y=(TARGETS > 0).astype("float32"))


SICK = {
    high_rate: ("unstable-training", "at step 0", "learning rate of 2"),
    high_rate_with_momentum_and_dropout: ("unstable-training", "overshoot"),
    high_rate_of_adam: ("unstable-training", "at step 0"),
    rate_raised_late: ("unstable-training", "at step 36", "learning rate of 3"),
    softmax_over_one_unit: ("missing-gradient", "Softmax", "does not depend", "single value"),
    cross_entropy_over_one_class: ("missing-gradient", "single value"),
    dead_relus: ("missing-gradient", "Relu", "exactly zero in all 4 steps"),
    clip_that_always_binds: ("missing-gradient", "Minimum", "limit"),
    all_weights_zero: ("missing-gradient", "MatMul", "zeros"),
    rate_of_zero: ("missing-gradient", "did not move", "rate is 0"),
    rate_lost_in_rounding: ("missing-gradient", "did not move", "1e-12"),
    flat_labels: ("loss-broadcast", "labels of shape (16,)", "(16, 16)"),
    flat_predictions_in_a_cross_entropy: ("loss-broadcast", "predictions of shape (16,)"),
    logits_for_probabilities: ("loss-definition", "clips"),
    logits_for_probabilities_of_yes: ("loss-definition", "clips"),
    logits_for_one_hot_probabilities: ("loss-definition", "clips"),
    softmax_for_logits: ("loss-definition", "softmax"),
    sigmoid_for_logits: ("loss-definition", "sigmoid"),
}


def in_each_way(programs):
    """The first program of each kind is trained in every way, and the others take turns."""
    first = {SICK[program][0]: program for program in reversed(programs)}.values()
    ways = itertools.cycle(WAYS_TO_TRAIN)
    cases = [(program, way) for program in programs for way in (WAYS_TO_TRAIN if program in first else [next(ways)])]
    return [pytest.param(program, way, id=f"{program.__name__}-{way}") for program, way in cases]


@pytest.mark.parametrize(("program", "way"), in_each_way(SICK))
def test_a_sick_training_gets_its_cause(program, way):
    report = explained(program, way)
    assert_found(report, *SICK[program])
    assert report.verdict == "agree"


@pytest.mark.parametrize(("part", "way"), [("inputs", "eager"), ("labels", "graph"), ("inputs", "fit")])
def test_a_batch_far_outside_the_others_is_named(part, way):
    data = {"inputs": INPUTS.copy(), "labels": TARGETS.copy()}
    data[part][2 * ROWS + 3] = 5000.0
    model, optimizer = stacked(seeded_dense(1)), optimizers.Adam(0.01)
    (finding,) = loud(explained(train, way, model, squared_error, optimizer, *data.values()))
    assert (finding.kind, finding.step) == ("unstable-training", 2)
    assert f"The {part} of step 2 reach 5e+03" in finding.proof


def flat_array_of_labels(labels, predictions):
    return tf.reduce_mean(tf.square(predictions - TARGETS[:ROWS, 0]))  # here


@tf.function
def flat_labels_in_a_function(labels, predictions):
    return tf.reduce_mean(tf.square(predictions - labels[:, 0]))  # here


@tf.function
def logits_in_a_function(labels, outputs):
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(tf.sigmoid(labels), outputs))  # here


@pytest.mark.parametrize("way", WAYS_TO_TRAIN[:2])
@pytest.mark.parametrize(
    ("loss", "kind"),
    [
        (flat_array_of_labels, "loss-broadcast"),
        (flat_labels_in_a_function, "loss-broadcast"),
        (logits_in_a_function, "loss-definition"),
    ],
    ids=["array", "function", "logits"],
)
def test_a_loss_is_followed_into_arrays_and_functions(loss, kind, way):
    loss = tf.function(loss.python_function) if hasattr(loss, "python_function") else loss
    assert_found(explained(train, way, stacked(seeded_dense(1, "sigmoid")), loss, optimizers.SGD(0.1)), kind)


def test_updates_by_hand_are_tested_too():
    def program():
        weight = tf.Variable([1.0, 2.0])
        for _ in range(8):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(weight**2)
            weight.assign_sub(3.0 * tape.gradient(loss, weight))  # here

    assert_found(explained(program), "unstable-training", "overshoot")


def test_without_a_replay_a_runaway_loss_is_a_suspect():
    report = recorded(high_rate, "graph").explain_divergence(replay=False)
    assert_found(report, "unstable-training", "A replay would test", confirmed=False)


def test_a_saved_log_keeps_the_warning(tmp_path):
    log = recorded(dead_relus, "graph")
    live = loud(log.explain_divergence())
    log.save(tmp_path / "run.tftrace")
    assert loud(tftrace.load(tmp_path / "run.tftrace").explain_divergence()) == live


def test_a_part_of_a_log_is_judged_by_its_own_steps():
    log = recorded(rate_raised_late, "eager")
    assert log.explain_divergence().findings[0].confirmed
    assert not loud(log[:30].explain_divergence(replay=False))
    assert loud(log[34:].explain_divergence(replay=False))[0].step == 37


def warm_up_from_zero(way):
    rate = optimizers.schedules.PolynomialDecay(0.0, 8, 0.1)
    train(way, stacked(seeded_dense(4, "tanh"), seeded_dense(1, **ZEROS)), squared_error, optimizers.SGD(rate))


def last_layer_zero(way):
    train(way, stacked(seeded_dense(4, "relu"), seeded_dense(1, **ZEROS)), squared_error, optimizers.Adam())


def usual_classifier(way):
    loss = losses.SparseCategoricalCrossentropy()
    train(way, stacked(seeded_dense(3, "softmax")), loss, optimizers.Adam(), y=CLASSES)


def soft_labels(way):
    def loss(labels, logits):
        return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(labels), logits))

    train(way, stacked(seeded_dense(3)), loss, optimizers.Adam(), y=INPUTS[:, :3])


def gated_logits(way):
    loss = losses.BinaryCrossentropy(from_logits=True)
    model = stacked(seeded_dense(4, "sigmoid"), seeded_dense(1))
    train(way, model, loss, optimizers.Adam(), y=(TARGETS > 0).astype("float32"))


def contrastive_loss(way):
    def loss(labels, embedded):
        squares = tf.reduce_sum(embedded**2, axis=1, keepdims=True)
        distances = squares + tf.squeeze(squares, 1) - 2 * embedded @ tf.transpose(embedded)
        same = tf.cast(labels * tf.reshape(labels, [-1]) > 0, tf.float32)
        return tf.reduce_mean(same * distances + (1 - same) * tf.nn.relu(1 - distances))

    train(way, stacked(seeded_dense(3)), loss, optimizers.SGD(0.01))


@pytest.mark.parametrize("way", WAYS_TO_TRAIN)
@pytest.mark.parametrize(
    "program",
    [warm_up_from_zero, last_layer_zero, usual_classifier, soft_labels, gated_logits],
    ids=lambda f: f.__name__,
)
def test_a_healthy_training_is_quiet_and_costs_no_further_replay(program, way, monkeypatch):
    opened = []
    monkeypatch.setattr(kept_steps.KeptSteps, "_run", lambda *args: opened.append(args))
    assert_quiet(program, way)
    assert not opened


def nearest_label(labels, predictions):
    return tf.reduce_mean(tf.reduce_min((predictions - tf.reshape(labels, [-1])) ** 2, axis=1))


def energy_distance(labels, predictions):
    flat = tf.reshape(predictions, [-1])
    return 2 * tf.reduce_mean(tf.abs(predictions - tf.reshape(labels, [-1]))) - tf.reduce_mean(
        tf.abs(predictions - flat)
    )


def pairs_with_a_new_axis(labels, predictions):
    return tf.reduce_mean(tf.abs(tf.reshape(predictions, [-1])[:, None] - tf.reshape(labels, [-1])))


def own_label_against_the_others(labels, predictions):
    errors = (predictions - tf.reshape(labels, [-1])) ** 2
    return tf.reduce_mean(errors * (2 * tf.eye(ROWS) - 1 / ROWS))


def clipped_mixture(labels, predictions):
    p = 0.5 * tf.sigmoid(predictions) + 0.25
    return losses.BinaryCrossentropy()(tf.cast(labels > 0, tf.float32), p)


@pytest.mark.parametrize(
    "loss", [nearest_label, energy_distance, pairs_with_a_new_axis, own_label_against_the_others, clipped_mixture]
)
def test_a_loss_that_only_looks_wrong_is_quiet(loss):
    assert_quiet(train, "eager", stacked(seeded_dense(1)), loss, optimizers.SGD(0.01))


def test_predictions_that_start_out_equal_prove_no_broadcast():
    def program(loss):
        train("eager", stacked(seeded_dense(1, **ZEROS)), loss, optimizers.SGD(0.1), epochs=2)

    assert_quiet(program, own_label_against_the_others)
    assert_found(explained(program, flat_array_of_labels), "loss-broadcast")


@pytest.mark.parametrize("way", WAYS_TO_TRAIN)
def test_a_contrastive_loss_is_quiet(way):
    assert_quiet(contrastive_loss, way)


@pytest.mark.parametrize("way", WAYS_TO_TRAIN[:2])
def test_the_swinging_losses_of_a_gan_are_quiet(way):
    def program():
        generator, critic = stacked(seeded_dense(4)), stacked(seeded_dense(16, "tanh"), seeded_dense(1))
        for_generator, for_critic = optimizers.SGD(0.5), optimizers.SGD(0.5)

        def step(noise):
            with tf.GradientTape(persistent=True) as tape:
                real, fake = critic(INPUTS + 4), critic(generator(noise))
                generator_loss = tf.reduce_mean(tf.nn.softplus(-fake))
                critic_loss = tf.reduce_mean(tf.nn.softplus(-real) + tf.nn.softplus(fake))
            for optimizer, loss, model in (for_generator, generator_loss, generator), (for_critic, critic_loss, critic):
                optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights))

        step = tf.function(step) if way == "graph" else step
        for _ in range(60):
            step(tf.constant(INPUTS))

    with tftrace.record() as log:
        program()
    of_generator = [gradient.target for gradient in log.gradients[::2]]
    assert max(of_generator) > 20 * min(of_generator)
    assert not loud(log.explain_divergence())


def test_a_loss_that_is_maximised_on_purpose_is_quiet():
    def program():
        image = tf.Variable([0.1, 0.2])
        for _ in range(12):
            with tf.GradientTape() as tape:
                activation = tf.reduce_sum(image**2)
            image.assign_add(tape.gradient(activation, image))

    assert_quiet(program)


def test_a_term_with_a_weight_of_zero_is_a_note():
    def program():
        used, unused, optimizer = tf.Variable(1.0), tf.Variable(1.0), optimizers.SGD(0.1)
        for _ in range(6):
            with tf.GradientTape() as tape:
                loss = used**2 + 0.0 * unused**2
            optimizer.apply_gradients(zip(tape.gradient(loss, [used, unused]), [used, unused]))

    (note,) = assert_quiet(program).findings
    assert note.kind == "missing-gradient" and "multiplies by zero" in note.message
