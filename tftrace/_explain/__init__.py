"""Turns the events of logs into findings, gaps and a verdict. It needs no TensorFlow.

`one_run/` compares one run's graphs with eager execution, `two_runs/` compares two runs, `within_run.py` compares two
parts of one run, and `workers.py` compares the workers of one job.
"""
