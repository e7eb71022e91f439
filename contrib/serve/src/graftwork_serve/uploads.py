"""Audio and images in requests. A task gets each as a temporary file, as it would from `graftwork predict`."""

from __future__ import annotations

import base64
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filetype

from graftwork_serve.limits import Refusal

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")


def store_upload(value: Any, place: str, files: ExitStack) -> str:
    """Write the value of a file field to a temporary file, and return its path. Closing `files` deletes it.

    The value must be the file's content, as bytes or a data URL, so a client can never name a file on the server.
    """
    content = value if isinstance(value, bytes) else _decode(value, place)
    # The content decides the type, so that no task is handed a pickle or an archive.
    kind = filetype.audio_match(content) or filetype.image_match(content)
    if kind is None:
        raise Refusal(f"{place}: this is not an audio or image file. Send WAV, FLAC, MP3, Ogg, PNG or JPEG.")
    folder = files.enter_context(tempfile.TemporaryDirectory(prefix="graftwork-", ignore_cleanup_errors=True))
    path = Path(folder, f"upload.{kind.extension}")
    path.write_bytes(content)
    return str(path)


def _decode(url: Any, place: str) -> bytes:
    if not isinstance(url, str) or not (start := _DATA_URL.match(url)):
        fix = "Send the file's content as a data URL: data:audio/wav;base64,…"
        raise Refusal(f"{place} names a file, which a request cannot do. {fix}")
    try:
        return base64.b64decode(url[start.end() :])
    except ValueError:
        raise Refusal(f"{place}: the data URL is not valid base64. Encode the whole file again.") from None
