"""From log-mels back to sound. Plugins add vocoders through the hook `graftwork_vocoders`."""

from __future__ import annotations

import functools
import os
from abc import ABC, abstractmethod
from pathlib import Path

import pydantic
from torch import Tensor

from graftwork import Settings, UserError, component, setting
from graftwork_audio.mels import Mel

__all__ = ["Vocoder", "VocoderOptions", "load_vocoder"]


class VocoderOptions(Settings):
    """A base for a speech task's `PredictOptions`."""

    vocoder: str = setting("griffin-lim", "What turns mels into sound; see `graftwork list vocoders`.")
    vocoder_path: Path | None = setting(None, "The vocoder's weights, a file or a folder, where it needs any.")

    @pydantic.field_validator("vocoder")
    @classmethod
    def _is_offered(cls, name: str) -> str:
        component("vocoder", name)
        return name

    @pydantic.field_validator("vocoder_path")
    @classmethod
    def _exists(cls, path: Path | None) -> Path | None:
        if path is not None:
            path = Path(os.path.expanduser(path)).absolute()
            _modified(path)
        return path


class Vocoder(ABC):
    """Made for one run's `mel`. A subclass with weights loads `path`, and calls `require` with what they expect."""

    def __init__(self, mel: Mel, path: Path | None) -> None:
        self.mel, self.path = mel, path

    @abstractmethod
    def __call__(self, mel: Tensor) -> Tensor:
        """Log-mel [frames, bins], not normalised -> samples [frames × hop], on its device. Nothing is random."""

    def require(self, **trained_for: float) -> None:
        """Refuse a run whose mel differs in any of these fields of `Mel`: the result would be noise."""
        differences = ", ".join(
            f"{name} {value:g} against {getattr(self.mel, name):g}"
            for name, value in trained_for.items()
            if value not in (None, getattr(self.mel, name))
        )
        if differences:
            raise UserError(
                f"vocoder_path={self.path}: the vocoder was trained on other mels than this run ({differences}). "
                "Use one that matches, or vocoder=griffin-lim."
            )


def load_vocoder(mel: Mel, options: VocoderOptions | None = None) -> Vocoder:
    """The vocoder that `options` name; by default Griffin-Lim. The last few stay loaded."""
    options = options or VocoderOptions()
    path = options.vocoder_path
    return _load(options.vocoder, mel, path, _modified(path) if path else 0)


def _modified(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except (OSError, ValueError):
        raise UserError(f"vocoder_path={path}: there is no such file or folder. Check the path.") from None


@functools.lru_cache(maxsize=2)
def _load(name: str, mel: Mel, path: Path | None, modified: int) -> Vocoder:
    vocoder: Vocoder = component("vocoder", name)(mel, path)
    return vocoder
