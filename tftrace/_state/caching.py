"""Remembers facts about classes and code objects, without hashing them or keeping them alive."""

import functools
import weakref
from typing import Callable, TypeVar

Subject = TypeVar("Subject")
Fact = TypeVar("Fact")


def once_for_each(find: Callable[[Subject], Fact]) -> Callable[[Subject], Fact]:
    facts: dict[int, Fact] = {}

    @functools.wraps(find)
    def remembered(subject: Subject) -> Fact:
        key = id(subject)
        if key not in facts:
            facts[key] = find(subject)
            weakref.finalize(subject, facts.pop, key, None)
        return facts[key]

    return remembered
