"""Config files. A plain one is read as text: the field's type decides later what `no`, `007` and `1e-3` mean."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from graftwork.errors import UserError
from graftwork.input_file import InputFile

MAX_CHARACTERS = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""After aliases are expanded."""

Lines = dict[tuple[str, ...], int]


class Unquoted(str):
    """Text that was typed without quotes."""

    def typed(self) -> Any:
        if re.fullmatch(r"[-+]?[\d.]*\d[eE][-+]?\d+", self):  # a number since YAML 1.2
            return float(self)
        is_plain_word = re.fullmatch(r"[-+.\w~]+", self) and not re.match(r"\d+-|-+$", self)  # no date, no list
        return yaml.safe_load(str(self)) if is_plain_word else str(self)


def read_config(path: Path) -> tuple[dict[str, Any], Lines]:
    file = InputFile(path, note=lambda _: None, warn=lambda _: None)
    with file.open() as opened:
        text = file.check(opened.read(MAX_CHARACTERS + 1), 1)
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{path}:1: a settings file holds at most {MAX_CHARACTERS:,} characters. Is this the data?")
    values, lines = parse_yaml(text, str(path))
    if not isinstance(values, dict | None):
        raise UserError(f"{path}:1: settings are lines of `key: value`, such as `train: {{epochs: 3}}`.")
    return values or {}, lines


def parse_yaml(text: str, place: str) -> tuple[Any, Lines]:
    """The value, made of text, `None`, lists and dicts; and the line of each key."""
    lines: Lines = {}
    remaining = MAX_VALUES

    def convert(node: yaml.Node, path: tuple[str, ...], depth: int) -> Any:
        nonlocal remaining
        remaining -= 1
        if depth > MAX_DEPTH or remaining < 0:
            cause = f"nested more than {MAX_DEPTH} deep" if remaining >= 0 else f"more than {MAX_VALUES:,} values"
            raise UserError(f"{place}:{node.start_mark.line + 1}: the settings are {cause}. Write them out plainly.")
        if isinstance(node, yaml.ScalarNode):
            if node.tag.endswith(":null"):
                return None
            return node.value if node.style else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [convert(entry, path, depth + 1) for entry in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode) or key.value in own:
                raise UserError(f"{place}:{line}: this key is given twice, or is not a plain name. Keep one.")
            if key.tag.endswith(":merge"):
                for part in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(part, yaml.MappingNode):
                        raise UserError(f"{place}:{line}: << takes a mapping. Point it at one.")
                    merged = convert(part, path, depth + 1) | merged
            else:
                lines[*path, key.value] = line
                own[key.value] = convert(value, (*path, key.value), depth + 1)
        return merged | own

    try:
        depth = 0
        for event in yaml.parse(text, Loader=yaml.SafeLoader):  # before composing, which recurses
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise UserError(f"{place}:1: the settings are nested more than {MAX_DEPTH} deep. Flatten them.")
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or getattr(error, "reason", "unreadable")
        raise UserError(
            f"{place}:{mark.line + 1 if mark else 1}: this is not valid YAML ({cause}). "
            "Use plain spaces, not tabs or no-break spaces, and quote text that holds : or #."
        ) from error
    return (None if root is None else convert(root, (), 0)), lines
