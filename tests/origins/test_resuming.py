"""The ways to save against what each can leave out. Whether a resume is faithful is also read off its weights."""

import functools
from typing import Callable, NamedTuple

import pytest
from mending import assert_mended
from stack import KERAS_3, keras, loud, np, tf

import tftrace

X = np.random.default_rng(0).normal(size=(28, 4)).astype("float32")
Y = X[:, :1] * X[:, 1:2]
# Two runs that draw a few of these have none in common.
MANY = np.random.default_rng(1).normal(size=(5000, 4)).astype("float32")
# Steps 14 and 21 are on no schedule of samples.
EPOCHS, STEPS = 3, 14
SLOTS, COUNT, RATE = "the optimizer's slots", "the step count", "the learning rate"
WEIGHTS, STREAMS, PLACE = "the weights", "the random streams", "the place in the data"


class Job:
    """A training with one more thing that a resume can lose."""

    def __init__(self, folder, feature=None, rows=28):
        self.folder, self.feature, self.rows = folder, feature, rows

    def model(self, seed=0, optimizer=True):
        keras.utils.set_random_seed(seed)
        middle = [keras.layers.Dropout(0.3, seed=1)] if self.feature == STREAMS else []
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(5, "tanh"), *middle, keras.layers.Dense(1)])
        return self.compiled(model) if optimizer else model

    def compiled(self, model):
        model.compile(keras.optimizers.Adam(0.01), "mse")
        return model

    def fit(self, model, first, last, *callbacks):
        if self.feature == RATE:
            halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / (2 if epoch == 1 else 1))
            callbacks = halve, *callbacks
        data = tf.data.Dataset.from_tensor_slices((X[: self.rows], Y[: self.rows]))
        data = (data.shuffle(28, seed=3) if self.feature == PLACE else data).batch(4)
        model.fit(data, initial_epoch=first, epochs=last, callbacks=list(callbacks), shuffle=False, verbose=0)
        return model

    def until_stopped(self, *callbacks):
        return self.fit(self.model(), 0, 2, *callbacks)

    def go_on(self, model):
        return self.fit(model, 2, EPOCHS)


def built(model):
    model.optimizer.build(model.trainable_variables)
    return model


# Each way trains for two epochs and saves, yields, and then restores and goes on.


def keras_file(job):
    job.until_stopped(keras.callbacks.ModelCheckpoint(f"{job.folder}/model.keras"))
    yield
    yield job.go_on(keras.models.load_model(f"{job.folder}/model.keras"))


def keras_file_compiled_again(job):
    job.until_stopped().save(f"{job.folder}/model.keras")
    yield
    yield job.go_on(job.compiled(keras.models.load_model(f"{job.folder}/model.keras")))


def weights_file(job):
    job.until_stopped().save_weights(f"{job.folder}/model.weights.h5")
    yield
    model = job.model(seed=9, optimizer=False)
    model.load_weights(f"{job.folder}/model.weights.h5")
    yield job.go_on(job.compiled(model))


def checkpoint(job):
    model = job.until_stopped()
    path = tf.train.Checkpoint(variables=model.variables, optimizer=model.optimizer).save(f"{job.folder}/all")
    yield
    model = built(job.model(seed=9))
    model.evaluate(X, Y, verbose=0)
    tf.train.Checkpoint(variables=model.variables, optimizer=model.optimizer).restore(path).expect_partial()
    yield job.go_on(model)


def checkpoint_of_one_layer(job):
    model = job.until_stopped()
    path = tf.train.Checkpoint(first=model.layers[0]).save(f"{job.folder}/part")
    yield
    model = built(job.model(seed=9))
    tf.train.Checkpoint(first=model.layers[0]).restore(path).expect_partial()
    yield job.go_on(model)


class Dies(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if (self.epoch, batch) == (2, 2):
            raise InterruptedError


def backup_and_restore(job):
    with pytest.raises(InterruptedError):
        job.fit(job.model(), 0, EPOCHS, keras.callbacks.BackupAndRestore(f"{job.folder}/backup"), Dies())
    yield
    yield job.fit(job.model(seed=9), 0, EPOCHS, keras.callbacks.BackupAndRestore(f"{job.folder}/backup"))


NEW_OPTIMIZER = {
    None: {SLOTS, COUNT},
    RATE: {SLOTS, COUNT, RATE},
    STREAMS: {SLOTS, COUNT, STREAMS},
    PLACE: {SLOTS, COUNT, PLACE},
}
WHOLE_MODEL = {None: set(), RATE: set(), STREAMS: {STREAMS}, PLACE: {PLACE}}
LOST = {
    keras_file: WHOLE_MODEL,
    keras_file_compiled_again: {None: NEW_OPTIMIZER[None]},
    weights_file: NEW_OPTIMIZER,
    # Keras 2 draws inside an op.
    checkpoint: {**WHOLE_MODEL, STREAMS: set() if KERAS_3 else {STREAMS}},
    checkpoint_of_one_layer: {None: {WEIGHTS, SLOTS, COUNT}},
    backup_and_restore: WHOLE_MODEL,
}


class Mending(NamedTuple):
    """The way of `LOST` that is another one with its fix applied. Its own case shows that it loses nothing."""

    way: Callable
    quote: str


MENDINGS = {
    (keras_file_compiled_again, None): Mending(keras_file, quote="compiling again makes a new one"),
    (weights_file, None): Mending(checkpoint, quote="a tf.train.Checkpoint that names it once it is built"),
    (checkpoint_of_one_layer, None): Mending(checkpoint, quote="Save all the weights at this step"),
    (weights_file, RATE): Mending(keras_file, quote="Save the rate with the optimizer"),
}
if KERAS_3:
    MENDINGS[keras_file, STREAMS] = Mending(checkpoint, quote="Checkpoint(variables=model.variables)")
_uninterrupted = {}


def uninterrupted(feature):
    if feature not in _uninterrupted:
        job = Job(None, feature)
        with tftrace.record() as log:
            weights = job.fit(job.model(), 0, EPOCHS).get_weights()
        _uninterrupted[feature] = log, weights
    return _uninterrupted[feature]


def check(report, lost, step=STEPS):
    print(report)
    if not lost:
        assert report.verdict == "agree" and not loud(report)
        return None
    (finding,) = loud(report)
    assert (finding.kind, finding.step) == ("resume", step)
    assert {noun for noun in (SLOTS, COUNT, RATE, WEIGHTS, STREAMS, PLACE) if noun in finding.message} == lost
    return finding


@pytest.mark.parametrize(("way", "feature"), [(way, feature) for way in LOST for feature in LOST[way]])
def test_a_faithful_resume_agrees_and_each_loss_is_named(way, feature, tmp_path):
    lost, (reference, weights) = LOST[way][feature], uninterrupted(feature)
    halves = way(Job(tmp_path, feature))
    with tftrace.record() as log:
        next(halves)
        with log.section("after the restart"):
            model = next(halves)
    assert all(map(np.array_equal, model.get_weights(), weights)) == (not lost)
    # The section stands for the log of a second process.
    for resumed in (log, log["after the restart"]):
        check(resumed.explain_divergence(reference, replay=False), lost)
        finding = check(resumed.explain_divergence(reference), lost)
        if finding:
            assert finding.confirmed and "put into" in finding.proof
            assert any(word in finding.location.source for word in ("load_", "restore(", "BackupAndRestore"))
    if (way, feature) in MENDINGS:
        mending = MENDINGS[way, feature]
        assert mending.quote in finding.fix and not LOST[mending.way][feature]


@pytest.mark.parametrize("feature", [RATE, STREAMS])
def test_a_resume_at_a_step_that_both_runs_kept_whole(feature, tmp_path):
    job = Job(tmp_path, feature, rows=16)
    with tftrace.record() as reference:
        job.fit(job.model(), 0, EPOCHS)
    with tftrace.record() as log:
        list(weights_file(job))
    check(log.explain_divergence(reference), NEW_OPTIMIZER[feature], step=8)


def report_of(reference, program, *arguments):
    with tftrace.record() as log:
        program(*arguments)
    return log.explain_divergence(reference)


def test_what_a_callback_had_counted_is_a_probable_loss(tmp_path):
    def plateau():
        return keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=10)

    def go_on(sets_counts):
        counter = plateau()
        setter = keras.callbacks.LambdaCallback(on_train_begin=lambda _: vars(counter).update(counts))
        job.fit(keras.models.load_model(f"{tmp_path}/model.keras"), 2, 4, counter, *[setter] * sets_counts)

    job, first = Job(tmp_path), plateau()
    with tftrace.record() as reference:
        job.fit(job.model(), 0, 4, plateau())
    job.until_stopped(first).save(f"{tmp_path}/model.keras")
    counts = {"best": first.best, "wait": first.wait}
    (finding,) = loud(report_of(reference, go_on, False))
    assert (finding.kind, finding.subject, finding.confirmed) == ("resume", "what a callback remembers", False)
    assert_mended(finding, "Set them in on_train_begin of a later callback", report_of(reference, go_on, True))


def test_a_fit_that_loses_its_place_in_the_data(tmp_path):
    def fit(model, first, last):
        for epoch in range(first, last):
            data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(28, seed=epoch).batch(4)
            model.fit(data, initial_epoch=epoch, epochs=epoch + 1, shuffle=False, verbose=0)
        return model

    job, path = Job(tmp_path, PLACE), f"{tmp_path}/model.keras"
    finding = check(report_of(uninterrupted(PLACE)[0], lambda: list(keras_file(job))), {PLACE})
    with tftrace.record() as reference:
        fit(job.model(), 0, EPOCHS)
    fit(job.model(), 0, 2).save(path)
    mended = report_of(reference, lambda: fit(keras.models.load_model(path), 2, EPOCHS))
    assert_mended(finding, "Call fit once for each epoch", mended)


def test_either_run_may_be_the_resumed_one(tmp_path):
    halves = weights_file(Job(tmp_path))
    next(halves)
    with tftrace.record() as log:
        next(halves)
    finding = check(uninterrupted(None)[0].explain_divergence(log), {SLOTS, COUNT})
    assert finding.message.startswith("The reference resumes")


def test_a_model_that_was_merely_trained_before_the_block_is_no_resume():
    job = Job(None)
    with tftrace.record():
        model = job.until_stopped()
    with tftrace.record() as log:
        job.fit(model, 0, EPOCHS)
    assert log.explain_divergence(uninterrupted(None)[0], replay=False).findings[0].kind == "initial-weights"


def loop(first, last, wrap, restore=None, names=("model", "optimizer", "noise")):
    keras.utils.set_random_seed(first)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    parts = {"model": model, "optimizer": keras.optimizers.Adam(0.01), "noise": tf.random.Generator.from_seed(1)}
    parts["optimizer"].build(model.trainable_variables)
    state = tf.train.Checkpoint(**{name: parts[name] for name in names})
    state.restore(restore).expect_partial()

    @wrap
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x + parts["noise"].normal(x.shape)) - y))
        parts["optimizer"].apply_gradients(
            zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        )

    for index in range(first, last):
        step(*(array[index % 7 * 4 :][:4] for array in (X, Y)))
    return state


@pytest.mark.parametrize("wrap", [tf.function, lambda step: step], ids=["graph", "eager"])
@pytest.mark.parametrize(("without", "lost"), [("", set()), ("optimizer", {SLOTS, COUNT}), ("noise", {STREAMS})])
def test_a_loop_is_aligned_at_a_step_that_the_other_run_never_sampled(wrap, without, lost, tmp_path):
    with tftrace.record() as reference:
        loop(0, 22, wrap)
    path = loop(0, 19, wrap).save(f"{tmp_path}/loop")
    with tftrace.record() as log:
        loop(19, 22, wrap, path, {"model", "optimizer", "noise"} - {without})
    check(log.explain_divergence(reference), lost, step=19)


class Steps:
    """A loop with one thing that a resume loses, unless `way` names a way out of the fix for it."""

    STOP, END = 4, 8

    def __init__(self, way):
        self.way = way
        keras.utils.set_random_seed(0)
        self.model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        self.optimizer = keras.optimizers.SGD(0.1)
        self.optimizer.build(self.model.trainable_variables)
        self.parts = {"model": self.model, "optimizer": self.optimizer}

    def batch(self, index):
        return X[index % 7 * 4 :][:4], Y[index % 7 * 4 :][:4]

    def noise(self):
        return 0.0

    def save(self, folder):
        return tf.train.Checkpoint(**self.parts).save(f"{folder}/steps")

    def restore(self, path):
        tf.train.Checkpoint(**self.parts).restore(path).expect_partial()

    def run(self, first, last):
        for index in range(first, last):
            x, y = self.batch(index)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self.model(x) + self.noise() - y))
            weights = self.model.trainable_variables
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return self

    @classmethod
    def report(cls, folder, way=None):
        def go_on():
            resumed = cls(way)
            resumed.restore(path)
            resumed.run(cls.STOP, cls.END)

        with tftrace.record() as reference:
            cls(way).run(0, cls.END)
        path = cls(way).run(0, cls.STOP).save(folder)
        return report_of(reference, go_on)


class ShuffledSteps(Steps):
    def __init__(self, way):
        super().__init__(way)
        self.iterator = iter(tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(28, seed=3).batch(4).repeat())
        if way == "iterator":
            self.parts["iterator"] = self.iterator

    def batch(self, index):
        if self.way == "number":
            rows = np.random.default_rng(index // 7).permutation(28)[index % 7 * 4 :][:4]
            return X[rows], Y[rows]
        return next(self.iterator)


def test_a_loop_that_loses_its_place_in_the_data(tmp_path):
    finding = check(ShuffledSteps.report(tmp_path), {PLACE}, Steps.STOP)
    mended = (ShuffledSteps.report(tmp_path, way) for way in ("iterator", "number"))
    assert_mended(finding, "Name the dataset's iterator", *mended)


class NoisySteps(Steps):
    def __init__(self, way):
        super().__init__(way)
        if way == "generator":
            self.parts["noise"] = tf.random.Generator.from_seed(1)

    def noise(self):
        return self.parts.get("noise", tf.random).normal([4, 1])


def test_a_stream_inside_an_op(tmp_path):
    finding = check(NoisySteps.report(tmp_path), {STREAMS}, Steps.STOP)
    assert_mended(finding, "Draw from a tf.random.Generator", NoisySteps.report(tmp_path, "generator"))


class AugmentedSteps(Steps):
    def __init__(self, way):
        super().__init__(way)
        self.source = np.random.default_rng(0)

    def run(self, first, last):
        weights = self.model.trainable_variables
        for index in range(first, last):
            # Its epochs have four steps.
            if self.way == "seed" and index % 4 == 0:
                self.source = np.random.default_rng(index // 4)
            rows, y = self.batch(index)
            x = rows + self.source.normal(size=(4, 4)).astype("float32")
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self.model(x) - y))
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return self

    def save(self, folder):
        return super().save(folder), self.source.bit_generator.state

    def restore(self, saved):
        super().restore(saved[0])
        if self.way == "state":
            self.source.bit_generator.state = saved[1]


def test_a_generator_of_numpy(tmp_path):
    finding = check(AugmentedSteps.report(tmp_path), {STREAMS}, Steps.STOP)
    mended = (AugmentedSteps.report(tmp_path, way) for way in ("state", "seed"))
    assert_mended(finding, "Save each generator's state", *mended)


def draw_rows(source):
    rows = source.choice(len(MANY), 4)
    return MANY[rows], MANY[rows, :1]


def batches_from(source):
    def next_batch():
        rows = source.choice(len(MANY), 4)
        return MANY[rows], MANY[rows, :1]

    return next_batch


class Sampler:
    def __init__(self, source):
        self.source = source

    def __call__(self):
        rows = self.source.choice(len(MANY), 4)
        return MANY[rows], MANY[rows, :1]


class DrawnSteps(Steps):
    """Draws its rows in a helper. A restore seeds the generator anew, unless `way` is "state"."""

    def __init__(self, way):
        super().__init__(way)
        self.source = np.random.default_rng(0)
        self.next_batch = batches_from(self.source)
        self.sampler, self.bound = Sampler(self.source), functools.partial(draw_rows, self.source)
        self.drawing = lambda: draw_rows(self.source)

    def by_closure(self, index):
        return self.next_batch()

    def by_object(self, index):
        return self.sampler()

    def by_partial(self, index):
        return self.bound()

    def by_lambda(self, index):
        return self.drawing()

    def by_argument(self, index):
        return draw_rows(self.source)

    def by_attribute(self, index):
        rows = self.source.choice(len(MANY), 4)
        return MANY[rows], MANY[rows, :1]

    def save(self, folder):
        return super().save(folder), self.source.bit_generator.state

    def restore(self, saved):
        super().restore(saved[0])
        self.source.bit_generator.state = saved[1] if self.way == "state" else np.random.PCG64(1).state


@pytest.mark.parametrize("helper", ["closure", "object", "partial", "lambda", "argument", "attribute"])
def test_a_generator_that_draws_the_rows_in_a_helper(helper, tmp_path):
    steps = type("Drawn", (DrawnSteps,), {"batch": getattr(DrawnSteps, f"by_{helper}")})
    finding = check(steps.report(tmp_path), {STREAMS}, Steps.STOP)
    assert any("source.choice" in line.source for line in finding.related)
    assert_mended(finding, "Save each generator's state", steps.report(tmp_path, "state"))


class SlowingSteps(Steps):
    def run(self, first, last):
        for index in range(first, last):
            if index == 2:
                self.optimizer.learning_rate.assign(0.05)
            super().run(index, index + 1)
        return self

    def restore(self, path):
        super().restore(path)
        self.optimizer.learning_rate.assign(0.05 if self.way else 0.1)


def test_a_rate_that_is_set_to_its_first_value_after_the_restore(tmp_path):
    finding = check(SlowingSteps.report(tmp_path), {RATE}, Steps.STOP)
    assert_mended(finding, "assign it to optimizer.learning_rate", SlowingSteps.report(tmp_path, "assign"))


class Stack(keras.Model):
    def __init__(self, raw):
        super().__init__()
        self.blocks, self.out = [keras.layers.Dense(4) for _ in range(2)], keras.layers.Dense(1)
        self.gain = tf.Variable(2.0, name="gain") if raw else self.add_weight(name="gain", shape=(), initializer="ones")

    def call(self, rows):
        for block in self.blocks:
            rows = block(rows)
        return self.out(rows) * self.gain


def by_checkpoint(model, other, path):
    tf.train.Checkpoint(model=other).restore(tf.train.Checkpoint(model=model).save(path)).expect_partial()


def by_checkpoint_of_weights(model, other, path):
    tf.train.Checkpoint(weights=other.weights).restore(tf.train.Checkpoint(weights=model.weights).save(path))


def by_weights_file(model, other, path):
    model.save_weights(f"{path}.weights.h5")
    other.load_weights(f"{path}.weights.h5")


def report_on_a_save(copy, folder, raw=False):
    """Also checks that it gets a warning exactly if it loses trained variables."""
    with tftrace.record() as log:
        model, other = Stack(raw), Stack(raw)
        other(X)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(X))
        variables = [model.out.bias, model.gain]
        for variable, gradient in zip(variables, tape.gradient(loss, variables)):
            variable.assign_sub(gradient)
        copy(model, other, f"{folder}/stack")
    report = log.explain_divergence(replay=False)
    warned = [each for each in report.findings if each.kind == "resume"]
    assert bool(warned) == (not np.array_equal(model(X), other(X)))
    assert all(each.severity == "warning" and "save" in each.location.source for each in warned)
    return report


def test_a_save_that_loses_trained_variables(tmp_path):
    checkpoint, raw = report_on_a_save(by_checkpoint, tmp_path), report_on_a_save(by_weights_file, tmp_path, raw=True)
    of_weights, by_file = (report_on_a_save(copy, tmp_path) for copy in (by_checkpoint_of_weights, by_weights_file))
    # Keras 2 loses nothing.
    if KERAS_3:
        assert_mended(loud(checkpoint)[0], "Use save_weights and load_weights", by_file, of_weights)
        assert_mended(loud(raw)[0], "with self.add_weight", by_file)
