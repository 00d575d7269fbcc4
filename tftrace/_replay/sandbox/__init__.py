"""Keeps replayed Python from leaving a trace: patches TensorFlow, screens each statement, and undoes its writes."""
