"""Four training steps as text, and the ways to change one of their lines: for the worse, or harmlessly."""

import ast
import copy
import textwrap

_FRAME = """\
import numpy as np
import tensorflow as tf
from tensorflow import keras

layers = keras.layers


def train(seed, wrap):
    keras.utils.set_random_seed(seed)
    rng = np.random.default_rng(0)
{body}
    step, start = wrap(step), [weight.numpy() for weight in weights]
    order = np.random.default_rng(seed).permutation(24)
    for rows in np.tile(order, 2).reshape(8, 6)[:6]:
        step(tf.constant(x[rows]), tf.constant(y[rows]))
    return start, [weight.numpy() for weight in weights]
"""

# A line that ends in # may be changed.
_BODIES = {
    "convolutional": """
    x, y = rng.normal(size=(24, 6, 6, 2)).astype("float32"), rng.integers(0, 3, 24)
    first = layers.Conv2D(4, 3, padding="same", activation="relu")  #
    norm = layers.BatchNormalization(epsilon=0.01)  #
    second = layers.Conv2D(4, 3, padding="same", activation="tanh")  #
    drop = layers.Dropout(0.25)  #
    head = layers.Dense(3)

    def model(images, training):
        scaled = images * 0.5 + 0.1  #
        hidden = norm(first(scaled), training=training)
        hidden = tf.nn.leaky_relu(hidden, alpha=0.2)  #
        hidden = hidden + 0.5 * second(hidden)  #
        pooled = tf.reduce_mean(hidden, axis=[1, 2])  #
        return head(drop(pooled, training=training))

    model(x[:1], False)
    weights = [weight for layer in (first, norm, second, head) for weight in layer.trainable_weights]
    optimizer = keras.optimizers.SGD(0.1, momentum=0.8)  #

    def step(images, labels):
        with tf.GradientTape() as tape:
            logits = model(images, True)
            targets = tf.one_hot(labels, 3) * 0.9 + 0.03  #
            surprise = -targets * tf.nn.log_softmax(logits, axis=1)  #
            loss = tf.reduce_mean(tf.reduce_sum(surprise, axis=1))  #
            loss += 0.01 * tf.reduce_sum(tf.square(head.kernel))  #
        gradients = tape.gradient(loss, weights)
        gradients = [tf.clip_by_norm(gradient, 0.3) for gradient in gradients]  #
        optimizer.apply_gradients(zip(gradients, weights))
    """,
    "recurrent": """
    x, y = rng.integers(1, 9, (24, 3)), rng.normal(size=(24, 1)).astype("float32")
    embed, head = layers.Embedding(9, 4, embeddings_initializer="he_normal"), layers.Dense(1)
    reader = layers.SimpleRNN(4, activation="tanh", return_sequences=True)  #
    gate, fresh = layers.Dense(4), layers.Dense(4)

    def cell(state, item):
        both = tf.concat([state, item], 1)
        keep = tf.sigmoid(gate(both) + 0.5)  #
        new = tf.tanh(fresh(both) * 1.5)  #
        return keep * state + (1.0 - keep) * new  #

    def model(tokens):
        items = reader(embed(tokens) * 2.0)  #
        state = items[:, 0]
        for at in range(1, 3):
            state = cell(state, items[:, at])
        return head(tf.nn.elu(state))  #

    model(x[:1])
    weights = [weight for layer in (embed, reader, gate, fresh, head) for weight in layer.trainable_weights]
    speeds = [tf.Variable(tf.zeros(weight.shape), trainable=False) for weight in weights]

    def step(tokens, wanted):
        with tf.GradientTape() as tape:
            error = model(tokens) - wanted * 0.8  #
            loss = tf.reduce_mean(tf.sqrt(tf.square(error) + 0.1))  #
        for weight, speed, gradient in zip(weights, speeds, tape.gradient(loss, weights)):
            speed.assign(0.7 * speed + tf.convert_to_tensor(gradient))  #
            weight.assign_sub(0.05 * speed)  #
    """,
    "attention": """
    x, y = rng.normal(size=(24, 4, 4)).astype("float32"), rng.integers(0, 2, (24, 1)).astype("float32")
    query, key, value, wide, narrow, head = (layers.Dense(size) for size in (4, 4, 4, 8, 4, 1))
    norm = layers.LayerNormalization(epsilon=0.05)  #
    future = tf.constant(np.triu(np.ones((4, 4), "float32"), 1))

    def model(items):
        scores = tf.matmul(query(items), key(items), transpose_b=True)
        scores = scores / 2.0  #
        scores = scores - 1e9 * future
        shares = tf.nn.softmax(scores, axis=2)  #
        mixed = items + 0.7 * tf.matmul(shares, value(items))  #
        mixed = norm(mixed)
        hidden = tf.nn.gelu(wide(mixed))  #
        mixed = mixed + narrow(hidden)  #
        return head(tf.reduce_mean(mixed, axis=1))  #

    model(x[:1])
    weights = [weight for layer in (query, value, wide, narrow, head, norm) for weight in layer.trainable_weights]
    weights.append(key.kernel)
    optimizer = keras.optimizers.Adam(0.01, beta_1=0.8, epsilon=0.01)  #

    def step(items, labels):
        with tf.GradientTape() as tape:
            logits = model(items)
            losses = tf.nn.softplus(logits) - labels * logits  #
            loss = tf.reduce_mean(losses * (1.0 + labels))  #
        gradients = tape.gradient(loss, weights)
        gradients = [gradient + 0.02 * weight for gradient, weight in zip(gradients, weights)]  #
        optimizer.apply_gradients(zip(gradients, weights))
    """,
    "adversarial": """
    x, y = (rng.normal(size=(24, width)).astype("float32") for width in (3, 2))
    grow, draw, look, judge = (layers.Dense(size) for size in (5, 3, 6, 1))

    def maker(codes):
        hidden = tf.nn.relu(grow(codes))  #
        return tf.tanh(draw(hidden)) * 2.0  #

    def critic(rows):
        hidden = tf.nn.leaky_relu(look(rows), alpha=0.3)  #
        return judge(hidden * 1.5)  #

    critic(maker(y[:1]))
    made, judging = grow.trainable_weights + draw.trainable_weights, look.trainable_weights + judge.trainable_weights
    weights = made + judging
    for_critic = keras.optimizers.RMSprop(0.01, rho=0.8, epsilon=0.001)  #
    for_maker = keras.optimizers.SGD(0.1)  #

    def step(real, codes):
        noisy = real + 0.1 * tf.random.stateless_normal(real.shape, [seed, 1])  #
        with tf.GradientTape() as tape:
            on_real = tf.reduce_mean(tf.nn.softplus(-critic(noisy)))  #
            on_fake = tf.reduce_mean(tf.nn.softplus(critic(maker(codes))))  #
            loss = on_real + on_fake * 0.9  #
        for_critic.apply_gradients(zip(tape.gradient(loss, judging), judging))
        with tf.GradientTape() as tape:
            fake = maker(codes)
            fooled = tf.reduce_mean(tf.square(critic(fake) - 1.0))  #
            loss = fooled + 0.2 * tf.reduce_mean(tf.abs(fake))  #
        for_maker.apply_gradients(zip(tape.gradient(loss, made), made))
    """,
}
PROGRAMS = {name: _FRAME.format(body=body.strip("\n").rstrip()) for name, body in _BODIES.items()}

# Each is the same function, written in another way.
REWRITES = {
    "convolutional": [
        ("images * 0.5 + 0.1", "(images + 0.2) / 2.0"),
        ("tf.nn.leaky_relu(hidden, alpha=0.2)", "tf.maximum(hidden, 0.2 * hidden)"),
        ("tf.reduce_mean(hidden, axis=[1, 2])", "tf.reduce_sum(hidden, axis=[1, 2]) / 36.0"),
        ("tf.nn.log_softmax(logits, axis=1)", "(logits - tf.reduce_logsumexp(logits, 1, keepdims=True))"),
        ("tf.reduce_mean(tf.reduce_sum(surprise, axis=1))", "tf.reduce_sum(surprise) / 6.0"),
        ("0.01 * tf.reduce_sum(tf.square(head.kernel))", "0.02 * tf.nn.l2_loss(head.kernel)"),
    ],
    "recurrent": [
        ("tf.sigmoid(gate(both) + 0.5)", "0.5 + 0.5 * tf.tanh((gate(both) + 0.5) / 2.0)"),
        ("keep * state + (1.0 - keep) * new", "new + keep * (state - new)"),
        ("tf.sqrt(tf.square(error) + 0.1)", "(error * error + 0.1) ** 0.5"),
        ("weight.assign_sub(0.05 * speed)", "weight.assign(weight - speed / 20.0)"),
    ],
    "attention": [
        (
            "tf.matmul(query(items), key(items), transpose_b=True)",
            'tf.einsum("bkd,bqd->bqk", key(items), query(items))',
        ),
        ("scores / 2.0", "0.5 * scores"),
        ("scores - 1e9 * future", "tf.where(future > 0, -1e9, scores)"),
        ("tf.nn.softmax(scores, axis=2)", "tf.exp(tf.nn.log_softmax(scores))"),
        ("tf.nn.softplus(logits) - labels * logits", "tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)"),
    ],
    "adversarial": [
        ("tf.nn.softplus(-critic(noisy))", "-tf.math.log_sigmoid(critic(noisy))"),
        ("tf.tanh(draw(hidden)) * 2.0", "4.0 * tf.sigmoid(2.0 * draw(hidden)) - 2.0"),
        ("on_real + on_fake * 0.9", "tf.add_n([0.9 * on_fake, on_real])"),
        ("tf.square(critic(fake) - 1.0)", "tf.math.squared_difference(1.0, critic(fake))"),
    ],
}

_OTHER_NAMES = {
    "reduce_mean": ("reduce_sum", "reduce_max"),
    "reduce_sum": ("reduce_mean",),
    "tanh": ("sigmoid", "sin"),
    "sigmoid": ("tanh",),
    "relu": ("elu", "softplus"),
    "elu": ("relu", "selu"),
    "gelu": ("relu", "silu"),
    "softplus": ("relu", "sigmoid"),
    "softmax": ("log_softmax",),
    "log_softmax": ("softmax",),
    "square": ("abs",),
    "abs": ("square",),
    "sqrt": ("exp",),
    "assign_sub": ("assign_add",),
    "same": ("valid",),
}
_OTHER_OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}


def _changes_of(node, parent):
    """What can take the place of one node of a line."""
    if isinstance(node, ast.Constant) and type(node.value) is float:
        yield from (ast.Constant(round(node.value * factor, 6)) for factor in (0.5, 1.1))
    if isinstance(node, ast.Constant) and isinstance(parent, ast.keyword) and parent.arg == "axis":
        yield ast.Constant(node.value - 1)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield from map(ast.Constant, _OTHER_NAMES.get(node.value, ()))
    if isinstance(node, ast.Attribute):
        yield from (ast.Attribute(node.value, name) for name in _OTHER_NAMES.get(node.attr, ()))
    if isinstance(node, ast.BinOp):
        yield ast.BinOp(node.left, _OTHER_OPERATORS[type(node.op)](), node.right)
        yield node.left if isinstance(node.right, ast.Constant) else node.right
    if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("tf."):
        yield node.args[0]
        yield ast.Call(ast.parse("tf.stop_gradient").body[0].value, [node], [])


def mutants_of(name):
    """Each program that differs in one line, after the number of that line."""
    lines = PROGRAMS[name].splitlines()
    for number, line in enumerate(lines, 1):
        if not line.endswith("#"):
            continue
        indent, tree = line[: len(line) - len(line.lstrip())], ast.parse(textwrap.dedent(line))
        places = [(parent, node) for parent in ast.walk(tree) for node in ast.iter_child_nodes(parent)]
        for place, (parent, node) in enumerate(places):
            for change in _changes_of(node, parent):
                changed = copy.deepcopy(tree)
                target = [each for holder in ast.walk(changed) for each in ast.iter_child_nodes(holder)][place]
                text = indent + ast.unparse(_Replacing(target, change).visit(changed))
                yield number, "\n".join([*lines[: number - 1], text, *lines[number:]]) + "\n"


class _Replacing(ast.NodeTransformer):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def visit(self, node):
        return self.new if node is self.old else super().visit(node)
