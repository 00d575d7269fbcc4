"""Words `nondeterminism`, and names the suspects where two logs of the same code differ."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Optional

from tftrace._explain.finding import SUSPECT, Finding, FindingText, Fix, divergences_in
from tftrace._explain.two_runs.logs.pair import RunPair
from tftrace._explain.two_runs.logs.steps import TrainingRun
from tftrace._explain.wording import sentences
from tftrace._log.chance import Chance, ChanceSource, Inlet
from tftrace._log.comparison import Hints
from tftrace._log.events import Location, Seeded
from tftrace._log.inference import Inference
from tftrace._log.kinds import Kind


class SourceWords(NamedTuple):
    """Holds what is said of one source of chance."""

    noun: str
    message: str
    fix: Fix


_SEED_FIRST = "Call keras.utils.set_random_seed(0) once, before this line. It seeds Python, NumPy and TensorFlow"
SOURCE_WORDS = {
    ChanceSource.GENERATOR: SourceWords(
        "an unseeded generator",
        "This line makes or uses a generator that takes its seed from the system. No global seed reaches it.",
        Fix("Give it a seed where it is made, as in np.random.default_rng(0) or tf.random.Generator.from_seed(0)."),
    ),
    ChanceSource.PYTHON_RANDOM: SourceWords(
        "Python's random module",
        "This line uses Python's random module, which is not seeded yet. Keras takes the seeds of its "
        "initializers and its dropout from there.",
        Fix(f"{_SEED_FIRST}; tf.random.set_seed seeds only TensorFlow."),
    ),
    ChanceSource.NUMPY_RANDOM: SourceWords(
        "NumPy's global generator",
        "This line uses NumPy's global generator, which is not seeded yet.",
        Fix(f"{_SEED_FIRST}; np.random.seed(0) is enough for this line."),
    ),
    ChanceSource.TENSORFLOW_RANDOM: SourceWords(
        "TensorFlow's random ops",
        "This line makes a random op or a shuffle with no seed, and TensorFlow has no global seed yet.",
        Fix(f"{_SEED_FIRST}; tf.random.set_seed(0) is enough for this line."),
    ),
    ChanceSource.SET: SourceWords(
        "the order of a set",
        "This line makes a set of strings. Python gives such a set another order in each process, by its hash seed.",
        Fix("Put sorted(...) around the set where its items are listed or looped over."),
    ),
    ChanceSource.HASH_SEED: SourceWords(
        "the hash seed",
        "Python hashes strings with another seed in each process. That changes hash(), and the order of sets.",
        Fix("Set PYTHONHASHSEED=0 in the shell, not in the script. Or use zlib.crc32 for hash(), and sort the sets."),
    ),
    ChanceSource.FOLDER: SourceWords(
        "the order of a folder's files",
        "This line lists a folder, and the system gives its files in no fixed order.",
        Fix("Put sorted(...) around the listing."),
    ),
    ChanceSource.CLOCK: SourceWords(
        "the clock or the process",
        "This line takes a value from the clock, the id of the process or the system's random bytes, as for a seed.",
        Fix("Use a fixed number in its place, or pass the seed in as an argument."),
    ),
    ChanceSource.UNORDERED_STAGE: SourceWords(
        "a pipeline with deterministic=False",
        "With deterministic=False, a parallel stage of tf.data hands on whichever element is ready first.",
        Fix("Set deterministic=True here."),
    ),
    ChanceSource.PARALLEL_STAGE: SourceWords(
        "a parallel stage of a pipeline",
        "The parallel calls of this stage race for something that they share, such as a random stream, so each "
        "element gets another draw in each run. Neither a seed nor deterministic=True prevents that.",
        Fix("Remove num_parallel_calls here, or draw with tf.random.stateless_* from a seed in each element."),
    ),
    ChanceSource.KERNELS: SourceWords(
        "kernels that add in any order",
        "Some kernels add their numbers in whichever order their threads finish, and training magnifies the last bits.",
        Fix("Call tf.config.experimental.enable_op_determinism() at the start of the script. It can slow training."),
    ),
    ChanceSource.THREADS: SourceWords(
        "the timing of TensorFlow's threads",
        "The result depends on which of TensorFlow's threads finishes first.",
        Fix(
            "Call tf.config.threading.set_inter_op_parallelism_threads(1) and set_intra_op_parallelism_threads(1) just "
            "after importing TensorFlow. That slows training."
        ),
    ),
}
# What chance looks like to a comparison of two logs.
_SYMPTOMS = (Kind.INITIAL_WEIGHTS, Kind.DATA_ORDER, Kind.DATA_VALUES, Kind.RANDOM_DRAWS, Kind.UNEXPLAINED)
_MOST_NAMED = 3


def words_for(inlet: Inlet, further: Iterable[Optional[Location]]) -> FindingText:
    """Words one inlet. The `further` lines are shown after its own."""
    noun, message, fix = SOURCE_WORDS[inlet.source]
    if inlet.inside is not None:
        message += f" It does so inside a library, at {inlet.inside}."
        if inlet.source is ChanceSource.GENERATOR:
            fix = Fix("Pass the library a seed or a random_state, or replace its generator with a seeded one.")
    return FindingText(Kind.NONDETERMINISM, noun, message, fix, [inlet.location, inlet.inside, *further])


def suspect_words(inlets: Sequence[Inlet], further: Iterable[Optional[Location]]) -> FindingText:
    """Words the first of these inlets as the likeliest, and names the others."""
    words = words_for(inlets[0], [*(inlet.location for inlet in inlets[1:_MOST_NAMED]), *further])
    others = f"It could also be {in_a_list(inlets[1:], 'or')}." if inlets[1:] else ""
    return words._replace(message=sentences(words.message, others))


def in_a_list(inlets: Sequence[Inlet], joint: str = "and") -> str:
    """Names the first few inlets with their lines."""
    names = []
    for inlet in inlets:
        noun = SOURCE_WORDS[inlet.source].noun
        names.append(f"{noun} (line {inlet.location.line})" if inlet.location else noun)
    return f" {joint} ".join(list(dict.fromkeys(names))[:_MOST_NAMED])


def with_suspects(pair: RunPair, findings: list[Finding]) -> list[Finding]:
    """Names the sources of chance that both runs used, where one program differs from itself as by chance."""
    symptoms = divergences_in(findings)
    if not symptoms or any(each.kind not in _SYMPTOMS for each in symptoms) or not _ran_the_same_code(pair):
        return findings
    inlets = _inlets_of_both(pair)
    seeds = zip(*(run.of(Seeded) for run in pair.runs))
    are_seeded_alike = all(own.seed == other.seed for own, other in seeds)
    if not are_seeded_alike:
        # Other seeds explain everything, and are meant unless they come from the clock.
        inlets = [inlet for inlet in inlets if inlet.source is ChanceSource.CLOCK]
    if not inlets:
        return findings
    # Other starting weights have a fix of their own.
    explained = [each for each in symptoms if each.kind != Kind.INITIAL_WEIGHTS or not are_seeded_alike]
    seen = (explained or symptoms)[0]
    words = suspect_words(inlets, [seen.location])
    advice = "`tftrace repeat script.py` tests which sources matter."
    message = sentences("Both runs are of the same code.", words.message, seen.message, advice)
    suspect = dataclasses.replace(words.finding(seen.step, SUSPECT, seen.numbers), message=message)
    rest = [each for each in findings if each not in explained]
    if explained:
        return [suspect, *rest]
    return [*symptoms, suspect, *(each for each in rest if each not in symptoms)]


def _inlets_of_both(pair: RunPair) -> list[Inlet]:
    """Returns the inlets that may have answered otherwise in each run, the likeliest first.

    Those on the way to the batches are the likeliest, and the order of a folder is the least likely.
    """
    theirs = {_sign_of(event.inlet): event.state for event in pair.reference.of(Chance)}
    found = []
    for event in pair.candidate.of(Chance):
        sign = _sign_of(event.inlet)
        if sign in theirs and (event.state is None or event.state != theirs[sign]):
            found.append(event)
    on_the_way = {line.line for line in pair.candidate.hints.get("data", ())}

    def rank(event: Chance) -> tuple[bool, bool, bool]:
        source, line = event.inlet.source, event.inlet.location
        # The line that makes a generator says more than one that draws from it.
        is_a_draw = source is ChanceSource.GENERATOR and event.state is not None
        return source is ChanceSource.FOLDER, is_a_draw, not line or line.line not in on_the_way

    return list(dict.fromkeys(event.inlet for event in sorted(found, key=rank)))


def _sign_of(inlet: Inlet) -> object:
    """Identifies an inlet without its file, since the two runs may have theirs in other folders."""
    return inlet.source, inlet.location and (inlet.location.line, inlet.location.source)


def _ran_the_same_code(pair: RunPair) -> bool:
    own, other = map(_calls_made, pair.runs)
    return own == other


def _calls_made(run: TrainingRun) -> set[str]:
    """Returns the code of the calls that ran the models and made the batches, from the `with` block inwards."""
    block = run.started.location
    stacks = [event.lines.get("callers", ()) for event in run.of(Hints)] + [each.callers for each in run.of(Inference)]
    inside: list[Location] = []
    outside: set[tuple[str, int]] = set()
    for stack in stacks:
        at_block = [at for at, line in enumerate(stack) if block and line.function == block.function]
        depth = at_block[0] + 1 if at_block else len(stack)
        inside += stack[:depth]
        outside.update((line.file, line.line) for line in stack[depth:])
    inside += [line for line in run.hints.get("data", ()) if (line.file, line.line) not in outside]
    # The name that a result is given says nothing about the call.
    return {re.sub(r"^(return |[\w, ]+= )", "", line.source) for line in inside}
