"""`task.loss` as the forward of one module, so that a task knows nothing of DDP or FSDP."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from graftwork.contracts.step import Step
from graftwork.contracts.task import Sum, Task
from graftwork.data.store import Dataset
from graftwork.errors import UserError, suggest
from graftwork.packing.sequences import to_device

RESERVED = ("step", "split", "lr", "grad_norm", "examples", "seconds", "penalty", "skipped")
EXAMPLES = ""
"""The key under which examples are counted."""


class MicroBatch:
    """Collated examples. Opaque to Fabric, which would cast the floats of a dict or a dataclass to 16 bits."""

    def __init__(
        self, task: Task, dataset: Dataset, seed: int, step: int, indices: Sequence[int], is_dummy: bool = False
    ) -> None:
        self.indices, self.is_dummy = indices, is_dummy
        self.batch = task.collate(dataset._take(indices, seed, step), dataset)
        self.counts = {**task.counts(self.batch), EXAMPLES: len(indices)}
        self.terms: dict[str, Sum] = {}
        self.penalty: Tensor | None = None

    def on(self, device: torch.device) -> MicroBatch:
        if device.type != "cpu":
            self.batch = to_device(self.batch, device)
        return self


class Totals:
    """Sums and counts of each term, over any number of batches."""

    def __init__(self, stored: Mapping[str, Sequence[float]] | None = None) -> None:
        self.terms: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 1.0])
        """name -> [sum, count, weight]"""
        self.terms.update({name: list(values) for name, values in (stored or {}).items()})

    def add(self, name: str, total: float, count: float, weight: float) -> None:
        held = self.terms[name]
        held[:] = held[0] + total, held[1] + count, weight

    def update(self, other: Totals) -> None:
        for name, values in other.terms.items():
            self.add(name, *values)

    def means(self) -> dict[str, float]:
        """`loss`, then each term. A term with count 0 is 0."""
        means = {name: total / count if count else 0.0 for name, (total, count, _) in self.terms.items()}
        loss = sum(means[name] * weight for name, (_, _, weight) in self.terms.items() if weight)
        return {"loss": loss} | means | {"loss": loss}


class Objective(nn.Module):
    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model

    def terms(self, micro: MicroBatch, step: Step) -> dict[str, Sum]:
        losses = self.task.loss(self.model, micro.batch, step)
        named = losses if isinstance(losses, Mapping) else {"loss": losses}
        terms = {}
        for name, term in named.items():
            where = f'{type(self.task).__name__}.loss: the term "{name}"'
            if name in RESERVED:
                raise UserError(f"{where} has a name that metrics.jsonl uses. Rename it.")
            if not isinstance(term, Sum):
                expected = micro.counts.get(name, len(micro.indices))
                if not isinstance(term, Tensor) or term.ndim != 1 or len(term) not in (expected, len(micro.indices)):
                    raise UserError(
                        f"{where} has shape {list(getattr(term, 'shape', ()))} for {len(micro.indices)} examples. "
                        "A mean cannot be added up over micro-batches: return one loss per example "
                        '(reduction="none"), or a graftwork.Sum with its number in `counts`.'
                    )
                term = Sum(term)
            value = term.value
            terms[name] = Sum(value.to(torch.promote_types(value.dtype, torch.float32)).sum(), term.weight)
        if unknown := sorted(micro.counts.keys() - {EXAMPLES, *terms}):
            raise UserError(
                f'{type(self.task).__name__}.counts: "{unknown[0]}" names no term of the loss, so a term would be '
                f"divided by the wrong count. {suggest(unknown[0], terms)}"
            )
        return terms

    def forward(self, micro: MicroBatch, step: Step, counts: Mapping[str, float], is_last: bool) -> Tensor:
        """This micro-batch's part of the step's loss, scaled for a strategy that averages over the processes."""
        terms, parts = self.terms(micro, step), []
        micro.terms = {name: Sum(term.value.detach(), term.weight) for name, term in terms.items()}
        for name, term in terms.items():
            count = counts.get(name, counts[EXAMPLES])
            if term.weight:
                parts.append(
                    term.value * (0.0 if micro.is_dummy or not count else term.weight * step._world.size / count)
                )
        if is_last and (penalty := self.task.penalty(self.model)) is not None:
            micro.penalty = penalty.detach()
            parts.append(penalty.float())
        if not any(part.requires_grad for part in parts):  # backward must run all the same: it is a collective
            parts += [parameter.flatten()[:0].sum() for parameter in self.parameters() if parameter.requires_grad]
        return sum(parts[1:], parts[0])
