"""Declares the options, the marker and the fixture that pytest loads in every run.

It is installed as the top-level module `_tftrace_pytest`, so that loading it does not import tftrace.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pluggy import Result

    from tftrace import Log

_FIXTURE = "tftrace_log"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tftrace")
    group.addoption("--tftrace", action="store_true", help="fail each test whose TensorFlow graphs diverge from eager")
    group.addoption(
        "--tftrace-fail-inconclusive",
        action="store_true",
        help="also fail a checked test in which a divergence could not be ruled out",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "tftrace(enabled=True, *, max_traces=None, ignore=(), replay=True, fail_inconclusive=False, "
        "**record_options): "
        "fail this test if its TensorFlow graphs diverge from eager",
    )


@pytest.fixture
def tftrace_log(request: pytest.FixtureRequest) -> Iterator[Log]:
    """The test's own recording, a tftrace.Log. The test fails if its graphs diverge from eager."""
    from tftrace._pytest.check import Check

    check = Check(request.node)
    try:
        yield check.start_now()
    finally:
        check.stop()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Result[None], None]:
    __tracebackhide__ = True
    wanted = item.config.getoption("tftrace") or item.get_closest_marker("tftrace")
    if wanted or _FIXTURE in getattr(item, "fixturenames", ()):
        from tftrace._pytest.check import run_checked

        yield from run_checked(item)
    else:
        yield
