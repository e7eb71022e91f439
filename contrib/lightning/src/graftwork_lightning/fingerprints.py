"""Hashes of what a module depends on besides its own code: outside functions, constants, and a dataset's data."""

from __future__ import annotations

import functools
import hashlib
import inspect
import math
import site
import sysconfig
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

from graftwork_lightning.values import digest

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
_SCALARS = {bool, int, float, str, bytes, type(None)}
# Anything larger is sampled at even intervals, since it may be a whole corpus.
_MAX_BYTES = 2**28
_MAX_SCALARS = 5_000_000
_MAX_ENTRIES = 100_000
_BLOCKS = 256
_MAX_DEPTH = 40


def fingerprint(value: Any, module: nn.Module) -> str:
    """Hash `value` and the user's code and objects that it refers to, except `module` itself.

    Of an object from an installed library, only the type is hashed.
    """
    found = hashlib.blake2b(digest_size=8)
    seen = {id(module): module}  # keeps the objects alive, so that Python cannot reuse their ids

    def add(part: Any, depth: int) -> None:
        if isinstance(part, int | float | str | bytes | PurePath | np.generic | None):
            found.update(f"{part!r},".encode())
        elif isinstance(part, Tensor) or (isinstance(part, np.ndarray) and not part.dtype.hasobject):
            found.update(digest(_sampled(part)).encode())
        elif isinstance(part, list | tuple) and set(map(type, part)) <= _SCALARS:  # labels or token ids, all at once
            found.update(repr(list(part[:: len(part) // _MAX_SCALARS + 1])).encode())
        elif id(part) not in seen and depth < _MAX_DEPTH:
            if not isinstance(part, tuple):
                seen[id(part)] = part
            found.update(f"{type(part).__name__}(".encode())
            for inner in _parts(part):
                add(inner, depth + 1)

    add(value, 0)
    return f"#{found.hexdigest()}"


def outside_values(function: FunctionType) -> dict[str, Any]:
    """The globals and closure variables that a function reads, by name, including dotted ones like `losses.focal`."""
    names = sorted(names_in(function.__code__))
    values = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not assigned yet
            values[name] = cell.cell_contents
    values.pop("__class__", None)
    pending, seen = list(values.items()), set()
    while pending:
        prefix, value = pending.pop()
        if isinstance(value, ModuleType) and value not in seen and _is_user_code(vars(value).get("__file__") or ""):
            seen.add(value)
            attributes = {f"{prefix}.{name}": vars(value)[name] for name in names if name in vars(value)}
            values |= attributes
            pending += attributes.items()
    return values


def _parts(value: Any) -> Any:
    """The values inside `value` that its fingerprint is computed from."""
    if isinstance(value, list | tuple):
        return value[:: len(value) // _MAX_ENTRIES + 1]
    if isinstance(value, np.ndarray):
        return [value.ravel().tolist()]
    if isinstance(value, dict):
        return _parts(list(value.items()))
    if isinstance(value, set | frozenset):
        return sorted(repr(entry) for entry in value if isinstance(entry, int | float | str))
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, FunctionType):
        function = inspect.unwrap(value)
        if not isinstance(function, FunctionType) or not _is_user_code(function.__code__.co_filename):
            return [value.__qualname__]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, outside_values(function)]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        return [value.__qualname__, *_user_methods(value)]
    if inspect.isbuiltin(value) or isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, nn.Module):
        public = {name: entry for name, entry in vars(value).items() if name[0] != "_" and name != "training"}
        return [type(value), public, value._buffers, value._modules]
    return _parts_of_an_object(value)


def _parts_of_an_object(value: Any) -> list[Any]:
    library, attributes = type(value).__module__.partition(".")[0], getattr(value, "__dict__", {})
    if library == "pandas" and hasattr(value, "to_numpy"):
        return [value[name].to_numpy() for name in value] if value.ndim == 2 else [value.to_numpy()]
    if library == "datasets":
        return [attributes.get("_fingerprint")]
    cls: type = type(value)
    if isinstance(value, Dataset | Namespace | SimpleNamespace) or _user_methods(cls):
        return [cls, attributes]
    return []


@functools.lru_cache(maxsize=256)
def _user_methods(cls: type) -> list[FunctionType]:
    members = [getattr(member, "__func__", member) for base in cls.__mro__ for member in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    return [each for each in functions if isinstance(each, FunctionType) and _is_user_code(each.__code__.co_filename)]


def _is_user_code(file: str) -> bool:
    return not file.startswith(_LIBRARY_FOLDERS)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions, lambdas and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def names_in(code: CodeType) -> set[str]:
    """The names of the globals and attributes that `code` mentions."""
    return {name for inner in nested_code(code) for name in inner.co_names}


def _sampled(array: Any) -> Any:
    """Sample a large array in blocks of rows, because single rows would touch every page of a memory map."""
    size = math.prod(array.shape) * array.itemsize
    if size <= _MAX_BYTES:
        return array
    stride = math.ceil(len(array) / _BLOCKS)
    rows = math.ceil(stride * _MAX_BYTES / size)
    return [array[start : start + rows] for start in range(0, len(array), stride)]
