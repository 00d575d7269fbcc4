"""Joins the parts that record evaluation and prediction, and listens to the calls of graphs for them."""

from collections.abc import Iterator

from tftrace._capture.calls.listening import Listener, RunningCall
from tftrace._capture.comparison.origins import Assignments, Origins
from tftrace._capture.comparison.steps import StepKeeper
from tftrace._capture.eager_ops import EagerOps
from tftrace._capture.inference.eager import EagerInference
from tftrace._capture.inference.graphs import GraphInference
from tftrace._capture.inference.inferences import Entries, Inferences
from tftrace._capture.inference.lite import LiteInference
from tftrace._capture.inference.reported import ReportedNumbers
from tftrace._capture.sampling import Schedule
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Traced


class InferenceRecorder:
    """Has one part for each way to run a model, and one for the numbers that are reported."""

    def __init__(
        self,
        timeline: Timeline,
        schedule: Schedule,
        eager_ops: EagerOps,
        origins: Origins,
        assignments: Assignments,
        steps: StepKeeper,
    ) -> None:
        self._timeline, self._ops = timeline, eager_ops.thread
        self._inferences = Inferences(timeline, schedule, eager_ops, assignments)
        self.entries = Entries(eager_ops)
        self.eager = EagerInference(timeline, self._inferences, self.entries, origins, eager_ops, steps)
        self._graphs = GraphInference(self._inferences, self.entries, origins, steps)
        self.lite = LiteInference(timeline, self._inferences, self.entries)
        self.numbers = ReportedNumbers(timeline, schedule, self._inferences, self.entries, origins, assignments)

    def listeners_for(self, traced: Traced) -> Iterator[Listener]:
        if not traced.graph.takes_gradients:
            yield Listener(before=self._before_graph, on_return=self._after_graph, on_error=self._after_failed_graph)

    def _before_graph(self, call: RunningCall) -> None:
        # Under a tape or inside a layer, the call is only a part of something else.
        if not (self._ops.open_tapes or self._ops.paused or self.eager.thread.is_inside):
            self._timeline.safely(self._graphs.before_call, call)

    def _after_graph(self, call: RunningCall) -> None:
        if call.end_inference is not None:
            self._timeline.safely(call.end_inference, call)

    def _after_failed_graph(self, call: RunningCall, _: Exception) -> None:
        self._after_graph(call)

    def end_part(self) -> None:
        """Emits what is pending, at either end of a section and at the end of the block."""
        self._ops.follower = None
        self.numbers.flush()
        self._inferences.forget()
