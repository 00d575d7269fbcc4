"""Sources of chance as suspects in two logs of the same code, and the same line under two versions of Keras."""

import os
import random
import time

import pytest
from mending import assert_mended
from msgspec.structs import replace
from stack import keras, loud, np, tf

import tftrace
from tftrace._log.chance import Chance
from tftrace._log.events import Started

X = np.linspace(-1, 1, 96, dtype="float32").reshape(32, 3)
Y = np.sin(3 * X[:, :1])
MADE_ON_IMPORT = np.random.default_rng()


def train(x, y=None, *extra, **options):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), *extra, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x, y, shuffle=False, verbose=0, **options)


def recorded(job, *arguments):
    with tftrace.record() as log:
        keras.utils.set_random_seed(0)
        job(*arguments)
    return log


def numpy_generator():
    source = np.random.default_rng()  # here
    train(X + source.normal(size=X.shape), Y)


def legacy_generator():
    np.random.RandomState(3)
    source = np.random.RandomState()  # here
    train(X + source.normal(size=X.shape), Y)


def python_generator():
    factor = random.Random().uniform(1, 2)  # here
    train(X**3 + np.sin(factor * X), Y)


def generator_made_on_import():
    noisy = X + MADE_ON_IMPORT.normal(size=X.shape)  # here
    train(noisy, Y)


def tensorflow_without_a_seed():
    tf.random.set_seed(None)
    train(tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(32).batch(8))  # here


def seed_from_the_clock():
    seed = time.time_ns() % 2**31  # here
    keras.utils.set_random_seed(seed)
    train(X, Y)


@pytest.mark.parametrize(
    "job",
    [
        *(numpy_generator, legacy_generator, python_generator, generator_made_on_import),
        *(tensorflow_without_a_seed, seed_from_the_clock),
    ],
)
def test_two_logs_of_the_same_code_name_the_source_as_a_suspect(job):
    report = recorded(job).explain_divergence(recorded(job), replay=False)
    print(report)
    (finding,) = loud(report)
    assert (finding.kind, finding.confirmed) == ("nondeterminism", False)
    assert finding.location.source.endswith("# here") and "same code in both" not in finding.fix


def test_the_order_of_a_folder_is_a_suspect(tmp_path):
    def job():
        order = [int(name) for name in os.listdir(tmp_path)]
        train(X[order * 4], Y[order * 4], batch_size=2)

    for number in range(8):
        (tmp_path / str(number)).touch()
    first, real = recorded(job), os.listdir
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(os, "listdir", lambda path: real(path)[::-1])
        second = recorded(job)
    assert "os.listdir" in second.explain_divergence(first, replay=False).findings[0].location.source


def test_a_set_is_a_suspect_only_between_processes_with_other_hash_seeds():
    orders = iter([1, -1])

    def job():
        words = list(set("abcdefgh"))[:: next(orders)]
        train(X[:8] ** 3 * np.array([[ord(word) - 96] for word in words]), Y[:8])

    first, second = recorded(job), recorded(job)
    assert second.explain_divergence(first, replay=False).findings[0].kind == "data-values"
    elsewhere = tftrace.Log([replace(e, state="7") if isinstance(e, Chance) else e for e in second.events])
    assert "set(" in elsewhere.explain_divergence(first).findings[0].location.source


def test_an_idle_generator_is_not_blamed_for_another_argument_or_seed():
    def job(scale=1, seed=0):
        np.random.default_rng()
        keras.utils.set_random_seed(seed)
        train(X * scale, Y)

    reference = recorded(lambda: job(scale=1))
    assert [each.kind for each in loud(recorded(lambda: job(scale=2)).explain_divergence(reference))] == ["data-values"]
    first, second = (recorded(job, 1, seed) for seed in (1, 2))
    assert [each.kind for each in loud(second.explain_divergence(first))] == ["initial-weights"]


def test_chance_is_not_blamed_where_the_steps_differ_from_one_state():
    def job(shift):
        np.random.default_rng()
        layer = keras.layers.Dense(1)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(layer(tf.constant(X) + shift) ** 2)
        keras.optimizers.SGD().apply_gradients(zip(tape.gradient(loss, layer.weights), layer.weights))

    first, second = (recorded(job, shift) for shift in (0.5, 1.0))
    (finding,) = loud(second.explain_divergence(first))
    assert finding.kind != "nondeterminism" and "+ shift" in finding.location.source


def test_recording_leaves_generators_as_they_are():
    with tftrace.record():
        legacy = np.random.RandomState()
        legacy.seed(3)
        drawn = legacy.rand(), np.random.default_rng(3).random(), random.Random(3).random()
    assert drawn == (np.random.RandomState(3).rand(), np.random.default_rng(3).random(), random.Random(3).random())


class Squash(keras.layers.Layer):
    """It stands for a layer of Keras's whose formula differs from one version to the next."""

    formula, slope = staticmethod(tf.tanh), 0.2

    def __init__(self):
        super().__init__()
        self._formula, self._slope = Squash.formula, Squash.slope

    def call(self, rows):
        return self._formula(rows * self._slope)


def squashed(seed, last=lambda rows: rows):
    keras.utils.set_random_seed(seed)
    train(X, Y, Squash(), keras.layers.Lambda(last))


def under_another_version(log):
    (started,) = [event for event in log.events if isinstance(event, Started)]
    started.versions["tensorflow"] = "9.0"
    return log


def test_the_same_line_under_another_version_is_a_library_change_and_seeds_come_last(monkeypatch):
    reference = recorded(squashed, 1)
    monkeypatch.setattr(Squash, "formula", staticmethod(tf.sigmoid))
    report = under_another_version(recorded(squashed, 2)).explain_divergence(reference)
    print(report)
    change, weights = loud(report)
    assert (change.kind, change.confirmed, weights.kind) == ("library-change", True, "initial-weights")
    assert "self._formula" in change.location.source and change.numbers
    assert "TensorFlow 9.0" in change.message and tf.__version__ in change.fix and "expected" in weights.message


def test_another_line_under_another_version_is_the_programs_own_change():
    def doubled(rows):
        return rows * 2

    report = under_another_version(recorded(squashed, 1, doubled)).explain_divergence(recorded(squashed, 1))
    assert [each.kind for each in loud(report)] == ["computation"]


def test_another_number_in_the_users_own_op_is_no_library_change(monkeypatch):
    reference = recorded(squashed, 1)
    monkeypatch.setattr(Squash, "slope", 0.5)
    report = under_another_version(recorded(squashed, 1)).explain_divergence(reference)
    assert [each.kind for each in loud(report)] == ["computation"]


def test_other_starting_weights_under_another_version_can_be_copied():
    def job(seed, copies=False):
        keras.utils.set_random_seed(seed)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        starts.append(model.get_weights())
        if copies:
            model.set_weights(starts[0])
        model.compile("sgd", "mse")
        model.train_on_batch(X, Y)

    starts = []
    reference = recorded(job, 1)
    logs = (under_another_version(recorded(job, 2, copies)) for copies in (False, True))
    faulty, mended = (log.explain_divergence(reference) for log in logs)
    assert_mended(loud(faulty)[0], "Then copy the weights with set_weights", mended)
