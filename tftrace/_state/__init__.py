"""Finds the Python state that a function reads and writes. No TensorFlow."""
