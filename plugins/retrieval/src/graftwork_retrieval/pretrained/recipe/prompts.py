"""Which of a base model's prompts goes before queries, and which before documents."""

from __future__ import annotations

import re
import shlex
from typing import Any

from graftwork import Base
from graftwork_retrieval.pretrained.recipe import SIDES, Side
from graftwork_retrieval.pretrained.recipe.files import config_of, is_e5, is_relik, refusal
from graftwork_retrieval.settings import EncoderSettings

_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_HINTS = {"query": "query|queries|question", "document": "doc|passage|corpus"}


def choose_prefixes(base: Base, about: dict[str, Any], settings: EncoderSettings, unused: list[str]) -> dict[Side, str]:
    """As `encode_query` and `encode_document` choose. Where the author may have meant another, the user must say."""
    stated = about.get("prompts") or {}
    prompts = {name: text for name, text in stated.items() if text}
    if not prompts and is_e5(base) and not is_relik(config_of(base, "")):  # e5's published folders state none
        return {"query": "query: ", "document": "passage: "}

    prefixes = {side: next((stated[name] or "" for name in _NAMES[side] if name in stated), "") for side in SIDES}
    chosen = {side: getattr(settings, f"{side}_prefix") for side in SIDES}
    others = {name: text for name, text in prompts.items() if text not in (*prefixes.values(), *chosen.values())}
    default = None if any(prefixes.values()) else about.get("default_prompt_name")
    for side in SIDES:
        likely = [name for name in prompts if name == default or re.search(_HINTS[side], name.lower())]
        if likely and not prefixes[side] and chosen[side] is None:
            offers = "".join(f"  {shlex.quote(f'task.{side}_prefix={prompts[name]}')}  ({name})\n" for name in likely)
            raise refusal(
                base,
                f'it has no prompt named "{side}", but one that may be meant for a {side}. Choose:\n'
                f"{offers}  task.{side}_prefix=  (none, as sentence-transformers' encode_{side} does)",
            )
    if others:
        unused.append(f"the prompts {', '.join(others)} (see task.query_prefix and task.document_prefix)")
    return prefixes
