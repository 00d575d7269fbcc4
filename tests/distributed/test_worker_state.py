"""Python state that differs between workers. One process plays each worker in turn, so no cluster is needed."""

import json
from types import SimpleNamespace

import pytest
from stack import keras, tf

import tftrace
from tftrace._explain.workers import explain_workers

SETTINGS = {}
LONG = [0.0] * 20


def train(name, values):
    weight, optimizer = tf.Variable([1.0, 2.0], name="weight"), keras.optimizers.SGD(0.1)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight**2) + 0 * len(str(SETTINGS[name]))
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    for SETTINGS[name] in values:
        step()


def drift(monkeypatch, name, *values_by_worker):
    logs = []
    for index, values in enumerate(values_by_worker):
        monkeypatch.setenv("TF_CONFIG", json.dumps({"task": {"type": "worker", "index": index}}))
        with tftrace.record() as log:
            train(name, values)
        logs.append(log.events)
    return [finding for finding in explain_workers(logs).findings if finding.kind == "replica-drift"]


@pytest.mark.parametrize("name", ["drop_path_rate", "lora_rank", "task_weight", "direction", "scale"])
def test_no_name_hides_a_difference(monkeypatch, name):
    (finding,) = drift(monkeypatch, name, [4], [8])
    assert (finding.severity, finding.confirmed) == ("warning", True)
    assert name in finding.subject


@pytest.mark.parametrize("values", [(0, 1), (True, False), ("/logs/worker_0/a0", "/logs/worker_1/a0")])
def test_a_value_that_names_the_worker_is_a_note(monkeypatch, values):
    (finding,) = drift(monkeypatch, "anything", *([value] for value in values))
    assert finding.severity == "note"


@pytest.mark.parametrize(
    ("chief", "other", "step"), [([LONG], [[*LONG[:-1], 1.0]], 0), ([LONG] * 2, [LONG, [*LONG[:-1], 1.0]], 1)]
)
def test_a_difference_beyond_the_description_is_seen(monkeypatch, chief, other, step):
    (finding,) = drift(monkeypatch, "table", chief, other)
    assert (finding.severity, finding.step) == ("warning", step)
    assert "other contents" in finding.message


def test_equal_values_and_objects_at_other_addresses_are_no_drift(monkeypatch):
    assert not drift(monkeypatch, "same", [SimpleNamespace(sizes=list(LONG))], [SimpleNamespace(sizes=list(LONG))])
    assert not drift(monkeypatch, "handles", [[object()]], [[object()]])


def test_idle_workers_leave_nothing_to_judge():
    assert explain_workers([[], []]).has_nothing_to_judge
