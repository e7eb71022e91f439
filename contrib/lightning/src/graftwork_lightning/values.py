"""Python values as a checkpoint can hold them: tensors and JSON, and nothing that is executed on loading."""

from __future__ import annotations

import hashlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

HASHED_TEXT = "hash"
"""The kind of an encoded text of which only the hash is stored."""

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS = {"dict": dict, "Counter": Counter, "OrderedDict": OrderedDict}
_FACTORIES = {"list": list, "int": int, "float": float, "dict": dict}


class NotPlain(Exception):
    """The value holds an object of another type, which the message names."""


def encode(value: Any) -> Any:
    """A scalar as it is, anything else as `[kind, content, ...]`. Tensors are not copied."""
    kind = type(value).__name__
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["array" if isinstance(value, np.ndarray) else "number", torch.from_numpy(np.array(value))]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return ["tensor", value.detach(), value.is_cpu]
    if isinstance(value, torch.Generator):
        return ["generator", value.get_state(), value.device.type == "cpu"]
    if type(value) in _SEQUENCES.values():
        return [kind, [encode(entry) for entry in value]]
    if type(value) is deque:
        return [kind, [encode(entry) for entry in value], value.maxlen]
    if type(value) in _MAPPINGS.values():
        return [kind, [[encode(key), encode(entry)] for key, entry in value.items()]]
    if type(value) is defaultdict and value.default_factory in _FACTORIES.values():
        return [kind, encode(dict(value)), value.default_factory.__name__]  # type: ignore[union-attr]
    raise NotPlain(kind)


def decode(stored: Any, device: torch.device) -> Any:
    """What was on an accelerator goes to `device`."""
    if not isinstance(stored, list):
        return stored
    kind, content, *details = stored
    if kind == "array":
        return content.clone().numpy()
    if kind == "number":
        return content.clone().numpy()[()]
    if kind == "tensor":
        return content.clone().to("cpu" if details[0] else device)
    if kind == "generator":
        return torch.Generator("cpu" if details[0] else device).set_state(content.clone())
    if kind == "deque":
        return deque((decode(entry, device) for entry in content), details[0])
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[details[0]], decode(content, device))
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(entry, device) for entry in content)
    return _MAPPINGS[kind]({decode(key, device): decode(entry, device) for key, entry in content})


def encode_plain(values: dict[str, Any]) -> dict[str, Any]:
    """Those of the `values` that are data. Functions and other objects are made again by the code that made them."""
    encoded = {}
    for name, value in values.items():
        try:
            encoded[name] = encode(value)
        except NotPlain:
            continue
    return encoded


def map_texts(stored: Any, place: str, replace: Callable[[str, Any], Any]) -> Any:
    """An encoded value with `replace(place, text)` for each of its texts, hashed or not, and its keys too."""
    if isinstance(stored, str) or (isinstance(stored, list) and stored[0] == HASHED_TEXT):
        return replace(place, stored)
    if not isinstance(stored, list):
        return stored
    kind, content, *details = stored
    if kind == "defaultdict":
        content = map_texts(content, place, replace)
    elif kind in _MAPPINGS:
        pairs, content = content, []
        for number, (key, entry) in enumerate(pairs):
            new_key = map_texts(key, f"{place}[key {number}]", replace)
            content.append([new_key, map_texts(entry, f"{place}[{new_key}]", replace)])
    elif isinstance(content, list):
        content = [map_texts(entry, f"{place}[{number}]", replace) for number, entry in enumerate(content)]
    return [kind, content, *details]


def copied(stored: Any) -> Any:
    """With tensors of its own, on the CPU: a checkpoint takes no two that share memory."""
    if isinstance(stored, Tensor):
        return stored.to("cpu", copy=True).contiguous()
    return [copied(entry) for entry in stored] if isinstance(stored, list) else stored


def digest(value: Any) -> str:
    """Equal for equal data. For an object that is not data, only the type's name counts."""
    found = hashlib.blake2b(digest_size=8)

    def add(part: Any) -> None:
        if isinstance(part, Tensor) and part.layout == torch.strided:
            found.update(f"{part.dtype}{list(part.shape)}".encode())
            found.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        elif isinstance(part, np.ndarray | np.generic) and not part.dtype.hasobject:
            found.update(part.tobytes())
        elif isinstance(part, bool | int | float | str | bytes | None):
            found.update(f"{part!r},".encode())
        elif isinstance(part, list | tuple):
            found.update(f"[{len(part)}".encode())
            for entry in part:
                add(entry)
        elif hasattr(part, "items"):
            add(list(part.items()))
        else:
            found.update(type(part).__name__.encode())

    add(value)
    return found.hexdigest()
