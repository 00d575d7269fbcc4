"""Runs a script several times in new processes, and pins sources of chance until it knows which ones matter."""
