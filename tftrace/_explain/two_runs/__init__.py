"""Explains why two runs that should match do not. Needs no TensorFlow."""

from tftrace._explain.two_runs.verdict import explain_pair, may_have_a_root_in_one_run

__all__ = ["explain_pair", "may_have_a_root_in_one_run"]
