"""Whisper over a recording's clips. It is the slow part, so each batch is saved."""

from __future__ import annotations

import functools
import itertools
import logging
import re
import zlib
from collections.abc import Callable, Sequence

import torch

from graftwork import Inference, track
from graftwork_audio.cutting.clips import Clip
from graftwork_audio.cutting.pauses import Speech
from graftwork_audio.cutting.recording import Recording
from graftwork_audio.cutting.state import State
from graftwork_audio.judging.transcribing import Transcriber

log = logging.getLogger("graftwork")

_BATCH, _FOR_LANGUAGE = 8, 4
_UNSURE = -0.8
"""The mean log-probability of a text's tokens. Clear speech is near -0.2, and Whisper itself gives up at -1."""
_REPETITIVE = 2.4
"""Whisper's own bound on how well a text may compress."""


class Listener:
    def __init__(self, name: str, language: str | None, device: str, save: Callable[[State], None]) -> None:
        self._name, self._language, self._device, self._save = name, language, device, save

    def hear(self, recording: Recording, speech: Speech, clips: Sequence[Clip], state: State) -> None:
        """Fill in `heard` of clips that are in order, and the state's `language`."""
        if state.heard_with != (own := f"{self._name} {self._language}"):
            language = (
                self._transcriber.code(self._language) if self._language else self._detect(recording, speech, clips)
            )
            state.heard_with, state.language, state.heard = own, language, {}
        waiting = [clip for clip in clips if _key(clip) not in state.heard]
        waves = (torch.tensor(part) for part in recording.parts(speech.with_margins(clip.span) for clip in waiting))
        batches = [waiting[start : start + _BATCH] for start in range(0, len(waiting), _BATCH)]
        for batch in track(batches, f"{recording.path.name}: transcribing, {_BATCH} clips at a time", len(batches)):
            heard = self._transcriber.scored(list(itertools.islice(waves, _BATCH)), recording.rate, state.language)
            state.heard |= zip(map(_key, batch), heard, strict=True)
            self._save(state)
        for clip in clips:
            clip.heard = state.heard[_key(clip)][0]

    def _detect(self, recording: Recording, speech: Speech, clips: Sequence[Clip]) -> str:
        spans = [speech.with_margins(clip.span) for clip in spread(clips, _FOR_LANGUAGE)]
        language = self._transcriber.detect([torch.tensor(part) for part in recording.parts(spans)], recording.rate)
        log.info('%s: its language sounds like "%s". If it is another, give --language.', recording.path, language)
        return language

    @functools.cached_property
    def _transcriber(self) -> Transcriber:
        return Transcriber(self._name, Inference(self._device).device)


def spread(clips: Sequence[Clip], count: int) -> list[Clip]:
    """A sample of clips from all over a recording, or all of them."""
    return [clips[place] for place in sorted({(2 * n + 1) * len(clips) // (2 * count) for n in range(count)}) if clips]


def take_heard(clip: Clip, state: State) -> None:
    """With no transcript, Whisper's text is the clip's, unless it shows one of Whisper's known failures."""
    clip.text, encoded = clip.heard, clip.heard.encode()
    if not any(map(str.isalnum, clip.text)) or re.search(r"[\[\]♪♫*]|^\(.*\)$", clip.text):
        clip.doubt = "no words: music or noise was heard"
    elif state.heard[_key(clip)][1] < _UNSURE or "\ufffd" in clip.text:
        clip.doubt = "unclear: the transcriber is unsure of its text"
    elif len(encoded) > _REPETITIVE * len(zlib.compress(encoded)):
        clip.doubt = "unclear: the transcriber repeats itself"


def _key(clip: Clip) -> str:
    return f"{clip.span.start:.3f} {clip.span.end:.3f}"
