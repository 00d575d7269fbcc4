"""random-draws: all else is equal, and the dropout masks or the noise differ."""

from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import lines, wording
from tftrace._explain.two_runs.stages import layers
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._explain.two_runs.training import Step
from tftrace._log.comparison import Draw, LayerCall
from tftrace._log.kinds import Kind


def other_draws(symptom: Symptom) -> Optional[Finding]:
    """For a step whose weights, batch and flags are known to match."""
    pair, index, steps = symptom.pair, symptom.index, symptom.steps
    only_in_loss = bool(symptom.same_predictions)
    ops = [_drawing_ops(step, only_in_loss) for step in steps]
    calls = [[] if only_in_loss else _drawing_layers(step) for step in steps]
    draws = [bool(own_ops or own_calls) for own_ops, own_calls in zip(ops, calls)]
    if not any(draws) or (only_in_loss and not all(draws)):
        return None
    first = layers.first_differing_output(pair, index)
    only_layers_draw = bool(calls[0]) and len(ops[0]) <= len(calls[0])
    if first and only_layers_draw and _runs_before(steps[0], first.own, calls[0][0]):
        return None

    subject = wording.few_names(call.name for call in calls[0] or calls[1]) or (ops[0] or ops[1])[0].op
    message = f"The weights, the batch and the training flags match at step {index}, but "
    settings = [setting.text for setting in layers.differing_settings(pair, index) if setting.own.mode == "draws"]
    fix = "Give each random layer or op the same seed= in both runs, and call it equally often; or compare with it off."
    if not all(draws):
        message += f"only the {pair.runs[draws.index(True)].name} draws random numbers, in {subject}."
        fix = "Use the same random layers and ops in both runs, or compare with them off."
    elif settings:
        message += f"the dropout masks or noise differ: {settings[0]}."
        fix = "Build the layer alike in both runs, with the same seed=."
    else:
        message += (
            f"other random numbers (dropout masks or noise) are drawn in {subject}. Either the seeds differ, or one"
            " run has drawn more often, as an extra call with training=True does. Neither draw is wrong."
        )
    made = lines.alternate(*([call.created_at for call in each] for each in calls))
    drawn = lines.alternate(*([draw.location for draw in each] for each in ops))
    shown = [*(made or drawn)[:2], *lines.hints(pair, "seed", most=2), *drawn, *lines.hints(pair, "flag")]
    # The draws themselves are not kept. They are seen only where a random layer turns equal inputs into other outputs.
    proof: Optional[str] = wording.SUSPECT
    if first and first.input_agrees and (first.own in calls[0] or first.other in calls[1]):
        proof = f"{first.measurement} That layer draws random numbers, and its input is the same in both runs."
    numbers = wording.step_numbers(pair, index)
    return wording.finding(Kind.RANDOM_DRAWS, subject, message, fix, shown, index, proof=proof, numbers=numbers)


def _drawing_ops(step: Step, only_in_loss: bool) -> list[Draw]:
    parts = ("loss",) if only_in_loss else ("model", "loss")
    return [draw for draw in step.draws if draw.feeds in parts]


def _drawing_layers(step: Step) -> list[LayerCall]:
    return [call for call in step.layers if call.mode == "draws" and call.training]


def _runs_before(step: Step, one: LayerCall, other: LayerCall) -> bool:
    order = [call.name for call in step.layers]
    return order.index(one.name) < order.index(other.name)
