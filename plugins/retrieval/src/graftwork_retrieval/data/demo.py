"""The demo: searching Python's standard library for a function, given the first line of its docstring."""

from __future__ import annotations

import ast
import json
import sysconfig
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graftwork import Run, Sample, UserError, atomic

BASE = "sentence-transformers/all-MiniLM-L6-v2"
_PAIRS = {"train": 1280, "val": 160, "test": 400}
_LEFT_OUT = {"test", "tests", "site-packages", "dist-packages", "idlelib", "lib2to3", "turtledemo", "encodings"}


def sample(folder: Path) -> Sample:
    """Write the demo's data. It is split by module, so that the test set is code that training never saw."""
    splits: dict[str, list[dict[str, Any]]] = {name: [] for name in _PAIRS}
    for module, name, summary, code in _functions():
        split = ("train", "train", "train", "train", "val", "test")[zlib.crc32(module.partition(".")[0].encode()) % 6]
        splits[split].append({"query": summary, "positive": {"id": f"{module}.{name}", "text": code}})
    for split, rows in splits.items():
        if not rows:
            raise UserError("This Python ships without its library's source, which the demo learns to search.")
        rows.sort(key=lambda row: zlib.crc32(row["query"].encode()))
        with atomic(folder / f"{split}.jsonl") as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in rows[: _PAIRS[split]]), encoding="utf-8")
    settings = {"task.max_length": 64, "train.epochs": 1, "task.validation_documents": 300}
    return Sample(folder, BASE, settings=settings, rows=[{"text": row["query"]} for row in splits["test"][:3]])


def _functions() -> Iterator[tuple[str, str, str, str]]:
    """Yield each function's module, name, first docstring line, and code without the docstring."""
    root = Path(sysconfig.get_path("stdlib"))
    seen = set()
    packages = [path for path in root.iterdir() if path.name not in _LEFT_OUT and (path / "__init__.py").exists()]
    for file in sorted([*root.glob("*.py"), *(file for package in packages for file in package.glob("*.py"))]):
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source := file.read_text(encoding="utf-8"))
        except (OSError, SyntaxError, ValueError):
            continue
        module = ".".join(file.relative_to(root).with_suffix("").parts)
        lines = source.split("\n")
        for node in [
            inner for outer in tree.body for inner in (outer.body if isinstance(outer, ast.ClassDef) else [outer])
        ]:
            if isinstance(node, ast.FunctionDef) and len(node.body) > 1:
                summary = (ast.get_docstring(node) or "").partition("\n")[0].strip()
                if len(summary.split()) >= 4 and summary not in seen:
                    seen.add(summary)
                    kept = (
                        lines[node.lineno - 1 : node.body[0].lineno - 1]
                        + lines[node.body[0].end_lineno : node.end_lineno]
                    )
                    yield module.removesuffix(".__init__"), node.name, summary, " ".join(" ".join(kept).split())


def held_out_rows(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "test.jsonl").read_text(encoding="utf-8").splitlines()]


def searches(task: Any, run: Run, sample: Sample) -> Iterator[str]:
    rows = held_out_rows(sample.data)
    model = run.model
    with run.inferring():
        documents = task.embed(model, [row["positive"]["text"] for row in rows], "document")
        queries = task.embed(model, [row["query"] for row in rows[:3]], "query")
    yield f"Searching {len(rows)} functions of modules that training never saw (* marks the correct function):"
    for number, scores in enumerate(queries @ documents.T):
        yield f'\n  "{rows[number]["query"]}"'
        for score, found in zip(*(each.tolist() for each in scores.topk(min(3, len(rows)))), strict=True):
            yield f"    {'*' if found == number else ' '} {score:.2f}  {rows[found]['positive']['id']}"
