"""The task `matcha`."""

from __future__ import annotations

import functools
import itertools
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import graftwork
from graftwork import (
    Assets,
    Context,
    Dataset,
    Evaluation,
    Example,
    Exporter,
    Imported,
    Item,
    Output,
    Problem,
    Record,
    Sample,
    Source,
    Step,
    Sum,
    UserError,
)
from graftwork_audio.corpus import FORMATS, read_corpus
from graftwork_audio.demo import VOICES, WORDS, demo_corpus
from graftwork_audio.mels import Mel
from graftwork_audio.pictures import picture
from graftwork_audio.prompts import read_prompt
from graftwork_audio.speakers import Speakers
from graftwork_audio.text import FrontEnd
from graftwork_audio.vocoders import load_vocoder
from graftwork_audio.waves import in_parallel, wav_bytes
from graftwork_matcha import presets
from graftwork_matcha.decoder import Stage
from graftwork_matcha.encoder import EncoderLayer
from graftwork_matcha.model import Batch, Draws, MatchaModel
from graftwork_matcha.onnx_export import OnnxExporter
from graftwork_matcha.settings import MatchaSettings, SynthesisOptions
from graftwork_matcha.synthesis import Sentence, synthesise, to_sentences
from graftwork_matcha.upstream import import_checkpoint

log = logging.getLogger("graftwork")

_PAUSE = 0.2  # seconds between sentences


class Matcha(graftwork.Task):
    """Text to speech by flow matching."""

    Settings = MatchaSettings
    PredictOptions = SynthesisOptions
    settings: MatchaSettings
    defaults = presets.LJSPEECH
    adapter_defaults = presets.ADAPTER
    presets = {"ljspeech": presets.LJSPEECH, "small": presets.SMALL}
    formats = FORMATS
    prepared_by = ()  # the assets say it all
    output = "audio"

    @functools.cached_property
    def mel(self) -> Mel:
        return Mel.load(self.assets)

    @functools.cached_property
    def front_end(self) -> FrontEnd:
        return FrontEnd.load(self.assets)

    @functools.cached_property
    def speakers(self) -> Speakers:
        return Speakers.load(self.assets)

    # Data

    def read(self, source: Source) -> Iterable[Example]:
        return read_corpus(source, self.settings)

    def fit(self, examples: Iterable[Example]) -> None:
        FrontEnd.fit(self.assets, self.settings.front_end, examples)
        Mel.fit(self.assets, self.settings.mel, examples)
        speakers = Speakers.fit(self.assets, examples)
        if "model" not in self.assets:
            self.assets.save("model", {"appends_voices": len(speakers) > 1})

    def prepare(self, examples: Sequence[Example]) -> Iterator[Mapping[str, Any] | Problem]:
        mels = in_parallel(self.mel.of_file, [example.values["audio"] for example in examples])
        for example, mel in zip(examples, mels, strict=True):
            text, seconds = example.values["text"], example.values["seconds"]
            spelling = self.front_end.spell(text)
            try:
                tokens, speaker = self.front_end.encode(spelling), self.speakers.of_example(example)
            except UserError as error:
                yield Problem(example.place, str(error))
                continue
            if len(tokens) > len(mel):
                yield Problem(
                    example.place,
                    f"the text makes {len(tokens)} tokens, but its {seconds:.2f} s of audio only {len(mel)} frames, "
                    "and each token needs one. Check that they belong together, or lower task.mel.hop.",
                )
            else:
                yield {"tokens": np.array(tokens), "mel": mel, "speaker": speaker, "seconds": seconds, "text": text}

    def describe(self, dataset: Dataset) -> Iterable[str]:
        mel = self.mel
        yield from self.speakers.describe(dataset)
        yield (
            f"Mels: {mel.bins} bins of {mel.f_min:g} to {mel.f_max:g} Hz, from audio resampled where it is not at "
            f"{mel.sample_rate} Hz; window {mel.fft}, hop {mel.hop}; mean {mel.mean:.2f}, deviation {mel.std:.2f}"
        )
        yield f"Text: {self.front_end.kind}, {len(self.front_end.symbols)} symbols"

    def render(self, item: Item, dataset: Dataset) -> str:
        speaker = f"{self.speakers.names[item['speaker']]}: " if self.speakers else ""
        spelling = self.front_end.decode(item["tokens"])
        return f"{speaker}{spelling} ({len(item['tokens'])} tokens, {len(item['mel'])} frames)"

    def collate(self, items: Sequence[Item], dataset: Dataset) -> tuple[Batch, Draws]:
        batch = Batch(
            *graftwork.pack([item["tokens"] for item in items]),
            *graftwork.pack([item["mel"] for item in items]),
            torch.tensor([int(item["speaker"]) for item in items]),
        )
        windows, times, noises = [], [], []
        for item in items:
            frames, generator = len(item["mel"]), item.generator()
            size = min(frames, self.settings.out_size or frames)
            place, moment = torch.rand(2, generator=generator).tolist()
            start = int(place * (frames - size + 1))
            windows.append(range(start, start + size))
            times.append(moment)
            noises.append(torch.randn(size, self.mel.bins, generator=generator))
        return batch, Draws(windows, torch.tensor(times), torch.cat(noises))

    # Model

    @classmethod
    def import_base(cls, path: Path, assets: Assets) -> Imported:
        return import_checkpoint(path, assets)

    def build(self) -> MatchaModel:
        appends_voices = self.assets.load("model")["appends_voices"]
        return MatchaModel(
            self.settings, len(self.front_end.symbols), self.mel.bins, len(self.speakers), appends_voices
        )

    @torch.no_grad()
    def load_base(self, model: Any, weights: Mapping[str, Tensor]) -> Mapping[str, int]:
        fresh = super().load_base(model, weights)
        if known := fresh.get("voices.weight"):  # a new speaker starts as the average voice, not as noise
            model.voices.weight[known:] = model.voices.weight[:known].mean(0)
        return fresh

    def blocks(self, model: nn.Module) -> Iterable[nn.Module]:
        return [module for module in model.modules() if isinstance(module, EncoderLayer | Stage)]

    # Learning

    def counts(self, batch: tuple[Batch, Draws]) -> Mapping[str, int]:
        clips, draws = batch
        return {"duration": len(clips.tokens), "prior": draws.noise.numel(), "flow": draws.noise.numel()}

    def loss(self, model: MatchaModel, batch: tuple[Batch, Draws], step: Step) -> Mapping[str, Sum]:
        sums = model.losses(*batch)
        return {name: Sum(total, float(name != "prior" or self.settings.prior_loss)) for name, total in sums.items()}

    def evaluate(self, model: MatchaModel, dataset: Dataset, context: Context) -> Evaluation:
        count = 0 if context.final else min(self.settings.samples, len(dataset))
        items = [dataset[number * len(dataset) // count] for number in range(count)]
        sentences = [Sentence(item["tokens"].tolist(), int(item["speaker"])) for item in items]
        spoken = list(synthesise(model, sentences, SynthesisOptions()))  # in every process: weights may be sharded
        media = {}
        for number, (item, speech) in enumerate(zip(items, spoken, strict=True) if context.is_main else ()):
            limits = float(item["mel"].min()), float(item["mel"].max())
            for name, mel in {"original": item["mel"], "encoder": speech.means, "decoder": speech.mel}.items():
                media[f"{name}-{number}.png"] = picture(mel, f"{name}: {item['text']}", limits=limits)
            path = nn.functional.one_hot(speech.token_of_frame, len(item["tokens"]))
            media[f"alignment-{number}.png"] = picture(path, f"alignment: {item['text']}", rows="token")
            samples = load_vocoder(self.mel)(self.mel.denormalise(speech.mel))
            media[f"said-{number}.wav"] = wav_bytes(samples, self.mel.sample_rate)
        return Evaluation(media=media)

    # Use

    def predict(self, model: MatchaModel, rows: Sequence[Record], options: SynthesisOptions) -> list[Output]:
        vocoder, rate = load_vocoder(self.mel, options), self.mel.sample_rate
        texts = [
            to_sentences(*read_prompt(row, self.speakers, options.speaker), self.front_end, row.place) for row in rows
        ]
        started, outputs = time.perf_counter(), []
        spoken = synthesise(model, list(itertools.chain(*texts)), options)
        pause = torch.zeros(round(_PAUSE * options.length_scale * rate))
        for sentences in texts:
            parts = [vocoder(self.mel.denormalise(next(spoken).mel)).cpu() for _ in sentences]
            samples = torch.cat([piece for part in parts for piece in (pause, part)][1:])
            outputs.append(Output({"seconds": len(samples) / rate}, {".wav": wav_bytes(samples, rate)}))
        if outputs:
            took, seconds = time.perf_counter() - started, sum(output.values["seconds"] for output in outputs)
            log.info("Made %.1f s of speech in %.1f s: real-time factor %.3f", seconds, took, took / seconds)
        return outputs

    def exporters(self) -> Mapping[str, Exporter]:
        return {"onnx": OnnxExporter()}

    @classmethod
    def sample(cls, folder: Path) -> Sample:
        rows = [{"id": f"{word}-{voice}", "text": word, "speaker": voice} for word in WORDS[:2] for voice in VOICES]
        return Sample(demo_corpus(folder), preset="small", settings=presets.DEMO, rows=rows)
