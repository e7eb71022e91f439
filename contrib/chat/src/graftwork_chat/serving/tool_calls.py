"""Finds tool calls in an answer. Each model family writes them differently, so we render a probe call to see how."""

# ruff: noqa: RUF071 (commonprefix compares texts here, not paths)

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from graftwork import UserError
from graftwork_hf import ChatTemplate

Call = dict[str, Any]

_PROBE: Call = {"name": "probe_name", "arguments": {"key_a": "value_a", "key_b": "value_b", "key_c": 7}}
_PROPERTIES = {
    key: {"type": kind, "description": "Any."}
    for key, kind in {"key_a": "string", "key_b": "string", "key_c": "integer"}.items()
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES}
_TOOLS = ChatTemplate.tools({"name": _PROBE["name"], "description": "Any.", "parameters": _PARAMETERS})


class CallFormat:
    """Reads arguments that are one JSON object (Llama, Mistral, Qwen), or each between tags (Qwen Coder, GLM)."""

    def __init__(self, template: ChatTemplate, tokenizer: Any) -> None:
        def tokens_of(**answer: Any) -> list[int]:
            messages = ChatTemplate.messages([{"role": "user", "content": "Hello"}, {"role": "assistant", **answer}])
            ids, learned = template.encode(messages, tools=_TOOLS)
            return list(ids[learned][:-1])

        self.tokens = tokens_of(tool_calls=[{"id": "call00001", **_PROBE}])
        """The tokens of the probe call. Special tokens among them are part of the format."""
        written = tokenizer.decode(self.tokens)
        shared = commonprefix([written, tokenizer.decode(tokens_of(content="Hello"))])
        opening = written.removeprefix(shared).partition(_PROBE["name"])[0].strip()
        self.marker = re.split(r'[\s"]', opening)[0]
        """The text with which the calls start."""
        self._before_name = re.split(r"\s|(?=[<\[])", opening)[-1]
        self._argument = None if '"key_a":' in written else _argument_pattern(written)
        if not self.marker or self.read(written, _TOOLS) != [_PROBE]:
            raise UserError(
                "this server cannot read tool calls as the model's chat template writes them. "
                "Send the row to /predict, which returns the model's own text."
            )

    def read(self, text: str, tools: Sequence[Mapping[str, Any]]) -> list[Call]:
        """The calls of these tools in the text, or none if one of them is malformed."""
        try:
            return list(self._calls(text, {tool["function"]["name"]: tool["function"] for tool in tools}))
        except ValueError:
            return []

    def _calls(self, text: str, functions: Mapping[str, Any]) -> Iterator[Call]:
        names = "|".join(map(re.escape, functions))
        start_of_call = re.compile(rf"{re.escape(self._before_name)}({names})(?![\w.-])")
        place = 0
        while call := start_of_call.search(text, place):
            if self._argument is None:
                arguments, place = json.JSONDecoder().raw_decode(text, text.index("{", call.end()))
            else:
                following = start_of_call.search(text, call.end())
                place = following.start() if following else len(text)
                pairs = self._argument.findall(text, call.end(), place)
                arguments = {key: _typed(value, functions[call[1]], key) for key, value in pairs}
            yield {"name": call[1], "arguments": arguments}


def _argument_pattern(probe: str) -> re.Pattern[str]:
    """Matches a key and its value, between the tags that surround those of the probe."""
    after_key = probe.partition("key_a")[2].partition("value_a")[0]
    between = probe.partition("value_a")[2].partition("key_b")[0]
    closing = commonprefix([between, probe.rpartition("7")[2]])
    opening = between.removeprefix(closing)
    return re.compile(rf"{re.escape(opening)}([\w.-]+){re.escape(after_key)}(.*?){re.escape(closing)}", re.DOTALL)


def _typed(text: str, function: Mapping[str, Any], key: str) -> Any:
    """Between tags every value is bare text, so the tool's schema says whether 7 is a number."""
    with suppress(KeyError, TypeError):
        if "string" in function["parameters"]["properties"][key]["type"]:
            return text
    with suppress(ValueError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text
