"""From log-mels back to sound. Plugins add vocoders through the hook `graftwork_vocoders`."""

from __future__ import annotations

import copy
import functools
import os
import re
from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar

import pydantic
import torch
from torch import Tensor, nn

from graftwork import Settings, UserError, component, model_loaded, setting
from graftwork_audio.mels import Mel

__all__ = ["Vocoder", "VocoderOptions", "describe_fit", "load_vocoder", "vocoder_name"]


class VocoderOptions(Settings):
    """A base class for a speech task's `PredictOptions`."""

    vocoder: str = setting(
        "auto",
        "The vocoder, which turns mel spectrograms into audio; see `graftwork list vocoders`. "
        "auto chooses harmonic if the model predicts pitch, and otherwise griffin-lim.",
    )
    vocoder_path: Path | None = setting(None, "The vocoder's weights: a file, a folder, or for vocos a hub name.")

    @pydantic.field_validator("vocoder")
    @classmethod
    def _is_offered(cls, name: str) -> str:
        if name != "auto":
            component("vocoder", name)
        return name

    @pydantic.field_validator("vocoder_path")
    @classmethod
    def _exists(cls, path: Path | None, info: pydantic.ValidationInfo) -> Path | None:
        if path is not None and not _is_hub_name(info.data.get("vocoder", ""), path):
            path = Path(os.path.expanduser(path)).absolute()
            _modified(path)
        return path


class Vocoder(ABC):
    """Turns one run's mels into audio. A subclass with weights loads `path`, and checks `mel` with `require`."""

    takes_hub_names: ClassVar[bool] = False
    """Whether `path` may be a hub name. It is relative then, and otherwise absolute."""

    needs_pitch: ClassVar[bool] = False
    """Whether it, and its `exportable` module, take a second argument: `pitch`, as `track_pitch` gives it."""

    def __init__(self, mel: Mel, path: Path | None) -> None:
        self.mel, self.path = mel, path

    @abstractmethod
    def __call__(self, mel: Tensor) -> Tensor:
        """Log-mel [frames, bins], not normalised -> samples [frames × hop], on its device. Nothing is random."""

    def with_pitch(self, mel: Tensor, pitch: Tensor | None) -> Tensor:
        """For a model that may predict pitch: call the vocoder with what it takes."""
        arguments = [mel, pitch] if self.needs_pitch else [mel]
        return self(*arguments)

    def exportable(self) -> nn.Module:
        """A module on the CPU that computes the same, for any number of frames, and that `torch.export` can take."""
        raise UserError(f"{type(self).__name__} cannot be put in an ONNX graph. Choose another vocoder.")

    def require(self, **trained_for: float | None) -> None:
        """Refuse a run whose mel differs in any of these fields of `Mel`: the result would be noise."""
        differences = ", ".join(
            f"{name} {value:g} against {getattr(self.mel, name):g}"
            for name, value in trained_for.items()
            if value not in (None, getattr(self.mel, name))
        )
        if differences:
            raise UserError(
                f"vocoder_path={self.path}: the vocoder was trained on other mels than this run ({differences}). "
                "Use one that matches, or leave out vocoder and vocoder_path."
            )


class ModuleVocoder(Vocoder):
    """The base of the built-in vocoders, each of which runs one torch module."""

    network: nn.Module

    @torch.no_grad()
    def __call__(self, mel: Tensor, *pitch: Any) -> Tensor:
        if not len(mel):
            return mel.new_zeros(0, dtype=torch.float32)
        with torch.autocast(mel.device.type, enabled=False):  # 16 bits are too few for phases, and add audible noise
            samples: Tensor = self.network.to(mel.device)(mel.float(), *pitch)
        return samples

    def exportable(self) -> nn.Module:
        return copy.deepcopy(self.network).cpu()

    def refuse_weights(self, name: str) -> None:
        if self.path:
            raise UserError(
                f"vocoder_path={self.path}: {name} takes no weights. Add vocoder=vocos or hifigan, or leave it out."
            )


def load_vocoder(mel: Mel, options: VocoderOptions | None = None, *, has_pitch: bool = False) -> Vocoder:
    """The vocoder that `options` name. `has_pitch`: the model predicts pitch. The last few stay loaded."""
    options = options or VocoderOptions()
    name, path = vocoder_name(options, has_pitch), options.vocoder_path
    if component("vocoder", name).needs_pitch and not has_pitch:
        raise UserError(f"vocoder={name}: it needs the pitch, which this model does not predict. Leave it out.")
    return _load(name, mel, path, _modified(path) if path and path.is_absolute() else 0)


def vocoder_name(options: VocoderOptions, has_pitch: bool) -> str:
    usual = "harmonic" if has_pitch else "griffin-lim"
    return usual if options.vocoder == "auto" else options.vocoder


def bounded(mel: Tensor) -> Tensor:
    """Clamp log-mels to the range that audio in [-1, 1] can have. An untrained model's output may overflow."""
    return mel.float().nan_to_num(-20.0).clamp(-20.0, 6.0)


def describe_fit(mel: Mel) -> list[str]:
    """For `Task.describe`: a line if released vocoders will not take the run's mels."""
    usual = replace(Mel(), mean=mel.mean, std=mel.std)
    if mel == usual:
        return []
    differing = [name for name, value in asdict(usual).items() if value != getattr(mel, name)]
    settings = " ".join(f"task.mel.{name}={getattr(usual, name):g}" for name in differing)
    return [f"Released HiFi-GAN and Vocos weights do not take these mels. They take {settings}"]


def _is_hub_name(vocoder: str, path: Path) -> bool:
    is_like_one = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path.as_posix()) and not os.path.exists(path.parent)
    return bool(vocoder not in ("", "auto") and is_like_one and component("vocoder", vocoder).takes_hub_names)


def _modified(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except (OSError, ValueError):
        raise UserError(f"vocoder_path={path}: there is no such file or folder. Check the path.") from None


@functools.lru_cache(maxsize=2)
def _load(name: str, mel: Mel, path: Path | None, modified: int) -> Vocoder:
    vocoder: Vocoder = component("vocoder", name)(mel, path)
    for part in vars(vocoder).values():
        if isinstance(part, nn.Module):
            model_loaded(part)
    return vocoder
