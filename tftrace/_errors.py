"""The exceptions and warnings that tftrace raises on purpose."""


class LogError(ValueError):
    """A log is missing, foreign, damaged or newer than this tftrace."""


class UnsupportedError(RuntimeError):
    """The installed TensorFlow or Keras cannot be recorded."""


class DivergenceError(AssertionError):
    """Raised by `Report.raise_for_divergence`; the message is the report."""


class DivergenceWarning(UserWarning):
    """Issued by `record(warn=True)` when a suspect is first seen."""
