"""Pairs the layers of two runs, and says what sets two of them apart: a flag, a mask or a setting."""

import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple, Optional

from tftrace._explain.finding import FindingText, Fix
from tftrace._explain.wording import few_names
from tftrace._log.comparison import LayerCall
from tftrace._log.events import Location
from tftrace._log.kinds import Kind

# The endings of settings that do not change what a layer computes.
_NOT_IN_A_FORWARD_PASS = ("_initializer", "_regularizer", "_constraint")
# Versions of Keras give these other values in its own layers.
_UNSTABLE_SETTINGS = ("seed", "implementation", "fused", "use_cudnn", "axis", "state_size")
# Keras's layers that only prepare the data.
_PREPROCESSING = {"Rescaling", "Normalization"}
# By `LayerCall.mode`, what it means that the flag is off.
_WITHOUT_THE_FLAG = {
    "draws": "dropout or noise is off",
    "statistics": "batch normalization uses its moving statistics, and does not update them",
    "unknown": "it takes its inference path",
}
SETTING_FIX = Fix(
    "Build the layer with the same arguments in both runs. A saved model keeps only those that get_config returns, "
    "and saved weights keep none."
)
MASK_FIX = Fix(
    "Pass the mask on by hand (mask=...), or keep everything between the two in layers with supports_masking = True. "
    "Plain ops, NumPy and the edge of a tf.function drop a mask."
)
FLAG_FIX = Fix("Pass training=False wherever the model is only evaluated, and hand the flag on to inner layers.")
LayerPair = tuple[LayerCall, LayerCall]
_MODELS = {"Sequential", "Functional", "Model", "InputLayer"}


class ModelLayers(NamedTuple):
    """Holds the layers of two runs, in the order in which they ran. A `side` is 0 or 1, for a run's place."""

    names: tuple[str, str]
    layers: tuple[Sequence[LayerCall], Sequence[LayerCall]]
    is_training: bool

    def pairs(self) -> list[LayerPair]:
        return match_layers(*self.layers)

    def cause_in(self, both: LayerPair) -> Optional[FindingText]:
        """Words the first thing that sets two paired layers apart, if anything does."""
        return self.other_flag([both]) or self.other_mask(both) or self.other_setting(both)

    def other_flag(self, pairs: Sequence[LayerPair]) -> Optional[FindingText]:
        """Words the paired layers that run with another training flag in each run, if there are any."""
        differing = [both for both in pairs if both[0].mode and both[0].training != both[1].training]
        if not differing:
            return None
        # The place in the pair of the run whose flag is off.
        off_side = 1 if differing[0][0].training else 0
        off, on = differing[0][off_side], differing[0][1 - off_side]
        names = few_names(both[off_side].name for both in differing)
        if off.frozen_at:
            how = "is frozen, which overrides training=True"
        elif off.flag_given:
            how = "is called with training=False"
        else:
            how = "is called without training=True"
        message = (
            f"In the {self.names[off_side]}, {names} ({off.class_name}) {how}, so {_WITHOUT_THE_FLAG[off.mode]}. "
            f"The {self.names[1 - off_side]} runs it with training=True."
        )
        if self.is_training:
            fix = Fix("Pass the same training flag in both runs, down to the inner layers. fit passes training=True.")
            shown = [off.frozen_at, off.called_at, on.called_at, off.created_at]
            return FindingText(Kind.TRAINING_FLAG, names, message, fix, shown)
        return FindingText(Kind.TRAINING_FLAG, names, message, FLAG_FIX, [on.called_at, off.called_at, on.created_at])

    def other_mask(self, both: LayerPair) -> Optional[FindingText]:
        """Words a layer that gets a mask in one run only."""
        own, other = both
        if own.is_model or not (own.takes_mask and other.takes_mask) or own.gets_mask == other.gets_mask:
            return None
        side = int(own.gets_mask)
        unmasked = both[side]
        text, lines = lost_mask(self.layers[side], unmasked)
        message = (
            f"{unmasked.name} ({unmasked.class_name}) gets a mask in the {self.names[1 - side]} and none in the "
            f"{self.names[side]}, where it also reads the padding. {text}"
        )
        return FindingText(Kind.MASK, unmasked.name, message, MASK_FIX, lines)

    def other_setting(self, both: LayerPair) -> Optional[FindingText]:
        """Words the settings in which two paired layers differ."""
        own, other = both
        settings = settings_that_differ(own, other)
        if not settings:
            return None
        values = [
            f"{name}={mine} in the {self.names[0]} and {theirs} in the {self.names[1]}"
            for name, mine, theirs in settings
        ]
        subject = own.name if self.is_training else f"{few_names(each.name for each in settings)} of {own.name}"
        kind = Kind.DATA_VALUES if prepares_data(own) and self.is_training else Kind.LAYER_CONFIG
        shown = [own.configured_at, other.configured_at, own.created_at, other.created_at]
        return FindingText(kind, subject, f"{own.name} has {'; '.join(values[:3])}.", SETTING_FIX, shown)

    def lone_layer(self, side: int, call: LayerCall) -> Optional[FindingText]:
        """Words a layer that has no partner in the other run."""
        if call.is_model or not all(self.layers) or any(both[side] is call for both in self.pairs()):
            return None
        kind = Kind.DATA_VALUES if prepares_data(call) else Kind.LAYER_CONFIG
        message = f"Only the {self.names[side]} runs {call.name} ({call.class_name})."
        return FindingText(kind, call.name, message, Fix("Give both models the same layers."), [call.created_at])


class Setting(NamedTuple):
    """Holds a setting of a layer or an optimizer, as each run has it."""

    name: str
    candidate: str
    reference: str


def settings_that_differ(own: LayerCall, other: LayerCall) -> list[Setting]:
    """Returns the differing settings of two layers that can change their output."""
    if own.class_name != other.class_name:
        return []
    ignored = _NOT_IN_A_FORWARD_PASS if own.user_defined else _NOT_IN_A_FORWARD_PASS + _UNSTABLE_SETTINGS
    differing = differing_settings(own.settings, other.settings)
    return [setting for setting in differing if not setting.name.endswith(ignored)]


def prepares_data(call: LayerCall) -> bool:
    return call.class_name in _PREPROCESSING and not call.user_defined


def lost_mask(layers: Sequence[LayerCall], unmasked: LayerCall) -> tuple[str, list[Optional[Location]]]:
    """Returns a sentence on where the mask ends that a layer does not get, and the lines to show for it."""
    place = next(at for at, call in enumerate(layers) if call is unmasked)
    earlier = [call for call in layers[:place] if not call.is_model]
    masking = [at for at, call in enumerate(earlier) if call.gives_mask]
    if not masking:
        text = "No earlier layer there makes one, or it was lost before the model was called."
        if earlier:
            return text, [earlier[0].created_at, unmasked.called_at]
        return text, [unmasked.called_at, unmasked.created_at]
    giver, following = earlier[masking[-1]], earlier[masking[-1] + 1 :]
    if following and following[0].gets_mask:
        text = f"{following[0].name} ({following[0].class_name}) gets the mask of {giver.name} and does not pass it on."
        return text, [following[0].created_at, unmasked.created_at]
    taker = following[0] if following else unmasked
    shown = [taker.input_made_at, unmasked.input_made_at, unmasked.called_at, unmasked.created_at]
    return f"The mask of {giver.name} is lost in the ops that follow that layer.", shown


def match_layers(own: Sequence[LayerCall], other: Sequence[LayerCall]) -> list[LayerPair]:
    """Pairs two lists of layers by their classes and their order."""
    own, other = inner_layers(own), inner_layers(other)
    own_classes = [call.class_name for call in own]
    other_classes = [call.class_name for call in other]
    matcher = difflib.SequenceMatcher(None, own_classes, other_classes, autojunk=False)
    pairs: list[LayerPair] = []
    for _, start, stop, first, last in matcher.get_opcodes():
        if stop - start == last - first:
            pairs += zip(own[start:stop], other[first:last])
    return pairs


def inner_layers(calls: Sequence[LayerCall]) -> list[LayerCall]:
    """Leaves out Keras's own models and input layers."""
    return [call for call in calls if call.user_defined or call.class_name not in _MODELS]


def differing_settings(own: dict[str, str], other: dict[str, str]) -> list[Setting]:
    """Returns the settings that both have with other values. Versions of Keras differ in which they have."""
    shared = [Setting(name, value, other[name]) for name, value in own.items() if name in other]
    return [setting for setting in shared if not _is_same_setting(setting.candidate, setting.reference)]


def _is_same_setting(own: str, other: str) -> bool:
    if own.startswith("<omitted") or {own, other} <= {"None", "False", "0", "0.0"}:
        return True
    return _rounded(own) == _rounded(other)


def _rounded(text: str) -> str:
    return re.sub(r"\d+\.?\d*(e-?\d+)?", lambda number: f"{float(number.group()):.6g}", text)


def settings_in_use(layers: Sequence[LayerCall], ending: str) -> list[tuple[LayerCall, str]]:
    """Returns each layer and name of a setting that has this ending, such as "_regularizer", and is not None."""
    found = []
    for call in layers:
        found += [(call, name) for name, value in call.settings.items() if name.endswith(ending) and value != "None"]
    return found
