"""Lists the kinds of finding. Among findings of equal rank, the one whose kind is listed first comes first."""

import enum


class Kind(str, enum.Enum):
    """Gives the stable name of a cause, as reports print it and as `ignore` takes it."""

    # One run: its graphs against eager.
    TRACE_ERROR = "trace-error"
    CONTROL_FLOW = "control-flow"
    LOST_SIDE_EFFECT = "lost-side-effect"
    STALE_STATE = "stale-state"
    FROZEN_VALUE = "frozen-value"
    MODE_DEPENDENT_PATH = "mode-dependent-path"
    RANDOM_SEED = "random-seed"
    PRUNED_OP = "pruned-op"
    GRAPH_REWRITE = "graph-rewrite"
    XLA = "xla"
    UNEXPLAINED = "unexplained"
    MISSING_GRADIENT = "missing-gradient"
    NON_FINITE = "non-finite"
    WRONG_GRADIENT = "wrong-gradient"
    UNSTABLE_TRAINING = "unstable-training"
    RETRACING = "retracing"
    SLOW_GRAPH = "slow-graph"
    ROUNDING = "rounding"
    # Two runs that should match.
    INITIAL_WEIGHTS = "initial-weights"
    VARIABLE_SET = "variable-set"
    OPTIMIZER_CONFIG = "optimizer-config"
    OPTIMIZER_STATE = "optimizer-state"
    DATA_ORDER = "data-order"
    DATA_VALUES = "data-values"
    TRAINING_FLAG = "training-flag"
    RANDOM_DRAWS = "random-draws"
    LOSS_REDUCTION = "loss-reduction"
    LOSS_BROADCAST = "loss-broadcast"
    LOSS_DEFINITION = "loss-definition"
    REGULARIZATION = "regularization"
    LAYER_CONFIG = "layer-config"
    LAYER_STATE = "layer-state"
    MASK = "mask"
    LOSS_SCALING = "loss-scaling"
    QUANTIZATION = "quantization"
    METRIC = "metric"
    COMPUTATION = "computation"
    NONDETERMINISM = "nondeterminism"
    RESUME = "resume"
    LIBRARY_CHANGE = "library-change"
    REPLICA_DRIFT = "replica-drift"


# Any two runs that are seeded otherwise differ in these, whatever their code.
OF_A_SEED = (Kind.INITIAL_WEIGHTS, Kind.DATA_ORDER, Kind.RANDOM_DRAWS)
