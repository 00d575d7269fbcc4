import argparse
import dataclasses
import enum
import functools
import os
import threading
import types

from plain_runs import differs_from_eager
from programs import X, assert_found, assert_quiet, cases, each_epoch, explained, fit, regression_data, small_model
from stack import keras, loud, np, tf

import tftrace

SCALE = 1.0


def a_global(faulty):
    global SCALE
    SCALE = 1.0
    scaled = tf.function(lambda x: x * SCALE)  # here
    for _ in range(3):
        scaled(X)
        SCALE += faulty


def slots_behind_a_property(faulty):
    class Schedule:
        __slots__ = ("_epoch",)

        @property
        def weight(self):
            return min(1.0, self._epoch / 4)  # here

    schedule = Schedule()
    step = tf.function(lambda x: x * schedule.weight)
    for epoch in range(4):
        schedule._epoch = epoch if faulty else 2
        step(X)


def nested_dataclass_in_a_helper(faulty):
    @dataclasses.dataclass
    class Loss:
        margin: float = 0.5

    config = argparse.Namespace(loss=Loss())

    def hinge(x, settings):
        return tf.nn.relu(settings.margin - x)

    @tf.function
    def step(x):
        return hinge(x, config.loss)  # here

    step(X)
    config.loss = Loss(1.5 if faulty else 0.5)
    step(X)


def item_of_what_a_getter_returns(faulty):
    settings = {"gain": 1.0, "epoch": 0}

    def current():
        return settings

    step = tf.function(lambda x: x * current()["gain"])  # here
    for settings["epoch"] in range(3):
        step(X)
        settings["gain"] += faulty


def attribute_of_what_a_class_method_returns(faulty):
    class Registry:
        @classmethod
        def named(cls, name):
            return cls.made[name]

    Registry.made = {name: types.SimpleNamespace(gain=1.0) for name in ("train", "test")}

    @tf.function
    def step(x):
        x = x * Registry.named("test").gain
        return x * Registry.named("train").gain  # here

    for _ in range(3):
        step(X)
        Registry.made["train"].gain += faulty


def attribute_behind_a_property_and_getattr(faulty):
    class Section:
        def __init__(self, **parts):
            self.parts = parts

        def __getattr__(self, name):
            return self.parts[name]

    class Trainer:
        _config = Section(loss=types.SimpleNamespace(margin=1.0))
        config = property(lambda self: self._config)

    trainer = Trainer()
    step = tf.function(lambda x: x * trainer.config.loss.margin)  # here
    for _ in range(3):
        step(X)
        trainer.config.loss.margin += faulty


def array_changed_in_place(faulty):
    weights = np.ones(3, "float32")

    @tf.function
    def step(x):
        return x * weights  # here

    step(X)
    weights[1] = 3 if faulty else 1
    step(X)


def one_element_of_a_large_array(faulty):
    table = np.ones(100_000, "float32")
    step = tf.function(lambda x: x * tf.reduce_sum(table))  # here
    step(X)
    table[12_345] += 5000 * faulty
    step(X)


def computed_key(faulty):
    rates = {"train": 0.1, "eval": 0.0}

    @tf.function
    def step(x, phase):
        return x * rates[phase]  # here

    step(X, "train")
    rates["train" if faulty else "eval"] = 0.7
    step(X, "train")


def rebound_variable(faulty):
    class Meter:
        def __init__(self):
            self.total = tf.Variable(0.0)

        @tf.function
        def add(self, x):
            self.total.assign_add(tf.reduce_sum(x))  # here

    meter, retired, totals = Meter(), [], []
    for _ in range(2):
        meter.add(X)
        totals.append(meter.total.numpy())
        if faulty:
            retired.append(meter.total)
            meter.total = tf.Variable(0.0)
        else:
            meter.total.assign(0.0)
    return totals


def rebound_tensor(faulty):
    state = types.SimpleNamespace(target=tf.zeros(3) if faulty else tf.Variable(tf.zeros(3)))
    step = tf.function(lambda x: x - state.target)  # here
    step(X)
    if faulty:
        state.target = X
    else:
        state.target.assign(X)
    step(X)


def class_attribute_and_enum(faulty):
    class Mode(enum.Enum):
        SUM = 1
        MAX = 2

    class Base:
        mode = Mode.SUM

        def pool(self, x):
            return tf.reduce_sum(x) if self.mode is Mode.SUM else tf.reduce_max(x)  # here

    class Pool(Base):
        pass

    step = tf.function(Pool().pool)
    step(X)
    Base.mode = Mode.MAX if faulty else Mode.SUM
    step(X)


def swapped_function(faulty):
    options = {"activation": tf.nn.relu}
    step = tf.function(lambda x: options["activation"](x))  # here
    step(X)
    options["activation"] = tf.tanh if faulty else tf.nn.relu
    step(X)


def partial_with_keywords(faulty):
    def clip(x, bounds):
        return tf.clip_by_value(x, **bounds)  # here

    bounds = {"clip_value_min": -1.0, "clip_value_max": 1.0}
    clipped = functools.partial(clip, bounds=bounds)
    step = tf.function(lambda x: clipped(x))
    step(X)
    bounds["clip_value_max"] += faulty
    step(X)


def element_of_a_list_of_objects(faulty):
    heads = [types.SimpleNamespace(weight=1.0) for _ in range(3)]
    step = tf.function(lambda x: sum(head.weight * x for head in heads))  # here
    step(X)
    heads[1].weight += faulty
    step(X)


def every_tenth_step(faulty):
    class Agent:
        steps, target = 1, tf.Variable(tf.zeros(3))

        @tf.function
        def learn(self, x):
            if self.steps % 10 == 0:  # here
                self.target.assign(x)
            return x - self.target

    agent = Agent()
    for _ in range(25 if faulty else 8):
        agent.learn(X)
        agent.steps += 1


def inner_function_traced_earlier(faulty):
    settings = {"shift": 0.0}
    inner = tf.function(lambda x: x + settings["shift"])  # here
    inner(X)
    settings["shift"] += faulty
    tf.function(lambda x: inner(x) * 2)(X)


def custom_layer_under_fit(faulty):
    class Gate(keras.layers.Layer):
        alpha = 0.0

        def call(self, x):
            return x * (1 - self.alpha)  # here

    gate = Gate()
    return fit(small_model(gate), callbacks=[each_epoch(lambda epoch: setattr(gate, "alpha", 0.3 * faulty))])


def loss_closure_under_fit(faulty):
    beta = [0.0]

    def loss(y, prediction):
        return tf.square(y - prediction) + beta[0] * tf.abs(prediction)  # here

    return fit(
        small_model(),
        loss,
        callbacks=[each_epoch(lambda epoch: beta.__setitem__(0, 0.5 * faulty))],
        steps_per_execution=2,
    )


def noise_layer_setting(faulty):
    noise = keras.layers.GaussianNoise(0.5)

    def anneal(epoch):
        noise.stddev = 0.1 if faulty else 0.5  # here

    return fit(small_model(noise), callbacks=[each_epoch(anneal)])


def optimizer_setting(faulty):
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5)

    def ramp(epoch):
        optimizer.momentum = 0.9 if faulty else 0.5  # here

    return fit(small_model(), optimizer=optimizer, callbacks=[each_epoch(ramp)])


def schedule_attribute(faulty):
    class Plateau(keras.optimizers.schedules.LearningRateSchedule):
        factor = 1.0

        def __call__(self, step):
            return 0.1 * self.factor + 0 * tf.cast(step, tf.float32)  # here

    schedule = Plateau()
    halve = each_epoch(lambda epoch: setattr(schedule, "factor", 0.5 if faulty else 1.0))
    return fit(small_model(), optimizer=keras.optimizers.SGD(schedule), callbacks=[halve])


def regularizer_strength(faulty):
    penalty = keras.regularizers.L2(0.1)

    def relax(epoch):
        penalty.l2 = 0.0 if faulty else penalty.l2  # here

    return fit(small_model(keras.layers.Dense(3, kernel_regularizer=penalty)), callbacks=[each_epoch(relax)])


def replaced_optimizer(faulty):
    model, (x, y) = small_model(), regression_data()
    optimizer = keras.optimizers.SGD(0.1)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        optimizer.apply_gradients(
            zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        )  # here

    step()
    kept = optimizer
    if faulty:
        optimizer = keras.optimizers.SGD(0.01)
    else:
        kept.learning_rate.assign(0.01)
    step()
    return model


def augmentation_in_a_pipeline_under_fit(faulty):
    model, strength = small_model(), {"value": 1.0}
    data = tf.data.Dataset.from_tensor_slices(regression_data()).shuffle(8, seed=0, reshuffle_each_iteration=False)
    data = data.batch(8)
    data = data.map(lambda x, y: (x * strength["value"], y)).prefetch(1)  # here
    model.compile("sgd", "mse")
    model.fit(data, epochs=2, verbose=0, callbacks=[each_epoch(lambda epoch: strength.update(value=1.0 + faulty))])
    return model


def environment_variable(faulty):
    step = tf.function(lambda x: x * float(os.environ["TFTRACE_TEST_GAIN"]))  # here
    os.environ["TFTRACE_TEST_GAIN"] = "1"
    step(X)
    os.environ["TFTRACE_TEST_GAIN"] = "2" if faulty else "1"
    step(X)


def under_xla_without_autograph(faulty):
    config = types.SimpleNamespace(power=2)
    step = tf.function(lambda x: x**config.power, jit_compile=True, autograph=False)  # here
    step(X)
    config.power += faulty
    step(X)


def concrete_function(faulty):
    config = {"bias": 1.0}
    serve = tf.function(lambda x: x + config["bias"]).get_concrete_function(tf.TensorSpec([None]))  # here
    config["bias"] += faulty
    return serve(X)


def thread_local_set_for_one_call(faulty):
    scope = threading.local()
    scope.gain = 1.0
    step = tf.function(lambda x: x * scope.gain)  # here
    step(X)
    scope.gain = 2.0 if faulty else 1.0
    step(X)
    scope.gain = 1.0


def read_in_a_nested_def(faulty):
    config = {"gain": 1.0}

    @tf.function
    def step(x):
        def scaled():
            return x * config["gain"]  # here

        return tf.cond(x[0] > 0, scaled, lambda: x)

    for config["gain"] in (1.0, 2.0 if faulty else 1.0, 1.0):
        step(X)


test_stale_state = cases(
    "stale-state",
    {
        thread_local_set_for_one_call: ["scope.gain"],
        read_in_a_nested_def: ['config["gain"]', "2.0"],
        a_global: ["SCALE", "1.0", "2.0"],
        slots_behind_a_property: ["self._epoch"],
        nested_dataclass_in_a_helper: ["config.loss", "margin=1.5"],
        item_of_what_a_getter_returns: ['current()["gain"]'],
        attribute_of_what_a_class_method_returns: ["Registry.named().gain"],
        attribute_behind_a_property_and_getattr: ["trainer.config.loss.margin"],
        array_changed_in_place: ["weights"],
        one_element_of_a_large_array: ["table"],
        computed_key: ['rates["train"]'],
        rebound_variable: ["self.total"],
        rebound_tensor: ["state.target"],
        class_attribute_and_enum: ["self.mode", "MAX"],
        swapped_function: ["relu", "tanh"],
        partial_with_keywords: ["bounds"],
        element_of_a_list_of_objects: ["heads[1].weight"],
        every_tenth_step: ["self.steps", "call 9"],
        inner_function_traced_earlier: ["shift"],
        custom_layer_under_fit: ["self.alpha", "step 3"],
        loss_closure_under_fit: ["beta[0]"],
        noise_layer_setting: ["stddev"],
        optimizer_setting: ["momentum"],
        schedule_attribute: ["self.factor"],
        regularizer_strength: ["l2"],
        replaced_optimizer: ["optimizer"],
        augmentation_in_a_pipeline_under_fit: ['strength["value"]'],
        environment_variable: ["TFTRACE_TEST_GAIN"],
        under_xla_without_autograph: ["config.power"],
        concrete_function: ["bias"],
    },
    differs_from_eager,
)


def _only_printed():
    progress = {"epoch": 0}

    @tf.function
    def step(x):
        print("tracing in epoch", progress["epoch"])
        return x + 1

    for progress["epoch"] in range(3):
        step(X)


def test_a_value_that_is_only_printed_is_a_note():
    assert [finding.kind for finding in assert_quiet(_only_printed).findings] == ["stale-state"]


def test_without_a_replay_a_change_is_an_unconfirmed_suspect_and_a_print_is_not():
    with tftrace.record() as log:
        _only_printed()
        a_global(True)
    report = log.explain_divergence(replay=False)
    assert_found(report, "stale-state", "SCALE", confirmed=False)
    assert any("not replayed" in gap.reason for gap in report.unchecked)


def test_two_independent_causes_are_two_findings():
    def program(scale=2.0, shift=1.0):
        config = {"scale": 1.0, "shift": 0.0, "label": "a"}
        step = tf.function(lambda x: x * config["scale"] + config["shift"] + 0 * len(config["label"]))
        step(X)
        config.update(scale=scale, shift=shift, label="b")
        step(X)

    assert {finding.subject for finding in loud(explained(program))} == {'config["scale"]', 'config["shift"]'}
    assert differs_from_eager(program, 2.0, 0.0) and differs_from_eager(program, 1.0, 1.0)
    assert not differs_from_eager(program, 1.0, 0.0)


def test_a_threshold_crossed_late_in_a_long_run_is_bracketed():
    def program(steps):
        clock = {"step": 0}
        step = tf.function(lambda x: x * 2 if clock["step"] >= 700 else x)  # here
        for clock["step"] in range(steps):
            step(X)

    (finding,) = loud(explained(program, 1000))
    assert "At call 701 " in finding.message and "after call 697" in finding.message
    assert differs_from_eager(program, 701) and not differs_from_eager(program, 700)


def test_fine_tuning_with_a_second_compile_is_right():
    def program():
        model = small_model(keras.layers.BatchNormalization())
        for trainable in (False, True):
            model.layers[0].trainable = trainable
            fit(model, "mae" if trainable else "mse", "adam", epochs=1, metrics=["mae"])

    report = assert_quiet(program)
    assert "6 of 6 calls replayed" in str(report) and not report.unchecked
