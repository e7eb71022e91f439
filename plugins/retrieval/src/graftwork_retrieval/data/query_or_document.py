"""Deciding whether a row for `predict` is a query or a document."""

from __future__ import annotations

from graftwork import Record, UserError
from graftwork_retrieval.data.cells import field_text, join_texts
from graftwork_retrieval.pretrained.recipe import Recipe, Side
from graftwork_retrieval.settings import EncoderSettings

_FIELDS: dict[str, Side] = {
    "text": "query",
    "query": "query",
    "question": "query",
    "document": "document",
    "passage": "document",
}


def side_and_text(row: Record, requested: Side | None, recipe: Recipe, settings: EncoderSettings) -> tuple[Side, str]:
    """Return a row's side and text. White space is kept, as in exports, and a text never ends up with two prefixes."""
    fields = sorted(
        (name for name in _FIELDS if row.get(name) is not None), key=lambda name: _FIELDS[name] != requested
    )
    if not fields or not row.text(fields[0]):
        raise UserError(f'{row.place}: there is no text to embed. Give a field "text", "query" or "document".')
    name = fields[0]
    text = row[name] if isinstance(row[name], str) else row.text(name)
    side = requested or _FIELDS[name]

    other: Side = "document" if side == "query" else "query"
    own_prefix = recipe.towers[side].prefix
    other_prefix = recipe.towers[other].prefix
    has_own = text.startswith(own_prefix) and len(own_prefix) >= len(other_prefix)
    if other_prefix and text.startswith(other_prefix) and not has_own:
        if requested is None and name == "text":
            side = other
        elif own_prefix:
            text = text.removeprefix(other_prefix)

    title = row.text("title") if side == "document" else ""
    if title:
        text = text.removeprefix(recipe.towers[side].prefix)
    return side, join_texts(title, text, field_text(row, settings.columns.get(f"{side}_extra")))
