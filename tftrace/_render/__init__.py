"""Shows logs and reports as text, HTML and the formats of other tools. It needs no TensorFlow."""
