"""One of two workers. Trains once for each fault, and writes a log for each into the working directory."""

import json
import os

from stack import KERAS_3, keras, np, tf

import tftrace

index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
strategy = tf.distribute.MultiWorkerMirroredStrategy()


def train(fault):
    keras.utils.set_random_seed(1)
    with strategy.scope():
        layer, optimizer = keras.layers.Dense(1), keras.optimizers.SGD(0.1)
        layer.build((None, 3))
        optimizer.build(layer.trainable_weights)
    settings = {"scale": 2.0 if fault == "state" and index else 1.0}

    def on_replica(x):
        with tf.GradientTape() as tape:
            loss = settings["scale"] * tf.reduce_sum(tf.square(layer(x) - x[:, :1])) / 8
        optimizer.apply_gradients(zip(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights))

    @tf.function
    def step(x):
        strategy.run(on_replica, (x,))

    @tf.function
    def spread(x):
        return tf.math.reduce_std(x)

    rng = np.random.default_rng(index)
    for number in range(6):
        if index and number == 3:
            if fault == "rate":
                optimizer.learning_rate.assign(0.05)
            if fault == "weights":
                layer.set_weights([array * 0.5 for array in layer.get_weights()])
        x = tf.constant(rng.normal(size=(4, 3)), tf.float32)
        spread(x[:3] if fault == "traces" and index and number == 4 else x)
        step(x)
    graph = step.get_concrete_function(x).graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return [array.tolist() for array in layer.get_weights()], sum("Collective" in node.op for node in nodes)


def fit():
    with strategy.scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.1), "mse")
    x = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
    lower = keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 if epoch and index else 0.1)
    model.fit(tf.data.Dataset.from_tensor_slices((x, x[:, :1])).batch(8), epochs=2, verbose=0, callbacks=[lower])


results = {"plain": train(None)}
for fault in ("none", "rate", "weights", "state", "traces"):
    with tftrace.record() as log:
        results[fault] = train(fault)
    if fault == "none" and index == 0:
        # The other worker has gone on, so a replay that entered a collective would wait for ever.
        results["alone"] = str(log.explain_divergence(time_budget=20))
    log.save(f"{fault}-{index}.log")
if not KERAS_3:
    with tftrace.record(f"fit-{index}.log"):
        fit()
print(json.dumps(results))
