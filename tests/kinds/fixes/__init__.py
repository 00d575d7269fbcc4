"""Programs for test_fixes.py. Each takes `way`: None for its fault, or the fix's own words for one way out."""

WAYS = {}


def fixed_by(kind, *ways, replay=True, beside=()):
    """`beside` are the kinds of further findings that the same fault brings."""

    def register(program):
        WAYS[program] = kind, ways, replay, list(beside)
        return program

    return register
