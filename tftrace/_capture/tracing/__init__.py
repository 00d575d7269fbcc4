"""Records each trace of a tf.function, and watches the Python state that it read."""
