"""Scripts that do not repeat, one for each source of chance, each with the edit that its finding asks for."""

from typing import NamedTuple

TEMPLATE = """
import datetime, glob, os, random, tempfile, time
import numpy as np
import tensorflow as tf
keras = tf.keras
{seed}
x = np.linspace(-1, 1, 96, dtype="float32").reshape(32, 3)
y = np.sin(3 * x[:, :1])
WORDS = "oak ash elm fir yew bay box fig".split()
extra, data, shuffle = [], None, False
{body}
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh"), *extra, keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(*([x, y] if data is None else [data]), epochs=2, shuffle=shuffle, verbose=0)
"""
SEED = "keras.utils.set_random_seed(0)"
# Another source in every script, which never reaches the training.
IDLE = "print(np.random.default_rng().random(), time.time(), list(set(WORDS)))\n"
# Elements take so unequally long that two threads do not keep their order, unless a batch follows and is fused in.
UNEVEN = """
def uneven(row, label):
    pause = tf.numpy_function(lambda: np.float32(time.sleep(PAUSES.random() / 200) or 0), [], tf.float32)
    with tf.control_dependencies([pause]):
        return tf.identity(row), label
PAUSES = type("System", (), {"random": staticmethod(lambda: open("/dev/urandom", "rb").read(1)[0] / 255)})
rows = tf.data.Dataset.from_tensor_slices((x, y))
"""
# A layer whose last bits differ from call to call, unless `is_ordered()`.
WOBBLING = """
def wobble():
    return np.float32(1 if is_ordered() else 1 + open("/dev/urandom", "rb").read(1)[0] * 1e-6)
class Wobbling(keras.layers.Layer):
    def call(self, rows):
        return rows * tf.reshape(tf.numpy_function(wobble, [], tf.float32), [])
extra = [Wobbling()]
"""
# The tests install it as a package.
LIBRARY = """
import numpy as np
SOURCE = np.random.default_rng()
def jitter(rows, seed=None):
    source = SOURCE if seed is None else np.random.default_rng(seed)
    return rows + source.normal(0, 0.1, rows.shape).astype("float32")
"""


class Program(NamedTuple):
    body: str
    subject: str
    # Text in the finding's line.
    line: str
    # The cure replaces the one text with the other.
    cure: tuple
    seed: str = SEED
    # Words of the fix that the cures apply.
    quote: str = ""
    # For the fix's other ways out.
    other_cures: tuple = ()

    def source(self, cure=("", "")):
        text = TEMPLATE.format(seed=self.seed, body=IDLE + self.body)
        assert cure[0] in text
        return text.replace(*cure)


def seeded_before(line, seed=SEED):
    return line, f"{seed}\n{line}"


def after_the_imports(*statements):
    return "keras = tf.keras", "\n".join([*statements, "keras = tf.keras"])


GENERATOR, CLOCK = "an unseeded generator", "the clock or the process"
WITHOUT_NUMPY = f"{SEED}; np.random.seed()"
PROGRAMS = {
    "default_rng": Program(
        "noise = np.random.default_rng( )\nx += noise.normal(size=x.shape)",
        GENERATOR,
        "noise = np.random.default_rng",
        ("default_rng( )", "default_rng(0)"),
        quote="Give it a seed where it is made",
    ),
    "random_state": Program(
        "fixed = np.random.RandomState(3)\norder = np.random.RandomState().permutation(32)\n"
        "x, y = x[order][:20], y[order][:20]",
        GENERATOR,
        "RandomState().permutation",
        ("RandomState()", "RandomState(0)"),
    ),
    "python_generator": Program(
        "picker = random.Random()\nx = x * picker.uniform(1, 2)", GENERATOR, "picker =", ("Random()", "Random(0)")
    ),
    "tensorflow_generator": Program(
        "source = tf.random.Generator.from_non_deterministic_state()\nx = x + source.normal(x.shape).numpy()",
        GENERATOR,
        "source =",
        ("from_non_deterministic_state()", "from_seed(0)"),
    ),
    "generator_of_a_library": Program(
        "import augmenter\nx = augmenter.jitter(x)",
        GENERATOR,
        "import augmenter",
        ("jitter(x)", "jitter(x, seed=0)"),
        quote="Pass the library a seed",
        other_cures=(("x = augmenter", "augmenter.SOURCE = np.random.default_rng(0)\nx = augmenter"),),
    ),
    "numpy_global": Program(
        "print(np.random.rand())\nx = x + np.random.normal(size=x.shape)",
        "NumPy's global generator",
        "np.random.normal",
        seeded_before("x = x + np.random.normal"),
        WITHOUT_NUMPY,
        quote="np.random.seed(0) is enough",
    ),
    "numpy_global_in_scikit_learn": Program(
        "from sklearn.model_selection import train_test_split\nx, _, y, _ = train_test_split(x, y)",
        "NumPy's global generator",
        "train_test_split(x, y)",
        seeded_before("x, _, y, _ =", "np.random.seed(0)"),
        WITHOUT_NUMPY,
    ),
    "keras_initializers": Program(
        "",
        "Python's random module",
        "keras.Sequential",
        seeded_before("model = keras.Sequential"),
        "tf.random.set_seed(0); np.random.seed(0)",
        quote="seeds only TensorFlow",
    ),
    "tensorflow_global": Program(
        "data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(32).batch(8)",
        "TensorFlow's random ops",
        ".shuffle(32)",
        seeded_before("data = tf.data"),
        f"{SEED}; tf.random.set_seed(None)",
        quote="tf.random.set_seed(0) is enough",
        other_cures=(seeded_before("data = tf.data", "tf.random.set_seed(0)"),),
    ),
    "seed_from_the_clock": Program(
        "os.makedirs(f'run-{time.time_ns()}')\nstamp = time.time_ns() % 2**31\nkeras.utils.set_random_seed(stamp)",
        CLOCK,
        "stamp = time.time_ns()",
        ("time.time_ns() % 2**31", "7"),
        quote="Use a fixed number",
    ),
    "seed_from_the_date": Program(
        "x = x + np.random.RandomState(datetime.datetime.now().microsecond).normal(size=x.shape)",
        CLOCK,
        "datetime.now()",
        ("datetime.datetime.now().microsecond", "7"),
    ),
    "seed_from_the_process": Program(
        "os.kill(os.getpid( ), 0)\nextra = [keras.layers.Dropout(0.5, seed=os.getpid())]",
        CLOCK,
        "Dropout(",
        ("os.getpid()", "7"),
    ),
    "set_of_two": Program(
        "classes = list({name for name in ('cat', 'dog')})\ny = y + classes.index('cat')",
        "the order of a set",
        "classes =",
        ("classes = list(", "classes = sorted("),
    ),
    "set_in_a_loop": Program(
        "known = set(WORDS) - {'oak'}\nids = {word: at for at, word in enumerate(known)}\n"
        "x[:7, 0] = [ids[word] for word in WORDS[1:]]",
        "the order of a set",
        "known =",
        ("enumerate(known)", "enumerate(sorted(known))"),
        quote="around the set",
    ),
    "hashing_trick": Program(
        "import zlib\nx[:8, 0] = [hash(word) % 100 / 100 for word in WORDS]",
        "the hash seed",
        "hash(word)",
        ("hash(word)", "zlib.crc32(word.encode())"),
        quote="zlib.crc32",
    ),
    "folder": Program(
        "names = glob.glob('shards/*')\nx[:8, 0] = [int(name[7:]) for name in names]",
        "the order of a folder's files",
        "names =",
        ("glob.glob('shards/*')", "sorted(glob.glob('shards/*'))"),
        quote="around the listing",
    ),
    "parallel_map": Program(
        UNEVEN + "def noisy(row, label):\n    row, label = uneven(row, label)\n"
        "    return row + tf.random.normal(tf.shape(row)), label\n"
        "data = rows.map(noisy, num_parallel_calls=4).batch(8)",
        "a parallel stage of a pipeline",
        "rows.map(noisy",
        (", num_parallel_calls=4", ""),
        quote="Remove num_parallel_calls",
        other_cures=(("normal(tf.shape(row))", "stateless_normal(tf.shape(row), tf.bitcast(row[:2], tf.int32))"),),
    ),
    "unordered_map": Program(
        UNEVEN + "data = rows.map(uneven, num_parallel_calls=4, deterministic=False).take(32).batch(4)",
        "a pipeline with deterministic=False",
        "rows.map(uneven",
        ("deterministic=False", "deterministic=True"),
        quote="Set deterministic=True",
    ),
    "unordered_options": Program(
        UNEVEN + "options = tf.data.Options()\noptions.deterministic = False\n"
        "data = rows.map(uneven, 4).take(32).batch(4)\ndata = data.with_options(options)",
        "a pipeline with deterministic=False",
        "with_options",
        ("deterministic = False", "deterministic = True"),
    ),
    "kernels": Program(
        # It imitates a GPU's atomic additions, which op determinism switches off.
        "from tensorflow.python.framework.config import is_op_determinism_enabled as is_ordered" + WOBBLING,
        "kernels that add in any order",
        "",
        after_the_imports("tf.config.experimental.enable_op_determinism()"),
        quote="enable_op_determinism()",
    ),
    "threads": Program(
        "is_ordered = lambda: tf.config.threading.get_inter_op_parallelism_threads() == 1" + WOBBLING,
        "the timing of TensorFlow's threads",
        "",
        after_the_imports(
            "tf.config.threading.set_inter_op_parallelism_threads(1)",
            "tf.config.threading.set_intra_op_parallelism_threads(1)",
        ),
        quote="set_inter_op_parallelism_threads(1)",
    ),
}
