import gc
import os
import signal

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# An error that tftrace would contain must fail the test instead.
os.environ["TFTRACE_STRICT"] = "1"

# A process that was started in the background inherits an ignored SIGINT, and some tests raise one.
signal.signal(signal.SIGINT, signal.default_int_handler)

# With the usual thresholds, Python spends much of a test on walking TensorFlow's objects.
gc.set_threshold(50_000, 3, 3)


@pytest.fixture(scope="session", autouse=True)
def no_autotuner():
    # Imported late, so that TensorFlow sees the settings above, and the process that hands out tests never loads it.
    import autotuner

    autotuner.switch_off_under_keras()
