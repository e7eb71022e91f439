"""Arguments that several commands share, and printing."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from graftwork.progress import printable

Task = Annotated[str, typer.Argument(metavar="TASK", help="The task to train. See `graftwork list tasks`.")]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings or options. `graftwork show NAME` lists them."),
]
Data = Annotated[Path, typer.Option(help="A file or folder in a format that the task reads.")]
SeveralData = Annotated[
    list[Path],
    typer.Option(help="A file or folder in a format that the task reads. Repeat it to mix several datasets."),
]
Val = Annotated[
    Path | None,
    typer.Option(help="Validation data. By default, the dataset's own validation split or a held-out part."),
]
Out = Annotated[Path | None, typer.Option(help="A new folder for the run. Default: runs/TASK-DATE-TIME.")]
Base = Annotated[
    str | None, typer.Option(help="The base model to start from: a hub name, a folder, a run or a checkpoint.")
]
Preset = Annotated[str | None, typer.Option(help="One of the task's presets.")]
Config = Annotated[
    list[Path] | None, typer.Option(help="A YAML file of settings, or a Hydra config. It may be repeated.")
]
MovedBase = Annotated[Path | None, typer.Option("--base", help="The base model's folder, if it has moved.")]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Skip bad rows and list them, instead of stopping.")]
FollowLinks = Annotated[bool, typer.Option("--follow-links", help="Follow links that lead out of the data's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Checkpoint = Annotated[str, typer.Option(help="The checkpoint to use: best, last, or a step number.")]
Device = Annotated[str, typer.Option(help="The device to run on. See `graftwork list devices`.")]
Precision = Annotated[
    str, typer.Option(help="fp32, bf16, fp16 or int8. auto means fp32 on a CPU, and otherwise the training precision.")
]


def print_json(value: Any) -> None:
    if isinstance(value, dict):  # JSON has no NaN
        value = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in value.items()}
    print(json.dumps(value))


def print_table(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [min(36, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
