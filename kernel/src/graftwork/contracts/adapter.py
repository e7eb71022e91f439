"""What an adapter implements."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from torch import Tensor, nn

from graftwork.contracts.exporter import Exporter
from graftwork.errors import UserError
from graftwork.settings import schema as _settings


class Adapter(ABC):
    """A parameter-efficient fine-tuning method, such as LoRA.

    It is independent of the task, and works on any model's layers.
    """

    Settings: ClassVar[type[_settings.Settings]] = _settings.Settings

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def attach(self, model: nn.Module, targets: Sequence[str]) -> None:
        """Change the frozen `model` in place, without changing its outputs. `targets` are the task's defaults.

        Keep the base model's `Parameter` objects. Whatever requires a gradient afterwards is trained and saved.
        """

    @abstractmethod
    def merge(self, model: nn.Module) -> None:
        """Turn an adapted model (the kernel passes a copy) into plain layers with equal outputs, untied if need be."""

    def scaled_update(self, model: nn.Module, share: float) -> Mapping[Tensor, Tensor]:
        """For `train.keep_base`, return new parameter values that scale each layer's update by `share`.

        Do not change `model`. Parameters that are left out are averaged with their initial values. That is right
        where the merged weights are linear in them (a bias, a scale), and wrong for the factors of a product.
        """
        raise UserError(
            f"the adapter {type(self).__name__} cannot scale its update, so the result would not be an average with "
            "the base model. Set train.keep_base=0, or implement `scaled_update` in the adapter.",
            place="train.keep_base",
        )

    def exporters(self) -> Mapping[str, Exporter]:
        """Formats of `graftwork export` that hold the adapter itself."""
        return {}

    @staticmethod
    def select(
        model: nn.Module,
        targets: Sequence[str] | None,
        accepts: Callable[[nn.Module], bool],
        defaults: Sequence[str] = (),
    ) -> dict[str, nn.Module]:
        """Return the layers that `targets` match by full name, suffix or `*`. Every target must match a layer.

        If `targets` is `None`, the task's `defaults` are used, except those that this adapter does not support.
        """
        layers = {name: module for name, module in model.named_modules() if name and accepts(module)}

        def matches(name: str, target: str) -> bool:
            return fnmatchcase(name, target) or fnmatchcase(name, f"*.{target}")

        if targets is None:
            targets = [target for target in defaults if any(matches(name, target) for name in layers)]
        unmatched = [target for target in targets if not any(matches(name, target) for name in layers)]
        if unmatched or not targets:
            # Numbered blocks are listed once; a layer's own number is its name.
            patterns = dict.fromkeys(re.sub(r"(?<![^.])\d+(?=\.)", "*", name) for name in layers)
            cause = f'"{unmatched[0]}" matches no layer' if unmatched else "there is no target"
            others = (m for name, m in model.named_modules() if unmatched and matches(name, unmatched[0]))
            if (other := next(others, None)) is not None:
                cause = f'"{unmatched[0]}" is a {type(other).__name__}, which this adapter cannot take'
            raise UserError(
                f"{cause}, so it would train nothing.\n"
                f"Layers that this adapter can take: {', '.join(patterns) or 'none'}.\n"
                "Name some of them, or their endings.",
                place="adapter.targets",
            )
        return {name: layer for name, layer in layers.items() if any(matches(name, target) for target in targets)}

    @staticmethod
    def replace(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
        """Put each layer's replacement in its place, under every name that it has."""
        for parent in list(model.modules()):
            for name, child in parent._modules.items():  # `named_children` would skip a second name
                if child is not None and child in replacements:
                    replacements[child].train(child.training)
                    parent._modules[name] = replacements[child]
