"""The CPU, CUDA and MPS devices."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import psutil
import torch
from torch import Tensor, nn

from graftwork import Device, Packing, UserError
from graftwork.builtin import cuda_attention, cuda_heads

log = logging.getLogger("graftwork")


class Cpu(Device):
    """The CPU device, with torch's own kernels. graftwork-cpu replaces it with a faster subclass."""

    backend = "gloo"

    def unavailable(self) -> str | None:
        return None

    def torch_device(self, index: int) -> torch.device:
        return torch.device("cpu")

    def precisions(self) -> Sequence[str]:
        return ("fp32", "bf16", "fp16")

    def memory(self) -> int | None:
        return int(psutil.virtual_memory().total)

    def peak_memory(self) -> int | None:
        if sys.platform == "win32":
            return int(psutil.Process().memory_info().peak_wset)
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Cuda(Device):
    backend = "nccl"
    dense_attention = staticmethod(cuda_attention.dense)

    def unavailable(self) -> str | None:
        if not torch.backends.cuda.is_built():
            return "this build of torch has no CUDA"
        return None if torch.cuda.is_available() else "torch finds no GPU, or no driver"

    def torch_device(self, index: int) -> torch.device:
        # Ids count the visible GPUs. Setting CUDA_VISIBLE_DEVICES now could come too late.
        visible = torch.cuda.device_count()
        ids = self.settings.ids or range(visible)
        if visible == 1 and _is_one_of_tasks_with_own_gpus():
            index = 0
        if any(not 0 <= gpu < visible for gpu in ids) or len(set(ids)) < len(ids):
            raise UserError(f"device.ids: {list(ids)} must name different GPUs, from 0 to {visible - 1}.")
        if index >= len(ids):
            raise UserError(f"train.processes: {index + 1} processes need as many GPUs, not {len(ids)}. Lower it.")
        return torch.device("cuda", ids[index])

    def precisions(self) -> Sequence[str]:
        generation = torch.cuda.get_device_capability(self.torch_device(0))[0]
        if generation >= 8:
            return ("bf16", "fp32", "fp16")
        return ("fp16", "fp32") if generation == 7 else ("fp32", "fp16")  # the V100 and T4 have tensor cores

    def describe(self) -> str:
        return f"{super().describe()}; attention: {'flash-attn' if cuda_attention.flash_kernel() else 'built in'}"

    @contextmanager
    def session(self, index: int, processes: int, precision: str) -> Iterator[None]:
        device, cuda = self.torch_device(index), torch.backends.cuda
        # On leaving, `set_device` would create a context on the earlier GPU, and this does not.
        with torch.cuda.device(device), ExitStack() as afterwards:
            # cuDNN's attention builds a plan for each new shape, and packed batches bring one in every step.
            afterwards.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
            cuda.enable_cudnn_sdp(False)
            if self.settings.deterministic:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                # Not `cudnn.flags`, which raises once a program has set `torch.backends.fp32_precision`.
                afterwards.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
                torch.backends.cudnn.benchmark = False
            if self.settings.memory_fraction:
                before = torch.cuda.get_per_process_memory_fraction(device)
                afterwards.callback(torch.cuda.set_per_process_memory_fraction, before, device)
                torch.cuda.set_per_process_memory_fraction(self.settings.memory_fraction, device)
            with super().session(index, processes, precision):
                yield

    def tune(self, model: nn.Module) -> None:
        cuda_heads.pad_products(model)

    untune = staticmethod(cuda_heads.remove_padding)

    @classmethod
    def attention(
        cls,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        packing: Packing,
        causal: bool,
        dropout: float,
        scale: float | None,
        window: int | None = None,
    ) -> Tensor:
        if torch.is_autocast_enabled("cuda"):
            query, key, value = (x.to(torch.get_autocast_dtype("cuda")) for x in (query, key, value))
        if kernel := cuda_attention.varlen_kernel(query, packing, dropout, window):
            q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
            return kernel(q, k, v, packing, causal, dropout, scale, window)
        return super().attention(query, key, value, packing, causal, dropout, scale, window)

    def memory(self) -> int | None:
        return int(torch.cuda.get_device_properties(self.torch_device(0)).total_memory)  # creates no context

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch.cuda.manual_seed(seed)

    def peak_memory(self) -> int | None:
        return torch.cuda.max_memory_allocated()


def _is_one_of_tasks_with_own_gpus() -> bool:
    """Under `srun --gpus-per-task`, each task sees its own GPUs alone."""
    env = os.environ
    is_one_of_several = "SLURM_STEP_ID" in env and int(env.get("SLURM_NTASKS", 1)) > 1
    return is_one_of_several and ("SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", ""))


class Mps(Device):
    def unavailable(self) -> str | None:
        return None if torch.backends.mps.is_available() else "it needs macOS with an Apple GPU"

    def torch_device(self, index: int) -> torch.device:
        return torch.device("mps", 0)

    def precisions(self) -> Sequence[str]:
        return ("fp32", "bf16")

    @contextmanager
    def session(self, index: int, processes: int, precision: str) -> Iterator[None]:
        if os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK") != "1":
            log.warning("Set PYTORCH_ENABLE_MPS_FALLBACK=1, so that what MPS lacks runs on the CPU instead of failing.")
        if self.settings.memory_fraction:
            torch.mps.set_per_process_memory_fraction(self.settings.memory_fraction)
        with super().session(index, processes, precision):
            yield

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch.mps.manual_seed(seed)

    def memory(self) -> int | None:
        return torch.mps.recommended_max_memory()

    def peak_memory(self) -> int | None:
        return torch.mps.driver_allocated_memory()
