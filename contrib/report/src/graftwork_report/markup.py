"""HTML in which every string is text, unless it was made here."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable
from typing import Any

_VOID = ("img", "meta", "input")


class Markup(str):
    """Goes into the page as it is."""


Content = str | Iterable["Content"] | None


def tag(name: str, /, *content: Content, **attributes: Any) -> Markup:
    """`class_="a"` gives `class="a"`, and `data_run=1` `data-run="1"`. An attribute that is `None` is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>" + ("" if name in _VOID else f"{_join(content)}</{name}>"))


def _join(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(content)
    return "".join(map(_join, content or ()))


def table(header: Iterable[Content], rows: Iterable[Iterable[Content]]) -> Markup:
    head = tag("thead", tag("tr", (tag("th", cell) for cell in header)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), class_="scrolling")


def number(value: Any) -> str:
    if not isinstance(value, int | float) or (isinstance(value, float) and not math.isfinite(value)):
        return "–"
    return f"{round(value):,}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
