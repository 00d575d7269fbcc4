"""The marks that say, on a field, whether `omit` leaves it out: `value: Annotated[str, DATA]`.

A field is left out when any of its categories is omitted. An array with no mark counts as data and as weights.
"""

SOURCE, DATA, WEIGHTS = CATEGORIES = ("source", "data", "weights")
# For text that is never left out: the name of a variable, a function or an op.
PUBLIC = "public"
