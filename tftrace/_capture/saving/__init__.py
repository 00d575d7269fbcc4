"""Saves the calls that matter beside a streamed log."""
