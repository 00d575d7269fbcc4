import os
import signal

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# An error that tftrace would contain must fail the test instead.
os.environ["TFTRACE_STRICT"] = "1"

# A process that was started in the background inherits an ignored SIGINT, and some tests raise one.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure():
    # Imported late, so that TensorFlow sees the settings above.
    import autotuner

    autotuner.switch_off_under_keras()
