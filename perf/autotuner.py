"""The end of a tf.data pipeline waits for its autotuner to wake. That can take as long again as the pipeline ran."""

import tensorflow as tf


def switch_off_under_keras():
    """For each pipeline that is given options, as those are that Keras makes from arrays."""
    usual_options = tf.data.Options.__init__

    def without_autotuner(options):
        usual_options(options)
        options.autotune.enabled = False

    tf.data.Options.__init__ = without_autotuner
