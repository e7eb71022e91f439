"""Makes this process believe in the device, for good."""

import contextlib
import types

import torch
import torch.nn.functional as F
import transformers.modeling_utils
from pretend_cuda import attention
from pretend_cuda.tensors import EveryOperator, GpuTensor, as_one_kernel, state
from torch.optim import optimizer
from torch.utils import _foreach_utils, backend_registration

NAME = "Pretend GPU"
ANSWERS = {
    "is_available": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": NAME,
    "get_device_capability": (9, 0),
    "mem_get_info": (24 * 10**9, 24 * 10**9),
    "get_device_properties": types.SimpleNamespace(total_memory=24 * 10**9, major=9, minor=0, name=NAME),
    **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated"], 0),
    **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "reset_peak_memory_stats"]),
}
kernels = torch.library.Library("aten", "IMPL")


def answering(value):
    return lambda *_, **__: value


def pin_memory(tensor):
    if torch._debug_has_internal_overlap(tensor) == 1:
        raise RuntimeError("more than one element of the written-to tensor refers to a single memory location")
    return tensor


def install():
    for name, value in ANSWERS.items():
        setattr(torch.cuda, name, answering(value))
    torch.cuda.manual_seed = torch.cuda.manual_seed_all = state.generator.manual_seed
    torch.cuda.get_rng_state = lambda device=None: state.generator.get_state()
    torch.cuda.set_rng_state = lambda new, device=None: state.generator.set_state(new)
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(state, "warns_of_waits", mode == "warn")
    torch.cuda.device = type("device", (contextlib.nullcontext,), {})
    torch.backends.cuda.is_built = answering(True)
    torch.backends.cuda.preferred_blas_library = answering(None)
    torch.cuda.get_per_process_memory_fraction = lambda device=None: state.memory_fraction
    torch.cuda.set_per_process_memory_fraction = lambda share, device=None: setattr(state, "memory_fraction", share)
    torch.cuda.empty_cache = torch.accelerator.empty_cache = answering(None)
    transformers.modeling_utils.caching_allocator_warmup = answering(None)
    torch.Tensor.pin_memory = pin_memory

    F.scaled_dot_product_attention = as_one_kernel(attention.scaled_dot_product)
    F.rms_norm = as_one_kernel(F.rms_norm)
    kernels.impl("_efficient_attention_forward", attention.efficient_forward, "CPU")
    kernels.impl("_efficient_attention_backward", attention.efficient_backward, "CPU")
    kernels.impl("_flash_attention_forward", attention.flash_forward, "CPU")
    kernels.impl("_flash_attention_backward", attention.flash_backward, "CPU")
    optimizer._foreach_supported_types.append(GpuTensor)
    _foreach_utils._foreach_supported_types.append(GpuTensor)

    backend_registration._setup_privateuseone_for_python_backend("pretend")  # autograd wants to know of some device
    torch.accelerator.current_accelerator = answering(torch.device("cuda"))
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(device=) builds on the CPU, and then copies
    torch.autograd.set_multithreading_enabled(False)  # the mode holds in this thread only
    EveryOperator().__enter__()
