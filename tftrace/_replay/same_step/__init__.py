"""Runs a step of each of two runs from one state, and follows both to the first op that differs."""
