"""Print the visible text of the PDF on standard input as JSON: `python pdf_process.py MEMORY CHARACTERS`.

A few kilobytes of PDF can unpack to gigabytes, and only a process can be limited. This file is run as a script and
does not import graftwork, so that it starts quickly.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import sys
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium

Box = tuple[float, float, float, float]
"""Left, bottom, right and top."""

_MARGIN = 0.1
"""The share of a page's height, at its top and at its bottom, in which running headers are looked for."""


def read(max_characters: int) -> dict[str, Any]:
    document = pypdfium2.PdfDocument(sys.stdin.buffer.read())
    document.init_forms()
    pages = []
    characters = 0
    for number in range(len(document)):
        page = document[number]
        # Flattening makes what was typed into a form part of the page, which must then be loaded again.
        if document.formenv and pdfium.FPDFPage_Flatten(page, pdfium.FLAT_NORMALDISPLAY) == pdfium.FLATTEN_SUCCESS:
            page.close()
            page = document[number]
        _switch_off_invisible_text(page)
        text = page.get_textpage()
        left, bottom, right, top = page.get_bbox()
        margin = _MARGIN * (top - bottom)
        header = text.get_text_bounded(left, top - margin, right, top)
        footer = text.get_text_bounded(left, bottom, right, bottom + margin)
        pages.append((text.get_text_range(errors="replace"), f"{header}\n{footer}"))
        page.close()
        characters += len(pages[-1][0])
        if characters > max_characters:
            return {"characters": characters}
    return {"characters": characters, "pages": pages}


def _switch_off_invisible_text(page: Any) -> None:
    """Keep unpainted text only over a picture, where it is a scan's OCR layer, and white text only on a background."""
    objects = list(page.get_objects())
    pictures = [_box(each) for each in objects if each.type == pdfium.FPDF_PAGEOBJ_IMAGE]
    gradients = [_box(each) for each in objects if each.type == pdfium.FPDF_PAGEOBJ_SHADING]
    shapes = [_box(each) for each in objects if each.type == pdfium.FPDF_PAGEOBJ_PATH and _fill(each) == "colour"]
    backgrounds = pictures + gradients + shapes
    page_box = page.get_bbox()
    for text in (each for each in objects if each.type == pdfium.FPDF_PAGEOBJ_TEXT):
        mode = pdfium.FPDFTextObj_GetTextRenderMode(text)
        ink = _fill(text) if mode == pdfium.FPDF_TEXTRENDERMODE_FILL else "colour"
        if mode == pdfium.FPDF_TEXTRENDERMODE_INVISIBLE or ink == "none":
            shown_on = pictures
        elif ink == "white":
            shown_on = backgrounds
        else:
            shown_on = [page_box]
        box = _box(text)
        if not any(_overlap(box, other) for other in shown_on):
            pdfium.FPDFPageObj_SetIsActive(text, False)


def _fill(item: Any) -> str:
    red, green, blue, alpha = channels = [ctypes.c_uint() for _ in range(4)]
    if not pdfium.FPDFPageObj_GetFillColor(item, *channels):
        return "colour"
    if alpha.value == 0:
        return "none"
    return "white" if min(red.value, green.value, blue.value) >= 250 else "colour"


def _box(item: Any) -> Box:
    """An object's bounding box in page coordinates, even if it is inside a group."""
    box: Box = item.get_bounds()
    while item := item.container:
        box = item.get_matrix().on_rect(*box)
    return box


def _overlap(a: Box, b: Box) -> bool:
    return a[0] <= b[2] and b[0] <= a[2] and a[1] <= b[3] and b[1] <= a[3]


def main() -> None:
    memory, max_characters = map(int, sys.argv[1:])
    # Windows has no such limits, and the current ones may be lower already
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    try:
        result = read(max_characters)
    except pypdfium2.PdfiumError as error:
        result = {"error": str(error).rstrip(".")}
    json.dump(result, sys.stdout)


if __name__ == "__main__":
    main()
