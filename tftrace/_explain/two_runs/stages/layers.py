"""What the stages on the forward pass share: where the layers' outputs part, and which settings differ."""

from typing import NamedTuple, Optional

from tftrace._explain.two_runs import layer_words, wording
from tftrace._explain.two_runs.distances import relative_distance
from tftrace._explain.two_runs.pair import Pair
from tftrace._log.comparison import LayerCall


class DifferingOutput(NamedTuple):
    """The first sampled layer whose output differs."""

    own: LayerCall
    other: LayerCall
    # What was measured, as a sentence for a proof.
    measurement: str
    # It is the first layer, or the one before it was sampled too, and agreed.
    input_agrees: bool


class DifferingSetting(NamedTuple):
    """A setting that two matched layers disagree on."""

    own: LayerCall
    other: LayerCall
    text: str


def first_differing_output(pair: Pair, index: int) -> Optional[DifferingOutput]:
    own_outputs, other_outputs = (step.batches[0].layer_outputs if step.batches else {} for step in pair.steps(index))
    input_agrees, agreeing = True, 0
    for own, other in pair.layer_pairs(index):
        mine, theirs = own_outputs.get(own.name), other_outputs.get(other.name)
        if mine is None or theirs is None:
            input_agrees = False
        elif pair.same_fingerprint(mine, theirs):
            input_agrees, agreeing = True, agreeing + 1
        else:
            by = f"by {wording.percent(relative_distance(mine, theirs))}" if mine.shape == theirs.shape else "in size"
            measurement = f"At step {index} the fingerprints of the output of {own.name} differ {by}"
            measurement += f", after {agreeing} that agree in earlier layers." if agreeing else "."
            return DifferingOutput(own, other, measurement, input_agrees)
    return None


def differing_settings(pair: Pair, index: int) -> list[DifferingSetting]:
    return [
        DifferingSetting(own, other, layer_words.setting_text(own, setting, pair.names))
        for own, other in pair.layer_pairs(index)
        for setting in layer_words.settings_that_differ(own, other)
    ]
