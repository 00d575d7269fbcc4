"""Trains on two logical CPU devices, and prints what the tests need as JSON."""

import contextvars
import json

from stack import keras, np, tf

import tftrace

# After each eager `run`, TensorFlow sleeps for a second if a replica's thread has not quite ended.
wait_for_stop = tf.train.Coordinator.wait_for_stop
tf.train.Coordinator.wait_for_stop = lambda coordinator, timeout: wait_for_stop(coordinator, timeout / 1000)

tf.config.set_visible_devices([], "GPU")
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
mirrored = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
x = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
data = tf.data.Dataset.from_tensor_slices((x, x[:, :1] * x[:, 1:2])).batch(8)


def build(strategy, seed=1):
    keras.utils.set_random_seed(seed)
    with strategy.scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(5, "tanh"), keras.layers.Dense(1)])
        return model, keras.optimizers.SGD(0.1)


def over_all_rows(per_row):
    return tf.nn.compute_average_loss(per_row, global_batch_size=8)


def of_roots(per_row):
    return over_all_rows(tf.sqrt(per_row))


def loop(strategy, reduce, wrap=tf.function, settings=None, seed=1):
    model, optimizer = build(strategy, seed)
    settings = settings or {"scale": 1.0}

    def on_replica(x, y):
        with tf.GradientTape() as tape:
            loss = settings["scale"] * reduce(tf.square(y - model(x, training=True))[:, 0])
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))

    step = wrap(lambda batch: strategy.run(on_replica, batch))
    for batch in strategy.experimental_distribute_dataset(data):
        step(batch)
        settings["scale"] = settings.get("later", 1.0)
    return model.get_weights()


def fit(strategy):
    model, optimizer = build(strategy)
    with strategy.scope():
        model.compile(optimizer, "mse")
    model.fit(data, shuffle=False, verbose=0)
    return model.get_weights()


def embeddings(strategy):
    """Sparse gradients are gathered, and not added up."""
    keras.utils.set_random_seed(1)
    with strategy.scope():
        table, optimizer = tf.Variable(x), keras.optimizers.SGD(0.1)
        optimizer.build([table])

    def on_replica(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(tf.gather(table, ids)))
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])
        return loss

    step = tf.function(lambda ids: strategy.reduce("SUM", strategy.run(on_replica, (ids,)), None))
    return [step(ids) for ids in strategy.experimental_distribute_dataset(tf.data.Dataset.range(16).batch(8))]


def of_a_negative_root(per_row):
    return over_all_rows(tf.sqrt(per_row - 0.5))


def unguarded(strategy):
    """Its gain changes where no guard sees it."""
    gain = contextvars.ContextVar("gain", default=1.0)
    with strategy.scope():
        weight, optimizer = tf.Variable(1.0), keras.optimizers.SGD(0.1)
        optimizer.build([weight])

    def on_replica(gain):
        optimizer.apply_gradients([(gain * weight + tf.random.normal([], stddev=0.0), weight)])

    step = tf.function(lambda: strategy.run(on_replica, (gain.get(),)))
    step(), gain.set(3.0), step()
    return [weight]


def run(program):
    """Its log, and whether recording changed its results."""
    plain = program()
    with tftrace.record() as log:
        weights = program()
    return log, all(map(np.array_equal, plain, weights))


def summary(log, unchanged, reference=None):
    report = log.explain_divergence(reference)
    return {
        "unchanged": unchanged,
        "gradients": [[event.step, event.site.replica, len(event.norms)] for event in log.gradients],
        "updates": len(log.updates),
        "kinds": [finding.kind for finding in report.findings if finding.severity != "note"],
        "verdict": report.verdict,
        "confirmed": all(finding.confirmed for finding in report.findings if finding.severity != "note"),
        "text": str(report),
    }


with tftrace.record() as one_device:
    loop(tf.distribute.get_strategy(), over_all_rows)
programs = {
    "scaled": lambda: loop(mirrored, over_all_rows),
    "eager": lambda: loop(mirrored, over_all_rows, wrap=lambda step: step),
    "unscaled": lambda: loop(mirrored, tf.reduce_mean),
    "fit": lambda: fit(mirrored),
}
runs = {name: run(program) for name, program in programs.items()}
results = {name: summary(*runs[name], one_device) for name in programs}
for reduce in (over_all_rows, of_roots, tf.reduce_mean):
    with tftrace.record() as seeded_otherwise:
        loop(mirrored, reduce, seed=2)
    results[reduce.__name__] = summary(seeded_otherwise, None, one_device)
results["stale"] = summary(*run(lambda: loop(mirrored, over_all_rows, settings={"scale": 1.0, "later": 0.5})))
alone = {"loop": runs["scaled"], "fit": runs["fit"], "embeddings": run(lambda: embeddings(mirrored))}
results.update({f"{name} alone": summary(*done) for name, done in alone.items()})
results["unguarded"] = summary(*run(lambda: unguarded(mirrored)))
results["nan alone"] = summary(*run(lambda: loop(mirrored, of_a_negative_root)))
print(json.dumps(results))
