"""Events in, findings out. No TensorFlow."""
