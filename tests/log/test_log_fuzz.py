"""A damaged log gives a LogError, or opens and can be explained and shown."""

import json
import tempfile
from pathlib import Path

import pytest
from every_event import every_event
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tftrace

QUICK = settings(
    max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
AWKWARD = [None, True, -1, 0, 2**62, 10**400, 1e308, -1e308, 5e-324, "nan", "-inf", "", "AA==", "\x1b<b>{0}", [], {}]
JSON_VALUES = st.sampled_from(AWKWARD) | st.recursive(
    st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["ref", "shape", "1"]), inner),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def sound_log(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "sound.tftrace"
    tftrace.Log(every_event()).save(path)
    return path.read_bytes()


def open_and_use(contents):
    """False if the log was refused."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "log").write_bytes(contents)
        try:
            log = tftrace.load(directory / "log")
        except tftrace.LogError as error:
            assert name in str(error)
            return False
        for report in (log.explain_divergence(), log.explain_divergence(log)):
            json.dumps(report.to_dict(), allow_nan=False)
            assert "\x1b" not in str(report) + str(log)
            report.save_html(directory / "page.html", overwrite=True)
        log.export_chrome_trace(directory / "trace.json")
        return True


def slots(value):
    """Every (container, key) in parsed JSON."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [slot for key in keys for slot in [(value, key), *slots(value[key])]]


def test_the_undamaged_log_opens(sound_log):
    assert open_and_use(sound_log)


@QUICK
@given(data=st.data())
def test_damaged_bytes(sound_log, data):
    start = data.draw(st.integers(0, len(sound_log)))
    removed, inserted = data.draw(st.integers(0, 40)), data.draw(st.binary(max_size=4))
    open_and_use(sound_log[:start] + inserted + sound_log[start + removed :])


@QUICK
@given(data=st.data())
def test_wrong_values(sound_log, data):
    records = [json.loads(line) for line in sound_log.splitlines()]
    places = slots(records)
    container, key = places[data.draw(st.integers(0, len(places) - 1))]
    container[key] = data.draw(JSON_VALUES)
    open_and_use("\n".join(map(json.dumps, records)).encode())


@QUICK
@given(data=st.data())
def test_lost_repeated_and_reordered_records(sound_log, data):
    header, *records = sound_log.splitlines(keepends=True)
    definitions = [record for record in records if record.startswith(b'{"define"')]
    assert open_and_use(b"".join([header, *definitions, *data.draw(st.lists(st.sampled_from(records), max_size=30))]))
