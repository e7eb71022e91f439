"""The task `speech-lm`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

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
from graftwork_hf import Packed, load_config, load_model, load_tokenizer, pin_revision
from graftwork_text2semantic.codes import fit_codes
from graftwork_text2semantic.cross_entropy import cross_entropy
from graftwork_text2semantic.foreign import count_tokens
from graftwork_text2semantic.speaking import (
    TOKENIZER,
    Request,
    SpeakingOptions,
    SpeakingSettings,
    SpeakingTask,
    Speech,
    demo_rows,
)
from graftwork_text2semantic.speech_lm import head
from graftwork_text2semantic.speech_lm.export import TransformersExporter
from graftwork_text2semantic.speech_lm.generation import generate
from graftwork_text2semantic.speech_lm.inworld import CONFIG, import_inworld
from graftwork_text2semantic.speech_lm.vocabulary import CODE, Vocabulary, speech_tokens
from graftwork_text2semantic.starting_rows import project

_CONTEXT_IF_UNSTATED = 2048
_SPREAD = 0.5
"""Of the new rows around the old ones' mean, as a share of theirs: told apart, but with modest first logits."""


class SpeechLMSettings(SpeakingSettings):
    prompt: Literal["plain", "inworld"] = setting(
        "plain",
        "plain: speaker and text between control tokens. inworld: its instruction, with a row's voice_description.",
        architecture=True,
    )
    max_length: int | None = setting(None, "The context, in tokens. null: the model's.", ge=4)
    dropout: float | None = setting(None, "Replaces every dropout rate of the model. null: its own.", ge=0, lt=1)


class SpeechLMOptions(SpeakingOptions):
    voice_description: str | None = setting(None, "With Inworld's prompt: the voice, for rows that describe none.")
    # A pretrained model's logits are further apart, so the same factor takes more from them.
    repetition_penalty: float = setting(1.1, "Above 1, a codebook's last 16 codes become less likely.", ge=0.1, le=10)


@dataclass
class Batch:
    ids: Tensor  # [N]
    packing: graftwork.Packing
    spoken: Tensor  # [M]: the rows that have a label
    labels: Tensor  # [M]


class SpeechLM(SpeakingTask):
    Settings, PredictOptions = SpeechLMSettings, SpeechLMOptions
    settings: SpeechLMSettings
    needs_base = True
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
            "task.codebooks": 1,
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

    @functools.cached_property
    def context(self) -> int:
        config = self._config().get_text_config()
        stated = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        longest = next((value for value in stated if isinstance(value, int) and value > 0), None)
        if longest and (self.settings.max_length or 0) > longest:
            raise UserError(f"task.max_length: the model's context is {longest:,} tokens. Lower it, or leave it out.")
        return self.settings.max_length or longest or _CONTEXT_IF_UNSTATED

    def _config(self) -> Any:
        return load_config(self.base or Base(str(self.assets.folder / CONFIG)), dropout=self.settings.dropout)

    # Data

    def fit(self, examples: Iterable[Example]) -> None:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        if type(config := self._config()) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise UserError(f"--base: a {config.model_type} model is no causal language model. Give one like Llama.")
        _ = self.context  # a wrong setting is told before the codec is fitted
        if self.describes_voices:
            self.assets.save("voices", {"described": True})
        Speakers.fit(self.assets, examples)
        if self.base is None or self.tokenizer is not None:  # an imported model's or an earlier run's, and complete
            fit_codes(self.assets, self.settings, examples)
            return
        tokenizer = load_tokenizer(self.base)
        had = count_tokens(tokenizer, CODE)
        codebooks = fit_codes(self.assets, self.settings, examples, known_base=had > 0)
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
    def pin_base(cls, name: str) -> str:
        return pin_revision(name)

    @classmethod
    def import_base(cls, path: Path, assets: Assets) -> Imported | None:
        return import_inworld(path, assets)

    def build(self) -> nn.Module:
        from transformers import AutoModelForCausalLM, GenerationConfig

        if self.base is not None:
            model = load_model(AutoModelForCausalLM, self.base, self.settings.dropout)
        else:  # imported: the weights follow, from the run's assets
            model = AutoModelForCausalLM.from_config(self._config(), dtype=torch.float32).eval()
        self._grow(model)
        # The base's own would end on a text token, and lay its sampling over ours.
        model.generation_config = GenerationConfig(eos_token_id=self.vocabulary.end, pad_token_id=self.vocabulary.end)
        model.packed = Packed(model.base_model)
        if model.device.type != "meta":  # there, only its size is asked
            self._require_causal_head(model)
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

    @torch.no_grad()
    def _require_causal_head(self, model: Any) -> None:
        """The loss applies the head itself, so that must be all that lies between the backbone and the logits."""
        ids = torch.tensor([[self.vocabulary.start, *self.vocabulary.code_ids[0, :2].tolist()]], device=model.device)
        expected = model(input_ids=ids, use_cache=False).logits[0, :2]
        ours = head.logits(model, model.packed(*graftwork.pack([ids[0, :2]])))
        if not (ours - expected).abs().max() <= 1e-3 * expected.abs().max():
            raise UserError(
                f"--base: this {model.config.model_type} model looks ahead, or has more than a linear head. "
                "Give a causal language model such as Llama, Qwen, Gemma or GPT-2."
            )

    def fresh(self, model: Any) -> Mapping[str, int]:
        return {name: self._first_new for name, p in self._vocabulary_parameters(model) if self._first_new < len(p)}

    def adapter_targets(self, model: Any) -> Sequence[str]:
        from transformers.pytorch_utils import Conv1D

        inner = {module for block in self.blocks(model) for module in block.modules()}
        return [name for name, layer in model.named_modules() if layer in inner and type(layer) in (nn.Linear, Conv1D)]

    # Learning

    def collate(self, items: Sequence[Item], dataset: Dataset) -> Batch:
        """The labels are the speech part: from `<|speech_start|>` to `<|speech_end|>`, both included."""
        sequences, spoken = [], []
        for item in items:
            sequences.append(self.vocabulary.sequence(item["prompt"], self.take(item, item.generator()), ended=True))
            spoken.append(np.arange(1, len(sequences[-1])) >= len(item["prompt"]) - 1)
        rows = np.concatenate(spoken).nonzero()[0]
        labels = np.concatenate([sequence[1:] for sequence in sequences])[rows]
        ids, packing = graftwork.pack([sequence[:-1] for sequence in sequences])
        return Batch(ids, packing, torch.from_numpy(rows), torch.from_numpy(labels))

    def counts(self, batch: Batch) -> Mapping[str, int]:
        return {"loss": len(batch.labels)}

    def loss(self, model: Any, batch: Batch, step: Step) -> Losses:
        total, _ = cross_entropy(
            functools.partial(head.logits, model),
            model.get_output_embeddings().parameters(),
            model.packed(batch.ids, batch.packing)[batch.spoken],
            batch.labels,
            model.config.get_text_config().vocab_size,
        )
        return {"loss": Sum(total)}

    # Use

    def generate(self, model: Any, requests: list[Request], options: Any) -> list[Speech]:
        return generate(model, self.vocabulary, requests, options, self.context)

    def exporters(self) -> Mapping[str, Exporter]:
        return {"transformers": TransformersExporter()}

    @classmethod
    def sample(cls, folder: Path) -> Sample:
        settings: dict[str, Any] = {"task.codebook_size": 64, "train.steps": 100, "train.batch_size": 4}
        with suppress(UserError):  # without the plugin, all weights train
            graftwork.component("adapter", "lora")
            settings["adapter"] = "lora"
        rows = demo_rows(WORDS[:4], list(VOICES))
        return Sample(demo_corpus(folder), "HuggingFaceTB/SmolLM2-135M-Instruct", "small", settings, rows)
