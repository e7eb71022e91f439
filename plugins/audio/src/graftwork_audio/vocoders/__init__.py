"""From log-mels back to sound. Plugins add vocoders through the hook `graftwork_vocoders`."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from pathlib import Path

from torch import Tensor

from graftwork import Settings, UserError, component, setting
from graftwork_audio.mels import Mel

__all__ = ["Vocoder", "VocoderOptions", "load_vocoder"]


class VocoderOptions(Settings):
    """A base for a speech task's `PredictOptions`."""

    vocoder: str = setting("griffin-lim", "What turns mels into sound; see `graftwork list vocoders`.")
    vocoder_path: str | None = setting(None, "The vocoder's weights, a file or a folder, where it needs any.")


class Vocoder(ABC):
    """Made for one run's `mel`. A subclass with weights loads `path`, and calls `require` with what they expect."""

    def __init__(self, mel: Mel, path: Path | None) -> None:
        self.mel, self.path = mel, path

    @abstractmethod
    def __call__(self, mel: Tensor) -> Tensor:
        """Log-mel [frames, bins], not normalised -> samples [frames × hop], on its device. Nothing is random."""

    def require(self, **trained_for: float) -> None:
        """Refuse a run whose mel differs in any of these fields of `Mel`: the result would be noise."""
        if differences := self.mel.differences(trained_for):
            raise UserError(
                f"vocoder_path={self.path}: the vocoder was trained on other mels than this run ({differences}). "
                "Use one that matches, or vocoder=griffin-lim."
            )


def load_vocoder(mel: Mel, options: VocoderOptions | None = None) -> Vocoder:
    """The vocoder that `options` name; by default Griffin-Lim. The last few stay loaded."""
    options = options or VocoderOptions()
    path = Path(options.vocoder_path).expanduser().absolute() if options.vocoder_path else None
    try:
        changed = path.stat().st_mtime_ns if path else 0
    except (OSError, ValueError):
        raise UserError(f"vocoder_path={path}: there is no such file or folder. Check the path.") from None
    return _load(options.vocoder, mel, path, changed)


@functools.lru_cache(maxsize=2)
def _load(name: str, mel: Mel, path: Path | None, changed: int) -> Vocoder:
    vocoder: Vocoder = component("vocoder", name)(mel, path)
    return vocoder
