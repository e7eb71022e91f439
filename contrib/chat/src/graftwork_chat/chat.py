"""Supervised fine-tuning on conversations, with the loss on the assistant's tokens alone."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graftwork import Dataset, Example, Item, Losses, Problem, Sample, Source, Step, Sum, UserError
from graftwork_chat.base import SAMPLE_BASE, ChatModelTask
from graftwork_chat.rows import COMPLETION, CONTEXT, CONVERSATION, INSTRUCTION, Messages, Row, names_in
from graftwork_hf import TokenBatch


class Chat(ChatModelTask):
    formats = (
        "Rows with messages (OpenAI's form, with tool calls), conversations (ShareGPT), "
        "instruction, input and output (Alpaca), or prompt and completion."
    )
    defaults = {
        "adapter": "lora",
        "optimizer.lr": 2e-5,
        "schedule": "cosine",
        "schedule.warmup": 0.05,
        "train.batch_size": 8,
        "train.micro_batch_size": "auto",
    }
    adapter_defaults = {"optimizer.lr": 3e-4}

    def read(self, source: Source) -> Iterator[Example]:
        records = source.records(known=names_in(CONVERSATION, INSTRUCTION, COMPLETION))
        found = set(records.columns)
        if found.intersection(names_in(CONVERSATION)):
            layout = CONVERSATION
        elif found.intersection(names_in(INSTRUCTION)) and found.intersection(names_in(COMPLETION)):
            layout = INSTRUCTION | COMPLETION
        else:
            cause = f"no columns hold a conversation. Columns found: {', '.join(records.columns)}."
            raise UserError(f"{cause}\nRename them to one of these layouts: {self.formats}", place=f"{records.path}:1")
        columns = records.match(layout | CONTEXT, setting=None)
        records.report_unused([*columns.values(), "split"])
        for record in records:
            row = Row(record, columns)
            try:
                messages = row.conversation() if layout is CONVERSATION else _with_completion(row)
                values = {"messages": messages, **row.tools_if_any()}
            except UserError as error:
                source.reject(record.place, error.cause)
            else:
                yield Example(values, record.place, source.split_named(record.text("split")))

    def prepare(self, examples: Sequence[Example]) -> Iterator[dict[str, Any] | Problem]:
        """An item is one sequence, or with some templates one for each answer. `cuts` says where they divide."""
        template, context = self.template, self.context
        for example in examples:
            try:
                sequences = template.sequences(**example.values, max_length=context)
            except UserError as error:
                yield Problem(example.place, error.cause)
            else:
                ids, learned = zip(*sequences, strict=True)
                cuts = np.cumsum([len(sequence) for sequence in ids])[:-1]
                yield {"ids": np.concatenate(ids), "learned": np.concatenate(learned), "cuts": cuts}

    def render(self, item: Item, dataset: Dataset) -> str:
        return "; ".join(map(self.show, _divided(item, "ids"), _divided(item, "learned")))

    def collate(self, items: Sequence[Item], dataset: Dataset) -> TokenBatch:
        ids = [sequence for item in items for sequence in _divided(item, "ids")]
        learned = [flags for item in items for flags in _divided(item, "learned")]
        return TokenBatch.pack(ids, learned)

    def counts(self, batch: TokenBatch) -> dict[str, int]:
        return {"loss": len(batch.labels)}  # a mean over the step's tokens, however they are divided

    def loss(self, model: Any, batch: TokenBatch, step: Step) -> Losses:
        return {"loss": Sum(batch.loss(model))}

    @classmethod
    def sample(cls, folder: Path) -> Sample:
        with open(folder / "chats.jsonl", "w", encoding="utf-8") as file:
            for number in range(60):
                question = {"role": "user", "content": f"What follows {number}?"}
                answer = {"role": "assistant", "content": f"Next is {number + 1}."}
                print(json.dumps({"messages": [question, answer]}), file=file)
        rows = [{"text": "What follows 7?"}, {"text": "What follows 120?"}]
        return Sample(folder / "chats.jsonl", SAMPLE_BASE, rows=rows)


def _with_completion(row: Row) -> Messages:
    """Answers inside a prompt are context, as in TRL. Those of Alpaca's `history` are learned."""
    prompt = row.conversation()
    if not row.has("history"):
        prompt = [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt]
    return prompt + row.answer("completion")


def _divided(item: Item, field: str) -> list[np.ndarray]:
    return np.split(item[field], item.get("cuts", ()))
