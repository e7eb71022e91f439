"""LoRA for any task's model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from torch import Tensor, nn

import graftwork
from graftwork import Exporter, setting
from graftwork_lora import layers


class LoraSettings(graftwork.Settings):
    rank: int = setting(16, "The rank of each update.", ge=1)
    alpha: float | None = setting(
        None, "Updates are scaled by alpha / rank. By default, alpha is twice the rank.", gt=0
    )
    dropout: float = setting(0.0, "Dropout on the adapter's inputs. It is not applied to embeddings.", ge=0, lt=1)
    targets: list[str] | None = setting(
        None,
        "The layers to adapt, by full name, ending or pattern, such as [query,value]. By default the task chooses.",
    )
    bias: Literal["none", "all", "lora_only"] = setting(
        "none", "Which biases are trained too: none, those of the adapted layers, or all."
    )


class Lora(graftwork.Adapter):
    Settings = LoraSettings
    settings: LoraSettings

    def attach(self, model: nn.Module, targets: Sequence[str]) -> None:
        settings = self.settings
        chosen = self.select(model, settings.targets, layers.can_adapt, defaults=targets)
        alpha = settings.alpha or 2.0 * settings.rank
        adapted = {plain: layers.adapt(plain, settings.rank, alpha, settings.dropout) for plain in chosen.values()}
        self.replace(model, adapted)
        with_bias = {"none": [], "lora_only": list(adapted.values()), "all": list(model.modules())}[settings.bias]
        for module in with_bias:
            if isinstance(bias := getattr(module, "bias", None), nn.Parameter):
                bias.requires_grad_(True)

    def merge(self, model: nn.Module) -> None:
        adapted = [layer for layer in model.modules() if isinstance(layer, layers.ADAPTED)]
        while adapted:  # one at a time, so that no second copy of all the weights is in memory
            layer = adapted.pop()
            self.replace(model, {layer: layers.fold(layer)})

    def scaled_update(self, model: nn.Module, share: float) -> Mapping[Tensor, Tensor]:
        values = {}
        for layer in model.modules():
            if isinstance(layer, layers.ADAPTED):
                values[layer.lora_A] = layer.lora_A
                values[layer.lora_B] = share * layer.lora_B
        return values

    def exporters(self) -> Mapping[str, Exporter]:
        from graftwork_lora.peft_export import PeftExporter

        return {"peft": PeftExporter()}
