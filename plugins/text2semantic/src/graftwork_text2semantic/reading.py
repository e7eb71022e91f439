"""Reading a corpus and turning its clips into codes: the half of a speech task that comes before training."""

from __future__ import annotations

import functools
import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import graftwork
from graftwork import (
    Assets,
    Base,
    Dataset,
    Example,
    Item,
    Problem,
    UserError,
)
from graftwork_audio.codecs.base import Codec, load_codec, stored_codec
from graftwork_audio.corpus import FORMATS, read_corpus
from graftwork_audio.judging import Judge
from graftwork_audio.languages import fitting_language
from graftwork_audio.mels import Mel
from graftwork_audio.speakers import Speakers
from graftwork_audio.spoken import spoken_form
from graftwork_audio.vocoders import describe_fit
from graftwork_audio.waves import load_audio
from graftwork_hf import load_tokenizer
from graftwork_text2semantic.codes import Codebooks, encode_takes, ready_codes, unigram_entropy

log = logging.getLogger("graftwork")

TOKENIZER = "tokenizer"
"""The asset folder of a run's tokenizer."""
NO_SPEAKER = -1

_FASTEST_SPEECH = 80
"""Characters a second, several times what anyone can say."""
_FRAMES_FOR_ENTROPY = 2_000_000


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


class ReadingTask(graftwork.Task):
    formats = f"{FORMATS}\nA record may have codes instead of audio: a list, a list per codebook, or a .npy path."

    def __init__(self, settings: Any, assets: Assets, base: Base | None) -> None:
        super().__init__(settings, assets, base)
        self.monitor, self._judge = settings.monitor, Judge(settings)

    @abstractmethod
    def prompt(self, text: str, speaker: str) -> np.ndarray:
        """The tokens before the speech, or a `UserError` without a place. `speaker` is a name or a description."""

    @abstractmethod
    def room(self, prompt: np.ndarray) -> int:
        """The frames that fit in the context between `prompt` and the end token."""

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
