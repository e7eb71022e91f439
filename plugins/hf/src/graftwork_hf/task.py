"""What every task on a causal language model has in common."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
from torch import nn

import graftwork
from graftwork import Dataset, Exporter, Output, Record, UserError, setting
from graftwork_hf.activations import save_fewer_activations
from graftwork_hf.causal import attach_packed
from graftwork_hf.chat import ChatTemplate
from graftwork_hf.export import TransformersExporter
from graftwork_hf.generation import end_tokens, generate
from graftwork_hf.liger import check_liger, use_liger
from graftwork_hf.llama import join_projections
from graftwork_hf.loading import load_config, load_model, load_tokenizer, pin_revision, stated_context
from graftwork_hf.sampling import SamplingOptions

_CONTEXT_IF_UNSTATED = 2048


class CausalLMSettings(graftwork.Settings):
    max_length: int | None = setting(
        None, "The maximum length of a sequence, in tokens. By default it is the model's context length.", ge=4
    )
    dropout: float | None = setting(
        None, "Overrides every dropout probability in the model. By default they are unchanged.", ge=0, lt=1
    )
    liger: bool = setting(False, "Train with Liger's fused kernels, on a GPU. Needs `graftwork install liger`.")


class TextOptions(SamplingOptions):
    max_new_tokens: int = setting(256, "The maximum number of tokens to generate for a row.", ge=1)
    batch_size: int = setting(16, "How many rows are generated at once. Lower it to save memory.", ge=1, le=1024)


class CausalLMTask(graftwork.Task):
    """Loads the base model, generates text and exports. A subclass reads the data and defines the loss."""

    Settings: ClassVar[type[graftwork.Settings]] = CausalLMSettings
    PredictOptions: ClassVar[type[graftwork.Settings]] = TextOptions
    needs_base = True

    @functools.cached_property
    def tokenizer(self) -> Any:
        assert self.base is not None
        return load_tokenizer(self.base)

    @functools.cached_property
    def context(self) -> int:
        """The maximum number of tokens in a sequence."""
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        if type(config := self.load_config()) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise UserError(f"--base: a {config.model_type} model is not a causal language model. Try Llama.")
        longest = stated_context(config)
        if longest and (self.settings.max_length or 0) > longest:
            raise UserError(f"task.max_length: the model's context is {longest:,} tokens. Lower it, or leave it out.")
        return self.settings.max_length or longest or _CONTEXT_IF_UNSTATED

    @classmethod
    def pin_base(cls, name: str) -> str:
        return pin_revision(name)

    def load_config(self) -> Any:
        assert self.base is not None
        return load_config(self.base, dropout=self.settings.dropout)

    def load_model(self) -> Any:
        """Load the transformers model in eval mode. To change it, such as to add tokens, override this, not `build`."""
        from transformers import AutoModelForCausalLM

        assert self.base is not None
        model = load_model(AutoModelForCausalLM, self.base, self.settings.dropout)
        # A model that is not instruction-tuned may have a chat template, yet not stop at the end of a turn.
        learned_ends = [self.tokenizer.eos_token_id]
        with suppress(UserError):  # no template
            learned_ends.append(ChatTemplate(self.tokenizer).end_of_turn())
        if missing := {token for token in learned_ends if token is not None} - set(end_tokens(model)):
            model.generation_config.eos_token_id = [*end_tokens(model), *sorted(missing)]
        return model

    def build(self) -> nn.Module:
        model: nn.Module = self.load_model()
        attach_packed(model)
        if self._uses_liger:
            use_liger(model)
        else:
            save_fewer_activations(model)
        return model

    def validate(self, dataset: Dataset, batch_size: int) -> None:
        super().validate(dataset, batch_size)
        if self._uses_liger:
            check_liger(self.load_config(), self.device)

    @property
    def _uses_liger(self) -> bool:
        return bool(getattr(self.settings, "liger", False))  # a subclass may have settings of its own

    def adapter_targets(self, model: nn.Module) -> Sequence[str]:
        from transformers.pytorch_utils import Conv1D

        inner = {module for block in self.blocks(model) for module in block.modules()}
        return [name for name, layer in model.named_modules() if layer in inner and type(layer) in (nn.Linear, Conv1D)]

    def speed_up_predict(self, model: Any) -> None:
        join_projections(model)

    def prompt_ids(self, row: Record) -> Sequence[int] | np.ndarray:
        """The tokens that `predict` continues, by default those of the field `text`. It may raise a `UserError`."""
        if not (text := row.text("text")):
            raise UserError("there is no text to continue. Fill in the field text.")
        return list(self.tokenizer.encode(text, verbose=False))

    def predict(self, model: Any, rows: Sequence[Record], options: Any) -> Iterator[Output]:
        prompts = [self._checked_prompt(row) for row in rows]  # every row is checked before any is answered
        ends = end_tokens(model)
        for start in range(0, len(rows), options.batch_size):
            batch = prompts[start : start + options.batch_size]
            for tokens in generate(model, batch, options.max_new_tokens, options, context=self.context):
                stopped = tokens[-1] in ends
                text = self.tokenizer.decode(tokens[:-1] if stopped else tokens, skip_special_tokens=True)
                yield Output({"text": text, "stopped": stopped})

    def _checked_prompt(self, row: Record) -> Sequence[int] | np.ndarray:
        try:
            prompt = self.prompt_ids(row)
        except UserError as error:
            raise UserError(error.cause.removeprefix(f"{row.place}: "), place=row.place) from error
        if len(prompt) >= self.context:
            cause = f"the prompt's {len(prompt):,} tokens leave no room in the context of {self.context:,}. Shorten it."
            raise UserError(cause, place=row.place)
        return prompt

    def exporters(self) -> Mapping[str, Exporter]:
        return {"transformers": TransformersExporter()}
