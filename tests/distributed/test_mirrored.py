"""MirroredStrategy on two logical devices, which must be set up in a fresh process."""

import json
from pathlib import Path

import forked
import pytest
from stack import FIT_SCALES_FOR_REPLICAS, SUMS_OVER_REPLICAS

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(not SUMS_OVER_REPLICAS, reason="this Keras does not add up the gradients of replicas")


@pytest.fixture(scope="module")
def results():
    return json.loads(forked.printed_by(HERE, "mirrored_program.py").splitlines()[-1])


@pytest.mark.parametrize("name", ["scaled", "eager", *["fit"] * FIT_SCALES_FOR_REPLICAS])
def test_each_replica_has_its_gradients_and_the_run_matches_one_device(results, name):
    result = results[name]
    assert result["unchanged"]
    assert sorted(result["gradients"]) == [[step, replica, 4] for step in range(4) for replica in (0, 1)]
    assert result["updates"] == 4
    assert result["kinds"] == [], result["text"]
    assert "agree over 4 steps" in result["text"]


def assert_applied(results, faulty, mended, quote):
    assert quote in " ".join(results[faulty]["text"].split())
    assert (results[mended]["verdict"], results[mended]["kinds"]) == ("agree", [])


def test_loss_not_scaled_by_the_global_batch_size(results):
    result = results["unscaled"]
    assert result["kinds"] == ["loss-reduction"], result["text"]
    assert "2 times" in result["text"]
    assert_applied(results, "unscaled", "scaled", quote="Divide by the global batch size on each replica")


@pytest.mark.parametrize(
    ("name", "kinds", "words"),
    [
        ("over_all_rows", [], "losses and gradients themselves agree"),
        ("of_roots", ["loss-definition"], "tf.sqrt(per_row)"),
        ("reduce_mean", ["loss-reduction"], "compute_average_loss"),
    ],
)
def test_a_replica_is_run_against_one_device_behind_other_seeds(results, name, kinds, words):
    result = results[name]
    assert result["kinds"] == [*kinds, "initial-weights"] and result["confirmed"], result["text"]
    assert words in " ".join(result["text"].split())


def test_stale_state_on_the_replicas(results):
    assert results["stale"]["kinds"] == ["stale-state"], results["stale"]["text"]
    assert results["stale"]["confirmed"]


@pytest.mark.parametrize("name", ["loop", "fit", "embeddings"])
def test_a_step_with_collective_ops_is_replayed(results, name):
    result = results[f"{name} alone"]
    assert (result["unchanged"], result["verdict"], result["kinds"]) == (True, "agree", []), result["text"]


def test_the_trace_that_stands_in_does_not_hide_an_unseen_change(results):
    assert results["unguarded"]["verdict"] != "agree", results["unguarded"]["text"]


def test_the_first_nan_of_a_step_with_collective_ops_is_found(results):
    result = results["nan alone"]
    assert result["kinds"] == ["non-finite"] and "Sqrt first makes NaN" in result["text"], result["text"]
