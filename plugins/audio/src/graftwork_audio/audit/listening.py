"""Reading a corpus, and measuring each clip: its levels, its voice, and what Whisper hears in it."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from graftwork import Example, Inference, Source, UserError, read_options, track
from graftwork_audio.corpus import clip_id, read_corpus
from graftwork_audio.judging import VoiceSettings, plain_words
from graftwork_audio.judging.sound import VoiceEncoder
from graftwork_audio.judging.transcribing import Transcriber
from graftwork_audio.languages import ENGLISH, corpus_language
from graftwork_audio.waves import batched, decode, load_audio

log = logging.getLogger("graftwork")

_RATE, _BATCH = 16_000, 8
_FRAMES_PER_SECOND = 50


@dataclass(frozen=True)
class Levels:
    """A clip's levels. The first three are in dB below its loud speech."""

    noise: float
    start: float
    end: float
    longest_silence: float
    """In seconds."""
    flatness: float
    """The 99th percentile of the amplitudes divided by the 99.9th. It is close to 1 if the peaks are clipped."""


@dataclass(frozen=True)
class Clip:
    id: str
    audio: str
    place: str
    speaker: str
    text: str
    heard: str
    written_letters: str
    heard_letters: str
    levels: Levels
    voice: Tensor | None


def listen(data: Path, options: Sequence[str], device: str, follow_links: bool) -> tuple[list[Clip], int]:
    """The measured clips, and the number of rows that could not be read."""
    settings, source = read_options(VoiceSettings, options), Source(data, follow_links=follow_links)
    examples = list(read_corpus(source, settings))
    if not examples:
        source.raise_problems()
        raise UserError("it has no clips.", place=f"--data {data}")
    language = settings.language or corpus_language(examples, ENGLISH) or ENGLISH
    transcriber = Transcriber(settings.transcriber, Inference(device).device)
    transcriber.code(language)
    try:
        encoder = VoiceEncoder()
    except UserError as error:
        log.warning("Clips cannot be checked for a wrong speaker: %s", error)
        encoder = None

    clips = []
    for batch in batched(track(examples, "Listening", len(examples)), _BATCH):
        waves = [load_audio(example.values["audio"], _RATE) for example in batch]
        texts = transcriber.transcribe(waves, _RATE, language)
        for example, wave, heard in zip(batch, waves, texts, strict=True):
            clips.append(_clip(example, heard, language, encoder(wave, _RATE) if encoder else None))
    return clips, len(set(source.problems))


def _clip(example: Example, heard: str, language: str, voice: Tensor | None) -> Clip:
    audio, speaker, text = (example.values[name] for name in ("audio", "speaker", "text"))
    written, said = (plain_words(each, language).replace(" ", "") for each in (text, heard))
    samples, rate, _ = decode(audio)  # at its own sample rate, since resampling would round off clipped peaks
    levels = measure_levels(samples, rate)
    return Clip(clip_id(example), audio, example.place, speaker, text, heard, written, said, levels, voice)


def measure_levels(samples: np.ndarray, rate: int) -> Levels:
    size = rate // _FRAMES_PER_SECOND
    frames = np.lib.stride_tricks.sliding_window_view(samples, size)[::size]
    decibels = 10 * np.log10(frames.var(1) + 1e-12)
    speech, floor = np.percentile(decibels, [95, 3])
    is_quiet = decibels < np.clip(floor + 6, speech - 35, speech - 15)
    longest = max((len(list(run)) for quiet, run in itertools.groupby(is_quiet) if quiet), default=0)
    first, last = (10 * np.log10(edge.var() + 1e-12) for edge in (samples[:size], samples[-size:]))
    loud, loudest = np.percentile(np.abs(samples), [99, 99.9])
    flatness = loud / max(loudest, 1e-6)
    return Levels(speech - floor, speech - first, speech - last, longest / _FRAMES_PER_SECOND, flatness)
