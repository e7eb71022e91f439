"""Helpers for importing the checkpoints of other trainers."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from graftwork import UserError
from graftwork_audio.checkpoints import load_checkpoint


def read_weights(file: Path, key: str) -> dict[str, Tensor]:
    """The tensors under `key`, or else at the top, in fp32. Nothing in a pickle is executed."""
    try:
        content: Any = safetensors.torch.load_file(file) if file.suffix == ".safetensors" else load_checkpoint(file)
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{file}: the file is damaged, or cannot be read. Copy it again.") from error
    content = content[key] if isinstance(content.get(key), dict) else content
    return {str(name): value.float() for name, value in content.items() if isinstance(value, Tensor)}


def count_tokens(tokenizer: Any, form: str, base: Path | None = None) -> int:
    """How many tokens of `form` there are, numbered from 0. The base model's tokenizer must have some."""
    table = tokenizer.get_vocab()
    count = next(number for number in itertools.count() if form.format(number) not in table)
    if base and count < 2:
        raise UserError(f"--base {base}: its tokenizer has no {form.format(count)}. Put the model's own beside it.")
    return count
