"""Conversations as tokens, by the tokenizer's own chat template."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from graftwork import UserError
from graftwork_hf.messages import read_messages, read_tools

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None
Encoded = tuple[np.ndarray, np.ndarray]

_MARK = "\ufdd0"  # a Unicode noncharacter, which no real text contains
_QUESTION = {"role": "user", "content": "Hello"}
_PROBE_FUNCTION = "probed_function"
_PROBE_CALL = {"id": "call00001", "type": "function", "function": {"name": _PROBE_FUNCTION, "arguments": {}}}
_PROBE_CONVERSATION: Messages = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}]


class _Rewritten(UserError):
    """The template writes an answer differently once other messages follow it, or does not write it at all."""


class ChatTemplate:
    """Turns conversations into tokens. A bad row raises a `UserError` without a place, which the caller adds."""

    messages = staticmethod(read_messages)
    tools = staticmethod(read_tools)

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                "--base: its tokenizer has no chat template. Give an instruction-tuned model, "
                "or a folder with a chat_template.jinja beside the model."
            )
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._added = {number: str(token) for number, token in added.items() if str(token).strip()}
        self._special = [str(token) for token in added.values() if token.special]

    def encode(
        self, messages: Messages, *, tools: Tools = None, last_only: bool = False, max_length: int | None = None
    ) -> Encoded:
        """The tokens, and a flag for those that the assistant writes: each answer, and the token that ends its turn.

        With `last_only`, earlier answers are context. What follows the last answer is left out; nothing is cut.
        """
        answers = _answers(messages)
        try:
            text, spans = self._locate(messages, answers[-1:] if last_only else answers, tools)
        except _Rewritten as rewritten:
            if len(answers) > 1 and not last_only:
                raise
            try:
                text, spans = self._append_to_prompt(messages[: answers[-1] + 1], tools)
            except _Rewritten:
                raise rewritten from None  # the first error has the right message number
        return self._tokens(text, spans, max_length)

    def sequences(self, messages: Messages, *, tools: Tools = None, max_length: int | None = None) -> list[Encoded]:
        """Like `encode`, but returns one sequence per answer if a single one cannot teach every answer and its end."""
        answers = _answers(messages)
        with suppress(_Rewritten):
            text, spans = self._locate(messages, answers, tools)
            endings = [self._ending(messages[index]) for index in answers]
            if all(text.endswith(ending, start, stop) for ending, (start, stop) in zip(endings, spans, strict=True)):
                return [self._tokens(text, spans, max_length)]
        return [
            self.encode(messages[: index + 1], tools=tools, last_only=True, max_length=max_length) for index in answers
        ]

    def prompt(self, messages: Messages, *, tools: Tools = None) -> np.ndarray:
        """The tokens after which the assistant's next answer begins."""
        if messages[-1]["role"] == "assistant":
            raise UserError("the last message is the assistant's, so there is nothing to answer. Remove it.")
        text = self._checked_text(messages, tools, to_answer=True)
        return np.array(self._tokenizer.encode(text, add_special_tokens=False, verbose=False), np.int64)

    def end_of_turn(self) -> int | None:
        """The token that ends an answer: the template's own, or the start of the next turn, or the tokenizer's."""
        return self._end_of_turn

    def end_of_tool_calls(self) -> int | None:
        """The token that ends an answer with tool calls. Most templates use `end_of_turn` for that too."""
        return self._end_of_tool_calls

    @functools.cached_property
    def _end_of_turn(self) -> int | None:
        for later in ([], [_QUESTION]):
            with suppress(UserError):  # the template takes only conversations of a certain form
                text = self._render([_QUESTION, {"role": "assistant", "content": _MARK}, *later])
                if (token := self._first_added(text.partition(_MARK)[2])) is not None:
                    return token
        return self._tokenizer.eos_token_id

    @functools.cached_property
    def _end_of_tool_calls(self) -> int | None:
        result = {"role": "tool", "name": _PROBE_FUNCTION, "tool_call_id": _PROBE_CALL["id"], "content": "1"}
        with suppress(UserError):  # the template has no tool calls
            text = self._render(_PROBE_CONVERSATION)
            written = text[len(self._render([_QUESTION], to_answer=True)) :].rstrip()
            if self._ending({}) in written:
                return self._end_of_turn
            following = self._render([*_PROBE_CONVERSATION, result]).removeprefix(text)
            closing = next((token for token in self._special if written.endswith(token)), "")
            return self._first_added(closing or following) or self._end_of_turn
        return self._end_of_turn

    def _first_added(self, text: str) -> int | None:
        """The added token with which the text starts, if there is one."""
        fitting = [number for number, token in self._added.items() if text.lstrip().startswith(token)]
        return max(fitting, key=lambda number: len(self._added[number]), default=None)

    def _ending(self, answer: Mapping[str, Any]) -> str:
        token = self._end_of_tool_calls if "tool_calls" in answer else self._end_of_turn
        if token is None:
            raise UserError(
                "the chat template ends an answer with no token, and the tokenizer has no eos_token, "
                "so the model could not learn to stop. Set one in its tokenizer_config.json."
            )
        return str(self._tokenizer.convert_ids_to_tokens(token))

    def _locate(self, messages: Messages, answers: list[int], tools: Tools) -> tuple[str, list[tuple[int, int]]]:
        """The text up to the end of the last of `answers`, and each answer's span in it, including its end token."""
        text = self._checked_text(messages, tools)
        spans = []
        for index in answers:
            start, stop = self._span(text, messages, index, tools)
            ending = self._ending(messages[index])
            if text[stop:].lstrip().startswith(ending):
                stop = text.index(ending, stop) + len(ending)
            elif index == answers[-1]:
                text = text[:stop] + ending
                stop = len(text)
            spans.append((start, stop))
        return text[:stop], spans

    def _span(self, text: str, messages: Messages, index: int, tools: Tools) -> tuple[int, int]:
        """An answer's span in `text`, including whatever the template puts between the prompt and it."""
        answer = messages[index]
        before = self._render(messages[:index], tools, to_answer=True)
        is_last = index == len(messages) - 1
        if is_last and not text.startswith(before) and text.startswith(self._render(messages[:index], tools)):
            # The prompt opens a block of reasoning, which this answer lacks.
            before = os.path.commonprefix([before, text])  # noqa: RUF071
        expected = [answer.get("reasoning_content", "")]
        if "tool_calls" in answer:
            written = self._render(messages[: index + 1], tools)[len(before) :].partition(self._ending(answer))[0]
            stop = len(before) + len(written)
            is_located = text.startswith(before + written)
            expected += [answer["content"], *(call["function"]["name"] for call in answer["tool_calls"])]
        else:
            # Searching for the answer itself could find it in the template's own words.
            marked = [*messages[:index], {**answer, "content": _MARK}, *messages[index + 1 :]]
            after = self._render(marked, tools).partition(_MARK)[2]
            stop = len(text) - len(after)
            is_whole = _without_spaces(text[:stop]).endswith(_without_spaces(answer["content"]))
            is_located = is_whole and text.startswith(before) and text.endswith(after) and stop > len(before)
        if not is_located:
            raise _Rewritten(
                f"the chat template rewrites message {index + 1} or what precedes it, so the answer's tokens "
                "cannot be found. Use a template that continues its own prompt with the answer as it is."
            )
        written = _without_spaces(text[len(before) : stop])
        if lost := next((part for part in expected if _without_spaces(part) not in written), None):
            raise _Rewritten(f'the chat template leaves "{lost[:40]}" out of message {index + 1}. Remove that part.')
        return len(before), stop

    def _append_to_prompt(self, messages: Messages, tools: Tools) -> tuple[str, list[tuple[int, int]]]:
        """Append the last answer to its prompt. Mistral's templates drop the system message once it is answered."""
        alone, ((start, _),) = self._locate([_QUESTION, messages[-1]], [1], None)
        prompt = self._render(messages[:-1], tools, to_answer=True)
        text = prompt + alone[start:]
        return text, [(len(prompt), len(text))]

    def _tokens(self, text: str, spans: list[tuple[int, int]], max_length: int | None) -> Encoded:
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids = np.array(encoded["input_ids"], np.int64)
        if max_length and len(ids) > max_length:
            raise UserError(
                f"the conversation has {len(ids):,} tokens, and the context {max_length:,}. "
                "Shorten it, or raise task.max_length if the model allows."
            )
        starts, stops = np.array(encoded["offset_mapping"]).T
        learned = np.zeros(len(ids), bool)
        for start, stop in spans:
            learned |= (stops > start) & (starts < stop)
        return ids, learned

    def _checked_text(self, messages: Messages, tools: Tools, to_answer: bool = False) -> str:
        """Render the whole conversation. A template that does not support tools ignores them silently, so check."""
        parts = {f"message {number}": message for number, message in enumerate(messages, start=1)}
        for name, part in {**parts, "a tool's description": tools}.items():
            written = json.dumps(part, ensure_ascii=False, default=str)
            if special := next((token for token in self._special if token in written), None):
                raise UserError(f'{name} holds "{special}", which is one of the model\'s own tokens. Remove it.')
        text = self._render(messages, tools, to_answer)
        if tools and text == self._render(messages, None, to_answer):
            raise UserError("the model's chat template has no place for tools. Remove them, or use another model.")
        if any("tool_calls" in message for message in messages) and _PROBE_FUNCTION not in self._render(
            _PROBE_CONVERSATION
        ):
            raise UserError("the model's chat template has no place for tool calls. Remove them, or use another model.")
        return text

    def _render(self, messages: Messages, tools: Tools = None, to_answer: bool = False) -> str:
        from jinja2 import TemplateError

        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=to_answer, tokenize=False
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"the model's chat template refuses these messages ({error}). Change them.") from error


def _answers(messages: Messages) -> list[int]:
    """The indices of the assistant's messages that are to be learned."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers or answers[0] == 0:
        raise UserError("the conversation needs a message to the assistant, then its answer. Add what is missing.")
    if weighted := [index for index in answers if messages[index].get("weight", 1)]:
        return weighted
    raise UserError("every answer has the weight 0, so there is nothing to learn. Give one the weight 1.")


def _without_spaces(text: str) -> str:
    """Templates trim and add white space, also around the reasoning inside an answer."""
    return "".join(text.split())
