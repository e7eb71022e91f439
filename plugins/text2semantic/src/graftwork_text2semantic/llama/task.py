"""The task `text2semantic`."""

from __future__ import annotations

import functools
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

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
from graftwork_audio.demo import VOICES, WORDS, demo_corpus
from graftwork_audio.speakers import Speakers
from graftwork_audio.substitutes import with_known_symbols
from graftwork_hf import cross_entropy, load_tokenizer, pin_revision
from graftwork_text2semantic.codes import fit_codes
from graftwork_text2semantic.llama.blocks import Block, Shape
from graftwork_text2semantic.llama.columns import FishLayout, Layout
from graftwork_text2semantic.llama.fish import import_fish
from graftwork_text2semantic.llama.generation import generate
from graftwork_text2semantic.llama.model import NO_CODE, CodebookLlama
from graftwork_text2semantic.llama.settings import DEFAULTS, PRESETS, LlamaOptions, LlamaSettings
from graftwork_text2semantic.reading import NO_SPEAKER, TOKENIZER
from graftwork_text2semantic.speaking import Request, SpeakingTask, Speech, demo_rows

_TOP = 5
_GUIDANCE = 2.0


@dataclass
class Batch:
    columns: Tensor  # [N, 1 + K]
    packing: Packing
    speakers: Tensor  # [B]
    labels: Tensor  # [N, 1 + K]
    spoken: Tensor  # [M]: the columns whose label is speech
    tokens: int  # what the token loss is a mean over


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

    def fit(self, examples: Iterable[Example]) -> None:
        if self.settings.prompt == "fish" and "fish" not in self.assets:
            raise UserError("task.prompt=fish: that is for a fish-speech --base, which sets it. Leave it out.")
        self.fit_language(examples)
        if (name := self.settings.tokenizer) and not (self.assets.folder / TOKENIZER).exists():
            try:
                tokenizer = load_tokenizer(Base(name, None if os.path.isdir(name) else pin_revision(name)))
            except UserError as error:
                raise UserError(error.cause, place=f"task.tokenizer={name}") from error
            tokenizer.save_pretrained(self.assets.folder / TOKENIZER)
        fit_codes(self.assets, self.settings, examples)
        Speakers.fit(self.assets, examples)
        seen = set(self.assets.load("characters")["seen"] if "characters" in self.assets else " ")
        for example in examples:
            seen.update(_tidy(self.in_words(example.values["text"])))
        self.assets.save("characters", {"seen": "".join(sorted(seen))})

    def prompt(self, text: str, speaker: str) -> np.ndarray:
        return self.layout.prompt(_tidy(text), speaker)

    def room(self, prompt: np.ndarray) -> int:
        return self.settings.max_length - len(prompt) - 1

    def speakable(self, text: str) -> tuple[str, str]:
        """Bytes can spell any character, but the model has learned nothing of those that it never read."""
        if self.tokenizer is not None:
            return text, ""
        seen = set(self.assets.load("characters")["seen"])
        cased = (next((form for form in (c, c.swapcase()) if form in seen), c) for c in _tidy(text))
        # A mark that the corpus never used has no sound to lose.
        return with_known_symbols("".join(c for c in cased if c in seen or c not in '.,;:!?…"“”'), seen)

    def lengths(self, dataset: Dataset) -> np.ndarray:
        return np.asarray(dataset.lengths("prompt") + dataset.lengths("codes"))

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
            feed_forward=settings.feed_forward or -(-(8 * settings.width // 3) // 256) * 256,
            rope_base=settings.rope_base,
            norm_eps=settings.norm_eps,
            dropout=settings.dropout,
            rounded_rope=settings.prompt == "fish",
        )
        speakers = len(self.speakers) if settings.prompt == "plain" else 0
        model = CodebookLlama(
            shape, settings.layers, settings.fast_layers, layout.size, layout.rows, self.codebooks.size, speakers
        )
        if self.codec and (vectors := self.codec.vectors()) is not None:
            model.start_from(vectors, None if layout.code_ids is None else torch.as_tensor(layout.code_ids))
        return model

    def blocks(self, model: nn.Module) -> Iterator[nn.Module]:
        return (module for module in model.modules() if isinstance(module, Block))

    def adapter_targets(self, model: nn.Module) -> Sequence[str]:
        layers = (name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Embedding))
        return [name for name in layers if name != "speakers"]

    # Learning

    def collate(self, items: Sequence[Item], dataset: Dataset) -> Batch:
        inputs, labels, spoken, speakers = zip(*map(self._lay_out, items), strict=True)
        frames = sum(len(item["codes"]) + 1 for item in items)  # and the end
        read = sum(len(item["prompt"]) - 1 for item in items) if self._learns_prompt else 0
        rows = torch.from_numpy(np.concatenate(spoken).nonzero()[0])
        return Batch(*pack(inputs), torch.tensor(speakers), pack(labels)[0], rows, frames + read)

    def counts(self, batch: Batch) -> Mapping[str, int]:
        codes = len(batch.spoken) * self.layout.rows
        if not codes:
            return {"token": batch.tokens, "top_5_accuracy": len(batch.spoken)}
        return {"token": batch.tokens, "codebook": codes, "top_5_accuracy": codes}

    def loss(self, model: CodebookLlama, batch: Batch, step: Step) -> Losses:
        states, labels, spoken = model(batch.columns, batch.speakers, batch.packing), batch.labels, batch.spoken
        frames, wanted = states[spoken], labels[spoken]
        read = (states, labels[:, 0]) if self._learns_prompt else (frames, wanted[:, 0])
        token, hits = cross_entropy(model.output, *read, 0 if model.codebooks else _TOP)
        if not model.codebooks:
            return {"token": Sum(token), "top_5_accuracy": Sum(hits, 0)}
        heads = zip(model.codebook_outputs, model.codebook_states(frames, wanted[:, 1:-1]).unbind(1), strict=True)
        results = [cross_entropy(head, own, wanted[:, row], _TOP) for row, (head, own) in enumerate(heads, start=1)]
        codebook, hits = (torch.stack(parts).sum() for parts in zip(*results, strict=True))
        return {"token": Sum(token), "codebook": Sum(codebook), "top_5_accuracy": Sum(hits, 0)}

    @property
    def _learns_prompt(self) -> bool:
        return self.settings.prompt == "fish" and self.layout.rows > 0

    def _lay_out(self, item: Item) -> tuple[Any, Any, Any, int]:
        """Input columns, label columns, which labels are speech, and the speaker's row."""
        settings, prompt, speaker = self.settings, item["prompt"], int(item["speaker"])
        generator = item.generator()
        codes = self.take(item, generator)
        draws = torch.rand(2 + len(codes), generator=generator).numpy()
        if not (item.step and settings.dropout):
            draws[:] = 1
        prompt = self.layout.without_text if draws[0] < settings.prompt_dropout else prompt
        speaker = NO_SPEAKER if draws[1] < settings.prompt_dropout else speaker
        columns = self.layout.columns(prompt, codes, ended=True)
        inputs, hidden = columns[:-1].copy(), len(prompt) + (draws[2:] < settings.frame_dropout).nonzero()[0]
        inputs[hidden, 0], inputs[hidden, 1:] = self.layout.frame, NO_CODE
        return inputs, columns[1:], np.arange(1, len(columns)) >= len(prompt), speaker + 1

    # Use

    def generate(self, model: Any, requests: list[Request], options: Any) -> list[Speech]:
        can_guide = self.settings.dropout and self.settings.prompt_dropout and self.settings.prompt == "plain"
        guidance = (_GUIDANCE if can_guide else 1.0) if options.guidance is None else options.guidance
        return generate(model, self.layout, [replace(r, speaker=r.speaker + 1) for r in requests], options, guidance)

    @classmethod
    def sample(cls, folder: Path) -> Sample:
        settings = {"task.codebook_size": 64, "train.steps": 400, "train.batch_size": 8, "train.evaluate_every": 100}
        return Sample(demo_corpus(folder), preset="small", settings=settings, rows=demo_rows(WORDS, list(VOICES)))


def _tidy(text: str) -> str:
    """One spelling for what looks the same."""
    return " ".join(unicodedata.normalize("NFC", text).split())
