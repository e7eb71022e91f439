"""The task `matcha`."""

from __future__ import annotations

import functools
import itertools
import logging
import os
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
    Base,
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
    to_device,
)
from graftwork_audio.corpus import FORMATS, read_corpus
from graftwork_audio.demo import VOICES, WORDS, demo_corpus
from graftwork_audio.judging import Judge, spread_over
from graftwork_audio.mels import Mel
from graftwork_audio.pictures import picture
from graftwork_audio.prompts import (
    join_sentences,
    read_pause,
    read_prompt,
    sentence_rows,
    warn_of_other_language,
)
from graftwork_audio.speakers import Speakers
from graftwork_audio.substitutes import with_known_symbols
from graftwork_audio.teacher import Teacher, or_teacher, warn_of_little_speech
from graftwork_audio.text import FrontEnd
from graftwork_audio.vocoders import describe_fit
from graftwork_audio.waves import in_parallel, load_audio, wav_bytes
from graftwork_matcha import presets
from graftwork_matcha.decoder import Stage
from graftwork_matcha.encoder import EncoderLayer
from graftwork_matcha.features import features_of, teacher_items
from graftwork_matcha.model import Batch, Draws, MatchaModel
from graftwork_matcha.refiner import RefinerLayer
from graftwork_matcha.settings import EvaluateOptions, MatchaSettings, SynthesisOptions
from graftwork_matcha.synthesis import Sentence, speak, synthesise, to_sentences, vocoder_for
from graftwork_matcha.upstream import import_checkpoint

log = logging.getLogger("graftwork")


class Matcha(graftwork.Task):
    """Text to speech by flow matching."""

    Settings = MatchaSettings
    PredictOptions = SynthesisOptions
    EvaluateOptions = EvaluateOptions
    settings: MatchaSettings
    defaults = presets.LJSPEECH
    adapter_defaults = presets.ADAPTER
    presets = {"ljspeech": presets.LJSPEECH, "small": presets.SMALL}
    formats = FORMATS
    prepared_by = ("pitch",)  # everything else that matters is in the assets
    output = "audio"
    checks_monitor = True  # `Judge.check` does

    def __init__(self, settings: MatchaSettings, assets: Assets, base: Base | None) -> None:
        super().__init__(settings, assets, base)
        self.monitor = settings.monitor
        self._judge = Judge(settings)

    @functools.cached_property
    def mel(self) -> Mel:
        return Mel.load(self.assets)

    @functools.cached_property
    def front_end(self) -> FrontEnd:
        return FrontEnd.load(self.assets)

    @functools.cached_property
    def speakers(self) -> Speakers:
        return Speakers.load(self.assets)

    @functools.cached_property
    def _teacher(self) -> Teacher:
        return Teacher(self.settings, self._language)

    @functools.cached_property
    def _teacher_items(self) -> list[dict[str, Any]]:
        return teacher_items(self._teacher, self.front_end, self.mel, self.settings.pitch)

    @property
    def _language(self) -> str | None:
        """A phoneme model that stores no language, such as an original checkpoint, speaks American English."""
        return self.front_end.language or ("en-us" if self.front_end.kind == "phonemes" else None)

    # Data

    def read(self, source: Source) -> Iterable[Example]:
        return self._judge.noting_recordings(read_corpus(source, self.settings), source)

    def fit(self, examples: Iterable[Example]) -> None:
        self.front_end = FrontEnd.fit(self.assets, self.settings.front_end, examples, self.settings.language)
        has_teacher = bool(self.settings.teacher)
        if has_teacher:
            self.front_end = self.front_end.extended(self._teacher.texts)
            self.front_end.store(self.assets)
        Mel.fit(self.assets, self.settings.mel, examples)
        speakers = Speakers.fit(self.assets, examples)
        layout = self.assets.load("model") if "model" in self.assets else {}
        if not (layout or has_teacher):
            warn_of_little_speech(examples)
        layout.setdefault("appends_voices", len(speakers) > 1 or has_teacher)
        if has_teacher:
            layout["has_teacher"] = True
        self.assets.save("model", layout)

    def prepare(self, examples: Sequence[Example]) -> Iterator[Mapping[str, Any] | Problem]:
        analyse = functools.partial(features_of, mel=self.mel, with_pitch=self.settings.pitch)
        analysed = in_parallel(analyse, [example.values["audio"] for example in examples])
        for example, features in zip(examples, analysed, strict=True):
            mel = features["mel"]
            text, seconds = example.values["text"], example.values["seconds"]
            spelling = self.front_end.spell(text)
            try:
                if self.front_end.unknown(spelling):  # outside the training data
                    spelling, warning = with_known_symbols(spelling, self.front_end.symbols[1:])
                    if warning:
                        log.warning("%s: %s.", example.place, warning)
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
                about = {"speaker": speaker, "seconds": seconds, "text": text, "audio": example.values["audio"]}
                yield {"tokens": np.array(tokens), **features, **about}

    def validate(self, dataset: Dataset, batch_size: int) -> None:
        self._judge.check(self._language)
        if self.settings.teacher:
            log.info("%s", self._teacher.describe())
            log.info("The teacher gives %s clips.", f"{len(self._teacher_items):,}")

    def describe(self, dataset: Dataset) -> Iterable[str]:
        mel = self.mel
        yield from self.speakers.describe(dataset)
        yield (
            f"Mels: {mel.bins} bins of {mel.f_min:g} to {mel.f_max:g} Hz, from audio resampled where it is not at "
            f"{mel.sample_rate} Hz; window {mel.fft}, hop {mel.hop}; mean {mel.mean:.2f}, deviation {mel.std:.2f}"
        )
        yield from describe_fit(mel)
        language = f" of {self.front_end.language}" if self.front_end.language else ""
        yield f"Text: {self.front_end.kind}{language}, {len(self.front_end.symbols)} symbols"

    def render(self, item: Item, dataset: Dataset) -> str:
        speaker = f"{self.speakers.names[item['speaker']]}: " if self.speakers else ""
        spelling = self.front_end.decode(item["tokens"])
        return f"{speaker}{spelling} ({len(item['tokens'])} tokens, {len(item['mel'])} frames)"

    def collate(self, items: Sequence[Item], dataset: Dataset) -> tuple[Batch, Draws]:
        teacher_clips = self._teacher_items if self.settings.teacher and items[0].step else []
        clips = [or_teacher(item, teacher_clips, self.settings) for item in items]
        batch = Batch(
            *graftwork.pack([clip["tokens"] for clip in clips]),
            *graftwork.pack([clip["mel"] for clip in clips]),
            torch.tensor([int(clip["speaker"]) for clip in clips]),
            graftwork.pack([clip["pitch"] for clip in clips])[0] if self.settings.pitch else None,
        )
        windows, times, noises = [], [], []
        for item, clip in zip(items, clips, strict=True):
            frames, generator = len(clip["mel"]), item.generator()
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
        layout = self.assets.load("model")
        return MatchaModel(self.settings, len(self.front_end.symbols), self.mel, len(self.speakers), **layout)

    @torch.no_grad()
    def load_base(self, model: Any, weights: Mapping[str, Tensor]) -> Mapping[str, int]:
        new_rows = super().load_base(model, weights)
        if known := new_rows.get("voices.weight"):  # a new speaker starts as the average voice, not as noise
            model.voices.weight[known:] = model.voices.weight[:known].mean(0)
        return new_rows

    def blocks(self, model: nn.Module) -> Iterable[nn.Module]:
        return [module for module in model.modules() if isinstance(module, EncoderLayer | RefinerLayer | Stage)]

    # Learning

    def counts(self, batch: tuple[Batch, Draws]) -> Mapping[str, int]:
        clips, draws = batch
        counts = {"duration": len(clips.tokens), "prior": draws.noise.numel(), "flow": draws.noise.numel()}
        if self.settings.refiner_layers or self.settings.pitch:
            counts["refined"] = clips.mels.numel()
        if self.settings.pitch:
            counts["pitch"] = counts["voicing"] = len(clips.mels)
            counts["prior"] = clips.mels.numel()
            counts["contrast"] = len(clips.speakers) * self.mel.bins
        return counts

    def loss(self, model: MatchaModel, batch: tuple[Batch, Draws], step: Step) -> Mapping[str, Sum]:
        sums = model.losses(*batch)
        return {name: Sum(total, float(name != "prior" or self.settings.prior_loss)) for name, total in sums.items()}

    def evaluate(self, model: MatchaModel, dataset: Dataset, context: Context) -> Evaluation:
        def say(items: list[Item]) -> Iterator[np.ndarray]:
            return speak(model, [_as_sentence(item) for item in items], self.mel, context.options)

        is_phonetic = self.front_end.kind == "ipa"
        scored = self._judge.evaluate(dataset, context, say, self.mel.sample_rate, self._language, is_phonetic)
        return Evaluation(scored.metrics, {**scored.media, **self._samples(model, dataset, context)})

    def _samples(self, model: MatchaModel, dataset: Dataset, context: Context) -> dict[str, bytes]:
        items = spread_over(dataset, 0 if context.final else self.settings.samples)
        # Every process runs the model, because its weights may be sharded.
        spoken = list(synthesise(model, [_as_sentence(item) for item in items], SynthesisOptions()))
        aligned = [model.align(to_device(self.collate([item], dataset)[0], context.device))[1] for item in items]
        if not context.is_main:
            return {}
        media = {}
        rate = self.mel.sample_rate
        vocoder = vocoder_for(model, self.mel, SynthesisOptions())
        for number, (item, speech, durations) in enumerate(zip(items, spoken, aligned, strict=True)):
            limits = float(item["mel"].min()), float(item["mel"].max())
            for name, mel in {"original": item["mel"], "encoder": speech.means, "decoder": speech.mel}.items():
                media[f"{name}-{number}.png"] = picture(mel, name, limits=limits)
            path = nn.functional.one_hot(torch.repeat_interleave(durations.cpu()))
            media[f"alignment-{number}.png"] = picture(path, "alignment with the recording", rows="token")
            media[f"text-{number}.txt"] = item["text"].encode(errors="replace")
            media[f"said-{number}.wav"] = wav_bytes(
                vocoder.with_pitch(self.mel.denormalise(speech.mel), speech.pitch), rate
            )
            if os.path.isfile(item["audio"]):
                media[f"original-{number}.wav"] = wav_bytes(load_audio(item["audio"], rate), rate)
        return media

    # Use

    def predict(self, model: MatchaModel, rows: Sequence[Record], options: SynthesisOptions) -> list[Output]:
        vocoder_for(model, self.mel, options)  # loaded first, so that a server without its weights does not start
        texts = [self._sentences(row, options) for row in rows]
        pauses = [read_pause(row) for row in rows]
        started = time.perf_counter()
        rate = self.mel.sample_rate
        outputs = []
        spoken = speak(model, list(itertools.chain(*texts)), self.mel, options)
        for sentences, pause in zip(texts, pauses, strict=True):
            parts = itertools.islice(spoken, len(sentences))
            samples = join_sentences(parts, rate, pause, [sentence.pause for sentence in sentences])
            outputs.append(Output({"seconds": len(samples) / rate}, {".wav": wav_bytes(samples, rate)}))
        if outputs:
            took = time.perf_counter() - started
            seconds = sum(output.values["seconds"] for output in outputs)
            log.info("Made %.1f s of speech in %.1f s: real-time factor %.3f", seconds, took, took / seconds)
        return outputs

    def split_row(self, row: Record, options: SynthesisOptions) -> list[dict[str, Any]]:
        texts: list[str] = []
        pauses: list[float] = []
        for sentence in self._sentences(row, options):
            if sentence.text:
                texts.append(sentence.text)
                pauses.append(0.0)
            pauses[-1] = sentence.pause
        return sentence_rows(row, texts, pauses)

    def _sentences(self, row: Record, options: SynthesisOptions) -> list[Sentence]:
        _, speaker = read_prompt(row, self.speakers, options.speaker)
        sentences = to_sentences(row, speaker, self.front_end, options)
        if self._language and self.front_end.kind != "ipa":
            warn_of_other_language(row, self._language)
        return sentences

    def exporters(self) -> Mapping[str, Exporter]:
        from graftwork_matcha.export import mel_graph, voices

        return {"onnx": mel_graph.Onnx(), "piper": voices.Piper(), "sherpa-onnx": voices.Sherpa()}

    @classmethod
    def sample(cls, folder: Path) -> Sample:
        rows = [{"id": f"{word}-{voice}", "text": word, "speaker": voice} for word in WORDS[:2] for voice in VOICES]
        return Sample(demo_corpus(folder), preset="small", settings=presets.DEMO, rows=rows)


def _as_sentence(item: Item) -> Sentence:
    return Sentence(item["tokens"].tolist(), int(item["speaker"]))
