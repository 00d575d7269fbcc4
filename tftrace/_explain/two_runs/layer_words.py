"""What training and inference both say of two matched layers: which settings differ, and where a mask was lost."""

from collections.abc import Sequence
from typing import NamedTuple, Optional

from tftrace._explain.two_runs import matching
from tftrace._explain.two_runs.matching import Setting
from tftrace._log.comparison import LayerCall
from tftrace._log.events import Location

# They decide nothing in a forward pass.
_IDLE_SETTINGS = ("_initializer", "_regularizer", "_constraint")
# Versions of Keras give these other values in its own layers.
_UNSTABLE_SETTINGS = ("seed", "implementation", "fused", "use_cudnn", "axis", "state_size")
# Keras's layers that only prepare the data.
_PREPROCESSING = {"Rescaling", "Normalization"}

SETTING_FIX = (
    "Build the layer with the same arguments in both runs. A saved model keeps only those that get_config returns, "
    "and saved weights keep none."
)
MASK_FIX = (
    "Pass the mask on by hand (mask=...), or keep everything between the two in layers with supports_masking = True. "
    "Plain ops, NumPy and the edge of a tf.function drop a mask."
)


class LostMask(NamedTuple):
    """A sentence on where a mask ends, and the lines to show for it."""

    text: str
    lines: list[Optional[Location]]


def settings_that_differ(own: LayerCall, other: LayerCall) -> list[Setting]:
    if own.class_name != other.class_name:
        return []
    ignored = _IDLE_SETTINGS if own.user_defined else _IDLE_SETTINGS + _UNSTABLE_SETTINGS
    differing = matching.differing_settings(own.settings, other.settings)
    return [setting for setting in differing if not setting.name.endswith(ignored)]


def setting_text(layer: LayerCall, setting: Setting, names: tuple[str, str]) -> str:
    values = f"{setting.candidate} in the {names[0]} and {setting.reference} in the {names[1]}"
    return f"{layer.name} has {setting.name}={values}"


def prepares_data(call: LayerCall) -> bool:
    return call.class_name in _PREPROCESSING and not call.user_defined


def lost_mask(layers: Sequence[LayerCall], bare: LayerCall) -> LostMask:
    """`bare` is one of the layers, and gets no mask."""
    place = next(at for at, call in enumerate(layers) if call is bare)
    earlier = [call for call in layers[:place] if not call.is_model]
    masking = [at for at, call in enumerate(earlier) if call.gives_mask]
    if not masking:
        first = earlier[0] if earlier else bare
        text = "No earlier layer there makes one, or it was lost before the model was called."
        return LostMask(text, [first.created_at, bare.called_at] if earlier else [bare.called_at, bare.created_at])
    giver, following = earlier[masking[-1]], earlier[masking[-1] + 1 :]
    if following and following[0].gets_mask:
        text = f"{following[0].name} ({following[0].class_name}) gets the mask of {giver.name} and does not pass it on."
        return LostMask(text, [following[0].created_at, bare.created_at])
    text = f"The mask of {giver.name} is lost in the ops that follow that layer."
    taker = following[0] if following else bare
    return LostMask(text, [taker.input_made_at, bare.input_made_at, bare.called_at, bare.created_at])
