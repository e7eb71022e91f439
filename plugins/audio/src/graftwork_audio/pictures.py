"""Spectrograms and alignments as PNG files."""

from __future__ import annotations

import io
import warnings

import numpy as np
import torch

__all__ = ["picture"]


def picture(
    values: np.ndarray | torch.Tensor, title: str, rows: str = "mel bin", limits: tuple[float, float] | None = None
) -> bytes:
    """`values` [frames, rows] with time running to the right. Equal `limits` give pictures equal colours."""
    from matplotlib.figure import Figure

    if isinstance(values, torch.Tensor):
        values = values.detach().float().cpu().numpy()
    low, high = limits or (None, None)
    figure = Figure((9, 3), dpi=100)
    axes = figure.add_axes((0.07, 0.16, 0.84, 0.73))
    image = axes.imshow(values.T, aspect="auto", origin="lower", interpolation="nearest", vmin=low, vmax=high)
    axes.set(xlabel="frame", ylabel=rows)
    axes.set_title(title if len(title) < 100 else f"{title[:99]}…", fontsize=10, parse_math=False, usetex=False, y=1)
    figure.colorbar(image, figure.add_axes((0.925, 0.16, 0.015, 0.73)))
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # scripts that the default font lacks
        figure.savefig(file, format="png")
    return file.getvalue()
