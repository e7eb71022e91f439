"""Reading and writing safetensors one tensor at a time, since a sharded model may not fit in one process."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor


class TensorFile(Mapping[str, Tensor]):
    """It stays readable once it is open, even if training prunes it meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        weakref.finalize(self, os.close, self._descriptor)
        self._file = safetensors.safe_open(path, "pt", backend="pread")
        self._names = dict.fromkeys(self._file.keys())

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorFile, (self.path,)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        tensor: Tensor = self._file.get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def like(self, name: str) -> Tensor:
        """The tensor's shape and type, without its values."""
        header = self._file.get_slice(name)
        dtype = next(dtype for dtype in _DTYPES if _type_name(dtype) == header.get_dtype())
        return torch.empty(header.get_shape(), dtype=dtype, device="meta")

    @functools.cached_property
    def sha256(self) -> str:
        with open(self._descriptor, "rb", closefd=False) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


_DTYPES = (
    *(torch.float32, torch.int64, torch.bfloat16, torch.float16, torch.float64, torch.complex64),
    *(torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool, torch.float8_e4m3fn, torch.float8_e5m2),
)


def in_file_order(tensors: Mapping[str, Tensor]) -> list[str]:
    """The widest types first, so that every tensor is aligned."""
    return sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))


def write(path: Path, tensors: Mapping[str, Tensor], whole: Callable[[str, Tensor], Tensor]) -> str:
    """`whole` gives a tensor's values when its turn comes; the library would want all at once. Returns the SHA-256."""
    header, end = {}, 0
    for name in in_file_order(tensors):
        tensor, start = tensors[name], end
        end += tensor.numel() * tensor.element_size()
        header[name] = {"dtype": _type_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    digest = hashlib.sha256(opening := len(text).to_bytes(8, "little") + text)
    with path.open("wb") as file:
        file.write(opening)
        for name in header:
            content = whole(name, tensors[name]).contiguous().view(-1).view(torch.uint8).numpy()
            file.write(content.data)
            digest.update(content.data)
    return digest.hexdigest()


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    ((_, header),) = safetensors.deserialize(safetensors.torch.save({"": torch.zeros(1, dtype=dtype)}))
    return str(header["dtype"])
