import subprocess
import sys
from xml.etree import ElementTree

import pytest

SUITE = """
import sys
import pytest

def stale():
    import tensorflow as tf
    config = {"scale": 1.0}
    @tf.function
    def scaled(x):
        return x * config["scale"]
    scaled(tf.ones(2))
    config["scale"] = 2.0
    scaled(tf.ones(2))

def three_shapes():
    import tensorflow as tf
    @tf.function
    def double(x):
        return x * 2
    for size in (1, 2, 3):
        double(tf.ones(size))

def test_without_tensorflow(): assert "tensorflow" not in sys.modules
def test_unmarked(): stale()
def test_correct(): three_shapes()
def test_own_failure(): stale(); assert 1 == 2
def test_skipped(): stale(); pytest.skip()
def test_fixture(tftrace_log): stale()
def test_fixture_log(tftrace_log): three_shapes(); assert len(tftrace_log.traces) == 3
@pytest.mark.tftrace
def test_marked(): stale()
@pytest.mark.tftrace(False)
def test_opted_out(): stale()
@pytest.mark.tftrace(ignore=["stale-state"])
def test_silenced(): stale()
@pytest.mark.tftrace(max_traces=3)
def test_within_budget(): three_shapes()
@pytest.mark.tftrace(max_traces=1)
def test_creating_variables_counts_once():
    import tensorflow as tf
    tf.function(tf.keras.layers.Dense(1))(tf.ones([1, 1]))
@pytest.mark.tftrace(max_traces=2)
def test_over_budget(): three_shapes()
@pytest.mark.tftrace(max_trace=2)
def test_misspelt(): pass
@pytest.mark.tftrace(replay=False)
def test_not_replayed(): three_shapes()
@pytest.mark.tftrace(replay=False, fail_inconclusive=True)
def test_must_be_sure(): three_shapes()
"""
TWO_SESSIONS = """
import pytest
pytest.main(["--tftrace", "--junitxml=all.xml", "--strict-markers"])
pytest.main(["-k", "marked or fixture", "--junitxml=chosen.xml"])
pytest.main(["--tftrace", "--tftrace-fail-inconclusive", "-k", "replayed or correct", "--junitxml=sure.xml"])
"""


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    """Failure messages by test, with and without --tftrace. One process, so that TensorFlow loads once."""
    directory = tmp_path_factory.mktemp("suite")
    (directory / "test_suite.py").write_text(SUITE)
    subprocess.run([sys.executable, "-c", TWO_SESSIONS], cwd=directory, check=True, timeout=900)
    return [
        {
            case.get("name").removeprefix("test_"): "".join(each.text for each in case if each.tag != "skipped")
            for case in ElementTree.parse(directory / name).iter("testcase")
        }
        for name in ("all.xml", "chosen.xml", "sure.xml")
    ]


def failed(session):
    return {name for name, message in session.items() if message}


def test_the_option_fails_every_test_that_diverges(sessions):
    assert len(sessions[0]) == SUITE.count("def test_")
    expected = {"unmarked", "own_failure", "fixture", "marked", "over_budget", "misspelt", "must_be_sure"}
    assert failed(sessions[0]) == expected


def test_an_inconclusive_test_fails_only_when_asked(sessions):
    assert failed(sessions[2]) == {"not_replayed"}
    assert "Could not tell" in sessions[2]["not_replayed"]


def test_without_the_option_only_the_marker_and_the_fixture_check(sessions):
    assert "unmarked" in sessions[1]
    assert failed(sessions[1]) == {"marked", "fixture"}


def test_a_failure_says_why(sessions):
    messages = sessions[0]
    assert "divergence[stale-state]" in messages["unmarked"]
    assert 'return x * config["scale"]' in messages["unmarked"]
    assert "assert 1 == 2" in messages["own_failure"]
    assert "traced 3 times; max_traces is 2" in messages["over_budget"]
    assert "shape of x" in messages["over_budget"]
    assert "unexpected keyword argument 'max_trace'" in messages["misspelt"]


def test_an_unused_plugin_imports_nothing_heavy(tmp_path):
    check = """
import sys
def test_light(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("tftrace")
    assert not {"tftrace", "numpy", "msgspec", "wrapt", "tensorflow"} & set(sys.modules)
"""
    (tmp_path / "test_light.py").write_text(check)
    assert subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path).returncode == 0
