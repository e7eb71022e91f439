"""Models that the user names other than with `--base`: by a hub name, a folder, or a run."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from graftwork import Base, UserError
from graftwork_hf import pin_revision


def is_run(name: str | os.PathLike[str]) -> bool:
    return os.path.exists(os.path.join(name, "run.json"))


def as_base(name: str | os.PathLike[str]) -> Base:
    name = os.fspath(name)
    return Base(os.path.abspath(name)) if os.path.isdir(name) else Base(name, pin_revision(name))


@contextmanager
def errors_naming(place: str, name: str | os.PathLike[str]) -> Iterator[None]:
    """Rewrite the loaders' errors, which always start with `--base`, to name the flag or setting `place` instead."""
    try:
        yield
    except UserError as error:
        for spelling in (os.path.abspath(name), os.fspath(name)):
            if str(error).startswith(opening := f"--base {spelling}:"):
                raise UserError(f"{place} {os.fspath(name)}:".lstrip() + str(error).removeprefix(opening)) from error
        raise
