"""Weights that are not held as plain tensors: still on disk, in fewer bits, or divided among processes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from graftwork.packing.transient import converted

_VIEWS = {"T", "mT", "t", "data", "detach", "__getitem__"}
_ABOUT_THE_TENSOR = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "storage_offset", "get_device"),
    *("is_contiguous", "is_floating_point", "is_complex", "__len__", "__hash__", "_has_compatible_shallow_copy_type"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "grad", "backward"),
}


class LazyWeight(Tensor):
    """A parameter that looks like `like`, and has values only while an operation needs them.

    `fetch()` gives what is stored, and `decode(stored, dtype)` its values, where it is no plain tensor of them.
    Layers and adapters use it as any weight; a linear layer fetches it again for backward, instead of keeping it.
    One that is `streamed` is waiting on disk for the kernel, which loads it into its final form after `build`.
    """

    fetch: Callable[[], Tensor]

    def __new__(cls, like: Tensor, *_: Any, device: torch.device | str = "cpu", **__: Any) -> LazyWeight:
        options: Any = {"dtype": like.dtype, "device": device, "requires_grad": like.requires_grad}
        return Tensor._make_wrapper_subclass(cls, like.shape, **options)

    def __init__(
        self,
        like: Tensor,
        fetch: Callable[[], Tensor],
        decode: Callable[[Tensor, torch.dtype], Tensor] | None = None,
        *,
        device: torch.device | str = "cpu",
        streamed: bool = False,
    ) -> None:
        self.fetch, self.decode, self.streamed = fetch, decode, streamed
        self._is_param = True  # what nn.Parameter knows a subclass by
        self._view_of: tuple[LazyWeight, Callable[[Tensor], Tensor]] | None = None

    def whole(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, outside autograd. Without a `dtype`, in the one that takes least work."""
        stored = self.fetch()
        return self.decode(stored, dtype or self.dtype) if self.decode else converted(stored, dtype or stored.dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyWeight({list(self.shape)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> LazyWeight:
        return LazyWeight(self, self.fetch, self.decode, device=self.device, streamed=self.streamed)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, name = keywords or {}, function.__name__
        is_attribute = name in ("__get__", "__set__")
        if is_attribute and function.__self__.__name__ in _VIEWS:
            if name == "__set__":  # `weight.data = …`, which Module.to also does where nothing moves
                return None if arguments[1] is arguments[0] else arguments[0]._for_writing().copy_(arguments[1])
            name = function.__self__.__name__
        elif is_attribute or name in _ABOUT_THE_TENSOR:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **keywords)

        if function is F.linear:
            return linear(*arguments, **keywords)
        first, rest = (arguments or [keywords.get("tensor")])[0], arguments[1:]
        if function is F.embedding and not _is_learning(rest[0]):
            return function(first, rest[0].whole(), *rest[1:], **keywords).to(rest[0].dtype)
        if function is torch.addmm and not keywords and not _is_learning(rest[1]):  # GPT-2's linear layers
            return linear(rest[0], rest[1].T, first)
        if name.startswith("_foreach") and name.endswith("_") and any(isinstance(w, LazyWeight) for w in first):
            arguments = [w._for_writing() if isinstance(w, LazyWeight) else w for w in first], *rest
        elif isinstance(first, LazyWeight):
            if name == "__setitem__" or (name.startswith("__i") and name[3:-2] in ("add", "sub", "mul", "truediv")):
                return first._written(function, arguments, keywords)
            if name.endswith("_") and not name.endswith("__"):
                return first._written(function, arguments, keywords)
            if name in _VIEWS and (name in ("data", "detach") or not _is_learning(first)):
                if all(isinstance(index, slice) for index in rest):
                    return first._viewed(lambda tensor: function(tensor, *rest))
            elif name == "to" or name.startswith("new_"):  # neither needs the values, unless something changes
                result = function(empty := torch.empty(0, dtype=first.dtype, device=first.device), *rest, **keywords)
                if result is empty or name != "to":
                    return first if name == "to" else result
        arguments, keywords = tree_map_only(LazyWeight, _values, (arguments, keywords))
        return function(*arguments, **keywords)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        arguments, keywords = tree_map_only(LazyWeight, lambda w: w.whole(w.dtype), (arguments, keywords or {}))
        return function(*arguments, **keywords)

    def _viewed(self, view: Callable[[Tensor], Tensor]) -> LazyWeight:
        like = view(torch.empty(self.shape, dtype=self.dtype, device="meta"))
        alias = LazyWeight(like, lambda: view(self.whole()), device=self.device)
        alias._view_of = self, view
        return alias

    def _written(self, function: Any, arguments: Any, keywords: Any) -> LazyWeight:
        arguments, keywords = tree_map_only(
            LazyWeight, lambda w: w._for_writing() if w is self else _values(w), (arguments, keywords)
        )
        function(*arguments, **keywords)
        return self

    def _for_writing(self) -> Tensor:
        """`build` may change a weight that it has loaded, which then stays in memory."""
        if self._view_of:
            parent, view = self._view_of
            return view(parent._for_writing())
        if not self.streamed:
            raise RuntimeError("A weight that is sharded, or frozen in fewer bits, cannot be changed in place here.")
        values = self.whole(self.dtype).clone()
        self.fetch = lambda: values
        return values


def product_dtype(input: Tensor) -> torch.dtype:
    kind = input.device.type
    is_cast = kind != "meta" and torch.is_autocast_enabled(kind) and input.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else input.dtype


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, multiply: Any = F.linear) -> Tensor:
    """As `F.linear`, through `multiply`, but keeping no copy of the weight for backward."""
    dtype = product_dtype(input)
    rows = input.reshape(-1, input.shape[-1]).to(dtype)
    result: Tensor = _Linear.apply(rows, weight, None if bias is None else bias.to(dtype), multiply)
    return result.view(*input.shape[:-1], len(weight))


def _is_learning(weight: Tensor) -> bool:
    return not isinstance(weight, LazyWeight) or (weight.requires_grad and torch.is_grad_enabled())


def _values(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A plain tensor, through which the gradient reaches `weight`."""
    dtype = dtype or weight.dtype
    if not isinstance(weight, LazyWeight):
        return weight.to(dtype)
    values: Tensor = _Whole.apply(weight, dtype) if _is_learning(weight) else weight.whole(dtype)
    return values


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: LazyWeight, dtype: torch.dtype) -> Tensor:
        return weight.whole(dtype).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, multiply: Any) -> Tensor:
        ctx.weight, ctx.multiply = weight, multiply
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None)
        with torch.autocast(rows.device.type, enabled=False):
            result: Tensor = multiply(rows, _values(weight, rows.dtype), None if bias is None else _values(bias))
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (rows,), needs = grads, ctx.saved_tensors, ctx.needs_input_grad
        multiply = F.linear if torch.is_grad_enabled() else ctx.multiply  # a gradient penalty derives this again
        with torch.autocast(grad.device.type, enabled=False):
            by_rows = multiply(grad, _values(ctx.weight, grad.dtype).T) if needs[0] else None
            by_weight = multiply(grad.T, rows.T) if needs[1] else None
        return by_rows, by_weight, grad if needs[2] else None, None  # autograd sums the bias's over the rows
