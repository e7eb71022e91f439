"""Direct preference optimization: move a chat model towards chosen answers, and away from rejected ones."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F

from graftwork import Dataset, Example, Item, Losses, Sample, Source, Step, Sum, UserError, setting
from graftwork_chat.base import SAMPLE_BASE, ChatModelTask, read_examples
from graftwork_chat.rows import CONTEXT, CONVERSATION, INSTRUCTION, Messages, Row, names_in
from graftwork_hf import TokenBatch

SIDES = {"chosen": ["chosen"], "rejected": ["rejected"]}


class Dpo(ChatModelTask):
    class Settings(ChatModelTask.Settings):  # type: ignore[misc,valid-type]
        beta: float = setting(0.1, "Higher values keep the model closer to the one that it started from.", gt=0)

    bases = ("chat",)
    formats = "Rows with prompt, chosen and rejected, each a text or messages. Whole conversations need no prompt."
    defaults = {
        "adapter": "lora",
        "task.dropout": 0,  # dropout would add noise to the difference from the reference model
        "optimizer.lr": 1e-6,
        "train.batch_size": 8,
        "train.micro_batch_size": "auto",
    }
    adapter_defaults = {"optimizer.lr": 5e-5}

    def read(self, source: Source) -> Iterator[Example]:
        records = source.records(known=names_in(INSTRUCTION, SIDES))
        layout = INSTRUCTION if set(records.columns).intersection(names_in(INSTRUCTION)) else CONVERSATION
        columns = records.match(layout | SIDES | CONTEXT, required=SIDES, setting=None)
        for example in read_examples(source, records, columns, _read_pair):
            yield replace(example, group=json.dumps(example.values["chosen"][:-1]))  # a prompt is held out as a whole

    def encode(self, **values: Any) -> dict[str, Any]:
        item = {}
        for side in SIDES:
            item[side], item[f"{side}_learned"] = self.template.encode(
                values[side], tools=values.get("tools"), last_only=True, max_length=self.context
            )
        return item

    def render(self, item: Item, dataset: Dataset) -> str:
        rejected = self.tokenizer.decode(item["rejected"][item["rejected_learned"]])
        return f"{self.show(item['chosen'], item['chosen_learned'])} rather than {rejected!r}"

    def lengths(self, dataset: Dataset) -> np.ndarray:
        return dataset.lengths("chosen") + dataset.lengths("rejected")

    def collate(self, items: Sequence[Item], dataset: Dataset) -> TokenBatch:
        sequences = [item[side] for side in SIDES for item in items]
        return TokenBatch.pack(sequences, [item[f"{side}_learned"] for side in SIDES for item in items])

    def loss(self, model: Any, batch: TokenBatch, step: Step) -> Losses:
        with step.without_adapter() as reference:
            before = batch.log_likelihoods(reference)
        rewards = self.settings.beta * (batch.log_likelihoods(model) - before)
        chosen, rejected = rewards.chunk(2)
        margin = chosen - rejected  # [pairs]
        return {
            "loss": -F.logsigmoid(margin),
            "margin": Sum(margin.sum(), weight=0),
            "accuracy": Sum((margin > 0).sum(), weight=0),
        }

    @classmethod
    def sample(cls, folder: Path) -> Sample:
        rows = [f"What follows {number}?,{number + 1}!,Next is {number + 1}.\n" for number in range(60)]
        (folder / "pairs.csv").write_text("prompt,chosen,rejected\n" + "".join(rows), encoding="utf-8")
        return Sample(folder / "pairs.csv", SAMPLE_BASE, rows=[{"text": "What follows 7?"}])


def _read_pair(row: Row) -> dict[str, Any]:
    chosen, rejected = _conversation(row, "chosen"), _conversation(row, "rejected")
    if chosen[:-1] != rejected[:-1] or chosen[-1] == rejected[-1]:
        raise UserError("chosen and rejected must differ, and in the last answer alone. Change one.")
    return {"chosen": chosen, "rejected": rejected}


def _conversation(row: Row, side: str) -> Messages:
    """The prompt's messages, then one side's answer."""
    messages = row.answer(side)
    if messages[0]["role"] != "assistant":  # a whole conversation, which repeats the prompt
        return row.with_system(messages)
    return row.conversation() + messages
