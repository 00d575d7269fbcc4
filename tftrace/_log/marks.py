"""The marks that say, on a field, whether `omit` leaves it out: `value: Annotated[str, DATA]`.

A field is left out when any of its categories is omitted. Text, a float or an array with no mark has all three, so a
new field is private until it is declared public. Whole numbers and flags are counts, sizes and ids, and stay.
"""

from typing import Annotated

SOURCE, DATA, WEIGHTS = CATEGORIES = ("source", "data", "weights")
# Never left out.
PUBLIC = "public"
# Text that names a place, such as `prices["Jane"]`. The keys in its brackets are data, and the rest stays.
KEYED = "keyed"
# For a dict of settings that is left out: the entries that hold no number and no text of the user's stay.
WORDS_STAY = "words-stay"

# The name of a function, a variable, a class or an op, or words of tftrace's own.
Name = Annotated[str, PUBLIC]
Names = Annotated[tuple[str, ...], PUBLIC]
# The path to a value or to a result.
Place = Annotated[str, KEYED]
