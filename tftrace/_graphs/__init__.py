"""Copying, tapping and reading graphs."""
