"""The task `speech-lm`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

import graftwork
from graftwork import (
    Assets,
    Base,
    Dataset,
    Example,
    Exporter,
    Imported,
    Item,
    Losses,
    Sample,
    Step,
    Sum,
    UserError,
    setting,
)
from graftwork_audio.demo import VOICES, WORDS, demo_corpus
from graftwork_audio.speakers import Speakers
from graftwork_hf import CausalLMTask, TokenBatch, TransformersExporter, load_config, load_model, load_tokenizer
from graftwork_text2semantic.codes import MOST_CODEBOOKS, fit_codes
from graftwork_text2semantic.foreign import count_tokens
from graftwork_text2semantic.reading import TOKENIZER
from graftwork_text2semantic.settings import SpeakingOptions, SpeakingSettings
from graftwork_text2semantic.speaking import Request, SpeakingTask, Speech, demo_rows
from graftwork_text2semantic.speech_lm.generation import generate
from graftwork_text2semantic.speech_lm.inworld import CONFIG, import_inworld
from graftwork_text2semantic.speech_lm.vocabulary import CODE, Vocabulary, speech_tokens
from graftwork_text2semantic.starting_rows import project

_SPREAD = 0.5
"""Of the new rows around the old ones' mean, as a share of theirs: told apart, but with modest first logits."""


class SpeechLMSettings(SpeakingSettings):
    prompt: Literal["plain", "inworld"] = setting(
        "plain",
        "plain: speaker and text between control tokens. inworld: its instruction, with a row's voice_description.",
        architecture=True,
    )
    kmeans_codebooks: int | None = setting(
        None,
        "Stands in for task.codebooks with the kmeans codec alone; others keep their own.",
        ge=1,
        le=MOST_CODEBOOKS,
    )
    max_length: int | None = setting(None, "The context, in tokens. null: the model's.", ge=4)
    dropout: float | None = setting(None, "Replaces every dropout rate of the model. null: its own.", ge=0, lt=1)


class SpeechLMOptions(SpeakingOptions):
    voice_description: str | None = setting(None, "With Inworld's prompt: the voice, for rows that describe none.")
    # A pretrained model's logits are further apart, so the same factor takes more from them.
    repetition_penalty: float = setting(1.1, "Above 1, a codebook's last 16 codes become less likely.", ge=0.1, le=10)


class SpeechLM(SpeakingTask, CausalLMTask):
    Settings, PredictOptions = SpeechLMSettings, SpeechLMOptions
    settings: SpeechLMSettings
    prepared_by = ("prompt", "takes", "max_length")
    defaults = {
        "optimizer.lr": 1e-4,
        "optimizer.betas": [0.9, 0.95],
        "optimizer.weight_decay": 0.1,
        "schedule": "cosine",
        "schedule.warmup": 0.05,
        "train.batch_size": 8,
        "train.micro_batch_size": "auto",
        "train.epochs": 3,
    }
    adapter_defaults = {"optimizer.lr": 1e-3}
    presets = {
        # One small codebook keeps sequences short enough for a CPU; a constant rate suits a run that the clock ends.
        "small": {
            "task.kmeans_codebooks": 1,
            "task.takes": 8,
            "task.samples": 2,
            "schedule": "constant",
            "schedule.warmup": 10,
            "train.average": 0.95,
            "train.evaluate_every": 50,
        }
    }

    @property
    def describes_voices(self) -> bool:
        # A run that was fitted without the asset "voices" has learned its speakers' names as descriptions.
        return self.settings.prompt == "inworld" and ("voices" in self.assets or "speakers" not in self.assets)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.codebooks, self.settings.prompt)

    def load_config(self) -> Any:
        return load_config(self.base or Base(str(self.assets.folder / CONFIG)), dropout=self.settings.dropout)

    # Data

    def fit(self, examples: Iterable[Example]) -> None:
        self.fit_language(examples)
        _ = self.context  # a wrong base or setting is told before the codec is fitted
        if self.describes_voices:
            self.assets.save("voices", {"described": True})
        Speakers.fit(self.assets, examples)
        if self.base is None or self.tokenizer is not None:  # an imported model's or an earlier run's, and complete
            fit_codes(self.assets, self.settings, examples, kmeans_codebooks=self.settings.kmeans_codebooks)
            return
        tokenizer = load_tokenizer(self.base)
        had = count_tokens(tokenizer, CODE)
        codebooks = fit_codes(self.assets, self.settings, examples, had > 0, self.settings.kmeans_codebooks)
        if had not in (0, codebooks.count * codebooks.size):
            raise UserError(
                f"--base {self.base.name}: it has {had:,} speech tokens, but these codes are {codebooks.count} × "
                f"{codebooks.size:,}. Use the codec that it has learned."
            )
        known = tokenizer.get_vocab()
        new = [token for token in speech_tokens(codebooks) if token not in known]
        tokenizer.add_tokens(new)
        tokenizer.save_pretrained(self.assets.folder / TOKENIZER)
        self.assets.save("vocabulary", {"first_new": min(tokenizer.convert_tokens_to_ids(new), default=None)})

    def prompt(self, text: str, speaker: str) -> np.ndarray:
        return self.vocabulary.prompt(text, speaker)

    def room(self, prompt: np.ndarray) -> int:
        return (self.context - len(prompt) - 1) // self.codebooks.count

    def lengths(self, dataset: Dataset) -> np.ndarray:
        return np.asarray(dataset.lengths("prompt") + dataset.lengths("codes") * self.codebooks.count)

    # Model

    @classmethod
    def import_base(cls, path: Path, assets: Assets) -> Imported | None:
        return import_inworld(path, assets)

    def load_model(self) -> Any:
        from transformers import AutoModelForCausalLM, GenerationConfig

        if self.base is not None:
            model = load_model(AutoModelForCausalLM, self.base, self.settings.dropout)
        else:  # imported: the weights follow, from the run's assets
            model = AutoModelForCausalLM.from_config(self.load_config(), dtype=torch.float32).eval()
        self._grow(model)
        # The base's own would end on a text token, and sample as for text.
        model.generation_config = GenerationConfig(eos_token_id=self.vocabulary.end, pad_token_id=self.vocabulary.end)
        return model

    @torch.no_grad()
    def _grow(self, model: Any) -> None:
        """A vocabulary may be padded beyond its tokenizer. New tokens then take those rows, and none is removed."""
        needed, had = max(self.tokenizer.get_vocab().values()) + 1, len(model.get_input_embeddings().weight)
        if needed > had:
            model.resize_token_embeddings(needed, mean_resizing=False)
        sizes = [len(layer.weight) if layer else 0 for layer in self._vocabulary_layers(model)]
        if sizes != [max(needed, had)] * 2:
            raise UserError(
                f"--base: its embedding has {sizes[0]:,} rows and its head {sizes[1]:,}, where both need "
                f"{max(needed, had):,}. This kind of model cannot be given new tokens; use another."
            )
        first = self.assets.load("vocabulary")["first_new"] if self.base else None
        self._first_new = first = min(had, sizes[0] if first is None else first)
        if first == sizes[0] or model.device.type == "meta":
            return
        vectors = self.codec.vectors() if self.codec else None
        code_rows = torch.as_tensor(self.vocabulary.code_ids) - first
        for _, values in self._vocabulary_parameters(model):
            old, new = values[:first], values[first:]
            noise = torch.randn_like(new) if new.ndim == 2 else torch.zeros_like(new)
            if vectors is not None and new.ndim == 2 and code_rows.min() >= 0:
                noise[code_rows] = torch.stack([project(book, new.shape[1]) for book in vectors])
            new.copy_(noise.mul_(_SPREAD * old.std(0)).add_(old.mean(0)))

    @staticmethod
    def _vocabulary_layers(model: Any) -> list[Any]:
        return [model.get_input_embeddings(), model.get_output_embeddings()]

    def _vocabulary_parameters(self, model: Any) -> list[tuple[str, Tensor]]:
        own = {parameter for layer in self._vocabulary_layers(model) for parameter in layer.parameters(recurse=False)}
        return [(name, parameter) for name, parameter in model.named_parameters() if parameter in own]

    def fresh(self, model: Any) -> Mapping[str, int]:
        return {name: self._first_new for name, p in self._vocabulary_parameters(model) if self._first_new < len(p)}

    # Learning

    def collate(self, items: Sequence[Item], dataset: Dataset) -> TokenBatch:
        """The labels are the speech part: from `<|speech_start|>` to `<|speech_end|>`, both included."""
        sequences, spoken = [], []
        for item in items:
            sequences.append(self.vocabulary.sequence(item["prompt"], self.take(item, item.generator()), ended=True))
            spoken.append(np.arange(len(sequences[-1])) >= len(item["prompt"]) - 1)
        return TokenBatch.pack(sequences, spoken)

    def counts(self, batch: TokenBatch) -> Mapping[str, int]:
        return {"loss": len(batch.labels)}

    def loss(self, model: Any, batch: TokenBatch, step: Step) -> Losses:
        return {"loss": Sum(batch.loss(model))}

    # Use

    def generate(self, model: Any, requests: list[Request], options: Any) -> list[Speech]:
        return generate(model, self.vocabulary, requests, options, self.context)

    def exporters(self) -> Mapping[str, Exporter]:
        text = "<|text_prompt_start|>One, two.<|text_prompt_end|><|speech_start|><|s_1|><|s_0|><|speech_end|>"
        return {"transformers": TransformersExporter(text)}

    @classmethod
    def sample(cls, folder: Path) -> Sample:
        settings: dict[str, Any] = {"task.codebook_size": 64, "train.steps": 100, "train.batch_size": 4}
        with suppress(UserError):  # without the plugin, all weights train
            graftwork.component("adapter", "lora")
            settings["adapter"] = "lora"
        rows = demo_rows(WORDS[:4], list(VOICES))
        return Sample(demo_corpus(folder), "HuggingFaceTB/SmolLM2-135M-Instruct", "small", settings, rows)
