"""Saving a page. It replaces only a page that `report` wrote and nobody has changed."""

from __future__ import annotations

import hashlib
import logging
import os
import re
from pathlib import Path

from graftwork import OutputFolder

log = logging.getLogger("graftwork")

# Current pages have a generator tag before the title, so they do not match.
_UNRECORDED_PAGE = re.compile(
    rb'<!doctype html>\n<html lang="en">\n<head>\n(<meta (charset|http-equiv|name="viewport").*\n){3}'
    + "<title>.* · graftwork</title>\n".encode()
)


def save(page: str, out: Path) -> None:
    out = Path(os.path.realpath(out)) if os.path.islink(out) else out
    with OutputFolder(out.parent, "report", shared=True, wait=True) as folder:
        if _is_from_an_early_release(out) and out.name not in folder.names:
            # That release recorded no hash, so the page may have been edited. A copy is kept.
            earlier, copy = out.read_bytes(), f"{out.stem}-earlier{out.suffix}"
            folder.write(copy, earlier)
            folder.adopt({out.name: hashlib.sha256(earlier).hexdigest()})
            log.info("An earlier release wrote %s. That page is kept as %s.", out, copy)
        folder.write(out.name, page.encode(errors="replace"))  # a file's name may not be valid Unicode


def _is_from_an_early_release(page: Path) -> bool:
    if not os.path.isfile(page) or not os.access(page, os.R_OK):
        return False
    with page.open("rb") as file:
        return bool(_UNRECORDED_PAGE.match(file.read(4096)))
