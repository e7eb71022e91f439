"""Turns recordings into a corpus: finds the pauses, gives each clip its text, and writes the clips that pass."""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graftwork import Source, UserError, track
from graftwork_audio.cutting.clips import Clip, check_length, check_outliers, is_clipped, normalised
from graftwork_audio.cutting.inputs import SUBTITLES, UNNAMED, Input
from graftwork_audio.cutting.listening import Listener, spread, use_whisper_text
from graftwork_audio.cutting.output import NOT_HEARD, Corpus, NewClip
from graftwork_audio.cutting.pauses import MARGINS, Speech, find_speech, group
from graftwork_audio.cutting.recording import Recording, Span
from graftwork_audio.cutting.state import CutWith, State, digest_of, span_of
from graftwork_audio.cutting.subtitles import clips_of_cues, read_cues
from graftwork_audio.cutting.transcript import Transcript
from graftwork_audio.judging.transcribing import DEFAULT_TRANSCRIBER
from graftwork_audio.speakers import spoken_time
from graftwork_audio.waves import wav_bytes

log = logging.getLogger("graftwork")

_TRIAL_CLIPS = 16
"""How many clips are transcribed first, to check that the transcript matches before hours are spent on the rest."""
_MAX_TEXT_BYTES = 20_000_000
"""A clip that is out of order is searched for in the whole transcript. A long novel has 3 MB."""


@dataclass(frozen=True)
class Options:
    transcriber: str | None
    language: str | None
    max_seconds: float
    device: str
    replace: bool
    may_relabel: bool
    """Whether --speaker also applies to clips that were cut earlier. It does for a recording that is named alone."""


class Cutter:
    def __init__(self, out: Path, options: Options) -> None:
        self._corpus, self._options = Corpus(out), options
        self._longest = options.max_seconds - MARGINS
        name = options.transcriber or DEFAULT_TRANSCRIBER
        self._listener = Listener(name, options.language, options.device, self._corpus.save)
        self._transcript = functools.lru_cache(maxsize=1)(Transcript)  # many recordings may share one
        self._not_relabelled: list[Path] = []

    def run(self, inputs: Sequence[Input]) -> None:
        """Cut all recordings. One that cannot be used is reported, and does not stop the others."""
        self._texts = {text: _read_text(text) for text in dict.fromkeys(each.text for each in inputs if each.text)}
        done: dict[str, Input] = {}
        failed: list[tuple[Input, UserError]] = []
        with self._corpus.held():
            for each in inputs:
                try:
                    recording = Recording(each.recording)
                    digest = digest_of(each.recording)
                    if digest in done:
                        log.warning("%s is a copy of %s, and is skipped.", each.recording, done[digest].recording)
                        continue
                    state = self._corpus.state(digest, each.recording)
                    self._cut(self._with_earlier_speaker(each, state), recording, state)
                    done[digest] = each
                except UserError as error:
                    if error.place not in (str(each.recording), str(each.text)):  # such as a bad model or a full disk
                        raise
                    failed.append((each, error))
            if not done:
                raise UserError("\n".join(str(error) for _, error in failed))
            self._handle_earlier_versions(done)
            self._finish(done, failed)

    def _with_earlier_speaker(self, each: Input, state: State) -> Input:
        """A folder is often cut again to add a recording of someone else, and that must not relabel the others."""
        if not state.cut_with or not state.clips or self._options.may_relabel:
            return each
        speaker = CutWith.parse(state.cut_with).speaker
        if each.speaker not in (speaker, UNNAMED):
            self._not_relabelled.append(each.recording)
        was_given = speaker != UNNAMED and all(clip["speaker"] == speaker for clip in state.clips)
        return replace(each, speaker=speaker, is_speaker_given=was_given)

    def _cut(self, each: Input, recording: Recording, state: State) -> None:
        options = self._options
        text = digest_of(each.text) if each.text else None
        cut_with = str(CutWith(text, each.speaker, options.transcriber, options.language, options.max_seconds))
        if state.cut_with == cut_with:
            log.info("%s: it is cut already.", each.recording)
            return
        speech = find_speech(recording, self._longest)
        if recording.damaged:
            log.warning("%s: damaged packets (%d) are skipped. Listen to its clips.", each.recording, recording.damaged)
        said: list[tuple[int, int]] = []
        if each.text and each.text.suffix.lower() in SUBTITLES and not options.transcriber:
            clips = self._by_subtitles(each.text, speech)
        else:
            clips, said = self._by_whisper(each.text, speech, state)
            check_outliers(clips, speech)

        if unrecorded := self._corpus.unrecorded_clips(state):
            # The first release recorded no hashes. Making its clips again shows which of them the user has changed.
            spans = [span_of(clip) for clip in unrecorded]
            for row, span, samples in zip(unrecorded, spans, recording.parts(spans), strict=True):
                self._corpus.record(row, _wav(samples, speech, speech.without_margins(span)))
        written = self._corpus.write_clips(state, each.recording, _new_clips(each, speech, clips))
        state.clips, state.said, state.cut_with = written, said, cut_with
        state.left_out = [_left_out(clip, each.recording) for clip in clips if clip.doubt]
        self._corpus.save(state)
        source = each.text or options.transcriber or DEFAULT_TRANSCRIBER
        log.info("%s: kept %d of %d clips, with texts from %s.", each.recording, len(state.clips), len(clips), source)

    def _by_subtitles(self, text: Path, speech: Speech) -> list[Clip]:
        clips = clips_of_cues(read_cues(text), speech.runs, self._longest)
        for clip in clips:
            check_length(clip, self._longest)
        check_outliers(clips, speech)
        if sum(len(clip.text) for clip in clips if not clip.doubt) < sum(len(clip.text) for clip in clips) / 2:
            raise UserError(
                f"most of its times do not fit the pauses of {speech.recording.path}. If these are its subtitles, "
                f"have their words matched instead, with --transcriber {DEFAULT_TRANSCRIBER}.",
                place=str(text),
            )
        return clips

    def _by_whisper(self, text: Path | None, speech: Speech, state: State) -> tuple[list[Clip], list[tuple[int, int]]]:
        runs = speech.runs
        clips = [Clip(Span(runs[part[0]].start, runs[part[-1]].end)) for part in group(runs, self._longest)]
        for clip in clips:
            check_length(clip, self._longest)
        if not (usable := [clip for clip in clips if not clip.doubt]):
            return clips, []
        if text is None:
            self._listener.hear(speech, usable, state)
            for clip in usable:
                use_whisper_text(clip, state)
            return clips, []

        tried = spread(usable, _TRIAL_CLIPS)
        self._listener.hear(speech, tried, state)
        transcript = self._transcript(self._texts[text], state.language)
        if not any(transcript.has(clip.heard) for clip in tried):
            heard = max((clip.heard for clip in tried), key=len)
            raise UserError(
                f'it is not what {speech.recording.path} says, which was heard as "{heard[:80]}". '
                "Give the right transcript, or move this one away to have Whisper write the texts. "
                "If Whisper misheard, give --language, or a larger --transcriber.",
                place=str(text),
            )
        self._listener.hear(speech, usable, state)
        return clips, transcript.match(usable)

    def _handle_earlier_versions(self, done: dict[str, Input]) -> None:
        """Handle clips cut from an earlier file at the same path. Only the user knows if the new file replaces it."""
        states = self._corpus.states
        current = {states[digest].path: each.recording for digest, each in done.items() if states[digest].clips}
        for state in states.values():
            if state.digest in done or state.path not in current or not state.cut_with or not state.clips:
                continue
            if self._options.replace:
                self._corpus.withdraw(state, current[state.path])
            else:
                log.warning(
                    "%s: the corpus also has %d clips of an earlier file of this name, and keeps them. "
                    "If this file replaces that one, run the command again with --replace.",
                    current[state.path],
                    len(state.clips),
                )

    def _finish(self, done: dict[str, Input], failed: Sequence[tuple[Input, UserError]]) -> None:
        corpus = self._corpus
        left_out = [*corpus.rows("left_out"), *self._unheard_passages(done)]
        unusable = [{"recording": str(each.recording), "reason": str(error)} for each, error in failed]
        clips = corpus.update_metadata()
        report = corpus.write_left_out(unusable + left_out)
        if self._not_relabelled:
            log.warning(
                "Recordings that were cut earlier keep their speaker (%d, such as %s). "
                "To relabel one, name it alone with --speaker, or edit metadata.jsonl.",
                len(self._not_relabelled),
                self._not_relabelled[0],
            )
        for each, error in failed:
            log.warning("%s Nothing of %s is cut.", error, each.recording.name)
        reasons = Counter(row["reason"].partition(":")[0] for row in left_out)
        counts = ", ".join(f"{reason} ({count:,})" for reason, count in reasons.most_common())
        if not corpus.rows("clips"):
            raise UserError(f"no clip is good enough: {counts}. See {report}.")
        if earlier := sum(bool(state.clips) for digest, state in corpus.states.items() if digest not in done):
            log.info("The corpus also keeps the clips of recordings that were cut into it earlier (%d).", earlier)
        if reasons:
            log.info("Left out: %s. See %s.", counts, report)
        seconds = sum(row["seconds"] for row in clips)
        speakers = ", ".join(dict.fromkeys(str(row["speaker"]) for row in clips))
        log.info("Clips: %s, %s in all. Speakers: %s.", f"{len(clips):,}", spoken_time(seconds), speakers)

    def _unheard_passages(self, done: dict[str, Input]) -> Iterator[dict[str, Any]]:
        """Recordings may share a transcript. Offsets in it depend on the language that spells out its numbers."""
        said: dict[tuple[Path, str], list[tuple[int, int]]] = {}
        for digest, each in done.items():
            if each.text and (state := self._corpus.states[digest]).said:
                said.setdefault((each.text, state.language), []).extend(state.said)
        for (text, language), stretches in said.items():
            for passage in self._transcript(self._texts[text], language).unsaid(stretches):
                yield {"transcript": str(text), "reason": NOT_HEARD, "text": passage}


def _new_clips(each: Input, speech: Speech, clips: Sequence[Clip]) -> Iterator[NewClip]:
    kept = [clip for clip in clips if not clip.doubt]
    waves = track(speech.samples(clip.span for clip in kept), f"{each.recording.name}: writing clips", len(kept))
    for clip, samples in zip(kept, waves, strict=True):
        if is_clipped(samples):
            clip.doubt = "distorted: over 1% of its samples are at full scale"
            continue
        speaker = each.speaker if each.is_speaker_given else clip.speaker or each.speaker
        yield NewClip(speech.with_margins(clip.span), clip.text, speaker, _wav(samples, speech, clip.span))


def _read_text(path: Path) -> str:
    if path.is_file() and path.stat().st_size > _MAX_TEXT_BYTES:
        cause = f"it is larger than {_MAX_TEXT_BYTES // 10**6} MB. Give each recording a text of its own."
        raise UserError(cause, place=str(path))
    if path.suffix.lower() in SUBTITLES:
        return "\n".join(cue.text for cue in read_cues(path))
    text = Source(path).text()
    if not any(map(str.isalnum, text)):
        raise UserError("it has no words. Fill it in, or delete it to have Whisper write the texts.", place=str(path))
    return text


def _wav(samples: np.ndarray, speech: Speech, span: Span) -> bytes:
    rate = speech.recording.rate
    return wav_bytes(normalised(samples, speech.level(span), rate), rate)


def _left_out(clip: Clip, recording: Path) -> dict[str, Any]:
    times = {"start": round(clip.span.start, 2), "end": round(clip.span.end, 2)}
    return {"recording": str(recording), **times, "reason": clip.doubt, "text": clip.text, "heard": clip.heard}
