"""The columns of a list without a header, as `task.layout` states them."""

from __future__ import annotations

import difflib
import re

from graftwork import UserError

NAMED = {"plain": "path,text", "speakers": "path,speaker,text", "ljspeech": "path,raw,text"}
ROLES = ("path", "text", "speaker", "raw", "split", "start", "end", "duration", "voice_description", "codes")
"""`raw` is the text to use where `text` is empty. A column of any other name is not used."""
SKIP = "skip"

_SYNONYMS = {
    **dict.fromkeys(("audio", "file", "wav"), "path"),
    **dict.fromkeys(("transcript", "sentence", "normalised", "normalized"), "text"),
    **dict.fromkeys(("spk", "voice", "speaker_id", "speaker_name"), "speaker"),
    **dict.fromkeys(("", "_", "-"), SKIP),
}


def stated_columns(layout: str) -> list[str]:
    """The role of each column in a value of `task.layout`, or a `UserError`."""
    words = [word.strip().lower() for word in re.split(r"[,|]", NAMED.get(layout, layout))]
    roles = [_SYNONYMS.get(word, word) for word in words]
    if "id" in roles and "path" not in roles:
        roles[roles.index("id")] = "path"
    for role in roles:
        if role in ROLES and roles.count(role) > 1:
            raise UserError(f"task.layout={layout}: {role} is there twice. Write {SKIP} for a column that is not used.")
        known = ROLES if len(roles) > 1 else ("auto", *NAMED)
        if role not in known and (near := difflib.get_close_matches(role, known, 1, 0.75)):
            raise UserError(f'task.layout={layout}: "{role}" is unknown. Did you mean "{near[0]}"?')
    if "text" not in roles or not {"path", "codes"}.intersection(roles):
        raise UserError(
            f"task.layout={layout}: name the list's columns in order, with path and text among them, "
            f"such as path,text,{SKIP},speaker."
        )
    return roles


def as_setting(roles: list[str]) -> str:
    """The `task.layout` setting for these columns, by its short name if it has one."""
    columns = ",".join(roles)
    return f"task.layout={next((name for name, each in NAMED.items() if each == columns), columns)}"
