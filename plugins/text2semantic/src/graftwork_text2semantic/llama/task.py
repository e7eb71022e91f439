"""The task `text2semantic`."""

from __future__ import annotations

import functools
import math
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from graftwork import (
    Assets,
    Base,
    Dataset,
    Example,
    Imported,
    Item,
    Losses,
    Packing,
    Sample,
    Step,
    Sum,
    UserError,
    pack,
)
from graftwork_audio.demo import WORDS, demo_corpus
from graftwork_audio.substitutes import with_known_symbols
from graftwork_hf import cross_entropy, load_tokenizer, pin_revision
from graftwork_text2semantic.codes import fit_codes
from graftwork_text2semantic.llama.aligned import TOKENS, aligned_columns, generate_aligned
from graftwork_text2semantic.llama.blocks import Block, Shape
from graftwork_text2semantic.llama.columns import FishLayout, Layout
from graftwork_text2semantic.llama.decoding import join_projections
from graftwork_text2semantic.llama.fish import import_fish
from graftwork_text2semantic.llama.generation import generate
from graftwork_text2semantic.llama.model import NO_CODE, NO_UNIT, CodebookLlama
from graftwork_text2semantic.llama.settings import ALIGNED, DEFAULTS, PRESETS, LlamaOptions, LlamaSettings
from graftwork_text2semantic.pace import frames_to_hide
from graftwork_text2semantic.reading import NO_SPEAKER
from graftwork_text2semantic.speaking import Request, SpeakingTask, Speech, demo_rows
from graftwork_text2semantic.teaching import TEACHER, has_had_teacher
from graftwork_text2semantic.texts import TOKENIZER

_TOP = 5
_GUIDANCE = 2.0


@dataclass
class Batch:
    columns: Tensor  # [N, 1 + K]
    packing: Packing
    speakers: Tensor  # [B]
    labels: Tensor  # [N, 1 + K]
    spoken: Tensor  # [M]: the columns whose label is speech
    units: Tensor  # [U, symbols of a unit]; this and the next two only in the aligned layout
    unit_packing: Packing
    places: Tensor  # [N]: each column's row among the units


class _Columns(NamedTuple):
    """One example."""

    inputs: np.ndarray
    labels: np.ndarray
    is_spoken: np.ndarray
    speaker: int
    units: np.ndarray
    places: np.ndarray


class Text2Semantic(SpeakingTask):
    Settings, PredictOptions = LlamaSettings, LlamaOptions
    settings: LlamaSettings
    defaults, presets = DEFAULTS, PRESETS
    adapter_defaults = {"optimizer.lr": 1e-3}
    prepared_by = ("codebooks", "prompt", "takes", "max_length")

    @functools.cached_property
    def layout(self) -> Layout:
        flat = self.settings.codebooks == 0
        if self.settings.prompt == "fish":
            return FishLayout(self.tokenizer, self.codebooks, flat, self.assets.load("fish")["tokens"])
        return Layout(self.tokenizer, self.codebooks, flat)

    # Data

    def defaults_for(self, examples: Iterable[Example]) -> Mapping[str, Any]:
        return ALIGNED if self.settings.is_aligned else {}

    def fit_model(self, examples: Iterable[Example]) -> None:
        if self.settings.prompt == "fish" and "fish" not in self.assets:
            raise UserError("task.prompt=fish: that is for a fish-speech --base, which sets it. Leave it out.")
        if (name := self.settings.tokenizer) and not (self.assets.folder / TOKENIZER).exists():
            try:
                tokenizer = load_tokenizer(Base(name, None if os.path.isdir(name) else pin_revision(name)))
            except UserError as error:
                raise UserError(error.cause, place=f"task.tokenizer={name}") from error
            tokenizer.save_pretrained(self.assets.folder / TOKENIZER)
        fit_codes(self.assets, self.settings, examples)
        seen = set(self.assets.load("characters")["seen"] if "characters" in self.assets else " ")
        for example in examples:
            seen.update(_normalise(self.in_words(example.values["text"])))
        self.assets.save("characters", {"seen": "".join(sorted(seen))})

    def prompt(self, text: str, speaker: str) -> np.ndarray:
        return self.layout.without_text if self.settings.is_aligned else self.layout.prompt(_normalise(text), speaker)

    def room(self, prompt: np.ndarray, units: np.ndarray) -> int:
        return self.settings.max_length - len(prompt) - 1

    def speakable(self, text: str) -> tuple[str, str]:
        """Bytes can spell any character, but the model knows only those that were in its corpus."""
        if self.tokenizer is not None:
            return text, ""
        seen = set(self.assets.load("characters")["seen"])
        cased = (next((form for form in (c, c.swapcase()) if form in seen), c) for c in _normalise(text))
        # Punctuation that the corpus never used is dropped without a warning, because it has no sound.
        return with_known_symbols("".join(c for c in cased if c in seen or c not in '.,;:!?…"“”'), seen)

    def lengths(self, dataset: Dataset) -> np.ndarray:
        return dataset.lengths("prompt") + dataset.lengths("codes")

    # Model

    @classmethod
    def import_base(cls, path: Path, assets: Assets) -> Imported:
        return import_fish(path, assets)

    def build(self) -> nn.Module:
        settings, layout = self.settings, self.layout
        shape = Shape(
            width=settings.width,
            heads=settings.heads,
            kv_heads=settings.kv_heads or settings.heads,
            feed_forward=settings.feed_forward or math.ceil(8 * settings.width // 3 / 256) * 256,
            rope_base=settings.rope_base,
            norm_eps=settings.norm_eps,
            dropout=settings.dropout,
            rounded_rope=settings.prompt == "fish",
        )
        speakers = len(self.speakers) if settings.prompt == "plain" else 0
        model = CodebookLlama(
            shape,
            settings.layers,
            settings.fast_layers,
            tokens=TOKENS if settings.is_aligned else layout.size,
            codebooks=layout.rows,
            codes=self.codebooks.size,
            speakers=speakers,
            symbols=self.unit_symbols,
            has_teacher=has_had_teacher(self.assets),
        )
        if self.codec and (embeddings := self.codec.vectors()) is not None:
            model.initialise_from_codec(
                embeddings, None if layout.code_ids is None else torch.as_tensor(layout.code_ids)
            )
        return model

    def blocks(self, model: nn.Module) -> Iterator[nn.Module]:
        return (module for module in model.modules() if isinstance(module, Block))

    def adapter_targets(self, model: nn.Module) -> Sequence[str]:
        layers = (name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Embedding))
        # These two tables grow with new speakers and symbols, so they are not adapted.
        return [name for name in layers if name not in ("speakers", "text.symbols")]

    # Learning

    def collate(self, items: Sequence[Item], dataset: Dataset) -> Batch:
        inputs, labels, is_spoken, speakers, units, places = zip(*map(self._lay_out, items), strict=True)
        spoken = torch.from_numpy(np.concatenate(is_spoken).nonzero()[0])
        columns, packing = pack(inputs)
        all_units, unit_packing = pack(units)
        firsts = unit_packing.offsets[:-1].tolist()
        rows = [np.where(own == NO_UNIT, NO_UNIT, first + own) for first, own in zip(firsts, places, strict=True)]
        return Batch(
            columns=columns,
            packing=packing,
            speakers=torch.tensor(speakers),
            labels=pack(labels)[0],
            spoken=spoken,
            units=all_units,
            unit_packing=unit_packing,
            places=pack(rows)[0],
        )

    def counts(self, batch: Batch) -> Mapping[str, int]:
        frames = len(batch.spoken)
        tokens = len(batch.columns) if self._learns_prompt else frames
        if codes := frames * self.layout.rows:
            return {"token": tokens, "codebook": codes, "top_5_accuracy": codes}
        return {"token": tokens, "top_5_accuracy": frames}

    def loss(self, model: CodebookLlama, batch: Batch, step: Step) -> Losses:
        text = model.encode_text(batch.units, batch.unit_packing)[batch.places] if model.text else None
        states = model(batch.columns, batch.speakers, batch.packing, text=text)
        frames, frame_labels = states[batch.spoken], batch.labels[batch.spoken]
        token_states, labels = (states, batch.labels) if self._learns_prompt else (frames, frame_labels)
        token, hits = cross_entropy(model.output, token_states, labels[:, 0], 0 if model.codebooks else _TOP)
        if not model.codebooks:
            return {"token": Sum(token), "top_5_accuracy": Sum(hits, 0)}
        heads = zip(model.codebook_outputs, model.codebook_states(frames, frame_labels[:, 1:-1]).unbind(1), strict=True)
        results = [
            cross_entropy(head, own, frame_labels[:, row], _TOP) for row, (head, own) in enumerate(heads, start=1)
        ]
        codebook, hits = (torch.stack(parts).sum() for parts in zip(*results, strict=True))
        return {"token": Sum(token), "codebook": Sum(codebook), "top_5_accuracy": Sum(hits, 0)}

    @property
    def _learns_prompt(self) -> bool:
        return self.settings.prompt == "fish" and self.layout.rows > 0

    def _lay_out(self, item: Item) -> _Columns:
        settings, generator = self.settings, item.generator()
        prompt, speaker, codes, units, places = self.take(item, generator)
        draws = torch.rand(2 + len(codes), generator=generator).numpy()
        if not (item.step and settings.dropout):
            draws[:] = 1
        hides_text, hides_speaker = draws[:2] < settings.prompt_dropout
        if hides_speaker and speaker != TEACHER:
            speaker = NO_SPEAKER

        if settings.is_aligned:
            inputs, labels = aligned_columns(places, len(units), codes)
            inputs[frames_to_hide(len(codes), generator), 1:] = NO_CODE
            places = np.full_like(places, NO_UNIT) if hides_text else places
            return _Columns(inputs, labels, np.ones(len(codes), bool), speaker + 1, units, places)

        prompt = self.layout.without_text if hides_text else prompt
        columns = self.layout.columns(prompt, codes, ended=True)
        inputs = columns[:-1].copy()
        hidden = len(prompt) + (draws[2:] < settings.frame_dropout).nonzero()[0]
        inputs[hidden, 0], inputs[hidden, 1:] = self.layout.frame, NO_CODE
        return _Columns(inputs, columns[1:], np.arange(1, len(columns)) >= len(prompt), speaker + 1, units, places)

    # Use

    def speed_up_predict(self, model: Any) -> None:
        join_projections(model.slow)

    def generate(self, model: Any, requests: list[Request], options: Any) -> list[Speech]:
        can_guide = self.settings.dropout and self.settings.prompt_dropout and self.settings.prompt == "plain"
        guidance = (_GUIDANCE if can_guide else 1.0) if options.guidance is None else options.guidance
        requests = [replace(request, speaker=request.speaker + 1) for request in requests]
        if self.settings.is_aligned:
            return generate_aligned(model, requests, self.paces(requests, options), options, guidance)
        return generate(model, self.layout, requests, options, guidance)

    @classmethod
    def sample(cls, folder: Path) -> Sample:
        settings = {
            "task.front_end": "characters",
            "task.codebook_size": 64,
            "train.steps": 400,
            "train.evaluate_every": 100,
        }
        return Sample(demo_corpus(folder), preset="small", settings=settings, rows=demo_rows(WORDS))


def _normalise(text: str) -> str:
    """Texts that look the same get the same bytes."""
    return " ".join(unicodedata.normalize("NFC", text).split())
