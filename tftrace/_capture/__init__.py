"""Passive recording: hooks that write events and keep witnesses."""
