"""A frozen weight that has values only while an operation needs them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import graftwork
from graftwork_cpu.frugal import linear
from graftwork_cpu.scratch import converted

_VIEWS = {"T", "mT", "t", "data", "detach", "__getitem__"}
_ABOUT_THE_TENSOR = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "storage_offset", "get_device"),
    *("is_contiguous", "is_floating_point", "is_complex", "__len__", "__hash__", "_has_compatible_shallow_copy_type"),
    *("requires_grad_", "grad"),
}


class Lazy(graftwork.LazyWeight):
    """A parameter that looks like `like`, and has values only while an operation needs them.

    `fetch()` gives what is stored, and `decode(stored, dtype)` its values, unless it is a plain tensor of them.
    Layers and adapters use it as any weight; a linear layer fetches it again for backward, instead of keeping it.
    One that is `streamed` is waiting on disk for the kernel, which loads it into its final form after `build`.
    """

    fetch: Callable[[], Tensor]

    def __new__(cls, like: Tensor, *_: Any, device: torch.device | str = "cpu", **__: Any) -> Lazy:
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
        self._view_of: tuple[Lazy, Callable[[Tensor], Tensor]] | None = None

    def whole(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, outside autograd. Without a `dtype`, in the one that takes least work."""
        stored = self.fetch()
        return self.decode(stored, dtype or self.dtype) if self.decode else converted(stored, dtype or stored.dtype)

    def placed(self, device: torch.device) -> Tensor:
        if self.streamed:  # a copy: how a matrix is aligned decides how its products round
            return nn.Parameter(self.whole().to(device, self.dtype, copy=True), self.requires_grad)
        stored = self.fetch().to(device)
        return Lazy(self, lambda: stored, self.decode, device=device)

    def read_from(self, read: Callable[[], Tensor]) -> None:
        self.fetch, self.decode, self.streamed = read, None, True

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Lazy({list(self.shape)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Lazy:
        return Lazy(self, self.fetch, self.decode, device=self.device, streamed=self.streamed)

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
        if function is F.embedding and isinstance(rest[0], Lazy):
            return function(first, rest[0].whole(), *rest[1:], **keywords).to(rest[0].dtype)
        if function is torch.addmm and not keywords and isinstance(rest[1], Lazy):  # GPT-2's linear layers
            return linear(rest[0], rest[1].T, first)
        if name.startswith("_foreach") and name.endswith("_") and any(isinstance(w, Lazy) for w in first):
            arguments = [w._for_writing() if isinstance(w, Lazy) else w for w in first], *rest
        elif isinstance(first, Lazy):
            if name == "__setitem__" or (name.startswith("__i") and name[3:-2] in ("add", "sub", "mul", "truediv")):
                return first._written(function, arguments, keywords)
            if name.endswith("_") and not name.endswith("__"):
                return first._written(function, arguments, keywords)
            if name in _VIEWS:
                if all(isinstance(index, slice) for index in rest):
                    return first._viewed(lambda tensor: function(tensor, *rest))
            elif name == "to" or name.startswith("new_"):  # neither needs the values, unless something changes
                result = function(empty := torch.empty(0, dtype=first.dtype, device=first.device), *rest, **keywords)
                if result is empty or name != "to":
                    return first if name == "to" else result
        arguments, keywords = tree_map_only(Lazy, _values, (arguments, keywords))
        return function(*arguments, **keywords)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        arguments, keywords = tree_map_only(Lazy, _values, (arguments, keywords or {}))
        return function(*arguments, **keywords)

    def _viewed(self, view: Callable[[Tensor], Tensor]) -> Lazy:
        like = view(torch.empty(self.shape, dtype=self.dtype, device="meta"))
        alias = Lazy(like, lambda: view(self.whole()), device=self.device)
        alias._view_of = self, view
        return alias

    def _written(self, function: Any, arguments: Any, keywords: Any) -> Lazy:
        arguments, keywords = tree_map_only(
            Lazy, lambda w: w._for_writing() if w is self else _values(w), (arguments, keywords)
        )
        function(*arguments, **keywords)
        return self

    def _for_writing(self) -> Tensor:
        """`build` may change a weight that it has loaded, which then stays in memory."""
        if self._view_of:
            parent, view = self._view_of
            return view(parent._for_writing())
        if not self.streamed:
            raise RuntimeError("A weight that is frozen in fewer bits cannot be changed in place.")
        values = self.whole(self.dtype).clone()
        self.fetch = lambda: values
        return values


def on_disk(like: Tensor, read: Callable[[], Tensor]) -> Tensor:
    return Lazy(like, read, streamed=True)


def _values(weight: Lazy) -> Tensor:
    return weight.whole(weight.dtype)
