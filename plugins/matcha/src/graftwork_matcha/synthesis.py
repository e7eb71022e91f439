"""From rows of text to mels: sentences, their durations, and the flow, a batch at a time."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graftwork import Record, UserError
from graftwork_audio.mels import Mel
from graftwork_audio.prompts import located, split_sentences
from graftwork_audio.spoken import spoken_form
from graftwork_audio.substitutes import with_known_symbols
from graftwork_audio.text import FrontEnd
from graftwork_audio.vocoders import load_vocoder
from graftwork_matcha.alignment import token_of_each_frame
from graftwork_matcha.clips import Clips
from graftwork_matcha.model import MatchaModel, to_durations
from graftwork_matcha.settings import SynthesisOptions

log = logging.getLogger("graftwork")

MAX_FRAMES = 12_000
"""In one sentence: over two minutes."""


@dataclass(frozen=True)
class Sentence:
    tokens: Sequence[int]
    speaker: int
    text: str = ""
    """As it was written. Where its words are spoken apart, the first has it."""


@dataclass(frozen=True)
class Speech:
    """One sentence's normalised mels [frames, bins], from the encoder and from the decoder."""

    means: Tensor
    mel: Tensor
    token_of_frame: Tensor


def to_sentences(row: Record, speaker: int, front_end: FrontEnd, language: str | None = None) -> list[Sentence]:
    """A symbol that the training data lacked is replaced or left out, with a warning."""
    with located(row.place):
        texts = split_sentences(row.text("text"), language=language or front_end.language)
        sentences, warnings = [], []
        for text in texts:
            spelling, warning = with_known_symbols(_spell(text, front_end, language), front_end.symbols[1:])
            warnings.append(warning)
            # Without a space, it was trained on single words, or on a script without spaces.
            parts = spelling.split() if front_end.unknown(" ") else [spelling]
            for number, part in enumerate(part for part in parts if any(map(str.isalnum, part))):
                sentences.append(Sentence(front_end.encode(part), speaker, "" if number else text))
        if not sentences:
            raise UserError("the text has nothing that can be pronounced. Write words.")
    for warning in filter(None, dict.fromkeys(warnings)):
        log.warning("%s: %s.", row.place, warning)
    return sentences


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
            raise UserError("The model gives no numbers: its training has diverged. Use an earlier --checkpoint.")

        durations = clips.packing.split(to_durations(encoded.log_durations, options.length_scale))
        paths = [token_of_each_frame(_bounded(each)) for each in durations]
        frames = Clips([len(path) for path in paths], device)
        guess = model.first_guess(encoded, torch.cat(paths) + frames.spread(clips.starts), frames)
        guesses = frames.packing.split(guess)
        noise = [_noise(sentence, each.shape, options.seed) for sentence, each in zip(batch, guesses, strict=True)]
        start_at = torch.cat(noise).to(device) * options.temperature
        mels = model.flow(start_at, guess, frames, encoded.voices, options.steps or model.usual_steps)
        yield from map(Speech, guesses, frames.packing.split(mels), paths)


def speak(
    model: MatchaModel, sentences: Sequence[Sentence], mel: Mel, options: SynthesisOptions
) -> Iterator[np.ndarray]:
    vocoder = load_vocoder(mel, options)
    for speech in synthesise(model, sentences, options):
        yield vocoder(mel.denormalise(speech.mel)).cpu().numpy()


def _bounded(durations: Tensor) -> Tensor:
    if (total := durations.sum().item()) <= MAX_FRAMES:
        return durations
    log.warning("A sentence would last %s frames, and is hurried to fit %s.", f"{total:,.0f}", f"{MAX_FRAMES:,}")
    return durations * (MAX_FRAMES / total)


def _noise(sentence: Sentence, shape: torch.Size, seed: int) -> Tensor:
    own_seed = zlib.crc32(repr([seed, sentence.speaker, *sentence.tokens]).encode())
    return torch.randn(shape, generator=torch.Generator().manual_seed(own_seed))
