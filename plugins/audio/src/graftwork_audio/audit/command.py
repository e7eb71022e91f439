"""`graftwork audit`. It imports little until it runs, so that `--help` works without the extra."""

from __future__ import annotations

import json
import logging
import shlex
from pathlib import Path
from typing import Annotated

import typer

from graftwork import OutputFolder
from graftwork_audio.extras import require_extra

log = logging.getLogger("graftwork")

_PRINTED = 10


def audit(
    data: Annotated[Path, typer.Option(help="A speech corpus, in any layout that training takes.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="The settings task.language, task.layout and task.transcriber."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the report and the list of flagged clips. By default, ./audit.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the flagged clips as JSON. Files are then written only with --out.")
    ] = False,
    device: Annotated[str, typer.Option(help="The device that runs Whisper. See `graftwork list devices`.")] = "auto",
    follow_links: Annotated[
        bool, typer.Option("--follow-links", help="Also read links that lead out of the corpus's folder.")
    ] = False,
) -> None:
    """Rank the clips that would harm a voice: wrong or cut transcripts, cut audio, clipping, long silence, noise, and
    other speakers.

    It writes a page on which you can listen to them, and a list for training without them. The corpus is only read.
    """
    require_extra("judge", "audit", "graftwork_hf", "jiwer", "rapidfuzz")
    from graftwork_audio.audit.findings import find_faults
    from graftwork_audio.audit.listening import listen
    from graftwork_audio.audit.page import LIST, PAGE, write_page

    out = out or (None if as_json else Path("audit"))
    if out:
        OutputFolder(out, "audit").check()
    clips, unreadable = listen(data, settings or [], device, follow_links)
    flagged = find_faults(clips)
    log.info("Flagged %s of %s clips.", f"{len(flagged):,}", f"{len(clips):,}")
    if unreadable:
        log.warning("Rows that cannot be read (%d) were not examined; `graftwork check` lists them.", unreadable)
    if out:
        write_page(out, flagged, len(clips))
    if as_json:
        print(json.dumps([each.as_json() for each in flagged], ensure_ascii=False, indent=1))
    elif out and flagged:
        for each in flagged[:_PRINTED]:
            print(f"{each.clip.place}: {'; '.join(fault.describe() for fault in each.faults)}")
        print(f"\nListen to them in {out / PAGE}")
        print(f"To train without them, add {shlex.quote(f'task.leave_out={out / LIST}')}")
        print("To keep a clip, delete its line from that file.")
