"""Runs witnesses again in a sandbox and writes what it saw as events."""
