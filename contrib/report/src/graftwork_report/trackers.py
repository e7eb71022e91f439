"""Wraps Lightning's loggers to add what their common interface lacks: media, and resuming a run."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import struct
import textwrap
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graftwork_report.privacy import shareable_settings
from graftwork_report.summary import flat_settings


class Tracker(ABC):
    logger: Any
    id: str | None = None

    @abstractmethod
    def __init__(self, run: Path, settings: Mapping[str, Any], known_id: str | None, sent_step: int) -> None:
        """Open the tracker's record of `run`: the one with `known_id`, valid up to `sent_step`, or a new one."""

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        self.logger.log_metrics(values, step)

    @abstractmethod
    def media(self, file: Path, step: int) -> None: ...

    def flush(self) -> None:
        self.logger.save()

    def close(self, status: str) -> None:
        self.logger.finalize("failed" if status == "failed" else "success")


class TensorBoard(Tracker):
    def __init__(self, run: Path, settings: Mapping[str, Any], known_id: str | None, sent_step: int) -> None:
        from lightning_fabric.loggers import TensorBoardLogger
        from tensorboard.compat.proto.summary_pb2 import Summary

        class Logger(TensorBoardLogger):
            @property
            def log_dir(self) -> str:  # Lightning's own would expand a `$NAME` in the path
                return os.path.abspath(run / "tensorboard")

        # `purge_step` hides the steps that a killed process logged after its last checkpoint.
        self.logger, self._summary = Logger("", purge_step=sent_step + 1), Summary
        text = json.dumps(shareable_settings(settings), indent=2)
        self.logger.experiment.add_text("settings", textwrap.indent(text, "    "), sent_step + 1)  # as a code block

    def media(self, file: Path, step: int) -> None:
        # TensorBoard stores PNG and WAV, so the files go in as they are; `add_image` would want them decoded.
        content, summary = file.read_bytes(), self._summary()
        if content.startswith(b"\x89PNG"):
            image = summary.value.add(tag=f"pictures/{file.stem}").image
            image.encoded_image_string = content
            image.width, image.height = struct.unpack_from(">II", content, 16)
        elif content.startswith(b"RIFF") and content[8:12] == b"WAVE":
            audio = summary.value.add(tag=f"audio/{file.stem}").audio
            audio.encoded_audio_string, audio.content_type = content, "audio/wav"
            channels, rate, _, frame_bytes = struct.unpack_from("<HIIH", content, content.index(b"fmt ") + 10)
            (size,) = struct.unpack_from("<I", content, content.index(b"data") + 4)
            audio.num_channels, audio.sample_rate, audio.length_frames = channels, rate, size // frame_bytes
        else:
            return
        self.logger.experiment.file_writer.add_summary(summary, step)


class MLflow(Tracker):
    def __init__(self, run: Path, settings: Mapping[str, Any], known_id: str | None, sent_step: int) -> None:
        self.logger = _lightning_loggers().MLFlowLogger(
            experiment_name=os.environ.get("MLFLOW_EXPERIMENT_NAME", "graftwork"),
            run_name=run.resolve().name,
            tracking_uri=importlib.import_module("mlflow").get_tracking_uri(),
            run_id=known_id,
        )
        self.id = self.logger.run_id
        if known_id:
            self.logger.experiment.update_run(self.id, status="RUNNING")
        else:  # MLflow refuses to change a parameter, and a resume may change the length
            self.logger.log_hyperparams(flat_settings(settings))

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        super().scalars({name.replace("@", "_at_"): value for name, value in values.items()}, step)  # it refuses @

    def media(self, file: Path, step: int) -> None:
        self.logger.experiment.log_artifact(self.id, str(file), f"media/{file.parent.name}")


class WeightsAndBiases(Tracker):
    def __init__(self, run: Path, settings: Mapping[str, Any], known_id: str | None, sent_step: int) -> None:
        self.id = known_id or uuid.uuid4().hex[:16]
        self.logger = _lightning_loggers().WandbLogger(
            name=run.resolve().name, save_dir=run, id=self.id, project=os.environ.get("WANDB_PROJECT", "graftwork")
        )
        self.logger.log_hyperparams(shareable_settings(settings))

    def media(self, file: Path, step: int) -> None:
        if file.suffix == ".png":
            self.logger.log_image(f"pictures/{file.stem}", [str(file)], step)
        elif file.suffix == ".wav":
            self.logger.log_audio(f"audio/{file.stem}", [str(file)], step)

    def close(self, status: str) -> None:
        super().close(status)
        self.logger.experiment.finish(exit_code=int(status == "failed"))  # or this process's next run would join it


def _lightning_loggers() -> Any:
    """The `loggers` module of whichever of Lightning's two packages is installed."""
    package = "lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning"
    return importlib.import_module(f"{package}.loggers")


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "mlflow": MLflow, "wandb": WeightsAndBiases}
