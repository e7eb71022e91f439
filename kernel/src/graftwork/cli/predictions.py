"""Writing what `predict` gives."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graftwork.errors import Problem, UserError, report
from graftwork.progress import printable, track

if TYPE_CHECKING:
    from graftwork import Output, Record, Run

log = logging.getLogger("graftwork")


class _Results(ExitStack):
    """The files of one `predict`. They are moved into their folder together, when all are written."""

    def __init__(self, path: Path, input: Path | None) -> None:
        from graftwork.run.outputs import OutputFolder

        super().__init__()
        self.folder, self._input = OutputFolder(path, "predict", shared=True, wait=True), input
        self.names: list[str] = []
        self._draft: Path | None = None

    def add(self, name: str) -> Path:
        """Where to write this file. The folder is only made once there is one."""
        if self._draft is None:
            self._draft = self.enter_context(self.enter_context(self.folder).draft())
        path = self.folder.path / name
        if self._input and self._input.exists() and path.exists() and path.samefile(self._input):
            raise UserError("this is the --input, so it is not overwritten. Name another --out.", place=str(path))
        self.folder.require_replaceable(name)
        self.names.append(name)
        return self._draft / name

    def publish(self) -> None:
        replaced = [name for name in self.names if (self.folder.path / name).exists()]
        if self._draft:
            self.folder.publish(self._draft)
        if replaced:
            others = f" and {len(replaced) - 1:,} more" if len(replaced) > 1 else ""
            first = self.folder.path / replaced[0]
            log.warning("This replaced %s%s. To keep earlier results, name another --out.", first, others)

    def rescue(self, finished: list[str]) -> None:
        """After Ctrl-C, keep the finished files that replace nothing."""
        if self._draft is None:
            return
        kept = {name for name in finished if not (self.folder.path / name).exists()}
        for name in set(self.names) - kept:
            (self._draft / name).unlink(missing_ok=True)
        self.folder.publish(self._draft)


def write_predictions(
    run: Run,
    rows: Iterable[Mapping[str, Any]],
    overrides: list[str] | None,
    out: Path | None,
    skipped: list[Problem] | None = None,
    input: Path | None = None,
) -> None:
    """Values go to standard output or into `out`; files to `out`/ID.SUFFIX. With `skipped`, bad rows join that list."""
    results = _Results(out or Path("predictions"), input)
    stems: set[str] = set()
    finished: list[str] = []

    def saving_files() -> Iterator[tuple[Record, Output]]:
        row = None
        for row, output in track(run._predictions(rows, overrides, skipped), "Predicting"):
            stem = _file_stem(row.text("id"), stems) if output.files else ""
            for suffix, content in output.files.items():
                results.add(stem + suffix).write_bytes(content)
                finished.append(stem + suffix)
            if out or not output.files:
                yield row, output
        if skipped and row is None:
            raise UserError(f"{report(skipped)} No other row is left.", problems=skipped)
        if skipped:
            log.warning("Left out:\n%s", report(skipped))

    with results:
        try:
            name, lines = run.task.format_predictions(saving_files())
            if out is None:
                sys.stdout.writelines(map(printable, lines) if sys.stdout.isatty() else lines)
            else:
                with results.add(name).open("w", encoding="utf-8", newline="") as file:
                    file.writelines(lines)
        except KeyboardInterrupt:
            with suppress(UserError):
                results.rescue(finished)
            raise
        results.publish()
    for written in finished or results.names:
        print(results.folder.path / written)


def _file_stem(row_id: str, taken: set[str]) -> str:
    """An id as a file name that stays in its folder and replaces no other row's file."""
    safe = re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.', "_", row_id).encode()[:200].decode(errors="ignore")
    stem, number = safe, 1
    while stem.casefold() in taken:
        number += 1
        stem = f"{safe}-{number}"
    if stem != row_id:
        log.warning('The id "%s" is repeated, or is not a valid file name. Its files are named "%s".', row_id, stem)
    taken.add(stem.casefold())
    return stem
