import pytest
from plain_runs import repeats_differ_from_eager
from programs import X, assert_quiet, cases, fit, regression_data, small_model
from stack import keras, tf


@pytest.fixture(autouse=True)
def _no_seed_left_behind():
    tf.random.set_seed(None)
    yield
    tf.random.set_seed(None)


def two_masks_with_one_seed(faulty):
    @tf.function
    def views(x):
        first = tf.nn.dropout(x, 0.5, seed=4)
        second = tf.nn.dropout(x, 0.5, seed=4 if faulty else 5)  # here
        return first, second

    return views(tf.ones(64))


def one_function_called_twice_in_another(faulty):
    tf.random.set_seed(1)

    def noise():
        return tf.random.normal([8])  # here

    inner = tf.function(noise) if faulty else noise
    return tf.function(lambda: (inner(), inner()))()


def reseeded_for_each_episode(faulty):
    act = tf.function(lambda x: tf.random.categorical(x[None], 20))  # also
    drawn = []
    for episode in range(3):
        tf.random.set_seed(episode if faulty else 7)  # here
        drawn.append(act(X))
    return drawn


def seeded_after_tracing(faulty):
    sample = tf.function(lambda: tf.random.uniform([4]))  # also
    if faulty:
        sample()
    drawn = []
    for _ in range(2):
        tf.random.set_seed(5)  # here
        drawn.append(sample())
    return drawn


def shuffled_inside_the_function(faulty):
    tf.random.set_seed(2)
    data = tf.data.Dataset.range(30)
    outside = data.shuffle(30)

    @tf.function
    def epoch():
        code = tf.constant(0, tf.int64)
        for number in data.shuffle(30) if faulty else outside:  # here
            code = (code * 31 + number) % 1_000_003
        return code

    return [int(epoch()) for _ in range(3)]


def augmentation_repeats_each_epoch(faulty):
    tf.random.set_seed(3)
    generator = tf.random.Generator.from_seed(3)
    data = tf.data.Dataset.range(4).map(lambda _: tf.random.uniform(()) if faulty else generator.uniform(()))  # here
    return [list(map(float, data)) for _ in range(2)]


def retraced_and_so_restarted(faulty):
    tf.random.set_seed(4)
    sample = tf.function(lambda epoch: tf.random.normal([4]))  # here
    return [sample(epoch if faulty else tf.constant(epoch)) for epoch in range(3)]


def reseeded_under_xla(faulty):
    sample = tf.function(lambda: tf.random.normal([4]), jit_compile=faulty)  # also
    drawn = []
    for _ in range(2):
        tf.random.set_seed(5)  # here
        drawn.append(sample())
    return drawn


test_random_seed = cases(
    "random-seed",
    {
        reseeded_under_xla: ["XLA"],
        two_masks_with_one_seed: ["same seeds"],
        one_function_called_twice_in_another: ["same seeds"],
        reseeded_for_each_episode: ["set_seed"],
        seeded_after_tracing: ["before any seed"],
        shuffled_inside_the_function: ["every pass"],
        augmentation_repeats_each_epoch: ["every pass"],
        retraced_and_so_restarted: ["same seeds"],
    },
    repeats_differ_from_eager,
)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_dropout_is_compared_and_not_excused(jit_compile):
    layers = keras.layers.Dropout(0.3), keras.layers.GaussianNoise(0.1), keras.layers.Dropout(0.3)
    report = assert_quiet(lambda: fit(small_model(*layers), optimizer="adam", epochs=1, jit_compile=jit_compile))
    assert "3 of 3 calls replayed" in str(report) and not report.unchecked


def test_one_epoch_or_a_cached_pipeline_repeats_nothing():
    def program():
        model = small_model()
        model.compile("sgd", "mse")
        data = tf.data.Dataset.from_tensor_slices(regression_data()).batch(8)
        for epochs, finish in ((1, lambda noisy: noisy), (2, tf.data.Dataset.cache)):
            model.fit(finish(data.map(lambda x, y: (x + tf.random.normal(()), y))), epochs=epochs, verbose=0)

    assert_quiet(program)
