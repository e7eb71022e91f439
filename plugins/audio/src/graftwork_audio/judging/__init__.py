"""Metrics of a voice's intelligibility, naturalness and speaker similarity, compared with the real recordings."""

from __future__ import annotations

import functools
import json
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self, TypeVar

import numpy as np
import pydantic
import torch

from graftwork import Context, Dataset, Evaluation, Example, Item, Monitor, Source, UserError, setting, track
from graftwork_audio.corpus import CorpusSettings
from graftwork_audio.extras import require_extra
from graftwork_audio.judging.sound import OpinionModel, VoiceEncoder, likeness_to_others
from graftwork_audio.judging.transcribing import Transcriber
from graftwork_audio.languages import Language, iso_code
from graftwork_audio.spoken import spoken_form
from graftwork_audio.vocoders import VocoderOptions
from graftwork_audio.waves import batched, load_audio, wav_bytes

__all__ = ["Judge", "JudgeOptions", "VoiceSettings", "spread_over"]

log = logging.getLogger("graftwork")

_DEFAULT = "openai/whisper-base"
_WITHOUT_SPACES = ("ja", "km", "lo", "my", "th", "yue", "zh")
_BATCH, _WORST = 8, 5
_RECORDING_WER = "recording's wer"
_SUSPICIOUS_WER = 0.4
"""A word error rate that Whisper seldom has on a recording of the right text."""

Model = TypeVar("Model")


class VoiceSettings(CorpusSettings):
    """A base class for the settings of a task that speaks."""

    language: Language | None = setting(
        None, "The language of the texts, such as de, en-gb or pt-br. By default the base model's, or English."
    )
    word_errors: int = setting(
        0,
        "How many validation sentences to synthesise and score at each evaluation. "
        "Their score then chooses the best checkpoint.",
        ge=0,
    )
    best_by: Literal["wer", "mos", "likeness"] = setting(
        "wer", "The metric that chooses the best checkpoint when task.word_errors is set."
    )
    transcriber: str = setting(
        _DEFAULT, "The Whisper model that measures the word error rate (WER): a hub name or a folder."
    )

    @pydantic.model_validator(mode="after")
    def _has_sentences(self) -> Self:
        if self.best_by != "wer" and not self.word_errors:
            raise ValueError(f"best_by={self.best_by} needs sentences to measure. Add task.word_errors=16")
        return self

    @property
    def monitor(self) -> Monitor:
        if not self.word_errors:
            return Monitor()
        return Monitor(self.best_by, "min" if self.best_by == "wer" else "max")


class JudgeOptions(VocoderOptions):
    """A base class for a speech task's `EvaluateOptions`."""

    sentences: int = setting(
        64,
        "How many sentences to synthesise and score, spread over the dataset. With 0, only the losses are reported.",
        ge=0,
    )
    transcriber: str | None = setting(
        None, "The Whisper model that transcribes the speech. By default, the run's task.transcriber."
    )
    language: Language | None = setting(None, "The language that Whisper transcribes. By default, the run's.")


def spread_over(dataset: Dataset, count: int) -> list[Item]:
    """Up to `count` evenly spaced items of the dataset. The choice is deterministic."""
    count = min(count, len(dataset))
    return [dataset[number * len(dataset) // count] for number in range(count)]


class Judge:
    """Scores a task's speech. Prepared items need `text`, `seconds` and `audio`, the path of their recording."""

    def __init__(self, settings: VoiceSettings) -> None:
        self._settings = settings
        self._transcriber: Transcriber | None = None
        self._heard_in_recordings: dict[tuple[str, str | None], str] = {}
        self._current_paths: dict[tuple[str, str], str] = {}
        self._load_once = functools.cache(_or_warning)

    def noting_recordings(self, examples: Iterable[Example], source: Source) -> Iterator[Example]:
        """For `Task.read`. Prepared data is cached by content, so its paths may point to a deleted copy."""
        for example in examples:
            if source.options is not None and "audio" in example.values:
                self._current_paths[os.path.basename(example.values["audio"]), example.values["text"]] = example.values[
                    "audio"
                ]
            yield example

    def check(self, language: str | None) -> None:
        """For `Task.validate`: report before step 1 anything that would stop the first evaluation."""
        if self._settings.word_errors:
            self._load(self._settings.transcriber, torch.device("cpu"), language)
            self._transcriber = None
        if self._settings.best_by == "mos":
            OpinionModel()
        if self._settings.best_by == "likeness":
            VoiceEncoder()

    def evaluate(
        self,
        dataset: Dataset,
        context: Context,
        speak: Callable[[list[Item]], Iterable[np.ndarray]],
        rate: int,
        language: str | None,
        is_phonetic: bool = False,
    ) -> Evaluation:
        """For `Task.evaluate`, in every process. `speak` synthesises the items' texts, as samples at `rate`.

        With `is_phonetic`, the texts are phonemes, so each recording's transcription is used as its text.
        """
        options: JudgeOptions = context.options
        items = spread_over(dataset, options.sentences if context.final else self._settings.word_errors)
        language = options.language or language
        if not items:
            return Evaluation()
        if context.is_main:
            try:
                self._load(options.transcriber or self._settings.transcriber, context.device, language)
            except UserError as error:
                if not context.final or options.model_fields_set & {"sentences", "transcriber", "language"}:
                    raise
                log.warning("The word error rate is not measured: %s", error)
                return Evaluation()
        said = list(track(speak(items), "Speaking", len(items)))
        if not said or not context.is_main:
            return Evaluation()

        paths = [self._recording(item) for item in items]
        heard, in_recordings = (
            self._transcribe(said, rate, language),
            self._transcribe_recordings(paths, rate, language),
        )
        if is_phonetic and not in_recordings:
            raise UserError(
                "The texts are phonemes, so the word error rate needs the recordings. Check that they are in place."
            )
        texts = in_recordings if is_phonetic else [item["text"] for item in items]
        metrics = error_rates(texts, heard, language)
        if in_recordings and not is_phonetic:
            for name, value in error_rates(texts, in_recordings, language).items():
                metrics[f"recordings/{name}"] = value

        recordings = [load_audio(path, rate) for path in paths] if in_recordings else []
        scores = self._score_audio(said, recordings, [int(item.get("speaker", 0)) for item in items], rate)
        for name, values in scores.items():
            if known := [value for value in values if value is not None]:
                metrics[name] = float(np.mean(known))
        if not context.final and self._settings.best_by not in metrics:
            raise UserError(
                f"task.best_by={self._settings.best_by} needs two validation recordings of one speaker. "
                "Raise task.word_errors or train.holdout."
            )

        rows, media = [], {}
        for number, text in enumerate(texts):
            row: dict[str, Any] = {"wer": error_rates([text], [heard[number]], language)["wer"], "text": text}
            row |= {name: scores[name][number] for name in ("mos", "likeness") if name in scores}
            row |= {"said": f"voice-{number}.wav", "heard": heard[number]}
            media[row["said"]] = wav_bytes(said[number], rate)
            if in_recordings:
                row |= {
                    "recording": f"recording-{number}.wav",
                    "heard in the recording": in_recordings[number],
                    _RECORDING_WER: error_rates([text], [in_recordings[number]], language)["wer"],
                    "path": paths[number],
                }
                media[row["recording"]] = wav_bytes(recordings[number], rate)
            rows.append(row)
        rows.sort(key=lambda row: -row["wer"])
        media["sentences.jsonl"] = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
        if context.final:
            self._report(rows, len(dataset))
        return Evaluation(metrics, media)

    def _report(self, rows: list[dict[str, Any]], available: int) -> None:
        assert self._transcriber is not None
        more = f" of {available:,}; sentences=N takes more" if available > len(rows) else ""
        log.info("Error rates as %s hears %s sentences%s.", self._transcriber.name, f"{len(rows):,}", more)
        if "mos" in rows[0] or "likeness" in rows[0]:
            log.info(
                "Models predict mos (1 to 5, by DNSMOS) and likeness (0 to 1, by Resemblyzer); nobody has listened."
            )
        if worst := [row for row in rows[:_WORST] if row["wer"]]:
            lines = [f"{row['wer']:5.0%}  {row['text']}\n heard {row['heard'][:300]}" for row in worst]
            log.info("The worst:\n%s", "\n".join(lines))
        if suspicious := [row for row in rows if row.get(_RECORDING_WER, 0) >= _SUSPICIOUS_WER]:
            lines = [
                f"{row[_RECORDING_WER]:5.0%}  {row['path']}\n  text {row['text']}\n"
                f" heard {row['heard in the recording'][:300]}"
                for row in sorted(suspicious, key=lambda row: -row[_RECORDING_WER])[:_WORST]
            ]
            log.info(
                "These recordings may not say their text; `graftwork audit` checks the whole corpus:\n%s",
                "\n".join(lines),
            )

    def _score_audio(
        self, said: list[np.ndarray], recordings: list[np.ndarray], speakers: list[int], rate: int
    ) -> dict[str, list[Any]]:
        """Each sentence's value of each metric. A metric whose model is missing is left out, with a warning."""
        scores: dict[str, list[Any]] = {}
        if opinion := self._load_once(OpinionModel, "mos"):
            scores["mos"] = [opinion(samples, rate) for samples in said]
            scores["recordings/mos"] = [opinion(samples, rate) for samples in recordings]
        if recordings and (encoder := self._load_once(VoiceEncoder, "likeness")):
            synthetic, real = (torch.stack([encoder(samples, rate) for samples in side]) for side in (said, recordings))
            scores["likeness"] = likeness_to_others(synthetic, real, speakers)
            scores["recordings/likeness"] = likeness_to_others(real, real, speakers)
        return scores

    def _load(self, name: str, device: torch.device, language: str | None) -> None:
        require_extra("judge", "the word error rate", "jiwer")
        if self._transcriber is None or self._transcriber.name != name:
            self._transcriber, self._heard_in_recordings = Transcriber(name, device), {}
        if language:
            self._transcriber.code(language)

    def _recording(self, item: Item) -> str:
        path = item.get("audio") or ""
        return self._current_paths.get((os.path.basename(path), item["text"]), path)

    def _transcribe(self, waves: Sequence[np.ndarray], rate: int, language: str | None) -> list[str]:
        assert self._transcriber is not None
        batches = list(batched(waves, _BATCH))
        progress = track(batches, "Listening", len(batches))
        return [text for batch in progress for text in self._transcriber.transcribe(batch, rate, language)]

    def _transcribe_recordings(self, paths: list[str], rate: int, language: str | None) -> list[str]:
        """Empty unless every item has its recording: metrics of different sentences could not be compared."""
        if not all(map(os.path.isfile, paths)):
            if any(paths):
                log.warning(
                    "Some recordings are no longer in place, so the recordings' own error rates are not reported."
                )
            return []
        if new := [path for path in paths if (path, language) not in self._heard_in_recordings]:
            heard = self._transcribe([load_audio(path, rate) for path in new], rate, language)
            self._heard_in_recordings |= {(path, language): text for path, text in zip(new, heard, strict=True)}
        return [self._heard_in_recordings[path, language] for path in paths]


def _or_warning(load: Callable[[], Model], metric: str) -> Model | None:
    try:
        return load()
    except UserError as error:
        log.warning("No %s is measured: %s", metric, error)
        return None


def error_rates(texts: Sequence[str], heard: Sequence[str], language: str | None) -> dict[str, float]:
    """The WER and CER over all texts. They ignore case, punctuation and how numbers are written."""
    import jiwer

    wanted, found = ([plain_words(text, language) for text in side] for side in (texts, heard))
    return {"wer": float(jiwer.wer(wanted, found)), "cer": float(jiwer.cer(wanted, found))}


def plain_words(text: str, language: str | None) -> str:
    text = unicodedata.normalize("NFKC", spoken_form(text, language) if language else text).casefold()
    text = re.sub("['’]", "", text)
    words = "".join(character if unicodedata.category(character)[0] in "LMN" else " " for character in text).split()
    return " ".join("".join(words) if language and iso_code(language) in _WITHOUT_SPACES else words)
