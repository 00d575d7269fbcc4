"""Views of logs and reports. No TensorFlow."""
