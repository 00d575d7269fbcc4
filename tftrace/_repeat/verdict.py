"""Runs a script twice, has any difference searched, and puts what came of it into words."""

from typing import Optional

from tftrace._explain.explanation import Explanation, Gap, Headlines
from tftrace._explain.finding import Finding
from tftrace._explain.proof import Fix
from tftrace._explain.two_runs import chance, explain_pair, wording
from tftrace._explain.two_runs.exact import compared_in_words, first_difference
from tftrace._explain.two_runs.training import TrainingRun
from tftrace._explain.two_runs.verdict import first_divergence
from tftrace._explain.wording import count, listed
from tftrace._log.chance import Chance, ChanceSource, Inlet
from tftrace._log.comparison import Restored
from tftrace._log.events import InternalError, Location
from tftrace._log.kinds import Kind
from tftrace._repeat.runs import BudgetSpent, Script, ScriptRun
from tftrace._repeat.search import Culprit, SourceSearch, Trial
from tftrace._repeat.sets import SetOrder

_NAMES = ("second run", "first run")
_MORE_TIME = "Give it a larger --time-budget."
# Of the time budget. The second run takes as long again.
_SHARE_FOR_THE_FIRST_RUN = 1 / 3


def explain_repeats(script: Script) -> Explanation:
    """Raises ScriptFailed."""
    question = f"{script.name} repeats"
    try:
        first = script.run("as it is", {}, share_of_time=_SHARE_FOR_THE_FIRST_RUN)
        compared = compared_in_words(first.events)
        if not compared:
            nothing = f"Nothing was compared: {script.name} did no training, evaluation or prediction."
            return Explanation((), (), Headlines(question, "", "", nothing), "")
        second = script.run("as it is, again", _sets_backwards(first), last_step=first.cut_at)
    except BudgetSpent:
        gap = Gap("the whole script", "the time budget ran out before two runs had ended", _MORE_TIME)
        return Explanation((), (gap,), Headlines(question, "", ""), "")
    gaps = _gaps_of(first, second)
    difference = first_difference(first.events, second.events, first.cut_at)
    if difference is None:
        coverage = f"Ran it twice, in new processes. Compared {compared}, to the last bit."
        return Explanation((), tuple(gaps), Headlines(question, f"Two runs of {script.name} agree.", ""), coverage)
    search = SourceSearch(script, Trial((first, second), difference))
    search.run()
    findings = [_confirmed(search, culprit, first) for culprit in search.culprits] or [_suspected(search)]
    when = f"from step {difference.step}" if difference.step and difference.is_in_training else "in " + difference.what
    headline = f"Two runs of {script.name} differ {when}: {listed(dict.fromkeys(each.subject for each in findings))}."
    ended = f" The further runs were ended before step {search.last_step}." if search.last_step else ""
    coverage = f"Ran it {count(script.runs, 'time')}, in new processes.{ended * (script.runs > 2)}"
    return Explanation(tuple(findings), (*gaps, *_gaps_of_search(search)), Headlines(question, "", headline), coverage)


def _sets_backwards(run: ScriptRun) -> dict[Inlet, list[object]]:
    orders = [(inlet, answer) for inlet, use in run.uses.items() for answer in use.answers]
    return {inlet: [order._replace(is_reversed=True)] for inlet, order in orders if isinstance(order, SetOrder)}


def _gaps_of(first: ScriptRun, second: ScriptRun) -> list[Gap]:
    errors = [event for event in (*first.events, *second.events) if isinstance(event, InternalError)]
    gaps = [Gap("part of a run", f"tftrace failed in {each.where} with {each.failure.type}") for each in errors]
    if first.cut_at is not None:
        gaps.append(Gap(f"the steps from {first.cut_at} on", "the runs were ended there for lack of time", _MORE_TIME))
    return list(dict.fromkeys(gaps))


def _gaps_of_search(search: SourceSearch) -> list[Gap]:
    gaps = []
    if search.is_out_of_time:
        gaps.append(Gap("which sources matter", f"the time budget ran out. {_MORE_TIME}"))
    if search.failure is not None and not search.culprits:
        gaps.append(Gap("some sources", f"with them pinned, {search.failure}"))
    named = {culprit.inlets[0].source for culprit in search.culprits if len(culprit.inlets) > 1}
    # A script reads the clock all the time, for its own messages.
    later = [each for each in search.later_inlets if each.source not in (*named, ChanceSource.CLOCK)]
    if later:
        reason = f"first used after step {search.last_step}. Mend what was found, and repeat again"
        gaps.append(Gap(chance.in_a_list(later), reason, location=later[0].location))
    return gaps


def _confirmed(search: SourceSearch, culprit: Culprit, first: ScriptRun) -> Finding:
    inlet, difference = culprit.inlets[0], culprit.difference
    noted = first.uses[inlet].lines if inlet in first.uses else {}
    further: list[Optional[Location]] = [*noted, *(each.location for each in culprit.inlets[1:])]
    words = chance.words_for(inlet, further)
    if not any(words.lines):
        message = f"{words.message} The line shown is where the difference first appears."
        words = words._replace(message=message, lines=[difference.location])
    pinned = "With only this pinned"
    if len(search.culprits) > 1:
        pinned = f"With the {len(search.culprits)} sources of this report pinned"
    until = f" up to step {search.last_step - 1}" if search.last_step else ""
    proof = f"{pinned}, two runs agree to the last bit{until}. Without this pin, they differ in {difference.what}."
    return words.finding(difference.step, proof, difference.numbers(_NAMES))


def _suspected(search: SourceSearch) -> Finding:
    (first, second), difference = search.last_trial
    assert difference is not None
    numbers = difference.numbers(_NAMES)
    if search.suspects:
        inlets = sorted((group[0] for group in search.suspects), key=lambda inlet: inlet.location is None)
        return chance.suspect_words(inlets, [difference.location]).finding(difference.step, wording.SUSPECT, numbers)
    message = f"With every source of chance that tftrace knows pinned, two runs still differ in {difference.what}."
    fix = Fix("Look for threads or processes of the script's own, and for input that changes from run to run.")
    # The sources that the logs would suspect have been cleared.
    logs = [[event for event in run.events if not isinstance(event, Chance)] for run in (second, first)]
    seen = first_divergence(list(explain_pair(logs[0], logs[1], _NAMES).findings))
    shown = [seen.location, *seen.related] if seen else [difference.location]
    if seen is not None and seen.kind in (Kind.DATA_VALUES, Kind.DATA_ORDER):
        shown[:0] = TrainingRun(_NAMES[0], second.events).hints["data"]
    restores = [event.location for event in second.events if isinstance(event, Restored)]
    if restores:
        fix = Fix("This line restores a file. If an earlier run wrote that, have each run begin with an empty folder.")
    message = wording.sentences(message, seen.message if seen else None)
    words = wording.FindingText(Kind.NONDETERMINISM, "an unknown source", message, fix, [*restores[:1], *shown])
    return words.finding(difference.step, wording.SUSPECT, numbers)
