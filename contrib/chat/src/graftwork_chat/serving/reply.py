"""Generates one answer, and sends it piece by piece while the model writes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graftwork import Record, UserError
from graftwork_chat.base import ChatModelTask
from graftwork_chat.rows import Row
from graftwork_chat.serving.tool_calls import Call, CallFormat
from graftwork_hf import Sampler, end_tokens, generate, steps_between_reads


@dataclass
class Ending:
    """The last piece of an answer. All the others are text."""

    finish_reason: str
    calls: list[Call]
    prompt_tokens: int
    completion_tokens: int


def write_reply(
    task: ChatModelTask, model: Any, stops: Sequence[str], row: Record, options: Any, send: Callable[[Any], None]
) -> None:
    prompt = task.prompt_ids(row)
    if len(prompt) >= task.context:
        raise UserError(
            f"messages: their {len(prompt):,} tokens leave no room in the context of {task.context:,}. Shorten them."
        )
    tools = Row.to_answer(row).tools_if_any().get("tools", [])
    call_format = CallFormat(task.template, task.tokenizer) if tools else None
    send("")  # tells the route that the request is valid
    ends = end_tokens(model)
    answer = _Answer(task.tokenizer, ends, stops, call_format)

    unread: list[Tensor] = []

    def read() -> None:
        for token in torch.cat(unread).tolist() if unread else ():
            if not answer.has_stopped:
                answer.add(token)
                send(answer.take_settled())
        unread.clear()

    class Watching(Sampler):
        def choose(self, ids: Tensor, logits: Tensor) -> Tensor:
            chosen = super().choose(ids, logits)
            unread.append(chosen)
            if len(unread) == steps_between_reads(self.device):
                read()
            return torch.full_like(chosen, ends[0]) if answer.has_stopped else chosen

    generate(model, [prompt], options.max_new_tokens, options, context=task.context, sampler=Watching)
    read()
    rest = answer.text[answer.sent :]
    calls = []
    if call_format and answer.has_stopped and call_format.marker in rest:
        calls = call_format.read(rest, tools)
    if not calls:
        send(rest)
    reason = "stop" if answer.has_stopped else "length"
    send(Ending("tool_calls" if calls else reason, calls, len(prompt), len(answer.tokens)))


class _Answer:
    """The text so far, up to the first stop sequence."""

    def __init__(
        self, tokenizer: Any, ends: Sequence[int], stops: Sequence[str], call_format: CallFormat | None
    ) -> None:
        self._tokenizer, self._ends, self._stops = tokenizer, ends, stops
        self._hold_back = list(stops)
        self._hidden = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        if call_format:
            self._hold_back.append(call_format.marker)
            self._hidden -= set(call_format.tokens)
        self.tokens: list[int] = []
        self.text = ""
        self.sent = 0
        self.has_stopped = False

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if token in self._ends:
            self.has_stopped = True
            return
        # Decoded as a whole, since a token's text can depend on its neighbours.
        shown = [each for each in self.tokens if each not in self._hidden]
        self.text = self._tokenizer.decode(shown, clean_up_tokenization_spaces=False)
        if found := [self.text.index(stop) for stop in self._stops if stop in self.text]:
            self.text = self.text[: min(found)]
            self.has_stopped = True

    def take_settled(self) -> str:
        """New text that cannot turn out to be half a character, or the start of a stop sequence or a tool call."""
        text = self.text.rstrip("\ufffd")
        start = self.sent
        while self.sent < len(text):
            rest = text[self.sent :]
            if any(rest.startswith(held) or held.startswith(rest) for held in self._hold_back):
                break
            self.sent += 1
        return text[start : self.sent]
