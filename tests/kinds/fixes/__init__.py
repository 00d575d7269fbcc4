"""Programs for test_fixes.py. Each takes `way`: None for its fault, or the fix's own words for one way out."""

WAYS = {}


def fixed_by(kind, *ways, replay=True):
    def register(program):
        WAYS[program] = kind, ways, replay
        return program

    return register
