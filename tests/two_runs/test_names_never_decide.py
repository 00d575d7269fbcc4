"""The kinds that a pair gets stay the same under any names, and without the source."""

import importlib.util
import random
import string

import pytest
from stack import loud

import tftrace

# Each $word is a name that the program's author could have chosen differently.
PROGRAM = string.Template("""
from stack import keras, np, tf

$x = np.cos(np.arange(96, dtype="float32")).reshape(32, 3)
$y = np.sin(3 * $x[:, :2])


class $Gain(keras.layers.Layer):
    def __init__(self, $factor):
        super().__init__()
        self.$factor = $factor

    def call(self, $rows):
        return $rows * self.$factor


def $train(fault):
    keras.utils.set_random_seed(1)
    $rows = keras.Input((3,))
    $hidden = keras.layers.Dense(4, "tanh", name="$hidden", trainable=fault != "frozen")($rows)
    $hidden = $Gain(2.0 if fault == "layer" else 1.0)($hidden)
    $model = keras.Model($rows, [keras.layers.Dense(1, name=name)($hidden) for name in ("$left", "$right")])
    $optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
    $factor = 2.0 if fault == "scaled" else 1.0
    for $number in range(4):
        if fault == "reset" and $number == 2:
            for $slot in $optimizer.variables:
                if len($slot.shape):
                    $slot.assign($slot * 0)
        $rows = slice(8 * $number, 8 * $number + 8)
        with tf.GradientTape() as tape:
            $left, $right = $model($x[$rows] * $factor)
            $reduce = tf.reduce_sum if fault == "summed" else tf.reduce_mean
            $total = $reduce(tf.square($y[$rows, :1] - $left)) + tf.reduce_mean(tf.square($y[$rows, 1:] - $right))
        $slopes = tape.gradient($total, $model.trainable_weights)
        if fault == "clipped":
            $slopes = [tf.clip_by_norm($slot, 0.05) for $slot in $slopes]
        $optimizer.apply_gradients(zip($slopes, $model.trainable_weights))
        if fault == "shrunk" and $number == 2:
            $model.set_weights([$slot * 0.5 for $slot in $model.get_weights()])


run = $train
""")
WORDS = ["x", "y", "factor", "rows", "train", "hidden", "model", "left", "right", "optimizer", "number", "slot"]
WORDS += ["reduce", "total", "slopes"]
MISLEADING = ["zeros", "loss_weights", "rank", "clip", "decay", "shuffle", "seed", "penalty", "zeros_like", "accum"]
MISLEADING += ["learning_rate", "reduction", "from_logits", "constraint", "batch_size", "restore", "error", "info"]
KINDS = {
    "none": [],
    "frozen": ["variable-set"],
    "scaled": ["data-values"],
    "summed": ["loss-reduction"],
    "reset": ["optimizer-state"],
    "clipped": ["optimizer-config"],
    "shrunk": ["optimizer-config"],
}


def program_with(names, path):
    path.write_text(PROGRAM.substitute(names))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def names_for(seed):
    if seed is None:
        return {"Gain": "Gain", **{word: word for word in WORDS}}
    chance = random.Random(seed)
    names = dict(zip(WORDS, chance.sample(MISLEADING, len(WORDS))))
    return {"Gain": chance.choice(["Normalization", "Rescaling", "Sequential"]), **names}


def recorded(program, fault):
    with tftrace.record() as log:
        program.run(fault)
    return log


def without_source(log, path):
    log.save(path, omit=["source"], overwrite=True)
    return tftrace.load(path)


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
def test_kinds_hold_under_any_names_and_without_the_source(seed, tmp_path):
    # The reference keeps its plain names, so that every line of the candidate is one that only it has.
    reference = recorded(program_with(names_for(None), tmp_path / "reference.py"), "none")
    bare_reference = without_source(reference, tmp_path / "reference.log")
    program = program_with(names_for(seed), tmp_path / "candidate.py")
    for fault, kinds in KINDS.items():
        candidate = recorded(program, fault)
        bare = without_source(candidate, tmp_path / "candidate.log")
        report = candidate.explain_divergence(reference)
        assert [finding.kind for finding in loud(report)] == kinds, f"{fault}: {report}"
        assert report.verdict == ("diverge" if kinds else "agree")
        whole, cut = candidate.explain_divergence(reference, replay=False), bare.explain_divergence(bare_reference)
        assert [finding.kind for finding in loud(whole)] == [finding.kind for finding in loud(cut)]
        assert whole.verdict == cut.verdict == report.verdict


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_a_setting_of_a_layer_is_found_under_any_names(seed, tmp_path):
    # Both runs have the same names here, as a layer of another class is another layer.
    program = program_with(names_for(seed), tmp_path / "program.py")
    logs = [recorded(program, fault) for fault in ("layer", "none")]
    bare = [without_source(log, tmp_path / f"{at}.log") for at, log in enumerate(logs)]
    for own, other in (logs, bare):
        assert [finding.kind for finding in loud(own.explain_divergence(other, replay=False))] == ["layer-config"]
