"""An audit's output: a page with the flagged clips, and the list that `task.leave_out` takes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from html import escape
from pathlib import Path

from graftwork import OutputFolder
from graftwork_audio.audit.findings import Flagged
from graftwork_audio.waves import decode, wav_bytes

PAGE, LIST = "index.html", "flagged.jsonl"
_MAX_SHOWN = 500
_STYLE = """
body { font: 16px/1.45 system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
li { margin: 1.5rem 0 } p { margin: 0.3rem 0 } audio { width: 100% } small { color: #666; overflow-wrap: anywhere }
"""


def write_page(out: Path, flagged: Sequence[Flagged], examined: int) -> None:
    with OutputFolder(out, "audit") as folder, folder.draft() as draft:
        entries = []
        for rank, each in enumerate(flagged[:_MAX_SHOWN], start=1):
            samples, rate, _ = decode(each.clip.audio)
            (draft / f"{rank}.wav").write_bytes(wav_bytes(samples, rate))
            entries.append(_entry(each, f"{rank}.wav"))
        lines = [json.dumps(each.as_json(), ensure_ascii=False) + "\n" for each in flagged]
        (draft / LIST).write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
        shown = f" The first {_MAX_SHOWN} are shown." if len(flagged) > _MAX_SHOWN else ""
        page = (
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Audit</title><style>{_STYLE}</style>'
            f"<h1>{len(flagged):,} of {examined:,} clips may harm the voice</h1>"
            f"<p>The worst come first.{shown} Models made these findings, so listen before you act on them.</p>"
            f"<p>To train without these clips, add <code>task.leave_out={escape(str(out / LIST))}</code>. "
            f"To keep a clip, delete its line from that file.</p><ol>{''.join(entries)}</ol></html>"
        )
        (draft / PAGE).write_text(page, encoding="utf-8", errors="replace")
        folder.publish(draft, last=PAGE, prune=True)


def _entry(flagged: Flagged, sound: str) -> str:
    clip = flagged.clip
    faults = "; ".join(f"<b>{fault.reason}</b> ({fault.detail})" for fault in flagged.faults)
    return (
        f'<li><p>{faults}</p><audio controls preload="none" src="{sound}"></audio>'
        f"<p>Transcript: {escape(clip.text)}</p><p>Whisper heard: {escape(clip.heard)}</p>"
        f"<small>{escape(clip.place)}: {escape(clip.audio)}</small></li>"
    )
