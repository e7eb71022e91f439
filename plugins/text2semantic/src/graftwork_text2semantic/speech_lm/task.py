"""The task `speech-lm`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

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
from graftwork_audio.codecs.base import codec_kind
from graftwork_audio.demo import WORDS, demo_corpus
from graftwork_audio.phonemes import punctuated_phonemes
from graftwork_hf import (
    CausalLMTask,
    TokenBatch,
    TransformersExporter,
    end_tokens,
    load_config,
    load_model,
    load_tokenizer,
)
from graftwork_text2semantic.checkpoints import count_tokens
from graftwork_text2semantic.codes import MOST_CODEBOOKS, Codebooks, fit_codes
from graftwork_text2semantic.initial_embeddings import project
from graftwork_text2semantic.pace import frames_to_hide
from graftwork_text2semantic.prompts import PLAIN, Prompt
from graftwork_text2semantic.settings import SpeakingOptions, SpeakingSettings
from graftwork_text2semantic.speaking import Request, SpeakingTask, Speech, demo_rows
from graftwork_text2semantic.speech_lm.generation import generate
from graftwork_text2semantic.speech_lm.interleaved import generate_interleaved
from graftwork_text2semantic.speech_lm.inworld import CONFIG, import_inworld
from graftwork_text2semantic.speech_lm.recognising import AUTO, named_prompt, prompt_for
from graftwork_text2semantic.speech_lm.vocabulary import Vocabulary, speech_tokens
from graftwork_text2semantic.texts import TOKENIZER

_SPREAD = 0.5
"""The standard deviation of new rows, relative to that of the old ones. It keeps the first logits small."""


class SpeechLMSettings(CausalLMTask.Settings, SpeakingSettings):  # type: ignore[misc,valid-type]
    prompt: str = setting(
        AUTO,
        "The layout of the tokens: a name from `graftwork list prompts`, or a YAML file that describes one. "
        "auto chooses the one whose tokens the base model has, or else plain.",
        architecture=True,
    )
    kmeans_codebooks: int | None = setting(
        None,
        "The default of task.codebooks for the two kmeans codecs. Other codecs keep their own default.",
        ge=1,
        le=MOST_CODEBOOKS,
    )


class SpeechLMOptions(SpeakingOptions):
    voice_description: str | None = setting(
        None, "With Inworld's prompt, the description of the voice for rows that have none."
    )
    # A pretrained model's logits are further apart, so the same penalty has a stronger effect.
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
        # One small codebook keeps sequences short enough for a CPU; a constant learning rate suits a time limit.
        "small": {
            "task.kmeans_codebooks": 1,
            "task.align": True,
            "task.takes": None,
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
        return self.layout.voice == "description" and ("voices" in self.assets or "speakers" not in self.assets)

    @property
    def names_speakers(self) -> bool:
        return self.layout.with_voice is not None

    @property
    def default_sampling(self) -> Mapping[str, Any]:
        return {**super().default_sampling, **self.layout.model_dump()["sampling"]}

    @functools.cached_property
    def layout(self) -> Prompt:
        """Until `fit` has looked at the base model, `auto` is the plain one."""
        if "prompt" in self.assets:
            return Prompt(**self.assets.load("prompt"))
        return PLAIN if self.settings.prompt == AUTO else named_prompt(self.settings.prompt)

    @functools.cached_property
    def _base_tokenizer(self) -> Any:
        assert self.base is not None
        return load_tokenizer(self.base)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.codebooks, self.layout, self.unit_symbols)

    def load_config(self) -> Any:
        return load_config(self.base or Base(str(self.assets.folder / CONFIG)), dropout=self.settings.dropout)

    # Data

    def fit(self, examples: Iterable[Example]) -> None:
        _ = self.context  # a wrong base model or setting is reported before the codec is fitted
        if self.base is not None and self.tokenizer is None:  # neither an earlier run nor an imported model
            self.layout = prompt_for(self.settings.prompt, self._base_tokenizer, self.base.name)
            self.assets.save("prompt", self.layout.model_dump(mode="json"))
        if self.layout.codec and self.settings.front_end:
            raise UserError("task.front_end: this base model has its own way to read text. Leave the setting out.")
        if self.settings.teacher and not self.names_speakers:
            raise UserError("task.teacher: this model's prompt has no speaker, so the voices would mix. Leave it out.")
        if self.describes_voices:
            self.assets.save("voices", {"described": True})
        super().fit(examples)

    def fit_model(self, examples: Iterable[Example]) -> None:
        layout, is_new = self.layout, self.tokenizer is None
        tokenizer = self._base_tokenizer if is_new else self.tokenizer
        if layout.codec:
            codebooks = self._fit_released_codes(examples)
        else:
            existing = count_tokens(tokenizer, layout.code) if is_new else 0
            codebooks = fit_codes(self.assets, self.settings, examples, existing > 0, self.settings.kmeans_codebooks)
            if self.base and existing not in (0, codebooks.count * codebooks.size):
                raise UserError(
                    f"--base {self.base.name}: it has {existing:,} speech tokens, but these codes are "
                    f"{codebooks.count} × {codebooks.size:,}. Use the codec that it has learned."
                )
        known = tokenizer.get_vocab()
        new = [token for token in speech_tokens(layout, codebooks, self.unit_symbols) if token not in known]
        if not layout.codec:
            tokenizer.add_tokens(new)
        tokenizer.save_pretrained(self.assets.folder / TOKENIZER)
        self.tokenizer = tokenizer
        if is_new:
            first_new = None if layout.codec else min(tokenizer.convert_tokens_to_ids(new), default=None)
            self.assets.save("vocabulary", {"first_new": first_new})

    def _fit_released_codes(self, examples: Iterable[Example]) -> Codebooks:
        layout = self.layout
        assert layout.codec and layout.codebooks and layout.codebook_size
        Codebooks(layout.codebooks, layout.codebook_size).save(self.assets)
        if self.settings.codec and codec_kind(self.settings.codec) != codec_kind(layout.codec):
            raise UserError(
                f"task.codec={self.settings.codec}: the base model has learned the codes of {layout.codec}. "
                "Leave it out, or give a folder with that codec's weights."
            )
        return fit_codes(self.assets, self.settings, examples, base_knows_codes=True, default_codec=layout.codec)

    def in_words(self, text: str, language: str | None = None) -> str:
        if self.layout.text == "espeak":
            return punctuated_phonemes(text, language or self.language or "en-us")
        return super().in_words(text, language) if self.layout.text == "words" else text

    def prompt(self, text: str, speaker: str) -> np.ndarray:
        return self.vocabulary.prompt(text, speaker)

    def room(self, prompt: np.ndarray, units: np.ndarray) -> int:
        return (self.context - len(prompt) - len(units) - len(self.vocabulary.closing)) // self.codebooks.count

    def lengths(self, dataset: Dataset) -> np.ndarray:
        units = dataset.lengths("units") if self.settings.is_aligned else 0
        return dataset.lengths("prompt") + units + dataset.lengths("codes") * self.codebooks.count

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
        end = self.vocabulary.end
        if self.layout.codec:
            model.generation_config.eos_token_id = list(dict.fromkeys([*end_tokens(model), end]))
        else:  # the base model's configuration would stop at a text token, and has sampling options for text
            model.generation_config = GenerationConfig(eos_token_id=end, pad_token_id=end)
        return model

    @torch.no_grad()
    def _grow(self, model: Any) -> None:
        """Add rows for the new tokens. If the embedding is larger than the tokenizer, its spare rows are used first."""
        needed, existing = max(self.tokenizer.get_vocab().values()) + 1, len(model.get_input_embeddings().weight)
        if needed > existing:
            model.resize_token_embeddings(needed, mean_resizing=False)
        sizes = [len(layer.weight) if layer else 0 for layer in self._vocabulary_layers(model)]
        if sizes != [max(needed, existing)] * 2:
            raise UserError(
                f"--base: its embedding has {sizes[0]:,} rows and its head {sizes[1]:,}, where both need "
                f"{max(needed, existing):,}. This kind of model cannot be given new tokens; use another."
            )
        first = self.assets.load("vocabulary")["first_new"] if self.base else None
        self._first_new = first = min(existing, sizes[0] if first is None else first)
        if first == sizes[0] or model.device.type == "meta":
            return
        codec_embeddings = self.codec.vectors() if self.codec else None
        self.unload_codec()
        code_rows = torch.as_tensor(self.vocabulary.code_ids) - first
        for _, values in self._vocabulary_parameters(model):
            old, new = values[:first], values[first:]
            if new.ndim == 1:  # the head's bias
                new.copy_(old.mean(0))
                continue
            noise = torch.randn_like(new)
            if codec_embeddings is not None and code_rows.min() >= 0:
                noise[code_rows] = torch.stack([project(book, new.shape[1]) for book in codec_embeddings])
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
        inputs, labels, learned = zip(*map(self._lay_out, items), strict=True)
        ids, _ = graftwork.pack([sequence[:-1] for sequence in inputs])
        return replace(TokenBatch.pack(labels, learned), ids=ids)

    def _lay_out(self, item: Item) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens as the model reads them, the tokens as it predicts them, and which of those it learns."""
        generator = item.generator()
        take = self.take(item, generator)
        if self.settings.is_aligned:
            is_hidden = frames_to_hide(len(take.codes), generator)
            inputs, labels = (np.append(take.prompt, part) for part in self.vocabulary.interleaved(take, is_hidden))
            first_learned = len(take.prompt) + 1  # the first unit is given
        else:
            inputs = labels = self.vocabulary.sequence(take.prompt, take.codes, ended=True)
            first_learned = 0 if self.layout.learns_prompt else len(take.prompt) - 1  # the start of speech
        return inputs, labels, np.arange(len(labels)) >= first_learned

    def counts(self, batch: TokenBatch) -> Mapping[str, int]:
        return {"loss": len(batch.labels)}

    def loss(self, model: Any, batch: TokenBatch, step: Step) -> Losses:
        return {"loss": Sum(batch.loss(model))}

    # Use

    def generate(self, model: Any, requests: list[Request], options: Any) -> list[Speech]:
        if self.settings.is_aligned:
            paces = self.paces(requests, options)
            return generate_interleaved(model, self.vocabulary, requests, paces, options, self.context)
        return generate(model, self.vocabulary, requests, options, self.context)

    def exporters(self) -> Mapping[str, Exporter]:
        speech = self.layout.code_token(1) + self.layout.code_token(0)
        text = self.layout.template.replace("{text}", "One, two.").replace("{speech}", speech)
        return {"transformers": TransformersExporter(text)}

    @classmethod
    def sample(cls, folder: Path) -> Sample:
        settings: dict[str, Any] = {"task.codebook_size": 64, "train.steps": 100, "train.batch_size": 4}
        with suppress(UserError):  # without the plugin, all weights train
            graftwork.component("adapter", "lora")
            settings["adapter"] = "lora"
        rows = demo_rows(WORDS[:4])
        return Sample(demo_corpus(folder), "HuggingFaceTB/SmolLM2-135M-Instruct", "small", settings, rows)
