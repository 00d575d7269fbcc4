"""Takes steps out of a snippet while its fault stays."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from tftrace._compat import tensors
from tftrace._compat.aliases import TensorKey
from tftrace._graphs.dataflow import SHAPE_ONLY
from tftrace._reproduce.snippet import Leaf, Snippet, Step, has_values
from tftrace._reproduce.symptoms import eager_values

# Whether a snippet still has the fault.
Test = Callable[[Snippet], bool]


def with_fewer_ops(snippet: Snippet, still_fails: Test) -> Snippet:
    """Tries to end it earlier, or to begin it later, by ever shorter runs of steps."""
    length = max(1, len(snippet.steps) // 2)
    while True:
        smaller = next(filter(still_fails, _shorter(snippet, length)), None)
        if smaller is not None:
            snippet, length = smaller, max(1, min(length, len(smaller.steps) // 2))
        elif length > 1:
            length //= 2
        else:
            return snippet


def _shorter(snippet: Snippet, length: int) -> Iterator[Snippet]:
    leaves = _as_leaves(snippet)
    runs = [snippet.steps[start : start + length] for start in range(0, len(snippet.steps), length)]
    if snippet.result is not None:
        for run in runs:
            ends = [key for key in run[-1].outputs if key in leaves and key != snippet.result]
            if ends and run[-1] is not snippet.steps[-1]:
                yield dataclasses.replace(snippet, result=ends[0]).pruned()
    for run in reversed(runs):
        cut = snippet.with_leaves(
            {key: leaves[key] for key in _outputs(run) if key in leaves and key != snippet.result}
        )
        if 0 < len(cut.steps) < len(snippet.steps):
            yield cut


def _outputs(steps: Sequence[Step]) -> list[TensorKey]:
    return [key for step in steps for key in step.outputs]


def _as_leaves(snippet: Snippet) -> dict[TensorKey, Leaf]:
    """What each step makes eagerly. It is a constant where a compiler could work it out."""
    values, leaves = eager_values(snippet), dict(snippet.leaves)
    for step in snippet.steps:
        is_constant = step.op in SHAPE_ONLY or all(key in leaves and leaves[key].is_constant for key in step.inputs)
        for key in step.outputs:
            if key in values and has_values(values[key]):
                leaves[key] = Leaf(tensors.exact_values(values[key]), values[key].dtype, is_constant)
    return leaves


def with_constants_folded(snippet: Snippet, still_fails: Test) -> Snippet:
    """Takes out only the steps that work out shapes and constants."""
    folded = {key: leaf for key, leaf in _as_leaves(snippet).items() if leaf.is_constant and key != snippet.result}
    shorter = snippet.with_leaves(folded)
    return shorter if len(shorter.steps) < len(snippet.steps) and still_fails(shorter) else snippet
