"""Habits of published libraries, each of which must get the verdict "agree"."""

import argparse
import ast
import functools
import importlib
import textwrap

import pytest
from programs import X, assert_found, assert_quiet, explained, recorded
from stack import loud, np, tf

from tftrace._state.source import syntax

LIBRARY = '''
import random

import tensorflow as tf


@tf.function(autograph=False)
def graph_only(x):
    return 2 * x.op.outputs[0]


@tf.function(autograph=False)
def slope_of_square(x):
    return tf.gradients(x * x, x)[0]


def in_two_loops(x):
    for _ in range(2):
        x = tf.while_loop(lambda _: True, lambda x: [x + tf.random.normal([3])], [x], maximum_iterations=2)[0]
    return x


def same(value):
    return value


def scale_by_last(x, holders):
    holder = holders.pop()
    return x * holder.gain


def scale(x, holder):
    return x * holder.gain


def counter():
    seen = []

    def note(x):
        seen.append(None)
        return x

    return note, seen


def scaler(gains):
    return lambda x: x * gains[0]


def jitter(x, is_on):
    return x * (random.random() if is_on else 1.0)


def call(name, x):
    return globals()[name](x)


@tf.function(autograph=False)
def sample(seed):
    """Has a sampler for CPUs and one for other devices, and lets Grappler choose."""

    def implementation(function, **more):
        return tf.function(function, experimental_attributes={"api_implements": "sampler_of_mine", **more})

    on_cpu = implementation(lambda seed: -tf.random.stateless_normal([3], seed), api_preferred_device="CPU")
    on_cpu = on_cpu.get_concrete_function(seed)
    on_cpu.add_to_graph()
    return implementation(lambda seed: tf.random.stateless_normal([3], seed))(seed)
'''


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library") / "site-packages"
    folder.mkdir()
    (folder / "published.py").write_text(LIBRARY)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("published")


@pytest.mark.parametrize("wrap", [tf.function, lambda step: step], ids=["in a step", "alone"])
@pytest.mark.parametrize("name", ["graph_only", "sample"])
def test_a_library_function_that_works_only_as_a_graph(library, name, wrap):
    assert_quiet(wrap(lambda: library.call(name, tf.constant([1, 2]))))


def test_a_gradient_inside_such_a_function_is_not_paired_with_the_steps_own(library):
    weight = tf.Variable(2.0)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * library.slope_of_square(x))
        return tape.gradient(loss, weight)

    assert_quiet(step, X)


def test_seeds_that_tensorflow_repeats_inside_a_library_are_a_note(library):
    tf.random.set_seed(3)
    try:
        report = assert_quiet(tf.function(library.in_two_loops), X)
    finally:
        tf.random.set_seed(None)
    assert [finding.confirmed for finding in report.findings if finding.kind == "random-seed"] == [True], str(report)


def test_writes_to_each_closure_of_a_library_are_undone(library):
    (first, seen_first), (second, seen_second) = library.counter(), library.counter()
    log = recorded(tf.function(lambda x: second(first(first(x))), autograph=False), X)
    assert log.explain_divergence().verdict == "agree"
    assert (len(seen_first), len(seen_second)) == (2, 1)


@pytest.mark.parametrize("autograph", [False, True])
def test_each_closure_of_a_library_is_guarded(library, autograph):
    gains = [1.0]
    first, second = library.scaler([1.0]), library.scaler(gains)
    step = tf.function(lambda x: second(first(first(x))), autograph=autograph)

    def program():
        for gains[0] in (1.0, 2.0):
            step(X)

    report = explained(program)
    assert [(finding.kind, finding.confirmed) for finding in report.findings] == [("stale-state", True)], str(report)


@pytest.mark.parametrize("is_on", [True, False])
def test_a_draw_inside_a_library_is_found_at_its_line(library, is_on):
    step = tf.function(lambda x: library.jitter(x, is_on), autograph=False)
    report = explained(lambda: [step(X) for _ in range(2)])
    found = [
        (finding.kind, finding.confirmed, "random.random()" in finding.location.source) for finding in loud(report)
    ]
    assert found == [("frozen-value", True, True)] * is_on, str(report)


class Holder:
    def __init__(self):
        self.gain, self.offset = 1.0, 0.0


@pytest.mark.parametrize(
    "use",
    [
        lambda library, x, holder: library.scale(x, holder),
        lambda library, x, holder: library.scale_by_last(x, [holder]),
    ],
    ids=["an argument", "an element of a new list"],
)
def test_state_that_only_a_repeated_call_of_a_library_reads_is_guarded(library, use):
    first, second = Holder(), Holder()
    step = tf.function(lambda x: use(library, use(library, use(library, x, first), first), second), autograph=False)

    def program():
        for second.gain in (1.0, 2.0):
            step(X)

    report = explained(program)
    assert [(finding.kind, finding.confirmed) for finding in report.findings] == [("stale-state", True)], str(report)


def test_state_behind_what_a_repeated_call_of_a_library_returns_is_guarded(library):
    holder = Holder()

    @tf.function(autograph=False)
    def step(x):
        x = x * library.same(holder).gain
        return x + library.same(holder).offset  # here

    def program():
        for holder.offset in (0.0, 2.0):
            step(X)

    assert_found(explained(program), "stale-state", "offset")


@pytest.mark.parametrize("module", [argparse, functools, textwrap])
def test_a_function_that_is_parsed_alone_is_the_one_in_its_file(module):
    whole = syntax.source_file(module.__file__)
    functions = [node for node in whole.nodes if isinstance(node, ast.FunctionDef)]
    parsed_alone = 0
    for function in functions:
        line = min(node.lineno for node in (function, *function.decorator_list))
        source = syntax.source_around(module.__file__, line)
        parsed_alone += source.tree.body[0].lineno != whole.tree.body[0].lineno
        (found,) = source.definitions(function.name, line)
        assert ast.dump(found, include_attributes=True) == ast.dump(function, include_attributes=True)
    assert parsed_alone > 0.8 * len(functions)


def test_a_list_of_outputs_that_the_caller_changes():
    def program():
        weights = tf.Variable(X)
        with tf.GradientTape() as tape:
            parts = tf.unstack(weights)
            parts[0] = 1
            loss = parts[0] * parts[1] * parts[2]
        tape.gradient(loss, weights)

    assert_quiet(program)


def test_an_argument_that_only_the_first_call_under_a_tape_gives():
    def program():
        weights = tf.Variable(X)
        scaled = tf.function(lambda x, training=False: tf.reduce_sum(x * weights))
        for options in ({"training": False}, {}):
            with tf.GradientTape() as tape:
                loss = scaled(X, **options)
            tape.gradient(loss, weights)

    assert not assert_quiet(program).unchecked


def test_a_function_over_lines_of_a_file_is_replayed_on_real_lines(tmp_path):
    (tmp_path / "rows.txt").write_text("1 2\n3 4\n5 6\n")

    def program(faulty):
        def parse(line):
            numbers = tf.strings.to_number(tf.strings.split(line))
            return numbers + np.random.rand() if faulty else numbers  # here

        list(tf.data.TextLineDataset(str(tmp_path / "rows.txt")).cache().shuffle(3).map(parse))

    assert_found(explained(program, True), "frozen-value")
    assert not assert_quiet(program, False).unchecked


def test_attention_that_is_kept_for_plots_which_call_the_model_themselves():
    class Translator(tf.Module):
        def __call__(self, x):
            self.attention = tf.nn.softmax(x)
            return self.attention * x

        def plot(self, x):
            self(x)
            return self.attention.numpy()

    def program():
        model = Translator()
        model(X)
        model.attention.numpy()
        step = tf.function(lambda x: model(x))
        step(X), step(X)

    assert_quiet(program)


def test_rounding_is_measured_although_the_step_asserts_a_range_and_computes_a_mask():
    rows = tf.constant(np.random.default_rng(0).normal(size=(64, 512)), tf.float32)

    @tf.function(jit_compile=True)
    def centred_sum(rows):
        certain = tf.sigmoid(100 * tf.reduce_sum(tf.abs(rows), 1))
        tf.debugging.assert_less_equal(certain, 1.0)
        ones = tf.ones([3, 3])
        below = tf.boolean_mask(rows[:3, :3], tf.cast(ones - tf.linalg.band_part(ones, 0, -1), tf.bool))
        return certain, tf.reshape(below, [3]), tf.reduce_sum(rows - tf.reduce_mean(rows))

    assert_quiet(centred_sum, rows)


@pytest.mark.parametrize("later", ["loop", "branch", "call"])
def test_a_gradient_before_a_block_is_not_paired_with_one_inside_it(later):
    def descend(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            energy = tf.reduce_sum(x**2)
        return x - 0.1 * tape.gradient(energy, x)

    @tf.function
    def sample(x):
        x = descend(x)
        if later == "loop":
            x = tf.while_loop(lambda _: True, lambda x: [descend(x)], [x], maximum_iterations=2)[0]
        elif later == "branch":
            x = tf.cond(x[0] > 0, lambda: descend(x), lambda: x)
        else:
            x = tf.function(descend)(x)
        return descend(x)

    assert_quiet(sample, X)


def test_a_proxy_whose_class_has_no_module_name_is_followed():
    """Without its extension, wrapt has such proxies, and TensorFlow wraps the dicts of a model in them."""

    class Proxy:
        __module__ = property(lambda _: "elsewhere")
        factor = 2.0

    proxy = Proxy()
    scale = tf.function(lambda x: x * proxy.factor * len([proxy]))
    assert_quiet(lambda: [scale(X), scale(X)])


def test_state_is_still_followed_after_a_class_has_got_other_bases():
    class Root:
        pass

    class Near(Root):
        pass

    class Far(Near):
        pass

    class Settings(Near):
        gain = 1.0

    settings = Settings()

    def program():
        scaled = tf.function(lambda x: x * settings.gain)  # here
        scaled(tf.ones(2))
        settings.gain *= 2
        scaled(tf.ones(2))

    assert_found(explained(program), "stale-state")
    # Keras 2 does this to a layer's class whenever one is made in the other mode.
    Settings.__bases__ = (Far,)
    assert_found(explained(program), "stale-state")
