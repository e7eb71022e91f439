"""Refuses the adapter's `--format peft` where PEFT could not load the encoder by the base model's name."""

from __future__ import annotations

from pathlib import Path

from graftwork import Base, Exporter, Run, UserError
from graftwork_hf import load_config
from graftwork_retrieval.pretrained.recipe import TowerRecipe


def peft_finds_encoder(base: Base, tower: TowerRecipe) -> bool:
    return not tower.folder and not tower.adapted and load_config(base).model_type != "dpr"


class NoPeftExporter(Exporter):
    def write(self, run: Run, path: Path) -> None:
        raise UserError(
            "--format peft: this run's encoder is only a part of its base model (a Router, DPR, "
            "or another adapter), so "
            "PEFT could not load it. Use --format sentence-transformers, which holds the whole model."
        )

    def verify(self, run: Run, path: Path) -> float:
        raise AssertionError("nothing was written")
