"""What `chat` and `dpo` share: the chat template, the QLoRA preset and prediction."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from graftwork import Record, UserError, setting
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
