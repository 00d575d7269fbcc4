"""mask: a Keras mask reaches a layer or the loss in one run only."""

from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import layer_words, lines, rows, wording
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._log.kinds import Kind


def mask_of_a_layer(symptom: Symptom) -> Optional[Finding]:
    """A mask changes nothing in a batch without padding, so the predictions must differ."""
    pair, index = symptom.pair, symptom.index
    if symptom.same_predictions:
        return None
    for partners in pair.layer_pairs(index):
        own, other = partners
        if own.is_model or not (own.takes_mask and other.takes_mask) or own.gets_mask == other.gets_mask:
            continue
        side, bare = symptom.sides[own.gets_mask], partners[own.gets_mask]
        lost = layer_words.lost_mask(side.step.layers, bare)
        message = (
            f"{bare.name} ({bare.class_name}) gets a mask in the {side.other.name} and none in the {side.run.name}, "
            f"where it also reads the padding. {lost.text}"
        )
        proof: Optional[str] = wording.SUSPECT
        if symptom.same_predictions is False:
            proof = f"Masks were noted at each layer's call. At step {index} the same batch gives other predictions."
        shown, numbers = [*lost.lines, lines.training_line(side)], wording.step_numbers(pair, index)
        fix = layer_words.MASK_FIX
        return wording.finding(Kind.MASK, bare.name, message, fix, shown, index, proof=proof, numbers=numbers)
    return None


def mask_of_the_loss(symptom: Symptom) -> Optional[Finding]:
    pair, index = symptom.pair, symptom.index
    own, other = (any(forward.masks_loss for forward in step.passes) for step in symptom.steps)
    if own == other or not symptom.same_predictions or pair.close(symptom.steps[0].loss, symptom.steps[1].loss):
        return None
    side = symptom.sides[own]
    if rows.label_count(rows.tables_of(side.step)) > max(1, rows.label_count(rows.tables_of(side.other_step))):
        # It reads a mask or weights of its own.
        return None
    message = (
        f"The {side.other.name}'s loss leaves out the padding, by the Keras mask that comes with the predictions. "
        f"The {side.run.name}'s does not read that mask."
    )
    if any(call.is_model and call.gives_mask for call in side.step.layers):
        fix = "Pass the predictions to a keras.losses object as they are, or weight each position by the mask."
        shown = lines.loss_lines(side)[:2]
    else:
        droppers = [call for call in side.step.layers if call.gets_mask and not (call.gives_mask or call.is_model)]
        message += f" {droppers[-1].name} does not pass it on." if droppers else ""
        fix = layer_words.MASK_FIX
        shown = [call.created_at for call in droppers[-1:] if call.created_at] + lines.loss_lines(side)[:1]
    proof = f"The ops of both losses were followed back. At step {index} the predictions agree and the losses do not."
    numbers, related = wording.step_numbers(pair, index), [*shown, *lines.training_lines(pair, index)]
    return wording.finding(Kind.MASK, "loss", message, fix, related, index, proof=proof, numbers=numbers)
