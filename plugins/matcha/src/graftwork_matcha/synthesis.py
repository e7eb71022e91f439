"""From rows of text to mels: sentences, their durations, and the flow, a batch at a time."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graftwork import UserError
from graftwork_audio.prompts import located, split_sentences
from graftwork_audio.text import FrontEnd
from graftwork_matcha.alignment import token_of_each_frame
from graftwork_matcha.clips import Clips
from graftwork_matcha.model import MatchaModel, to_durations
from graftwork_matcha.settings import SynthesisOptions

log = logging.getLogger("graftwork")

MAX_FRAMES = 12_000
"""In one sentence: over two minutes."""
_UNSPOKEN = set(".,;:!?¡¿…\"'“”„‘’«»()[]{}-–—。，、！？")


@dataclass(frozen=True)
class Sentence:
    tokens: Sequence[int]
    speaker: int


@dataclass(frozen=True)
class Speech:
    """One sentence's normalised mels [frames, bins], from the encoder and from the decoder."""

    means: Tensor
    mel: Tensor
    token_of_frame: Tensor


def to_sentences(text: str, speaker: int, front_end: FrontEnd, place: str) -> list[Sentence]:
    """Punctuation that the training data lacked is left out, with a warning; any other unknown symbol is an error."""
    spellings = [front_end.spell(sentence) for sentence in split_sentences(text)]
    if marks := [symbol for symbol in front_end.unknown("".join(spellings)) if symbol in _UNSPOKEN]:
        log.warning("%s: leaving out %s, which the training data did not have.", place, " ".join(marks))
        removal = str.maketrans({mark: "" if mark in "'’" else " " for mark in marks})
        spellings = [" ".join(spelling.translate(removal).split()) for spelling in spellings]
    if front_end.unknown(" "):  # trained on single words, or on a script without spaces
        spellings = [word for spelling in spellings for word in spelling.split()]
    spoken = [spelling for spelling in spellings if any(map(str.isalnum, spelling))]
    with located(place):
        front_end.encode("".join(spellings))  # names all unknown symbols at once
        return [Sentence(front_end.encode(spelling), speaker) for spelling in spoken]


def synthesise(model: MatchaModel, sentences: Sequence[Sentence], options: SynthesisOptions) -> Iterator[Speech]:
    """A sentence's result does not depend on the others."""
    device = next(model.parameters()).device
    for start in range(0, len(sentences), options.batch_size):
        batch = sentences[start : start + options.batch_size]
        clips = Clips([len(sentence.tokens) for sentence in batch], device)
        tokens = torch.tensor([token for sentence in batch for token in sentence.tokens], device=device)
        speakers = torch.tensor([sentence.speaker for sentence in batch], device=device)
        means, log_durations, voices = model.encode(tokens, clips, speakers)
        if log_durations.isnan().any():
            raise UserError("The model gives no numbers: its training has diverged. Use an earlier --checkpoint.")

        durations = clips.packing.split(to_durations(log_durations, options.length_scale))
        paths = [token_of_each_frame(_bounded(each)) for each in durations]
        aligned = [mean[path] for mean, path in zip(clips.packing.split(means), paths, strict=True)]
        noise = [_noise(sentence, each.shape, options.seed) for sentence, each in zip(batch, aligned, strict=True)]
        frames = Clips([len(path) for path in paths], device)
        start_at = torch.cat(noise).to(device) * options.temperature
        mels = model.flow(start_at, torch.cat(aligned), frames, voices, options.steps)
        yield from map(Speech, aligned, frames.packing.split(mels), paths)


def _bounded(durations: Tensor) -> Tensor:
    if (total := durations.sum().item()) <= MAX_FRAMES:
        return durations
    log.warning("A sentence would last %s frames, and is hurried to fit %s.", f"{total:,.0f}", f"{MAX_FRAMES:,}")
    return durations * (MAX_FRAMES / total)


def _noise(sentence: Sentence, shape: torch.Size, seed: int) -> Tensor:
    own_seed = zlib.crc32(repr([seed, sentence.speaker, *sentence.tokens]).encode())
    return torch.randn(shape, generator=torch.Generator().manual_seed(own_seed))
