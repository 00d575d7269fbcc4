import importlib.util
import os

import pytest
from generated import faults_in
from generator import generate
from stack import KERAS_3, keras, loud, np

import tftrace


def assert_recorded_and_quiet(model, x, y):
    model.compile(keras.optimizers.Adam(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    with tftrace.record() as log:
        model.fit(x, y, batch_size=4, epochs=2, verbose=0)
    report = log.explain_divergence(time_budget=600)
    assert [len(gradient.norms) for gradient in log.gradients] == [len(model.trainable_variables)] * 2
    assert not loud(report) and not report.unchecked, str(report)


def test_the_first_blocks_of_mobilenet_v2():
    """They have every kind of layer and connection that the later ones repeat."""
    keras.utils.set_random_seed(0)
    whole = keras.applications.MobileNetV2((32, 32, 3), 0.35, weights=None, include_top=False)
    features = keras.layers.GlobalAveragePooling2D()(whole.get_layer("block_2_add").output)
    model = keras.Model(whole.input, keras.layers.Dense(3)(features))
    assert_recorded_and_quiet(model, np.random.rand(4, 32, 32, 3).astype("float32"), np.arange(4) % 3)


@pytest.mark.skipif(KERAS_3 or not importlib.util.find_spec("transformers"), reason="needs transformers 4 and Keras 2")
def test_a_hugging_face_bert():
    os.environ["HF_HUB_OFFLINE"] = "1"
    import transformers

    keras.utils.set_random_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.TFBertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes))
    assert_recorded_and_quiet(model, {"input_ids": np.random.randint(1, 50, (4, 6))}, np.arange(4) % 2)


@pytest.mark.parametrize("seed", range(1000, 1016))
def test_a_sample_of_generated_programs(seed, tmp_path):
    program = generate(seed)
    assert faults_in(program, tmp_path) == [], program.source
