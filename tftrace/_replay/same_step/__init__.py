"""The experiment on two runs: both steps are run from one state, and followed to the first op that differs."""
