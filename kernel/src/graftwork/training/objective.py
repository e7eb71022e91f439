"""`task.loss` as the forward of one module, so that a task knows nothing of DDP or FSDP."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from graftwork.contracts.device import seed_host
from graftwork.contracts.step import Step
from graftwork.contracts.task import Task
from graftwork.contracts.values import Sum
from graftwork.data.store import Dataset
from graftwork.errors import UserError, suggest
from graftwork.model.references import References
from graftwork.packing import to_device
from graftwork.seeds import derive_seed

RESERVED = ("step", "split", "lr", "grad_norm", "examples", "seconds", "penalty", "skipped")
EXAMPLES = ""
"""The key under which examples are counted."""


class Term(NamedTuple):
    value: Tensor
    weight: float
    counted_as: str
    """The term's name in the task's `loss` and `counts`. In metrics.jsonl, it is prefixed with the phase's name."""


def overrides(task: Task, method: str) -> bool:
    return getattr(type(task), method) is not getattr(Task, method)


class MicroBatch:
    """Collated examples. Opaque to Fabric, which would cast the floats of a dict or a dataclass to 16 bits."""

    def __init__(
        self, task: Task, dataset: Dataset, seed: int, step: int, indices: Sequence[int], is_dummy: bool = False
    ) -> None:
        self.indices, self.is_dummy = indices, is_dummy
        items = dataset._take(indices, seed, step)
        for item in items if step and overrides(task, "augment") else ():
            seed_host(derive_seed(seed, "global", step, int(item.index)))
            generator = torch.Generator().manual_seed(derive_seed(seed, "augment", step, int(item.index)))
            fields = dict(task.augment(item, generator))
            item.clear()
            item.update(fields)
        self.batch = task.collate(items, dataset)
        self.counts = {**task.counts(self.batch), EXAMPLES: len(indices)}
        self._is_uploaded = False
        self.terms: dict[str, Term] = {}
        self.unmatched_counts = self.counts.keys() - {EXAMPLES}
        self.penalty: Tensor | None = None

    def on(self, device: torch.device) -> MicroBatch:
        if device.type != "cpu" and not self._is_uploaded:
            self.batch, self._is_uploaded = to_device(self.batch, device), True
        return self


class Totals:
    """Sums and counts of each term, over any number of batches."""

    def __init__(self, stored: Mapping[str, Sequence[float]] | None = None) -> None:
        self.terms: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 1.0])
        """name -> [sum, count, weight]"""
        self.terms.update({name: list(values) for name, values in (stored or {}).items()})

    def add(self, name: str, total: float, count: float, weight: float) -> None:
        total_so_far, count_so_far, _ = self.terms[name]
        self.terms[name] = [total_so_far + total, count_so_far + count, weight]

    def update(self, other: Totals) -> None:
        for name, values in other.terms.items():
            self.add(name, *values)

    def means(self) -> dict[str, float]:
        """The weighted total as `loss`, followed by the mean of each term. A term whose count is 0 has the mean 0."""
        means = {name: total / count if count else 0.0 for name, (total, count, _) in self.terms.items()}
        loss = sum(means[name] * weight for name, (_, _, weight) in self.terms.items() if weight)
        return {"loss": loss} | means | {"loss": loss}


class Objective(nn.Module):
    def __init__(self, references: References) -> None:
        super().__init__()
        self.task, self.model, self.references = references.task, references.model, references
        self.phase_names: list[str | None] = [*self.task.phases(self.model)] or [None]

    def terms(self, micro: MicroBatch, step: Step) -> dict[str, Term]:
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
            total = value.to(torch.promote_types(value.dtype, torch.float32)).sum()
            prefix = "" if step.phase is None else f"{step.phase}/"
            terms[prefix + name] = Term(total, term.weight, name)
        micro.unmatched_counts -= named.keys() if named or step.phase is None else micro.counts.keys()
        if step.phase == self.phase_names[-1] and (step.phase is None or not step.number) and micro.unmatched_counts:
            unknown = sorted(micro.unmatched_counts)
            raise UserError(
                f'{type(self.task).__name__}.counts: "{unknown[0]}" names no term of the loss, so a term would be '
                f"divided by the wrong count. {suggest(unknown[0], named)}"
            )
        return terms

    def forward(self, micro: MicroBatch, step: Step, counts: Mapping[str, float], is_last: bool) -> Tensor:
        """This micro-batch's part of the step's loss, scaled for a strategy that averages over the processes."""
        terms = self.terms(micro, step)
        micro.terms = {name: term._replace(value=term.value.detach()) for name, term in terms.items()}
        parts = []
        for term in terms.values():
            count = counts.get(term.counted_as, counts[EXAMPLES])
            scale = 0.0 if micro.is_dummy or not count else term.weight * step._world.size / count
            if term.weight:
                parts.append(term.value * scale)
        if is_last and (penalty := self.task.penalty(self.model)) is not None:
            micro.penalty = penalty.detach()
            parts.append(penalty.float())
        if not any(part.requires_grad for part in parts):  # backward is a collective, so it must still run
            parts += [parameter.flatten()[:0].sum() for parameter in self.parameters() if parameter.requires_grad]
        return sum(parts[1:], parts[0])
