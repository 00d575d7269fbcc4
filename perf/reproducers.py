"""Plants a fault deep in ResNet50, explains it and cuts it down to a script, both within the default time budget.

python perf/reproducers.py [FAULT ...]
"""

import ast
import sys
import tempfile
import time
from pathlib import Path

import models
from models import keras, np, tf

import tftrace

MOST_OPS = 10
# For each fault: the kind that it must be reported as, whether XLA compiles the step, and what a layer then does.
FAULTS = {
    "rewrite": ("graph-rewrite", False, lambda x: (x + 1e8) - 1e8),
    "xla": ("xla", True, lambda x: x + 0 * tf.gather(x, tf.shape(x)[0] + tf.cast(tf.reduce_min(x), "int32"))),
    "nan": ("non-finite", False, lambda x: x + tf.math.log(x - 1)),
    "nan_gradient": ("non-finite", False, lambda x: tf.sqrt(x * x * x)),
}


def planted(fault):
    keras.utils.set_random_seed(0)
    model, batch = models.resnet50()
    layer = model.layers[1].get_layer("conv4_block2_1_relu")
    call = layer.call
    layer.call = lambda inputs: fault(call(inputs))
    return model, batch


def check(name):
    kind, xla, fault = FAULTS[name]
    model, (x, y) = planted(fault)
    model.compile("sgd", models.loss(), jit_compile=xla)
    with tftrace.record(strict=True) as log:
        model.fit(np.concatenate([x, x]), np.tile(y, 2), batch_size=len(x), verbose=0)
    started = time.perf_counter()
    report = log.explain_divergence()
    explained = time.perf_counter()
    finding = next((finding for finding in report.findings if finding.kind == kind), None)
    if finding is None:
        print(f"{name}: not found\n{report}")
        return False
    with tempfile.TemporaryDirectory() as folder:
        log.save_reproducer(finding, Path(folder, "bug.py"))
        text = Path(folder, "bug.py").read_text()
    compute = next(node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef))
    print(
        f"{name}: from {max(trace.ops for trace in log.traces):,} ops to {len(compute.body)}, in "
        f"{len(text.splitlines())} lines; {explained - started:.0f} s to explain, "
        f"{time.perf_counter() - explained:.0f} s to cut down\n{text}",
        flush=True,
    )
    return len(compute.body) <= MOST_OPS


if __name__ == "__main__":
    results = [check(name) for name in sys.argv[1:] or FAULTS]
    sys.exit(0 if all(results) else 1)
