"""Writes a log as a TensorBoard event file."""

import html
import math
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Optional

import numpy as np

from tftrace._explain.explanation import Explanation
from tftrace._log.comparison import ForwardPass, VariableInfo, Weights
from tftrace._log.disk import files
from tftrace._log.events import Event, Gradient, Update, Value
from tftrace._render.overview import Outline
from tftrace._render.terminal import render_explanation

# TensorBoard itself samples each curve down to this many points.
MAX_STEPS = 1000
_BINS = 30


def write_tensorboard(events: list[Event], explanation: Explanation, directory: Path) -> Path:
    try:
        from tensorboard.compat.proto import event_pb2, types_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError as error:
        raise ImportError("exporting to TensorBoard needs it installed: pip install tensorboard") from error
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"cannot export to {directory}: it is not a directory")
    directory.mkdir(parents=True, exist_ok=True)
    now = time.time()
    path = directory / f"events.out.tfevents.{int(now)}.{secrets.token_hex(4)}.tftrace"
    # TensorBoard renders text as Markdown, which leaves the inside of a <pre> block alone.
    words = f"<pre>{html.escape(render_explanation(explanation))}</pre>".encode()
    report = {
        "tag": "findings",
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": types_pb2.DT_STRING, "string_val": [words]},
    }
    with files.written_whole(path, overwrite=False) as file:
        writer = RecordWriter(file)
        writer.write(event_pb2.Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
        writer.write(event_pb2.Event(wall_time=now, summary={"value": [report]}).SerializeToString())
        for event, values in _summaries(Outline(events)):
            record = event_pb2.Event(wall_time=event.time, step=event.step, summary={"value": values})
            writer.write(record.SerializeToString())
    return path


def _summaries(outline: Outline) -> Iterator[tuple[Event, list[dict[str, Any]]]]:
    """Yields each event that has something to show, with the fields of its TensorBoard values."""
    suffixes = _gradient_suffixes(outline)
    has_several_optimizers = len({update.optimizer.id for update in outline.of(Update)}) > 1
    variables = {variable.key: variable for forward in outline.of(ForwardPass) for variable in forward.variables}
    steps = _kept_steps(outline)
    for event in outline.events:
        scalars: dict[str, Optional[float]] = {}
        arrays: dict[str, np.ndarray] = {}
        if isinstance(event, Weights):
            arrays = _whole_weights(event, variables)
        elif isinstance(event, Gradient):
            suffix = suffixes[id(event)]
            arrays = {f"gradient{suffix}/{name}": array for name, array in (event.tensors or {}).items()}
            if event.step in steps:
                scalars = {f"gradient_norm{suffix}/{name}": norm for name, norm in event.norms.items()}
                scalars[f"loss{suffix}"] = event.target
        elif isinstance(event, Update) and event.step in steps:
            suffix = f"/{event.optimizer.id}" if has_several_optimizers else ""
            scalars[f"learning_rate{suffix}"] = event.learning_rate
        elif isinstance(event, Value) and event.step in steps:
            for name in ("minimum", "maximum", "mean"):
                scalars[f"watched/{event.name}/{name}"] = getattr(event.summary, name)
            if event.array is not None:
                arrays[f"watched/{event.name}"] = event.array
        values = [{"tag": _tag(name), "simple_value": value} for name, value in scalars.items() if value is not None]
        histograms = ((name, _histogram(array)) for name, array in arrays.items())
        values += [{"tag": _tag(name), "histo": histogram} for name, histogram in histograms if histogram]
        if values:
            yield event, values


def _gradient_suffixes(outline: Outline) -> dict[int, str]:
    """Maps the `id` of each gradient to the ending of its tags, which tells several series apart."""
    all_series = outline.gradient_series()
    suffixes = {}
    for index, series in enumerate(all_series):
        for gradient in series.gradients:
            suffixes[id(gradient)] = f"/{index}" if len(all_series) > 1 else ""
    return suffixes


def _kept_steps(outline: Outline) -> set[int]:
    """Returns evenly spaced steps, the last one, and the first whose loss is not finite."""
    steps = sorted({event.step for kind in (Gradient, Update, Value) for event in outline.of(kind)})
    broken = [g.step for g in outline.of(Gradient) if g.target is not None and not math.isfinite(g.target)]
    return {*steps[:: math.ceil(len(steps) / MAX_STEPS) or 1], *steps[-1:], *broken[:1]}


def _whole_weights(weights: Weights, variables: dict[int, VariableInfo]) -> dict[str, np.ndarray]:
    """Returns the variables small enough for their sketch to be their values. A histogram of sums would mislead."""
    return {
        f"weights/{variables[key].name}": sketch
        for key, sketch in weights.sketches.items()
        if key in variables and sketch.size == math.prod(variables[key].shape)
    }


def _histogram(array: np.ndarray) -> Optional[dict[str, Any]]:
    if array.dtype.kind in "OSU" or array.dtype.names:
        return None
    with np.errstate(all="ignore"):
        values = (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64).ravel()
        # TensorBoard cannot place a NaN, and its bins must have a finite width.
        values = values[np.abs(values) < 1e150]
    if not values.size:
        return None
    limits = np.unique(np.linspace(values.min(), values.max(), _BINS + 1)[1:])
    counts = np.bincount(np.searchsorted(limits, values), minlength=len(limits))
    return {
        "min": values.min(),
        "max": values.max(),
        "num": values.size,
        "sum": values.sum(),
        "sum_squares": np.square(values).sum(),
        "bucket_limit": limits.tolist(),
        "bucket": counts.tolist(),
    }


def _tag(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()
