"""What a trace records about the readers of its writes, and about values that it only prints."""

import gc
import logging
import warnings
import weakref

import pytest
from absl import logging as absl_logging
from stack import np, tf

import tftrace
from tftrace._state.fingerprints import fingerprint_of

X = tf.constant([1.0, 2.0])


class Box:
    total = None


shared, unrelated = Box(), Box()
LATEST = None


def fill(box):
    @tf.function
    def step(x):
        box.total = tf.reduce_sum(x)
        return x

    step(X)


def only_write(program):
    with tftrace.record() as log:
        program()
    (write,) = [write for trace in log.traces for write in trace.writes]
    return write


def a_global_read_by_another_function():
    @tf.function
    def step(x):
        shared.in_global = tf.reduce_sum(x)
        return x

    def look():
        return shared.in_global  # here

    step(X)


def a_global_variable():
    @tf.function
    def step(x):
        global LATEST
        LATEST = tf.reduce_sum(x)
        return x

    step(X)
    return LATEST  # here


def a_closure_read_by_the_caller():
    box = Box()

    @tf.function
    def step(x):
        box.in_closure = tf.reduce_sum(x)
        return x

    step(X)
    return box.in_closure  # here


def a_closure_variable():
    in_cell = None

    @tf.function
    def step(x):
        nonlocal in_cell
        in_cell = tf.reduce_sum(x)
        return x

    step(X)
    return in_cell  # here


def a_local_of_a_frame_further_out():
    mine = Box()
    fill(mine)
    return mine.total  # here


def another_method():
    class Probe:
        @tf.function
        def step(self, x):
            self.in_method = tf.reduce_sum(x)
            return x

        def look(self):
            return self.in_method  # here

    probe = Probe()
    probe.step(X)


def an_argument():
    def look(given):
        return given.in_argument  # here

    box = Box()

    @tf.function
    def step(x):
        box.in_argument = tf.reduce_sum(x)
        return x

    step(X)
    look(box)


def an_entry_through_an_alias():
    logs = {"train": {}}

    @tf.function
    def step(x):
        logs["train"]["in_entry"] = tf.reduce_sum(x)
        return x

    step(X)
    train = logs["train"]
    return train["in_entry"]  # here


@pytest.mark.parametrize(
    "program",
    [
        a_global_read_by_another_function,
        a_global_variable,
        a_closure_read_by_the_caller,
        a_closure_variable,
        a_local_of_a_frame_further_out,
        another_method,
        an_argument,
        an_entry_through_an_alias,
    ],
)
def test_a_reader_that_reaches_the_slot_is_certain(program):
    write = only_write(program)
    assert write.reader_is_certain
    assert "# here" in write.read_outside.source


def test_the_same_name_on_other_objects_is_no_reader():
    class Other:
        def look(self):
            return self.namesake

    def program():
        box = Box()
        unrelated.namesake = 1

        @tf.function
        def step(x):
            box.namesake = tf.reduce_sum(x)
            return x

        step(X)
        namesake = 2
        return unrelated.namesake + namesake

    assert only_write(program).read_outside is None


def test_a_path_that_cannot_be_followed_is_kept_as_a_possible_reader():
    def program():
        box = Box()

        @tf.function
        def step(x):
            box.picked = tf.reduce_sum(x)
            return x

        step(X)
        return next(iter([box])).picked  # here

    write = only_write(program)
    assert "# here" in write.read_outside.source
    assert not write.reader_is_certain


def test_a_variable_that_is_bound_again_before_the_read_is_not_certain():
    def program():
        box = Box()

        @tf.function
        def step(x):
            box.rebound = tf.reduce_sum(x)
            return x

        step(X)
        box = Box()
        box.rebound = 0
        return box.rebound

    assert not only_write(program).reader_is_certain


def test_looking_at_the_stack_keeps_nothing_alive():
    def program():
        mine, large = Box(), Box()
        alive = weakref.ref(large)
        fill(mine)
        del large
        gc.collect()
        assert alive() is None
        return mine.total

    assert only_write(program).reader_is_certain


class Scorer:
    def error(self, value):
        return value

    def info(self, value):
        return value


scorer, logger, say, settings = Scorer(), logging.getLogger("quiet"), print, {"gain": 2.0}


def through_a_local_logger(x):
    local = logging.getLogger("quiet")
    local.info("%s", settings["gain"])


def with_print_shadowed(x, print=scorer.info):
    print(settings["gain"])


PRINTS = {
    "print": lambda x: print(settings["gain"]),
    "alias": lambda x: say("gain", str(settings["gain"])),
    "logger": lambda x: logger.info("%s", settings["gain"]),
    "logging": lambda x: logging.getLogger("quiet").debug("%s", settings["gain"]),
    "absl": lambda x: absl_logging.debug("%s", settings["gain"]),
    "tensorflow": lambda x: tf.get_logger().debug("%s", settings["gain"]),
    "warnings": lambda x: warnings.warn(f"{settings['gain']}", stacklevel=1),
    "local": through_a_local_logger,
}
USES = {
    "error": lambda x: x * scorer.error(settings["gain"]),
    "info": lambda x: x * scorer.info(settings["gain"]),
    "tf.print": lambda x: (tf.print(settings["gain"]), x)[1],
    "shadowed": with_print_shadowed,
}


@pytest.mark.filterwarnings("ignore:2.0")
@pytest.mark.parametrize("name", [*PRINTS, *USES])
def test_the_callee_and_not_its_name_makes_a_print(name):
    with tftrace.record() as log:
        tf.function({**PRINTS, **USES}[name])(X)
    (read,) = [read for read in log.traces[0].reads if read.path == 'settings["gain"]']
    assert read.only_printed == (name in PRINTS)


def test_fingerprints_see_past_the_description_and_ignore_order():
    long = list(range(50))
    assert fingerprint_of(long) == fingerprint_of(list(long)) != fingerprint_of([*long[:-1], 0])
    assert fingerprint_of({"a": 1, "b": {2, 3}}) == fingerprint_of({"b": {3, 2}, "a": 1})
    assert fingerprint_of(np.arange(50)) != fingerprint_of(np.r_[0:20, 0, 21:50])
    assert fingerprint_of([object()]) is None
    assert fingerprint_of(list(range(100_000))) is None
