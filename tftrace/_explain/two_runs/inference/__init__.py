"""Finds why two runs evaluate or predict differently, or report other numbers.

`comparison.py` is the way in, and lists the checks. `model_run.py` reads each log, `pairing.py` picks what to compare,
and `model_pair.py` and `layer_errors.py` measure it. The other modules hold the checks.
"""
