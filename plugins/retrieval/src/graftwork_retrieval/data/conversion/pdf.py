"""PDF files, read page by page. PDFium runs in a separate process, so that its memory and time can be limited."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from graftwork import Source, UserError
from graftwork_retrieval.data.conversion.sections import Section

SECONDS = 20
SECONDS_PER_MB = 60
MEMORY = 500_000_000
MEMORY_PER_BYTE = 4
CHARACTERS = 2_000_000
CHARACTERS_PER_BYTE = 20

_BROKEN_WORD = re.compile(r"\b(\w++)[\x02\ufffe](\w+)")
"""PDFium puts one of these marks in place of a hyphen that ends a line."""


def read_pdf(source: Source, path: Path) -> Iterator[Section]:
    pages = _extract(path)
    blank = [str(number) for number, (text, _) in enumerate(pages, start=1) if not text.strip()]
    if len(blank) == len(pages):
        raise UserError("this PDF holds no text; it may be a scan. Run OCR on it (ocrmypdf does), or move it away.")
    if blank:
        source.warn(f"{path}: no text on page {', '.join(blank)}. If that is a scan, run OCR on the file.")
    compounds = {word.lower() for text, _ in pages for word in re.findall(r"\b\w++-\w+", text)}
    for number, text in enumerate(_without_running_lines(pages), start=1):
        yield Section(_whole_words(text, compounds), fields={"page": number})


def _extract(path: Path) -> list[tuple[str, str]]:
    """Return each page's text, and the part of it that is in the top and bottom margins."""
    size = path.stat().st_size
    seconds = SECONDS + SECONDS_PER_MB * size / 1e6
    memory = MEMORY + MEMORY_PER_BYTE * size
    characters = CHARACTERS + CHARACTERS_PER_BYTE * size
    command = [sys.executable, "-P", str(Path(__file__).with_name("pdf_process.py")), str(memory), str(characters)]
    fix = "It is damaged, or unpacks to far more than its size. Print it to a new PDF."
    try:
        with path.open("rb") as file:
            process = subprocess.run(command, stdin=file, capture_output=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        raise UserError(f"this PDF was not read within its limit of {seconds:.0f} seconds. {fix}") from None
    if process.returncode:
        raise UserError(f"this PDF was not read within its limit of {memory / 1e6:,.0f} MB of memory. {fix}")
    result = json.loads(process.stdout)
    if "error" in result:
        raise UserError(f"this is not a readable PDF ({result['error']}). Save it again, without a password.")
    if result["characters"] > characters:
        raise UserError(f"this PDF has more than its limit of {characters:,} characters. {fix}")
    return result["pages"]


def _without_running_lines(pages: list[tuple[str, str]]) -> Iterator[str]:
    """Drop page numbers, and keep a running header or footer only where it first appears."""

    def pattern(line: str) -> str:
        """Replace possible page numbers with #. A number above the page count, such as an invoice's, is content."""
        return re.sub(r"\d{1,6}", lambda number: "#" if int(number[0]) <= len(pages) else number[0], line.strip())

    in_margins = [set(map(pattern, margins.splitlines())) for _, margins in pages]
    counts = Counter(line for lines in in_margins for line in lines)
    often = max(3, len(pages) // 3)  # left and right pages may differ
    seen = set[str]()
    for (text, _), candidates in zip(pages, in_margins, strict=True):
        running = {line for line in candidates if counts[line] >= often and (line in seen or "#" in line)}
        seen |= candidates
        kept = "\n".join(line for line in text.splitlines() if pattern(line) not in running)
        yield kept if kept.strip() else text.replace("\r\n", "\n")


def _whole_words(text: str, compounds: set[str]) -> str:
    """Join the words that were hyphenated at the end of a line, and spell out ligatures."""

    def join(match: re.Match[str]) -> str:
        with_hyphen = f"{match[1]}-{match[2]}"
        return match[1] + match[2] if match[2][0].islower() and with_hyphen.lower() not in compounds else with_hyphen

    text = re.sub("[\ufb00-\ufb06]", lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)
    return re.sub("[\0-\x08\ufffe]", "", _BROKEN_WORD.sub(join, text))
