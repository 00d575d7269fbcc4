import json
import os
import pickle

import pytest

from tftrace import LogError
from tftrace._log.disk import codec, reader, writer
from tftrace._log.events import Call, Trace, Unchecked

HEADER = b'{"format":"tftrace","version":1}\n'
END = b'{"end":true}\n'
CALLS = [Call("step", order=n, step=n) for n in range(3)]


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "run.tftrace"
    writer.save(CALLS, path, overwrite=False, omit=())
    return path


def value_record(**array):
    record = {"event": "Value", "name": "x", "summary": {"shape": [], "dtype": ""}, "array": array}
    return json.dumps(record).encode()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"step,loss\n0,1.5\n", "not a tftrace log"),
        (pickle.dumps({"format": "tftrace"}), "not a tftrace log"),
        (b"[" * 10**5, "not a tftrace log"),
        (b'{"format":"tftrace"}\n', "no format version"),
        (b'{"format":"tftrace","version": 4}\n', "version 4, which is newer.*upgrade"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_foreign_or_newer_file_is_refused(path, contents, message):
    path.write_bytes(contents)
    with pytest.raises(LogError, match=message):
        reader.read(path)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (b'{"event":"Call","fun', "malformed|truncated"),
        (b'{"event":"Call","function":"\xff"}', "UTF-8|utf-8|malformed"),
        (b'{"event":"Call"}', "missing required field `function`"),
        (b'{"event":"Call","function":"f","step":-1}', "out of range"),
        (b'{"event":"Teleported"}', "newer tftrace.*'Teleported'"),
        (b'{"event":"Gradient","site":{"ref":7}}', "definition that is missing"),
        (b"17", "must be a JSON object"),
        (b"[" * 10**6, "nested more than 32"),
        (b"[" + b"0," * codec.MAX_VALUES + b"0,0]", "more than 4,000,000 values"),
        (value_record(dtype="float64", shape=[10**6, 10**6], base64="AAAA"), "does not fit its shape"),
        (value_record(dtype="object", shape=[10**9], items=[]), "do not fit its shape"),
        (value_record(dtype="float64", shape=[10**30, 0], base64=""), "impossibly large"),
        (value_record(dtype="O", shape=[1], base64="AAAAAAAAAAA="), "unknown dtype"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_damaged_record_is_refused_with_its_line(path, record, message):
    path.write_bytes(HEADER + record + b"\n" + END)
    with pytest.raises(LogError, match=f"run.tftrace is damaged at line 2.*({message})"):
        reader.read(path)


def test_an_endless_line_is_refused_at_the_limit(path, monkeypatch):
    monkeypatch.setattr(codec, "MAX_RECORD_BYTES", 2**20)
    path.write_bytes(HEADER + b"x" * 2**21)
    with pytest.raises(LogError, match="larger than 1 MiB"):
        reader.read(path)


def test_a_missing_file_and_a_directory_are_refused(tmp_path):
    with pytest.raises(LogError, match="absent does not exist"):
        reader.read(tmp_path / "absent")
    with pytest.raises(LogError, match="is a directory"):
        reader.read(tmp_path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(LogError, match="not a regular file"):
        reader.read(tmp_path / "pipe")


def test_a_file_cut_at_any_byte_loses_only_its_torn_record_and_says_so(path):
    whole = path.read_bytes()
    for size in range(whole.index(b"\n"), len(whole) - 1):
        path.write_bytes(whole[:size])
        *events, gap = reader.read(path)
        assert events == CALLS[: whole[:size].count(b"}") - 1]
        assert isinstance(gap, Unchecked)
        assert ("never finished" if whole[:size].endswith((b"}", b"\n")) else "cut short") in gap.reason


def test_windows_line_endings_and_a_byte_order_mark_change_nothing(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert reader.read(path) == CALLS


def test_a_field_from_a_later_release_is_passed_over(path):
    path.write_bytes(HEADER + b'{"event":"Call","function":"f","colour":[1]}\n' + END)
    assert reader.read(path) == [Call("f")]


@pytest.mark.parametrize(("version", "methods"), [(1, ["fit", ""]), (2, ["fit", ""]), (3, ["", ""])])
def test_only_an_older_log_takes_the_keras_method_from_the_name_of_a_trace(path, version, methods):
    traces = [{"event": "Trace", "id": 0, "function": name, "function_id": 0} for name in ("fit/one_step", "fit")]
    path.write_text("".join(json.dumps(each) + "\n" for each in [{"format": "tftrace", "version": version}, *traces]))
    assert [event.keras_method for event in reader.read(path) if isinstance(event, Trace)] == methods
