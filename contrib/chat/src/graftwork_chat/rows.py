"""Rows in the layouts of OpenAI, ShareGPT, Alpaca and TRL, as one list of messages."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from graftwork import Record, UserError
from graftwork_hf import ChatTemplate

Messages = list[dict[str, Any]]

CONTEXT = {"system": ["system", "system_prompt"], "tools": ["tools", "functions"]}
CONVERSATION = {"messages": ["messages", "conversation", "conversations"]}
INSTRUCTION = {
    "prompt": ["prompt", "instruction", "question"],
    "input": ["input", "context"],
    "history": ["history"],
}
COMPLETION = {"completion": ["completion", "output", "response", "answer"]}

_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


def names_in(*layouts: Mapping[str, list[str]]) -> list[str]:
    return [name for layout in layouts for names in layout.values() for name in names]


class Row:
    """Reads a record's fields by their role. A bad field raises a `UserError` without a place."""

    def __init__(self, record: Record, columns: Mapping[str, str]) -> None:
        self._record = record
        self._columns = columns

    @classmethod
    def to_answer(cls, record: Record) -> Row:
        """A row for `predict`, which has no file whose columns could be matched."""
        roles = CONTEXT | CONVERSATION | INSTRUCTION | {"prompt": ["text", *INSTRUCTION["prompt"]]}
        columns: dict[str, str] = {}
        for role, names in roles.items():
            if filled := [name for name in names if record.get(name) not in (None, "", [])]:
                columns[role] = filled[0]
        return cls(record, columns)

    def has(self, *fields: str) -> bool:
        """Whether any of these is filled in."""
        return any(self._value(field) for field in fields)

    def messages(self, field: str, role: str | None = None) -> Messages:
        """With a `role`, the field may be a plain text, which becomes one message in that role."""
        with self._blaming_column(field):
            value = self._value(field)
            if isinstance(value, Mapping):
                value = [value]
            if isinstance(value, list):
                return ChatTemplate.messages([_in_openai_form(message) for message in value])
            return ChatTemplate.messages(value, role)

    def conversation(self) -> Messages:
        """All the row's messages, except an answer that has a column of its own."""
        if "messages" in self._columns:
            return self.with_system(self.messages("messages"))
        if isinstance(self._value("prompt"), list | Mapping):
            return self.with_system(self.messages("prompt"))
        parts = [self._record.text(self._columns.get(field)) for field in ("prompt", "input")]
        with self._blaming_column("prompt"):
            question = ChatTemplate.messages("\n\n".join(filter(None, parts)), "user")
        return self.with_system(self._history() + question)

    def answer(self, field: str) -> Messages:
        messages = self.messages(field, "assistant")
        with self._blaming_column(field):
            if messages[-1]["role"] != "assistant":
                raise UserError("the last message is not the assistant's. End with the answer.")
            if not messages[-1].get("weight", 1):
                raise UserError("the answer has the weight 0, so it would not be learned. Remove the weight.")
        return messages

    def with_system(self, messages: Messages) -> Messages:
        if not self.has("system") or messages[0]["role"] == "system":
            return messages
        return self.messages("system", "system") + messages

    def tools_if_any(self) -> dict[str, Any]:
        """`{"tools": …}` or `{}`, to pass to `ChatTemplate` as keywords or to add to an example's values."""
        return {"tools": ChatTemplate.tools(self._value("tools"))} if self.has("tools") else {}

    def _history(self) -> Messages:
        """Alpaca's earlier turns, as pairs of a question and its answer."""
        pairs = self._value("history")
        if not pairs:
            return []
        with self._blaming_column("history"):
            if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
                raise UserError('it is not a list of pairs. Write it as [["question", "answer"], …].')
            roles = ("user", "assistant")
            turns = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
            return ChatTemplate.messages(turns)

    def _value(self, field: str) -> Any:
        """A list, an object or a text. A table's cell holds the first two as JSON."""
        name = self._columns.get(field, "")
        if isinstance(value := self._record.get(name), list | Mapping):
            return value
        text = self._record.text(name)
        with suppress(ValueError, RecursionError):
            parsed = json.loads(text)
            # A prompt or an answer may be a text that happens to be JSON.
            if field in ("messages", "tools", "history") or _is_conversation(parsed):
                return parsed
        return text

    @contextmanager
    def _blaming_column(self, field: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if field == "messages":
                raise
            raise UserError(f"{self._columns.get(field, field)}: {error.cause}") from error


def _is_conversation(value: Any) -> bool:
    if not isinstance(value, list) or not value or not isinstance(value[0], Mapping):
        return False
    return value[0].keys() >= {"role", "content"} or value[0].keys() >= {"from", "value"}


def _in_openai_form(message: Any) -> Any:
    """Convert a message from ShareGPT's form, or from the one that OpenAI used before `tool_calls`."""
    if not isinstance(message, Mapping):
        return message
    fields = dict(message)
    if fields.get("from") is not None:
        speaker = str(fields["from"]).strip().lower()
        fields = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": fields.get("value")}
        if fields["role"] in ("assistant", "function_call"):
            fields["weight"] = message.get("weight")
    if fields.get("role") == "function_call":
        calls = fields.pop("content", None)
        with suppress(TypeError, ValueError):  # it is refused later, as a call without a name
            calls = json.loads(calls)
        fields |= {"role": "assistant", "tool_calls": calls}
    if fields.get("role") == "function":
        fields["role"] = "tool"
    if call := fields.pop("function_call", None):
        fields["tool_calls"] = [call]
    return fields
