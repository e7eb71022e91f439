"""`graftwork report`."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from graftwork import UserError
from graftwork_report.page import OWN_REPORT, default_page, write_report
from graftwork_report.privacy import Folder

log = logging.getLogger("graftwork")


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs, or a folder of runs such as a sweep.")],
    out: Annotated[
        Path | None,
        typer.Option(help="The file to write. By default it is report.html, inside the folder if you name just one."),
    ] = None,
    follow_links: Annotated[
        bool, typer.Option("--follow-links", help="Follow symbolic links that lead out of a given folder.")
    ] = False,
) -> None:
    """Write a self-contained HTML page that shows one run or compares several. They may still be training."""
    found = _find_runs(runs, follow_links)
    out = out or default_page(runs[0] if len(runs) == 1 else Path())
    if os.path.isdir(out):
        raise UserError(f"--out {out}: this is a folder. Name a file, such as {out / OWN_REPORT}.")
    write_report(found, out, follow_links)
    print(out)


def _find_runs(paths: list[Path], follow_links: bool) -> list[Path]:
    """A path that is not a run stays in the list, so that `RunFolder` reports it."""
    found: dict[str, Path] = {}
    for path in paths:
        if os.path.isfile(path) and any(map(os.path.isdir, paths)):  # `DIR/*` matches a sweep's own files too
            log.info("Skipping the file %s.", path)
            continue
        is_parent = os.path.isdir(path) and not os.path.exists(path / "run.json")
        inside = sorted(manifest.parent for manifest in path.glob("*/run.json")) if is_parent else []
        parent = Folder(path, follow_links)
        for run in list(filter(parent.may_read, inside)) or [path]:
            found.setdefault(os.path.realpath(run), run)
    return list(found.values())
