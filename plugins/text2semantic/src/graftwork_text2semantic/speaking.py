"""Synthesis with a trained model, for predictions and for evaluation samples."""

from __future__ import annotations

import functools
import itertools
import json
import logging
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graftwork import Context, Dataset, Evaluation, Item, Output, Record, UserError
from graftwork_audio.codecs.base import Codec, CodecRequest, make_codec, stored_codec
from graftwork_audio.demo import VOICES
from graftwork_audio.judging import JudgeOptions, spread_over
from graftwork_audio.lexicon import refuse_phonemes
from graftwork_audio.prompts import (
    join_sentences,
    located,
    read_pause,
    read_prompt,
    read_sentences,
    sentence_rows,
    warn_of_other_language,
)
from graftwork_audio.speakers import Speakers
from graftwork_audio.waves import load_audio, wav_bytes
from graftwork_text2semantic.codes import read_codes
from graftwork_text2semantic.pace import Pace
from graftwork_text2semantic.reading import NO_SPEAKER, ReadingTask
from graftwork_text2semantic.settings import SpeakingOptions
from graftwork_text2semantic.texts import NO_UNITS

log = logging.getLogger("graftwork")

_RETRIES = 2
_ALIGNED_SAMPLING = {"temperature": 0.3}


@dataclass(frozen=True)
class Request:
    """One sentence to synthesise."""

    prompt: np.ndarray
    speaker: int
    """A row of the speaker table, or `NO_SPEAKER`."""
    reference: np.ndarray
    """[frames, codebooks] to continue from; usually empty."""
    limit: int
    """The most frames to add."""
    units: np.ndarray = field(default_factory=lambda: NO_UNITS)


@dataclass(frozen=True)
class Speech:
    codes: np.ndarray
    """[frames, codebooks], without the reference."""
    stopped: bool
    """Whether the model stopped by itself, instead of being cut off at the limit."""
    fault: str = ""
    """What its alignment shows to be wrong."""


class _Sentence(NamedTuple):
    text: str
    request: Request
    pause: float
    """Seconds of silence after it."""


class SpeakingTask(ReadingTask):
    output = "audio"
    checks_monitor = True  # `Judge.check` does
    file_fields = ("reference",)
    PredictOptions = SpeakingOptions
    EvaluateOptions = JudgeOptions

    @abstractmethod
    def generate(self, model: Any, requests: list[Request], options: Any) -> list[Speech]:
        """Synthesise one batch."""

    @property
    def default_sampling(self) -> Mapping[str, Any]:
        """Overrides the defaults of the sampling options."""
        return _ALIGNED_SAMPLING if self.settings.is_aligned else {}

    @property
    def names_speakers(self) -> bool:
        """Whether the model is told who speaks."""
        return True

    def paces(self, requests: list[Request], options: Any) -> list[Pace]:
        return [Pace(self.units, request.units, self.frame_seconds, options) for request in requests]

    def evaluate(self, model: Any, dataset: Dataset, context: Context) -> Evaluation:
        if not context.is_main:
            return Evaluation()
        codec = self.codec
        scored = Evaluation()
        if codec:

            def say(items: list[Item]) -> Iterator[np.ndarray]:
                return (codec.decode(speech.codes, context.options) for speech in self._resynthesise(model, items))

            is_phonetic = self.settings.front_end == "ipa"
            scored = self._judge.evaluate(dataset, context, say, codec.sample_rate, self.language, is_phonetic)
        media = dict(scored.media)
        items = spread_over(dataset, 0 if context.final else self.settings.samples)
        for number, (item, speech) in enumerate(zip(items, self._resynthesise(model, items), strict=True)):
            media[f"text-{number}.txt"] = item["text"].encode(errors="replace")
            for name, codes in (("said", speech.codes), ("original", item["codes"][:, 0])):
                if codec:
                    media[f"{name}-{number}.wav"] = wav_bytes(codec.decode(codes), codec.sample_rate)
                else:
                    media[f"{name}-{number}.json"] = json.dumps(codes.T.tolist()).encode()
        self.unload_codec()
        return Evaluation(scored.metrics, media)

    def _resynthesise(self, model: Any, items: list[Item]) -> Iterator[Speech]:
        requests = []
        for item in items:
            units = np.array(item.get("units", NO_UNITS))
            limit = min(self.room(item["prompt"], units), 2 * len(item["codes"]))
            requests.append(Request(item["prompt"], int(item["speaker"]), self._no_codes(), limit, units))
        return self._in_batches(model, requests, self.PredictOptions())

    def _in_batches(self, model: Any, requests: list[Request], options: Any) -> Iterator[Speech]:
        defaults = {
            name: value for name, value in self.default_sampling.items() if name not in options.model_fields_set
        }
        options = options.model_copy(update=defaults)
        for start in range(0, len(requests), options.batch_size):
            yield from self._with_retries(model, requests[start : start + options.batch_size], options, _RETRIES)

    def _with_retries(self, model: Any, requests: list[Request], options: Any, retries: int) -> list[Speech]:
        """A sentence whose alignment shows a fault is synthesised again, with the next seed."""
        speeches = self.generate(model, requests, options)
        faulty = [request for request, speech in zip(requests, speeches, strict=True) if speech.fault]
        if not (faulty and retries and options.temperature):
            return speeches
        reseeded = options.model_copy(update={"seed": options.seed + 1})
        again = self._with_retries(model, faulty, reseeded, retries - 1)
        return [again.pop(0) if speech.fault else speech for speech in speeches]

    def predict(self, model: Any, rows: Sequence[Record], options: Any) -> Iterator[Output]:
        codec = self._codec_for(options.codec)
        reference = functools.cache(lambda path: self._reference(path, codec))
        # Loaded before any row is looked at, so that a server without a vocoder's weights does not start.
        if codec:
            codec.decode(self._no_codes(), options)
        if options.reference and options.reference_text:
            reference(str(options.reference))
        # Every row is checked before any is synthesised.
        texts = [self._sentences(row, options, reference) for row in rows]
        pauses = [read_pause(row) for row in rows]
        spoken = self._in_batches(model, [sentence.request for text in texts for sentence in text], options)
        for row, text, pause in zip(rows, texts, pauses, strict=True):
            speeches = list(itertools.islice(spoken, len(text)))
            if cut := [len(speech.codes) for speech in speeches if not speech.stopped]:
                log.warning(
                    "%s: the model had not stopped after %d frames, so the speech is cut there. "
                    "%s, or train for longer.",
                    row.place,
                    cut[0],
                    "Raise max_frames" if cut[0] == options.max_frames else "Shorten the text",
                )
            for speech in speeches:
                if speech.fault:
                    advice = "Listen to it, and try another seed or train for longer."
                    log.warning("%s: the model %s. %s", row.place, speech.fault, advice)
            yield self._output(text, speeches, pause, codec, options)

    def split_row(self, row: Record, options: Any) -> list[dict[str, Any]]:
        # Encoding the reference would run a model. A sentence that does not fit beside it is refused later instead.
        text = self._sentences(row, options, lambda path: self._no_codes())
        return sentence_rows(row, [sentence.text for sentence in text], [sentence.pause for sentence in text])

    def _sentences(self, row: Record, options: Any, reference: Any) -> list[_Sentence]:
        """Check a row and split it into sentences. `reference(path)` returns the codes of a reference clip."""
        path, transcript = row.text("reference"), row.text("reference_text")
        if path or transcript:
            path = _resolve_path(row.place, path)
        else:
            path, transcript = str(options.reference or ""), options.reference_text
        is_named = row.text("speaker") or options.speaker
        has_speakers = len(self.speakers) > 1
        if has_speakers and not is_named and (path or not self.names_speakers):
            text, speaker = read_prompt(row, Speakers([]))[0], NO_SPEAKER
        else:
            text, speaker = read_prompt(row, self.speakers, options.speaker)
        requests, warnings = [], []
        with located(row.place):
            if bool(path) != bool(transcript):
                raise UserError("a reference needs both reference=CLIP and reference_text=WHAT_IT_SAYS. Give both.")
            if path and self.settings.is_aligned:
                raise UserError("an aligned run takes no reference. To get that voice, train on it with --base RUN.")
            if is_named and has_speakers and not self.names_speakers:
                warnings.append("this model's prompt has no speaker. To choose a voice, give reference=CLIP")
            codes = reference(path) if path else self._no_codes()
            voice = self._description(row, options) or self._speaker_name(speaker)
            sentences, pauses = read_sentences(text, options.language or self.language, options.lexicon)
            for sentence, pause in zip(sentences, pauses, strict=True):
                if self.settings.front_end in (None, "characters"):
                    refuse_phonemes(sentence)
                written = f"{transcript} {sentence}" if path else sentence
                prompt, units, warning = self.read_text(written, voice, options.language, is_new=True)
                if (room := self.room(prompt, units) - len(codes)) < 1:
                    beside = f" and the reference's {len(codes):,} frames" if path else ""
                    raise UserError(
                        f"the prompt's {len(prompt):,} tokens{beside} leave no room for speech in the model's "
                        "context. Shorten the sentence."
                    )
                request = Request(prompt, speaker, codes, min(room, options.max_frames or room), units)
                requests.append(_Sentence(sentence, request, pause))
                warnings.append(warning)
        for warning in filter(None, dict.fromkeys(warnings)):
            log.warning("%s: %s.", row.place, warning)
        if self.language and self.settings.front_end != "ipa":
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
            return read_codes(path, self.codebooks.count, self.codebooks.size)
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
        self, sentences: list[_Sentence], speeches: list[Speech], pause: float, codec: Codec | None, options: Any
    ) -> Output:
        codes = np.concatenate([speech.codes for speech in speeches])
        values: dict[str, Any] = {"frames": len(codes), "stopped": all(speech.stopped for speech in speeches)}
        if codec is None:
            return Output(values | {"codes": codes.T.tolist()})
        parts = []
        for sentence, speech in zip(sentences, speeches, strict=True):
            # The reference is decoded too and then cut off, because a neural codec takes the voice from earlier frames.
            reference = sentence.request.reference
            parts.append(codec.decode(np.concatenate([reference, speech.codes]), options)[len(reference) * codec.hop :])
        samples = join_sentences(parts, codec.sample_rate, pause, [sentence.pause for sentence in sentences])
        values["seconds"] = len(samples) / codec.sample_rate
        return Output(values, {".wav": wav_bytes(samples, codec.sample_rate)})


def _resolve_path(place: str, path: str) -> str:
    """A path in a file of rows is relative to that file, as in a corpus; failing that, to the working folder."""
    near = os.path.join(os.path.dirname(place), path)
    return near if os.path.isfile(near) else path


def demo_rows(words: Iterable[str]) -> list[dict[str, str]]:
    pairs = zip(words, itertools.cycle(VOICES))
    return [{"id": f"{word}-{voice}", "text": word, "speaker": voice} for word, voice in pairs]
