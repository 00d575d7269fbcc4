"""The only code that knows the private parts of TensorFlow and Keras."""
