import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# An error that tftrace would contain must fail the test instead.
os.environ["TFTRACE_STRICT"] = "1"
