"""Explains why two runs that should match do not. `verdict.py` is the way in, and nothing here needs TensorFlow.

`logs/` reads the two logs and pairs what they hold. `training/` and `inference/` find the causes, `replayed.py` words
what a replay of both found, and `origins/` says where a difference comes from.
"""
