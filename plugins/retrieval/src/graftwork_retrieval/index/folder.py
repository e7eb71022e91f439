"""The folder of an index, locked for writing."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graftwork import OutputFolder, hash_path
from graftwork_retrieval import index
from graftwork_retrieval.index.draft import PROGRESS
from graftwork_retrieval.index.stored import read_manifest


class IndexFolder(OutputFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "index", marker=index.MANIFEST)

    @property
    def has_index(self) -> bool:
        return os.path.lexists(self.path / index.MANIFEST)

    @contextmanager
    def work(self) -> Iterator[Path]:
        """A work folder for the next generation. After a failure it stays, if it holds embeddings to continue from."""
        if self.has_index:
            # In an index from an earlier release, or one copied without hidden files, only the manifest lists our
            # files.
            self.adopt(read_manifest(self.path)["files"])
            if index.MANIFEST not in self.names:
                self.adopt({index.MANIFEST: hash_path(self.path / index.MANIFEST)})
            self.require_replaceable(index.MANIFEST)
        with self.draft(keep=True) as work:
            try:
                yield work
            finally:
                if not (work / PROGRESS).exists():
                    shutil.rmtree(work, ignore_errors=True)

    def next_generation(self) -> int:
        """The next number whose file names are all unused."""
        first = read_manifest(self.path)["generation"] + 1 if self.has_index else 0
        return next(
            number
            for number in itertools.count(first)
            if not any(os.path.lexists(self.path / index.named(file, number)) for file in index.GENERATION_FILES)
        )

    def publish_generation(self, draft: Path) -> None:
        """Replacing the manifest is the one step that switches from the old generation to the new."""
        self.publish(draft, last=index.MANIFEST)
        self.remove_unused()

    def remove_unused(self) -> None:
        """Delete the files of earlier generations, and of any that was killed before it was complete."""
        self.remove(set(self.names) - {index.MANIFEST, *read_manifest(self.path)["files"]})
