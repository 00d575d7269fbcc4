"""Events and findings made by hand, so that views can be tested without TensorFlow."""

import dataclasses

import msgspec
import numpy as np

from tftrace._explain.explanation import Explanation, Gap, Headlines
from tftrace._explain.finding import Finding
from tftrace._log import events as e

LINE = e.Location("train.py", 14, "train_step", 'if step < config["warmup"]:  # ramp up')
FINDING = Finding(
    kind="stale-state",
    severity="divergence",
    subject='config["warmup"]',
    message='train_step read config["warmup"] as 10 while tracing. It became 0 at step 3, and the graph kept 10.',
    fix="hold it in a tf.Variable.",
    location=LINE,
    related=(e.Location("train.py", 31, "main", 'config["warmup"] = 0'),),
    confirmed=True,
    step=3,
    numbers=(("loss", "eager 1.5", "graph 1.7"), ("gradient of bias", "eager -0.069", "graph -0.145")),
)


def finding(**changes):
    return dataclasses.replace(FINDING, **changes)


def verdict(*findings, gaps=()):
    unchecked = tuple(Gap(*gap) for gap in gaps)
    headline = "Graph and eager diverge in train_step."
    return Explanation(
        findings, unchecked, Headlines("graph and eager agree", headline, headline), "Checked 1 function."
    )


def training(steps=6, names=("dense/kernel", "dense/bias"), scale=1.0, watched="mask"):
    """A run with one retrace, one state change, a missing gradient and a watched value."""
    read = e.StateAccess('config["warmup"]', "10", LINE)
    sources = (*(e.Source(name, (2,), "float32") for name in names), e.Source("unused", (), "float32", missing=True))
    site = e.GradientSite(1, sources, e.Location("train.py", 17), in_graph=True)
    optimizer = e.OptimizerInfo(1, "Adam", {}, tuple(names))
    first = e.Trace(1, "train_step", 1, e.Location("train.py", 11), inputs={"x": "float32[32, 8]", "y": "int32[]"})
    first = msgspec.structs.replace(first, reads=(read,), seconds=0.25, ops=40, outputs="float32[]")
    change = e.SignatureChange("x", "shape", "float32[32, 8]", "float32[7, 8]")
    inputs = {**first.inputs, "x": change.after}
    second = msgspec.structs.replace(first, id=2, closest=1, changes=(change,), inputs=inputs)
    events = [e.Started({"tensorflow": "2.22.0"})]
    for step in range(steps):
        norms = scale * np.arange(1, len(names) + 1) / (step + 1)
        array = np.array([step, step + 2.0])
        happened = {0: [first], 3: [e.StateChange(1, read, "0")], steps - 1: [second]}.get(step, [])
        happened += [
            e.Gradient(site, scale * 8 / (step + 1), (), norms.tobytes(), {names[0]: array} if step < 2 else None),
            e.Value(watched, e.Summary((2,), "float64", step, step + 2.0, step + 1.0), array),
            e.Update(optimizer, step, 0.5),
            e.Call("train_step", 2 if step == steps - 1 else 1, seconds=0.5),
        ]
        for event in happened:
            event.order, event.step, event.time, event.thread = len(events), step, 1e9 + step + 1, 2**47
            events.append(event)
    events[0].time = 1e9
    return events
