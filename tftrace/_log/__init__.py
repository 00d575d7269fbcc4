"""Event types, their buffer in memory and their format on disk. No TensorFlow."""
