"""Cuts cases down to a script's body. It runs in a process of its own, because odd inputs can crash a kernel."""

import time
from typing import NamedTuple, Optional

from tftrace._child import Crashes
from tftrace._compat import devices
from tftrace._explain.wording import listed
from tftrace._log.disk.call_file import Compilers
from tftrace._reproduce import statements
from tftrace._reproduce.cases import Case
from tftrace._reproduce.fewer_ops import with_constants_folded, with_fewer_ops
from tftrace._reproduce.made_up_inputs import with_made_up_inputs
from tftrace._reproduce.script import MOST_LINES, Body, NoScript
from tftrace._reproduce.smaller_inputs import with_smaller_inputs
from tftrace._reproduce.snippet import Snippet
from tftrace._reproduce.symptoms import Symptom, eager_values

# The comments and imports of a script take the rest.
_MOST_LINES_OF_CODE = MOST_LINES - 13
_MOST_WRITTEN_VALUES = 400
_MOST_STEPS_WITH_CONTEXT = 10


class Task(NamedTuple):
    """What the process is given."""

    cases: list[Case]
    settings: Compilers
    # As `time.time` gives it.
    deadline: float


class Minimizer:
    """Numbers its trials, which come in the same order in every process."""

    def __init__(self, task: Task, crashes: Optional[Crashes] = None) -> None:
        self._task, self._crashes = task, crashes
        self._trials = 0

    def body(self) -> Body:
        """Raises NoScript."""
        problem = "its ops do not show the fault when they are taken out of the graph"
        for case in self._task.cases:
            mark = self._try(case.symptom, case.snippet)
            if mark is None:
                continue
            try:
                return _body(case.symptom, self._cut_down(case, mark), case.keeps_steps)
            except NoScript as error:
                problem = str(error)
        raise NoScript("the time budget ran out" if time.time() > self._task.deadline else problem)

    def _cut_down(self, case: Case, mark: object) -> Snippet:
        def still_fails(snippet: Snippet) -> bool:
            return self._try(case.symptom, snippet) == mark

        if case.keeps_steps:
            snippet = with_smaller_inputs(with_constants_folded(case.snippet, still_fails), still_fails)
        else:
            snippet = with_smaller_inputs(with_fewer_ops(case.snippet, still_fails), still_fails)
            snippet = with_fewer_ops(snippet, still_fails)
        # Simpler values often need fewer of them.
        return with_smaller_inputs(with_made_up_inputs(snippet, still_fails), still_fails)

    def _try(self, symptom: Symptom, snippet: Snippet) -> object:
        self._trials += 1
        if time.time() > self._task.deadline:
            return None
        if self._crashes is not None:
            if str(self._trials) in self._crashes.fatal:
                return None
            self._crashes.begin(str(self._trials))
        try:
            return symptom.seen_in(snippet)
        except Exception:
            # Most cuts give shapes that do not fit, and each op says so in its own way.
            return None


def _body(symptom: Symptom, snippet: Snippet, has_context: bool) -> Body:
    values = sum(leaf.array.size for leaf in snippet.leaves.values() if leaf.recipe is None)
    if values > _MOST_WRITTEN_VALUES:
        raise NoScript(f"the fault needs {values:,} particular values, too many to write into a script")
    dtypes = {key: tensor.dtype for key, tensor in eager_values(snippet).items()}
    code = f"{statements.definition(snippet, dtypes)}\n\n{symptom.check(snippet)}"
    if code.count("\n") >= _MOST_LINES_OF_CODE or (has_context and len(snippet.steps) > _MOST_STEPS_WITH_CONTEXT):
        raise NoScript(f"the {len(snippet.steps)} ops that the fault needs do not fit {MOST_LINES} lines")
    return Body(symptom.title, code, _provenance(snippet), symptom.needs_a_graph)


def _provenance(snippet: Snippet) -> str:
    names = statements.names_of(snippet)
    real = [names[key] for key, leaf in snippet.leaves.items() if leaf.is_real_data]
    if not real:
        return "The inputs are made up."
    return f"Real data from the run had to stay in {listed(real, most=20)}: no made-up values showed the fault."


def minimize(task: Task, crashes: Crashes) -> Body:
    """For a process of its own. The file gets the number of each trial before that runs. Raises NoScript."""
    devices.adopt(False, task.settings.tensor_float_32, task.settings.grappler)
    return Minimizer(task, crashes).body()
