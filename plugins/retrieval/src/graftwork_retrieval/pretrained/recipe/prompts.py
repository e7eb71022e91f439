"""Which of a base model's prompts goes before queries, and which before documents."""

from __future__ import annotations

import re
import shlex
from typing import Any

from graftwork import Base
from graftwork_retrieval.pretrained.recipe import SIDES, Side
from graftwork_retrieval.pretrained.recipe.files import base_error, config_of, is_e5, is_relik
from graftwork_retrieval.settings import EncoderSettings

_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_HINTS = {"query": "query|queries|question", "document": "doc|passage|corpus"}


def choose_prefixes(
    base: Base, config: dict[str, Any], settings: EncoderSettings, unused: list[str]
) -> dict[Side, str]:
    """Choose prompts as `encode_query` and `encode_document` do. If another may be intended, the user must choose."""
    declared = config.get("prompts") or {}
    prompts = {name: text for name, text in declared.items() if text}
    if not prompts and is_e5(base) and not is_relik(config_of(base, "")):  # e5's published folders declare none
        return {"query": "query: ", "document": "passage: "}

    prefixes = {side: next((declared[name] or "" for name in _NAMES[side] if name in declared), "") for side in SIDES}
    chosen = {side: getattr(settings, f"{side}_prefix") for side in SIDES}
    others = {name: text for name, text in prompts.items() if text not in (*prefixes.values(), *chosen.values())}
    default = None if any(prefixes.values()) else config.get("default_prompt_name")
    for side in SIDES:
        likely = [name for name in prompts if name == default or re.search(_HINTS[side], name.lower())]
        if likely and not prefixes[side] and chosen[side] is None:
            offers = "".join(f"  {shlex.quote(f'task.{side}_prefix={prompts[name]}')}  ({name})\n" for name in likely)
            raise base_error(
                base,
                f'it has no prompt named "{side}", but one that may be meant for a {side}. Choose:\n'
                f"{offers}  task.{side}_prefix=  (none, as sentence-transformers' encode_{side} does)",
            )
    if others:
        unused.append(f"the prompts {', '.join(others)} (see task.query_prefix and task.document_prefix)")
    return prefixes
