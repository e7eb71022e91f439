"""What `chat` and `dpo` share: reading rows, the chat template, the QLoRA preset and prediction."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from graftwork import Example, Problem, Record, Records, Source, UserError, setting
from graftwork_chat.rows import Row
from graftwork_hf import CausalLMTask, ChatTemplate, end_tokens

SAMPLE_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


class ChatModelTask(CausalLMTask):
    class PredictOptions(CausalLMTask.PredictOptions):  # type: ignore[misc,valid-type]
        # Without an upper limit of its own, a server would refuse what chat clients commonly ask for.
        max_new_tokens: int = setting(
            256, "The maximum number of tokens in an answer. The context length also limits it.", ge=1, le=2**24
        )

    presets = {"qlora": {"adapter": "lora", "train.frozen": "nf4", "train.recompute": True}}

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @abstractmethod
    def encode(self, **values: Any) -> dict[str, Any]:
        """Tokenize one example's values, or raise a `UserError` without a place."""

    def prepare(self, examples: Sequence[Example]) -> Iterator[dict[str, Any] | Problem]:
        _ = self.template, self.context  # a wrong base model or setting must not be reported as a bad row
        for example in examples:
            try:
                yield self.encode(**example.values)
            except UserError as error:
                yield Problem(example.place, error.cause)

    def load_model(self) -> Any:
        model = super().load_model()
        token = self.template.end_of_tool_calls()
        if token is not None and token not in end_tokens(model):
            model.generation_config.eos_token_id = [*end_tokens(model), token]
        return model

    def prompt_ids(self, row: Record) -> np.ndarray:
        if not (asked := Row.to_answer(row)).has("messages", "prompt", "input"):
            raise UserError("there is nothing to answer. Fill in the field text, prompt or messages.")
        return self.template.prompt(asked.conversation(), **asked.tools_if_any())

    def show(self, ids: np.ndarray, learned: np.ndarray) -> str:
        return f"{self.tokenizer.decode(ids)!r}, of which it learns {self.tokenizer.decode(ids[learned])!r}"


def read_examples(
    source: Source, records: Records, columns: dict[str, str], values_of: Callable[[Row], dict[str, Any]]
) -> Iterator[Example]:
    """A row for which `values_of` raises a `UserError` is rejected. A row's tools are added to its values."""
    records.report_unused([*columns.values(), "split"])
    for record in records:
        row = Row(record, columns)
        try:
            values = values_of(row) | row.tools_if_any()
        except UserError as error:
            source.reject(record.place, error.cause)
        else:
            yield Example(values, record.place, source.split_named(record.text("split")))
