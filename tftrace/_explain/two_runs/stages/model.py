"""Models that compute differently for a reason that no earlier stage names."""

from typing import Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs import layer_words, lines, matching, wording
from tftrace._explain.two_runs.stages import layers
from tftrace._explain.two_runs.symptom import Symptom
from tftrace._explain.two_runs.training import TrainingRun
from tftrace._log.comparison import LayerCall
from tftrace._log.kinds import Kind


def other_outputs(symptom: Symptom) -> Optional[Finding]:
    if symptom.same_predictions is not False:
        return None
    pair, index = symptom.pair, symptom.index
    first, settings = layers.first_differing_output(pair, index), layers.differing_settings(pair, index)
    extras = _layers_of_one_run(symptom)
    told = [f"The weights and the batch match at step {index}, but the models' outputs differ."]
    if first:
        told.append(f"The first sampled layer whose output differs is {first.own.name}.")
    told += [f"{setting.text}." for setting in settings[:3]]
    told += [f"Only the {run.name} runs {call.name} ({call.class_name})." for run, call in extras[:3]]

    suspects = [settings[0].own, settings[0].other] if settings else []
    suspects += [call for _, call in extras[:2]]
    suspects += [first.own, first.other] if first else []
    shown = [*(call.configured_at for call in suspects[:2]), *(call.created_at for call in suspects)]
    shown += [step.layers[0].called_at if step.layers else step.gradient_line for step in symptom.steps]
    kind = Kind.LAYER_CONFIG if settings or extras else Kind.UNEXPLAINED
    if any(map(layer_words.prepares_data, suspects)):
        kind = Kind.DATA_VALUES
    subject = suspects[0].name if suspects else "the forward pass"
    fix = "Build and call both models alike. record(watch=[model]) shows the output of every layer."
    fix = layer_words.SETTING_FIX if settings else fix
    proof: Optional[str] = wording.SUSPECT
    if first and first.input_agrees and settings and first.own == settings[0].own:
        proof = f"{first.measurement} That layer gets the same input in both runs, and is set up differently."
    message, numbers = wording.sentences(*told), wording.step_numbers(pair, index)
    return wording.finding(kind, subject, message, fix, shown, index, proof=proof, numbers=numbers)


def _layers_of_one_run(symptom: Symptom) -> list[tuple[TrainingRun, LayerCall]]:
    if not all(step.layers for step in symptom.steps):
        return []
    matched = {id(call) for both in symptom.pair.layer_pairs(symptom.index) for call in both}
    inner = [(side.run, call) for side in symptom.sides for call in matching.inner_layers(side.step.layers)]
    return [(run, call) for run, call in inner if id(call) not in matched]


def moving_statistics(symptom: Symptom) -> Optional[Finding]:
    """For runs whose trained weights agree to the end."""
    pair, last = symptom.pair, symptom.index
    if last + 1 not in pair.weight_distances or any(max(run.steps) != last for run in pair.runs):
        return None
    state = pair.weight_distance(last + 1, [key for key in pair.matched if pair.candidate.variables[key].is_state])
    # The limit is loose because an eager run's first sample is taken after one forward pass.
    if state is None or state.overall < 0.05:
        return None
    info = pair.candidate.variables[state.worst_key]
    message = f"The trained weights agree, but {wording.short_name(info)}, which the forward pass updates, does not"
    shown = lines.training_lines(pair, last)
    setting = next((each for each in layers.differing_settings(pair, last) if each.own.name == info.layer), None)
    if setting is not None:
        message += f": {setting.text}."
        fix, shown = "Build the layer alike in both runs.", [setting.own.created_at, setting.other.created_at, *shown]
        proof = (
            f"Sampled after step {last}, the state differs by {wording.percent(state.overall)} of how far it has "
            "moved. The setting was read from both layers."
        )
        return wording.finding(Kind.LAYER_CONFIG, info.layer, message, fix, shown, 0, proof=proof)
    message += (
        ". One run probably also calls the model with training=True outside its training steps, as on validation data."
    )
    fix = "Call the model with training=False wherever it is only evaluated."
    shown = [*lines.hints(pair, "flag", most=3), *shown]
    return wording.finding(Kind.TRAINING_FLAG, info.layer, message, fix, shown, 0, proof=wording.SUSPECT)
