"""Transcribes a recording's clips with Whisper. This is the slow part, so progress is saved after each batch."""

from __future__ import annotations

import functools
import itertools
import logging
import re
import zlib
from collections.abc import Callable, Sequence

from graftwork import Inference, track
from graftwork_audio.cutting.clips import Clip
from graftwork_audio.cutting.pauses import Speech
from graftwork_audio.cutting.state import State
from graftwork_audio.judging.transcribing import Transcriber
from graftwork_audio.waves import batched

log = logging.getLogger("graftwork")

_BATCH, _FOR_LANGUAGE = 8, 4
_MIN_SCORE = -0.8
"""The mean log-probability of a text's tokens. Clear speech is near -0.2, and Whisper itself gives up at -1."""
_MAX_COMPRESSION = 2.4
"""Whisper's own limit on a text's compression ratio. A text above it is repetitive."""


class Listener:
    def __init__(self, name: str, language: str | None, device: str, save: Callable[[State], None]) -> None:
        self._name, self._language, self._device, self._save = name, language, device, save

    def hear(self, speech: Speech, clips: Sequence[Clip], state: State) -> None:
        """Set each clip's `heard`, and the state's `language`. The clips must be in order of time."""
        recording, heard_with = speech.recording, f"{self._name} {self._language}"
        if state.heard_with != heard_with:
            state.language = self._transcriber.code(self._language) if self._language else self._detect(speech, clips)
            state.heard_with, state.heard = heard_with, {}
        pending = [clip for clip in clips if _key(clip) not in state.heard]
        waves = speech.samples(clip.span for clip in pending)
        batches = list(batched(pending, _BATCH))
        for batch in track(batches, f"{recording.path.name}: transcribing, {_BATCH} clips at a time", len(batches)):
            heard = self._transcriber.scored(list(itertools.islice(waves, _BATCH)), recording.rate, state.language)
            state.heard |= zip(map(_key, batch), heard, strict=True)
            self._save(state)
        for clip in clips:
            clip.heard = state.heard[_key(clip)][0]

    def _detect(self, speech: Speech, clips: Sequence[Clip]) -> str:
        waves = list(speech.samples(clip.span for clip in spread(clips, _FOR_LANGUAGE)))
        language = self._transcriber.detect(waves, speech.recording.rate)
        path = speech.recording.path
        log.info('%s: its language sounds like "%s". If it is another, give --language.', path, language)
        return language

    @functools.cached_property
    def _transcriber(self) -> Transcriber:
        return Transcriber(self._name, Inference(self._device).device)


def spread(clips: Sequence[Clip], count: int) -> list[Clip]:
    """Up to `count` evenly spaced clips."""
    return [clips[index] for index in sorted({(2 * n + 1) * len(clips) // (2 * count) for n in range(count)})]


def use_whisper_text(clip: Clip, state: State) -> None:
    """Without a transcript, use Whisper's text. Reject the clip if that shows one of Whisper's known failures."""
    clip.text, encoded = clip.heard, clip.heard.encode()
    if not any(map(str.isalnum, clip.text)) or re.search(r"[\[\]♪♫*]|^\(.*\)$", clip.text):
        clip.doubt = "no words: music or noise was heard"
    elif state.heard[_key(clip)][1] < _MIN_SCORE or "\ufffd" in clip.text:
        clip.doubt = "unclear: the transcriber is unsure of its text"
    elif len(encoded) > _MAX_COMPRESSION * len(zlib.compress(encoded)):
        clip.doubt = "unclear: the transcriber repeats itself"


def _key(clip: Clip) -> str:
    return f"{clip.span.start:.3f} {clip.span.end:.3f}"
