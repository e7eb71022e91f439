"""State other than weights: counters, lists of outputs, a metric's sums, and the layers' frozen and eval flags."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import nn
from torchmetrics import Metric

from graftwork_lightning import privacy
from graftwork_lightning.values import copied, decode, digest, encode_plain

log = logging.getLogger("graftwork")

LIGHTNING_ATTRIBUTES = ("_trainer", "_current_fx_name", "_metric_attributes")
_DATA = (str, int, float, torch.Tensor)


class Attributes:
    """Saves and restores the plain attributes of a module, its layers, helpers, dataset, DataModule and callbacks.

    They are named by their path, such as `self.encoder.count`. A checkpoint holds those that training has changed, and
    all those of a scheduler.
    """

    def __init__(self, module: nn.Module, dataset: Any, datamodule: Any, callbacks: Mapping[str, Any]) -> None:
        self._module, self._dataset, self._datamodule, self._callbacks = module, dataset, datamodule, callbacks
        self._torch_attributes = set(vars(nn.Module()))
        self.initial = {name: copied(value) for name, value in self._now().items()}
        self.initial_texts = set(privacy.texts_in(self.initial).values())
        self._restored: set[str] = set()

    def changed(self) -> dict[str, Any]:
        of_schedulers = tuple(f"{place}." for place in kept_schedulers(self._module))
        return {
            name: copied(value)
            for name, value in self._now().items()
            if name in self._restored
            or name.startswith(of_schedulers)
            or name not in self.initial
            or _differ(value, self.initial[name])
        }

    @contextmanager
    def recording_initial_texts(self) -> Iterator[None]:
        """Treat text that appears during the block as possibly secret.

        This is for hooks that run again when a run resumes. Like `__init__`, they may fetch an API key.
        """
        before = set(privacy.texts_in(self._now()).values())
        yield
        self.initial_texts |= set(privacy.texts_in(self._now()).values()) - before

    def checkpoint_state(self) -> dict[str, Any]:
        changed, ignored = self.changed(), privacy.ignored_arguments(self._module)
        secrets = privacy.secrets_in(self.initial, ignored) | privacy.secrets_in(self._now(), ignored)
        return privacy.conceal(changed, self.initial_texts, secrets)

    def restore_state(self, state: Mapping[str, Any], device: torch.device) -> None:
        saved = {name.rpartition(".")[0] for name in state}
        for place in sorted(kept_schedulers(self._module).keys() - saved):
            log.warning("The checkpoint has no state for %s, so that starts again from its beginning.", place)
        for place in sorted(saved - self._holders().keys()):
            if not place.startswith("callbacks."):
                log.warning("%s does not exist yet, so its state is not restored. Create it by on_train_start.", place)
        changes = privacy.reveal(state, self.initial_texts, self._now())
        self.restore(changes, device)

    def restore(self, changes: Mapping[str, Any], device: torch.device) -> None:
        """Set the attributes to their initial values, overridden by `changes`."""
        holders, now = self._holders(), self._now()
        self._restored.update(changes)
        for name, value in {**self.initial, **changes}.items():
            place, _, attribute = name.rpartition(".")
            if place in holders and (name not in now or _differ(value, now[name])):
                holder, restored = holders[place], decode(value, device)
                if isinstance(holder, Metric) or attribute in getattr(holder, "_buffers", ()):
                    restored = move_data_to_device(restored, device)  # `module.to` would have moved these
                setattr(holder, attribute, restored)

    def _holders(self) -> dict[str, Any]:
        holders = dict(self._module.named_modules(prefix="self")) | helpers(self._module) | dict(self._callbacks)
        if self._datamodule is not None:
            holders["datamodule"] = self._datamodule
        holders["hparams"] = getattr(self._module, "_hparams", {})
        name, dataset = "dataset", self._dataset
        while hasattr(dataset, "__dict__"):  # a Subset wraps another dataset
            holders[name] = dataset
            name, dataset = f"{name}.dataset", vars(dataset).get("dataset")
        return holders

    def _now(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for place, holder in self._holders().items():
            if isinstance(holder, nn.Module):
                values = {name: value for name, value in vars(holder).items() if name not in self._torch_attributes}
                values |= {name: holder._buffers.get(name) for name in holder._non_persistent_buffers_set}
            elif place == "hparams":
                values = hparams(self._module)
            elif place.startswith("self."):
                values = vars(holder)
            elif place.startswith("callbacks."):  # not lists, which a callback often shares with its caller
                values = {name: value for name, value in vars(holder).items() if isinstance(value, _DATA)}
            else:  # a dataset or a DataModule, whose other attributes are the data itself
                values = {name: value for name, value in vars(holder).items() if isinstance(value, int | float | str)}
            found |= {f"{place}.{name}": value for name, value in values.items() if name not in LIGHTNING_ATTRIBUTES}
        return encode_plain(found)


def helpers(module: nn.Module) -> dict[str, Any]:
    """The stateful objects that the module keeps as attributes, by path: schedulers, a GradScaler, a moving average."""
    found: dict[str, Any] = {}
    layers = module.named_modules(prefix="self")
    pending = [(f"{place}.{name}", value) for place, layer in layers for name, value in vars(layer).items()]
    seen = set()
    while pending:
        place, value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, list | tuple | dict):
            entries = value.values() if isinstance(value, dict) else value  # by position: a key may be secret
            pending += [(f"{place}[{n}]", entry) for n, entry in enumerate(entries) if not isinstance(entry, _DATA)]
        elif _is_helper(value):
            found[place] = value
            pending += [(f"{place}.{name}", entry) for name, entry in vars(value).items()]
    return found


def kept_schedulers(module: nn.Module) -> dict[str, Any]:
    """The helpers that hold an optimizer, which finds both torch's schedulers and home-made ones."""
    return {place: helper for place, helper in helpers(module).items() if _holds_an_optimizer(helper)}


def _holds_an_optimizer(value: Any) -> bool:
    return any(isinstance(entry, torch.optim.Optimizer) for entry in vars(value).values())


def _is_helper(value: Any) -> bool:
    if isinstance(value, nn.Module | torch.optim.Optimizer | type) or not hasattr(value, "__dict__"):
        return False
    return _holds_an_optimizer(value) or hasattr(type(value), "load_state_dict")


def _differ(one: Any, other: Any) -> bool:
    if isinstance(one, list) or isinstance(other, list):
        return digest(one) != digest(other)
    return bool(one != other)


def hparams(module: nn.Module) -> dict[str, Any]:
    """A copy of the hyperparameters. Reading `module.hparams` instead would create the attribute."""
    return dict(getattr(module, "_hparams", {}))


def modes(module: nn.Module) -> dict[str, bool]:
    """Which layers are in training mode."""
    return {name: layer.training for name, layer in module.named_modules()}


def set_modes(module: nn.Module, training: Mapping[str, bool]) -> None:
    for name, layer in module.named_modules():
        layer.training = training.get(name, layer.training)


def trainable(module: nn.Module) -> dict[str, bool]:
    return {name: weight.requires_grad for name, weight in module.named_parameters(remove_duplicate=False)}


def set_trainable(module: nn.Module, flags: Mapping[str, bool]) -> None:
    for name, weight in module.named_parameters():
        weight.requires_grad_(flags.get(name, weight.requires_grad))
