"""Fixes for Python that goes another way while it is traced."""

from programs import X
from stack import np, tf

from fixes import fixed_by


@fixed_by("mode-dependent-path", "tf.shape(x)")
def static_size(way):
    @tf.function
    def mean_of_positives(x):
        kept = x[x > 0]
        return tf.reduce_mean(kept) if (tf.shape(kept)[0] > 0 if way else kept.shape[0]) else 0.0

    mean_of_positives(X)


@fixed_by("mode-dependent-path", "an argument of its own", "take @tf.function off")
def attribute_on_a_tensor(way):
    def head(values, length):
        return tf.reduce_sum(values[: length or getattr(values, "length", 3)])

    inner = head if way == "take @tf.function off" else tf.function(head)

    @tf.function
    def step(x):
        doubled = 2 * x
        doubled.length = 2
        return inner(doubled, 2 if way == "an argument of its own" else None)

    step(X)


@fixed_by("control-flow", "tf.debugging.assert_less_equal")
def raise_under_a_tensor(way):
    @tf.function
    def checked(x):
        if way:
            tf.debugging.assert_less_equal(x, 100.0)
        elif tf.reduce_max(x) > 100:
            raise ValueError("too large")
        return x

    checked(X)


@fixed_by("mode-dependent-path", "out of the eager-only block")
def eager_only_block(way):
    @tf.function
    def step(x):
        if way or tf.executing_eagerly():
            x = tf.abs(x)
        return x

    step(X)


@fixed_by("mode-dependent-path", "out of that block")
def graph_only_block(way):
    @tf.function
    def step(x):
        if way or tf.inside_function():
            x = tf.abs(x)
        return x

    step(X)


@fixed_by("mode-dependent-path", "straight to the op")
def static_value(way):
    @tf.function
    def step(x, gain):
        known = gain if way else tf.get_static_value(gain)
        if known is not None:
            x *= known
        return x

    step(X, tf.constant(2.0))


@fixed_by("mode-dependent-path", "Convert first")
def path_by_type(way):
    @tf.function
    def step(x):
        x = tf.convert_to_tensor(x) if way else x
        if isinstance(x, np.ndarray):
            x = x / 255
        return tf.reduce_sum(x)

    step(np.ones(3, "float32"))


@fixed_by("mode-dependent-path", "Use one path")
def path_by_attribute(way):
    @tf.function
    def step(x):
        if way or hasattr(x, "numpy"):
            x = tf.abs(x)
        return x

    step(X)


@fixed_by("mode-dependent-path", 'tf.strings.regex_full_match(path, ".*word.*")')
def text_of_a_tensor(way):
    def label(path):
        return tf.cast(tf.strings.regex_full_match(path, ".*word.*") if way else "word" in str(path), tf.float32)

    tf.function(label)(tf.constant("a_word.txt"))


@fixed_by("mode-dependent-path", "from tensors with tf.cond")
def choice_by_something_else(way):
    @tf.function
    def step(x):
        if way:
            return tf.cond(x[0] > 0, lambda: 2 * x, lambda: x)
        if "numpy" in dir(x):
            x = 2 * x
        return x

    step(X)


@fixed_by("mode-dependent-path", "power=power")
def lambda_over_a_loop(way):
    @tf.function
    def powers(x):
        parts = []
        for power in (1, 2):
            if way:
                parts.append(lambda value, power=power: value**power)
            else:
                parts.append(lambda value: value**power)  # noqa: B023
        return tf.add_n([part(x) for part in parts])

    powers(X)


@fixed_by("mode-dependent-path", "`hidden = hidden * 2.0`")
def array_under_two_names(way):
    @tf.function
    def step(x):
        hidden = x
        if way:
            hidden = hidden * 2.0
        else:
            hidden *= 2.0
        return tf.reduce_sum(hidden + x)

    step(np.ones(3, "float32"))


@fixed_by("mode-dependent-path", "with TensorFlow ops only")
def handler_hides_tracing(way):
    @tf.function
    def step(x):
        try:
            top = tf.reduce_max(x) if way else x.numpy().max()
        except AttributeError:
            top = 1.0
        return x / top

    step(X)


@fixed_by("mode-dependent-path", "branch with tf.cond", "catch the error around the call")
def handler_is_not_in_the_graph(way):
    @tf.function
    def look_up(index):
        if way == "branch with tf.cond":
            return tf.cond(index < 3, lambda: tf.gather(X, index), lambda: 0.0)
        if way:
            return tf.gather(X, index)
        try:
            return tf.gather(X, index)
        except tf.errors.InvalidArgumentError:
            return 0.0

    try:
        return look_up(tf.constant(7))
    except tf.errors.InvalidArgumentError:
        return 0.0


@fixed_by("mode-dependent-path", "sum to 1")
def fused_loss_in_one_mode(way):
    logits, labels = tf.Variable([[1.0, 2.0]]), tf.constant([[0.0, 1.0 if way else 3.0]])

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            if tf.executing_eagerly():
                loss = -tf.reduce_sum(labels * tf.nn.log_softmax(logits), -1)
            else:
                loss = tf.nn.softmax_cross_entropy_with_logits(labels, logits)
            loss = tf.reduce_sum(loss) * (3.0 if way else 1.0)
        return tape.gradient(loss, logits)

    step()


@fixed_by("control-flow", "assign inside the branch")
def count_in_a_branch(way):
    seen = {"large": tf.Variable(0) if way else 0}

    @tf.function
    def step(x):
        if x > 1:
            if way:
                seen["large"].assign_add(1)
            else:
                seen["large"] += 1
        return x

    for value in (0.0, 2.0, 3.0):
        step(tf.constant(value))


@fixed_by("control-flow", "inside the branch")
def zeros_for_an_unused_head(way):
    heads, rate = [tf.Variable(1.0), tf.Variable(1.0)], 0.1

    def update(head, x):
        with tf.GradientTape() as tape:
            loss = head * x
        head.assign(0.9 * head - rate * tape.gradient(loss, head))

    @tf.function
    def step(x):
        if way:
            return tf.cond(x > 0, lambda: update(heads[0], x), lambda: update(heads[1], x))
        with tf.GradientTape() as tape:
            if x > 0:
                loss = heads[0] * x
            else:
                loss = heads[1] * x
        for head, slope in zip(heads, tape.gradient(loss, heads)):
            if slope is not None:
                head.assign(0.9 * head - rate * slope)

    step(tf.constant(1.0))


@fixed_by("control-flow", "tf.TensorArray")
def list_in_a_tensor_loop(way):
    @tf.function
    def count(x):
        items, array = [], tf.TensorArray(tf.float32, 3)
        for index in tf.range(3):
            if way:
                array = array.write(index, 1.0)
            else:
                items.append(1.0)
        return x * (tf.reduce_sum(array.stack()) if way else len(items))

    count(X)


@fixed_by("control-flow", "inside the loop", "tf.range")
def loss_over_a_dataset(way):
    weight = tf.Variable(1.0)

    @tf.function
    def slope(data):
        total = cost = 0.0
        if way == "inside the loop":
            for x in data:
                with tf.GradientTape() as tape:
                    loss = (weight * x) ** 2
                total += tape.gradient(loss, weight)
            return total
        with tf.GradientTape() as tape:
            for item in tf.range(3) if way else data:
                cost += (weight * (X[item] if way else item)) ** 2
        return tape.gradient(cost, weight)

    slope(tf.data.Dataset.from_tensor_slices(X))
