import types

import pytest
from programs import X
from stack import loud, tf

import tftrace


@pytest.mark.parametrize("changes", [True, False])
def test_a_helper_that_raises_does_not_cost_its_caller_a_guard(changes):
    settings = types.SimpleNamespace(gain=2.0)

    def from_file():
        raise FileNotFoundError

    def defaults():
        return settings

    @tf.function(autograph=False)
    def scaled(x):
        try:
            return x * from_file().gain
        except FileNotFoundError:
            return x * defaults().gain

    with tftrace.record() as log:
        scaled(X)
        settings.gain = 3.0 if changes else 2.0
        scaled(X)
    assert [finding.kind for finding in loud(log.explain_divergence())] == ["stale-state"] * changes


def test_a_watched_function_that_raises_gives_its_locals():
    def failing(x):
        doubled = x * 2
        raise ValueError(doubled)

    with tftrace.record(watch=[failing]) as log, pytest.raises(ValueError):
        failing(X)
    assert log.values("failing.doubled")[0].tolist() == [2.0, -4.0, 6.0]
