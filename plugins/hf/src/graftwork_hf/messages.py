"""Messages in OpenAI's form, checked and brought into the form that chat templates take."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any
from unicodedata import normalize

from graftwork import UserError

Message = dict[str, Any]

_FIELDS_BY_ROLE = {
    "system": ("name",),
    "user": ("name",),
    "assistant": ("name", "reasoning_content", "tool_calls", "weight"),
    "tool": ("name", "tool_call_id"),
}
_FORM = '{"role": "user", "content": "…"}'
_NO_TEXT = "has no text as its content. Fill it in, in quotes."
_CALL_FORM = '{"type": "function", "function": {"name": "…", "arguments": {…}}}'


def read_messages(value: Any, role: str | None = None) -> list[Message]:
    """Check a row's messages, and normalise them to NFC. With a `role`, a plain text is one message in that role."""
    if role and isinstance(value, str):
        value = [{"role": role, "content": value}]
    if not isinstance(value, list) or not value:
        raise UserError(f"there is no list of messages. Write one in JSON or Parquet, as [{_FORM}, …].")
    messages = []
    for number, given in enumerate(value, start=1):
        try:
            messages.append(_message(given))
        except UserError as error:
            raise UserError(f"message {number} {error.cause}") from error
    return messages


def read_tools(value: Any) -> list[dict[str, Any]]:
    """The descriptions of the functions that the assistant may call, each in OpenAI's wrapper."""
    tools = []
    for number, given in enumerate(_without_nulls(value) if isinstance(value, list) else [value], start=1):
        if (function := _function(given)) is None:
            form = '{"type": "function", "function": {"name": "…", "parameters": {…}}}'
            raise UserError(f"tool {number} is not a function with a name. Write the tools as [{form}, …].")
        tools.append({"type": "function", "function": function})
    return tools


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object of a column the fields of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_without_nulls(inner) for inner in value]
    return value


def _message(given: Any) -> Message:
    if not isinstance(given, Mapping):
        raise UserError(f"is not an object. Write it as {_FORM}.")
    fields = {key: value for key, value in _without_nulls(given).items() if value not in ([], "")}
    if "role" not in fields:
        raise UserError(f"has the fields [{', '.join(fields)}]. Write it as {_FORM}.")
    role = str(fields.pop("role")).strip().lower()
    role = "system" if role == "developer" else role
    if role not in _FIELDS_BY_ROLE:
        raise UserError(f'has the role "{role}". Use {", ".join(_FIELDS_BY_ROLE)}.')
    content = _text(fields.pop("content", ""))
    for key, value in fields.items():
        if key not in _FIELDS_BY_ROLE[role]:
            raise UserError(f'has the field "{key}", which a message of the role {role} cannot have. Remove it.')
        if key == "tool_calls":
            fields[key] = [_call(call) for call in (value if isinstance(value, list) else [value])]
        elif key != "weight":
            fields[key] = _text(str(value))
        elif value not in (0, 1):
            raise UserError(f"has the weight {value!r}. Use 1 to learn the answer, or 0 to keep it as context.")
    if not content.strip() and "tool_calls" not in fields and role != "tool":
        raise UserError(_NO_TEXT)
    return {"role": role, "content": content, **fields}


def _text(content: Any) -> str:
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise UserError('has a part that is not text, such as an image. Keep only {"type": "text", "text": "…"}.')
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(_NO_TEXT)
    _require_characters(content)
    return normalize("NFC", content)


def _require_characters(text: str) -> None:
    if text.encode(errors="replace").decode() != text:
        raise UserError("holds bytes that are not characters. Save it as UTF-8.")


def _call(given: Any) -> dict[str, Any]:
    """OpenAI writes the arguments as a string of JSON, while templates expect an object."""
    if (function := _function(given)) is None:
        raise UserError(f"has a tool call without a name. Write each as {_CALL_FORM}.")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = None
    if not isinstance(arguments, Mapping):
        raise UserError(f'calls "{function["name"]}" with arguments that are not a JSON object. Correct them.')
    _require_characters(json.dumps([function["name"], arguments], ensure_ascii=False, default=str))
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": str(given["id"]), **call} if "id" in given else call


def _function(given: Any) -> Mapping[str, Any] | None:
    """The function of a tool or a call, with or without OpenAI's wrapper. `None` if it has no name."""
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"].strip():
        return function
    return None
