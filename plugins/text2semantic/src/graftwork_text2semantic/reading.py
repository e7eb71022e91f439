"""The data side of both tasks: reading a corpus, and turning its clips into codes."""

from __future__ import annotations

import functools
import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

import graftwork
from graftwork import Assets, Base, Dataset, Example, Item, Problem, UserError, track
from graftwork_audio.alignment import Aligner
from graftwork_audio.codecs.base import Codec, load_codec, stored_codec
from graftwork_audio.corpus import FORMATS, read_corpus
from graftwork_audio.judging import Judge
from graftwork_audio.languages import fitting_language
from graftwork_audio.mels import Mel
from graftwork_audio.speakers import Speakers
from graftwork_audio.teacher import Teacher, or_teacher, warn_of_little_speech
from graftwork_audio.text import FrontEnd
from graftwork_audio.vocoders import describe_fit
from graftwork_audio.waves import load_audio
from graftwork_text2semantic.codes import Codebooks, encode_takes, read_codes, unigram_entropy, units_of_frames
from graftwork_text2semantic.teaching import TEACHER, load_teacher_items, store_teacher_items, teacher_examples
from graftwork_text2semantic.texts import NO_UNITS, TextTask

log = logging.getLogger("graftwork")

NO_SPEAKER = -1

_FASTEST_SPEECH = 80
"""Characters a second, several times what anyone can say."""
_FRAMES_FOR_ENTROPY = 2_000_000
_MOST_TAKES, _SECONDS_OF_TAKES = 8, 3600
_CLIPS_AT_ONCE = 16
_SECONDS_WITHOUT_ALIGNMENT = 50 * 3600
_TEACHER_NAME = "the teacher"


class Take(NamedTuple):
    """One training example: a clip's text, with one of its encodings."""

    prompt: np.ndarray
    speaker: int
    codes: np.ndarray
    """[frames, codebooks]"""
    units: np.ndarray
    places: np.ndarray
    """[frames]: the index of each frame's unit, if the run is aligned."""


@dataclass
class _CorpusAndTeacher:
    """Can be iterated repeatedly, without holding the corpus in memory."""

    corpus: Iterable[Example]
    teacher_clips: list[Example]

    def __iter__(self) -> Iterator[Example]:
        yield from self.corpus
        yield from self.teacher_clips


class ReadingTask(TextTask):
    formats = f"{FORMATS}\nA record may have codes instead of audio: a list, a list per codebook, or a .npy path."

    def __init__(self, settings: Any, assets: Assets, base: Base | None) -> None:
        super().__init__(settings, assets, base)
        self.monitor = settings.monitor
        self._judge = Judge(settings)

    @abstractmethod
    def room(self, prompt: np.ndarray, units: np.ndarray) -> int:
        """The frames that fit in the context beside the text and the end token."""

    @abstractmethod
    def fit_model(self, examples: Iterable[Example]) -> None:
        """The task's own part of `fit`, which chooses the codec. The teacher's examples are among these."""

    @functools.cached_property
    def aligner(self) -> Aligner:
        return Aligner.load(self.assets, self.units)

    @property
    def frame_seconds(self) -> float:
        return self.codec.hop / self.codec.sample_rate if self.codec else 0.0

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

    def unload_codec(self) -> None:
        """Free a pretrained codec's hundreds of megabytes for the training steps. It is loaded again on demand."""
        if (codec := vars(self).get("codec")) and not codec.fitted:
            del self.codec

    # Data

    def read(self, source: graftwork.Source) -> Iterator[Example]:
        settings = self.settings
        # Nothing says which codec made the codes beside a clip. A run that has a codec encodes the clip itself.
        has_codec = settings.codec or settings.is_aligned or stored_codec(self.assets)
        examples = read_corpus(
            source, settings, codes=True, prefer_codes=not has_codec, descriptions=self.describes_voices
        )
        for example in self._judge.noting_recordings(examples, source):
            values = dict(example.values)
            try:
                if "codes" in values and settings.is_aligned:
                    raise UserError("aligning needs the recording. Give it in place of codes, or set task.align=false.")
                if "codes" in values:
                    codes = read_codes(values["codes"], settings.codes_in_frame, settings.codebook_size)
                    values["codebooks"] = codes.shape[1]
                elif len(values["text"]) > _FASTEST_SPEECH * values["seconds"]:
                    raise UserError(
                        f"the text's {len(values['text']):,} characters cannot be said in the clip's "
                        f"{values['seconds']:.2f} seconds. Check that they belong together."
                    )
            except UserError as error:
                source.reject(example.place, str(error))
            else:
                yield replace(example, values=values)

    def fit(self, examples: Iterable[Example]) -> None:
        settings = self.settings
        is_from_scratch = self.base is None and "codebooks" not in self.assets
        if settings.front_end:
            self.language = FrontEnd.fit(self.assets, settings.front_end, examples, settings.language).language
        else:
            self.language = fitting_language(examples, settings.language, self.language)
        self.assets.save("language", {"code": self.language})
        Speakers.fit(self.assets, examples)
        seconds = sum(example.values.get("seconds", 0) for example in examples)
        takes = min(round(_SECONDS_OF_TAKES / seconds), _MOST_TAKES) if seconds else 1
        self.assets.save("takes", {"count": settings.takes or max(1, takes)})

        teacher_clips = self._teacher_examples(examples) if settings.teacher else []
        all_examples = _CorpusAndTeacher(examples, teacher_clips)
        if settings.front_end:
            texts = (example.values["text"] for example in all_examples)
            words = texts if settings.front_end == "ipa" else map(self.in_words, texts)
            FrontEnd.load(self.assets).extended(words).store(self.assets)
        self.fit_model(all_examples)
        if settings.is_aligned:
            self._fit_aligner(all_examples)
        if teacher_clips:
            self._encode_teacher_clips(teacher_clips)
        elif is_from_scratch and settings.is_aligned:
            warn_of_little_speech(examples)
        if is_from_scratch and not settings.is_aligned and 0 < seconds < _SECONDS_WITHOUT_ALIGNMENT:
            log.warning(
                "Without an alignment, a new model needs about 100 hours of speech to say sentences that it has not "
                "heard. With less, use --preset small task.front_end=phonemes."
            )

    def _teacher_examples(self, examples: Iterable[Example]) -> list[Example]:
        rates = Counter(example.values["rate"] for example in examples if "audio" in example.values)
        if not rates:
            raise UserError(
                "task.teacher: it needs a corpus of recordings, and this one has precomputed codes. Leave it out."
            )
        teacher = Teacher(self.settings, self.language)
        log.info("%s", teacher.describe())
        return teacher_examples(teacher, rates.most_common(1)[0][0])

    def _fit_aligner(self, examples: Iterable[Example]) -> None:
        clips = []
        for example in examples:
            with suppress(UserError):  # `prepare` will report the row
                clips.append((example.values["audio"], self.read_text(example.values["text"], "").units))
        Aligner.fit(self.units, clips).store(self.assets)

    def _encode_teacher_clips(self, examples: list[Example]) -> None:
        items = []
        for example, codes in track(self._with_codes(examples, 1), "Encoding the teacher's clips", len(examples)):
            with suppress(UserError):  # a sentence that is too long is left out
                items.append(self._item(example, codes, TEACHER))
        if 2 * len(items) < len(examples):
            raise UserError("task.teacher: most of its sentences are too long for the context. Raise task.max_length.")
        store_teacher_items(self.assets, items)

    @functools.cached_property
    def _teacher_items(self) -> list[dict[str, Any]]:
        return load_teacher_items(self.assets) if self.settings.teacher else []

    @functools.cached_property
    def _takes(self) -> int:
        return self.settings.takes or self.assets.load("takes")["count"]

    def prepare(self, examples: Sequence[Example]) -> Iterator[Mapping[str, Any] | Problem]:
        # Encoding happens outside the `try`, because a codec's error must not be reported as a bad row.
        for example, codes in self._with_codes(examples, self._takes):
            try:
                yield self._item(example, codes, self.speakers.of_example(example))
            except UserError as error:
                yield Problem(example.place, str(error))

    def _with_codes(self, examples: Sequence[Example], takes: int) -> Iterator[tuple[Example, np.ndarray | None]]:
        """Yield each example with its clip's codes. They are `None` if it has no audio, or the run has no codec."""
        for start in range(0, len(examples), _CLIPS_AT_ONCE):
            group = examples[start : start + _CLIPS_AT_ONCE]
            codes = {}
            paths = [example.values["audio"] for example in group if "audio" in example.values]
            if paths and self.codec:
                clips = [load_audio(path, self.codec.sample_rate) for path in paths]
                codes = dict(zip(paths, encode_takes(self.codec, clips, takes), strict=True))
            for example in group:
                yield example, codes.get(example.values.get("audio"))

    def _item(self, example: Example, codes: np.ndarray | None, speaker: int) -> dict[str, Any]:
        values = example.values
        if "codes" in values:
            codes = read_codes(values["codes"], self.codebooks.count, self.codebooks.size)
            codes = codes[:, None].repeat(self._takes, 1)
        if codes is None:
            raise UserError("the row has audio, but the run has no codec. Give its codes, or train with task.codec.")
        if not len(codes):
            raise UserError("the clip is shorter than one of the codec's frames. Remove it.")
        text = self.read_text(values["text"], values.get("voice_description") or self._speaker_name(speaker))
        if len(codes) > (room := self.room(text.prompt, text.units)):
            raise UserError(
                f"too long for the context: its {len(text.prompt):,} prompt tokens leave room for "
                f"{max(0, room):,} frames, and it has {len(codes):,}. "
                "Cut the clip into sentences, or raise task.max_length."
            )
        item = {"prompt": text.prompt, "codes": codes.astype(np.min_scalar_type(self.codebooks.size - 1))}
        if self.settings.is_aligned:
            ends = self.aligner.ends(values["audio"], text.units)
            item |= {"units": text.units, "places": units_of_frames(ends / self.frame_seconds, *codes.shape[:2])}
        seconds = len(codes) * self.frame_seconds
        return item | {"text": values["text"], "speaker": speaker, "seconds": seconds, "audio": values.get("audio", "")}

    def validate(self, dataset: Dataset, batch_size: int) -> None:
        super().validate(dataset, batch_size)
        if self.settings.word_errors and not self.codec:
            raise UserError("task.word_errors: without a codec there is nothing to hear. Set task.codec.")
        self._judge.check(self.language)

    def _speaker_name(self, speaker: int) -> str:
        if speaker == TEACHER:
            return _TEACHER_NAME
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
            f"({stored_codec(self.assets) or 'precomputed, without a codec'}); unigram entropy {entropy:.3f} nats a "
            "code"
        )

    def render(self, item: Item, dataset: Dataset) -> str:
        prompt = item["prompt"].tolist()
        shown = self.tokenizer.decode(prompt) if self.tokenizer else item["text"]
        if self.settings.is_aligned:
            lengths = np.bincount(item["places"][:, 0], minlength=len(item["units"]))
            timed = zip(item["units"], lengths, strict=True)
            shown = " ".join(f"{self.units.spelling(unit[None]) or '_'}×{length}" for unit, length in timed)
        speaker = f" by {name}" if (name := self._speaker_name(item["speaker"])) else ""
        first = ", ".join(str(frame) for frame in item["codes"][:4, 0].tolist())
        return f"{shown!r} ({len(prompt)} tokens){speaker}, then {len(item['codes'])} frames: {first}, …"

    def take(self, item: Item, generator: torch.Generator) -> Take:
        """One of the item's encodings. In training, it may be a clip of the teacher's instead."""
        clip = or_teacher(item, self._teacher_items, self.settings)
        number = int(torch.randint(clip["codes"].shape[1], (), generator=generator)) if item.step else 0
        codes = np.asarray(clip["codes"][:, number], np.int64)
        places = clip["places"][:, number] if "places" in clip else np.zeros(0, np.int64)
        return Take(clip["prompt"], int(clip["speaker"]), codes, clip.get("units", NO_UNITS), places)
