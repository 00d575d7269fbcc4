"""Runs that part in their variables or their optimizers."""

import pair_kit as kit
from mending import assert_mended
from pair_kit import assert_agree, batches, layers, loop, mlp, only_cause, table
from stack import keras, np, tf


def test_model_built_after_another_one():
    def candidate(seeds=False, copies=False):
        first = mlp()
        if seeds:
            keras.utils.set_random_seed(5)
        model = mlp()
        if copies:
            model.set_weights(first.get_weights())
        loop(model, batches(table()))

    finding = only_cause(candidate, kit.fit_mlp, "initial-weights", "kernel", "seed")
    assert_mended(
        finding,
        "with one seed just before building",
        *kit.explained(kit.fit_mlp, lambda: candidate(seeds=True), lambda: candidate(copies=True)),
    )


def test_other_recurrent_initializer():
    def candidate(initializer="identity"):
        loop(kit.recurrent(recurrent_initializer=initializer), batches(kit.sentences()), loss=kit.binary)

    finding = only_cause(candidate, kit.fit_recurrent, "initial-weights", "recurrent_initializer", line="SimpleRNN(")
    assert_mended(finding, "Use the same initializer", kit.explain(lambda: candidate("orthogonal"), kit.fit_recurrent))


def test_weights_set_by_hand():
    def candidate():
        model = mlp()
        model.set_weights([array * 0.9 for array in model.get_weights()])
        loop(model, batches(table()))

    finding = only_cause(candidate, kit.fit_mlp, "initial-weights", line="set_weights(")
    assert_mended(finding, "Start both runs from a fresh model", kit.twin(kit.loop_mlp, kit.fit_mlp))


def test_frozen_normalization_is_one_cause():
    def candidate():
        model = kit.convnet()
        model.get_layer("norm").trainable = False
        loop(model, batches(kit.images()), kit.adam(), kit.cross_entropy)

    finding = only_cause(candidate, kit.fit_convnet, "variable-set", "norm/gamma", "frozen", line="trainable = False")
    assert_mended(finding, "Freeze the same layers", kit.twin(kit.loop_convnet, kit.fit_convnet))


def test_last_gradient_lost_in_a_zip():
    def candidate():
        loop(mlp(), batches(table()), edit=lambda gradients: gradients[:-1], wrap=tf.function)

    finding = only_cause(candidate, kit.fit_mlp, "variable-set", "bias", "never applied", line="apply_gradients(")
    assert_mended(finding, "Pass the same variables to the tape", kit.twin(kit.loop_mlp, kit.fit_mlp))


def test_head_left_out_of_the_tape():
    def candidate():
        model, optimizer = kit.two_heads(), kit.sgd()
        chosen = model.trainable_variables[:-2]
        for x, y in batches(kit.two_head_data()):
            with tf.GradientTape() as tape:
                loss = kit.both_heads(y, model(x, training=True))
            optimizer.apply_gradients(zip(tape.gradient(loss, chosen), chosen))

    only_cause(candidate, kit.fit_two_heads, "variable-set", "size/kernel", line="tape.gradient(loss, chosen)")


def test_layer_without_a_bias():
    finding = only_cause(
        lambda: loop(mlp(use_bias=False), batches(table())), kit.fit_mlp, "variable-set", "bias", line="Dense(6"
    )
    assert_mended(finding, "the same layers and sizes", kit.twin(kit.loop_mlp, kit.fit_mlp))


def test_unrelated_models():
    def candidate():
        loop(kit.recurrent(), batches(kit.sentences(), 1), loss=kit.binary)

    finding = only_cause(candidate, kit.fit_convnet, "variable-set", "different models")
    assert_mended(finding, "Compare two runs of the same model", kit.twin(kit.loop_convnet, kit.fit_convnet))


def test_rate_of_an_optimizer_named_by_a_string():
    finding = only_cause(
        lambda: kit.fit(mlp(), table(), "adam"), kit.fit_mlp_with_adam, "optimizer-config", "0.001", "0.01"
    )
    assert_mended(finding, "named by a string", kit.explain(kit.fit_mlp_with_adam, kit.fit_mlp_with_adam))


def test_other_optimizer():
    only_cause(lambda: loop(mlp(), batches(table()), kit.adam()), kit.fit_mlp, "optimizer-config", "Adam", "SGD")


def test_beta_that_the_first_step_does_not_show():
    def candidate():
        loop(mlp(), batches(table()), kit.adam(beta_1=0.5))

    finding = only_cause(candidate, kit.fit_mlp_with_adam, "optimizer-config", "beta_1", line="Adam(")
    assert_mended(finding, "Set the same ", kit.twin(kit.loop_mlp_with_adam, kit.fit_mlp_with_adam))


def test_weight_decay():
    def candidate():
        loop(mlp(), batches(table()), keras.optimizers.AdamW(0.01, weight_decay=0.004))

    only_cause(candidate, kit.fit_mlp_with_adam, "optimizer-config", "weight_decay", line="AdamW(")


def fit_with_clipping():
    kit.fit(mlp(), table(), keras.optimizers.SGD(0.1, global_clipnorm=0.2))


def test_clipping_by_hand():
    def whole(gradients):
        return tf.clip_by_global_norm(gradients, 0.2)[0]

    def candidate():
        loop(mlp(), batches(table()), edit=lambda gradients: [tf.clip_by_norm(g, 0.2) for g in gradients])

    mended = assert_agree(lambda: loop(mlp(), batches(table()), edit=whole), fit_with_clipping)
    finding = only_cause(
        candidate,
        fit_with_clipping,
        "optimizer-config",
        "global_clipnorm",
        line="SGD(0.1",
        related="clip_by_norm",
    )
    assert_mended(finding, "Clip and decay alike", mended)
    only_cause(candidate, kit.fit_mlp, "optimizer-config", "only the candidate", line="clip_by_norm")


def test_wrong_rate_in_an_update_by_hand():
    def candidate(rate=0.05):
        model = mlp()

        @tf.function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = kit.mse(y, model(x))
            for weight, gradient in zip(model.trainable_weights, tape.gradient(loss, model.trainable_weights)):
                weight.assign_sub(rate * gradient)

        for x, y in batches(table()):
            step(x, y)

    finding = only_cause(
        candidate, kit.fit_mlp, "optimizer-config", "Mul(0.05)", "Mul(0.1)", "by hand", line="assign_sub"
    )
    assert_mended(finding, "Make the same update", kit.explain(lambda: candidate(0.1), kit.fit_mlp))


def test_constraint_that_an_update_by_hand_leaves_out():
    def constrained():
        return mlp(kernel_constraint=keras.constraints.NonNeg())

    def candidate():
        model = constrained()
        for x, y in batches(table()):
            with tf.GradientTape() as tape:
                loss = kit.mse(y, model(x))
            for weight, gradient in zip(model.trainable_weights, tape.gradient(loss, model.trainable_weights)):
                weight.assign_sub(0.1 * gradient)

    only_cause(
        candidate,
        lambda: kit.fit(constrained(), table()),
        "optimizer-config",
        "kernel_constraint=NonNeg",
        line="assign_sub",
    )


def test_callback_that_lowers_the_rate_after_step_50():
    def candidate():
        lower = keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 if epoch < 14 else 0.005)
        kit.fit(mlp(), table(), kit.adam(), epochs=20, callbacks=[lower])

    only_cause(candidate, kit.fit_for_long, "optimizer-config", "0.005", line="LearningRateScheduler", step=56)


def test_schedule_that_counts_epochs_for_steps():
    def decaying(steps):
        return keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.1, steps, 0.5, staircase=True))

    def reference():
        kit.fit(mlp(), table(), decaying(4))

    assert_agree(lambda: loop(mlp(), batches(table()), decaying(4)), reference)
    only_cause(lambda: loop(mlp(), batches(table()), decaying(1)), reference, "optimizer-config", "decay_steps", step=1)


def test_optimizer_that_was_used_before():
    def candidate():
        model, optimizer = mlp(), kit.adam()
        optimizer.apply_gradients([(tf.zeros_like(weight), weight) for weight in model.trainable_weights])
        loop(model, batches(table()), optimizer)

    finding = only_cause(candidate, kit.fit_mlp_with_adam, "optimizer-state", "already made 1", step=0)
    assert_mended(finding, "Give each run a fresh optimizer", kit.twin(kit.loop_mlp_with_adam, kit.fit_mlp_with_adam))


def test_compiling_again_after_step_50():
    def candidate():
        model = mlp()
        kit.fit(model, table(), kit.adam(), epochs=13)
        kit.fit(model, table(), kit.adam(), epochs=7)

    only_cause(candidate, kit.fit_for_long, "optimizer-state", "new optimizer", step=52)


def resumed(restore):
    first = mlp()
    optimizer = kit.adam()
    loop(first, batches(table(), 1), optimizer)
    second, fresh = mlp(), kit.adam()
    fresh.build(second.trainable_weights)
    if "weights" in restore:
        second.set_weights(first.get_weights())
    if "optimizer" in restore:
        for new, old in zip(fresh.variables, optimizer.variables):
            new.assign(old)
    loop(second, batches(table(), 1), fresh)


def test_resuming_in_a_new_model():
    reference = kit.fit_mlp_with_adam
    mended = assert_agree(lambda: resumed(["weights", "optimizer"]), reference)
    assert "gradients at 8" in str(mended)
    finding = only_cause(lambda: resumed(["weights"]), reference, "optimizer-state", "new optimizer", step=4)
    assert_mended(finding, "Save the optimizer's variables", mended)
    finding = only_cause(lambda: resumed(["optimizer"]), reference, "initial-weights", "builds its model again", step=4)
    assert_mended(finding, "Restore all the weights", mended)


def test_slots_zeroed_between_epochs():
    def candidate():
        model, optimizer = mlp(), kit.adam()
        for _ in range(2):
            loop(model, batches(table(), 1), optimizer)
            for slot in optimizer.variables:
                if len(slot.shape):
                    slot.assign(np.zeros(slot.shape, "float32"))

    finding = only_cause(candidate, kit.fit_mlp_with_adam, "optimizer-state", "momentum", line="slot.assign(", step=4)
    assert_mended(
        finding, "Keep the optimizer's state from step to step", kit.twin(kit.loop_mlp_with_adam, kit.fit_mlp_with_adam)
    )


def test_two_causes_are_both_found_and_a_replay_puts_the_forward_pass_first():
    def reference():
        kit.fit(mlp(layers.Dropout(0.5, seed=1)), table())

    def candidate():
        loop(mlp(layers.Dropout(0.5, seed=1)), batches(table()), keras.optimizers.SGD(0.1, 0.9), training=False)

    kinds = [[each.kind for each in kit.explain(candidate, reference, replay).findings] for replay in (False, True)]
    assert kinds == [["optimizer-config", "training-flag"], ["training-flag", "optimizer-config"]]
