"""Jobs that go wrong at a known step. The line that a replay must name ends in `# here`."""

from stack import keras, np, tf

ROWS, BATCH, BAD_STEP = 160, 4, 23


def data():
    generator = np.random.default_rng(0)
    x, y = generator.random((ROWS, 3), "float32"), generator.random((ROWS, 1), "float32")
    y[BAD_STEP * BATCH + 1] = -3
    return x, y


def log_error(labels, predicted):
    return tf.square(tf.math.log1p(labels) - predicted)  # here


def root_error(labels, predicted):
    return tf.sqrt(tf.square(predicted) * tf.maximum(labels, 0))  # here


def train(loss, *middle, optimizer="adam", **options):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential([keras.Input((3,)), layers.Dense(8, "tanh"), *middle, layers.Dense(1, dtype="float32")])
    model.compile(optimizer, loss, **options)
    model.fit(*data(), batch_size=BATCH, shuffle=False, verbose=0)


def in_the_loss():
    train(log_error, keras.layers.BatchNormalization())


def in_the_backward_pass():
    train(root_error)


def under_xla():
    train(log_error, jit_compile=True)


def with_dropout():
    train(log_error, keras.layers.Dropout(0.3))


def with_steps_per_execution():
    train(log_error, steps_per_execution=10)


def after_a_loss_scaler_overflowed():
    scaler = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.01), initial_scale=2.0**24)
    train(log_error, keras.layers.Dense(4, dtype="mixed_float16"), optimizer=scaler)


def own_loop(loss_of, elements):
    weight = tf.Variable(0.5)

    @tf.function
    def step(*given):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(loss_of(weight, *given))
        weight.assign_sub(0.01 * tape.gradient(loss, weight))

    optimizer = keras.optimizers.SGD()
    counter = tf.Variable(0.0)
    for element in elements:
        step(*element)
        optimizer.apply_gradients([(tf.constant(1.0), counter)])


def with_a_table_and_text():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["good", "bad"], [1.0, -3.0]), 0.0)
    words = [(tf.constant(["good", "bad" if step == BAD_STEP else "other"]),) for step in range(30)]
    own_loop(lambda weight, word: log_error(table.lookup(word), weight), words)


def after_the_same_op_from_another_line():
    def loss(weight, label):
        harmless = tf.math.log1p(tf.abs(label))
        return harmless + log_error(label, weight)

    own_loop(loss, [(tf.constant(-3.0 if step == BAD_STEP else 1.0),) for step in range(30)])


def with_a_python_call():
    def label(step):
        return np.float32(-3 if step == BAD_STEP else 1)

    steps = [(tf.constant(step),) for step in range(30)]
    own_loop(lambda weight, step: log_error(tf.numpy_function(label, [step], tf.float32), weight), steps)


def with_ragged_batches():
    rows = tf.ragged.constant([[1.0] * (1 + step % 3) + [-3.0] * (step == BAD_STEP) for step in range(30)])
    iterator = iter(tf.data.Dataset.from_tensor_slices(rows).batch(1))
    own_loop(lambda weight, source: log_error(next(source).flat_values, weight), [(iterator,)] * 30)
