import json
import math
import re
import typing

import msgspec
import numpy as np
import pytest
from every_event import every_event

from tftrace import LogError
from tftrace._log import causes
from tftrace._log.disk import codec, privacy, reader, writer
from tftrace._log.disk.privacy import Redactor
from tftrace._log.events import (
    Call,
    Dropped,
    Gradient,
    GradientSite,
    Location,
    OptimizerInfo,
    Seeded,
    Source,
    StateAccess,
    StateChange,
    Summary,
    Trace,
    Unchecked,
    Update,
    Value,
)
from tftrace._log.evidence import Evidence, Intervention, Observation

SITE = GradientSite(1, (Source("kernel", (2, None), "float32"),))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.tftrace"


def round_trip(events, path, omit=()):
    writer.save(events, path, overwrite=True, omit=omit)
    return reader.read(path)


def value(array):
    return Value("x", Summary(array.shape, str(array.dtype)), array)


def test_every_event_type_comes_back_the_same(path):
    assert repr(round_trip(every_event(), path)) == repr(every_event())


def test_non_finite_numbers_survive_as_strict_json(path):
    targets = [math.nan, math.inf, -math.inf, np.float32("nan"), None]
    loaded = round_trip([Gradient(SITE, target) for target in targets], path)
    assert [str(gradient.target) for gradient in loaded] == ["nan", "inf", "-inf", "nan", "None"]
    for line in path.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


def test_text_that_looks_like_a_number_stays_text(path):
    events = [Unchecked("nan", "null"), Unchecked("1", 'a "line"\nbreak \u2028 [[[[' * 40)]
    assert round_trip(events, path) == events


def test_a_file_name_that_is_not_utf8_is_spelled_out(path):
    (loaded,) = round_trip([Seeded(1, Location("caf\udce9.py", 3))], path)
    assert loaded.location.file == "caf\\udce9.py"


@pytest.mark.parametrize(
    "array",
    [
        *(np.arange(6).reshape(2, 3).astype(dtype) for dtype in [*"?bHlLefdFD", ">f4", "S3", "U2"]),
        np.array(np.nan),
        np.zeros((0, 3)),
        np.arange(6).reshape(2, 3).T,
        np.array([[b"\xff\x00", "é"], ["", b""]], object),
        np.array(b"scalar", object),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_arrays_keep_their_values_shape_and_type(path, array):
    (loaded,) = round_trip([value(array)], path)
    np.testing.assert_array_equal(loaded.array, array)
    assert (loaded.array.shape, loaded.array.dtype.name) == (array.shape, array.dtype.name)


def test_bfloat16_is_widened_so_that_plain_numpy_loads_it(path):
    array = np.array([1.5, -3e38, np.inf], pytest.importorskip("ml_dtypes").bfloat16)
    (loaded,) = round_trip([value(array)], path)
    assert loaded.array.dtype == np.float32
    np.testing.assert_array_equal(loaded.array, array.astype(np.float32))


def test_sites_and_optimizers_are_written_once_and_shared_after_loading(path):
    events = []
    for step in range(5):
        # An equal copy for each step, and two optimizers that have the same id but differ.
        optimizer = OptimizerInfo(1, "Adam" if step < 4 else "SGD", {}, ())
        events += [Gradient(msgspec.structs.replace(SITE), step=step), Update(optimizer, step=step)]
    loaded = round_trip(events, path)
    assert loaded == events
    assert path.read_text().count("kernel") == path.read_text().count("Adam") == 1
    assert loaded[0].site is loaded[8].site
    assert loaded[1].optimizer is loaded[7].optimizer


def test_an_array_too_large_for_the_reader_is_dropped_and_the_log_says_so(path, monkeypatch):
    monkeypatch.setattr(codec, "MAX_RECORD_BYTES", 1000)
    gradient, dropped = round_trip([Gradient(SITE, 2.0, tensors={"kernel": np.zeros(1000)})], path)
    assert (gradient.site, gradient.target, gradient.tensors) == (SITE, 2.0, None)
    assert isinstance(dropped, Dropped)
    assert (dropped.what, dropped.count) == ("arrays of Gradient events", 1)


def test_save_refuses_to_overwrite(path):
    path.write_text("earlier work")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        writer.save([], path, overwrite=False, omit=())
    assert path.read_text() == "earlier work"


def test_a_failed_save_leaves_the_earlier_file_and_nothing_else(path):
    def interrupted():
        yield Call("new")
        raise KeyboardInterrupt

    round_trip([Call("old")], path)
    with pytest.raises(KeyboardInterrupt):
        writer.save(interrupted(), path, overwrite=True, omit=())
    assert reader.read(path) == [Call("old")]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("category", "gone", "kept"),
    [
        ("source", ["Location.source", "Failure.message"], ["Location.file", "StateAccess.value"]),
        ("data", ["StateAccess.value", "StateChange.value", "StaleValue.now"], ["Location.source", "StateAccess.path"]),
        ("weights", ["Difference.eager"], ["Location.source", "StateAccess.value"]),
    ],
)
def test_omit_leaves_out_its_text_only(path, category, gone, kept):
    round_trip(every_event(), path, omit=[category])
    written = path.read_text()
    assert [field for field in gone + kept if f"text of {field}" in written] == kept


def test_omit_leaves_out_arrays_and_the_log_says_so(path):
    events = [value(np.ones(2)), Gradient(SITE, tensors={"kernel": np.ones(2)})]
    watched, gradient, gap = round_trip(events, path, omit=["data"])
    assert (watched.array, list(gradient.tensors), gap.subject) == (None, ["kernel"], "data")
    watched, gradient, gap = round_trip(events, path, omit="weights")
    assert (watched.array.tolist(), gradient.tensors, gap.subject) == ([1, 1], None, "weights")
    assert events[0].array is not None


def test_no_array_of_any_event_type_survives_omitting_data_and_weights(path):
    assert "1234.5" in repr(every_event())
    assert "1234.5" not in repr(round_trip(every_event(), path, omit=["data", "weights"]))


def test_omitted_values_can_still_be_told_apart(path):
    read = StateAccess("rate", "0.125", Location("a.py", 1))
    same, changed, _ = round_trip([StateChange(1, read, "0.125"), StateChange(1, read, "0.5")], path, omit=["data"])
    assert same.read.value == same.value != changed.value
    assert "0.125" not in path.read_text()


def test_omitting_data_keeps_the_shapes_in_a_signature(path):
    inputs = {"x": "float32[32, None]", "y": "int32[]", "name": "'Ada'"}
    trace, _ = round_trip([Trace(1, "f", 1, inputs=inputs)], path, omit=["data"])
    assert [name for name in inputs if trace.inputs[name] == inputs[name]] == ["x", "y"]


def test_a_field_without_a_mark_is_left_out_under_every_word():
    class New(msgspec.Struct):
        text: str = "secret"
        number: typing.Optional[float] = 0.5
        table: tuple[str, ...] = ("secret",)
        count: int = 3

    for word in ("source", "data", "weights"):
        fields = msgspec.structs.asdict(New())
        Redactor(frozenset([word])).redact(New, fields)
        assert fields["text"].startswith("<omitted") and list(fields.values())[1:] == [None, (), 3]


def test_omitting_data_hides_the_keys_in_a_path(path):
    paths = ['prices["Jane"]', 'a[0].b["x"]Jane"].c', "cards[4111111111]", "model.layers[2].rate"]
    trace, _ = round_trip(
        [Trace(1, "f", 1, reads=tuple(StateAccess(p, "1", Location("a.py", 1)) for p in paths))], path, ["data"]
    )
    hidden = [re.sub(r"<omitted \w+>", "", read.path) for read in trace.reads]
    assert hidden == ["prices[]", "a[0].b[].c", "cards[]", "model.layers[2].rate"]


def test_a_cause_keeps_the_facts_that_choose_its_wording(path):
    cause = causes.OtherBranch("x > secret", causes.Mode.GRAPH, ("x = secret",), test=causes.ModeTest.TYPE)
    loaded = round_trip([Evidence(cause, Intervention("loss", 0.5, 0.0))], path, ["source", "data", "weights"])[0]
    assert "secret" not in path.read_text() and "0.5" not in path.read_text()
    assert (loaded.cause.true_in, loaded.cause.test, loaded.confirmed) == (cause.true_in, cause.test, True)


def test_a_misspelt_cause_is_an_error_and_no_agreement(path):
    round_trip([Evidence(causes.DiscardedWrite(), Observation())], path)
    path.write_text(path.read_text().replace("DiscardedWrite", "DiscardedRite"))
    with pytest.raises(LogError, match="DiscardedRite"):
        reader.read(path)


def test_omitting_source_keeps_only_the_ignore_comment(path):
    place = Location("a.py", 1, source="secret()  # tftrace: ignore[xla] more secrets")
    assert round_trip([Seeded(1, place)], path, omit=["source"])[0].location.source == "# tftrace: ignore[xla]"


def test_omit_is_checked():
    with pytest.raises(ValueError, match="cannot omit 'weight'; choose from source, data, weights"):
        privacy.check_omit(["weight"])
    with pytest.raises(TypeError, match="not bool"):
        privacy.check_omit(True)
