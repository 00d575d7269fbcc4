"""Finds why two runs train differently.

`comparison.py` is the way in. `search.py` finds the steps that need a cause, `checks.py` lists the checks that are
tried there, and the other modules hold those checks, by the part of a step that they look at.
"""
