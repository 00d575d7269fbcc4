"""Guesses at reads whose path cannot be followed, as in `max(heads, key=size).rate`. A replay tests each guess."""

import itertools
from collections.abc import Iterable, Iterator
from types import ModuleType

from tftrace._state.paths import Access, Hop, Hops
from tftrace._state.resolver import Reached, Resolver
from tftrace._state.slots import attributes_of, entries, is_a, is_scalar, unwrapped

_MEMBERS_LOOKED_AT = 8


def guessed_reads(
    resolver: Resolver, accesses: Iterable[Access], reached: Iterable[Reached]
) -> Iterator[tuple[Access, Reached]]:
    """An object that a function uses whole may be the one whose attribute it reads under another name."""
    open_ended = [(access, hops) for access in accesses if (hops := _unfollowed(resolver, access))]
    if not open_ended:
        return
    whole = {id(end.value): end for end in reached if _is_used_whole(end)}
    for end in whole.values():
        names = _attribute_names(end.value)
        if not names:
            continue
        for access, hops in open_ended:
            start = next((at for at, (hop, key) in enumerate(hops) if hop is Hop.ATTRIBUTE and key in names), None)
            if start is not None:
                yield from ((access, guess) for guess in resolver.guess(end, hops[start:]))


def _unfollowed(resolver: Resolver, access: Access) -> Hops:
    hops = access.path.hops
    if not hops or resolver.is_local(access.path.root):
        return hops
    return tuple(itertools.dropwhile(lambda step: step[0] is not Hop.RESULT, hops))


def _is_used_whole(end: Reached) -> bool:
    return not end.foreign and not is_scalar(end.value) and (end.rest is None or end.rest[0] is Hop.EACH)


def _attribute_names(value: object) -> set[str]:
    """Of an object, or of the first objects in a container."""
    value = unwrapped(value)
    members = itertools.islice(entries(value), _MEMBERS_LOOKED_AT) if is_a(value, (list, tuple, dict)) else [value]
    plain = [member for member in members if not is_a(member, (ModuleType, type))]
    return {name for member in plain for name in attributes_of(member) or ()}
