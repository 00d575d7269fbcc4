"""Looks for the cause of a training that is not learning, by running its kept steps."""
