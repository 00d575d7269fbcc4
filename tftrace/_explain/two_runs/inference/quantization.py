"""Checks why a quantized model is further from its source than rounding to its steps explains: `quantization`."""

from typing import Optional

from tftrace._explain.finding import NOTE, Finding, Fix, make_finding
from tftrace._explain.two_runs.inference import inputs
from tftrace._explain.two_runs.inference.model_pair import ModelPair
from tftrace._explain.two_runs.inference.model_run import ModelRun
from tftrace._explain.two_runs.logs.rows import RowTable, describe_change
from tftrace._explain.wording import few_names, percent, sentences
from tftrace._log.inference import Activation, Grid, Role
from tftrace._log.kinds import Kind

_CALIBRATE = Fix("Convert again with a representative_dataset of real inputs, prepared exactly as they are in use.")
# A few values lie beyond any range that was measured on a sample.
_MANY_CLIPPED = 0.02
_FEWEST_STEPS = 8
_VISIBLE, _LARGE = 0.03, 0.2


def inputs_out_of_range(pair: ModelPair) -> Optional[Finding]:
    """Finds inputs beyond the range that the model was calibrated for."""
    model = _quantized(pair)
    grid, source = _input_grid(model), pair.opposite(model)
    if grid is None or len(source.inputs) != 1 or (pair.match.differing and not model.inputs[0].step):
        return None
    given = source.inputs[0]
    margin = 0.1 * (grid.high - grid.low)
    if grid.low - margin <= given.low and given.high <= grid.high + margin:
        return None
    if not pair.match.differing and pair.layers.errors and not pair.differing_layers and model.row_count <= 8:
        return None
    message = f"{_ranges_sentence(model, grid, given)} What lies outside is clipped before the first layer."
    seen = "The range was read from the model's input tensor."
    if grid.clipped:
        seen += f" It clipped {percent(grid.clipped)} of the first batch's values."
    return _finding(pair, "range of the inputs", message, _CALIBRATE, seen)


def _quantized(pair: ModelPair) -> ModelRun:
    return pair.own if pair.own.is_quantized else pair.other


def _input_grid(model: ModelRun) -> Optional[Grid]:
    """Returns the grid of an integer input, or of the op that quantizes a float one."""
    given = model.places_of(Role.INPUT)
    for at, each in enumerate(model.activations):
        is_converted = len(each.after) == 1 and each.after[0] in given and not each.constants
        if each.grid and (at in given or (is_converted and model.activations[each.after[0]].grid is None)):
            return each.grid
    return None


def _ranges_sentence(model: ModelRun, grid: Grid, given: RowTable) -> str:
    return (
        f"The {model.name} was calibrated for inputs in the range {grid.low:.4g} to {grid.high:.4g}, but they run from "
        f"{given.low:.4g} to {given.high:.4g}."
    )


def _finding(pair: ModelPair, subject: str, message: str, fix: Fix, seen: str, layer: Optional[int] = None) -> Finding:
    lead = pair.layers.lead
    call = None if layer is None else lead.layer_of(lead.activations[layer])
    shown = [*pair.calling_lines(_quantized(pair))[:2], call.created_at if call else None]
    proof = sentences(seen, pair.effect_sentence())
    numbers = pair.output_numbers()
    return make_finding(Kind.QUANTIZATION, subject, message, fix, shown, None, proof=proof, numbers=numbers)


def inputs_not_scaled(pair: ModelPair) -> Optional[Finding]:
    """Finds integer inputs that were not converted with the model's scale and zero point."""
    tables = inputs.differing_inputs(pair)
    if tables is None or not any(table.step for table in tables):
        return None
    model = _quantized(pair)
    change = describe_change((pair.own.name, pair.other.name), "inputs", *tables)
    message = (
        f"The {model.name} takes integers, of which each step stands for {max(table.step for table in tables):.4g}. "
        f"Read in that way, they are not the values that the {pair.opposite(model).name} gets. {change}"
    )
    fix = Fix('Pass round(x / scale + zero_point), clipped to the dtype, with get_input_details()[0]["quantization"].')
    return _finding(pair, "scale of the inputs", message, fix, "The integers were read from the interpreter.")


def too_few_steps(pair: ModelPair) -> Optional[Finding]:
    """Finds inputs that span only a few steps of their grid. Rounding then explains the error, and is the fault."""
    model = _quantized(pair)
    grid, source = _input_grid(model), pair.opposite(model)
    if grid is None or not grid.step or len(source.inputs) != 1 or pair.match.differing:
        return None
    given = source.inputs[0]
    steps = (given.high - given.low) / grid.step
    worst = max((each.error for each in pair.layers.errors if each.agrees), default=0.0)
    if not 0 < steps < _FEWEST_STEPS or worst < _VISIBLE:
        return None
    message = f"{_ranges_sentence(model, grid, given)} That is {steps:.2g} of its steps, so nearly all detail is lost."
    seen = f"The range was read from the model's input tensor. Its layers are off by up to {percent(worst)}."
    return _finding(pair, "range of the inputs", message, _CALIBRATE, seen)


def saturated_layer(pair: ModelPair) -> Optional[Finding]:
    """Finds a layer whose values are clipped to its calibrated range."""
    layers = pair.layers
    if not pair.differing_layers or not layers.follower.is_quantized:
        return None
    group = pair.fused_group
    tensors, width = layers.follower.activations, layers.lead.activations[group[-1]].width
    unmatched = layers.unmatched_in_follower()
    last = layers.errors[group[-1]].closest
    if last not in unmatched:
        last = next((at for at in unmatched if tensors[at].width == width), None)
    saturated = next((at for at in unmatched if at <= (last or 0) and _is_saturated(tensors[at])), None)
    grid = None if saturated is None else tensors[saturated].grid
    if grid is None:
        return None
    names = few_names(layers.lead.tensor_name(layers.lead.activations[at]) for at in group)
    message = (
        f"{names} saturates: {percent(grid.clipped)} of its values sit at an end of its calibrated range, "
        f"{grid.low:.4g} to {grid.high:.4g}."
    )
    if saturated == last:
        values = layers.values(layers.lead, group[-1])
        message += f" In the {layers.lead.name} they run from {values[:, 0].min():.4g} to {values[:, 1].max():.4g}."
    allowed = layers.errors[group[-1]].allowed
    seen = f"Its steps, and the error of the layers before it, explain at most {percent(allowed)}."
    return _finding(pair, names, message, _CALIBRATE, sentences(pair.first_difference_sentence(), seen), group[0])


def _is_saturated(tensor: Activation) -> bool:
    return tensor.grid is not None and tensor.grid.clipped > _MANY_CLIPPED


def coarse_activations(pair: ModelPair) -> Optional[Finding]:
    """Finds small inputs that a dynamic-range kernel loses, as it rounds each row to 8 bits by its largest value."""
    layers = pair.layers
    rounding = [layers.follower.activations[at] for at in layers.unmatched_in_follower()[:1]]
    if not pair.differing_layers or not rounding:
        return None
    index = pair.fused_group[-1]
    noise, error = rounding[0].rounding_noise, layers.errors[index].error
    if error > 4 * noise:
        return None
    name = layers.lead.tensor_name(layers.lead.activations[index])
    message = (
        f"The {layers.follower.name} rounds the inputs of {name} to 8 bits, as well as its weights. Some are far "
        "larger than the others, so the small ones are lost."
    )
    fix = Fix("Scale the inputs of this layer to one range, or convert with float16 weights.")
    return _finding(pair, name, message, fix, f"Rounding both explains an error of about {percent(noise)}.", index)


def large_rounding(pair: ModelPair) -> Optional[Finding]:
    """Notes a large error in a quantized model that otherwise agrees."""
    if not pair.is_quantized or pair.output_error < _LARGE:
        return None
    model = _quantized(pair)
    message = (
        f"The {model.name}'s outputs are off by {percent(pair.output_error)} of their typical size. The error grows "
        "from layer to layer, and nowhere by more than the steps explain."
    )
    fix = Fix("Measure its accuracy. If that falls, use 16-bit activations or quantization-aware training.")
    shown = pair.calling_lines(model)
    return make_finding(Kind.QUANTIZATION, "rounding to steps", message, fix, shown, None, proof=None, severity=NOTE)
