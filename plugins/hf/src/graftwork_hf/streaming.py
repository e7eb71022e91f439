"""A model whose linear layers stay in its safetensors files, until the kernel loads each into its final form."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from graftwork import LazyWeight


class _EmptyOnMeta(TorchFunctionMode):
    """Layers allocate their weights before they register them, which would fragment the heap for nothing."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function is torch.empty:
            keywords = keywords | {"device": "meta"}
        return function(*arguments, **keywords)


def skeleton(auto_class: Any, config: Any) -> Any:
    """Build the model with its parameters on the meta device. The buffers that it computes have real values."""
    from accelerate import init_empty_weights

    build = getattr(auto_class, "from_config", None) or auto_class._from_config
    with init_empty_weights(include_buffers=False), _EmptyOnMeta():
        model = build(config, dtype=torch.float32)
    model.tie_weights()
    return model.eval()


def stream(model: Any, files: Iterable[Path], defer: Callable[..., torch.Tensor]) -> set[str] | None:
    """Fill a skeleton, and return the keys that it has no use for.

    Returns `None` if the stored weights need converting, which only transformers' own loading can do.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter
    from transformers.pytorch_utils import Conv1D

    if any(isinstance(rule, WeightConverter) for rule in get_model_conversion_mapping(model)):
        return None
    opened = (safetensors.safe_open(file, "pt", backend="pread") for file in files)
    stored: dict[str, Any] = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
    names: dict[torch.Tensor, list[str]] = {}  # several, where a weight is tied
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, []).append(name)

    prefix, head, used = f"{model.base_model_prefix}.", model.get_output_embeddings(), set()
    for tensor, aliases in names.items():
        name, *ties = aliases
        keys = stored.keys() & {key for each in aliases for key in (each, prefix + each, each.removeprefix(prefix))}
        if not keys and "pooler" in name:  # never used
            value = torch.zeros(tensor.shape)
        elif len(keys) != 1 or stored[key := min(keys)].get_slice(key).get_shape() != list(tensor.shape):
            return None
        else:
            used.add(key)
            layer, read = model.get_submodule(name.rpartition(".")[0]), functools.partial(stored[key].get_tensor, key)
            is_inner_matrix = (
                isinstance(layer, nn.Linear | Conv1D) and tensor.ndim == 2 and not ties and layer is not head
            )
            value = defer(tensor, read) if is_inner_matrix else read().to(tensor.dtype, copy=True)
        if isinstance(tensor, nn.Parameter) and not isinstance(value, LazyWeight):
            value = nn.Parameter(value, tensor.requires_grad)
        for owner, _, attribute in (each.rpartition(".") for each in aliases):
            setattr(model.get_submodule(owner), attribute, value)
    if any(buffer.is_meta for buffer in model.buffers()):  # a buffer that was computed in place and is in no file
        return None
    return stored.keys() - used
