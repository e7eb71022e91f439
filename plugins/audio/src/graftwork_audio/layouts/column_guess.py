"""Infers the columns of a list without a header from their content. Without evidence, nothing is guessed."""

from __future__ import annotations

import difflib
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graftwork import Source, UserError
from graftwork_audio.languages import UNSPACED
from graftwork_audio.layouts.columns import SKIP, as_setting, stated_columns
from graftwork_audio.waves import SUFFIXES

_LANGUAGE = re.compile(
    r"(ar|cs|da|de|el|en|es|fa|fi|fr|he|hi|hu|id|it|ja|jp|ko|kr|nl|no|pl|pt|ro|ru|sv|th|tr|uk|vi|zh|cn|yue)([-_]\w\w)?"
    r"|eng|deu|fra|spa|jpn|kor|cmn|zho|english|german|french|spanish|chinese|japanese|korean|russian",
    re.IGNORECASE,
)
_EMOTIONS = {"neutral", "happy", "sad", "angry", "surprise", "surprised", "fear", "fearful", "disgust", "calm"}
# IPA, pinyin with tone numbers, or ARPAbet.
_PHONETIC = re.compile(r".*[\u0250-\u02af\u02c8].*|([A-Za-z]+[0-5] ?){2,}|([A-Z]{1,2}[0-2]?( |$)){2,}")
_SPOKEN_WORDS = re.compile("zero|one|two|three|four|five|six|seven|eight|nine|ten|yes|no", re.IGNORECASE)
"""Words that are common in single-word corpora, and are not names."""
_FEW_ROWS, _MANY_ROWS = 16, 200
"""In a list with few rows, every row may have a different speaker. In one with many, some speaker must repeat."""
_MAX_COLUMNS, _MAX_SUGGESTIONS = 100, 8


@dataclass(frozen=True)
class _Column:
    number: int
    cells: list[str]

    @property
    def values(self) -> set[str]:
        return set(self.cells) - {""}

    def all_match(self, pattern: str | re.Pattern[str]) -> bool:
        return all(re.fullmatch(pattern, value) for value in self.values)

    def wordiness(self) -> float:
        return statistics.fmean(map(_wordiness, self.values))

    def repeats(self) -> bool:
        return len(self.values) <= 0.75 * len(self.cells)

    def is_unspaced(self) -> bool:
        return 2 * sum(bool(re.search(f"[{UNSPACED}]", value)) for value in self.values) > len(self.values)


def guess_columns(place: str, rows: list[list[str]], commas_in_text: bool = False) -> list[str]:
    """The roles that the first rows give evidence for, or a `UserError` with the readings that are possible.

    `commas_in_text`: the separator may be the text's own punctuation.
    """
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    width = min(widths, key=lambda each: (-widths[each], each), default=2)
    if width > _MAX_COLUMNS:
        raise UserError(
            f"{place}: the list has {width:,} columns, and at most {_MAX_COLUMNS} are told apart by their content. "
            "Add a header that names the columns audio, text and speaker."
        )
    # LJSpeech's third column may be empty in most rows.
    triples = [cells for cells in rows if len(cells) == 3]
    if width <= 3 and _are_same_texts([cells[1] for cells in triples], [cells[2] for cells in triples]):
        return stated_columns("ljspeech")

    full = [cells for cells in rows if len(cells) == width]
    columns = [_Column(number, [cells[number] for cells in full]) for number in range(width)]
    clips = next((column for column in columns if _holds_paths(column)), columns[0])
    others = [column for column in columns if column is not clips]
    roles = {clips.number: "path"}
    if width == 2:
        return _in_order(roles | {others[0].number: "text"}, width)

    roles |= _auxiliary_roles(others)
    unknown = [column for column in others if column.number not in roles]
    numbers = [number for number, role in roles.items() if role == "number"]
    if len(numbers) > 1 and clips.repeats():  # parts of long recordings; but is the second an end, or a duration?
        meanings = [{numbers[0]: "start", numbers[1]: second} for second in ("end", "duration")]
        suggestions = [
            suggestion for times in meanings for suggestion in _suggestions(roles | times, unknown, width, False)
        ]
    elif found := _text_and_speaker(unknown, commas_in_text):
        return _in_order(roles | found, width)
    else:
        suggestions = _suggestions(roles, unknown, width, commas_in_text)
    raise UserError(
        f"{place}: it is not clear what the {width} columns are. State them:\n"
        + "".join(f"  {suggestion}\n" for suggestion in suggestions)
        + "Or add a header that names the columns audio, text and speaker."
    )


def _in_order(roles: dict[int, str], width: int) -> list[str]:
    return [roles.get(number, SKIP) for number in range(width)]


def _holds_paths(column: _Column) -> bool:
    return 2 * sum(cell.lower().endswith(SUFFIXES) for cell in column.cells) >= max(1, len(column.cells))


def _auxiliary_roles(columns: list[_Column]) -> dict[int, str]:
    """The columns that are neither text nor speaker: empty ones, durations, languages, emotions and splits."""
    roles = {}
    for column in columns:
        # In path|NAME|text, whatever is in the middle names a voice: JP may be initials, and "happy" a style.
        may_be_label = len(columns) > 2 or (column is columns[1] and columns[0].values and columns[0].wordiness() > 0)
        if not column.values:
            roles[column.number] = SKIP
        elif column.all_match(r"\d+([.,]\d+)?") and not column.all_match(r"\d+(\.0)?"):
            roles[column.number] = "number"
        elif may_be_label and column.all_match(_LANGUAGE) and "language" not in roles.values():
            roles[column.number] = "language"
        elif may_be_label and {value.lower() for value in column.values} <= _EMOTIONS:
            roles[column.number] = "emotion"
        elif _holds_splits(column, bool(may_be_label)) and "split" not in roles.values():
            roles[column.number] = "split"
    return roles


def _holds_splits(column: _Column, may_be_label: bool) -> bool:
    """A few other values are tolerated, and their rows reported later. But a speaker may be called "test" or "Val"."""
    splits = [Source.split_named(cell) for cell in column.cells if cell]
    named = set(splits) - {None}
    if 2 * splits.count(None) >= len(splits):
        return False
    return (may_be_label and "train" in named) or len(named) > 1


def _text_and_speaker(columns: list[_Column], commas_in_text: bool) -> dict[int, str] | None:
    if len(columns) == 1:
        return {columns[0].number: "text"} if columns[0].wordiness() >= 0 else None
    for raw, text in itertools.pairwise(columns):
        if _are_same_texts(raw.cells, text.cells):
            # A text that is given in two spellings is the transcript. Further sentences are translations or the like.
            rest = [column for column in columns if column not in (raw, text)]
            labels = [column for column in rest if _could_be_speakers(column, text)]
            if len(labels) > 1 or (labels and not _look_like_speakers(labels[0], text)):
                return None
            return {raw.number: "raw", text.number: "text"} | {column.number: "speaker" for column in labels}
    if len(columns) != 2:
        return None
    readings = [(names, text) for names, text in (columns, columns[::-1]) if _look_like_speakers(names, text)]
    if len(readings) != 1:
        return None
    names, text = readings[0]
    if commas_in_text and (names.number > text.number or not names.repeats()):
        return None  # "Well, then." is not a speaker with a text
    return {names.number: "speaker", text.number: "text"}


def _wordiness(cell: str) -> float:
    """Score a cell: -1 for an id such as `p225`, 0 for a word or a name, 1 for a phrase and 2 for a sentence."""
    words = cell.split()
    if len(words) > 4 or re.search(r"[.!?…。！？，、।؟]$|[，。]", cell.rstrip("\"'”’»」』)")):
        return 2
    if cell.isdecimal():
        return -0.5
    if re.fullmatch(r"(?=.*[\d_])[\w.-]+", cell, re.ASCII):
        return -1
    if len(words) > 1 and not all(word[0].isupper() or word.isdecimal() for word in words):
        return 1
    return 1 if len(re.findall(f"[{UNSPACED}]", cell)) >= 5 else 0


def _could_be_speakers(names: _Column, text: _Column) -> bool:
    """Whether nothing rules out that `names` holds the speakers of `text`."""
    if any(_wordiness(name) == 2 for name in names.values) or names.all_match(_SPOKEN_WORDS):
        return False
    if _is_length(names, text) or _is_row_id(names) or _are_same_texts(names.cells, text.cells):
        return False
    may_be_reading = names.all_match(_PHONETIC) or (names.is_unspaced() and not text.is_unspaced())
    if may_be_reading and (not names.repeats() or _are_one_to_one(names, text, 2)):
        return False
    if names.wordiness() > 0.5 and len(names.values) > 2 and _are_one_to_one(names, text):  # a phrase for each text
        return False
    if text.all_match(r"\d+"):  # spoken numbers
        return names.wordiness() <= 0
    if text.wordiness() > 0.25 and 2 * len(names.values) <= len(text.values):  # long names, beside short texts
        return True
    return names.wordiness() <= text.wordiness()


def _look_like_speakers(names: _Column, text: _Column) -> bool:
    """Whether there is positive evidence that `names` holds the speakers of `text`."""
    if not _could_be_speakers(names, text):
        return False
    clearly_names = text.wordiness() - names.wordiness() >= 0.5
    if names.number > text.number:  # the rarer order, where a last column is as often an id or a count
        if not clearly_names or not names.repeats() or _are_one_to_one(names, text, 2) or text.wordiness() < 0:
            return False
        return text.wordiness() > 1 or names.wordiness() < 0 or len(names.values) < len(text.values)
    if len(names.values) <= 0.75 * len(text.values):
        return True
    if not _are_one_to_one(names, text):  # many people say the same few things
        return clearly_names or (len(names.values) <= len(text.values) and names.wordiness() <= 0)

    # Each name has exactly one text. That happens in short lists, but also if "names" are readings or translations.
    if names.wordiness() == -1:
        return text.wordiness() > -1
    if any(" " in name for name in names.values) or text.all_match(_PHONETIC):
        return False
    if names.is_unspaced():
        pairs = zip(names.cells, text.cells, strict=True)
        are_short = all(len(name) <= 4 and 2.5 * len(name) <= len(said) for name, said in pairs)
        return clearly_names and are_short and text.is_unspaced()
    if len(names.values) >= _FEW_ROWS:
        return names.wordiness() < 0 and text.wordiness() > 0.5
    return len(names.values) <= 2 or (clearly_names and text.wordiness() > 0)


def _is_row_id(column: _Column) -> bool:
    """Whether it is an index or an id: no value repeats, and they count up or are too many for speakers."""
    if len(column.values) < max(_FEW_ROWS, len(column.cells)):
        return False
    numbers = [int(re.sub(r"\D", "", cell)[-12:] or 0) for cell in column.cells]
    steps = [after - before for before, after in itertools.pairwise(numbers)]
    return len(numbers) > _MANY_ROWS or steps.count(1) > 0.9 * len(steps)


def _are_one_to_one(first: _Column, second: _Column, more_than: int = 0) -> bool:
    """Whether the values of two columns go one to one, or nearly."""
    pairs = len(set(zip(first.cells, second.cells, strict=True)))
    return pairs > more_than and min(len(first.values), len(second.values)) > 0.9 * pairs


def _is_length(numbers: _Column, text: _Column) -> bool:
    """Frames, bytes and milliseconds are whole numbers too, but they grow with the text."""
    if len(numbers.values) < _FEW_ROWS // 2 or not numbers.all_match(r"\d{1,12}") or len(set(map(len, text.cells))) < 2:
        return False
    return statistics.correlation([int(cell or 0) for cell in numbers.cells], list(map(len, text.cells))) > 0.8


def _are_same_texts(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two columns are the same texts, as written and with numbers and the like spelt out."""
    pairs = list(zip(first, second, strict=True))[:200]
    return sum(_alike(raw[:400].casefold(), normalised[:400].casefold()) for raw, normalised in pairs) > len(pairs) / 2


def _alike(raw: str, normalised: str) -> bool:
    words = [re.findall(r"\w+", text) for text in (raw, normalised)]
    if difflib.SequenceMatcher(None, words[0], words[1]).ratio() > (0.5 if len(words[0]) < 3 else 0.3):
        return True
    # Without spaces there are no words to compare, but spelling out a number keeps all other characters.
    kept, spelt = (re.findall(f"[{UNSPACED}]", text) for text in (raw, normalised))
    return bool(kept) and bool(re.search(r"\d", raw)) and Counter(kept) <= Counter(spelt)


def _suggestions(roles: dict[int, str], columns: list[_Column], width: int, commas_in_text: bool) -> list[str]:
    """The values of `task.layout` that fit the content, each with how it would read the first row."""
    suggestions = list(itertools.islice(_readings(roles, columns, width, commas_in_text), _MAX_SUGGESTIONS))
    return suggestions or [f"task.layout=path,text,{SKIP},speaker or the like, with a name for each column"]


def _readings(roles: dict[int, str], columns: list[_Column], width: int, commas_in_text: bool) -> Iterator[str]:
    if commas_in_text and roles.get(0) == "path":
        yield "task.layout=path,text if all that follows the path is the text"
    texts = [column for column in columns if column.wordiness() >= 0] or columns
    if any(column.wordiness() > 1 for column in texts):
        texts = [column for column in texts if column.wordiness() > 0]
    for text in texts:
        speakers = [column for column in columns if column is not text and _could_be_speakers(column, text)]
        for speaker in (*speakers, None):
            reading, meaning = roles | {text.number: "text"}, f'the text is "{text.cells[0][:40]}"'
            if speaker:
                reading[speaker.number] = "speaker"
                meaning += f' and the speaker "{speaker.cells[0][:40]}"'
            yield f"{as_setting(_in_order(reading, width))} if {meaning}"
