"""Each program of test_ways_to_read.py misbehaves without tftrace, unless its value stays the same."""

import pytest
from plain_runs import differs_from_eager
from test_ways_to_read import READS, run


@pytest.mark.parametrize("name", READS)
def test_each_way_to_read_goes_stale_without_tftrace(name):
    assert differs_from_eager(run, READS[name])
    assert not differs_from_eager(run, READS[name], (1.0, 1.0))
