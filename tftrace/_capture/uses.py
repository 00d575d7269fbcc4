"""The full look at a trace that is about to run, whether Python calls it or tf.data does."""

from typing import Optional

from tftrace._capture.sampling import Sampler
from tftrace._capture.state_changes import StateWatcher
from tftrace._capture.traced import Inputs, KeptCall, Traced
from tftrace._capture.witnesses import Witnesses
from tftrace._compat.aliases import Arguments
from tftrace._witness.calls import Reason


class UseRecorder:
    """Does what the sampler asks for on each use of a trace that is not routine."""

    def __init__(self, sampler: Sampler, state: StateWatcher, witnesses: Witnesses) -> None:
        self._sampler, self._state, self._witnesses = sampler, state, witnesses

    def note(self, traced: Traced, arguments: Optional[Arguments], inputs: Inputs) -> Optional[KeptCall]:
        """Checks the guards, keeps the call if it is worth keeping, and counts it."""
        changed = self._state.check(traced, thorough=self._sampler.wants_thorough_check(traced))
        reason = self._sampler.reason_to_keep(traced, changed)
        kept = None
        if reason is not None:
            kept = self._witnesses.keep(traced, reason, arguments, inputs, call=traced.usage.calls)
        self._sampler.count_call(traced)
        return kept

    def note_keras_stage(self, traced: Traced) -> None:
        """A tf.data function of Keras's own is worth a replay once its state has changed after the first pass."""
        if traced.usage.calls and self._state.check(traced, thorough=True):
            self._witnesses.keep(traced, Reason.STATE_CHANGED, None, [], call=traced.usage.calls)
        self._sampler.count_call(traced)
