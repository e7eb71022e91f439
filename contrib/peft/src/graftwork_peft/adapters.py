"""DoRA and (IA)³ for any task's model. PEFT is slow to import, so that waits until `attach`."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from graftwork import Adapter, Settings, UserError, setting

log = logging.getLogger("graftwork")

_TARGETS = "The layers to adapt, by full name, ending or pattern, such as [query,value]. By default the task chooses."


class DoraSettings(Settings):
    rank: int = setting(16, "The rank of each update.", ge=1)
    alpha: float | None = setting(
        None, "Updates are scaled by alpha / rank. By default, alpha is twice the rank.", gt=0
    )
    dropout: float = setting(0.0, "Dropout on the adapter's inputs. It is not applied to embeddings.", ge=0, lt=1)
    targets: list[str] | None = setting(None, _TARGETS)


class Ia3Settings(Settings):
    targets: list[str] | None = setting(None, _TARGETS)
    feed_forward: list[str] = setting(
        [], "Linear layers whose inputs are scaled instead of their outputs. They need not be in adapter.targets."
    )


class _Wrapping(Adapter):
    def merge(self, model: nn.Module) -> None:
        from graftwork_peft import layers

        self.replace(model, {layer: layer.fold() for layer in model.modules() if isinstance(layer, layers.Wrapper)})


class Dora(_Wrapping):
    Settings = DoraSettings
    settings: DoraSettings

    def attach(self, model: nn.Module, targets: Sequence[str]) -> None:
        from graftwork_peft import layers

        settings = self.settings
        chosen = self.select(model, settings.targets, layers.can_adapt, defaults=targets)
        if plain := [name for name, layer in chosen.items() if not layers.has_no_zero_rows(layer)]:
            log.info("DoRA cannot normalise weights that are zero, so these layers get LoRA: %s", ", ".join(plain))
        alpha = settings.alpha or 2.0 * settings.rank
        self.replace(
            model, {each: layers.dora(each, settings.rank, alpha, settings.dropout) for each in chosen.values()}
        )

    def scaled_update(self, model: nn.Module, share: float) -> Mapping[Tensor, Tensor]:
        from graftwork_peft import layers

        values: dict[Tensor, Tensor] = {}
        for layer in model.modules():
            if isinstance(layer, layers.Wrapper):
                values |= layers.scaled_dora(layer, share)
        return values


class Ia3(_Wrapping):
    Settings = Ia3Settings
    settings: Ia3Settings

    def attach(self, model: nn.Module, targets: Sequence[str]) -> None:
        from graftwork_peft import layers

        feed_forward = self.settings.feed_forward
        chosen = self.select(model, self.settings.targets, layers.can_adapt, defaults=targets)
        try:
            inputs = self.select(model, feed_forward, layers.is_linear) if feed_forward else {}
        except UserError as error:
            raise UserError(error.cause, place="adapter.feed_forward") from error
        self.replace(model, {layer: layers.ia3(layer, name in inputs) for name, layer in (chosen | inputs).items()})

    def scaled_update(self, model: nn.Module, share: float) -> Mapping[Tensor, Tensor]:
        return {}  # the merged weights are linear in the scales, so averaging those is right
