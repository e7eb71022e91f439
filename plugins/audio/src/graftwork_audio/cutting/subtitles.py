"""SubRip and WebVTT cues, and the clips that their times give."""

from __future__ import annotations

import bisect
import html
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from graftwork import Source, UserError
from graftwork_audio.cutting.clips import Clip
from graftwork_audio.cutting.pauses import group
from graftwork_audio.cutting.recording import Span

_TIME = r"(?:(\d{1,3}):)?(\d\d?):(\d\d?)(?:[.,](\d{1,3}))?"
_TIMES = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}(?:\s|$)")
_MARKUP = re.compile(r"</?[a-zA-Z\d][^<>]*>|\{\\[^{}]*\}")
_VOICE = re.compile(r"<v(?:\.[^\s<>]+)?\s++([^<>]+)>")
_SOUND = re.compile(r"\[[^\[\]]*\]|^\s*\([^()]*\)\s*$|[♪♫]")
"""What subtitles tell of and nobody says: [door slams]."""
_SLACK = 0.3
"""How far from a pause a cue may begin or end, in seconds."""


@dataclass(frozen=True)
class Cue:
    span: Span
    text: str
    speaker: str
    is_dialogue: bool


def read_cues(path: Path) -> list[Cue]:
    """Those that have words, in order of time."""
    cues: list[Cue] = []
    shown, until = "", -1.0
    for span, lines in _blocks(path):
        voices = [name.strip() for line in lines for name in _VOICE.findall(line)]
        lines = [plain for line in lines if (plain := html.unescape(_MARKUP.sub("", line)).strip())]
        # Automatic captions scroll: a cue repeats the last line of the one before.
        repeats = lines[:1] == [shown] and span.start == until and (len(lines) > 1 or span.seconds < 0.05)
        shown, until = lines[-1] if lines else "", span.end
        lines = lines[1:] if repeats else lines
        is_dialogue = len(set(voices)) > 1 or any(line.startswith(("- ", "– ")) for line in lines[1:])
        text = " ".join(_SOUND.sub(" ", " ".join(lines)).split()).removeprefix("- ")
        if any(map(str.isalnum, text)):
            cues.append(Cue(span, text, html.unescape(voices[0]) if voices else "", is_dialogue))
    if not cues:
        raise UserError(
            "it has no subtitles, which are times such as 00:00:01,000 --> 00:00:03,500 with text below. "
            "If it is a plain transcript, end its name in .txt.",
            place=str(path),
        )
    return sorted(cues, key=lambda cue: cue.span)


def _blocks(path: Path) -> Iterator[tuple[Span, list[str]]]:
    """A cue's text ends at an empty line. What follows up to the next times is a number, a name or a note."""
    span, lines, is_open = None, list[str](), False
    is_subrip = path.suffix.lower() == ".srt"
    for number, line in enumerate(Source(path).text().split("\n"), start=1):
        if "-->" in line:
            if span:  # where the empty line is missing, the next cue's number is no text
                yield span, lines[:-1] if is_open and lines[1:] and lines[-1].strip().isdigit() else lines
            span, lines, is_open = _span(line, f"{path}:{number}"), [], True
        elif not line.strip():
            is_open = is_open and not lines and bool(line)  # automatic captions begin with a line of one space
        elif is_open or (is_subrip and not line.strip().isdigit()):  # SubRip has no names or notes
            lines.append(line)
    if span:
        yield span, lines


def _span(line: str, place: str) -> Span:
    if found := _TIMES.match(line):
        times = found.groups("0")[:4], found.groups("0")[4:]
        span = Span(*(3600 * int(h) + 60 * int(m) + float(f"{s}.{part}") for h, m, s, part in times))
        if span.seconds >= 0:
            return span
    raise UserError("these are no start and end. Write them as 00:00:01,000 --> 00:00:03,500.", place=place)


def clips_of_cues(cues: Sequence[Cue], runs: Sequence[Span], longest: float) -> list[Clip]:
    """Cues are timed for reading, so each edge moves to its pause. Cues with none between them stay together."""
    pauses = [
        Span(*pair)
        for pair in zip([-math.inf, *(r.end for r in runs)], [*(r.start for r in runs), math.inf], strict=True)
    ]
    clips: list[Clip] = []
    taken, waiting = 0, list[Cue]()  # pause n lies before run n
    until = 0.0
    for cue, following in itertools.zip_longest(cues, cues[1:]):
        until = max(until, cue.span.end) if waiting else cue.span.end
        waiting.append(cue)
        if following and following.span.start - until < _SLACK:
            end = _pause_at((until + following.span.start) / 2, pauses)
            if end is None:
                continue
        else:
            end = _pause_at(until, pauses)
        start = _pause_at(waiting[0].span.start, pauses)
        clip = Clip(Span(waiting[0].span.start, until), " ".join(each.text for each in waiting), speaker=cue.speaker)
        if start is not None and start > taken and waiting[0].span.start - pauses[taken].end < _SLACK:
            start = taken  # a cue that comes a moment late must not lose its first word
        if start is None or end is None or start < taken:
            clip.doubt = "subtitle out of step: it does not begin and end in a pause"
        elif start >= end:
            clip.doubt = "no speech: nothing is said while this subtitle is shown"
        else:
            clip.span, taken = Span(runs[start].start, runs[end - 1].end), end
            if any(each.is_dialogue or each.speaker != cue.speaker for each in waiting):
                clip.doubt = "several speakers: the subtitles show a dialogue"
        clips.append(clip)
        waiting = []
    return _joined(sorted([*clips, *_without_text(clips, runs)], key=lambda clip: clip.span), longest)


def _pause_at(time: float, pauses: Sequence[Span]) -> int | None:
    def distance(number: int) -> float:
        return max(pauses[number].start - time, time - pauses[number].end)

    after = bisect.bisect(pauses, time, key=lambda pause: pause.start)
    nearest = min(range(after - 1, min(after + 1, len(pauses))), key=distance)
    return nearest if distance(nearest) <= _SLACK else None


def _without_text(clips: Sequence[Clip], runs: Sequence[Span]) -> Iterator[Clip]:
    spans = sorted(clip.span for clip in clips)
    for run in runs:
        before = bisect.bisect_left(spans, run.end, key=lambda span: span.start)
        if not before or spans[before - 1].end <= run.start:
            yield Clip(run, doubt="no subtitle: speech without text")


def _joined(clips: Sequence[Clip], longest: float) -> list[Clip]:
    """Neighbours of one speaker make one clip where the pause between them is no sentence's end."""
    joined: list[Clip] = []
    for (doubt, speaker), same in itertools.groupby(clips, lambda clip: (clip.doubt, clip.speaker)):
        row = list(same)
        if doubt:
            joined += row
            continue
        for own in group([clip.span for clip in row], longest):
            span = Span(row[own[0]].span.start, row[own[-1]].span.end)
            joined.append(Clip(span, " ".join(row[number].text for number in own), speaker=speaker))
    return joined
