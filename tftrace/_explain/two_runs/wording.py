"""Builds the findings about two runs, and puts their numbers and names into words."""

from collections.abc import Iterable
from typing import NamedTuple, Optional

from tftrace._explain.finding import DIVERGENCE, Finding
from tftrace._explain.proof import Fix
from tftrace._explain.two_runs.lines import MOST_LINES, Lines, alternate
from tftrace._explain.two_runs.pair import Pair
from tftrace._explain.wording import listed
from tftrace._log.comparison import VariableInfo
from tftrace._log.events import Location, Shape
from tftrace._log.kinds import Kind

# What was measured, the candidate's value and the reference's.
Row = tuple[str, str, str]
# For `proof`: the cause follows from a rule or by elimination, and was not itself seen.
SUSPECT = None


class FindingText(NamedTuple):
    """What is said of one cause, however it was found. `lines` are in order of suspicion."""

    kind: Kind
    subject: str
    message: str
    fix: Fix
    lines: list[Optional[Location]]

    def finding(self, step: Optional[int], proof: Optional[str], numbers: Iterable[Row] = ()) -> Finding:
        return finding(*self, step, proof=proof, numbers=numbers)


def finding(
    kind: Kind,
    subject: str,
    message: str,
    fix: Fix,
    lines: Lines,
    step: Optional[int],
    *,
    proof: Optional[str],
    numbers: Iterable[Row] = (),
    severity: str = DIVERGENCE,
) -> Finding:
    """`lines` are in order of suspicion. `proof` says what was measured and what came of it, or is `SUSPECT`."""
    shown = alternate(lines)[:MOST_LINES]
    return Finding(
        kind=kind.value,
        severity=severity,
        subject=subject,
        message=message,
        fix=fix,
        location=shown[0] if shown else None,
        related=tuple(shown[1:]),
        step=step,
        numbers=tuple(numbers),
        proof=proof,
    )


def sentences(*parts: Optional[str]) -> str:
    """Joins those that are not empty."""
    return " ".join(filter(None, parts))


def compared(pair: Pair, what: str, own: object, other: object) -> Row:
    texts = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in (own, other)]
    return what, f"{pair.candidate.name} {texts[0]}", f"{pair.reference.name} {texts[1]}"


def step_numbers(pair: Pair, index: int) -> list[Row]:
    """The losses, and the gradient that differs most."""
    own, other = pair.steps(index)
    rows = []
    if own.loss is not None and other.loss is not None:
        rows.append(compared(pair, "loss", own.loss, other.loss))
    distances = pair.gradient_distances(index)
    if distances:
        key = max(distances, key=distances.__getitem__)
        name = short_name(pair.candidate.variables[key])
        rows.append(compared(pair, f"gradient norm of {name}", *pair.norm_pairs(index)[key]))
    return rows


def effect_on_gradients(pair: Pair, index: int) -> str:
    """A sentence for a proof. Empty where no gradients could be compared."""
    apart = max(pair.gradient_distances(index).values(), default=0.0)
    return f"The gradients of that step differ by up to {percent(apart)}." if apart > pair.tolerance else ""


def effect_on_weights(pair: Pair, index: int) -> str:
    """A sentence for a proof, on the first sample after this step that differs. Empty where there is none."""
    for later, weights in pair.weight_distances.items():
        if later > index and pair.differ(weights):
            return (
                f"After step {later - 1} the weights differ by {percent(weights.overall)} of how far they have moved."
            )
    return ""


def short_name(variable: VariableInfo) -> str:
    return "/".join(variable.name.split("/")[-2:])


def few_names(names: Iterable[str]) -> str:
    """Up to four, or three and a count, with none twice."""
    distinct = list(dict.fromkeys(names))
    return listed(distinct, most=4 if len(distinct) <= 4 else 3)


def percent(share: float) -> str:
    value = 100 * share
    return f"{value:.0f}%" if value >= 10 else f"{value:.2g}%"


def times(factor: float) -> str:
    """Such as "12 times" or "0.125 times (1/8)"."""
    if 0 < factor < 0.7 and abs(1 / factor - round(1 / factor)) < 2e-3 / factor:
        return f"{factor:.3g} times (1/{round(1 / factor)})"
    if abs(factor - round(factor)) < 1e-3 * factor:
        return f"{round(factor)} times"
    return f"{factor:.3g} times"


def shape_text(shape: Shape, rows: Optional[int] = None) -> str:
    return str(tuple(rows if size is None else size for size in shape or ()))
