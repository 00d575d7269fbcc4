"""Freezes what a recording has kept, as the input of a replay."""

from collections.abc import Iterator
from types import MappingProxyType
from typing import Optional

from tftrace._capture.calls.witnesses import opened
from tftrace._capture.recorder import Recorder
from tftrace._capture.traced import KeptCall, Traced
from tftrace._capture.tracing.state_changes import holder_of
from tftrace._compat import tensors
from tftrace._compat.replaying import is_loss_scale
from tftrace._state import places
from tftrace._state.guards import Guard
from tftrace._witness.calls import Reason, Witness
from tftrace._witness.recorded import Recorded, RunUp, RunUpCall
from tftrace._witness.traces import Read, TensorStore, TraceFacts


def hand_over(recorder: Recorder) -> Recorded:
    recorder.keeper.catch_up()
    if recorder.running:
        for traced in recorder.traces.known.all():
            recorder.state.check_in_full(traced)
    recorder.saver.save_run_up()
    recorder.saver.wait()
    return _Handover(recorder).recorded()


class _Handover:
    """Freezes the traces of one handover, each only once."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._frozen: dict[Traced, TraceFacts] = {}

    def recorded(self) -> Recorded:
        recorder = self._recorder
        refused = [self._facts(traced) for traced in recorder.keeper.refused if traced.kept]
        for traced in recorder.traces.failed:
            if traced.stage and traced.replayable:
                # Nothing calls a tf.data function, so there was no call to keep.
                refused.append(self._freeze(traced, (Witness(Reason.RAISED, traced.event.step, 0),)))
        return Recorded(
            traces=tuple(map(self._facts, recorder.traces.known.all())),
            refused=tuple(refused),
            run_up=self._run_up(),
            first_eager_steps=tuple(recorder.gradients.first_eager_steps.values()),
            non_finite_eager_steps=tuple(recorder.gradients.non_finite_steps),
            steps=recorder.steps.hand_over(),
            custom_gradients=tuple(recorder.eager_ops.custom_gradients.values()),
            variable_names=MappingProxyType(dict(recorder.variable_names)),
            traced_functions=frozenset(recorder.traces.python_functions),
            memory_bytes=recorder.timeline.options.memory_bytes,
        )

    def _run_up(self) -> Optional[RunUp]:
        kept = self._recorder.run_up.before_non_finite
        if kept is None:
            return None
        calls = [
            RunUpCall(self._facts(traced), step, tuple(inputs), tuple(opened(batches)), tuple(python_calls))
            for traced, step, inputs, batches, python_calls in kept.calls
        ]
        return RunUp(tuple(kept.variables.values()), tuple(calls), kept.non_finite_step)

    def _facts(self, traced: Traced) -> TraceFacts:
        if traced not in self._frozen:
            self._frozen[traced] = self._freeze(traced, tuple(_witness(traced, kept) for kept in traced.kept))
        return self._frozen[traced]

    def _freeze(self, traced: Traced, witnesses: tuple[Witness, ...]) -> TraceFacts:
        family = traced.family()
        # The outermost trace has the last word on a line's loop, and on a model's state.
        inside_out = family[::-1]
        loops = {line: loop for member in inside_out for line, loop in member.python.loops.items() if loop}
        impurities = [item for member in family for item in member.python.impurities]
        variables = traced.variables.parts if traced.usage.calls else ()
        return TraceFacts(
            event=traced.event,
            concrete=traced.concrete,
            signature=traced.signature,
            function=traced.function,
            instance=traced.instance,
            stage=traced.stage,
            runs_users_code=any(member.python.user_files for member in family),
            reads=tuple(self._read(traced, guard) for guard in traced.all_guards()),
            writes=tuple(traced.all_writes()),
            tensor_stores=tuple(_tensor_stores(traced)),
            context_caches=tuple(route for member in family for route in member.python.context_caches),
            impurities=tuple(item for item in impurities if item.is_users),
            library_impurities=tuple(item for item in impurities if not item.is_users),
            loops=MappingProxyType(loops),
            models=tuple(held for member in inside_out for held in member.python.models),
            unbuilt=tuple(held for member in family for held in member.python.unbuilt),
            variables=variables,
            reads_iterator=traced.graph.reads_iterator,
            trains=traced.graph.takes_gradients,
            loss_scales=frozenset(tensors.key_of(part.handle) for part in variables if is_loss_scale(part)),
            scales_loss=traced.graph.scales_loss,
            calls=traced.usage.calls,
            is_passed_an_array_again=traced.usage.is_passed_an_array_again,
            passes=self._recorder.datasets.passes(traced),
            witnesses=witnesses,
        )

    def _read(self, traced: Traced, guard: Guard) -> Read:
        return Read(
            route=guard.route,
            traced=guard.traced,
            access=guard.access,
            name=guard.name,
            is_keras_setting=guard.owner is not None,
            holder=holder_of(guard),
            lines=tuple(guard.reads),
            history=tuple(guard.history),
            history_is_whole=guard.history_is_whole,
            written_at=self._recorder.state.written_at(traced, guard) if guard.changes else None,
        )


def _tensor_stores(traced: Traced) -> Iterator[TensorStore]:
    for write in traced.all_writes():
        if write.access.holds_tensor:
            yield TensorStore(write.access.path, write.route, write.before, write.access.location)
    for member in traced.family():
        for text, route, before, spot, reset in member.python.kept_by_keras:
            yield TensorStore(text, route, before, places.locate(spot) if spot else None, reset)


def _witness(traced: Traced, kept: KeptCall) -> Witness:
    return Witness(
        reason=kept.reason,
        step=kept.step,
        call=kept.call,
        arguments=kept.arguments,
        inputs=tuple(kept.inputs),
        variables=kept.variables,
        state=kept.state,
        batches=kept.batches,
        python_calls=(*kept.python_calls, *(call for member in traced.family() for call in member.stage_calls)),
        ops_before=kept.ops_before,
        device=kept.device,
        result=kept.result,
        failure=kept.failure,
    )
