"""The words in which tftrace speaks of Python state: a path such as `self.config["warmup"]`, and a use of it."""

import enum
import functools
from dataclasses import dataclass
from typing import NamedTuple, Optional


class Hop(enum.Enum):
    """One step of a path, from an object to something that it holds or gives."""

    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    # The key or the attribute's name is itself a Path.
    COMPUTED_ITEM = enum.auto()
    COMPUTED_ATTRIBUTE = enum.auto()
    EACH = enum.auto()
    # What a call returns, which is known only once it has run. The key holds its arguments.
    RESULT = enum.auto()
    # These begin a path that has no root: at the key itself, or at the module that the key names.
    CONSTANT = enum.auto()
    MODULE = enum.auto()


# Each hop with its key: the name of an attribute, the key of an item, the Path that computes either, or None.
Hops = tuple[tuple[Hop, object], ...]
# The root of a path that starts at an expression, as in `(a or b).rate`.
NO_ROOT = ""


@dataclass(frozen=True)
class Path:
    """An expression such as `self.config["warmup"]`: a name, and the hops from there."""

    root: str
    hops: Hops = ()

    @classmethod
    def of_constant(cls, value: object) -> "Path":
        return cls(NO_ROOT).then(Hop.CONSTANT, value)

    @classmethod
    def made_of(cls, parts: "list[Path]") -> "Path":
        """The path of an expression such as `a or b` or `[a, b]`, whose value is one of its parts or holds them."""
        return cls(NO_ROOT).then(Hop.RESULT, tuple(map(Argument, parts)))

    def then(self, hop: Hop, key: object = None) -> "Path":
        return Path(self.root, (*self.hops, (hop, key)))

    @property
    def parent(self) -> "Path":
        return Path(self.root, self.hops[:-1])

    @property
    def last_name(self) -> object:
        return self.hops[-1][1] if self.hops else self.root

    @property
    def is_plain(self) -> bool:
        """Whether it can be followed without running a call."""
        return self.root != NO_ROOT and all(hop is not Hop.RESULT for hop, _ in self.hops)

    @functools.cached_property
    def is_fixed(self) -> bool:
        """Whether all of its attributes and keys are written out."""
        return all(hop is Hop.ATTRIBUTE or hop is Hop.ITEM for hop, _ in self.hops)

    def __str__(self) -> str:
        """Writes the path without its keys and arguments, since they may be the user's data."""
        text = self.root or "(...)"
        for hop, key in self.hops if self.root else self.hops[1:]:
            if hop is Hop.ATTRIBUTE:
                text += f".{key}"
            else:
                text += "()" if hop is Hop.RESULT else "[...]"
        return text


class Argument(NamedTuple):
    """One argument of a call. A spread one follows `*` or `**`."""

    path: Path
    keyword: str = ""
    is_spread: bool = False


class Use(enum.Enum):
    """What a line does with the value at the end of a path."""

    READ = enum.auto()
    # The source cannot show this. The observer decides it, once it sees what is called.
    PRINT = enum.auto()
    CALL = enum.auto()
    ITERATE = enum.auto()
    WRITE = enum.auto()
    # A write that builds on the old value: `+=`, `append`.
    MUTATE = enum.auto()


@dataclass(frozen=True)
class Access:
    """One use of a path in the source."""

    path: Path
    use: Use
    line: int
    arguments: tuple[Argument, ...] = ()
    # What is called by each call that has this access among its arguments.
    passed_to: tuple[Path, ...] = ()
    # It lies in a branch, or after `else` or `and`.
    may_be_skipped: bool = False
    # The last name that it spells out, if any. The instruction that loads it shows that the access is being made.
    spelled: Optional[str] = None
