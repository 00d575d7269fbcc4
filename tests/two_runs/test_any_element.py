"""`agree` covers every element of every input and output, and nothing but those."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from stack import np, tf

import tftrace

QUICK = settings(
    max_examples=80, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
DTYPES = ["float16", "float32", "float64", "int32", "int64", "uint8", "bool", "string"]
# One row. The large ones are images, and a sequence of scores.
SHAPES = st.lists(st.integers(1, 7), max_size=3).map(tuple) | st.sampled_from([(32, 32, 3), (224, 224, 3), (50, 1000)])


@st.composite
def arrays(draw, rows):
    shape, dtype = (rows, *draw(SHAPES)), draw(st.sampled_from(DTYPES))
    chance = np.random.default_rng(draw(st.integers(0, 99)))
    if dtype == "string":
        return chance.integers(0, 999, shape[:2]).astype("S").astype(object)
    if not dtype.startswith("float"):
        return chance.integers(0, {"bool": 2, "uint8": 256}.get(dtype, 2**30), shape).astype(dtype)
    scale = 10.0 ** draw(st.integers(-2, 2) if dtype == "float16" else st.integers(-12, 12))
    array = (scale * chance.normal(size=shape)).astype(dtype)
    if dtype != "float16" and draw(st.booleans()):
        # As a mask does to a score.
        array.reshape(rows, -1)[:, 0] = -1e9 * scale
    return array


def changed(array, place):
    """A float moves by more than its own size and than a typical one, and anything else by the least that it can."""
    new = array.copy()
    flat, at = new.reshape(-1), place % new.size
    if new.dtype.kind == "f":
        flat[at] += np.copysign(abs(flat[at]) + np.median(np.abs(flat)), flat[at])
    else:
        flat[at] = flat[at] + b"." if new.dtype == object else flat[at] ^ True
    return new


def served(inputs, outputs, order, batch):
    """A model that looks each row's outputs up, by the number that is its first input."""
    tables = [tf.constant(each) for each in outputs]
    model = tf.function(lambda numbers, *unused: [tf.gather(table, numbers) for table in tables], autograph=False)
    with tftrace.record() as log:
        for start in range(0, len(order), batch):
            rows = np.array(order[start : start + batch])
            model(tf.constant(rows), *(tf.constant(each[rows]) for each in inputs))
    return log


@st.composite
def tensors_of_a_model(draw):
    rows = draw(st.integers(2, 6))
    inputs, outputs = (draw(st.lists(arrays(rows), min_size=1, max_size=2)) for _ in range(2))
    return rows, inputs, outputs


@QUICK
@given(tensors_of_a_model(), st.data())
def test_one_changed_element_never_agrees(model, data):
    rows, inputs, outputs = model
    tensors = [*inputs, *outputs]
    which = data.draw(st.integers(0, len(tensors) - 1))
    tensors[which] = changed(tensors[which], data.draw(st.integers(0, 2**24)))
    reference = served(inputs, outputs, range(rows), rows)
    candidate = served(tensors[: len(inputs)], tensors[len(inputs) :], range(rows), data.draw(st.integers(1, rows)))
    for replay in (False, True):
        report = candidate.explain_divergence(reference, replay=replay)
        assert report.verdict != "agree", str(report)


@QUICK
@given(tensors_of_a_model(), st.data())
def test_one_model_agrees_with_itself_in_any_order_and_batching(model, data):
    rows, inputs, outputs = model
    candidate, reference = (
        served(inputs, outputs, data.draw(st.permutations(range(rows))), data.draw(st.integers(1, rows)))
        for _ in range(2)
    )
    report = candidate.explain_divergence(reference)
    assert report.verdict == "agree", str(report)
