"""Joins the parts that record evaluation and prediction."""

from typing import Optional

from tftrace._capture.comparison.origins import Assignments, Origins
from tftrace._capture.comparison.steps import StepKeeper
from tftrace._capture.eager_ops import EagerOps
from tftrace._capture.inference.eager import EagerInference
from tftrace._capture.inference.graphs import GraphInference, KeptInference
from tftrace._capture.inference.inferences import Entries, Inferences
from tftrace._capture.inference.lite import LiteInference
from tftrace._capture.inference.reported import ReportedNumbers
from tftrace._capture.sampling import Schedule
from tftrace._capture.timeline import Timeline
from tftrace._capture.traced import Inputs, Traced
from tftrace._compat.aliases import Arguments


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
        self.graphs = GraphInference(self._inferences, self.entries, origins, steps)
        self.lite = LiteInference(timeline, self._inferences, self.entries)
        self.numbers = ReportedNumbers(timeline, schedule, self._inferences, self.entries, origins, assignments)

    def before_graph(self, traced: Traced, arguments: Optional[Arguments], inputs: Inputs) -> Optional[KeptInference]:
        """For a graph without gradients. Under a tape or inside a layer, it is only a part of something else."""
        if self._ops.open_tapes or self._ops.paused or self.eager.thread.is_inside:
            return None
        return self._timeline.safely(self.graphs.before_call, traced, arguments, inputs)

    def end_part(self) -> None:
        """At either end of a section, and at the end of the block."""
        self._ops.follower = None
        self.numbers.flush()
        self._inferences.forget()
