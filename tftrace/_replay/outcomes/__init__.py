"""Holds what a run gave, compares two runs, and finds the op or the statement at which they part."""
