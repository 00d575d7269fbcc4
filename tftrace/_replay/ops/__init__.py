"""Runs single ops and whole graphs with eager kernels, on stand-ins for the user's variables, data and draws."""
