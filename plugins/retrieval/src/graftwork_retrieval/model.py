"""The bi-encoder: a transformers backbone, pooling, and a few small stages."""

from __future__ import annotations

import copy
import posixpath
from collections.abc import Mapping, Sequence

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import Base, UserError, to_device, track
from graftwork_hf import Packed, find_file
from graftwork_retrieval.data.prepared import Texts
from graftwork_retrieval.pretrained.encoders import load_encoder
from graftwork_retrieval.pretrained.pooling import pool, pool_packed
from graftwork_retrieval.pretrained.recipe import SIDES, Recipe, Side, Stage, TowerRecipe
from graftwork_retrieval.settings import RetrievalSettings

ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}
_TOKENS_AT_ONCE = 8192


class Dense(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, bias: bool = True, activation: str = "Identity", residual: bool = False
    ):
        super().__init__()
        self.linear, self.activation = nn.Linear(inputs, outputs, bias), ACTIVATIONS[activation]()
        self.residual = None
        if residual:
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        result: Tensor = self.activation(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


class LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)  # with torch's epsilon, the only one that an export can have

    def forward(self, vectors: Tensor) -> Tensor:
        normed: Tensor = self.norm(vectors)
        return normed


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=-1)


class Truncate(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, min(inputs, outputs)

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors[:, : self.outputs]


class Tower(nn.Module):
    def __init__(
        self, base: Base, recipe: TowerRecipe, settings: RetrievalSettings, packed: Packed | None = None
    ) -> None:
        """`packed` is another tower's, whose encoder this one shares."""
        super().__init__()
        self.encoder = packed.model if packed else load_encoder(base, recipe, settings.dropout)
        self.packed, self.pooling = packed or Packed(self.encoder), recipe.pooling
        width = self.encoder.config.hidden_size * len(recipe.pooling)
        self.stages = nn.Sequential()
        """The base model's own."""
        for stage in recipe.stages:
            self.stages.append(_load_stage(base, stage, width))
            if stage.kind == "Truncate":
                width = min(width, stage.config["width"])
            elif stage.kind == "Dense":
                width = stage.config["out_features"]
        self.head = nn.Sequential()
        """What the settings add."""
        if settings.layer_norm:
            self.head.append(LayerNorm(width))
        if settings.projection:
            self.head.append(projection := Dense(width, width := settings.projection))
            nn.init.orthogonal_(projection.linear.weight)  # so that the base model's similarities survive at first
            nn.init.zeros_(projection.linear.bias)
            if settings.layer_norm:
                self.head.append(LayerNorm(width))
        self.width: int = width

    def forward(self, texts: Texts, first: int) -> Tensor:
        """B texts -> [B, width]"""
        states = self.packed(texts.ids, texts.packing).float()  # [N, D]
        return self.finish(pool_packed(states, self.pooling, texts.packing, first))

    def padded(self, input_ids: Tensor, attention_mask: Tensor, first: int) -> Tensor:
        """The same for a batch padded on the right, as exports take it. [B, T] -> [B, width]"""
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]
        positions = (torch.ones_like(attention_mask).cumsum(1) - 1)[..., None]
        lengths = attention_mask.sum(1)[:, None, None]
        return self.finish(
            pool(states, self.pooling, positions, lengths, first, lambda x: x.sum(1), lambda x: x.amax(1))
        )

    def finish(self, pooled: Tensor) -> Tensor:
        # In fp32: a temperature of 0.01 would multiply a 16-bit rounding by a hundred.
        with torch.autocast(pooled.device.type, enabled=False):
            vectors: Tensor = self.head(self.stages(pooled))
        return vectors


class BiEncoder(nn.Module):
    def __init__(self, base: Base, recipe: Recipe, settings: RetrievalSettings, unpooled: Mapping[Side, int]) -> None:
        super().__init__()
        self.cosine, self.unpooled = recipe.cosine, unpooled
        query = Tower(base, recipe.towers["query"], settings)
        self.towers = nn.ModuleDict({"query" if recipe.separate else "shared": query})
        if recipe.separate:
            own, other = recipe.towers["document"], recipe.towers["query"]
            if recipe.shares_encoder:
                self.towers["document"] = Tower(base, own, settings, query.packed)
            elif (own.folder, own.pooling, own.stages) == (other.folder, other.pooling, other.stages):
                self.towers["document"] = copy.deepcopy(query)  # with the same new layers, so that the sides agree
            else:
                self.towers["document"] = Tower(base, own, settings)
        self.width = query.width
        if too_wide := [width for width in settings.matryoshka if width > self.width]:
            raise UserError(
                f"task.matryoshka: {too_wide[0]} is more than the embeddings' {self.width} dimensions. Remove it."
            )
        if any(self.tower(side).width != self.width for side in SIDES):
            raise UserError(f"--base {base.name}: its towers differ in width. Set task.projection.")

    def tower(self, side: Side) -> Tower:
        tower = self.towers[side if side in self.towers else "shared"]
        assert isinstance(tower, Tower)
        return tower

    def forward(self, texts: Texts | Sequence[np.ndarray], side: Side) -> Tensor:
        if not isinstance(texts, Texts):
            texts = to_device(Texts.of(texts), next(self.parameters()).device)
        return self.narrow(self.tower(side)(texts, self.unpooled[side]), None)

    def narrow(self, vectors: Tensor, width: int | None) -> Tensor:
        """The leading dimensions, such that a dot product is the similarity."""
        if width and width > self.width:
            raise UserError(f"dimensions: the embeddings have {self.width}, not {width}. Lower it.")
        return F.normalize(vectors[:, :width], dim=-1) if self.cosine else vectors[:, :width]

    @torch.no_grad()
    def encode(self, texts: Sequence[np.ndarray], side: Side, width: int | None = None, quiet: bool = True) -> Tensor:
        """Any number of texts, in bounded memory. Sorted, so that equal lengths share a call of attention."""
        device = next(self.parameters()).device
        order = np.argsort([-len(text) for text in texts], kind="stable")
        batch_of = np.cumsum([len(texts[index]) for index in order]) // _TOKENS_AT_ONCE
        batches = np.split(order, np.flatnonzero(np.diff(batch_of)) + 1) if len(texts) else []
        vectors = torch.empty(len(texts), self.width, device=device)
        for batch in batches if quiet else track(batches, "Encoding", len(batches)):
            vectors[to_device(torch.from_numpy(batch), device)] = self([texts[index] for index in batch], side)
        return self.narrow(vectors, width)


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
        if prefix := config.get("weights"):  # they are among the encoder's, under this name
            weights = {name: weights[f"{prefix}.{name.rpartition('.')[2]}"] for name in module.state_dict()}
        module.load_state_dict(weights)
    except (RuntimeError, KeyError) as error:
        raise UserError(
            f"--base {base.name}: the weights in {stage.folder} do not fit its {width} inputs and its config.json. "
            "Leave task.pooling as the base model has it, or copy the model again."
        ) from error
    return module
