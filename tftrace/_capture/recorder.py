"""One recording: builds the parts, applies every patch, and undoes them."""

import contextlib
import json
import os
import platform
from collections.abc import Iterator
from typing import Any, Callable, Optional

import tensorflow as tf

from tftrace._capture.calls import CallRecorder
from tftrace._capture.comparison.recorder import ComparisonRecorder
from tftrace._capture.datasets import DatasetRecorder
from tftrace._capture.eager_ops import EagerOps
from tftrace._capture.gradients import GradientRecorder
from tftrace._capture.options import Options
from tftrace._capture.probes import Probes
from tftrace._capture.state_changes import StateWatcher
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Traced
from tftrace._capture.tracing import TraceRecorder
from tftrace._capture.twins import Twins
from tftrace._capture.updates import UpdateRecorder
from tftrace._capture.values import ValueRecorder
from tftrace._compat import check, internals, keras, training
from tftrace._compat.patching import Hook, Patches
from tftrace._log.events import Event, Progress, Raised, Section, Seeded, Started
from tftrace._state import frames, places
from tftrace._version import __version__


class Recorder:
    def __init__(self, options: Options) -> None:
        timeline = self.timeline = Timeline(options)
        self.probes = Probes(timeline)
        self.traces = TraceRecorder(timeline)
        self.eager_ops = EagerOps(timeline)
        self.state = StateWatcher(timeline)
        self.twins = Twins(timeline, self.probes)
        self.calls = CallRecorder(timeline, self.traces, self.state, self.twins, self.eager_ops)
        self.gradients = GradientRecorder(timeline, self.probes, self.eager_ops)
        self.updates = UpdateRecorder(timeline, self.probes, self.eager_ops)
        self.datasets = DatasetRecorder(timeline, self.traces, self.calls)
        self.values = ValueRecorder(timeline, self.probes, self.traces.converted)
        self.comparison = ComparisonRecorder(timeline, self.probes, self.eager_ops, self.traces)
        self.gradients.listeners.append(self.comparison.on_gradient)
        self.calls.before_call = self.comparison.before_call
        self.calls.steps_to_next_look = self.comparison.steps_to_next_look
        self.eager_ops.on_early_op = self._patch_keras
        self.traces.on_traced = self._on_traced
        self.gradients.on_non_finite = self.calls.saw_non_finite
        self.gradients.listeners.append(self.values.on_gradient)
        self.patches = Patches()
        self.running = False
        self._keras_patched: set[str] = set()
        self._undo = contextlib.ExitStack()

    def _tensorflow_hooks(self) -> dict[str, Hook]:
        return {
            "call": self.calls.on_call,
            "run": self.calls.on_run,
            "trace": self._with_keras_patched(self.traces.on_trace),
            "convert": self.traces.on_convert,
            "define": self.twins.on_define,
            "tape_on": self._with_keras_patched(self.eager_ops.on_tape_on),
            "tape_off": self.eager_ops.on_tape_off,
            "gradient": self.gradients.on_gradient,
            "custom_gradient": self.eager_ops.on_custom_gradient,
            "v1_update": self.updates.hook_for("apply_gradients"),
            "iterate": self._on_iterate,
            "next": self.datasets.on_next,
            "next_optional": self.datasets.on_next,
            "seed": self._on_seed,
        }

    def _hot_hooks(self) -> dict[str, Callable[[Any], Any]]:
        return {
            "fast_op": self.eager_ops.hook_for(fast=True),
            "slow_op": self.eager_ops.hook_for(fast=False),
            "to_numpy": self.eager_ops.numpy_hook,
        }

    def _keras_hooks(self, method: str) -> dict[str, list[Hook]]:
        return {
            "update": [self.updates.hook_for(method)],
            "learning_rate": [self.updates.on_learning_rate],
            "new_optimizer": [self.updates.on_new_optimizer],
            "layer_set": [self._on_layer_set],
            "layer_call": [self.comparison.layers.on_call, *[self.values.on_layer_call] * bool(self.values.layers)],
            "new_layer": [self.comparison.origins.on_new_layer],
            "add_weight": [self.comparison.origins.on_add_weight],
            "compile": [self.comparison.origins.on_compile],
            "fit": [self.comparison.feeds.on_fit],
        }

    def start(self) -> None:
        with contextlib.ExitStack() as undo:
            self.timeline.open_stream()
            if self.timeline.stream:
                undo.callback(self.timeline.stream.close)
            undo.callback(self.patches.undo)
            for owner, name in internals.TRACING_HOT_SPOTS if frames.USES_PROFILER else ():
                self.patches.replace(owner, name, self.traces.frame_hook.deaf)
            for role, hook in self._tensorflow_hooks().items():
                self.patches.wrap(*internals.TARGETS[role][:2], hook)
            for role, make in self._hot_hooks().items():
                self.patches.replace(*internals.TARGETS[role][:2], make)
            for owner, name in training.CONSTRUCTORS:
                self.patches.wrap(owner, name, self.comparison.origins.on_new)
            self._patch_keras()
            versions = {"tftrace": __version__, "python": platform.python_version(), "tensorflow": tf.__version__}
            self.timeline.emit(
                Started({**versions, **keras.versions()}, places.here(), self.timeline.options.taps, _worker())
            )
            self.values.announce()
            if self.values.functions:
                self.traces.on_frame_end = self.values.on_frame_end
                if not undo.enter_context(self.traces.frame_hook.listening()):
                    self.timeline.unchecked("watched functions", "a profiler is active")
            self.running = True
            self._undo = undo.pop_all()

    def stop(self, error: Optional[BaseException]) -> None:
        with self._undo:
            self.running = self.eager_ops.enabled = self.patches.enabled = False
            self.twins.detach_all()
            self.eager_ops.settle()
            self.calls.witnesses.forget_run_up()
            self.timeline.flush()
            self.timeline.safely(self.comparison.stop)
            if error is not None:
                self.timeline.emit(Raised(places.failure_of(error), left_block=True))
            self.timeline.emit(Progress(dict(self.calls.calls_by_trace), finished=True))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Nothing is recorded inside this block, in which a replay runs the user's code again."""
        was_enabled = self.patches.enabled, self.eager_ops.enabled
        on_frame_end = self.traces.on_frame_end
        try:
            self.patches.enabled = self.eager_ops.enabled = False
            self.traces.on_frame_end = None
            yield
        finally:
            self.traces.on_frame_end = on_frame_end
            self.patches.enabled, self.eager_ops.enabled = was_enabled

    def events(self) -> list[Event]:
        events = self.timeline.events()
        if self.running:
            last = events[-1]
            events.append(
                Progress(dict(self.calls.calls_by_trace), order=last.order, time=last.time, step=self.timeline.step)
            )
        return events

    def mark_section(self, name: str, opens: bool) -> None:
        self.timeline.safely(self.comparison.begin_section if opens else self.comparison.end_section)
        self.timeline.emit(Section(name, opens))

    def _patch_keras(self) -> None:
        """Keras may be imported only after the block has begun."""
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

    def _with_keras_patched(self, hook: Hook) -> Hook:
        def patched_first(*arguments: Any) -> Any:
            self.timeline.safely(self._patch_keras)
            return hook(*arguments)

        return patched_first

    def _on_traced(self, traced: Traced) -> None:
        self.state.follow_layers(traced)
        self.calls.witnesses.limit_traces()
        self.timeline.safely(self._keep_from_replay_alone, traced)
        if traced.event.parent is None:
            self.comparison.layers.forget()

    def _keep_from_replay_alone(self, traced: Traced) -> None:
        """Replaying a collective would wait for the other workers, and even tracing one again uses up its key."""
        if traced.replayable and training.has_collectives(traced.concrete):
            traced.replayable = False
            self.timeline.unchecked(traced.event.function, "it talks to other workers, so it cannot be replayed alone")

    def _on_iterate(self, wrapped: Callable[..., Any], iterator: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        self.timeline.safely(self.comparison.feeds.note_pipeline, args[0])
        return self.datasets.on_iterate(wrapped, iterator, args, kwargs)

    def _on_layer_set(self, wrapped: Callable[..., Any], layer: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        if args[0] == "trainable":
            self.timeline.safely(self.comparison.origins.note_trainable, layer)
        return self.state.on_layer_set(wrapped, layer, args, kwargs)

    def _on_seed(self, wrapped: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        self.timeline.safely(self._note_seed, args[0])
        return result

    def _note_seed(self, seed: Any) -> None:
        self.timeline.emit(Seeded(None if seed is None else int(seed), places.here()))


def _worker() -> Optional[str]:
    """This process's task in a tf.distribute cluster."""
    try:
        task = json.loads(os.environ["TF_CONFIG"])["task"]
        return f"{task['type']} {task['index']}"
    except (KeyError, TypeError, ValueError):
        return None


def patch_points() -> dict[tuple[Any, str], Any]:
    """What stands now at each (owner, name) that a recording may patch."""
    points = [*(target[:2] for target in internals.TARGETS.values()), *internals.TRACING_HOT_SPOTS]
    points += training.CONSTRUCTORS
    points += [target[1:] for package in keras.loaded_packages() for target in keras.targets(package)]
    return {(owner, name): vars(owner)[name] for owner, name in points}
