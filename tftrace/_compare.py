"""Defines `compare`, which runs one program eagerly and as graphs. TensorFlow is imported only when it is called."""

from collections.abc import Iterable
from typing import Callable, Optional

import numpy as np

from tftrace._compat.check import require_supported_stack
from tftrace._explain.silence import parse_rules, silence
from tftrace._explain.two_runs.modes import explain_modes
from tftrace._logbook import Log
from tftrace._record import record
from tftrace._report import Report


def compare(fn: Callable[[], object], *, seed: int = 0, ignore: Iterable[str] = ()) -> Report:
    """Calls `fn` with every tf.function run eagerly, calls it again as usual, and explains the difference.

    Both calls start from `seed`. `fn` takes no arguments, and must make its own model, optimizer and data
    iterator, since nothing is reset between the calls. What it returns is compared too.
    """
    if not callable(fn):
        raise TypeError(f"compare takes a function of no arguments, not {type(fn).__name__}; pass train, not train()")
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise ValueError(f"seed must be an integer from 0 to 2**32 - 1, not {seed!r}")
    rules = parse_rules(ignore)
    require_supported_stack()
    eager, eager_results, error = _run(fn, seed, eagerly=True)
    if error is not None:
        raise error
    graph, graph_results, error = _run(fn, seed, eagerly=False)
    # Replays the graph run's witnesses, which names the cause where comparing the logs shows only its effect.
    graph.explain_divergence()
    verdict = explain_modes(graph.events, eager.events, None if error else (graph_results, eager_results))
    return Report(silence(verdict, rules), graph.events, eager.events)


def _run(fn: Callable[[], object], seed: int, eagerly: bool) -> tuple[Log, list[np.ndarray], Optional[Exception]]:
    import tensorflow as tf

    from tftrace._compat import training

    log, was_eager = None, tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(eagerly)
    try:
        with training.seeded(seed), record() as log:
            result = fn()
    except Exception as error:
        if log is None:
            raise
        return log, [], error
    finally:
        tf.config.run_functions_eagerly(was_eager)
    return log, _numbers_in(result), None


def _numbers_in(result: object) -> list[np.ndarray]:
    import tensorflow as tf

    leaves = [leaf.numpy() if hasattr(leaf, "numpy") else leaf for leaf in tf.nest.flatten(result, True)]
    arrays = [np.array(leaf) for leaf in leaves if isinstance(leaf, (np.ndarray, np.generic, int, float))]
    return [array for array in arrays if array.dtype.kind in "biuf"]
