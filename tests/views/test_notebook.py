import html
import re
import sys

import pytest

CELLS = [
    """
import tensorflow as tf, tftrace
scale = 1.0
@tf.function
def scaled(x):
    return x * scale  # <b>in a cell</b>
""",
    """
with tftrace.record() as log:
    scaled(tf.ones(2))
    scale = 2.0
    scaled(tf.ones(2))
log
""",
    "log.explain_divergence()",
]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """What each cell displays in a real kernel, by MIME type."""
    pytest.importorskip("ipykernel")
    from jupyter_client import KernelManager

    directory = tmp_path_factory.mktemp("kernel")
    sockets = {"transport": "ipc", "ip": str(directory / "k")} if sys.platform == "linux" else {}
    manager = KernelManager(connection_file=str(directory / "kernel.json"), **sockets)
    manager.start_kernel(cwd=str(directory))
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(timeout=120)
        return [execute(client, cell) for cell in CELLS]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def execute(client, cell):
    shown = {}
    reply = client.execute_interactive(
        cell, timeout=600, output_hook=lambda m: shown.update(m["content"].get("data", {}))
    )
    assert reply["content"]["status"] == "ok", reply["content"]
    return shown


def words(markup):
    return html.unescape(re.sub("<[^>]*>", "", markup))


def test_a_log_displays_its_functions(outputs):
    assert "1 function, 1 trace, 2 calls" in outputs[1]["text/plain"]
    assert "scaled 1 trace, 2 calls, Cell In[1]:" in words(outputs[1]["text/html"])


def test_a_report_displays_the_source_of_the_cell(outputs):
    for shown in (outputs[2]["text/plain"], words(outputs[2]["text/html"])):
        assert "divergence[stale-state]" in shown
        assert "Cell In[1]:" in shown
        assert "return x * scale  # <b>in a cell</b>" in shown
