"""One recording: builds the parts, applies every patch, and undoes them."""

import contextlib
import functools
import json
import os
import platform
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, Callable, Optional

import tensorflow as tf

from tftrace._capture.calls.datasets import DatasetRecorder
from tftrace._capture.calls.hooks import CallRecorder
from tftrace._capture.calls.keeping import CallKeeper
from tftrace._capture.calls.listening import Feature
from tftrace._capture.calls.python_calls import PythonCallRecorder
from tftrace._capture.calls.run_up import RunUpKeeper
from tftrace._capture.calls.saver import CallSaver
from tftrace._capture.calls.under_xla import ShapeRecorder, TrippedCalls
from tftrace._capture.comparison import chance
from tftrace._capture.comparison.origins import Assignments, Origins
from tftrace._capture.comparison.recorder import ComparisonRecorder, ForwardTap
from tftrace._capture.comparison.resuming import ResumeRecorder
from tftrace._capture.comparison.steps import StepKeeper
from tftrace._capture.eager_ops import EagerOps
from tftrace._capture.inference.recorder import InferenceRecorder
from tftrace._capture.options import Options
from tftrace._capture.sampling import Sampler
from tftrace._capture.taps.gradients import GradientRecorder
from tftrace._capture.taps.handlers import Handler
from tftrace._capture.taps.tapping import Delivery, Tapping
from tftrace._capture.taps.updates import UpdateRecorder, UpdateSite
from tftrace._capture.taps.values import FunctionStart, ValueRecorder, ValueTap
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Traced
from tftrace._capture.tracing import earlier_blocks
from tftrace._capture.tracing.state_changes import StateWatcher
from tftrace._capture.tracing.traces import TraceRecorder
from tftrace._compat import check, internals, keras, lite, python_calls, training
from tftrace._compat.aliases import AtomicFunction, Dataset, DatasetIterator, FuncGraph, Layer, TensorKey
from tftrace._compat.patching import Args, Hook, Kwargs, Patches, Replacer, T, after_import, past_own_frames
from tftrace._graphs.twin import taps
from tftrace._graphs.twin.tripwires import Tripwire
from tftrace._log import sketches
from tftrace._log.events import Event, Progress, Raised, Section, Seeded, Started
from tftrace._log.inference import Way
from tftrace._state import frames, places
from tftrace._version import __version__
from tftrace._witness.gradients import GradientTap


class Recorder:
    """Holds the parts of one recording for as long as its log lives. Each is built after the parts that it needs."""

    def __init__(self, options: Options) -> None:
        self.patches = Patches()
        self.running = False
        self._keras_patched: set[str] = set()
        self._undo = contextlib.ExitStack()
        converted: dict[CodeType, FunctionType] = {}

        versions = {"tftrace": __version__, "python": platform.python_version(), "tensorflow": tf.__version__}
        self._started = Started(
            {**versions, **keras.versions()}, places.here(), options.taps, _worker(), sketches.EDITION
        )
        timeline = self.timeline = Timeline(options)
        sampler = self.sampler = Sampler(timeline)
        schedule = sampler.schedule
        self.values = ValueRecorder(timeline, converted)
        on_frame_start = self._on_frame_start if self.values.functions else None
        on_frame_end = self._on_frame_end if self.values.functions else None
        self.traces = TraceRecorder(timeline, converted, self._on_traced, on_frame_start, on_frame_end)
        self.origins = Origins(timeline)
        assignments = Assignments(self.origins)
        self.eager_ops = EagerOps(timeline, on_early_op=self._patch_keras, on_assignment=assignments.note)
        self.state = StateWatcher(timeline)
        self.python_calls = PythonCallRecorder(timeline)
        self.run_up = RunUpKeeper(timeline)
        self.variable_names: dict[TensorKey, str] = {}
        self.saver = CallSaver(timeline, self._started, self.run_up, self.variable_names)
        self.steps = StepKeeper(timeline, schedule, self.eager_ops, self.origins, self.saver)
        self.resuming = ResumeRecorder(timeline, schedule, self.origins, self.variable_names)
        self.comparison = ComparisonRecorder(
            timeline, schedule, self.eager_ops, self.origins, assignments, self.steps, self.traces, self.resuming
        )
        self.inference = InferenceRecorder(timeline, schedule, self.eager_ops, self.origins, assignments, self.steps)
        listeners = self.comparison.on_gradient, self.values.on_gradient
        self.gradients = GradientRecorder(
            timeline, sampler, self.run_up, self.eager_ops, listeners, self.variable_names
        )
        self.updates = UpdateRecorder(timeline, self.eager_ops, self.resuming.before_update, self.steps.on_eager_update)
        tripped = TrippedCalls(timeline)
        handlers: dict[type, Handler[Any]] = {
            GradientTap: self.gradients,
            UpdateSite: self.updates,
            ValueTap: self.values,
            FunctionStart: self.values,
            ForwardTap: self.comparison,
            Tripwire: tripped,
        }
        self.tapping = Tapping(timeline, sampler, Delivery(timeline, handlers))
        self.keeper = CallKeeper(timeline, sampler, self.traces, self.state, self.eager_ops, tripped, self.saver)
        self.datasets = DatasetRecorder(timeline, self.traces, self.keeper)
        # They hear of a call's start in this order, and of its end in the opposite one. So those before `tapping` find
        # the call's events emitted or queued, and `tripped` holds the call before its numbers are read.
        features: list[Feature] = [
            self.datasets,
            self.comparison,
            self.inference,
            self.steps,
            self.keeper,
            self.tapping,
            tripped,
            self.run_up,
            ShapeRecorder(timeline),
            self.python_calls,
        ]
        self.calls = CallRecorder(
            timeline,
            sampler,
            self.traces,
            features,
            on_first_call=self._on_first_call,
            on_refusal=self.keeper.note_refusal,
            on_backward=self.steps.note_function,
        )

    def _tensorflow_hooks(self) -> dict[str, Hook]:
        return {
            "call": self.calls.on_call,
            "run": self.calls.on_run,
            "trace": self._with_keras_patched(self.traces.on_trace),
            "convert": self.traces.on_convert,
            "define": self._on_define,
            "tape_on": self._with_keras_patched(self._on_tape_on),
            "tape_off": self.eager_ops.on_tape_off,
            "gradient": self.gradients.on_gradient,
            "graph_gradient": self.gradients.on_graph_gradient,
            "custom_gradient": self.eager_ops.on_custom_gradient,
            "v1_update": self.updates.hook_for("apply_gradients"),
            "iterate": self._on_iterate,
            "next": self.datasets.on_next,
            "next_optional": self.datasets.on_next,
            "seed": self._on_seed,
            "save": self.resuming.on_save,
            "restore": self.resuming.on_restore,
        }

    def _hot_hooks(self) -> dict[str, Replacer]:
        return {
            "fast_op": self.eager_ops.hook_for(fast=True),
            "slow_op": self.eager_ops.hook_for(fast=False),
            "to_numpy": self.eager_ops.numpy_hook,
        }

    def _keras_hooks(self, method: str) -> dict[str, list[Hook]]:
        on_layer_call: list[Hook] = [self.steps.on_layer_call, self._on_layer_call]
        if self.values.layers:
            on_layer_call.append(self.values.on_layer_call)
        return {
            "update": [self.updates.hook_for(method)],
            "learning_rate": [self.updates.on_learning_rate],
            "new_optimizer": [self.updates.on_new_optimizer],
            "layer_set": [self._on_layer_set],
            "layer_call": on_layer_call,
            "new_layer": [self.origins.on_new_layer],
            "add_weight": [self.origins.on_add_weight],
            "compile": [self.origins.on_compile],
            "set_weights": [self.comparison.on_fresh_start],
            "save": [self.resuming.on_save],
            "restore": [self.resuming.on_restore],
            "fit": [self.comparison.feeds.on_fit, self.comparison.on_fresh_start],
            "predict": [self.inference.entries.hook_for(Way.PREDICT)],
            "evaluate": [self.inference.entries.hook_for(Way.EVALUATE)],
            "epoch_end": [self.inference.numbers.on_epoch_end, self.resuming.on_epoch_end],
            "test_end": [self.inference.numbers.on_test_end],
            "metric_result": [self.inference.numbers.on_result],
            "new_loss": [self.origins.on_new_layer],
            "loss_call": [self.steps.on_layer_call],
            "new_callback": [self.origins.on_new_layer],
            "new_metric": [self.origins.on_new],
            "symbolic_op": [self.origins.on_new],
            "scale_loss": [self.updates.scalings.on_scale],
            "unscale": [self.updates.scalings.on_unscale],
        }

    def start(self) -> None:
        with contextlib.ExitStack() as undo:
            self.timeline.open_stream()
            if self.timeline.stream:
                undo.callback(self.timeline.stream.close)
            undo.callback(self.patches.undo)
            if frames.USES_PROFILER:
                for owner, name in internals.TRACING_HOT_SPOTS:
                    self.patches.replace(owner, name, self.traces.frame_hook.deaf)
            for role, hook in self._tensorflow_hooks().items():
                self.patches.wrap(internals.TARGETS[role].owner, internals.TARGETS[role].name, hook)
            for role, make in self._hot_hooks().items():
                self.patches.replace(internals.TARGETS[role].owner, internals.TARGETS[role].name, make)
            self.patches.wrap(python_calls.DISPATCH.owner, python_calls.DISPATCH.name, self.python_calls.on_dispatch)
            for target, hook in self.comparison.chance.hooks():
                self.patches.wrap(target.owner, target.name, hook)
            self.patches.replace(warnings, "warn", past_own_frames)
            for owner, name in training.CONSTRUCTORS:
                self.patches.wrap(owner, name, self.origins.on_new)
            self._patch_keras()
            for module in lite.MODULES:
                self._patch_lite(module)
            for module in (lite.SEPARATE_MODULE, lite.COMPILED_MODULE):
                undo.enter_context(after_import(module, functools.partial(self._on_lite_imported, module)))
            self.timeline.emit(self._started)
            self.values.announce()
            if self.values.functions and not undo.enter_context(self.traces.frame_hook.listening()):
                self.timeline.unchecked("watched functions", "a profiler is active")
            self.steps.look_ahead()
            self.running = True
            self._undo = undo.pop_all()

    def stop(self, error: Optional[BaseException]) -> None:
        with self._undo:
            self.running = self.eager_ops.enabled = self.patches.enabled = False
            self.tapping.detach_all()
            self.eager_ops.end_detail()
            self.timeline.safely(self.keeper.catch_up)
            self.timeline.safely(self.saver.save_run_up)
            self.timeline.safely(self.steps.stop)
            self.saver.wait()
            self.run_up.forget_unpinned()
            self.timeline.safely(self.inference.end_part)
            self.timeline.safely(self.inference.lite.stop)
            self.timeline.safely(self.comparison.stop)
            self.timeline.safely(self.traces.known.stop)
            for traced in self.traces.known.all():
                self.timeline.safely(self.state.check_in_full, traced)
                self.timeline.safely(earlier_blocks.remember, traced)
            if error is not None:
                self.timeline.emit(Raised(places.failure_of(error), left_block=True))
            self.timeline.emit(Progress(dict(self.sampler.calls_by_trace), finished=True))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Records nothing inside the block, in which a replay runs the user's code again."""
        was_enabled = self.patches.enabled, self.eager_ops.enabled
        try:
            self.patches.enabled = self.eager_ops.enabled = False
            yield
        finally:
            self.patches.enabled, self.eager_ops.enabled = was_enabled

    def events(self) -> list[Event]:
        events = self.timeline.events()
        if self.running:
            last = events[-1]
            events.append(
                Progress(dict(self.sampler.calls_by_trace), order=last.order, time=last.time, step=self.timeline.step)
            )
        return events

    def mark_section(self, name: str, opens: bool) -> None:
        self.timeline.safely(self.inference.end_part)
        self.timeline.safely(self.comparison.begin_section if opens else self.comparison.end_section)
        self.timeline.emit(Section(name, opens))

    def _patch_keras(self) -> None:
        """Patches each Keras that has been imported since the last time, which may be after the block has begun."""
        for package in keras.loaded_packages():
            if package in self._keras_patched:
                continue
            self._keras_patched.add(package)
            if package == "keras" and check.foreign_keras_backend():
                self.timeline.unchecked("Keras", f"it runs on {check.foreign_keras_backend()}, not on TensorFlow")
                continue
            for role, owner, method in keras.targets(package):
                for hook in self._keras_hooks(method)[role]:
                    self.patches.wrap(owner, method, hook)

    def _patch_lite(self, module: str) -> None:
        interpreters = self.inference.lite
        hooks: dict[str, Hook] = {
            "new": interpreters.on_new,
            "invoke": interpreters.on_invoke,
            "signature": interpreters.on_signature,
            "compiled": interpreters.on_compiled,
        }
        for role, owner, method in lite.targets(module):
            self.patches.wrap(owner, method, hooks[role])

    def _on_lite_imported(self, module: str) -> None:
        if self.running:
            self.timeline.safely(self._patch_lite, module)

    def _with_keras_patched(self, hook: Hook) -> Hook:
        def patched_first(wrapped: Callable[..., T], instance: object, args: Args, kwargs: Kwargs) -> T:
            self.timeline.safely(self._patch_keras)
            return hook(wrapped, instance, args, kwargs)

        return patched_first

    def _on_traced(self, traced: Traced) -> None:
        self.state.follow_layers(traced)
        if traced.stage and traced.replayable:
            self.python_calls.follow_stage(traced)
        if traced.concrete is not None and not traced.stage and not _takes_gradients(traced.concrete.graph):
            traced.layer_calls = self.comparison.layers.traced_in(traced.concrete.graph)
        if traced.event.parent is None:
            self.comparison.layers.forget()

    def _on_first_call(self, traced: Traced) -> None:
        self.timeline.safely(self.tapping.prepare, traced)
        if traced.replayable:
            self.traces.known.limit(traced)
        if traced.graph.takes_gradients:
            self.eager_ops.end_detail()

    def _on_frame_start(self, frame: FrameType) -> None:
        if self.patches.enabled:
            self.values.on_frame_start(frame)

    def _on_frame_end(self, frame: FrameType) -> None:
        if self.patches.enabled:
            self.values.on_frame_end(frame)

    def _on_define(self, wrapped: Callable[..., AtomicFunction], _: object, args: Args, kwargs: Kwargs) -> object:
        atomic = self.tapping.on_define(wrapped, None, args, kwargs)
        self.timeline.safely(self.steps.note_function, atomic)
        return atomic

    def _on_tape_on(self, wrapped: Callable[..., None], tape: tf.GradientTape, args: Args, kwargs: Kwargs) -> None:
        if internals.executing_eagerly():
            self.timeline.safely(self.steps.on_tape)
        self.eager_ops.on_tape_on(wrapped, tape, args, kwargs)

    def _on_iterate(self, wrapped: Callable[..., T], iterator: DatasetIterator, args: Args, kwargs: Kwargs) -> T:
        self.timeline.safely(self._note_pipeline, *args)
        return self.datasets.on_iterate(wrapped, iterator, args, kwargs)

    def _note_pipeline(self, dataset: Dataset, *_: object) -> None:
        self.comparison.feeds.note_pipeline(dataset)

    def _on_layer_call(self, wrapped: Callable[..., T], layer: Layer, args: Args, kwargs: Kwargs) -> T:
        is_inference = not self.eager_ops.thread.open_tapes and internals.executing_eagerly()
        hook = self.inference.eager.on_call if is_inference else self.comparison.layers.on_call
        return hook(wrapped, layer, args, kwargs)

    def _on_layer_set(self, wrapped: Callable[..., T], layer: Layer, args: Args, kwargs: Kwargs) -> T:
        if args[0] == "trainable":
            self.timeline.safely(self.origins.note_trainable, layer)
        elif args[0] == keras.METRIC_RESULT_ATTRIBUTE:
            self.timeline.safely(self.inference.numbers.note_result, layer, args[1], 1)
        return self.state.on_layer_set(wrapped, layer, args, kwargs)

    def _on_seed(self, wrapped: Callable[..., T], _: object, args: Args, kwargs: Kwargs) -> T:
        result = wrapped(*args, **kwargs)
        self.timeline.safely(self._note_seed, *args)
        return result

    def _note_seed(self, seed: Optional[int], *_: object) -> None:
        line = places.here()
        self.timeline.emit(Seeded(None if seed is None else int(seed), line))
        self.comparison.chance.note_seed(line)


def _takes_gradients(graph: FuncGraph) -> bool:
    return any(isinstance(tap.receiver, GradientTap) for tap in taps.taps_of(graph))


def _worker() -> Optional[str]:
    """The task of this process in a tf.distribute cluster."""
    try:
        task = json.loads(os.environ["TF_CONFIG"])["task"]
        return f"{task['type']} {task['index']}"
    except (KeyError, TypeError, ValueError):
        return None


def patch_points() -> dict[tuple[object, str], object]:
    """What stands now at each (owner, name) that a recording may patch."""
    points = [(target.owner, target.name) for target in (*internals.TARGETS.values(), *chance.TARGETS)]
    points += [*internals.TRACING_HOT_SPOTS, *training.CONSTRUCTORS, python_calls.DISPATCH[:2], (warnings, "warn")]
    points += [(owner, name) for package in keras.loaded_packages() for _, owner, name in keras.targets(package)]
    points += [(owner, name) for module in lite.MODULES for _, owner, name in lite.targets(module)]
    return {(owner, name): vars(owner)[name] for owner, name in points}
