"""Puts the causes that one run shows into words. Each module holds a few related kinds."""

from collections.abc import Iterable
from typing import Callable

from tftrace._explain.finding import Finding
from tftrace._explain.one_run.kinds import (
    compilers,
    gradients,
    loss,
    non_finite,
    paths,
    python_state,
    repeated_values,
    speed,
    trace_error,
)
from tftrace._explain.one_run.run import Run

# Each function gives all of a run's findings of one sort. To add a kind, write such a function and list it here.
FINDERS: tuple[Callable[[Run], Iterable[Finding]], ...] = (
    trace_error.trace_error_findings,
    paths.control_flow_findings,
    paths.mode_dependent_path_findings,
    python_state.lost_side_effect_findings,
    python_state.stale_state_findings,
    repeated_values.frozen_value_findings,
    repeated_values.random_seed_findings,
    compilers.pruned_op_findings,
    compilers.graph_rewrite_findings,
    compilers.xla_findings,
    compilers.unexplained_findings,
    compilers.rounding_findings,
    gradients.missing_gradient_findings,
    gradients.zero_gradient_findings,
    gradients.wrong_gradient_findings,
    non_finite.non_finite_findings,
    loss.wrong_loss_findings,
    loss.unstable_training_findings,
    speed.retracing_findings,
    speed.slow_graph_findings,
)
