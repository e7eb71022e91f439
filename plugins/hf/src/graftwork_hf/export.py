"""`--format transformers`, and what every export of a transformers model needs."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
from torch import Tensor, nn

from graftwork import Exporter, Run, UserError, to_device
from graftwork_hf.loading import quiet

_PRIVATE_KEYS = {"name_or_path", "_name_or_path", "cache_dir", "token", "use_auth_token", "hf_token", "api_key"}
_VOCABULARY_KEYS = ("_token", "_tokens", "_tokens_decoder", "id2label", "label2id")
"""Suffixes of the keys that hold tokens or labels. Those are kept even if they look like paths."""


class TransformersExporter(Exporter):
    """Exports any transformers model with its processor, and tells `--format peft` how to check an adapter.

    `processor` is a tokenizer, feature extractor, image processor or processor; by default the task's `tokenizer`.
    `inputs(processor)` returns the keyword arguments of one call of the model, on which the export is compared with
    the trained model. By default they are the tokens of `text`; put any tokens that the task has added in it.
    """

    def __init__(
        self,
        text: str = "One, two: what comes next?",
        *,
        processor: Any = None,
        inputs: Callable[[Any], Mapping[str, Tensor]] | None = None,
    ) -> None:
        self._text = text
        self.processor = processor
        self.inputs = inputs

    def write(self, run: Run, path: Path) -> None:
        _, model = transformers_model(run.merged(), "transformers")
        if self.inputs is None:
            require_text_model(model, "transformers")
        save_for_export(path, with_true_ties(model), *filter(None, [self._processor_of(run)]))

    @torch.no_grad()
    def verify(self, run: Run, path: Path) -> float:
        _, ours = transformers_model(run.model, "transformers")
        processor = self._processor_of(run)
        with quiet():
            theirs = type(ours).from_pretrained(path, dtype=torch.float32, use_kernels=False).to(run.device)
            their_processor = processor and type(processor).from_pretrained(path)
        our_inputs = self.example_inputs(ours, processor)
        their_inputs = self.example_inputs(ours, their_processor)
        if not all(torch.equal(our_inputs[name], their_inputs[name]) for name in our_inputs):
            return math.inf
        return relative_error(theirs(**their_inputs)[0], ours(**our_inputs)[0])

    def example_inputs(self, model: Any, processor: Any) -> dict[str, Tensor]:
        """The arguments of the call on which an export is compared with `model`, on the model's device."""
        if self.inputs:
            return to_device(dict(self.inputs(processor)), model.device)
        if processor:
            ids = torch.tensor([processor.encode(self._text)])
        else:  # from the first token to the last, so that added tokens are among them
            ids = torch.arange(16).view(2, 8) * (len(model.get_input_embeddings().weight) - 1) // 15
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = ids
        return to_device(inputs, model.device)

    def _processor_of(self, run: Run) -> Any:
        return self.processor or getattr(run.task, "tokenizer", None)


def transformers_model(whole: nn.Module, format: str) -> tuple[str, Any]:
    """Find the outermost transformers model in `whole`, and its name. It must hold all the trained weights."""
    from transformers import PreTrainedModel

    found = [(name, module) for name, module in whole.named_modules() if isinstance(module, PreTrainedModel)]
    if not found:
        raise UserError(
            f"--format {format}: this format is for transformers models, and this task's model is not one. "
            "Use the run itself, or another format."
        )
    model_name, model = found[0]
    inside = set(model.parameters())
    for name, parameter in whole.named_parameters():
        if parameter.requires_grad and parameter not in inside:
            raise UserError(
                f"--format {format}: {name} trained too, but lies outside the transformers model, so this format "
                "has no place for it. Choose a format that holds the whole model."
            )
    return model_name, model


def require_text_model(model: Any, format: str) -> None:
    if model.main_input_name != "input_ids":
        raise UserError(
            f"--format {format}: this model takes {model.main_input_name}, so the task must provide inputs to check "
            'the export on. Return {"transformers": TransformersExporter(processor=…, inputs=…)} from its `exporters`.'
        )


def with_true_ties(model: Any) -> Any:
    """Merging an adapter can untie the head from the embeddings. This records that in the model's configuration."""
    if (head := model.get_output_embeddings()) is not None:
        model.config.tie_word_embeddings = head.weight is model.get_input_embeddings().weight
    return model


def relative_error(exported: Tensor, trained: Tensor) -> float:
    """The largest relative error among the vectors along the last axis. Infinite for NaN or another shape."""
    if exported.shape != trained.shape:
        return math.inf
    errors = (exported - trained).norm(dim=-1) / trained.norm(dim=-1).clamp(min=1e-12)
    return float(errors.nan_to_num(math.inf, math.inf).max())


def save_for_export(folder: Path, *parts: Any) -> None:
    """Call `save_pretrained` on each model, tokenizer or configuration, and leave no path or access token in `folder`.

    transformers writes back every key that it loaded, and those may name folders on the machine that made the model.
    """
    with quiet():
        for part in parts:
            part.save_pretrained(folder)
    for file in folder.glob("*config.json"):
        config = json.loads(file.read_text(encoding="utf-8"))
        file.write_text(json.dumps(_without_private(config), indent=2) + "\n", encoding="utf-8")


def _without_private(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_private(entry) for entry in value if not _is_absolute_path(entry)]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, entry in value.items():
        if key in _PRIVATE_KEYS:
            continue
        if key.endswith(_VOCABULARY_KEYS):
            kept[key] = entry
        elif not _is_absolute_path(entry):
            kept[key] = _without_private(entry)
    return kept


def _is_absolute_path(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    return any(path.is_absolute() and path.name for path in (PurePosixPath(value), PureWindowsPath(value)))
