"""Supervised fine-tuning on conversations, with the loss on the assistant's tokens alone."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graftwork import Dataset, Example, Item, Losses, Sample, Source, Step, Sum, UserError
from graftwork_chat.base import SAMPLE_BASE, ChatModelTask, read_examples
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
        read_messages = Row.conversation if layout is CONVERSATION else _with_completion
        yield from read_examples(source, records, columns, lambda row: {"messages": read_messages(row)})

    def encode(self, **values: Any) -> dict[str, Any]:
        """An item is one sequence, or with some templates one for each answer. `cuts` has the offsets between them."""
        ids, learned = zip(*self.template.sequences(**values, max_length=self.context), strict=True)
        cuts = np.cumsum([len(sequence) for sequence in ids])[:-1]
        return {"ids": np.concatenate(ids), "learned": np.concatenate(learned), "cuts": cuts}

    def render(self, item: Item, dataset: Dataset) -> str:
        return "; ".join(map(self.show, _split_sequences(item, "ids"), _split_sequences(item, "learned")))

    def collate(self, items: Sequence[Item], dataset: Dataset) -> TokenBatch:
        ids = [sequence for item in items for sequence in _split_sequences(item, "ids")]
        learned = [flags for item in items for flags in _split_sequences(item, "learned")]
        return TokenBatch.pack(ids, learned)

    def counts(self, batch: TokenBatch) -> dict[str, int]:
        return {"loss": len(batch.labels)}  # the loss is averaged over all the tokens of a step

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


def _split_sequences(item: Item, field: str) -> list[np.ndarray]:
    return np.split(item[field], item.get("cuts", ()))
