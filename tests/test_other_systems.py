"""What Windows and macOS do differently, imitated."""

import importlib.util
import sys
import types
from pathlib import Path

import pytest
import torch

import graftwork
from graftwork import UserError
from graftwork.run import files
from graftwork_cpu import processor
from graftwork_retrieval.index import vectors


def test_a_rename_replaces_an_empty_folder_and_waits_for_a_reader(tmp_path, monkeypatch):
    replace, refusals = Path.replace, [PermissionError("open in another program")] * 2

    def as_on_windows(source, target):
        if target.is_dir():
            raise PermissionError("the folder exists")
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr(files, "_WAITS", (0, 0))
    (tmp_path / "out").mkdir()
    with graftwork.atomic(tmp_path / "out") as partial:
        partial.mkdir()
        (partial / "a").write_text("new")
    assert (tmp_path / "out/a").read_text() == "new"
    with pytest.raises(UserError), graftwork.atomic(tmp_path / "out") as partial:
        partial.mkdir()
    assert (tmp_path / "out/a").exists()


def test_bf16_instructions_count_only_with_onednn(monkeypatch):
    monkeypatch.setattr(processor, "processor", lambda: {"bf16": True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert not processor.native_bf16.__wrapped__()


def test_faiss_is_not_loaded_beside_torch_if_it_brings_its_own_openmp(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: types.SimpleNamespace(origin=tmp_path / "__init__.py")
    )
    assert not vectors.faiss_conflicts()
    (tmp_path / ".dylibs").mkdir()
    (tmp_path / ".dylibs/libomp.dylib").touch()
    with pytest.raises(UserError, match="conda-forge"):
        vectors.import_faiss()
