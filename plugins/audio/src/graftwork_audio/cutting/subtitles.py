"""SubRip and WebVTT cues, and the clips that their times give."""

from __future__ import annotations

import bisect
import html
import itertools
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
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
    """Those that have words, in order of time."""
    blocks = list(_without_repeats(_blocks(path)))
    labelled = iter(split_labels([line for block in blocks for line in block.lines]))
    cues: list[Cue] = []
    label = ""
    for block in blocks:
        names, lines = zip(*itertools.islice(labelled, len(block.lines)), strict=True)
        voices = [*block.voices, *filter(None, names)]
        starts_turn = bool(_TURN.match(lines[0]))
        # A label is written where the speaker changes, and holds until the next change. A voice tag has one cue.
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


def _blocks(path: Path) -> Iterator[_Block]:
    """A cue's text ends at an empty line. What follows up to the next times is a number, a name or a note.

    pysubs2 is no help here: it takes WebVTT's names and notes for the text of the cue before them.
    """
    block, is_open = None, False
    is_subrip = path.suffix.lower() == ".srt"
    for number, line in enumerate(Source(path).text().split("\n"), start=1):
        if _LIKE_TIMES.match(line):
            if block:
                if is_open and block.lines and block.lines[-1].strip().isdigit():
                    block.lines.pop()  # the empty line is missing, and this is the next cue's number
                yield _without_markup(block)
            place = f"{path}:{number}"
            block, is_open = _Block(_span(line, place), place, [], []), True
        elif block and not line.strip():
            is_open = is_open and not block.lines and bool(line)  # automatic captions begin with a line of one space
        elif block and (is_open or (is_subrip and not line.strip().isdigit())):  # SubRip has no names or notes
            block.lines.append(line)
    if block:
        yield _without_markup(block)


def _without_markup(block: _Block) -> _Block:
    voices = [html.unescape(name.strip()) for line in block.lines for name in _VOICE.findall(line)]
    lines = [html.unescape(_MARKUP.sub("", line)).strip() for line in block.lines]
    return block._replace(lines=list(filter(None, lines)), voices=voices)


def _without_repeats(blocks: Iterable[_Block]) -> Iterator[_Block]:
    """Each word once, however captions show it again: scrolling, growing word by word, or with a moving highlight."""
    held, shown = None, [""]
    for block in blocks:
        if not block.lines:
            continue
        follows = held is not None and abs(block.span.start - held.span.end) < _SAME_TIME
        before, shown = shown, block.lines
        grows = len(shown) == len(before) and f"{' '.join(shown)} ".startswith(f"{' '.join(before)} ")
        is_passing = block.span.seconds < 0.05  # automatic captions show a line alone while they scroll
        if held and follows and grows and not is_passing:
            kept = shown[len(before) - len(held.lines) :]
            held = held._replace(span=Span(held.span.start, block.span.end), lines=kept)
            continue
        if follows and shown[0] == before[-1]:
            block = block._replace(lines=shown[1:])
        if held and held.lines:
            yield held
        held = block
    if held and held.lines:
        yield held


def _span(line: str, place: str) -> Span:
    if not (found := _TIMES.match(line)):
        raise UserError(
            "these are not a start and an end time. Write them as 00:00:01,000 --> 00:00:03,500.", place=place
        )
    times = found.groups("0")[:4], found.groups("0")[4:]
    return Span(*(3600 * int(h) + 60 * int(m) + float(f"{s}.{part}") for h, m, s, part in times))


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
    """Neighbours of one speaker make one clip where the pause between them does not end a sentence."""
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
