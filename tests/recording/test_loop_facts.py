"""A write is directly under a loop exactly when the trace's `loops` gives its line the same statement."""

import pytest
from stack import line_of, tf

import tftrace
from tftrace import _record
from tftrace._capture.handover import hand_over

written = []


def in_a_for(x):
    for _ in tf.range(x):  # loop
        written.append(1)


def in_a_while(x):
    while x > 0:  # loop
        written.append(1)
        x -= 1


def goes_on(x):
    written.append(1)
    return x > 0


def in_the_test_of_a_while(x):
    while goes_on(x):  # loop
        x -= 1


def in_a_for_over_a_dataset(x):
    for _ in tf.data.Dataset.range(3):  # loop
        written.append(1)
        x += 1


def in_a_loop_in_an_if(x):
    if x > 0:
        for _ in tf.range(x):  # loop
            written.append(1)


def in_an_if(x):
    if x > 0:
        written.append(1)


def in_an_if_in_a_loop(x):
    for index in tf.range(x):  # loop
        if index > 0:
            written.append(1)


def in_an_if_in_a_for_over_a_dataset(x):
    for index in tf.data.Dataset.range(3):  # loop
        if index > 0:
            written.append(1)
        x += 1


UNDER_A_LOOP = [in_a_for, in_a_while, in_the_test_of_a_while, in_a_for_over_a_dataset, in_a_loop_in_an_if]
UNDER_AN_IF = [in_an_if, in_an_if_in_a_loop, in_an_if_in_a_for_over_a_dataset]


@pytest.mark.parametrize("program", UNDER_A_LOOP + UNDER_AN_IF, ids=lambda program: program.__name__)
def test_the_loop_of_a_write(program):
    with tftrace.record():
        tf.function(program)(tf.constant(2))
        traces = hand_over(_record._active[0]).traces
    (trace,) = [trace for trace in traces if trace.event.function == program.__name__]
    assert trace.writes
    for write in trace.writes:
        at, under = write.access.location, write.access.under
        loop = trace.loops.get((at.file, at.line))
        assert under is not None and (loop == under) == (program in UNDER_A_LOOP)
        assert (loop and loop.line) == (None if program is in_an_if else line_of(program, "# loop"))
