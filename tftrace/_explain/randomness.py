"""random-seed: draws repeat in one mode and not in the other."""

from collections.abc import Iterator

from tftrace._explain.finding import Finding
from tftrace._explain.run import Run
from tftrace._explain.wording import from_table

_STATELESS = "Pass the seed in as a tensor and use a tf.random.stateless_* op, or reset a tf.random.Generator."
_WORDING = {
    "seed-inside": (
        "Eagerly, set_seed inside {function} restarts the stream, so {subject} repeats its numbers. In the graph "
        "set_seed ran only while tracing, and the op moves on to new numbers each time.",
        "For the same numbers each time, use a tf.random.stateless_* op with a fixed seed.",
    ),
    "shared-seed": (
        "Two {subject} ops in the graph of {function} have the same seeds {seeds}. Each keeps its own place in the "
        "stream, so both give the same numbers. Eagerly the second draw follows on from the first, and differs.",
        "Give each draw its own seed, or draw from one tf.random.Generator.",
    ),
    "every-pass": (
        "The seeds {seeds} of {subject} were fixed when {function} was traced, and its kernel starts afresh with each "
        "pass over the data, so every pass gets the same numbers. Eagerly each pass gets new ones.",
        "Draw from a tf.random.Generator made outside, or give a stateless op a seed that changes with the epoch; "
        "build a shuffled dataset once, outside the function.",
    ),
    "every-trace": (
        "{function} was traced {traces} times, and each trace gave {subject} the same seeds {seeds} and a new kernel, "
        "so each starts with the same numbers. Eagerly every call gets new ones.",
        "Pass what varies as a tensor, so that one trace serves all calls, or draw from a tf.random.Generator.",
    ),
    "seed-outside": (
        "The global seed {traced} was built into {subject} when {function} was traced. A later set_seed({later}) only "
        "restarts that op, so the graph repeats the first seed's numbers. Eagerly each seed gives its own.",
        _STATELESS,
    ),
    "seed-under-xla": (
        "XLA ignores the seed of {subject}, so set_seed({later}) does not make {function} repeat its numbers. "
        "Eagerly the same seed gives the same numbers.",
        _STATELESS,
    ),
    "seed-too-late": (
        "{function} was traced before any seed was set, so its {subject} has none, and set_seed({later}) does not "
        "make it repeat. Eagerly the same seed gives the same numbers.",
        _STATELESS,
    ),
}


def findings(run: Run) -> Iterator[Finding]:
    return (from_table(evidence, _WORDING) for evidence in run.evidence_of("random-seed"))
