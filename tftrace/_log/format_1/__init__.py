"""Reads logs of format 1, whose evidence was a kind, a variant and a table of text."""
