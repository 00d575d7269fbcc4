"""A TensorFlow or Keras whose private parts differ is refused before anything is patched."""

import sys

import pytest
from stack import keras

import tftrace
from tftrace._capture.recorder import patch_points
from tftrace._compat import keras as any_keras
from tftrace._compat import op_calls, verify


def assert_refused(message):
    before = patch_points()
    with pytest.raises(tftrace.UnsupportedError, match=message), tftrace.record():
        pass
    assert all(now is before[point] for point, now in patch_points().items())


@pytest.fixture
def uncached():
    verify._missing_words.cache_clear()
    yield
    verify._missing_words.cache_clear()


@pytest.mark.parametrize(
    ("module", "word"),
    [
        ("eager.polymorphic_function.atomic_function", "_bound_context"),
        ("eager.polymorphic_function.attributes", "_XlaMustCompile"),
        ("ops.script_ops", "eagerly_executed_grad"),
    ],
)
def test_a_renamed_attribute_string_or_function(module, word, monkeypatch, tmp_path, uncached):
    module, changed = sys.modules[f"tensorflow.python.{module}"], tmp_path / "changed.py"
    with open(module.__file__, encoding="utf-8") as source:
        changed.write_text(source.read().replace(word, f"{word}_v2"), encoding="utf-8")
    monkeypatch.setattr(module, "__file__", str(changed))
    assert_refused(f"no longer has {word}")


def test_a_build_without_source_is_accepted(monkeypatch, uncached):
    monkeypatch.setattr(sys.modules["tensorflow.python.ops.script_ops"], "__file__", "script_ops.pyc")
    with tftrace.record():
        pass


def test_moved_arguments_of_an_eager_op(monkeypatch):
    def quick_execute(op_name, num_outputs, inputs, attrs, ctx, name=None):
        return pywrap_tfe.TFE_Py_Execute(ctx._handle, op_name, ctx.device_name, inputs, attrs, num_outputs)  # noqa: F821

    monkeypatch.setattr(op_calls.execute, "quick_execute", quick_execute)
    assert_refused("TFE_Py_Execute takes its arguments in another order")


def test_a_keras_without_a_method_that_is_hooked(monkeypatch):
    for role, owner, method in list(any_keras.targets(keras.__name__)):
        if role == "add_weight":
            monkeypatch.delattr(owner, method)
    assert_refused("no known method for add_weight")
