"""`graftwork cut`. It imports little until it runs, so that `--help` works without the extra."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Annotated

import typer

from graftwork import UserError
from graftwork_audio.extras import require_extra

log = logging.getLogger("graftwork")


def cut(
    recordings: Annotated[
        list[Path], typer.Argument(metavar="RECORDINGS...", help="Audio or video files, or folders of them.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for the corpus: a new one, or one from an earlier cut.")],
    transcript: Annotated[
        Path | None, typer.Option(help="A .txt, .srt or .vtt file. By default, the one beside each recording, if any.")
    ] = None,
    transcriber: Annotated[
        str | None,
        typer.Option(
            help="A Whisper model, by hub name or folder. By default, openai/whisper-small. "
            "If it is given, subtitles are matched by their words and not by their times."
        ),
    ] = None,
    language: Annotated[
        str | None, typer.Option(help="The spoken language, such as de or en-us. By default it is detected.")
    ] = None,
    speaker: Annotated[
        str | None, typer.Option(help="The speaker of all recordings. By default, the name of each one's subfolder.")
    ] = None,
    max_seconds: Annotated[float, typer.Option(help="The maximum length of a clip, from 2 to 30 seconds.")] = 12,
    device: Annotated[str, typer.Option(help="The device that runs Whisper. See `graftwork list devices`.")] = "auto",
    replace: Annotated[
        bool,
        typer.Option("--replace", help="If a recording has changed, delete the clips of its earlier version."),
    ] = False,
    follow_links: Annotated[
        bool, typer.Option("--follow-links", help="Also read links that lead out of the given folders.")
    ] = False,
) -> None:
    """Cut long recordings in their pauses into a corpus of clips with texts, for any speech task.

    Texts come from subtitles or a transcript beside a recording, or else from Whisper. Doubtful clips are left out and
    listed. Run it again to resume after an interruption, or to add recordings. The recordings are only read,
    and your edits to the corpus stay.
    """
    if not 2 <= max_seconds <= 30:
        raise UserError(
            "give from 2 to 30; Whisper takes at most 30 seconds at once.", place=f"--max-seconds {max_seconds:g}"
        )
    require_extra("cut", "cut", "anyascii", "av", "graftwork_hf", "onnxruntime", "rapidfuzz", "silero_vad")
    from graftwork_audio.cutting.cutter import Cutter, Options
    from graftwork_audio.cutting.inputs import find_inputs

    inputs = find_inputs(recordings, transcript, speaker, follow_links)
    may_relabel = bool(speaker) and len(recordings) == 1 and recordings[0].is_file()
    try:
        Cutter(out, Options(transcriber, language, max_seconds, device, replace, may_relabel)).run(inputs)
    except KeyboardInterrupt:
        log.info("Stopped. Run the same command again to continue.")
        raise
    print(out)
