"""SubRip and WebVTT cues, and the clips that their times give."""

from __future__ import annotations

import bisect
import html
import itertools
import logging
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from graftwork import Source, UserError
from graftwork_audio.cutting.clips import Clip
from graftwork_audio.cutting.labels import split_labels
from graftwork_audio.cutting.pauses import group
from graftwork_audio.cutting.recording import Span

log = logging.getLogger("graftwork")

_TIME = r"(?:(\d{1,3}):)?(\d\d?):(\d\d?)(?:[.,](\d{1,3}))?"
_TIMES = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}(?:\s|$)")
_LIKE_TIMES = re.compile(r"[\s\d:.,;-]*\d:\d[^>]*-->")
_MARKUP = re.compile(r"<r[tp]>[^<>]*|</?[a-zA-Z\d][^<>]*>|\{\\[^{}]*\}")
_VOICE = re.compile(r"<v(?:\.[^\s<>]+)?\s++([^<>]+)>")
_SOUND = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|（[^（）]*）|[♪♫]")
"""Captions for sounds that are not speech: [door slams], (laughs)."""
_TURN = re.compile(r"^(?:[-–—](?!\d)|>>+)\s*")
"""Marks a new speaker's line."""
_SAME_TIME = 0.02
_SLACK = 0.3
"""How far from a pause a cue may begin or end, in seconds."""


class _Block(NamedTuple):
    span: Span
    place: str
    lines: list[str]
    voices: list[str]


@dataclass(frozen=True)
class Cue:
    span: Span
    text: str
    speaker: str
    is_dialogue: bool


def read_cues(path: Path) -> list[Cue]:
    """The cues that have words, in order of time."""
    blocks = _without_repeats(map(_without_markup, _blocks(path)))
    labelled = iter(split_labels([line for block in blocks for line in block.lines]))
    cues: list[Cue] = []
    label = ""
    for block in blocks:
        names, lines = zip(*itertools.islice(labelled, len(block.lines)), strict=True)
        voices = [*block.voices, *filter(None, names)]
        starts_turn = bool(_TURN.match(lines[0]))
        # A speaker label applies until the next change of speaker. A <v> tag applies only to its own cue.
        label = next(filter(None, reversed(names)), "" if starts_turn else label)
        speaker = block.voices[0] if block.voices else label
        changes_inside = any(map(_TURN.match, lines[1:])) or (any(names[1:]) and not names[0])
        is_dialogue = len(set(voices)) > 1 or changes_inside or ">>" in lines[0][2:]
        text = " ".join(_SOUND.sub(" ", " ".join(_TURN.sub("", line) for line in lines)).split())
        if not any(map(str.isalnum, text)):
            continue
        if block.span.seconds < 0:
            log.warning("%s: this cue ends before it starts, so it is left out. Correct its times.", block.place)
        else:
            cues.append(Cue(block.span, text, speaker, is_dialogue))
    if not cues:
        raise UserError(
            "it has no subtitles, which are times such as 00:00:01,000 --> 00:00:03,500 with text below. "
            "If it is a plain transcript, end its name in .txt.",
            place=str(path),
        )
    return sorted(cues, key=lambda cue: cue.span)


def _blocks(path: Path) -> list[_Block]:
    """A cue's text ends at an empty line. What follows up to the next times is a number, a name or a note.

    pysubs2 is no help here: it takes WebVTT's names and notes for the text of the cue before them.
    """
    blocks: list[_Block] = []
    lines: list[str] = []  # the text of the latest cue
    is_open, is_subrip = False, path.suffix.lower() == ".srt"
    for number, line in enumerate(Source(path).text().split("\n"), start=1):
        if _LIKE_TIMES.match(line):
            if is_open and lines and lines[-1].strip().isdigit():
                lines.pop()  # the empty line is missing, and this is the next cue's number
            place = f"{path}:{number}"
            lines, is_open = [], True
            blocks.append(_Block(_span(line, place), place, lines, []))
        elif not line.strip():
            is_open = is_open and not lines and bool(line)  # automatic captions begin with a line of one space
        elif is_open or (is_subrip and not line.strip().isdigit()):  # SubRip has no names or notes
            lines.append(line)
    return blocks


def _without_markup(block: _Block) -> _Block:
    voices = [html.unescape(name.strip()) for line in block.lines for name in _VOICE.findall(line)]
    lines = [html.unescape(_MARKUP.sub("", line)).strip() for line in block.lines]
    return block._replace(lines=list(filter(None, lines)), voices=voices)


def _without_repeats(blocks: Iterable[_Block]) -> list[_Block]:
    """Keep each word once, even if the captions repeat it by scrolling, growing word by word or moving a highlight."""
    kept: list[_Block] = []
    shown = [""]
    for block in blocks:
        if not block.lines:
            continue
        follows = kept and abs(block.span.start - kept[-1].span.end) < _SAME_TIME
        before, shown = shown, block.lines
        grows = len(shown) == len(before) and f"{' '.join(shown)} ".startswith(f"{' '.join(before)} ")
        is_passing = block.span.seconds < 0.05  # automatic captions briefly show a line alone while they scroll
        if follows and grows and not is_passing:
            last = kept.pop()
            lines = shown[len(before) - len(last.lines) :]
            block = last._replace(span=Span(last.span.start, block.span.end), lines=lines)
        elif follows and shown[0] == before[-1]:
            block = block._replace(lines=shown[1:])
        kept.append(block)
    return [block for block in kept if block.lines]


def _span(line: str, place: str) -> Span:
    if not (found := _TIMES.match(line)):
        raise UserError(
            "these are not a start and an end time. Write them as 00:00:01,000 --> 00:00:03,500.", place=place
        )
    times = found.groups("0")[:4], found.groups("0")[4:]
    return Span(*(3600 * int(h) + 60 * int(m) + float(f"{s}.{part}") for h, m, s, part in times))


def clips_of_cues(cues: Sequence[Cue], runs: Sequence[Span], longest: float) -> list[Clip]:
    """Move each cue's edges to the nearest pauses. Cues with no pause between them become one clip."""
    pauses = list(map(Span, [-math.inf, *(run.end for run in runs)], [*(run.start for run in runs), math.inf]))
    clips: list[Clip] = []
    next_pause, pending = 0, list[Cue]()  # pause n lies before run n
    until = 0.0
    for cue, following in itertools.zip_longest(cues, cues[1:]):
        until = max(until, cue.span.end) if pending else cue.span.end
        pending.append(cue)
        if following and following.span.start - until < _SLACK:
            end = _pause_at((until + following.span.start) / 2, pauses)
            if end is None:
                continue
        else:
            end = _pause_at(until, pauses)
        start = _pause_at(pending[0].span.start, pauses)
        clip = Clip(Span(pending[0].span.start, until), " ".join(each.text for each in pending), speaker=cue.speaker)
        if start is not None and start > next_pause and pending[0].span.start - pauses[next_pause].end < _SLACK:
            start = next_pause  # a cue that comes a moment late must not lose its first word
        if start is None or end is None or start < next_pause:
            clip.doubt = "subtitle out of step: it does not begin and end in a pause"
        elif start >= end:
            clip.doubt = "no speech: nothing is said while this subtitle is shown"
        else:
            clip.span, next_pause = Span(runs[start].start, runs[end - 1].end), end
            if any(each.is_dialogue or each.speaker != cue.speaker for each in pending):
                clip.doubt = "several speakers: the subtitles show a dialogue"
        clips.append(clip)
        pending = []
    spans = sorted(clip.span for clip in clips)
    clips += [Clip(run, doubt="no subtitle: speech without text") for run in runs if not run.overlaps_any(spans)]
    return _joined(sorted(clips, key=lambda clip: clip.span), longest)


def _pause_at(time: float, pauses: Sequence[Span]) -> int | None:
    """The index of the pause nearest to `time`, if it is near enough."""

    def distance(number: int) -> float:
        return max(pauses[number].start - time, time - pauses[number].end)

    after = bisect.bisect(pauses, time, key=lambda pause: pause.start)
    nearest = min(range(after - 1, min(after + 1, len(pauses))), key=distance)
    return nearest if distance(nearest) <= _SLACK else None


def _joined(clips: Sequence[Clip], longest: float) -> list[Clip]:
    """Merge neighbouring clips of one speaker if the pause between them does not end a sentence."""
    joined: list[Clip] = []
    for (doubt, speaker), same in itertools.groupby(clips, lambda clip: (clip.doubt, clip.speaker)):
        neighbours = list(same)
        if doubt:
            joined += neighbours
            continue
        for indices in group([clip.span for clip in neighbours], longest):
            span = Span(neighbours[indices[0]].span.start, neighbours[indices[-1]].span.end)
            joined.append(Clip(span, " ".join(neighbours[number].text for number in indices), speaker=speaker))
    return joined
