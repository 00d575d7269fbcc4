"""Explains why two runs that should match do not. Needs no TensorFlow."""

from tftrace._explain.two_runs.verdict import explain_pair

__all__ = ["explain_pair"]
