import pytest
from programs import assert_quiet, each_epoch, explained, fit, regression_data, small_model
from stack import KERAS_3, keras, line_of, loud, tf

X, Y = map(tf.constant, regression_data(8))


class Gain(keras.layers.Layer):
    def __init__(self, raw=True, learns=True, through=lambda gain: gain, **options):
        super().__init__(**options)
        self.through = through
        if raw:
            self.gain = tf.Variable(tf.ones(5), trainable=learns)
        else:
            self.gain = self.add_weight(shape=(5,), initializer="ones")

    def call(self, x):
        return x * self.through(self.gain)


def train(loss_of, variables, wrap=tf.function, after=lambda: None):
    optimizer = keras.optimizers.SGD(0.01)

    @wrap
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(loss_of() ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    for _ in range(3):
        step()
        after()


def under_fit(raw):
    fit(small_model(Gain(raw)), epochs=1)


def in_a_graph_loop(raw):
    model = small_model(Gain(raw))
    train(lambda: model(X) - Y, model.trainable_variables)


def in_an_eager_loop(raw):
    model = small_model(Gain(raw))
    train(lambda: model(X) - Y, model.trainable_variables, wrap=lambda step: step)


class Uncertain(keras.Model):
    def __init__(self, raw):
        super().__init__()
        self.body = small_model()
        self.spreads = [tf.Variable(0.5) if raw else self.add_weight(shape=(), initializer="ones")]

    def call(self, x):
        return self.body(x)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.body(data[0]) - data[1]) ** 2) * tf.exp(-self.spreads[0])
        self.optimizer.apply_gradients(zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights))
        return {"loss": loss}


def in_a_list_of_a_model_with_its_own_step(raw):
    fit(Uncertain(raw), epochs=1)


class Scaled(keras.Model):
    def __init__(self, raw):
        super().__init__()
        self.head = small_model()
        self.gain = tf.Variable(2.0) if raw else self.add_weight(shape=(), initializer="ones")

    def __call__(self, x):
        return self.head(self.gain * x)


def in_a_model_that_defines_its_own_call(raw):
    model = Scaled(raw)
    train(lambda: model(X) - Y, model.trainable_variables, wrap=lambda step: step)


@pytest.mark.parametrize(
    ("program", "holder", "name"),
    [
        (under_fit, Gain, "Gain.gain"),
        (in_a_graph_loop, Gain, "Gain.gain"),
        (in_an_eager_loop, Gain, "Gain.gain"),
        (in_a_list_of_a_model_with_its_own_step, Uncertain, "Uncertain.spreads"),
        (in_a_model_that_defines_its_own_call, Scaled, "Scaled.gain"),
    ],
)
def test_a_variable_that_keras_does_not_list(program, holder, name):
    found = [(finding.kind, finding.subject, finding.location.line) for finding in loud(explained(program, True))]
    # Keras 2 lists the variable, and trains it.
    assert found == [("missing-gradient", name, line_of(holder.__init__, "tf.Variable("))] * KERAS_3
    assert_quiet(program, False)


def not_trainable():
    fit(small_model(Gain(learns=False)), epochs=1)


def in_a_frozen_layer():
    fit(small_model(Gain(trainable=False)), epochs=1)


def in_a_frozen_block():
    block = keras.Sequential([Gain()])
    block.trainable = False
    fit(small_model(block), epochs=1)


def behind_stop_gradient():
    model = small_model(Gain(through=tf.stop_gradient))
    train(lambda: model(X) - Y, [*model.layers[0].trainable_weights, *model.layers[2].trainable_weights])


def set_by_a_callback():
    layer = Gain()
    fit(small_model(layer), epochs=2, callbacks=[each_epoch(lambda epoch: layer.gain.assign(layer.gain * 0.5))])


def only_the_head_is_tuned():
    model = small_model(Gain())
    train(lambda: model(X) - Y, model.layers[-1].trainable_variables)


def a_target_network():
    online, target = small_model(), small_model(Gain(), seed=1)
    train(lambda: online(X) - target(X), online.trainable_variables)


def a_gan():
    generator, critic = small_model(), small_model(Gain(), features=1)
    train(lambda: critic(generator(X)), generator.trainable_variables)
    train(lambda: critic(Y), list({id(v): v for v in [*critic.trainable_variables, critic.layers[1].gain]}.values()))


def gradients_for_inspection():
    model = small_model(Gain())
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(X))
    tape.gradient(loss, model.trainable_variables)


def updated_by_hand():
    layer = Gain()
    model = small_model(layer)
    train(lambda: model(X) - Y, model.trainable_variables, after=lambda: layer.gain.assign_sub(tf.fill([5], 0.01)))


@pytest.mark.parametrize(
    "program",
    [
        not_trainable,
        in_a_frozen_layer,
        in_a_frozen_block,
        behind_stop_gradient,
        set_by_a_callback,
        only_the_head_is_tuned,
        a_target_network,
        a_gan,
        gradients_for_inspection,
        updated_by_hand,
    ],
)
def test_no_alarm_for_what_is_meant(program):
    assert_quiet(program)
