"""What a task computes once from the training data and stores with the run: vocabularies, statistics, a codec."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from graftwork.errors import UserError


class Assets:
    """The files of RUN/assets. Write only from `fit` and `import_base`.

    `assets["speakers"]` is a JSON value. Other files (a tokenizer's) may go under `assets.folder`.
    Every read goes to the disk, so keep what you use often.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, name: str) -> bool:
        return any((self.folder / f"{name}{suffix}").exists() for suffix in (".json", ".safetensors"))

    def __getitem__(self, name: str) -> Any:
        try:
            return json.loads((self.folder / f"{name}.json").read_text(encoding="utf-8"))
        except FileNotFoundError:
            raise KeyError(f"{self.folder} holds no {name}.json") from None

    def __setitem__(self, name: str, value: Any) -> None:
        (self.folder / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if (self.folder / f"{name}.json").exists() else default

    def save(self, name: str, values: Mapping[str, Any], version: int = 1) -> None:
        """Store a JSON object with a format version, so that a later release of the plugin can recognise it."""
        self[name] = {"version": version, **values}

    def load(self, name: str, version: int = 1) -> dict[str, Any]:
        """Load what `save` wrote. To migrate an older version, read `assets[name]` and look at its `version`."""
        path = self.folder / f"{name}.json"
        try:
            values = dict(self[name])
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{path}: the file is missing or damaged. Copy the whole run again.") from None
        if (found := values.pop("version", None)) != version:
            raise UserError(
                f"{path}: another release wrote this; it has the format {found}, not {version}. "
                "Install the versions that the run's run.json lists."
            )
        return values

    def save_tensors(self, name: str, tensors: dict[str, Tensor]) -> None:
        copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
        safetensors.torch.save_file(copies, self.folder / f"{name}.safetensors")

    def load_tensors(self, name: str) -> dict[str, Tensor]:
        return safetensors.torch.load_file(self.folder / f"{name}.safetensors")
