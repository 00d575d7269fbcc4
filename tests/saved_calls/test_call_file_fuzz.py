"""A damaged file of saved calls gives a LogError or a refusal, and a hostile one reaches nothing outside."""

import shutil
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import forked
import msgspec
import night_programs as night
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from programs import recorded
from stack import tf

import tftrace
from tftrace._cli.main import main
from tftrace._compat import internals
from tftrace._log.disk import call_file
from tftrace._log.events import InternalError, SavedCall
from tftrace._log.evidence import NotReplayed
from tftrace._replay.saved import session

QUICK = settings(
    max_examples=120, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
AWKWARD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**40,
    2**62,
    0.5,
    "",
    "float64",
    "resource",
    "string",
    "../x",
    [],
    [0],
    [2**40],
    {},
]


def new_pool():
    return ProcessPoolExecutor(1, forked.CONTEXT)


class Sound:
    """A log with one file, whose parts a test can change and sign again."""

    def __init__(self, folder):
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1.0]), 0.0)

        def loss(weight, word):
            doubled = tf.numpy_function(lambda value: 2 * value, [table.lookup(word)], tf.float32)
            return tf.cond(weight > 0, lambda: weight * doubled, lambda: weight)

        self.path = recorded(night.own_loop, loss, [(tf.constant("a"),)], path=folder / "sound.tftrace").path
        self.events = tftrace.load(self.path).events
        (self.saved,) = [each for each in self.events if isinstance(each, SavedCall) and each.occasion.value != "step"]
        self.file = call_file.path_of(self.path, self.saved)
        contents, self.blobs = call_file.read(self.path, self.saved)
        self.contents = msgspec.msgpack.encode(contents)
        self.root = contents.graphs[0].functions[0].blob
        # As in the command, a child replays. This one serves many files.
        self.pool = new_pool()

    def replay(self, contents=None, blobs=None):
        written = call_file.write(self.path, "changed", contents or self.contents, blobs or self.blobs)
        signed = SavedCall(self.saved.occasion, self.saved.function, self.saved.trace, *written)
        events = [signed if event is self.saved else event for event in self.events]
        replayed = self.pool.submit(session.replay, self.path, events, 60).result()
        assert [event for event in replayed.events if isinstance(event, InternalError)] == []
        assert all(written.name in str(refusal) for refusal in replayed.refusals)
        return replayed

    def replay_unless_fatal(self, **changed):
        """A forged graph can crash TensorFlow itself, which the command survives and reports."""
        try:
            assert self.replay(**changed).events
        except BrokenProcessPool:
            self.pool = new_pool()

    def with_graph(self, change):
        definition = internals.parse_function_def(self.blobs[self.root])
        change(definition)
        return self.replay(
            blobs=[definition.SerializeToString() if at == self.root else blob for at, blob in enumerate(self.blobs)]
        )


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    made = Sound(tmp_path_factory.mktemp("fuzz"))
    yield made
    made.pool.shutdown()


def slots(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [slot for key in keys for slot in [(value, key), *slots(value[key])]]


def test_the_undamaged_file_is_replayed(sound):
    assert [type(event).__name__ for event in sound.replay().events] == ["ReplayStarted", "Replayed"]


@QUICK
@given(data=st.data())
def test_any_change_of_its_bytes_is_refused(sound, data):
    whole = sound.file.read_bytes()
    start, removed = data.draw(st.integers(0, len(whole) - 1)), data.draw(st.integers(1, 4))
    inserted = data.draw(st.binary(min_size=removed, max_size=removed) | st.just(b""))
    changed = whole[:start] + inserted + whole[start + removed :]
    sound.file.with_name("changed.call").write_bytes(changed)
    if changed != whole:
        with pytest.raises(tftrace.LogError, match=r"changed\.call is damaged"):
            call_file.read(sound.path, msgspec.structs.replace(sound.saved, file="changed.call"))


@QUICK
@given(data=st.data())
def test_wrong_values_under_a_right_checksum(sound, data):
    contents = msgspec.msgpack.decode(sound.contents)
    # The settings would stay with this process.
    places = [slot for slot in slots(contents) if slot[0] is not contents["compilers"]]
    container, key = places[data.draw(st.integers(0, len(places) - 1))]
    container[key] = data.draw(st.sampled_from(AWKWARD))
    sound.replay_unless_fatal(contents=msgspec.msgpack.encode(contents))


@QUICK
@given(data=st.data())
def test_damaged_blobs_under_a_right_checksum(sound, data):
    blobs = list(sound.blobs)
    at = data.draw(st.integers(0, len(blobs) - 1) | st.just(sound.root))
    start, inserted = data.draw(st.integers(0, len(blobs[at]))), data.draw(st.binary(max_size=2))
    blobs[at] = blobs[at][:start] + inserted + blobs[at][start + len(inserted) :]
    sound.replay_unless_fatal(blobs=blobs)


def text_node(definition, name, text):
    node = definition.node_def.add(name=name, op="Const")
    node.attr["dtype"].type = tf.string.as_datatype_enum
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(text))
    return f"{name}:output:0"


def test_a_write_that_was_put_into_the_graph_is_left_out(sound, tmp_path):
    def add_write(definition):
        inputs = [text_node(definition, "name", str(tmp_path / "made")), text_node(definition, "text", "x")]
        definition.node_def.add(name="write", op="WriteFile", input=inputs)
        definition.signature.control_output.append("write")
        definition.control_ret["write"] = "write"

    assert [type(event).__name__ for event in sound.with_graph(add_write).events] == ["ReplayStarted", "Replayed"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("op", "attr"),
    [
        *(
            (op, None)
            for op in ("Abort", "ReadFile", "RemoteCall", "MapDataset", "Send", "SymbolicGradient", "saved_0")
        ),
        ("ImmutableConst", "memory_region_name"),
        ("FixedUnigramCandidateSampler", "vocab_file"),
        ("DebugIdentityV2", None),
        ("CreateSummaryDbWriter", None),
    ],
)
def test_an_op_that_may_reach_outside_is_refused(sound, op, attr):
    def add_op(definition):
        node = definition.node_def.add(name="added", op=op)
        if attr:
            node.attr[attr].s = b"a file"

    (refusal,) = [event for event in sound.with_graph(add_op).events if isinstance(event, NotReplayed)]
    assert f"holds the op {op}," in refusal.reason


@pytest.mark.parametrize("callee", ["WriteFile", "itself"])
def test_a_call_of_anything_but_another_saved_function_is_damage(sound, callee):
    def add_call(definition):
        node = definition.node_def.add(name="added", op="StatefulPartitionedCall")
        node.attr["f"].func.name = definition.signature.name if callee == "itself" else callee

    assert len(sound.with_graph(add_call).refusals) == 1


def test_nodes_that_wait_for_each_other_are_damage(sound):
    def add_cycle(definition):
        definition.node_def.add(name="one", op="NoOp", input=["^other"])
        definition.node_def.add(name="other", op="NoOp", input=["^one"])

    assert len(sound.with_graph(add_cycle).refusals) == 1


def grow(file):
    with file.open("r+b") as opened:
        opened.truncate(call_file.MAX_FILE_BYTES + 1)


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "is damaged"),
        (grow, "is too large"),
        (lambda file: shutil.rmtree(file.parent), "is missing"),
    ],
)
def test_the_command_refuses_clearly_and_the_log_still_opens(sound, harm, words, tmp_path, capsys, monkeypatch):
    forked.start_children_at_once(monkeypatch)
    path = shutil.copy(sound.path, tmp_path)
    (tmp_path / sound.file.parent.name).mkdir()
    harm(type(tmp_path)(shutil.copy(sound.file, tmp_path / sound.file.parent.name)))
    assert main(["replay", path]) == 2
    assert f"{sound.file.name} {words}" in capsys.readouterr().err
    assert len(tftrace.load(path).events) == len(sound.events)
