"""Cuts a case down to a script's body: fewer ops, smaller inputs, and made-up values in place of the user's.

It runs in a process of its own, because odd inputs can crash a kernel.
"""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, Optional

import numpy as np
import tensorflow as tf

from tftrace._child import Crashes
from tftrace._compat import devices, tensors
from tftrace._compat.aliases import TensorKey
from tftrace._explain.wording import listed
from tftrace._graphs.dataflow import SHAPE_ONLY
from tftrace._log.disk.call_file import Compilers
from tftrace._replay.arrays import not_finite
from tftrace._reproduce import source
from tftrace._reproduce.cases import Case
from tftrace._reproduce.script import MOST_LINES, NoScript, ScriptBody
from tftrace._reproduce.snippet import Leaf, Snippet, SnippetStep, has_values
from tftrace._reproduce.symptoms import FaultSign, eager_values

# The comments and imports of a script take the rest.
_MOST_LINES_OF_CODE = MOST_LINES - 13
_MOST_WRITTEN_VALUES = 400
_MOST_STEPS_WITH_CONTEXT = 10
# Whether a snippet still has the fault.
Test = Callable[[Snippet], bool]
# Axes of one size that are cut together: each is a leaf and an axis of it.
_Group = tuple[tuple[TensorKey, int], ...]
# More values than this are written as the expression that makes them.
_MOST_WRITTEN_OUT = 8
_MOST_ROUNDED = 1024
# The first and the last value of an even run, from the ordinary to the extreme.
_FLOAT_RUNS = [(0.5, 2.0), (1.0, 1.0), (-2.0, -0.5), (-1.0, 2.0), (0.0, 0.0), (2.0, 0.5)]
_FLOAT_RUNS += [
    (sign * 10.0**power, sign * 10.0**power * 2) for power in (2, -4, 4, -8, 8, -20, 20) for sign in (1, -1)
]
_WHOLE_RUNS = [(0, 0), (1, 1), (0, 1), (2, 2), (1000, 1000), (-1, -1)]
_TEXTS = [b"a", b"", b"1"]


class Task(NamedTuple):
    """What the process is given."""

    cases: list[Case]
    settings: Compilers
    # As `time.time` gives it.
    deadline: float


class Minimizer:
    """Cuts down the first case that shows its fault.

    It numbers its trials, which come in the same order in every process.
    """

    def __init__(self, task: Task, crashes: Optional[Crashes] = None) -> None:
        self._task, self._crashes = task, crashes
        self._trials = 0

    def body(self) -> ScriptBody:
        """Returns the body of the script, or raises NoScript."""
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
            snippet = _with_smaller_inputs(_with_constants_folded(case.snippet, still_fails), still_fails)
        else:
            snippet = _with_smaller_inputs(_with_fewer_ops(case.snippet, still_fails), still_fails)
            snippet = _with_fewer_ops(snippet, still_fails)
        # Simpler values often need fewer of them.
        return _with_smaller_inputs(_with_made_up_inputs(snippet, still_fails), still_fails)

    def _try(self, symptom: FaultSign, snippet: Snippet) -> object:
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


def _body(symptom: FaultSign, snippet: Snippet, has_context: bool) -> ScriptBody:
    values = sum(leaf.array.size for leaf in snippet.leaves.values() if leaf.recipe is None)
    if values > _MOST_WRITTEN_VALUES:
        raise NoScript(f"the fault needs {values:,} particular values, too many to write into a script")
    dtypes = {key: tensor.dtype for key, tensor in eager_values(snippet).items()}
    code = f"{source.definition(snippet, dtypes)}\n\n{symptom.check(snippet)}"
    if code.count("\n") >= _MOST_LINES_OF_CODE or (has_context and len(snippet.steps) > _MOST_STEPS_WITH_CONTEXT):
        raise NoScript(f"the {len(snippet.steps)} ops that the fault needs do not fit {MOST_LINES} lines")
    return ScriptBody(symptom.title, code, _provenance(snippet), symptom.needs_a_graph)


def _provenance(snippet: Snippet) -> str:
    names = source.names_of(snippet)
    real = [names[key] for key, leaf in snippet.leaves.items() if leaf.is_real_data]
    if not real:
        return "The inputs are made up."
    return f"Real data from the run had to stay in {listed(real, most=20)}: no made-up values showed the fault."


def minimize(task: Task, crashes: Crashes) -> ScriptBody:
    """Runs a minimizer in a process of its own, and names each trial before it runs. It raises NoScript."""
    devices.adopt(False, task.settings.tensor_float_32, task.settings.grappler)
    return Minimizer(task, crashes).body()


def _with_fewer_ops(snippet: Snippet, still_fails: Test) -> Snippet:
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


def _outputs(steps: Sequence[SnippetStep]) -> list[TensorKey]:
    return [key for step in steps for key in step.outputs]


def _as_leaves(snippet: Snippet) -> dict[TensorKey, Leaf]:
    """Returns what each step makes eagerly. It is a constant where a compiler could work it out."""
    values, leaves = eager_values(snippet), dict(snippet.leaves)
    for step in snippet.steps:
        is_constant = step.op in SHAPE_ONLY or all(key in leaves and leaves[key].is_constant for key in step.inputs)
        for key in step.outputs:
            if key in values and has_values(values[key]):
                leaves[key] = Leaf(tensors.exact_values(values[key]), values[key].dtype, is_constant)
    return leaves


def _with_constants_folded(snippet: Snippet, still_fails: Test) -> Snippet:
    """Takes out only the steps that work out shapes and constants."""
    folded = {key: leaf for key, leaf in _as_leaves(snippet).items() if leaf.is_constant and key != snippet.result}
    shorter = snippet.with_leaves(folded)
    return shorter if len(shorter.steps) < len(snippet.steps) and still_fails(shorter) else snippet


def _with_smaller_inputs(snippet: Snippet, still_fails: Test) -> Snippet:
    """Cuts the leaves down while the fault stays.

    Nothing says which axes belong together, so wider and narrower guesses are tried in turn.
    """
    while True:
        before = snippet
        for group in _groups(snippet):
            snippet = _cut_down(snippet, group, still_fails)
        if snippet is before:
            return snippet


def _groups(snippet: Snippet) -> list[_Group]:
    by_trait: list[defaultdict[Hashable, list[tuple[TensorKey, int]]]] = [defaultdict(list) for _ in range(4)]
    for key, leaf in snippet.leaves.items():
        shape = () if leaf.is_part_of_the_code or leaf.recipe else leaf.array.shape
        for axis, size in enumerate(shape):
            traits = size, (size, axis - len(shape)), (size, axis), (key, axis)
            for groups, trait in zip(by_trait, traits if size > 1 else ()):
                groups[trait].append((key, axis))
    ordered = [sorted(groups.values(), key=lambda group: -_size(snippet, group[0])) for groups in by_trait]
    return list(dict.fromkeys(tuple(group) for groups in ordered for group in groups))


def _size(snippet: Snippet, axis: tuple[TensorKey, int]) -> int:
    return snippet.leaves[axis[0]].array.shape[axis[1]]


def _cut_down(snippet: Snippet, group: _Group, still_fails: Test) -> Snippet:
    while len(sizes := {_size(snippet, axis) for axis in group}) == 1 and (size := sizes.pop()) > 1:
        smaller = next(filter(still_fails, _parts(snippet, group, size)), None)
        if smaller is None:
            break
        snippet = smaller
    return snippet


def _selections(size: int) -> Iterator[tuple[int, ...]]:
    """Yields the parts of an axis to keep: the first element, and then all but a half, a quarter or an eighth."""
    yield (0,)
    for pieces in (2, 4, 8):
        length = -(-size // pieces)
        for start in reversed(range(0, size, length)):
            yield (*range(start), *range(start + length, size))


def _parts(snippet: Snippet, group: _Group, size: int) -> Iterator[Snippet]:
    for kept in dict.fromkeys(_selections(size)):
        leaves = dict(snippet.leaves)
        for key, axis in group:
            leaves[key] = leaves[key]._replace(array=leaves[key].array.take(kept, axis))
        yield snippet.with_leaves(leaves)
        shapes = {key: _resized(leaf, size, len(kept)) for key, leaf in leaves.items() if _names_size(leaf, size)}
        if shapes:
            yield snippet.with_leaves({**leaves, **shapes})


def _names_size(leaf: Leaf, size: int) -> bool:
    return leaf.may_be_a_shape and size in leaf.array


def _resized(leaf: Leaf, old: int, new: int) -> Leaf:
    return leaf._replace(array=np.where(leaf.array == old, new, leaf.array).astype(leaf.array.dtype))


def _with_made_up_inputs(snippet: Snippet, still_fails: Test) -> Snippet:
    """Puts made-up values in place of the user's data, wherever the fault stays.

    All leaves at once come first, for a fault that needs two of them to be equal.
    """
    for keys in (_real(snippet), *([key] for key in _real(snippet))):
        if keys and set(keys) <= set(_real(snippet)):
            snippet = next(filter(still_fails, _attempts(snippet, keys)), snippet)
    for key in _real(snippet):
        snippet = next(filter(still_fails, _rounded(snippet, key)), snippet)
    return snippet


def _real(snippet: Snippet) -> list[TensorKey]:
    return [key for key, leaf in snippet.leaves.items() if leaf.is_real_data]


def _attempts(snippet: Snippet, keys: list[TensorKey]) -> Iterator[Snippet]:
    for made in zip(*(_stand_ins(snippet.leaves[key]) for key in keys)):
        yield snippet.with_leaves(dict(zip(keys, made)))


def _stand_ins(leaf: Leaf) -> Iterator[Leaf]:
    if leaf.dtype == tf.string:
        yield from (leaf._replace(array=np.full(leaf.array.shape, text, object), is_made_up=True) for text in _TEXTS)
        return
    is_small = leaf.array.size <= _MOST_WRITTEN_OUT
    runs = _FLOAT_RUNS if leaf.dtype.is_floating or leaf.dtype.is_complex else _WHOLE_RUNS
    for first, last in runs:
        run = np.linspace(first, last, leaf.array.size).reshape(leaf.array.shape)
        recipe = None if is_small else f"np.linspace({first}, {last}, {run.size}).reshape({list(run.shape)})"
        if leaf.dtype.is_floating and (is_small or (leaf.array.size <= _MOST_ROUNDED and not_finite([leaf.array]))):
            yield _with_values(leaf, _with_special_values(_to_digits(run, 2), leaf))
        else:
            yield _with_values(leaf, run)._replace(recipe=recipe)


def _with_values(leaf: Leaf, values: np.ndarray) -> Leaf:
    return leaf._replace(array=np.asarray(tf.cast(values, leaf.dtype).numpy()), is_made_up=True)


def _with_special_values(values: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Keeps the zeros, NaN and Inf of the real data. They often cause the fault, and reveal little."""
    real = leaf.array.astype(np.float64)
    return np.where(np.isfinite(real) & (real != 0), values, real)


def _to_digits(values: np.ndarray, digits: int) -> np.ndarray:
    return np.array([float(f"{value:.{digits}g}") for value in values.astype(np.float64).flat]).reshape(values.shape)


def _rounded(snippet: Snippet, key: TensorKey) -> Iterator[Snippet]:
    """Yields the snippet with one leaf rounded to a few digits. That is still the user's data, and easier to read."""
    leaf = snippet.leaves[key]
    if not leaf.dtype.is_floating or leaf.array.size > _MOST_ROUNDED:
        return
    for digits in (1, 2, 3, 4):
        yield snippet.with_leaves({key: _with_values(leaf, _to_digits(leaf.array, digits))._replace(is_made_up=False)})
