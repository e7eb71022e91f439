"""What both tasks share: from a corpus to prompts and codes, and from rows to sound."""

from __future__ import annotations

import functools
import itertools
import json
import logging
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import graftwork
from graftwork import (
    Assets,
    Base,
    Context,
    Dataset,
    Evaluation,
    Example,
    Item,
    Output,
    Problem,
    Record,
    UserError,
    setting,
)
from graftwork_audio.codecs.base import Codec, CodecRequest, load_codec, make_codec, stored_codec
from graftwork_audio.corpus import FORMATS, read_corpus
from graftwork_audio.judging import Judge, JudgeOptions, VoiceSettings, spread_over
from graftwork_audio.languages import Language, fitting_language
from graftwork_audio.mels import Mel, MelSettings
from graftwork_audio.prompts import (
    join_sentences,
    located,
    read_pause,
    read_prompt,
    sentence_rows,
    split_sentences,
    warn_of_other_language,
)
from graftwork_audio.speakers import Speakers
from graftwork_audio.spoken import spoken_form
from graftwork_audio.vocoders import VocoderOptions, describe_fit
from graftwork_audio.waves import load_audio, wav_bytes
from graftwork_hf import load_tokenizer
from graftwork_text2semantic.codes import MOST_CODEBOOKS, Codebooks, encode_takes, ready_codes, unigram_entropy
from graftwork_text2semantic.sampling import SamplingOptions

log = logging.getLogger("graftwork")

TOKENIZER = "tokenizer"
"""The asset folder of a run's tokenizer."""
NO_SPEAKER = -1

_FASTEST_SPEECH = 80
"""Characters a second, several times what anyone can say."""
_FRAMES_FOR_ENTROPY = 2_000_000


class SpeakingSettings(VoiceSettings):
    codec: str | None = setting(
        None, "A name from `graftwork list codecs`, a hub name or a folder. null: kmeans, or none for ready codes."
    )
    codebooks: int | None = setting(
        None, "Codes in a frame. null: as the data or the codec has them.", architecture=True, ge=1, le=MOST_CODEBOOKS
    )
    codebook_size: int | None = setting(
        None, "Codes in a codebook. null: the codec's; ready codes without one need it.", ge=2, le=2**20
    )
    mel: MelSettings = setting(MelSettings(), "The spectrogram that the kmeans codec quantises.", architecture=True)
    takes: int = setting(
        1, "Encodings of each clip, a fraction of a frame apart, to train on in turn. Helps little data.", ge=1, le=64
    )
    samples: int = setting(4, "Validation texts that each evaluation speaks into RUN/media.", ge=0)


class SpeakingOptions(SamplingOptions, VocoderOptions):
    speaker: str | None = setting(None, "For rows that name none.")
    language: Language | None = setting(None, "Whose words numbers are read in. null: the run's.")
    reference: Path | None = setting(None, "A clip whose voice to go on in, or a .npy file of its codes.")
    reference_text: str | None = setting(None, "What the reference says.")
    max_frames: int | None = setting(None, "Stop a sentence here, with a warning. null: where the context ends.", ge=1)
    codec: str | None = setting(None, "For a run that was trained on ready codes: the codec that makes them sound.")
    batch_size: int = setting(16, "Sentences generated at once. Bounds memory.", ge=1, le=1024)


@dataclass(frozen=True)
class Request:
    prompt: np.ndarray
    speaker: int
    """A row of the speaker table, or `NO_SPEAKER`."""
    reference: np.ndarray
    """[frames, codebooks] to go on from; usually none."""
    limit: int
    """The most frames to add."""


@dataclass(frozen=True)
class Speech:
    codes: np.ndarray
    """[frames, codebooks], without the reference."""
    stopped: bool
    """Whether the model ended it, not the limit."""


def text_ids(tokenizer: Any, text: str, reserved: Sequence[int] | np.ndarray = ()) -> list[int]:
    """A text's tokens. One that the tokenizer cannot spell, or would take for a command, is a `UserError`."""
    if text.encode(errors="replace").decode() != text:
        raise UserError("the text holds bytes that are no characters. Save it as UTF-8.")
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    for token in np.array(ids, np.int64)[np.isin(ids, reserved) | np.isin(ids, tokenizer.all_special_ids)].tolist():
        if (name := tokenizer.convert_ids_to_tokens(token)) in text:
            raise UserError(f'the text holds "{name}", which is one of the model\'s own tokens. Remove it.')
        unknown = (c for c in text if token in tokenizer.encode(c, add_special_tokens=False))
        raise UserError(f'the tokenizer does not know "{next(unknown, text[:40])}". Spell it another way.')
    return ids


class SpeakingTask(graftwork.Task):
    formats = f"{FORMATS}\nA record may have codes instead of audio: a list, a list per codebook, or a .npy path."
    output = "audio"
    checks_monitor = True  # `Judge.check` does
    file_fields = ("reference",)
    PredictOptions = SpeakingOptions
    EvaluateOptions = JudgeOptions

    def __init__(self, settings: Any, assets: Assets, base: Base | None) -> None:
        super().__init__(settings, assets, base)
        self.monitor, self._judge = settings.monitor, Judge(settings)

    @abstractmethod
    def prompt(self, text: str, speaker: str) -> np.ndarray:
        """The tokens before the speech, or a `UserError` without a place. `speaker` is a name or a description."""

    @abstractmethod
    def room(self, prompt: np.ndarray) -> int:
        """The frames that fit in the context between `prompt` and the end token."""

    @abstractmethod
    def generate(self, model: Any, requests: list[Request], options: Any) -> list[Speech]:
        """One batch."""

    def speakable(self, text: str) -> tuple[str, str]:
        """A text to predict as the model should read it, and a warning or "". Else a `UserError` without a place."""
        return text, ""

    def fit_language(self, examples: Iterable[Example]) -> None:
        """For the start of `fit`."""
        inherited = self.language
        vars(self)["language"] = fitting_language(examples, self.settings.language, inherited)
        self.assets.save("language", {"code": self.language})

    @functools.cached_property
    def language(self) -> str | None:
        return self.assets.load("language")["code"] if "language" in self.assets else None

    def in_words(self, text: str, language: str | None = None) -> str:
        language = language or self.language
        return spoken_form(text, language) if language else text

    @property
    def describes_voices(self) -> bool:
        """Whether prompts take each row's `voice_description`, in place of a speaker's name."""
        return False

    @functools.cached_property
    def codebooks(self) -> Codebooks:
        return Codebooks.load(self.assets)

    @functools.cached_property
    def speakers(self) -> Speakers:
        return Speakers.load(self.assets)

    @functools.cached_property
    def codec(self) -> Codec | None:
        return load_codec(self.assets).to(self.device) if stored_codec(self.assets) else None

    @functools.cached_property
    def tokenizer(self) -> Any:
        folder = self.assets.folder / TOKENIZER
        return load_tokenizer(Base(str(folder))) if folder.is_dir() else None

    # Data

    def read(self, source: graftwork.Source) -> Iterator[Example]:
        count = None if self.settings.codebooks is None else max(1, self.settings.codebooks)
        # Nothing says which codec made the codes beside a clip. A run that has a codec encodes the clip itself.
        prefer_codes = self.settings.codec is None and stored_codec(self.assets) is None
        examples = read_corpus(
            source, self.settings, codes=True, prefer_codes=prefer_codes, descriptions=self.describes_voices
        )
        for example in self._judge.noting_recordings(examples, source):
            values = dict(example.values)
            try:
                if "codes" in values:
                    values["codebooks"] = ready_codes(values["codes"], count, self.settings.codebook_size).shape[1]
                elif len(values["text"]) > _FASTEST_SPEECH * values["seconds"]:
                    raise UserError(
                        f"the text's {len(values['text']):,} characters cannot be said in the clip's "
                        f"{values['seconds']:.2f} seconds. Check that they belong together."
                    )
            except UserError as error:
                source.reject(example.place, str(error))
            else:
                yield replace(example, values=values)

    def prepare(self, examples: Sequence[Example]) -> Iterator[Mapping[str, Any] | Problem]:
        for example in examples:
            values = example.values
            # A fault of the codec is no fault of the row.
            codes = self._encode(values["audio"]) if "audio" in values and self.codec else None
            try:
                yield self._item(example, codes)
            except UserError as error:
                yield Problem(example.place, str(error))

    def _encode(self, path: str) -> np.ndarray:
        assert self.codec is not None
        return encode_takes(self.codec, load_audio(path, self.codec.sample_rate), self.settings.takes)

    def _item(self, example: Example, codes: np.ndarray | None) -> dict[str, Any]:
        values = example.values
        if "codes" in values:
            codes = ready_codes(values["codes"], self.codebooks.count, self.codebooks.size)
            codes = codes[:, None].repeat(self.settings.takes, 1)
        if codes is None:
            raise UserError("the row has audio, but the run has no codec. Give its codes, or train with task.codec.")
        if not len(codes):
            raise UserError("the clip is shorter than one of the codec's frames. Remove it.")
        speaker = self.speakers.of_example(example)
        prompt = self.prompt(self.in_words(values["text"]), values.get("voice_description") or self._name(speaker))
        if len(codes) > self.room(prompt):
            raise UserError(
                f"too long for the context: its {len(prompt):,} prompt tokens leave room for "
                f"{max(0, self.room(prompt)):,} frames, and it has {len(codes):,}. "
                "Cut the clip into sentences, or raise task.max_length."
            )
        seconds = len(codes) * self.codec.hop / self.codec.sample_rate if self.codec else 0.0
        small = codes.astype(np.min_scalar_type(self.codebooks.size - 1))
        about = {"text": values["text"], "speaker": speaker, "seconds": seconds, "audio": values.get("audio", "")}
        return {"prompt": prompt, "codes": small, **about}

    def validate(self, dataset: Dataset, batch_size: int) -> None:
        if self.settings.word_errors and not self.codec:
            raise UserError("task.word_errors: without a codec there is nothing to hear. Set task.codec.")
        self._judge.check(self.language)

    def _name(self, speaker: int) -> str:
        return self.speakers.names[speaker] if self.speakers and speaker != NO_SPEAKER else ""

    def describe(self, dataset: Dataset) -> Iterator[str]:
        if self.codec:
            yield from self.speakers.describe(dataset)
        if "mel" in self.assets:
            yield from describe_fit(Mel.load(self.assets))
        codes = dataset.column("codes")[:, 0]
        entropy = unigram_entropy(codes[:: 1 + len(codes) // _FRAMES_FOR_ENTROPY])
        yield (
            f"Codes: {len(codes):,} frames of {self.codebooks.count} × {self.codebooks.size:,} "
            f"({stored_codec(self.assets) or 'ready, without a codec'}); unigram entropy {entropy:.3f} nats a code"
        )

    def render(self, item: Item, dataset: Dataset) -> str:
        prompt = item["prompt"].tolist()
        shown = self.tokenizer.decode(prompt) if self.tokenizer else item["text"]
        speaker = f" by {name}" if (name := self._name(item["speaker"])) else ""
        first = ", ".join(str(frame) for frame in item["codes"][:4, 0].tolist())
        return f"{shown!r} ({len(prompt)} tokens){speaker}, then {len(item['codes'])} frames: {first}, …"

    @staticmethod
    def take(item: Item, generator: torch.Generator) -> np.ndarray:
        """One of the item's encodings, [frames, codebooks]."""
        number = int(torch.randint(item["codes"].shape[1], (), generator=generator)) if item.step else 0
        return np.asarray(item["codes"][:, number], np.int64)

    # Speech

    def evaluate(self, model: Any, dataset: Dataset, context: Context) -> Evaluation:
        if not context.is_main:
            return Evaluation()
        codec, judged = self.codec, Evaluation()
        if codec:

            def say(items: list[Item]) -> Iterator[np.ndarray]:
                return (codec.decode(speech.codes, context.options) for speech in self._retell(model, items))

            judged = self._judge.evaluate(dataset, context, say, codec.sample_rate, self.language)
        media, items = dict(judged.media), spread_over(dataset, 0 if context.final else self.settings.samples)
        for number, (item, speech) in enumerate(zip(items, self._retell(model, items), strict=True)):
            media[f"text-{number}.txt"] = item["text"].encode(errors="replace")
            for name, codes in (("said", speech.codes), ("original", item["codes"][:, 0])):
                if codec:
                    media[f"{name}-{number}.wav"] = wav_bytes(codec.decode(codes), codec.sample_rate)
                else:
                    media[f"{name}-{number}.json"] = json.dumps(codes.T.tolist()).encode()
        return Evaluation(judged.metrics, media)

    def _retell(self, model: Any, items: list[Item]) -> Iterator[Speech]:
        requests = [
            Request(i["prompt"], int(i["speaker"]), self._no_codes(), min(self.room(i["prompt"]), 2 * len(i["codes"])))
            for i in items
        ]
        return self._in_batches(model, requests, self.PredictOptions())

    def _in_batches(self, model: Any, requests: list[Request], options: Any) -> Iterator[Speech]:
        for start in range(0, len(requests), options.batch_size):
            yield from self.generate(model, requests[start : start + options.batch_size], options)

    def predict(self, model: Any, rows: Sequence[Record], options: Any) -> Iterator[Output]:
        codec = self._codec_for(options.codec)
        reference = functools.cache(lambda path: self._reference(path, codec))
        # Loaded before any row is looked at, so that a server without a vocoder's weights does not start.
        if codec:
            codec.decode(self._no_codes(), options)
        if options.reference and options.reference_text:
            reference(str(options.reference))
        # Every row is checked before any is said.
        texts, pauses = [self._requests(row, options, reference) for row in rows], [read_pause(row) for row in rows]
        spoken = self._in_batches(model, [request for text in texts for _, request in text], options)
        for row, text, pause in zip(rows, texts, pauses, strict=True):
            requests, speeches = [request for _, request in text], list(itertools.islice(spoken, len(text)))
            if cut := [request for request, speech in zip(requests, speeches, strict=True) if not speech.stopped]:
                log.warning(
                    "%s: the model had not stopped after %d frames, so the speech is cut there. %s, or train on.",
                    row.place,
                    cut[0].limit,
                    "Raise max_frames" if cut[0].limit == options.max_frames else "Shorten the text",
                )
            yield self._output(requests, speeches, pause, codec, options)

    def split_row(self, row: Record, options: Any) -> list[dict[str, Any]]:
        # Encoding the reference would run a model. Whatever it leaves no room for is refused when it is spoken.
        text = self._requests(row, options, lambda path: self._no_codes())
        return sentence_rows(row, [sentence for sentence, _ in text])

    def _requests(self, row: Record, options: Any, reference: Any) -> list[tuple[str, Request]]:
        """Each sentence of the row, with its request."""
        own = bool(row.text("reference") or row.text("reference_text"))
        path = _beside(row.place, row.text("reference")) if own else options.reference and str(options.reference)
        transcript = row.text("reference_text") if own else options.reference_text
        unnamed = bool(path) and not (row.text("speaker") or options.speaker) and len(self.speakers) > 1
        text, speaker = read_prompt(row, Speakers([]) if unnamed else self.speakers, options.speaker)
        speaker, requests, warnings = NO_SPEAKER if unnamed else speaker, [], []
        with located(row.place):
            if bool(path) != bool(transcript):
                raise UserError("a reference needs both reference=CLIP and reference_text=WHAT_IT_SAYS. Give both.")
            codes = reference(path) if path else self._no_codes()
            voice = self._description(row, options) or self._name(speaker)
            for sentence in split_sentences(text, language=options.language or self.language):
                written = f"{transcript} {sentence}" if path else sentence
                said, warning = self.speakable(self.in_words(written, options.language))
                prompt = self.prompt(said, voice)
                if (room := self.room(prompt) - len(codes)) < 1:
                    beside = f" and the reference's {len(codes):,} frames" if path else ""
                    raise UserError(
                        f"the prompt's {len(prompt):,} tokens{beside} leave no room for speech in the model's "
                        "context. Shorten the sentence."
                    )
                requests.append((sentence, Request(prompt, speaker, codes, min(room, options.max_frames or room))))
                warnings.append(warning)
        for warning in filter(None, dict.fromkeys(warnings)):
            log.warning("%s: %s.", row.place, warning)
        if self.language:
            warn_of_other_language(row, self.language)
        return requests

    def _description(self, row: Record, options: Any) -> str:
        given: str | None = getattr(options, "voice_description", None)
        if self.describes_voices:
            return row.text("voice_description") or given or ""
        if given:
            raise UserError("voice_description: this run has learned no descriptions of voices. Leave it out.")
        return ""

    def _no_codes(self) -> np.ndarray:
        return np.zeros((0, self.codebooks.count), np.int64)

    def _reference(self, path: str, codec: Codec | None) -> np.ndarray:
        if path.lower().endswith(".npy"):
            return ready_codes(path, self.codebooks.count, self.codebooks.size)
        if codec is None:
            raise UserError("the run has no codec for the reference's audio. Give its codes as .npy, or codec=NAME.")
        return codec.encode(load_audio(path, codec.sample_rate))

    def _codec_for(self, name: str | None) -> Codec | None:
        if name is None or name == (own := stored_codec(self.assets)):
            return self.codec
        if own:
            raise UserError(f"codec={name}: this run has learned the codes of its own codec, {own}. Leave it out.")
        return self._open_codec(name)

    @functools.cached_property
    def _open_codec(self) -> Any:
        count, size = self.codebooks.count, self.codebooks.size
        return functools.lru_cache(1)(
            lambda name: make_codec(CodecRequest(name, count, size), (), self.assets, "codec").to(self.device)
        )

    def _output(
        self, requests: list[Request], speeches: list[Speech], pause: float, codec: Codec | None, options: Any
    ) -> Output:
        codes = np.concatenate([speech.codes for speech in speeches])
        values: dict[str, Any] = {"frames": len(codes), "stopped": all(speech.stopped for speech in speeches)}
        if codec is None:
            return Output(values | {"codes": codes.T.tolist()})
        # Decoded together and cut afterwards: a neural codec takes the voice from what came before.
        parts = (
            codec.decode(np.concatenate([request.reference, speech.codes]), options)[
                len(request.reference) * codec.hop :
            ]
            for request, speech in zip(requests, speeches, strict=True)
        )
        samples = join_sentences(parts, codec.sample_rate, pause)
        values["seconds"] = len(samples) / codec.sample_rate
        return Output(values, {".wav": wav_bytes(samples, codec.sample_rate)})


def _beside(place: str, path: str) -> str:
    """A path in a file of rows is relative to that file, as in a corpus; failing that, to where we are."""
    near = os.path.join(os.path.dirname(place), path)
    return near if os.path.isfile(near) else path


def demo_rows(words: Iterable[str], voices: Sequence[str]) -> list[dict[str, str]]:
    pairs = ((word, voices[number % len(voices)]) for number, word in enumerate(words))
    return [{"id": f"{word}-{voice}", "text": word, "speaker": voice} for word, voice in pairs]
