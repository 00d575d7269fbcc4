"""Runs a witness in each mode, from its own state, as it is or with one thing changed."""
