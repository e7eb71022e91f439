"""The settings and presets of `text2semantic`."""

from __future__ import annotations

from typing import Any, Literal, Self

import pydantic

from graftwork import setting
from graftwork_text2semantic.codes import MOST_CODEBOOKS
from graftwork_text2semantic.settings import SpeakingOptions, SpeakingSettings


class LlamaSettings(SpeakingSettings):
    codebooks: int | None = setting(
        None,
        "The number of codebook rows. With 0, the codes of a single codebook are tokens of the text row. "
        "By default, as many as the dataset or the codec has.",
        architecture=True,
        ge=0,
        le=MOST_CODEBOOKS,
    )
    tokenizer: str | None = setting(
        None,
        "The text tokenizer, as a hub name or a folder. By default, text is read as UTF-8 bytes.",
        architecture=True,
    )
    prompt: Literal["plain", "fish"] = setting(
        "plain", "The prompt format. A fish-speech base model sets it to fish.", architecture=True
    )
    width: int = setting(128, "Width of the model.", architecture=True, ge=2)
    layers: int = setting(3, "The number of blocks in the stack that runs over time.", architecture=True, ge=1)
    fast_layers: int = setting(
        1,
        "The number of blocks in the stack that runs across a frame's codebooks (dual-AR). "
        "With 0 there is no such stack.",
        architecture=True,
        ge=0,
    )
    heads: int = setting(4, "The number of query heads.", architecture=True, ge=1)
    kv_heads: int | None = setting(
        None, "The number of key and value heads. By default, as many as query heads.", architecture=True, ge=1
    )
    feed_forward: int | None = setting(
        None,
        "Inner width of SwiGLU. By default, 8/3 of the width, rounded up to a multiple of 256.",
        architecture=True,
        ge=1,
    )
    rope_base: float = setting(10_000, "Base of the rotary positions.", architecture=True, gt=1)
    norm_eps: float = setting(1e-5, "The epsilon of RMSNorm.", architecture=True, gt=0)
    max_length: int = setting(4096, "The context length, counting prompt tokens, frames and the end token.", ge=4)
    dropout: float = setting(
        0.1, "Dropout on each block's outputs. 0 also turns off prompt_dropout and frame_dropout.", ge=0, lt=1
    )
    prompt_dropout: float = setting(
        0.1,
        "The share of examples trained without their text, which guidance needs. The speaker is hidden equally often.",
        ge=0,
        lt=1,
    )
    frame_dropout: float = setting(
        0.0,
        "Share of frames whose codes the model does not see. The aligned layout hides most of them anyway.",
        ge=0,
        lt=1,
    )

    @pydantic.model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"a width of {self.width} gives {self.heads} heads no even width each; change either")
        if self.heads % (self.kv_heads or self.heads):
            raise ValueError(f"{self.kv_heads} kv_heads do not divide {self.heads} heads; change either")
        return self

    @pydantic.model_validator(mode="after")
    def _layout_fits(self) -> Self:
        if self.front_end and self.prompt == "fish":
            raise ValueError("a fish-speech base model reads the text with its own tokenizer; leave front_end out")
        if self.is_aligned and (self.codebooks == 0 or self.tokenizer):
            raise ValueError("the aligned layout needs codebook rows, and takes no tokenizer; set align=false")
        return self


class LlamaOptions(SpeakingOptions):
    guidance: float | None = setting(
        None,
        "Classifier-free guidance. Above 1, speech follows the text more closely. "
        "By default 2 if the run was trained for it, and otherwise 1.",
        ge=0,
        le=20,
    )


DEFAULTS: dict[str, Any] = {
    "optimizer.lr": 3e-4,
    "optimizer.weight_decay": 0.1,
    "schedule": "cosine",
    "schedule.warmup": 100,
    "train.epochs": 20,
    "train.micro_batch_size": "auto",
}

ALIGNED: dict[str, Any] = {"train.batch_size": 8}
"""The defaults of an aligned run, in which a few clips already hold thousands of examples of sounds."""

PRESETS: dict[str, dict[str, Any]] = {
    # With a constant learning rate and averaged weights, the run can be stopped at any time.
    "small": {
        "task.feed_forward": 320,
        "task.align": True,
        "task.takes": None,
        "task.dropout": 0.05,
        "task.frame_dropout": 0.1,
        "optimizer.lr": 3e-3,
        "optimizer.betas": [0.9, 0.98],
        "schedule": "constant",
        "train.steps": 20_000,
        "train.average": 0.998,
        "train.evaluate_every": 250,
        "train.log_every": 50,
        "train.patience": 10,
    },
    "base": {
        "task.width": 1024,
        "task.layers": 24,
        "task.fast_layers": 0,
        "task.heads": 16,
        "optimizer.betas": [0.9, 0.95],
        "optimizer.eps": 1e-5,
        "schedule.final": 0.1,
    },
}
