"""Running ONNX models."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

__all__ = ["onnx_session"]


def onnx_session(model: Path | bytes) -> Any:
    """An onnxruntime session on the CPU, with as many threads as torch uses. It logs only errors."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
