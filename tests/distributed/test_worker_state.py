"""Python state that differs between workers. One process plays each worker in turn, so no cluster is needed."""

import json
from types import SimpleNamespace

import pytest
from mending import assert_mended
from stack import keras, loud, tf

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


def report_of(monkeypatch, program, replay=False):
    """The program takes the index of its worker."""
    logs = []
    for index in range(2):
        monkeypatch.setenv("TF_CONFIG", json.dumps({"task": {"type": "worker", "index": index}}))
        with tftrace.record() as log:
            program(index)
        if replay:
            log.explain_divergence()
        logs.append(log.events)
    return tftrace.Report(explain_workers(logs))


def drift(monkeypatch, name, *values_by_worker):
    report = report_of(monkeypatch, lambda index: train(name, values_by_worker[index]))
    return [finding for finding in report.findings if finding.kind == "replica-drift"]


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


def descend(start=1.0, rates=(0.1, 0.1, 0.1), scale=1.0, arguments=(1.0, 1.0, 1.0)):
    weight, optimizer = tf.Variable([start, 2.0], name="weight"), keras.optimizers.SGD(0.1)
    optimizer.build([weight])

    @tf.function
    def step(argument):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight**2)
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
        return loss * scale

    for rate, argument in zip(rates, arguments):
        optimizer.learning_rate.assign(rate)
        step(argument)


def test_each_fix_keeps_the_workers_together(monkeypatch):
    def finding_of(program):
        (finding,) = loud(report_of(monkeypatch, program))
        return finding

    alike = report_of(monkeypatch, lambda index: descend(), replay=True)
    assert_mended(finding_of(lambda index: descend(start=1.0 + index)), "Load or set the weights alike", alike)
    assert_mended(finding_of(lambda index: descend(scale=2.0 + index)), "If not: compute it", alike)

    by_step = report_of(monkeypatch, lambda index: descend(rates=[0.1 / (1 + step) for step in range(3)]), replay=True)
    finding = finding_of(lambda index: descend(rates=[0.1 / (1 + step * index) for step in range(3)]))
    assert_mended(finding, "Every worker must make the same update", by_step)

    as_tensors = report_of(
        monkeypatch, lambda index: descend(arguments=map(tf.constant, (1.0, 1.0, 1.0 + index))), replay=True
    )
    finding = finding_of(lambda index: descend(arguments=(1.0, 1.0, 1.0 + index)))
    assert_mended(finding, "with the same Python arguments", alike, as_tensors)
