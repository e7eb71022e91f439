"""The CPU device, with its faster layers."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

import graftwork
from graftwork_cpu import attention, dropout, heap, int8, products
from graftwork_cpu.processor import native_bf16

log = logging.getLogger("graftwork")


class TunedCpu(graftwork.Cpu):
    dense_attention = staticmethod(attention.attend)
    make_room = staticmethod(heap.make_room)
    _has_faster_products = _is_int8 = False

    def precisions(self) -> Sequence[str]:
        return ("bf16", "fp32", "fp16") if native_bf16() else super().precisions()

    def inference_precisions(self) -> Sequence[str]:
        return (*self.precisions(), "int8")

    @contextmanager
    def session(self, index: int, processes: int, precision: str) -> Iterator[None]:
        is_wanted = os.environ.get("GRAFTWORK_PLAIN_KERNELS") != "1"
        if is_wanted and graftwork.owns_process():
            heap.tune_process()
        self._has_faster_products = is_wanted and (precision != "fp32" or products.is_mkl_on_amd())
        self._is_int8 = precision == "int8"
        with super().session(index, processes, precision):
            yield

    def tune(self, model: nn.Module) -> None:
        dropout.swap_dropout(model)
        if self._is_int8 and int8.is_native():
            int8.swap_linear(model)
            return
        if self._is_int8:
            log.warning("precision int8: this processor lacks AVX2, so the model runs in fp32, which is faster here.")
        if self._has_faster_products:
            products.swap_linear(model)

    @staticmethod
    def untune(model: nn.Module) -> None:
        for layer in model.modules():
            if type(layer) in (products.Linear, dropout.ByteDropout):
                layer.__class__ = type(layer).__mro__[1]
            if vars(layer).get("product") is products.product:
                del layer.product
