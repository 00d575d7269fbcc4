"""What the findings about inference share: names, numbers and lines."""

from typing import Optional

from tftrace._explain.two_runs import rows, wording
from tftrace._explain.two_runs.inference.work import Work
from tftrace._explain.two_runs.inference.work_pair import WorkPair
from tftrace._explain.wording import count
from tftrace._log.events import Location
from tftrace._log.inference import Activation


def tensor_name(work: Work, activation: Activation) -> str:
    """A converter joins the names of the ops that it fuses, each below the model's."""
    if activation.layer is not None:
        return activation.name
    path = activation.name.split(";")[0].split("/")
    return "/".join(path[1:] if work.is_export and len(path) > 1 else path)


def calls(pair: WorkPair, first: Optional[Work] = None) -> list[Optional[Location]]:
    """The line at which each run calls its model. If that is one line, also the first callers that differ."""
    own = first or pair.own
    other = pair.opposite(own)
    apart = next((both for both in zip(own.event.callers, other.event.callers) if both[0] != both[1]), ())
    return [own.line, other.line, *apart]


def effect(pair: WorkPair) -> str:
    """A sentence for a proof."""
    errors = pair.output_errors
    if errors is None or pair.output_error <= pair.allowed_output_error:
        return first_difference(pair)
    differing = int((errors > pair.allowed_output_error).sum())
    return (
        f"The outputs differ for {differing} of {count(len(errors), 'row')}, by up to "
        f"{wording.percent(float(errors.max()))} of their size.{_top_classes(pair)}"
    )


def _top_classes(pair: WorkPair) -> str:
    for both in pair.outputs:
        own, other = map(rows.top_classes, pair.match.aligned(*both))
        if own is not None and other is not None:
            share = float((own != other).mean())
            return f" The largest score is at another place in {wording.percent(share)} of the rows."
    return ""


def first_difference(pair: WorkPair) -> str:
    if not pair.differing_layers:
        return ""
    layers = pair.layers
    # Of layers that are fused, only the last has a tensor to be held against.
    index = min(pair.fused_group, key=lambda at: layers.errors[at].error)
    found = layers.errors[index]
    agreeing = sum(each.agrees and each.activation.layer is not None for each in layers.errors[:index])
    name, probed = tensor_name(layers.lead, found.activation), count(layers.row_count, "row")
    if found.closest is None:
        told = f"On {probed}, the {layers.follower.name} has no tensor the size of the output of {name}"
    else:
        told = f"On {probed}, the output of {name} differs by {wording.percent(found.error)}"
    return f"{told}, and that of {count(agreeing, 'earlier layer')} does not." if agreeing else f"{told}."


def output_numbers(pair: WorkPair) -> list[wording.Row]:
    if not pair.own.outputs or not pair.other.outputs:
        return []
    own, other = (f"{work.name} {work.outputs[0].low:.4g} to {work.outputs[0].high:.4g}" for work in pair.works)
    return [("outputs", own, other)] if own.split(" ", 1)[1] != other.split(" ", 1)[1] else []
