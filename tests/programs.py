"""Checks small programs against what their reports must say. The expected line ends in `# here`."""

import contextlib
import linecache

import pytest
from stack import keras, loud, np, tf

import tftrace
from tftrace._state.syntax import statement_lines


def explained(program, *args, **options):
    with contextlib.suppress(Exception), tftrace.record(**options) as log:
        program(*args)
    failures = [event.failure.message for event in log.events if type(event).__name__ == "Raised"]
    assert not any("tftrace failed" in message for message in failures), failures
    return log.explain_divergence()


def assert_found(report, kind, *words, confirmed=True):
    findings = loud(report)
    assert [finding.kind for finding in findings] == [kind], str(report)
    finding = findings[0]
    places = (finding.location, *finding.related)
    lines = [linecache.getline(at.file, line) for at in places for line in statement_lines(at.file, at.line)]
    assert any("# here" in line for line in lines), str(report)
    for word in words:
        assert word in f"{finding.subject} {finding.message}", str(report)
    assert "?" not in finding.message + finding.fix, str(report)
    assert finding.confirmed == confirmed, str(report)
    assert report.diverged == (finding.severity == "divergence")


def assert_quiet(program, *args):
    with tftrace.record() as log:
        program(*args)
    report = log.explain_divergence()
    assert not loud(report), str(report)
    return report


def cases(kind, table, confirmed=True):
    """A test of each `program(faulty)` in the table, and one of its corrected twin."""

    @pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "corrected"])
    @pytest.mark.parametrize("program", table, ids=lambda program: program.__name__)
    def test(program, faulty):
        if faulty:
            assert_found(explained(program, True), kind, *table[program], confirmed=confirmed)
        else:
            assert_quiet(program, False)

    return test


def regression_data(rows=24, features=4, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, features)).astype("float32")
    return x, x[:, :1] - 0.5 * x[:, 1:2]


def small_model(*middle, features=4, seed=0):
    keras.utils.set_random_seed(seed)
    return keras.Sequential([keras.Input((features,)), keras.layers.Dense(5, "tanh"), *middle, keras.layers.Dense(1)])


def fit(model, loss="mse", optimizer="sgd", epochs=3, callbacks=(), **compile_options):
    model.compile(optimizer, loss, **compile_options)
    model.fit(*regression_data(), batch_size=8, epochs=epochs, shuffle=False, verbose=0, callbacks=list(callbacks))
    return model


def each_epoch(action):
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: action(epoch))


X = tf.constant([1.0, -2.0, 3.0])
