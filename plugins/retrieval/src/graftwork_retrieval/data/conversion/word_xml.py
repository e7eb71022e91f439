"""Edit a Word file's XML before anydoc reads it, since that library would keep hidden text."""

from __future__ import annotations

import functools
import io
import re
import zipfile
from typing import Any

from lxml import etree

from graftwork import UserError
from graftwork_retrieval.data.conversion.sections import is_exponent

ALWAYS_ALLOWED, MAX_EXPANSION, MAX_UNPACKED = 10_000_000, 100, 100_000_000
"""A file's XML may unpack to 10 MB, or to 100 times its packed size up to 100 MB. Pictures are never unpacked."""
_MAX_COLUMNS = 63
"""Word's own limit for a table."""
_STYLE_DEPTH = 20
"""Word allows about ten styles in a chain. A damaged file may have a loop."""


def without_hidden_text(archive: zipfile.ZipFile) -> bytes:
    parts = _unpack(archive)
    parser = etree.XMLParser(resolve_entities=False, no_network=True)
    trees = {name: etree.fromstring(xml, parser) for name, xml in parts.items() if name.startswith("word/") and xml}
    styles = _Styles([style for tree in trees.values() for style in tree.iterchildren("{*}style")])
    for name, tree in trees.items():
        _clean(tree, styles)
        parts[name] = etree.tostring(tree, encoding="utf-8")
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w") as cleaned:
        for name, xml in parts.items():
            cleaned.writestr(name, xml)
    return copy.getvalue()


def _unpack(archive: zipfile.ZipFile) -> dict[str, bytes]:
    entries = [entry for entry in archive.infolist() if entry.filename.lower().endswith((".xml", ".rels"))]
    packed = sum(entry.compress_size for entry in entries)
    unpacked = sum(entry.file_size for entry in entries)
    limit = min(MAX_UNPACKED, max(ALWAYS_ALLOWED, MAX_EXPANSION * packed))
    if unpacked > limit:
        raise UserError(
            f"this Word file unpacks to {unpacked / 1e6:,.0f} MB of XML, and the limit for its size is "
            f"{limit / 1e6:,.0f} MB. Split it up, or save it as text."
        )
    # Word writes only these two methods. With the others, zipfile cannot stop unpacking at the declared size.
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise zipfile.BadZipFile("unusual compression")
    return {entry.filename: archive.open(entry).read(entry.file_size) for entry in entries}


def _clean(tree: Any, styles: _Styles) -> None:
    if any(int(_value(span) or 0) > _MAX_COLUMNS for span in tree.iter("{*}gridSpan")):
        raise UserError(f"a cell spans more than the {_MAX_COLUMNS} columns that Word allows. Save the file again.")
    for row in tree.findall(".//{*}tr"):
        if row.find("{*}trPr/{*}del") is not None:
            row.getparent().remove(row)
    for style in tree.findall(".//{*}p/{*}pPr/{*}pStyle"):
        # Programs that write Word files often use these built-in styles without defining them.
        if heading := re.fullmatch(r"Title|Heading([1-6])", _value(style) or ""):
            namespace = etree.QName(style).namespace
            level = {f"{{{namespace}}}val": str(int(heading[1] or 1) - 1)}
            etree.SubElement(style.getparent(), f"{{{namespace}}}outlineLvl", level)

    is_plain_page = next(tree.iter("{*}background", "{*}anchor", "{*}pict"), None) is None  # nothing behind text
    for paragraph in list(tree.iter("{*}p")):
        _clean_paragraph(paragraph, styles, is_plain_page)


def _clean_paragraph(paragraph: Any, styles: _Styles, is_plain_page: bool) -> None:
    style = _property(paragraph, "pPr", "pStyle")
    is_shaded = _property(paragraph, "pPr", "shd") or styles.of_style(style, "pPr", "shd")
    is_in_box = next(paragraph.iterancestors("{*}tc", "{*}txbxContent"), None) is not None  # it may be coloured
    follows_superscript = False
    for run in list(paragraph.iter("{*}r")):
        if next(run.iterancestors("{*}p"), None) is not paragraph:  # a text box has paragraphs of its own
            continue
        is_hidden = styles.of_run(run, style, "vanish") not in (None, "0", "false", "off")
        if (styles.of_run(run, style, "color") or "").upper() == "FFFFFF" and is_plain_page:
            is_highlighted = styles.of_run(run, style, "shd") or styles.of_run(run, style, "highlight")
            is_hidden |= not (is_shaded or is_in_box or is_highlighted)
        if is_hidden:
            run[:] = run.findall("{*}fldChar")  # a field must still begin and end
            continue
        is_superscript = styles.of_run(run, style, "vertAlign") == "superscript"
        text = run.find("{*}t")
        if is_superscript and not follows_superscript and text is not None and is_exponent(text.text or ""):
            text.text = f"^{text.text}"
        follows_superscript = is_superscript


class _Styles:
    def __init__(self, styles: list[Any]) -> None:
        self._by_id = {_value(style, "styleId"): style for style in styles}
        self.of_style = functools.cache(self._of_style)

    def of_run(self, run: Any, paragraph_style: str | None, name: str) -> str | None:
        """Look up a property on the run itself, then in its character style, and then in its paragraph's style."""
        return (
            _property(run, "rPr", name)
            or self.of_style(_property(run, "rPr", "rStyle"), "rPr", name)
            or self.of_style(paragraph_style, "rPr", name)
        )

    def _of_style(self, style_id: str | None, group: str, name: str, depth: int = 0) -> str | None:
        if style_id is None or style_id not in self._by_id or depth > _STYLE_DEPTH:
            return None
        style = self._by_id[style_id]
        return _property(style, group, name) or self.of_style(_value(style.find("{*}basedOn")), group, name, depth + 1)


def _property(element: Any, group: str, name: str) -> str | None:
    properties = next(element.iterchildren(f"{{*}}{group}"), None)
    return None if properties is None else _value(next(properties.iterchildren(f"{{*}}{name}"), None))


def _value(element: Any, attribute: str = "val") -> str | None:
    """An element without a value switches its property on."""
    if element is None:
        return None
    return element.get(f"{{{etree.QName(element).namespace}}}{attribute}", "on")
