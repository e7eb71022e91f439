"""The bi-encoder: a transformers backbone, pooling, and a few small stages."""

from __future__ import annotations

import copy
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import Base, UserError, to_device
from graftwork_hf import Packed, find_file
from graftwork_retrieval.data.prepared import Texts
from graftwork_retrieval.pretrained.batching import fill_in_batches
from graftwork_retrieval.pretrained.encoders import load_encoder
from graftwork_retrieval.pretrained.pooling import pool, pool_packed
from graftwork_retrieval.pretrained.recipe import SIDES, Recipe, Side, Stage, TowerRecipe
from graftwork_retrieval.settings import RetrievalSettings

ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}


class Dense(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, bias: bool = True, activation: str = "Identity", residual: bool = False
    ):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias)
        self.activation = ACTIVATIONS[activation]()
        self.residual = None
        if residual:
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, embeddings: Tensor) -> Tensor:
        result: Tensor = self.activation(self.linear(embeddings))
        return result if self.residual is None else result + self.residual(embeddings)


class LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)  # torch's default epsilon is the only one that exports support

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.norm(embeddings)


class Normalize(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return F.normalize(embeddings, dim=-1)


class Truncate(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.outputs = min(inputs, outputs)

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings[:, : self.outputs]


class Tower(nn.Module):
    def __init__(
        self, base: Base, recipe: TowerRecipe, settings: RetrievalSettings, packed: Packed | None = None
    ) -> None:
        """To share another tower's encoder, pass its `packed`."""
        super().__init__()
        self.encoder = packed.model if packed else load_encoder(base, recipe, settings.dropout)
        self.packed = packed or Packed(self.encoder)
        self.pooling = recipe.pooling
        width = self.encoder.config.hidden_size * len(recipe.pooling)
        self.stages = nn.Sequential()
        """The layers that the base model has after pooling."""
        for stage in recipe.stages:
            self.stages.append(_load_stage(base, stage, width))
            if stage.kind == "Truncate":
                width = min(width, stage.config["width"])
            elif stage.kind == "Dense":
                width = stage.config["out_features"]
        self.head = nn.Sequential()
        """The layers that the settings add."""
        if settings.layer_norm:
            self.head.append(LayerNorm(width))
        if settings.projection:
            self.head.append(projection := Dense(width, width := settings.projection))
            nn.init.orthogonal_(projection.linear.weight)  # roughly keeps the base model's similarities at first
            nn.init.zeros_(projection.linear.bias)
            if settings.layer_norm:
                self.head.append(LayerNorm(width))
        self.width: int = width

    def forward(self, texts: Texts, first: int) -> Tensor:
        """Embed B packed texts as [B, width]. Pooling skips the `first` tokens of each."""
        states = self.packed(texts.ids, texts.packing).float()  # [N, D]
        return self.finish(pool_packed(states, self.pooling, texts.packing, first))

    def padded(self, input_ids: Tensor, attention_mask: Tensor, first: int) -> Tensor:
        """Like `forward`, for a right-padded batch, as exports use. [B, T] -> [B, width]"""
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]
        positions = (torch.ones_like(attention_mask).cumsum(1) - 1)[..., None]
        lengths = attention_mask.sum(1)[:, None, None]
        return self.finish(
            pool(states, self.pooling, positions, lengths, first, lambda x: x.sum(1), lambda x: x.amax(1))
        )

    def finish(self, pooled: Tensor) -> Tensor:
        # Use fp32, because a temperature of 0.01 would multiply 16-bit rounding errors by a hundred.
        with torch.autocast(pooled.device.type, enabled=False):
            return self.head(self.stages(pooled))


class BiEncoder(nn.Module):
    def __init__(
        self, base: Base, recipe: Recipe, settings: RetrievalSettings, skipped_tokens: Mapping[Side, int]
    ) -> None:
        super().__init__()
        self.cosine = recipe.cosine
        self.skipped_tokens = skipped_tokens
        query = Tower(base, recipe.towers["query"], settings)
        self.towers = nn.ModuleDict({"query" if recipe.separate else "shared": query})
        if recipe.separate:
            document_recipe = recipe.towers["document"]
            query_recipe = recipe.towers["query"]
            if recipe.shares_encoder:
                self.towers["document"] = Tower(base, document_recipe, settings, query.packed)
            elif (document_recipe.folder, document_recipe.pooling, document_recipe.stages) == (
                query_recipe.folder,
                query_recipe.pooling,
                query_recipe.stages,
            ):
                # A copy, so that the newly initialised layers start out equal on both sides.
                self.towers["document"] = copy.deepcopy(query)
            else:
                self.towers["document"] = Tower(base, document_recipe, settings)
        self.width = query.width
        if too_wide := [width for width in settings.matryoshka if width > self.width]:
            raise UserError(
                f"task.matryoshka: {too_wide[0]} is more than the embeddings' {self.width} dimensions. Remove it."
            )
        if any(self.tower(side).width != self.width for side in SIDES):
            raise UserError(f"--base {base.name}: its towers differ in width. Set task.projection.")

    def tower(self, side: Side) -> Any:
        return self.towers[side if side in self.towers else "shared"]

    def forward(self, texts: Texts | Sequence[np.ndarray], side: Side) -> Tensor:
        if not isinstance(texts, Texts):
            texts = to_device(Texts.of(texts), next(self.parameters()).device)
        return self.narrow(self.tower(side)(texts, self.skipped_tokens[side]), None)

    def narrow(self, embeddings: Tensor, width: int | None) -> Tensor:
        """Truncate embeddings to `width`, such that a dot product is the similarity."""
        return leading_dimensions(embeddings, width, self.cosine)

    @torch.no_grad()
    def encode(
        self, texts: Sequence[np.ndarray], side: Side, width: int | None = None, progress: str | None = None
    ) -> Tensor:
        """Embed any number of tokenized texts, in bounded memory. `progress` is the label of a progress bar."""
        embeddings = torch.empty(len(texts), self.width, device=next(self.parameters()).device)
        fill_in_batches(embeddings, lambda batch: self(batch, side), texts, progress)
        return self.narrow(embeddings, width)


def leading_dimensions(embeddings: Tensor, width: int | None, cosine: bool) -> Tensor:
    """Truncate embeddings to `width`. With `cosine` they are normalised, so that a dot product is the similarity."""
    if width and width > embeddings.shape[1]:
        raise UserError(f"dimensions: the embeddings have {embeddings.shape[1]}, not {width}. Lower it.")
    return F.normalize(embeddings[:, :width], dim=-1) if cosine else embeddings[:, :width]


def _load_stage(base: Base, stage: Stage, width: int) -> nn.Module:
    config = stage.config
    if stage.kind == "Normalize":
        return Normalize()
    if stage.kind == "Truncate":
        return Truncate(width, config["width"])
    module: nn.Module = LayerNorm(width)
    if stage.kind == "Dense":
        activation = config.get("activation_function", "Tanh").rpartition(".")[2]
        if activation not in ACTIVATIONS or config["in_features"] != width:
            raise UserError(
                f"--base {base.name}: {stage.folder} takes {config['in_features']} features into {activation}; here it "
                f"gets {width}, and may use {', '.join(ACTIVATIONS)}. Leave task.pooling as the base model has it."
            )
        module = Dense(
            width, config["out_features"], config.get("bias", True), activation, bool(config.get("use_residual"))
        )
    if path := find_file(base, posixpath.join(stage.folder, "model.safetensors")):
        weights = safetensors.torch.load_file(path)
    elif path := find_file(base, posixpath.join(stage.folder, "pytorch_model.bin")):
        weights = torch.load(path, "cpu", weights_only=True)
    else:
        raise UserError(f"--base {base.name}: {stage.folder} holds no weights. Copy the whole model again.")
    try:
        if prefix := config.get("weights"):  # the weights are in the encoder's file, under this prefix
            weights = {name: weights[f"{prefix}.{name.rpartition('.')[2]}"] for name in module.state_dict()}
        module.load_state_dict(weights)
    except (RuntimeError, KeyError) as error:
        raise UserError(
            f"--base {base.name}: the weights in {stage.folder} do not fit its {width} inputs and its config.json. "
            "Leave task.pooling as the base model has it, or copy the model again."
        ) from error
    return module
