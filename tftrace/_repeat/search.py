"""Finds the fewest sources of chance that must be pinned for two runs of a script to agree.

A pinned inlet gives the first run's answers in both runs of a trial. One that is let go gives the second run's in one
of them, so a trial depends on no luck and mostly needs only one new run.
"""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple, Optional

from tftrace._explain.explanation import Explanation, Gap, Headlines
from tftrace._explain.finding import SUSPECT, Finding, FindingText, Fix, first_divergence
from tftrace._explain.two_runs.exact import ExactDifference, compared_in_words, first_difference
from tftrace._explain.two_runs.logs.steps import TrainingRun
from tftrace._explain.two_runs.origins import chance
from tftrace._explain.two_runs.origins.chance import SOURCE_WORDS
from tftrace._explain.two_runs.verdict import explain_pair
from tftrace._explain.wording import count, listed, sentences
from tftrace._log.chance import Chance, ChanceSource, Inlet
from tftrace._log.comparison import Restored
from tftrace._log.events import InternalError, Location
from tftrace._log.kinds import Kind
from tftrace._repeat.python_pins import SetOrder
from tftrace._repeat.runs import BudgetSpent, Script, ScriptFailed, ScriptRun

# The inlets that one fix cures: all lines that use one global generator, or else a single inlet.
Group = tuple[Inlet, ...]
_GLOBAL = (ChanceSource.PYTHON_RANDOM, ChanceSource.NUMPY_RANDOM, ChanceSource.TENSORFLOW_RANDOM)
# Giving these the same answers again does a script no harm. The same time or process id can.
_HARMLESS = (ChanceSource.HASH_SEED, ChanceSource.FOLDER, ChanceSource.SET, ChanceSource.GENERATOR, *_GLOBAL)
_STAGES = (ChanceSource.PARALLEL_STAGE, ChanceSource.UNORDERED_STAGE)
_KERNELS = (ChanceSource.THREADS, ChanceSource.KERNELS)
# These have no answers, and are pinned by doing one thing at a time.
_RACES = (*_STAGES, *_KERNELS)
# A level is pinned only if those before it are not enough. Within one, the source whose fix costs more comes first.
_LEVELS = (_HARMLESS, (ChanceSource.CLOCK,), _STAGES, _KERNELS)
_STEPS_AFTER_PARTING = 4
_NAMES = ("second run", "first run")
_MORE_TIME = "Give it a larger --time-budget."
# Of the time budget. The second run takes as long again.
_SHARE_FOR_THE_FIRST_RUN = 1 / 3


class Trial(NamedTuple):
    """Holds two runs with the same inlets pinned, and their first difference."""

    runs: tuple[ScriptRun, ScriptRun]
    difference: Optional[ExactDifference]


class Culprit(NamedTuple):
    """Holds the inlets that one fix cures. The first makes the runs differ by itself."""

    inlets: Group
    difference: ExactDifference


class SourceSearch:
    """Searches for the sources that make two runs differ. Its attributes say how far it has come."""

    def __init__(self, script: Script, unpinned: Trial) -> None:
        assert unpinned.difference is not None
        self._script = script
        self._first, self._second = unpinned.runs
        self._parting = unpinned.difference
        # None where only whole runs show the difference.
        self.last_step = self._parting.step + _STEPS_AFTER_PARTING if self._parting.is_in_training else None
        self._trials: dict[frozenset[Inlet], Optional[Trial]] = {frozenset(): unpinned}
        self._baselines: dict[frozenset[Inlet], ScriptRun] = {}
        # Those that have not been cleared, and the trial with the most pins.
        self.suspects = self._groups()
        self.last_trial = unpinned
        self.culprits: list[Culprit] = []
        self.failure: Optional[ScriptFailed] = None
        self.is_out_of_time = False

    @property
    def later_inlets(self) -> list[Inlet]:
        """Returns the inlets that are first used after the further runs have ended."""
        uses = self._first.uses.items()
        return [inlet for inlet, use in uses if self._may_differ(inlet) and not self._is_in_time(use.first_step)]

    def run(self) -> None:
        try:
            self._search()
        except BudgetSpent:
            self.is_out_of_time = True

    def _search(self) -> None:
        pinned: list[Group] = []
        for level in _LEVELS:
            added = [group for source in level for group in self.suspects if group[0].source is source]
            if added and self._trial([*pinned, *added]) is None:
                added = [group for group in added if self._trial([*pinned, group])]
            if added and self._agree([*pinned, *added]):
                break
            pinned += added
            self.last_trial = self._trials.get(_inlets_of(pinned)) or self.last_trial
        else:
            self.suspects = []
            return
        self.suspects = [*pinned, *added]
        self._let_go(pinned)
        self._let_go(added)
        if self._agree_again():
            self.culprits = [self._culprit(group) for group in self.suspects]

    def _groups(self) -> list[Group]:
        groups: dict[object, list[Inlet]] = {}
        for inlet, use in {**self._first.uses, **self._second.uses}.items():
            if self._may_differ(inlet) and self._is_in_time(use.first_step):
                groups.setdefault(inlet.source if inlet.source in _GLOBAL else inlet, []).append(inlet)
        return [tuple(group) for group in groups.values()]

    def _may_differ(self, inlet: Inlet) -> bool:
        return inlet.source in _RACES or _answers(self._first, inlet) != _answers(self._second, inlet)

    def _is_in_time(self, step: int) -> bool:
        return self.last_step is None or step < self.last_step

    def _let_go(self, groups: list[Group]) -> None:
        """Clears those of the groups without whose pins the runs still agree."""
        rest = [group for group in self.suspects if group not in groups]
        if groups and self._agree(rest):
            self.suspects = rest
        elif len(groups) > 1:
            self._let_go(groups[: len(groups) // 2])
            self._let_go(groups[len(groups) // 2 :])

    def _agree_again(self) -> bool:
        """Makes sure that two trials have agreed, since a race can come out the same once by luck."""
        if sum(trial is not None and trial.difference is None for trial in self._trials.values()) > 1:
            return True
        del self._trials[_inlets_of(self.suspects)]
        return self._agree(self.suspects)

    def _culprit(self, group: Group) -> Culprit:
        """Finds the first line of a global generator whose draws reach the training."""
        others = [each for each in self.suspects if each != group]
        # With this many of its first lines let go, the runs agree; and with this many they do not.
        harmless, harmful = 0, len(group)
        with contextlib.suppress(BudgetSpent):
            while harmful - harmless > 1:
                middle = (harmless + harmful) // 2
                if self._agree([*others, group[middle:]]):
                    harmless = middle
                else:
                    harmful = middle
        trial = self._trials.get(_inlets_of([*others, group[harmful:]]))
        return Culprit(group[harmful - 1 :], (trial and trial.difference) or self._parting)

    def _agree(self, pinned: list[Group]) -> bool:
        trial = self._trial(pinned)
        return trial is not None and trial.difference is None

    def _trial(self, groups: list[Group]) -> Optional[Trial]:
        """Compares two runs with these pins.

        It returns None if the script then fails, as one does that makes a folder named after the time.
        """
        pinned = _inlets_of(groups)
        if pinned not in self._trials:
            try:
                runs = self._baseline(pinned), self._run(pinned, self._second)
                difference = first_difference(runs[0].events, runs[1].events, self.last_step)
                self._trials[pinned] = Trial(runs, difference)
            except ScriptFailed as failure:
                self._trials[pinned], self.failure = None, failure
        return self._trials[pinned]

    def _baseline(self, pinned: frozenset[Inlet]) -> ScriptRun:
        """Returns the first run. Where a race is pinned, it is run again with that pin."""
        if all(inlet.source not in _RACES for inlet in pinned):
            return self._first
        key = frozenset(inlet for inlet in pinned if inlet.source not in _HARMLESS)
        if key not in self._baselines:
            self._baselines[key] = self._run(pinned, self._first)
        return self._baselines[key]

    def _run(self, pinned: frozenset[Inlet], unpinned_as: ScriptRun) -> ScriptRun:
        answers = {inlet: use.answers for inlet, use in unpinned_as.uses.items() if inlet.source in _HARMLESS}
        answers.update((inlet, _answers(self._first, inlet) or _answers(self._second, inlet)) for inlet in pinned)
        nouns = sorted({SOURCE_WORDS[inlet.source].noun for inlet in pinned})
        serial = frozenset(inlet for inlet in pinned if inlet.source in _RACES)
        return self._script.run(f"pinning {listed(nouns)}", answers, serial, self.last_step)


def explain_repeats(script: Script) -> Explanation:
    """Runs a script twice, searches for the source of any difference, and words the result. Raises ScriptFailed."""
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
    coverage = f"Ran it {count(script.runs, 'time')}, in new processes."
    if search.last_step and script.runs > 2:
        coverage += f" The further runs were ended before step {search.last_step}."
    return Explanation(tuple(findings), (*gaps, *_gaps_of_search(search)), Headlines(question, "", headline), coverage)


def _sets_backwards(run: ScriptRun) -> dict[Inlet, list[object]]:
    """Returns answers that give each set of a run the opposite order."""
    answers: dict[Inlet, list[object]] = {}
    for inlet, use in run.uses.items():
        for answer in use.answers:
            if isinstance(answer, SetOrder):
                answers[inlet] = [answer._replace(is_reversed=True)]
    return answers


def _gaps_of(first: ScriptRun, second: ScriptRun) -> list[Gap]:
    errors = [event for event in (*first.events, *second.events) if isinstance(event, InternalError)]
    gaps = [Gap("part of a run", f"tftrace failed in {each.where} with {each.failure.type}") for each in errors]
    if first.cut_at is not None:
        gaps.append(Gap(f"the steps from {first.cut_at} on", "the runs were ended there for lack of time", _MORE_TIME))
    return list(dict.fromkeys(gaps))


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
        return chance.suspect_words(inlets, [difference.location]).finding(difference.step, SUSPECT, numbers)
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
    message = sentences(message, seen.message if seen else None)
    words = FindingText(Kind.NONDETERMINISM, "an unknown source", message, fix, [*restores[:1], *shown])
    return words.finding(difference.step, SUSPECT, numbers)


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


def _inlets_of(groups: Iterable[Group]) -> frozenset[Inlet]:
    return frozenset(inlet for group in groups for inlet in group)


def _answers(run: ScriptRun, inlet: Inlet) -> list[object]:
    return run.uses[inlet].answers if inlet in run.uses else []
