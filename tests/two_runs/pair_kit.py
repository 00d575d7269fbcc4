"""Small models, data and training loops from which pairs of runs are put together."""

import functools
from typing import NamedTuple
from unittest import mock

from stack import keras, loud, np, tf

import tftrace

layers = keras.layers
ROWS, BATCH = 32, 8


def table(rows=ROWS):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, 5)).astype("float32")
    return x, np.tanh(x[:, :1] - x[:, 3:4] * x[:, 1:2])


def images():
    rng = np.random.default_rng(2)
    return rng.uniform(size=(ROWS, 5, 5, 2)).astype("float32"), rng.integers(0, 3, ROWS).astype("int32")


def sentences():
    rng = np.random.default_rng(3)
    return rng.integers(1, 20, (ROWS, 3)).astype("int32"), rng.integers(0, 2, (ROWS, 1)).astype("float32")


def mlp(*middle, **options):
    return keras.Sequential([keras.Input((5,)), layers.Dense(6, "tanh", **options), *middle, layers.Dense(1)])


def convnet(**options):
    stem = [layers.Conv2D(4, 3), layers.BatchNormalization(name="norm", **options), layers.ReLU()]
    return keras.Sequential([keras.Input((5, 5, 2)), *stem, layers.GlobalAveragePooling2D(), layers.Dense(3)])


def recurrent(**options):
    body = [layers.Embedding(20, 4), layers.SimpleRNN(5, **options), layers.Dense(1)]
    return keras.Sequential([keras.Input((3,), dtype="int32"), *body])


def two_heads():
    inputs = {"left": keras.Input((2,), name="left"), "right": keras.Input((3,), name="right")}
    shared = layers.Dense(6, "tanh")(layers.Concatenate()([inputs["left"], inputs["right"]]))
    return keras.Model(inputs, [layers.Dense(1, name="price")(shared), layers.Dense(2, name="size")(shared)])


def two_head_data():
    x, y = table()
    return {"left": x[:, :2], "right": x[:, 2:]}, (y, np.sin(x[:, 1:3]))


def mse(y, predicted):
    return tf.reduce_mean(tf.square(y - predicted))


def cross_entropy(y, logits):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))


def sgd():
    return keras.optimizers.SGD(0.1)


def adam(**options):
    return keras.optimizers.Adam(0.01, **options)


def batches(data, epochs=2, size=BATCH):
    rows = len(tf.nest.flatten(data)[0])
    for _ in range(epochs):
        for start in range(0, rows, size):
            yield tf.nest.map_structure(lambda array, start=start: array[start : start + size], data)


def fit(model, data, optimizer=None, loss="mse", compiling=None, **options):
    model.compile(optimizer or sgd(), loss, **(compiling or {}))
    model.fit(*data, **{"batch_size": BATCH, "epochs": 2, "shuffle": False, "verbose": 0, **options})


def loop(model, feed, optimizer=None, loss=mse, wrap=lambda step: step, training=True, edit=lambda grads: grads):
    optimizer = optimizer or sgd()

    @wrap
    def step(x, y):
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=training))
        gradients = edit(tape.gradient(value, model.trainable_variables))
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))

    for x, y in feed:
        step(x, y)


def recorded(program, **options):
    with tftrace.record(**options) as log:
        keras.utils.set_random_seed(5)
        program()
    return log


class Trained(NamedTuple):
    log: tftrace.Log
    # Those of the last model that the program called, read from that model and not from the log.
    weights: list


def trained(program):
    models, original = [], vars(keras.Model).get("__call__")

    def noting(model, *args, **kwargs):
        if not any(model is known for known in models):
            models.append(model)
        return (original or keras.layers.Layer.__call__)(model, *args, **kwargs)

    # Neither tftrace nor AutoGraph is to take this hook for a part of the program.
    noting.__code__, noting.autograph_info__ = noting.__code__.replace(co_filename="<frozen hook>"), None
    with mock.patch.object(keras.Model, "__call__", noting):
        log = recorded(program)
    return Trained(log, models[-1].get_weights() if models else [])


trained_reference = functools.cache(trained)


def reference_log(program):
    return trained_reference(program).log


def explain(candidate, reference, replay=True):
    report = recorded(candidate).explain_divergence(reference_log(reference), replay=replay)
    print(report)
    return report


def explained(reference, *candidates):
    """A report for each candidate."""
    return [explain(candidate, reference) for candidate in candidates]


def loop_mlp():
    loop(mlp(), batches(table()))


def loop_mlp_with_adam():
    loop(mlp(), batches(table()), adam())


def loop_convnet():
    loop(convnet(), batches(images()), adam(), cross_entropy)


@functools.cache
def twin(program, reference):
    """For a corrected program that several faults come down to."""
    return explain(program, reference)


def assert_end_apart(own, other):
    same_shapes = [array.shape for array in own] == [array.shape for array in other]
    assert not (same_shapes and all(np.allclose(a, b, rtol=0, atol=1e-5) for a, b in zip(own, other)))


def only_cause(candidate, reference, kind, *words, line=None, related=None, step=None, confirmed=True):
    """`line` is text in the finding's primary line, and `related` in one of its others.

    Without a replay, the runs must still diverge, and nothing else may be confirmed.
    """
    own, other = trained(candidate), trained_reference(reference)
    assert_end_apart(own.weights, other.weights)
    observed, report = (own.log.explain_divergence(other.log, replay=replay) for replay in (False, True))
    print(observed, report, sep="\n=====\n")
    assert observed.verdict == "diverge"
    assert [each.kind for each in loud(observed) if each.confirmed and each.kind != kind] == []
    (finding,) = loud(report)
    assert finding.kind == kind
    assert report.verdict == "diverge" and finding.fix and finding.location
    assert finding.confirmed == confirmed == bool(finding.proof)
    for word in words:
        assert word in f"{finding.subject} {finding.message}"
    if line:
        assert line in finding.location.source
    if related:
        assert any(related in place.source for place in finding.related)
    if step is not None:
        assert finding.step == step
    return finding


def assert_agree(candidate, reference):
    log = recorded(candidate)
    for replay in (False, True):
        report = log.explain_divergence(reference_log(reference), replay=replay)
        print(report)
        assert report.verdict == "agree"
        assert not loud(report)
        assert "The runs agree over" in str(report)
    return report


def fit_mlp():
    fit(mlp(), table())


def fit_mlp_with_adam():
    fit(mlp(), table(), adam())


def fit_convnet():
    fit(convnet(), images(), adam(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))


def fit_recurrent():
    fit(recurrent(), sentences(), loss=keras.losses.BinaryCrossentropy(from_logits=True))


def fit_two_heads():
    fit(two_heads(), two_head_data(), loss=["mse", "mse"])


def fit_for_long():
    fit(mlp(), table(), adam(), epochs=20)


def binary(y, logits):
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(y, logits))


def both_heads(y, predicted):
    return mse(y[0], predicted[0]) + mse(y[1], predicted[1])


def compared(candidate, reference, replay=True):
    """For programs that are given as lambdas, and so are not worth caching."""
    report = recorded(candidate).explain_divergence(recorded(reference), replay=replay)
    print(report)
    return report


def assert_cause(report, kind, *words, line=None, confirmed=True):
    (finding,) = loud(report)
    assert (report.verdict, finding.kind) == ("diverge", kind)
    assert finding.fix and finding.confirmed == confirmed
    assert [word for word in words if word not in f"{finding.subject} {finding.message}"] == []
    assert line is None or line in finding.location.source
    return finding


def assert_same(report, *words):
    assert report.verdict == "agree" and not loud(report)
    assert [word for word in words if word not in " ".join(str(report).split())] == []
    return report
