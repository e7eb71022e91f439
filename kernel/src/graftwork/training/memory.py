"""Turning out-of-memory errors into advice."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from graftwork.errors import UserError, counted

_SIGNS = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "size calculation overflowed",
    "Overflow when unpacking",
)


def explaining_a_large_model() -> AbstractContextManager[None]:
    return _explaining(
        "while making the model. Check the settings that size it. With an adapter, train.frozen=bf16 or nf4 keeps "
        "it in fewer bits, and train.strategy=fsdp divides it; `graftwork check` says what would fit."
    )


def explaining_a_large_batch(device: torch.device, at_once: int) -> AbstractContextManager[None]:
    return _explaining(
        f"on {device}, with {counted(at_once, 'example')} at a time. "
        f"Lower train.micro_batch_size (to {max(1, at_once // 2)}, or auto), or set train.recompute=true. "
        "Neither changes the gradient, and `graftwork resume` takes both."
    )


@contextmanager
def _explaining(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, TypeError) as error:
        # On a CPU, torch has no exception class for this, so the message must be matched.
        is_too_large = any(sign in str(error) for sign in _SIGNS)
        if not is_too_large and not isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise
        raise UserError(f"Out of memory {advice}") from error
