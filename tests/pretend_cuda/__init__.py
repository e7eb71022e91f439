"""A pretend CUDA device for a CPU build of torch. `python tests/pretend_cuda ARGUMENTS` runs pytest on it.

Modelled: which device each tensor is on, CUDA's autocast, a generator of the device's own, the flash kernel's
arguments and limits, and the warnings of `torch.cuda.set_sync_debug_mode`. The numbers are the CPU's.
Not modelled: time, memory, streams, several devices, NCCL, Triton, and kernels' own bugs.
"""

import importlib.metadata
import shutil
import sys

TORCH = "2.13."
"""It leans on private parts of this release."""


def unavailable():
    version = importlib.metadata.version("torch")
    if not (version.startswith(TORCH) and version.endswith("+cpu")):
        return f"the pretend CUDA device is written for torch {TORCH}*+cpu, and this is {version}"
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the pretend CUDA device needs Linux and g++"
    return None
