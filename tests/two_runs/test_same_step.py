"""A step of each run is run from one state, whatever their seeds and their order."""

import devices
import forked
import mutants
import pair_kit as kit
import pytest
from mending import assert_mended
from mutants import about_the_step
from pair_kit import layers
from stack import keras, loud, np, tf

import tftrace
from tftrace._cli.main import main

CHANCE = {"initial-weights", "data-order", "random-draws"}
MODES = pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])


def train(seed, wrap, mistakes=(), steps=6, rows=8):
    keras.utils.set_random_seed(seed)
    first, drop, last = layers.Dense(6), layers.Dropout(0.2), layers.Dense(3)
    x, labels = kit.table()[0], np.arange(32) % 3
    last(first(x))
    weights, optimizer = first.trainable_weights + last.trainable_weights, kit.adam()
    done = tf.Variable(0.0)

    @wrap
    def step(x, labels):
        with tf.GradientTape() as tape:
            hidden = first(x)
            if "axis" in mistakes:
                shares = tf.nn.softmax(hidden, axis=0)  # axis
            else:
                shares = tf.nn.softmax(hidden, axis=1)
            if "cut" in mistakes:
                shares = tf.stop_gradient(shares)  # cut
            if "bend" in mistakes:
                logits = last(drop(tf.nn.selu(hidden * shares), training=True))  # bend
            else:
                logits = last(drop(tf.nn.elu(hidden * shares), training=True))
            loss = kit.cross_entropy(labels, logits)
            if "late" in mistakes:
                loss *= 1 + tf.nn.relu(done - 20) * tf.reduce_mean(logits[:, 0] ** 2)  # late
        gradients = tape.gradient(loss, weights)
        if "sign" in mistakes:
            gradients = [tf.sign(gradient) for gradient in gradients]  # sign
        optimizer.apply_gradients(zip(gradients, weights))
        done.assign_add(1)

    chance = np.random.default_rng(seed)
    order = np.concatenate([chance.permutation(32) for _ in range(steps)])
    for chosen in order.reshape(-1, rows)[:steps]:
        step(tf.constant(x[chosen]), tf.constant(labels[chosen]))
    return weights


def recorded(*arguments, path=None, **options):
    with tftrace.record(path) as log:
        train(*arguments, **options)
    return log


@pytest.fixture(scope="module")
def reference():
    return recorded(1, tf.function, steps=26)


def text_of(report):
    return " ".join(str(report).split())


@MODES
def test_other_seeds_are_reported_and_the_steps_are_cleared(wrap, reference):
    report = recorded(2, wrap).explain_divergence(reference)
    assert {finding.kind for finding in loud(report)} == CHANCE
    assert "The steps themselves agree." in text_of(report)
    assert [gap.reason for gap in report.unchecked] == ["the candidate ends there"]


@MODES
@pytest.mark.parametrize(
    ("mistake", "kind"),
    [("axis", "computation"), ("bend", "computation"), ("cut", "computation"), ("sign", "optimizer-config")],
)
def test_a_line_is_found_behind_other_seeds(mistake, kind, wrap, reference):
    report = recorded(2, wrap, [mistake]).explain_divergence(reference)
    (finding,) = about_the_step(report)
    assert finding is report.findings[0] and finding.confirmed
    assert (finding.kind, finding.owners[0]) == (kind, "candidate")
    assert finding.location.source.endswith(f"# {mistake}")


def test_the_reference_has_its_own_line_beside_it(reference):
    finding = recorded(1, tf.function, ["axis"]).explain_divergence(reference).findings[0]
    assert "axis=1" in finding.related[0].source and finding.owners[:2] == ("candidate", "reference")
    assert_mended(
        finding, "Compute the same at these lines", recorded(1, tf.function, steps=26).explain_divergence(reference)
    )


def test_a_term_that_begins_late(reference):
    (finding,) = about_the_step(recorded(2, tf.function, ["late"], steps=26).explain_divergence(reference))
    assert finding.location.source.endswith("# late") and finding.step == 24 and finding.confirmed


def test_every_cause_in_one_pass(reference):
    found = about_the_step(recorded(2, tf.function, ["axis", "bend", "sign"]).explain_divergence(reference))
    assert [finding.location.source.split("# ")[-1] for finding in found] == ["axis", "bend", "sign"]


def test_without_a_replay_nothing_is_claimed_about_the_step(reference):
    report = recorded(2, tf.function, ["axis"]).explain_divergence(reference, replay=False)
    assert not about_the_step(report) and "themselves agree" not in text_of(report)
    assert any("diff --replay" in gap.reason for gap in report.unchecked)


@MODES
def test_the_experiment_leaves_the_weights_alone(wrap, reference):
    with tftrace.record() as log:
        weights = train(2, wrap, ["axis"])
    before = [weight.numpy() for weight in weights]
    assert about_the_step(log.explain_divergence(reference))
    assert all(np.array_equal(old, weight.numpy()) for old, weight in zip(before, weights))


def test_batches_that_do_not_fit_are_a_gap_with_a_remedy(reference):
    report = recorded(2, tf.function, ["axis"], rows=16).explain_divergence(reference)
    assert "computation" not in [finding.kind for finding in report.findings]
    assert any("16 and 8 rows" in gap.reason and "one batch size" in gap.remedy for gap in report.unchecked)


def test_a_budget_that_runs_out_is_a_gap(reference):
    report = recorded(2, tf.function, ["axis"]).explain_divergence(reference, time_budget=1e-6)
    assert not about_the_step(report) and "themselves agree" not in text_of(report)
    assert any("time budget" in gap.reason for gap in report.unchecked)


def test_kernels_that_add_in_any_order_raise_no_alarm(monkeypatch, reference):
    log, faulty = recorded(2, tf.function), recorded(2, tf.function, ["bend"])
    devices.imitate(monkeypatch, devices.atomics())
    assert "The steps themselves agree." in text_of(log.explain_divergence(reference))
    assert faulty.explain_divergence(reference).findings[0].location.source.endswith("# bend")


def test_a_device_that_runs_out_of_memory_is_a_gap(monkeypatch, reference):
    log = recorded(2, tf.function)
    devices.imitate(monkeypatch, devices.too_little_memory())
    report = log.explain_divergence(reference)
    assert not about_the_step(report) and "themselves agree" not in text_of(report) and report.unchecked


def test_dropout_under_xla_is_no_obstacle():
    def model():
        return kit.mlp(layers.Dropout(0.3))

    compiled = kit.recorded(lambda: kit.fit(model(), kit.table(), compiling={"jit_compile": True}))
    log = kit.recorded(lambda: (model(), kit.loop(model(), kit.batches(kit.table()))))
    assert "The steps themselves agree." in text_of(log.explain_divergence(compiled))


def test_targets_that_are_not_the_inputs_in_another_order():
    x = kit.table()[0]

    def coder():
        return keras.Sequential([keras.Input((5,)), layers.Dense(3, "tanh"), layers.Dense(5)])

    def onto_itself():
        kit.loop(coder(), ((rows, rows) for rows in map(tf.constant, np.split(x, 4))))

    report = kit.compared(lambda: kit.fit(coder(), (x[::-1], np.roll(x, 3, 0)), epochs=1), onto_itself)
    assert [(finding.kind, finding.subject) for finding in about_the_step(report)] == [("data-values", "labels")]


def test_the_page_shows_the_ops_side_by_side(reference, tmp_path):
    recorded(2, tf.function, ["bend"]).explain_divergence(reference).save_html(tmp_path / "page.html")
    table = (tmp_path / "page.html").read_text(encoding="utf-8").split('class="ops"')[1].split("</table>")[0]
    rows = table.split("<tr>")[2:]
    assert "same" in rows[0] and all(word in rows[-1] for word in ("differs", "Selu", "Elu"))


@MODES
def test_saved_steps_are_compared_in_a_child(wrap, tmp_path, capsys, monkeypatch):
    forked.start_children_at_once(monkeypatch)
    paths = [
        str(recorded(1, tf.function, path=tmp_path / "a").path),
        str(recorded(2, wrap, ["bend"], path=tmp_path / "b").path),
    ]
    assert main(["diff", *paths]) == 1
    assert "# bend" not in capsys.readouterr().out
    assert main(["diff", "--replay", *paths]) == 1
    assert capsys.readouterr().out.split("divergence[")[1].splitlines()[2].endswith("# bend")


def test_a_saved_step_that_is_missing_is_an_error(tmp_path, capsys, monkeypatch):
    forked.start_children_at_once(monkeypatch)
    paths = [str(recorded(seed, tf.function, path=tmp_path / f"{seed}").path) for seed in (1, 2)]
    for file in (tmp_path / "2.calls").iterdir():
        file.unlink()
    assert main(["diff", "--replay", *paths]) == 2
    assert "is missing" in capsys.readouterr().err


def test_a_sample_of_the_benchmark_of_changed_lines():
    outcomes = mutants.run(count=6, seed=1, rewrites=0)
    assert outcomes["found"] == outcomes["mutants"] == 6


@pytest.mark.parametrize(("name", "rewrite"), [("adversarial", 0), ("attention", 0)])
def test_a_step_that_is_only_written_otherwise_is_cleared(name, rewrite, tmp_path):
    """The GAN's second loss reads its first update. The attention calls two like layers in another order."""
    bench = mutants.Bench(tmp_path)
    log, _ = bench.record(mutants.PROGRAMS[name].replace(*mutants.REWRITES[name][rewrite]), 2, "graph")
    report = log.explain_divergence(bench.reference(name, "graph")[0])
    assert not about_the_step(report) and "The steps themselves agree." in text_of(report)


@pytest.mark.parametrize(
    ("spoil", "subject", "words"),
    [
        (lambda x, y: (x / 255, y), "inputs", "range from"),
        (lambda x, y: (x[:, ::-1], y), "inputs", "other values"),
        (lambda x, y: (x, np.roll(y, 1, 0)), "labels", "reorder"),
        (lambda x, y: (x, y + 1), "labels", "shifted by 1."),
    ],
    ids=["scaled", "columns", "labels moved", "labels shifted"],
)
def test_other_data_is_found_behind_other_seeds_and_another_order(spoil, subject, words):
    def candidate():
        kit.mlp()
        kit.fit(kit.mlp(), spoil(*kit.table()), shuffle=True)

    report = kit.explain(candidate, kit.fit_mlp)
    assert [(finding.kind, finding.subject) for finding in about_the_step(report)] == [("data-values", subject)]
    assert report.findings[0].kind == "data-values" and words in report.findings[0].message
