"""What a cause rests on. Whether a finding is confirmed, and the words of its proof, follow from this alone."""

from typing import Annotated, Optional, Union

from msgspec import Struct

from tftrace._log.marks import DATA, WEIGHTS, Place


class Intervention(Struct, frozen=True, tag=True, tag_field="basis"):
    """The cause was taken away, and the difference between the modes went with it."""

    # The result that was measured.
    result: Place
    # The largest difference in it: infinite where that is not one of degree, and None where it is omitted.
    before: Annotated[Optional[float], DATA, WEIGHTS]
    after: Annotated[Optional[float], DATA, WEIGHTS]


class Observation(Struct, frozen=True, tag=True, tag_field="basis"):
    """A replay showed the cause at work."""


class Rule(Struct, frozen=True, tag=True, tag_field="basis"):
    """The cause fits what was seen, and no experiment bore it out. It is a suspect."""


class Unrecorded(Struct, frozen=True, tag=True, tag_field="basis"):
    """Evidence from a log of format 1, which says only whether a cause was confirmed."""

    confirmed: bool


Basis = Union[Intervention, Observation, Rule, Unrecorded]


def is_proof(basis: Basis) -> bool:
    if isinstance(basis, Unrecorded):
        return basis.confirmed
    return not isinstance(basis, Rule)
