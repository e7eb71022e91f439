"""The losses: multi-label noise-contrastive estimation, CoSENT, and distillation."""

from __future__ import annotations

import functools
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork import Losses, Step, Sum
from graftwork_retrieval.data.prepared import Batch
from graftwork_retrieval.model import BiEncoder
from graftwork_retrieval.settings import RetrievalSettings

_COSENT_TEMPERATURE = 0.05
"""The CoSENT authors' value for cosines. With e5's 0.01, the worst pair of a batch would dominate the step."""


def batch_losses(model: BiEncoder, batch: Batch, step: Step, settings: RetrievalSettings, temperature: float) -> Losses:
    """Each pair's losses, averaged over the Matryoshka widths. B pairs, P passages, D dimensions."""
    cosent_scale = temperature / _COSENT_TEMPERATURE if model.cosine and not settings.temperature else 1.0
    queries = step.chunked(functools.partial(model, side="query"), batch.queries)  # [B, D]
    local_passages = step.chunked(functools.partial(model, side="document"), batch.passages)
    passages = step.gather(local_passages)  # [P, D], from all processes
    keys = step.gather(batch.passage_keys)  # [P]
    is_negative = first_occurrences(step.gather(batch.variants)) & ~is_among(keys, batch.known)  # [B, P]
    if batch.teacher is not None and batch.groups is not None:
        # A passage that the teacher prefers to the positive may be an unlabelled positive, so it is not a negative.
        preferred = torch.where(batch.teacher > batch.teacher[:, :1], batch.groups, batch.groups[:, :1])
        is_negative &= ~is_among(keys, batch.passage_keys[preferred].sort().values)
    terms = defaultdict[str, list[Tensor]](list)
    with torch.autocast(queries.device.type, enabled=False):
        for width in sorted({*settings.matryoshka, model.width}):
            scaled_queries = model.narrow(queries, width) / temperature
            documents = model.narrow(local_passages, width)
            positive = (scaled_queries * documents[batch.positives]).sum(1)
            contrastive = multi_label_nce(positive, scaled_queries @ model.narrow(passages, width).T, is_negative)
            if batch.similarities is not None:
                contrastive = contrastive * batch.similarities.isnan()
                ordering = cosent(step.gather(positive) * cosent_scale, step.gather(batch.similarities))  # of all pairs
                terms["cosent"].append(ordering * ~batch.similarities.isnan())
            if batch.teacher is not None and batch.groups is not None:
                teacher = batch.teacher / settings.teacher_temperature
                terms["distillation"].append(
                    divergence((scaled_queries @ documents.T).gather(1, batch.groups), teacher)
                )
            terms["contrastive"].append(contrastive)
    means = {name: torch.stack(values).mean(0) for name, values in terms.items()}
    if len(means) == 1:
        return means["contrastive"]
    weights = {"distillation": settings.teacher_weight}
    return {name: Sum(values, weights.get(name, 1.0)) for name, values in means.items()}


def multi_label_nce(positive: Tensor, scores: Tensor, is_negative: Tensor) -> Tensor:
    """-log(e^p / (e^p + Σ e^negative)) for each pair, so a query's positives never compete. B pairs, P passages.

    positive [B], scores [B, P], is_negative [B, P] -> [B]
    """
    # Finite, so that a pair without negatives gets a loss and a gradient of 0 rather than NaN.
    negatives = scores.masked_fill(~is_negative, torch.finfo(scores.dtype).min).logsumexp(dim=1)
    return F.softplus(negatives - positive)


def cosent(scores: Tensor, targets: Tensor) -> Tensor:
    """log(1 + Σ e^(s_j - s_i)) over all pairs i that should score higher than j. scores [B], targets [B] -> []"""
    should_lead = targets[:, None] > targets[None]  # never where a target is NaN
    lags = (scores[None] - scores[:, None]).masked_fill(~should_lead, torch.finfo(scores.dtype).min)
    return F.softplus(lags.flatten().logsumexp(0))


def divergence(scores: Tensor, teacher: Tensor) -> Tensor:
    """KL(softmax(teacher) ‖ softmax(scores)) over the passages that the teacher has scored. [B, G], [B, G] -> [B]"""
    unscored = teacher.isnan()
    lowest = -1e9  # finite, so that a row without scores has a loss of 0
    ours, theirs = (each.masked_fill(unscored, lowest).log_softmax(1) for each in (scores, teacher))
    return (theirs.exp() * (theirs - ours)).sum(1)


def first_occurrences(keys: Tensor) -> Tensor:
    """[P] -> [P], true where a key has not been seen before."""
    ordered, order = keys.sort(stable=True)
    first = torch.ones_like(keys, dtype=torch.bool)
    first[order[1:]] = ordered[1:] != ordered[:-1]
    return first


def is_among(keys: Tensor, known: Tensor) -> Tensor:
    """keys [P], known [B, K] with sorted rows -> [B, P]. `torch.isin` would wait for the device."""
    expanded = keys.expand(len(known), -1).contiguous()
    return known.gather(1, torch.searchsorted(known, expanded).clamp(max=known.shape[1] - 1)) == expanded
