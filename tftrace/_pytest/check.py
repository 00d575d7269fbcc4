"""Records one test and judges it."""

import importlib
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any, Optional

import pytest

from tftrace._deferred import DeferredRecording
from tftrace._explain.explanation import Verdict
from tftrace._explain.silence import parse_rules
from tftrace._explain.wording import count
from tftrace._log.events import Trace
from tftrace._logbook import Log
from tftrace._render import text
from tftrace._render.overview import Outline

if TYPE_CHECKING:
    from pluggy import Result

_STARTED_BY_FIXTURE = pytest.StashKey["Check"]()


class Check:
    """Records one test, from its start to its judgement."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        marker = item.get_closest_marker("tftrace")
        try:
            if marker is None:
                self._configure()
            else:
                self._configure(*marker.args, **marker.kwargs)
        except (TypeError, ValueError) as error:
            raise _failure(f"@pytest.mark.tftrace: {error}") from None

    def _configure(
        self,
        enabled: bool = True,
        *,
        max_traces: Optional[int] = None,
        ignore: Iterable[str] = (),
        replay: bool = True,
        fail_inconclusive: bool = False,
        **record_options: Any,
    ) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"the first argument must be True or False, not {enabled!r}")
        if max_traces is not None and (type(max_traces) is not int or max_traces < 0):
            raise ValueError(f"max_traces must be a whole number, 0 or more, not {max_traces!r}")
        parse_rules(ignore)
        self.enabled, self._max_traces, self._ignore, self._replay = enabled, max_traces, ignore, replay
        self._fail_inconclusive = fail_inconclusive or self._item.config.getoption("tftrace_fail_inconclusive", False)
        self._recording = DeferredRecording(**record_options)

    def start(self) -> None:
        self._recording.start()

    def start_now(self) -> Log:
        importlib.import_module("tensorflow")
        self.start()
        if self._recording.log is None:
            raise _failure(f"tftrace could not record this test: {self._recording.error}")
        self._item.stash[_STARTED_BY_FIXTURE] = self
        return self._recording.log

    def stop(self, error: Optional[BaseException] = None) -> None:
        self._recording.stop(error)
        # pytest keeps every item to the end of the session, and the log keeps models alive.
        if _STARTED_BY_FIXTURE in self._item.stash:
            del self._item.stash[_STARTED_BY_FIXTURE]

    def judge(self, *, test_failed: bool) -> list[str]:
        """Returns the reasons to fail a test that passed. Anything else worth reading goes into the test's report."""
        log = self._recording.log
        if log is None:
            return [f"tftrace could not record this test: {self._recording.error}"] if self._recording.error else []
        report = log.explain_divergence(replay=self._replay, ignore=self._ignore)
        explanation = report._explanation
        # Most suites have tests that run no graph.
        is_open = explanation.verdict is Verdict.INCONCLUSIVE and not explanation.has_nothing_to_judge
        fails = report.diverged or (is_open and self._fail_inconclusive)
        reasons = [str(report)] if fails and not test_failed else []
        if not reasons and (report.findings or report.unchecked):
            self._item.add_report_section("call", "tftrace", str(report))
        return reasons + self._over_budget(log)

    def _over_budget(self, log: Log) -> list[str]:
        if self._max_traces is None:
            return []
        reasons = []
        for function in Outline(log.events).functions():
            traces = _counted(function.traces)
            if len(traces) > self._max_traces and not function.is_internal:
                where = f" ({text.place(function.definition)})" if function.definition else ""
                times = count(len(traces), "time")
                lines = [f"{function.name}{where} was traced {times}; max_traces is {self._max_traces}."]
                changes = [change for trace in traces for change in trace.changes]
                lines += [f"  {each.how} of {each.argument}: {each.before} -> {each.after}" for each in changes[:10]]
                reasons.append("\n".join(map(text.printable, lines)))
        return reasons


def run_checked(item: pytest.Item) -> Generator[None, "Result[None]", None]:
    """Records and judges a test's call, as the body of a hook wrapper."""
    __tracebackhide__ = True
    check = item.stash.get(_STARTED_BY_FIXTURE, None)
    if check is None:
        try:
            check = Check(item)
        except pytest.fail.Exception as failure:
            _fail((yield), failure)
            return
        if check.enabled:
            check.start()
    outcome = yield
    error = outcome.excinfo[1] if outcome.excinfo else None
    # Skips and interrupts are not Exceptions, and leave nothing to explain.
    failed = isinstance(error, (Exception, pytest.fail.Exception))
    check.stop(error if isinstance(error, Exception) else None)
    if check.enabled and (failed or error is None):
        reasons = check.judge(test_failed=failed)
        if reasons and not failed:
            _fail(outcome, _failure("\n\n".join(reasons)))


def _counted(traces: list[Trace]) -> list[Trace]:
    """Returns the traces that count for `max_traces`.

    A first call that creates variables is traced twice, and counts once.
    """
    counted = []
    for trace, previous in zip(traces, [None, *traces]):
        is_repeat = previous is not None and (previous.function_id, previous.inputs) == (
            trace.function_id,
            trace.inputs,
        )
        if trace.observed and (trace.changes or not is_repeat):
            counted.append(trace)
    return counted


def _failure(message: str) -> BaseException:
    return pytest.fail.Exception(message, pytrace=False)


def _fail(outcome: "Result[None]", failure: BaseException) -> None:
    if not hasattr(outcome, "force_exception"):  # pluggy before 1.1
        raise failure
    outcome.force_exception(failure)
