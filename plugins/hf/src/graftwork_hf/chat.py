"""Conversations as tokens, by the tokenizer's own chat template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np

from graftwork import UserError

Messages = Sequence[Mapping[str, str]]

_ROLES = ("system", "user", "assistant", "tool")
_MARK = "\ufdd0"  # a noncharacter, which no text holds
_FORM = '{"role": "user", "content": "…"}'


class ChatTemplate:
    """What a row gets wrong is a `UserError` without a place, for the caller to make a `Problem` of."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                "--base: its tokenizer has no chat template. Give an instruction-tuned model, "
                "or a folder with a chat_template.jinja beside the model."
            )
        self._tokenizer = tokenizer
        self._special = {
            number: str(token) for number, token in tokenizer.added_tokens_decoder.items() if token.special
        }

    @staticmethod
    def messages(value: Any, role: str | None = None) -> list[dict[str, str]]:
        """A row's field as checked messages, in NFC. With a `role`, a plain text is one message in that role."""
        if role and isinstance(value, str):
            value = [{"role": role, "content": value}]
        if not isinstance(value, list) or not value:
            raise UserError(f"there is no list of messages. Write one in JSON or Parquet, as [{_FORM}, …].")
        for number, message in enumerate(value, start=1):
            # Parquet gives every message the fields of all, as nulls.
            fields = [key for key in message if message[key] is not None] if isinstance(message, Mapping) else []
            if set(fields) != {"role", "content"}:
                raise UserError(f"message {number} has the fields [{', '.join(fields)}]. Write it as {_FORM}.")
            if message["role"] not in _ROLES:
                raise UserError(f'message {number} has the role "{message["role"]}". Use {", ".join(_ROLES)}.')
            if not isinstance(text := message["content"], str) or not text.strip():
                raise UserError(f"message {number} has no text as its content. Fill it in, in quotes.")
            if text.encode(errors="replace").decode() != text:
                raise UserError(f"message {number} holds bytes that are no characters. Save it as UTF-8.")
        return [{"role": message["role"], "content": normalize("NFC", message["content"])} for message in value]

    def encode(
        self, messages: Messages, *, last_only: bool = False, max_length: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and a flag for those that the assistant writes: each answer, and the token that ends its turn.

        With `last_only`, earlier answers are context. What follows the last answer is left out; nothing is cut.
        """
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not answers or answers[0] == 0:
            raise UserError("the conversation needs a message to the assistant, then its answer. Add what is missing.")
        text = self._render(messages, to_answer=False)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, (starts, stops) = np.array(encoded["input_ids"], np.int64), np.array(encoded["offset_mapping"]).T
        learned = np.zeros(len(ids), bool)
        for index in answers[-1:] if last_only else answers:
            start, stop = self._span(text, messages, index)
            closing = next((p for p in np.flatnonzero(stops > stop) if text[stop : stops[p]].strip()), None)
            if closing is not None and ids[closing] in self._special:
                stop = stops[closing]
            learned |= (stops > start) & (starts < stop)
        length = np.flatnonzero(learned)[-1] + 1
        if max_length and length > max_length:
            raise UserError(
                f"the conversation has {length:,} tokens, and the context {max_length:,}. "
                "Shorten it, or raise task.max_length if the model allows."
            )
        return ids[:length], learned[:length]

    def prompt(self, messages: Messages) -> np.ndarray:
        """The tokens after which the assistant's next answer begins."""
        if messages[-1]["role"] == "assistant":
            raise UserError("the last message is the assistant's, so there is nothing to answer. Remove it.")
        text = self._render(messages, to_answer=True)
        return np.array(self._tokenizer.encode(text, add_special_tokens=False, verbose=False), np.int64)

    def end_of_turn(self) -> int | None:
        """The special token that closes an answer, if the template writes one."""
        ids, _ = self.encode([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}])
        return int(ids[-1]) if ids[-1] in self._special else None

    def _span(self, text: str, messages: Messages, index: int) -> tuple[int, int]:
        """Where an answer lies in `text`, with whatever the template puts between the prompt and it."""
        before = self._render(messages[:index], to_answer=True)
        # Searching for the answer itself could find it in the template's own words.
        marked = [*messages[:index], {**messages[index], "content": _MARK}, *messages[index + 1 :]]
        after = self._render(marked, to_answer=False).partition(_MARK)[2]
        start, stop = len(before), len(text) - len(after)
        is_framed = text.startswith(before) and text.endswith(after)
        if not is_framed or not text[start:stop].rstrip().endswith(messages[index]["content"].strip()):
            raise UserError(
                f"the chat template rewrites message {index + 1} or what precedes it, so the answer's tokens "
                "cannot be told. Make each answer the last message of a row of its own."
            )
        return start, stop

    def _render(self, messages: Messages, to_answer: bool) -> str:
        from jinja2 import TemplateError

        for number, message in enumerate(messages, start=1):
            if held := next((token for token in self._special.values() if token in message["content"]), None):
                raise UserError(f'message {number} holds "{held}", which is one of the model\'s own tokens. Remove it.')
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=to_answer))
        except TemplateError as error:
            raise UserError(f"the model's chat template refuses these messages ({error}). Change them.") from error
