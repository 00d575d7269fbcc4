"""Checks small programs against what their reports must say. The expected line ends in `# here`."""

import contextlib
import inspect
import linecache

import pytest
from stack import keras, loud, np, tf

import tftrace
from tftrace._state.source.syntax import statement_lines


def recorded(program, *args, **options):
    """The log of a program that may raise."""
    with contextlib.suppress(Exception), tftrace.record(**options) as log:
        program(*args)
    failures = [event.failure.message for event in log.events if type(event).__name__ == "Raised"]
    assert not any("tftrace failed" in message for message in failures), failures
    return log


def explained(program, *args, **options):
    return recorded(program, *args, **options).explain_divergence()


def _is_marked(place, mark):
    return any(mark in linecache.getline(place.file, line) for line in statement_lines(place.file, place.line))


def assert_found(report, kind, *words, confirmed=True, also=False):
    """The report has one finding, at the `# here` statement. With `also`, it names the `# also` one as related."""
    findings = loud(report)
    assert [finding.kind for finding in findings] == [kind], str(report)
    finding = findings[0]
    assert finding.location and _is_marked(finding.location, "# here"), str(report)
    if also:
        assert any(_is_marked(place, "# also") for place in finding.related), str(report)
    for word in words:
        assert word in f"{finding.subject} {finding.message}", str(report)
    assert "?" not in finding.message + finding.fix, str(report)
    assert finding.confirmed == confirmed, str(report)
    assert bool(finding.proof) == confirmed, str(report)
    assert report.diverged == (finding.severity == "divergence")


def assert_quiet(program, *args, verdict="agree"):
    """The program is correct. One that cannot be compared with eager must ask for the verdict "inconclusive"."""
    with tftrace.record() as log:
        program(*args)
    report = log.explain_divergence()
    assert not loud(report), str(report)
    assert report.verdict == verdict, str(report)
    return report


def unchecked(report):
    """As one text, without the line breaks of the report."""
    return " ".join(f"{gap.subject}: {gap.reason}" for gap in report.unchecked)


def cases(kind, table, misbehaves, confirmed=True, checked_by=None):
    """Three tests of each `program(faulty)` in the table, which lists the words that its finding must hold.

    tftrace must find the fault, and must agree with the corrected twin. Without tftrace, `misbehaves` must hold for
    the faulty program and not for the twin. It is a check from `plain_runs`; `checked_by` gives some programs another.
    """

    @pytest.mark.parametrize("case", ["faulty", "corrected", "without_tftrace"])
    @pytest.mark.parametrize("program", table, ids=lambda program: program.__name__)
    def test(program, case):
        if case == "faulty":
            also = "# also" in inspect.getsource(program)
            assert_found(explained(program, True), kind, *table[program], confirmed=confirmed, also=also)
        elif case == "corrected":
            assert_quiet(program, False)
        else:
            check = (checked_by or {}).get(program, misbehaves)
            assert check(program, True), "the faulty program behaves"
            assert not check(program, False), "the corrected program misbehaves"

    return test


def regression_data(rows=24, features=4, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, features)).astype("float32")
    return x, x[:, :1] - 0.5 * x[:, 1:2]


def small_model(*middle, features=4, seed=0):
    keras.utils.set_random_seed(seed)
    return keras.Sequential([keras.Input((features,)), keras.layers.Dense(5, "tanh"), *middle, keras.layers.Dense(1)])


def unbuilt_model_under_xla():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.mix = keras.layers.Dense(2)

        @tf.function(jit_compile=True)
        def call(self, x):
            return self.mix(x)  # here

    return Model()


def fit(model, loss="mse", optimizer="sgd", epochs=3, callbacks=(), **compile_options):
    model.compile(optimizer, loss, **compile_options)
    model.fit(*regression_data(), batch_size=8, epochs=epochs, shuffle=False, verbose=0, callbacks=list(callbacks))
    return model


def each_epoch(action):
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: action(epoch))


X = tf.constant([1.0, -2.0, 3.0])
