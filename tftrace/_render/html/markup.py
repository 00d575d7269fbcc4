"""Builds HTML in which every plain string is escaped."""

import html
import keyword
import re
from collections.abc import Iterable, Sequence
from typing import Optional, Union

from tftrace._explain.wording import count
from tftrace._render import text

_LONGEST_TEXT = 4000
_TOKEN = re.compile(
    r"""(?P<comment>\#.*)|(?P<string>"(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?)|(?P<number>\d[\w.]*)|(?P<word>\w+)|\s+|."""
)


class Markup(str):
    """Marks a string as HTML that is already safe."""


Content = Union[str, Iterable["Content"]]


def join(*contents: Content) -> Markup:
    return Markup("".join(map(_markup, contents)))


def tag(name: str, *contents: Content, **attributes: object) -> Markup:
    """Builds an element. In an attribute's name, `_` stands for `-` and a last one is dropped, as in `class_`."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(text.printable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{listed}>{join(*contents)}</{name}>")


def table(rows: Sequence[Sequence[Content]], head: Sequence[str] = (), limit: Optional[int] = 200) -> Markup:
    if not rows:
        return Markup()
    top = tag("tr", (tag("th", title) for title in head)) if head else ""
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows[:limit])
    return join(tag("table", top, body), left_out(len(rows) - len(rows[:limit]), "row"))


def left_out(number: int, noun: str) -> Markup:
    return tag("p", f"Not shown: {count(number, 'more ' + noun)}.", class_="quiet") if number > 0 else Markup()


def highlighted(source: str) -> Markup:
    """Colours Python source. A lone line is often not valid Python, so this does not parse it."""

    def token(match: re.Match[str]) -> str:
        kind = "keyword" if keyword.iskeyword(match.group()) else match.lastgroup
        return match.group() if kind in (None, "word") else tag("span", match.group(), class_=kind)

    lines = text.shortened(source, _LONGEST_TEXT).splitlines()
    return Markup("\n".join(join(map(token, _TOKEN.finditer(line))) for line in lines))


def _markup(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return html.escape("\n".join(map(text.printable, text.shortened(content, _LONGEST_TEXT).split("\n"))))
    return join(*content)
