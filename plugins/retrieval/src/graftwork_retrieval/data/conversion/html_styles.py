"""Remove what a browser would not show. turbohtml computes each element's style from the page's own rules."""

from __future__ import annotations

import re
import time
from typing import TYPE_CHECKING

from graftwork import UserError, first_line

if TYPE_CHECKING:
    from turbohtml import Document, Element
    from turbohtml.cssom import ComputedStyle

STYLE_SECONDS, STYLE_SECONDS_PER_ELEMENT = 5, 0.0002
"""A page's CPU time limit grows linearly with its size, because matching every rule to every element is quadratic."""

_NEVER_SHOWN = (
    "head, title, script, style, template, noembed, noframes, iframe, object, video, audio, canvas, svg, "
    "datalist, annotation, annotation-xml, dialog:not([open]), [hidden]:not([hidden=until-found]), "
    "[aria-hidden=true]:not(:has(main, [role=main], article, h1))"  # set on the whole page while a dialog is open
)
_FOR_EVERY_SCREEN = re.compile(r"@media\s+(?:only\s+)?(?:screen|all)\s*\{((?:[^{}]*+\{[^{}]*+\})*+)\s*\}")
_WHITE = re.compile(r"white|#fff|#ffffff|rgb\(255,? ?255,? ?255\)", re.IGNORECASE)
_MAY_COLOUR_THE_PAGE = re.compile(
    rf"""rel="stylesheet|@import|(bgcolor|background[\w-]{{0,9}})\s*[:=](?![\s"]*({_WHITE.pattern})\s*[;"}}])""",
    re.IGNORECASE,
)
_CLEAR = re.compile(r"transparent|(rgb|hsl)a?\(([^,]*,[^,]*,[^,]*,|[^/]*/)\s*0(\.0*)?%?\s*\)", re.IGNORECASE)
_ZERO = re.compile(r"(0+(\.0*)?|\.0+)([a-z]*|%)")
_TINY = re.compile(rf"{_ZERO.pattern}|(1|0?\.\d+)(px|pt)")
_FAR_OFF_SCREEN = re.compile(r"-(9\d\d|\d{4,})(\.\d+)?px|-\d{3,}(\.\d+)?r?em")


def remove_hidden(page: Document) -> None:
    from turbohtml import Text
    from turbohtml.cssom import computed_style

    page.remove("style[media=print], noscript")
    for sheet in page.select("style"):  # the library skips all @media rules
        sheet.set_text(_FOR_EVERY_SCREEN.sub(r"\1", sheet.text))
    for font in page.select("font[color]"):
        font.attrs["style"] = f"color: {font.attr('color')}; {font.attr('style') or ''}"
    # Treat the body as visible, because pages often hide it until their scripts have loaded.
    for element in page.select("html, body"):
        element.attrs["style"] = f"{element.attr('style') or ''}; visibility: visible !important"
    elements = page.select("body *" if page.select_one("style") else "body [style], body [style] *")
    deadline = time.thread_time() + STYLE_SECONDS + STYLE_SECONDS_PER_ELEMENT * len(elements)
    is_on_white = not _MAY_COLOUR_THE_PAGE.search(page.html)
    hidden: list[Element | Text] = []
    for element in elements:
        try:
            style = computed_style(element)
        except ValueError as error:
            raise UserError(f"its style rules are too complex ({first_line(error)}). Remove them.") from error
        if time.thread_time() > deadline:
            raise UserError("its style rules take too long to apply, so hidden text cannot be found. Remove them.")
        if _hides_element(style):
            hidden.append(element)
        elif _hides_text(style) or (is_on_white and _WHITE.fullmatch(style["color"])):
            hidden += [child for child in element.children if isinstance(child, Text)]
    for node in hidden:  # not earlier, because any change makes the library recompute all styles
        node.extract()
    page.remove(_NEVER_SHOWN)


def _hides_element(style: ComputedStyle) -> bool:
    if style["display"].lower() == "none" or _ZERO.fullmatch(style["opacity"]):
        return True
    sizes = [style[name] for name in ("width", "height", "max-width", "max-height")]
    if style["overflow-y"].lower() == "hidden" and any(map(_TINY.fullmatch, sizes)):
        return True
    offsets = ["text-indent", "margin-left"] if style["position"] == "static" else ["text-indent", "left", "top"]
    return any(_FAR_OFF_SCREEN.fullmatch(style[name]) for name in offsets)


def _hides_text(style: ComputedStyle) -> bool:
    """Whether the element's own text is invisible. Its children may override these properties, so they are kept."""
    if style["visibility"].lower() in ("hidden", "collapse") or _TINY.fullmatch(style["font-size"]):
        return True
    if style["background-image"] != "none":
        return False
    return style["color"].lower() == style["background-color"].lower() or bool(_CLEAR.fullmatch(style["color"]))
