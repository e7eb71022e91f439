"""Writing outputs. A command replaces or deletes only its own unchanged files, and only once the new ones are ready."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, KeysView, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import filelock

from graftwork.errors import UserError
from graftwork.run import files

PREFIX = ".graftwork-"
"""Starts the names of the record, the lock and the draft that an `OutputFolder` keeps in its folder."""
_CLUTTER = (".DS_Store", ".gitkeep", "Thumbs.db", "desktop.ini", "lost+found")


class OutputFolder:
    """A folder that a command writes into. Use it in a `with` block, which holds its lock.

    `owner` names the command. A hidden record in the folder has the hash of each file that this owner wrote, so a
    file of the user's, or one that they have edited, is never replaced or deleted. File names are relative to the
    folder and use `/`.

    The folder must be new, empty, or this owner's earlier output; a folder that holds a file named `marker` counts as
    that too. With `shared`, it may hold anything. With `wait`, a second writer waits for the lock instead of failing.
    """

    def __init__(
        self, path: str | os.PathLike[str], owner: str, *, marker: str = "", shared: bool = False, wait: bool = False
    ) -> None:
        self.path, self.owner = Path(path), owner
        self._marker, self._shared, self._wait = marker, shared, wait
        self._record = self.path / (PREFIX + re.sub(r"\W", "-", owner))
        self._lock = filelock.FileLock(f"{self._record}.lock", thread_local=False)
        self._hashes: dict[str, set[str]] = {}

    def __enter__(self) -> Self:
        self.check()
        self._is_new = not os.path.exists(self.path)
        with files.writing(self.path):
            self.path.resolve().mkdir(parents=True, exist_ok=True)
            try:
                timeout = -1 if self._wait else 0.5
                # The last holder deletes the lock file, and a lock on a deleted file excludes nobody.
                while self._lock.acquire(timeout=timeout) and not os.path.exists(self._lock.lock_file):
                    self._lock.release()
            except filelock.Timeout:
                cause = f"another process is writing here ({self.owner}). Wait for it, or stop it first."
                raise UserError(cause, place=str(self.path)) from None
        try:
            self.check()  # another process may have come first
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):  # on Windows, releasing the lock deletes it
            os.unlink(self._lock.lock_file)
        self._lock.release()
        if self._is_new:
            with suppress(OSError):  # it stays if anything was written
                self.path.rmdir()

    def check(self) -> None:
        """Raise `UserError` if the folder cannot be used, and read its record. This needs no lock."""
        if os.path.exists(self.path) and not os.path.isdir(self.path):
            raise UserError("this is a file. Name a new folder.", place=str(self.path))
        self._hashes = {}
        with files.writing(self.path), suppress(FileNotFoundError):
            for line in self._record.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a full disk may have cut a line short
                    name, digest = json.loads(line)
                    self._hashes.setdefault(name, set()).add(digest)
        is_marked = bool(self._marker) and os.path.exists(self.path / self._marker)
        if not (self._shared or self._hashes or is_marked or is_empty(self.path)):
            cause = f"the folder is not empty, and {self.owner} did not write it. Name a new folder."
            raise UserError(cause, place=str(self.path))

    @property
    def names(self) -> KeysView[str]:
        """The files that this owner wrote. The user may have changed or deleted some of them since."""
        return self._hashes.keys()

    def owns(self, name: str) -> bool:
        """Whether this owner wrote the file, and it is still as it was written."""
        is_inside = not os.path.isabs(name) and ".." not in Path(name).parts
        return is_inside and name in self._hashes and _hash_of(self.path / name) in self._hashes[name]

    def require_replaceable(self, name: str) -> None:
        """Raise `UserError` if writing this file would destroy something of the user's."""
        path = self.path / name
        if not os.path.lexists(path) or self.owns(name):
            return
        if path.is_file() and not path.is_symlink() and not path.stat().st_size:
            return  # as `mktemp` makes it
        cause = f"it was changed after {self.owner} wrote it" if name in self._hashes else "it exists already"
        raise UserError(f"{cause}, so it is not overwritten. Move it away, or name another --out.", place=str(path))

    def adopt(self, hashes: Mapping[str, str]) -> None:
        """Count files as this owner's, given their SHA-256 by name: those that an older release wrote, for example."""
        new = {name: digest for name, digest in hashes.items() if digest not in self._hashes.get(name, ())}
        if not new:
            return
        with files.writing(self.path), self._record.open("a", encoding="utf-8") as record:
            record.writelines(f"\n{json.dumps(entry)}" for entry in new.items())
            record.flush()
            os.fsync(record.fileno())
        for name, digest in new.items():
            self._hashes.setdefault(name, set()).add(digest)

    @contextmanager
    def draft(self, *, keep: bool = False) -> Iterator[Path]:
        """A hidden folder in which to write what will be published. It is deleted when the block ends.

        With `keep`, it outlives a failure or a kill, and the next draft starts with its files.
        """
        draft = Path(f"{self._record}.draft")
        if not keep:
            shutil.rmtree(draft, ignore_errors=True)
        try:
            with files.writing(self.path):
                draft.mkdir(exist_ok=True)
                yield draft
            keep = False
        finally:
            if not keep:
                shutil.rmtree(draft, ignore_errors=True)

    def publish(self, draft: Path, *, last: str = "", prune: bool = False) -> None:
        """Move the files of the folder `draft` into place. If one of them may not be replaced, none is moved.

        The file named `last` moves last: a manifest that names the others. With `prune`, this owner's other files
        are then deleted.
        """
        with files.writing(self.path):
            entries = {path.relative_to(draft).as_posix(): path for path in sorted(draft.rglob("*"))}
            names = sorted((name for name in entries if entries[name].is_file()), key=lambda name: name == last)
            self._move_in({name: entries[name] for name in names})
            for name in entries.keys() - names:
                (self.path / name).mkdir(parents=True, exist_ok=True)  # an empty folder may be part of a format
        if prune:
            self.remove(self.names - set(names))

    def write(self, name: str, content: bytes) -> None:
        """Publish one file."""
        with files.unfinished(self.path / name) as partial:
            partial.write_bytes(content)
            self._move_in({name: partial})

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of these files that this owner wrote and nobody has changed, and forget all of them."""
        known = [name for name in names if name in self._hashes]
        if not known:
            return
        for name in filter(self.owns, known):
            try:
                (self.path / name).unlink()
            except OSError:  # Windows keeps a file that is open; the next removal tries again
                continue
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.path / parent).rmdir()
        self._hashes = {name: self._hashes[name] for name in self.names - {n for n in known if not self.owns(n)}}
        if not self._hashes:
            self._record.unlink(missing_ok=True)
            return
        with files.atomic(self._record) as partial:
            entries = ([name, digest] for name in sorted(self.names) for digest in sorted(self._hashes[name]))
            partial.write_text("\n".join(map(json.dumps, entries)), encoding="utf-8")

    def _move_in(self, drafts: Mapping[str, Path]) -> None:
        hashes = {name: files.hash_path(path) for name, path in drafts.items()}
        changed = [name for name in drafts if _hash_of(self.path / name) != hashes[name]]
        for name in changed:
            self.require_replaceable(name)
        for name in changed:
            files.sync(drafts[name])
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        # The record has both the old and the new hash from here on, so a kill below leaves no file unaccounted for.
        self.adopt({name: hashes[name] for name in changed})
        for name in changed:
            files.rename(drafts[name], self.path / name)
        for folder in {(self.path / name).parent for name in changed}:
            files.sync(folder)


@contextmanager
def write_output(path: str | os.PathLike[str], owner: str) -> Iterator[Path]:
    """Yield a path at which to create a file or a folder. If the block ends well, that becomes `path`.

    It replaces only `owner`'s unchanged earlier output, by the rule of `OutputFolder`. A path that is taken raises
    `UserError` before the block starts.
    """
    path = Path(os.path.realpath(path) if os.path.islink(path) else os.path.abspath(path))
    as_folder = OutputFolder(path, owner, wait=True)
    beside = OutputFolder(path.parent, owner, shared=True, wait=True)
    if os.path.isdir(path):
        as_folder.check()
    else:
        beside.check()
        beside.require_replaceable(path.name)
    with files.unfinished(path) as partial:
        yield partial
        if partial.is_file():
            if path.is_dir() and not os.listdir(path):
                path.rmdir()
            with beside:
                beside._move_in({path.name: partial})
        elif partial.is_dir() and os.path.exists(path):
            with as_folder:
                as_folder.publish(partial, prune=True)
        elif partial.is_dir():  # a new folder appears all at once
            written = [file for file in partial.rglob("*") if file.is_file()]
            hashes = {file.relative_to(partial).as_posix(): files.hash_path(file) for file in written}
            OutputFolder(partial, owner).adopt(hashes)
            files.move_into_place(partial, path)


def is_empty(folder: Path, ignoring: Collection[str] = ()) -> bool:
    """Whether it is missing, or holds only what the system or a killed writer left there."""
    with files.writing(folder):
        names = os.listdir(folder) if os.path.isdir(folder) else []
    return all(name in (*_CLUTTER, *ignoring) or name.startswith((PREFIX, files.PARTIAL)) for name in names)


def _hash_of(path: Path) -> str | None:
    """The hash of a regular file. A link has none, because it always belongs to the user."""
    return files.hash_path(path) if os.path.isfile(path) and not os.path.islink(path) else None
