"""From rows of text to mels: sentences, their durations, and the flow, a batch at a time."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from graftwork import Record, UserError
from graftwork_audio.lexicon import refuse_phonemes
from graftwork_audio.mels import Mel
from graftwork_audio.prompts import PAUSE, located, read_sentences
from graftwork_audio.spoken import spoken_form
from graftwork_audio.substitutes import with_known_symbols
from graftwork_audio.text import FrontEnd
from graftwork_audio.vocoders import Vocoder, load_vocoder
from graftwork_matcha.alignment import token_of_each_frame
from graftwork_matcha.clips import Clips
from graftwork_matcha.model import MatchaModel, to_durations
from graftwork_matcha.settings import SynthesisOptions, VoiceOptions

log = logging.getLogger("graftwork")

MAX_FRAMES = 12_000
"""The most frames in one sentence, which is over two minutes."""


@dataclass(frozen=True)
class Sentence:
    tokens: Sequence[int]
    speaker: int
    text: str = ""
    """The sentence as it was written. If it is spoken a word at a time, only the first word has it."""
    pause: float = 0.0
    """Seconds of silence after it."""
    length_scale: float | None = None
    """The row's own value, which overrides the option."""


@dataclass(frozen=True)
class Speech:
    """One sentence's normalised mels [frames, bins], from the encoder and from the decoder."""

    means: Tensor
    mel: Tensor
    pitch: Tensor | None = None
    """[frames, 2]: F0 in Hz and voicing, if the model predicts them"""


def to_sentences(row: Record, speaker: int, front_end: FrontEnd, options: SynthesisOptions) -> list[Sentence]:
    """A symbol that the training data lacked is replaced or left out, with a warning."""
    with located(row.place):
        length_scale = _length_scale(row, options)
        language, gap = options.language or front_end.language, PAUSE * length_scale
        texts, pauses = read_sentences(row.text("text"), language, options.lexicon, gap)
        sentences, warnings = [], []
        for text, pause in zip(texts, pauses, strict=True):
            if front_end.kind == "characters":
                refuse_phonemes(text)
            spelling, warning = with_known_symbols(_spell(text, front_end, options.language), front_end.symbols[1:])
            warnings.append(warning)
            # A model that knows no space was trained on single words, or on a script without spaces.
            parts = spelling.split() if front_end.unknown(" ") else [spelling]
            pronounceable = [part for part in parts if any(map(str.isalnum, part))]
            for number, part in enumerate(pronounceable):
                sentences.append(Sentence(front_end.encode(part), speaker, "" if number else text, gap, length_scale))
            if sentences:
                sentences[-1] = replace(sentences[-1], pause=pause)
        if not sentences:
            raise UserError("the text has nothing that can be pronounced. Write words.")
    for warning in filter(None, dict.fromkeys(warnings)):
        log.warning("%s: %s.", row.place, warning)
    return sentences


def _length_scale(row: Record, options: SynthesisOptions) -> float:
    if not (typed := row.text("length_scale")):
        return options.length_scale
    try:
        return VoiceOptions.model_validate({"length_scale": typed}).length_scale
    except ValueError:
        raise UserError('"length_scale" stretches the speech. Give a number from 0.1 to 5.') from None


def _spell(text: str, front_end: FrontEnd, language: str | None) -> str:
    if front_end.kind == "phonemes" and not front_end.language:
        text = spoken_form(text, "en-us", numbers=False)
    elif language and front_end.kind != "ipa":
        text = spoken_form(text, language)
    return front_end.spell(text)


def synthesise(model: MatchaModel, sentences: Sequence[Sentence], options: SynthesisOptions) -> Iterator[Speech]:
    """A sentence's result does not depend on the others."""
    device = next(model.parameters()).device
    for start in range(0, len(sentences), options.batch_size):
        batch = sentences[start : start + options.batch_size]
        clips = Clips([len(sentence.tokens) for sentence in batch], device)
        tokens = torch.tensor([token for sentence in batch for token in sentence.tokens], device=device)
        speakers = torch.tensor([sentence.speaker for sentence in batch], device=device)
        encoded = model.encode(tokens, clips, speakers)
        if encoded.log_durations.isnan().any():
            raise UserError(
                "The model's output is not finite, so its training has diverged. Use an earlier --checkpoint."
            )

        scales = torch.tensor([sentence.length_scale or options.length_scale for sentence in batch], device=device)
        durations = clips.packing.split(to_durations(encoded.log_durations, clips.spread(scales)))
        paths = [token_of_each_frame(_bounded(each)) for each in durations]
        frames = Clips([len(path) for path in paths], device)
        token_of_frame = torch.cat(paths) + frames.spread(clips.starts)
        pitch = model.pitch(encoded, token_of_frame, frames, options.pitch_shift)
        guess = model.first_guess(encoded, token_of_frame, frames, pitch)
        guesses = frames.packing.split(guess)
        noise = [_noise(sentence, each.shape, options.seed) for sentence, each in zip(batch, guesses, strict=True)]
        initial = torch.cat(noise).to(device) * options.temperature
        mels = model.flow(initial, guess, frames, encoded.voices, options.steps or model.default_steps)
        pitches = [None] * len(batch) if pitch is None else frames.packing.split(pitch)
        yield from map(Speech, guesses, frames.packing.split(mels), pitches)


def speak(
    model: MatchaModel, sentences: Sequence[Sentence], mel: Mel, options: SynthesisOptions
) -> Iterator[np.ndarray]:
    vocoder = vocoder_for(model, mel, options)
    for speech in synthesise(model, sentences, options):
        yield vocoder.with_pitch(mel.denormalise(speech.mel), speech.pitch).cpu().numpy()


def vocoder_for(model: MatchaModel, mel: Mel, options: VoiceOptions) -> Vocoder:
    if options.pitch_shift and model.prosody is None:
        raise UserError(
            "pitch_shift: this model does not predict pitch. Leave it out, or train a voice with --preset small."
        )
    return load_vocoder(mel, options, has_pitch=model.prosody is not None)


def _bounded(durations: Tensor) -> Tensor:
    if (total := durations.sum().item()) <= MAX_FRAMES:
        return durations
    log.warning("A sentence would last %s frames, and is sped up to fit %s.", f"{total:,.0f}", f"{MAX_FRAMES:,}")
    return durations * (MAX_FRAMES / total)


def _noise(sentence: Sentence, shape: torch.Size, seed: int) -> Tensor:
    sentence_seed = zlib.crc32(repr([seed, sentence.speaker, *sentence.tokens]).encode())
    return torch.randn(shape, generator=torch.Generator().manual_seed(sentence_seed))
