"""Encodes Python values for a checkpoint, which holds only tensors and JSON and executes nothing when loaded."""

from __future__ import annotations

import hashlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftwork import UserError

HASHED_TEXT = "hash"
"""The `kind` that marks a text that is stored only as its hash."""

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS = {"dict": dict, "Counter": Counter, "OrderedDict": OrderedDict}
_FACTORIES = {"list": list, "int": int, "float": float, "dict": dict}


class NotPlain(Exception):
    """The value contains an object that cannot be encoded. The message is the name of its type."""


def encode(value: Any) -> Any:
    """Return a scalar unchanged, and anything else as `[kind, content, ...]`. Tensors are not copied."""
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


def encode_or_refuse(state: Any, place: str) -> Any:
    try:
        return encode(state)
    except NotPlain as error:
        cause = f"it stores a {error}, and a checkpoint holds no objects. Store tensors, numbers and text."
        raise UserError(cause, place=place) from None


def decode(stored: Any, device: torch.device) -> Any:
    """Undo `encode`. Tensors and generators that were on an accelerator go to `device`."""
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
    """Encode the values that are data, and skip the others: the user's code creates its functions and objects again."""
    encoded = {}
    for name, value in values.items():
        with suppress(NotPlain):
            encoded[name] = encode(value)
    return encoded


def map_texts(stored: Any, place: str, replace: Callable[[str, Any], Any]) -> Any:
    """Apply `replace(place, text)` to every text in an encoded value, including hashed texts and dict keys."""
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
    """Copy an encoded value's tensors to the CPU, because safetensors refuses tensors that share memory."""
    if isinstance(stored, Tensor):
        return stored.to("cpu", copy=True).contiguous()
    return [copied(entry) for entry in stored] if isinstance(stored, list) else stored


def digest(value: Any) -> str:
    """A hash that is equal for equal data. Of an object that is not data, only the name of its type is hashed."""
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
