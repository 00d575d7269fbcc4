"""The causes in causal order. To add one, write a function from a `WorkPair` to a finding or None, and list it."""

from typing import Callable, Optional

from tftrace._explain.finding import Finding
from tftrace._explain.two_runs.inference.causes import first_layer, inputs, mode, quantization, weights
from tftrace._explain.two_runs.inference.work_pair import Outcome, WorkPair
from tftrace._log.kinds import Kind

Check = Callable[[WorkPair], Optional[Finding]]

# Each row is read from the models directly, so every row may give a cause. In a row, the first answer counts.
_SEEN_DIRECTLY: tuple[tuple[Check, ...], ...] = (
    (weights.other_weights, weights.other_state),
    (
        quantization.inputs_out_of_range,
        quantization.inputs_not_scaled,
        inputs.swapped_inputs,
        inputs.other_inputs,
        inputs.other_arguments,
    ),
    (mode.training_mode,),
)
# These go by the first layer whose output differs, which only means something if all of the above is equal.
_AT_THE_FIRST_LAYER: tuple[Check, ...] = (
    first_layer.swapped_outputs,
    first_layer.kept_state,
    first_layer.layer_of_one_run,
    inputs.changed_on_the_way,
    first_layer.other_layer,
    mode.other_batches,
    mode.other_draws,
    quantization.too_few_steps,
    quantization.saturated_layer,
    quantization.coarse_activations,
    first_layer.other_computation,
    first_layer.ops_after_the_model,
    first_layer.unexplained,
)
_WHERE_THEY_AGREE: tuple[Check, ...] = (
    quantization.too_few_steps,
    first_layer.hidden_setting,
    inputs.inputs_without_effect,
    inputs.other_order,
    quantization.large_rounding,
)


def findings_of(pair: WorkPair) -> list[Finding]:
    if pair.outcome in (Outcome.SAME_OUTPUTS, Outcome.SAME_LAYERS):
        return _first_answer(pair, _WHERE_THEY_AGREE)
    unrelated = weights.other_model(pair)
    if unrelated:
        return [unrelated]
    found = [finding for row in _SEEN_DIRECTLY for finding in _first_answer(pair, row)]
    if any(finding.kind == Kind.TRAINING_FLAG for finding in found):
        # Training mode moves the statistics.
        found = [finding for finding in found if finding.kind != Kind.LAYER_STATE]
    if found or pair.outcome is Outcome.UNKNOWN:
        return found
    return _first_answer(pair, _AT_THE_FIRST_LAYER)


def _first_answer(pair: WorkPair, checks: tuple[Check, ...]) -> list[Finding]:
    answer = next(filter(None, (check(pair) for check in checks)), None)
    return [answer] if answer else []
