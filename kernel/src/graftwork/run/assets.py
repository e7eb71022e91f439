"""What a task fits once and needs ever after: vocabularies, statistics, a codec."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor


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

    def save_tensors(self, name: str, tensors: dict[str, Tensor]) -> None:
        copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
        safetensors.torch.save_file(copies, self.folder / f"{name}.safetensors")

    def load_tensors(self, name: str) -> dict[str, Tensor]:
        return safetensors.torch.load_file(self.folder / f"{name}.safetensors")
