"""Other trainers' checkpoints, which are pickles, read without executing anything in them."""

from __future__ import annotations

import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from graftwork import UserError

__all__ = ["load_checkpoint"]


class _Stub:
    """A harmless replacement for a class or function that the pickle names. It only records the pickled state."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _stub(name: str) -> type:
    # torch's loader sets items on real dictionaries only.
    methods: dict[str, Any] = {"__new__": lambda *_: OrderedDict()} if name.lower().endswith("dict") else {}
    return type("Stub", (_Stub,), methods)


def load_checkpoint(path: Path) -> dict[str, Any]:
    """The file's dictionary, on the CPU. OmegaConf settings become plain values; other objects become `None`."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with torch.serialization.safe_globals([(_stub(name), name) for name in names]), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols
            content = _plain(torch.load(path, map_location="cpu", weights_only=True), {})
    except OSError as error:
        raise UserError(f"{path}: cannot read ({error.strerror or error}). Check the path and the file.") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(
            f"{path}: this is not a PyTorch checkpoint, is damaged, or cannot be read without running code in it. "
            "Copy it again, or save its tensors alone with torch.save."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path}: it holds no dictionary of weights. Save the model's state_dict, not the model.")
    return content


def _plain(value: Any, converted: dict[int, Any]) -> Any:
    """Replace the stubs in `value`. `converted` caches results by id, as a pickle can refer to one value many times."""
    if id(value) in converted:
        return converted[id(value)]
    if isinstance(value, _Stub):
        state = value.state if isinstance(value.state, dict) else {}
        result = _plain(state.get("_content", state.get("_val")), converted)
    elif isinstance(value, dict):
        result = {key: _plain(item, converted) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        result = [_plain(item, converted) for item in value]
    else:
        return value
    converted[id(value)] = result
    return result
