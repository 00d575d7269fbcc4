import collections
import datetime
import io
import itertools
import random
import sys
import time

from plain_runs import differs_from_eager, repeats_differ_from_eager, repeats_differ_over_hours
from programs import X, assert_found, assert_quiet, cases, explained, fit, regression_data, small_model
from stack import keras, np, tf


def _three_calls(function):
    for _ in range(3):
        function(X)


def coin_flip(faulty):
    @tf.function
    def augment(x):
        flip = random.random() < 0.5 if faulty else tf.random.uniform(()) < 0.5  # here
        return -x if flip else x

    # Enough calls that both sides of the coin show.
    for _ in range(30):
        augment(X)


def own_generator_in_a_layer(faulty):
    class Jitter(keras.layers.Layer):
        generator = np.random.default_rng(0)

        def call(self, x):
            return x + (float(self.generator.normal()) if faulty else tf.random.normal(()))  # here

    # The weights stay as they are, so only the jitter can move the loss from one epoch to the next.
    standing_still = keras.optimizers.SGD(0.0)  # tftrace: ignore[missing-gradient]
    return fit(small_model(Jitter()), optimizer=standing_still).history.history["loss"]


def mixup_in_a_pipeline(faulty):
    def mix(x, y):
        share = (
            np.random.beta(2, 2)
            if faulty
            else tf.numpy_function(lambda: np.float32(np.random.beta(2, 2)), [], tf.float32)
        )  # here
        return x * share, y

    return [x for x, _ in tf.data.Dataset.from_tensors(regression_data()).repeat(3).map(mix)]


def unseeded_local_generator(faulty):
    @tf.function
    def sample(x):
        generator = np.random.default_rng() if faulty else np.random.default_rng(3)  # here
        return x + generator.normal(size=3).astype("float32")

    _three_calls(sample)


def wall_clock_in_float32(faulty):
    _three_calls(tf.function(lambda x: x + time.time() if faulty else tf.timestamp()))  # here


def date_stamp(faulty):
    _three_calls(tf.function(lambda x: tf.constant(datetime.datetime.now().isoformat() if faulty else "fixed")))  # here


def counter_from_itertools(faulty):
    ids = itertools.count()

    @tf.function
    def tag(x):
        local = itertools.count()
        if faulty:
            return x + next(ids)  # here
        return x + next(local)

    _three_calls(tag)


def own_iterator_class(faulty):
    class Ramp:
        value = 0.0

        def __next__(self):
            self.value += 1
            return self.value

    ramp = Ramp()

    @tf.function
    def step(x):
        if faulty:
            return x * next(ramp)  # here
        return x * next(Ramp())

    _three_calls(step)


def generator_in_a_for_loop(faulty):
    batches = (float(n) for n in range(9)) if faulty else iter(tf.data.Dataset.range(9, output_type=tf.float32))

    def step(x):
        for batch in batches:  # here
            x *= batch
            break
        return x

    _three_calls(tf.function(step))


def replay_buffer_sample(faulty):
    class Buffer:
        rows = tuple(float(n) for n in range(50))

        def sample(self):
            return random.sample(self.rows, 3)  # here

    buffer = Buffer()
    learn = tf.function(lambda x, batch: x * (buffer.sample() if faulty else batch))
    for _ in range(3):
        learn(X, tf.constant(buffer.sample()))


def draw_in_a_tensor_loop_of_one_call(faulty):
    @tf.function
    def walk(x):
        for index in tf.range(5):
            x += tf.one_hot(index, 5) * (tf.random.uniform(()) if not faulty else np.random.rand())  # here
        return x

    return list(walk(tf.zeros(5)))


def draw_in_a_dataset_loop_of_one_call(faulty):
    @tf.function
    def epoch(data):
        total = tf.zeros(3)
        for x in data:
            total += x * (tf.random.uniform(()) if not faulty else np.random.rand())  # here
        return total

    return list(epoch(tf.data.Dataset.from_tensor_slices(tf.eye(3))))


def iterator_in_a_tensor_loop_of_one_call(faulty):
    offsets = iter([1.0, 2.0, 3.0])

    @tf.function
    def walk(x):
        for index in tf.range(3):
            if faulty:
                x += next(offsets)  # here
            else:
                x += tf.gather([1.0, 2.0, 3.0], index)
        return x

    walk(X)


def rare_exploration(faulty, calls=40):
    # The first draw below 0.03 is the 36th.
    chance = random.Random(0)
    act = tf.function(lambda x: -x if faulty and chance.random() < 0.03 else x)  # here
    for _ in range(calls):
        act(X)


test_frozen_value = cases(
    "frozen-value",
    {
        draw_in_a_tensor_loop_of_one_call: ["np.random.rand", "tf.range(5)"],
        draw_in_a_dataset_loop_of_one_call: ["np.random.rand", "for x in data"],
        iterator_in_a_tensor_loop_of_one_call: ["next(offsets)", "all passes"],
        rare_exploration: ["chance.random"],
        coin_flip: ["random.random"],
        own_generator_in_a_layer: ["self.generator.normal"],
        mixup_in_a_pipeline: ["np.random.beta"],
        unseeded_local_generator: ["default_rng"],
        wall_clock_in_float32: ["time.time"],
        date_stamp: ["now"],
        counter_from_itertools: ["next(ids)"],
        own_iterator_class: ["next("],
        generator_in_a_for_loop: ["batches"],
        replay_buffer_sample: ["random.sample"],
    },
    repeats_differ_from_eager,
    checked_by={
        wall_clock_in_float32: repeats_differ_over_hours,
        iterator_in_a_tensor_loop_of_one_call: differs_from_eager,
    },
)


def test_a_rare_draw_is_found_before_it_first_matters():
    assert not differs_from_eager(rare_exploration, True, 3)
    assert_found(explained(rare_exploration, True, 3), "frozen-value", "chance.random")


CALLS = 0


def global_counter(faulty):
    global CALLS
    CALLS, seen = 0, tf.Variable(0)

    @tf.function
    def step(x):
        global CALLS
        if faulty:
            CALLS += 1  # here
        seen.assign_add(1)
        return x

    _three_calls(step)
    return CALLS, seen


def history_of_losses(faulty):
    history = []

    @tf.function
    def step(x):
        loss = tf.reduce_sum(x)
        if faulty:
            history.append(loss)  # here
        else:
            tf.py_function(lambda value: history.append(float(value)), [loss], [])
        return loss

    _three_calls(step)
    return history


def state_carried_in_an_attribute(faulty):
    class Smoother:
        def __init__(self):
            self.average = tf.zeros(3) if faulty else tf.Variable(tf.zeros(3))

        @tf.function
        def update(self, x):
            if faulty:
                self.average = 0.9 * self.average + 0.1 * x  # here
            else:
                self.average.assign(0.9 * self.average + 0.1 * x)
            return self.average + 0

    smoother = Smoother()
    _three_calls(smoother.update)


def first_call_flag(faulty):
    class Normaliser:
        def __init__(self):
            self.ready, self.mean = not faulty, tf.Variable(0.0)

        @tf.function
        def __call__(self, x):
            if not self.ready:
                self.mean.assign(tf.reduce_mean(x))
                self.ready = True  # here
            return x - self.mean

    normalise = Normaliser()
    for shift in range(3):
        normalise(X + shift)


def counter_object_through_a_helper(faulty):
    counts = collections.Counter()

    def tally(counter, name):
        counter[name] += 1  # here

    @tf.function
    def step(x):
        tally(counts if faulty else collections.Counter(), "steps")
        return x

    _three_calls(step)
    return counts["steps"]


def array_accumulator(faulty):
    totals = np.zeros(2)

    @tf.function
    def step(x):
        target = totals if faulty else np.zeros(2)
        if faulty:
            totals[0] += x.shape[0]  # here
        return x + float(target[1])

    _three_calls(step)
    return totals


def metric_with_python_state(faulty):
    class Seen(keras.metrics.Mean):
        batches = 0

        def update_state(self, y, prediction, sample_weight=None):
            if faulty:
                self.batches += 1  # here
            super().update_state(prediction)

    seen = Seen()
    fit(small_model(), metrics=[seen])
    return seen.batches


def last_value_read_outside(faulty):
    class Probe:
        @tf.function
        def step(self, x):
            if faulty:
                self.last_total = tf.reduce_sum(x)  # here
            else:
                self.last_total.assign(tf.reduce_sum(x))
            return self.last_total + 0

    def report(probe):
        return probe.last_total

    probe = Probe()
    if not faulty:
        probe.last_total = tf.Variable(0.0)
    _three_calls(probe.step)
    return report(probe)


def counted_in_one_pass_over_a_dataset(faulty):
    sizes, total = [], tf.Variable(0)

    @tf.function
    def epoch(data):
        for batch in data:
            total.assign_add(tf.size(batch))
            if faulty:
                sizes.append(2)  # here

    epoch(tf.data.Dataset.range(6).batch(2))
    return sizes, total


def counter_on_the_class(faulty):
    class Counted:
        calls = 0 if faulty else tf.Variable(0)

        @tf.function
        def __call__(self, x):
            if faulty:
                type(self).calls += 1  # here
            else:
                self.calls.assign_add(1)
            return x

    _three_calls(Counted())
    return Counted.calls


def printed_into_a_file(faulty):
    journal = io.StringIO() if faulty else sys.stdout
    _three_calls(tf.function(lambda x: (print("step", file=journal), x)[1]))  # here
    return journal.getvalue() if faulty else None


def list_filled_by_map_fn(faulty):
    seen = []

    def double(item):
        if faulty:
            seen.append(1)  # here
        return item * 2

    _three_calls(tf.function(lambda x: tf.map_fn(double, x)))
    return seen


test_lost_side_effect = cases(
    "lost-side-effect",
    {
        counter_on_the_class: ["calls"],
        printed_into_a_file: ["journal"],
        list_filled_by_map_fn: ["seen"],
        global_counter: ["CALLS"],
        counted_in_one_pass_over_a_dataset: ["sizes"],
        history_of_losses: ["history"],
        state_carried_in_an_attribute: ["self.average"],
        first_call_flag: ["self.ready"],
        counter_object_through_a_helper: ["count"],
        array_accumulator: ["totals"],
        metric_with_python_state: ["self.batches"],
        last_value_read_outside: ["self.last_total"],
    },
    differs_from_eager,
)


def test_caches_scratch_lists_and_timing_prints_are_no_fault():
    class Encoder(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.tables, self.offset = {}, None

        def call(self, x):
            started, parts = time.perf_counter(), []
            if self.offset is None:
                self.offset = float(np.random.rand())
            if "ramp" not in self.tables:
                self.tables["ramp"] = np.arange(5, dtype="float32")
            for scale in (1.0, 2.0):
                parts.append(x * scale)
            self.latest_scores = tf.nn.softmax(x)
            print("took", time.perf_counter() - started)
            return tf.add_n(parts) * self.latest_scores + self.tables["ramp"] + self.offset

    assert_quiet(lambda: fit(small_model(Encoder())))


def test_a_function_called_once_loses_nothing():
    seen = []
    assert_quiet(lambda: tf.function(lambda x: (seen.append(1), x * np.random.rand())[1])(X), verdict="inconclusive")


def test_a_file_is_not_written_again(tmp_path):
    path = tmp_path / "steps.txt"

    def program(faulty):
        def step(x):
            with open(path, "a") as file:  # here
                file.write("step\n")
            return x

        path.write_text("")
        _three_calls(tf.function(step) if faulty else step)
        return path.read_text()

    assert_found(explained(program, True), "lost-side-effect", "open(path")
    assert path.read_text() == "step\n"
    assert differs_from_eager(program, True) and not differs_from_eager(program, False)


def test_scores_kept_for_a_look_after_an_eager_call_are_no_fault():
    class Attention(keras.layers.Layer):
        def call(self, x):
            self.kept_scores = tf.nn.softmax(x)
            return x * self.kept_scores

    def program():
        layer = Attention()
        model = fit(small_model(layer))
        model(regression_data()[0])
        assert layer.kept_scores.numpy().shape == (24, 5)

    assert_quiet(program)
