"""What recording costs on an accelerator, imitated on a CPU."""

import pytest
from programs import regression_data, small_model
from stack import np, tf

import tftrace
from tftrace._capture.taps import tapping
from tftrace._compat import functions, tensors
from tftrace._graphs.library import Library
from tftrace._graphs.twin import layout
from tftrace._graphs.twin.building import TwinBuilder


def test_taps_sit_on_the_device_of_what_they_read():
    weights = tf.Variable(tf.ones([4, 4]))

    @tf.function
    def step(x):
        with tf.device("GPU:1"):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.tanh(x @ weights))
            return tape.gradient(loss, weights)

    with tftrace.record():
        concrete = step.get_concrete_function(tf.ones([2, 4]))
    (twin,) = TwinBuilder(Library(functions.atomic_of(concrete)), 1 << 20).build().definitions
    # The batch is an argument of the function, and has no device of its own.
    readers = [node for node in twin.node_def if node.op in ("L2Loss", "OptionalFromValue") and node.input[0] != "x"]
    assert [node.device for node in readers] == ["/device:GPU:1"] * 2


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_a_routine_step_does_not_wait_and_a_sample_copies_no_gradient(steps_per_execution, monkeypatch):
    waits, opened, unread = [], [], []
    deliver, deliver_late, unwrap = tapping.Delivery.deliver, tapping.Delivery.deliver_late, layout.optional_value

    def waiting(self, *args):
        waits.append(self._timeline.step)
        deliver(self, *args)

    def late(self, stamp, *args):
        unread.append((stamp.step, self._timeline.step - stamp.step))
        return deliver_late(self, stamp, *args)

    def opening(*args):
        values = unwrap(*args)
        opened.append(sum(map(tensors.byte_size, values)))
        return values

    monkeypatch.setattr(tensors, "on_host", lambda tensor: False)
    monkeypatch.setattr(tapping.Delivery, "deliver", waiting)
    monkeypatch.setattr(tapping.Delivery, "deliver_late", late)
    monkeypatch.setattr(layout, "optional_value", opening)
    model = small_model(*(tf.keras.layers.Dense(128) for _ in range(2)))
    model.compile("sgd", "mse", steps_per_execution=steps_per_execution)
    batches = tf.data.Dataset.from_tensor_slices(regression_data()).batch(8, drop_remainder=True).repeat()
    with tftrace.record(keep_gradients=0) as log:
        model.fit(batches, steps_per_epoch=2046, verbose=0)
    assert [update.iteration for update in log.updates] == [update.step + 1 for update in log.updates]
    assert len(log.updates) == 2046 and np.isfinite([gradient.target for gradient in log.gradients]).all()
    # Eight steps are sampled for each doubling.
    assert sum(step >= 1024 for step in waits) <= 2 * 8 + 2 and max(opened) < 128 * 128 * 4
    assert sum(step >= 1024 and lag <= steps_per_execution for step, lag in unread) <= 2 * 8 + 2
