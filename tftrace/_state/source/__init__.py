"""Reads Python source: which paths each function and each statement reads, calls and writes."""
