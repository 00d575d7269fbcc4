"""Runs witnesses again in a sandbox, and writes what it saw as events.

`session.py` is the way in. Four folders are the engine, which knows no kind of finding. Each imports only those before
it: `ops`, `sandbox`, `outcomes` and `running`. The other folders ask the engine for runs.
"""
