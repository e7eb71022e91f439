"""Running a model on any number of token sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from graftwork import to_device, track

_TOKENS_AT_ONCE = 8192


def fill_in_batches(
    out: Tensor, forward: Callable[[list[np.ndarray]], Tensor], sequences: Sequence[np.ndarray], progress: str | None
) -> Tensor:
    """Fill `out` with one result for each sequence, in bounded memory. `progress` is the label of a progress bar.

    The sequences are sorted by length, so that those of equal length share one attention call.
    """
    order = np.argsort([-len(sequence) for sequence in sequences], kind="stable")
    batch_of = np.cumsum([len(sequences[index]) for index in order]) // _TOKENS_AT_ONCE
    batches = np.split(order, np.flatnonzero(np.diff(batch_of)) + 1) if len(sequences) else []
    for batch in track(batches, progress, len(batches)) if progress else batches:
        out[to_device(torch.from_numpy(batch), out.device)] = forward([sequences[index] for index in batch])
    return out
