"""`self.logger` and its `experiment`, which accept TensorBoard's calls and store the results in the run."""

from __future__ import annotations

import io
import itertools
import re
import wave
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image

from graftwork import UserError
from graftwork_lightning.privacy import without_secrets


class Unsupported(UserError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


class StandIn:
    """Replaces one of Lightning's objects. Using an attribute that it lacks gives an error that lists the others."""

    path: ClassVar[str]

    @classmethod
    def offered(cls) -> list[str]:
        return sorted(name for name in {*vars(cls), *cls.__annotations__} if name[0] != "_" and name != "path")

    @classmethod
    def refusal(cls, name: str) -> str:
        return f"{cls.path}.{name} is not available under graftwork. Use one of: {', '.join(cls.offered())}."

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(self.refusal(name))


class Experiment(StandIn):
    """Replaces TensorBoard's `SummaryWriter`. Everything is stored under the current step, whatever step is passed."""

    path = "self.logger.experiment"

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._files: dict[tuple[str, str, int | None], bytes] = {}
        """Files that are not written yet, by their tag, their suffix and the step that the caller gave."""

    def add_scalar(self, tag: str, scalar_value: Any, *_: Any, **__: Any) -> None:
        self._trainer._results.write(tag, scalar_value)

    def add_scalars(self, main_tag: str, tag_scalar_dict: Mapping[str, Any], *_: Any, **__: Any) -> None:
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{tag}", value)

    def add_histogram(self, tag: str, values: Any, *_: Any, **__: Any) -> None:
        array = _array(values)
        self.add_scalars(tag, {"min": array.min(), "mean": array.mean(), "max": array.max(), "std": array.std()})

    def add_image(
        self, tag: str, img_tensor: Any, global_step: Any = None, walltime: Any = None, dataformats: str = "CHW"
    ) -> None:
        pixels, axes = _array(img_tensor), dataformats.upper()
        if pixels.ndim != len(axes) or not {"H", "W"} <= set(axes) <= set("NHWC"):
            raise UserError(f'add_image("{tag}"): the shape {list(pixels.shape)} is not {axes}. Give its dataformats.')
        for axis in "NC":
            if axis not in axes:
                pixels, axes = pixels[None], axis + axes
        if pixels.dtype != np.uint8:
            pixels = (np.nan_to_num(pixels).clip(0, 1) * 255).astype(np.uint8)
        grid = _grid(pixels.transpose([axes.index(axis) for axis in "NHWC"]))
        file = io.BytesIO()
        Image.fromarray(grid[..., 0] if grid.shape[-1] == 1 else grid).save(file, "png")
        self._keep(tag, global_step, ".png", file.getvalue())

    def add_images(
        self, tag: str, img_tensor: Any, global_step: Any = None, walltime: Any = None, dataformats: str = "NCHW"
    ) -> None:
        self.add_image(tag, img_tensor, global_step, dataformats=dataformats)

    def add_figure(self, tag: str, figure: Any, global_step: Any = None, close: bool = True, **_: Any) -> None:
        from matplotlib import pyplot  # not a dependency, but a caller with a figure has it installed

        figures = {f"{tag}-{n}": each for n, each in enumerate(figure)} if isinstance(figure, list) else {tag: figure}
        for name, each in figures.items():
            each.savefig(file := io.BytesIO(), format="png")
            self._keep(name, global_step, ".png", file.getvalue())
            if close:
                pyplot.close(each)

    def add_audio(self, tag: str, snd_tensor: Any, global_step: Any = None, sample_rate: int = 44100, **_: Any) -> None:
        samples = _array(snd_tensor).squeeze()
        if samples.ndim != 1:
            raise UserError(f'add_audio("{tag}"): the shape {list(samples.shape)} is not one channel. Give only one.')
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams((1, 2, sample_rate, 0, "NONE", ""))
            sound.writeframes((samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())
        self._keep(tag, global_step, ".wav", file.getvalue())

    def add_text(self, tag: str, text_string: str, global_step: Any = None, *_: Any, **__: Any) -> None:
        self._keep(tag, global_step, ".txt", text_string.encode())

    def flush(self) -> None:
        """Nothing to do: files are written at the end of the step."""

    def _keep(self, tag: str, step: Any, suffix: str, content: bytes) -> None:
        self._files[tag, suffix, None if step is None else int(step)] = content

    def _take(self) -> dict[str, bytes]:
        """Remove and return the waiting files by file name. A name that several tags or steps share gets a number."""
        files: dict[str, bytes] = {}
        for (tag, suffix, _), content in self._files.items():
            stem = re.sub(r"[^\w-]+", "-", tag).strip("-")[:60] or "media"
            names = (f"{stem}-{n}{suffix}" if n else stem + suffix for n in itertools.count())
            files[next(name for name in names if name not in files)] = content
        self._files = {}
        return files


class Logger(StandIn):
    path = "self.logger"
    experiment: Experiment
    log_dir: str
    save_dir: str
    name: str
    version = 0

    def __init__(self, trainer: Any, run: Path, tensorboard_class: type) -> None:
        self._tensorboard_class = tensorboard_class
        self.experiment = Experiment(trainer)
        self.log_dir = self.save_dir = str(run)
        self.name = run.name

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Pose as a `TensorBoardLogger`, because modules often check for one before they log images."""
        return self._tensorboard_class

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            self.experiment.add_scalar(name, value)

    def log_hyperparams(self, params: Any, metrics: Mapping[str, Any] | None = None) -> None:
        self.experiment.add_text("hparams", str(without_secrets(params)))
        self.log_metrics(metrics or {})

    def finalize(self, status: str) -> None:
        """Everything is in the run already."""


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() else values).numpy()
    return np.asarray(values)


def _grid(images: np.ndarray) -> np.ndarray:
    """Tile images [N, H, W, C] into one, eight to a row."""
    count, height, width, channels = images.shape
    columns = min(count, 8)
    padded = np.pad(images, [(0, -count % columns), (0, 0), (0, 0), (0, 0)])
    return padded.reshape(-1, columns, height, width, channels).swapaxes(1, 2).reshape(-1, columns * width, channels)
