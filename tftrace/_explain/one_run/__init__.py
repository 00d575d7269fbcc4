"""Explains one run: where its graphs differ from eager execution, and what is wrong in both.

`verdict.py` is the way in.
"""
