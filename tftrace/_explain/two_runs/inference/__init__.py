"""Compares what two runs evaluated and predicted, and the numbers that they reported."""
