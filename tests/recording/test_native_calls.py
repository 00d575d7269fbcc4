"""Recording calls no native code on a guess, and runs nothing that has an effect."""

import os
import signal
import sys
import time

import preprocessing
import pytest
from programs import X, recorded, unchecked
from stack import np, tf

import tftrace
from tftrace._capture.inference.lite_probe import Request, look_inside
from tftrace._child import Child, ChildDied, ChildTimedOut
from tftrace._log.disk import call_file
from tftrace._log.events import SavedCall

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")


def test_a_sample_of_the_preprocessing_sweep():
    names = ["StringLookup", "StaticHashTable, int64 to string", "StaticHashTable, int32 to float32"]
    ways, problem = preprocessing.outcome_of(names)
    assert not problem and "SavedModel" in ways


def table_of(keys, values):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), values[0])


def saved_values(log):
    (saved,) = [event for event in log.events if isinstance(event, SavedCall)]
    return call_file.read(log.path, saved)[0].values


def test_each_table_is_saved_with_the_types_of_its_own_lookups(tmp_path):
    by_word, by_number, counted = table_of(["a"], [1]), table_of([1], [0.5]), table_of(["a"], ["b"])
    inner = tf.function(lambda word: by_word.lookup(word))

    @tf.function
    def step(word):
        total = tf.cast(counted.size(), tf.float32)
        for _ in tf.range(2):
            if total > 0:
                total += by_number.lookup(inner(word))
        return total

    values = saved_values(recorded(step, tf.constant("a"), path=tmp_path / "log"))
    tables = [(value.keys.dtype, value.values.dtype) for value in values if isinstance(value, call_file.Table)]
    assert sorted(tables) == [("int32", "float32"), ("string", "int32")]
    assert values.count(call_file.Opaque(is_resource=True)) == 1


def test_a_table_past_the_memory_budget_is_not_copied(tmp_path):
    table = table_of(np.arange(20_000), np.arange(20_000))
    log = recorded(tf.function(lambda key: table.lookup(key)), np.int64(1), path=tmp_path / "log", memory_mb=4)
    assert [event.obstacle for event in log.events if isinstance(event, SavedCall)] == [
        "its lookup table did not fit memory_mb"
    ]


def test_a_dataset_is_not_asked_to_serialize_itself(tmp_path):
    total = tf.function(lambda data: data.reduce(0.0, tf.add))
    log = recorded(total, tf.data.Dataset.from_tensor_slices(X), path=tmp_path / "log")
    assert call_file.Opaque(is_resource=False) in saved_values(log)


def test_a_debugging_op_writes_its_file_once(tmp_path):
    @tf.function
    def serve(rows):
        return tf.raw_ops.DebugIdentity(input=rows * 2, tensor_name="rows:0", debug_urls=[f"file://{tmp_path}"])

    def dumps():
        return len([path for path in tmp_path.rglob("*DebugIdentity*") if path.is_file()])

    serve(X[None])
    plain = dumps()
    recorded(serve, X[None])
    assert dumps() == 2 * plain == 2


def lite_model(serve, spec):
    converter = tf.lite.TFLiteConverter.from_concrete_functions([tf.function(serve).get_concrete_function(spec)])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    return converter.convert()


def invoke(content, value):
    interpreter = tf.lite.Interpreter(model_content=content)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], value)
    interpreter.invoke()


def test_a_tflite_model_with_a_flex_op_is_not_opened_again():
    content = lite_model(lambda x: tf.linalg.det(x), tf.TensorSpec([1, 3, 3]))
    inside = look_inside(Request("tensorflow.lite.python.interpreter", content, [], [], 1, 8, 1 << 20))
    assert "Flex or custom op" in inside.obstacle


def test_a_tflite_model_that_kills_its_child_costs_only_its_layers(monkeypatch):
    content, call = lite_model(lambda x: x * 2, tf.TensorSpec([1, 3])), Child.call
    monkeypatch.setattr(Child, "call", lambda child, seconds, *_: call(child, seconds, os.abort))
    with tftrace.record() as log:
        invoke(content, np.ones((1, 3), "float32"))
    assert "the process that ran it again died" in unchecked(log.explain_divergence())


def test_a_tflite_model_of_scalars_is_passed_by():
    with tftrace.record() as log:
        invoke(lite_model(lambda x: x * 2, tf.TensorSpec([])), np.array(1, "float32"))
    assert not log.explain_divergence().unchecked


def test_a_child_answers_raises_dies_and_starts_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder and os.path.abspath(folder) for folder in sys.path if folder])
    (tmp_path / "tempfile.py").write_text("raise SystemExit('a file of the user was imported')")
    with Child() as child:
        first = child.call(60, os.getpid)
        assert child.call(60, print, "not an answer") is None
        assert child.call(60, os.getenv, "TF_FORCE_GPU_ALLOW_GROWTH") == "true"
        with pytest.raises(ValueError, match="invalid literal"):
            child.call(60, int, "x")
        with pytest.raises(ChildTimedOut):
            child.call(0.05, time.sleep, 60)
        last = child.call(60, os.getpid)
        with pytest.raises(ChildDied, match="last words"):
            child.call(60, sys.exit, "last words")
    for process in (first, last):
        with pytest.raises(ProcessLookupError):
            os.kill(process, signal.SIGCONT)
