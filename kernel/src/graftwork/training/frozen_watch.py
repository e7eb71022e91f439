"""Noticing that `after_step` or `before_epoch` has written to weights that a checkpoint would leave out."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from graftwork.contracts.storage import LazyWeight
from graftwork.contracts.strategy import Strategy
from graftwork.errors import UserError
from graftwork.model.references import References

log = logging.getLogger("graftwork")

_MOVING_REFERENCE = (
    "The task changes one of its references, and references are never saved, so a resumed run would lose that. "
    "Make it a frozen part of the model instead."
)


class FrozenWatch:
    def __init__(self, references: References, strategy: Strategy, weights: Mapping[str, Tensor]) -> None:
        self._references, self._strategy, self._weights = references, strategy, weights
        self._model_sums, self._reference_sums = self._model_checksums(), self._reference_checksums()

    def require_same_references(self) -> None:
        if self._reference_sums != self._reference_checksums():
            raise UserError(_MOVING_REFERENCE)

    def save_what_has_changed(self) -> None:
        now = self._model_checksums()
        self._references.assembly.saved += [name for name in now if now[name] != self._model_sums[name]]
        if self._reference_sums and self._reference_sums != self._reference_checksums():
            log.warning("%s", _MOVING_REFERENCE)
            self._reference_sums = []

    def _model_checksums(self) -> dict[str, int]:
        unsaved = sorted(self._weights.keys() - self._references.assembly.saved)
        plain = [name for name in unsaved if not isinstance(self._weights[name], LazyWeight)]
        return {name: _checksum(self._strategy.whole(self._weights[name])) for name in plain}

    def _reference_checksums(self) -> list[int]:
        return [_checksum(weight) for model in self._references.models.values() for weight in model.parameters()]


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
