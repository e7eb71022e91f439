"""`--format peft`: the adapter and the new rows of any task whose model holds a transformers model."""

from __future__ import annotations

import copy
import importlib.util
import json
import logging
import re
from operator import attrgetter
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from graftwork import Base, Exporter, Run, Settings, UserError, setting
from graftwork_lora import layers

log = logging.getLogger("graftwork")

_BASE_FOLDER = "base"


class PeftOptions(Settings):
    base_model: str | None = setting(
        None, "The hub name or path from which PEFT should load the base model. By default its hub name, if it has one."
    )


class PeftExporter(Exporter):
    Options = PeftOptions
    options: PeftOptions

    def write(self, run: Run, path: Path) -> None:
        if not all(map(importlib.util.find_spec, ("peft", "graftwork_hf"))):
            raise UserError('--format peft: PEFT is not installed. Run `graftwork install "lora[peft]"`.')
        from graftwork_hf import require_text_model, save_for_export, transformers_model

        place, model = transformers_model(run.model, "peft")
        task_exporter = _task_exporter(run)
        if task_exporter.inputs is None:
            require_text_model(model, "peft")
        adapted = {name: layer for name, layer in model.named_modules() if isinstance(layer, layers.ADAPTED)}
        tensors = {key: value for name, layer in adapted.items() for key, value in _update(name, layer).items()}
        others, new_rows = _other_weights(model)

        path.mkdir()
        if _has_unpublished_weights(run):
            _save_frozen(run.merged().get_submodule(place), model, path / _BASE_FOLDER)
            log.info('The base model is not published, so the export holds it in the folder "%s".', _BASE_FOLDER)
        base_name, revision = self._base_to_record(run)
        settings = run.manifest()["settings"]["adapter"]
        causal = model.can_generate() and not model.config.is_encoder_decoder and model.main_input_name == "input_ids"
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM" if causal else None,
            "auto_mapping": {"base_model_class": type(model).__name__, "parent_library": "transformers"},
            "base_model_name_or_path": base_name,
            "revision": revision,
            "inference_mode": True,
            "r": settings["rank"],
            "lora_alpha": next(iter(adapted.values())).lora_alpha,
            "lora_dropout": settings["dropout"],
            "bias": settings["bias"],
            "fan_in_fan_out": any(getattr(layer, "fan_in_fan_out", False) for layer in adapted.values()),
            "target_modules": list(adapted),
            "trainable_token_indices": new_rows or None,
        }
        stored = {f"base_model.model.{k}": v.detach().cpu().contiguous().clone() for k, v in (tensors | others).items()}
        safetensors.torch.save_file(stored, path / "adapter_model.safetensors", metadata={"format": "pt"})
        if model.can_generate():
            save_for_export(path, model.generation_config)
        if task_exporter.processor is not None:
            save_for_export(path, task_exporter.processor)
        elif hasattr(tokenizer := getattr(run.task, "tokenizer", None), "save_pretrained"):
            save_for_export(path, _with_end_token(model, tokenizer))
        # Last, because `save_for_export` would remove a path that the user gave as `base_model`.
        (path / "adapter_config.json").write_text(json.dumps(config, indent=1) + "\n", encoding="utf-8")

    def _base_to_record(self, run: Run) -> tuple[str | None, str | None]:
        """The name and revision from which `AutoPeftModel` loads the base model. A local folder's path is private."""
        base = run.task.base
        if self.options.base_model:
            return self.options.base_model, None
        if base and base.revision and not _has_unpublished_weights(run):
            return base.name, base.revision
        log.warning(
            "The export does not name its base model, because that is a local folder. Load the base model, then call "
            "PeftModel.from_pretrained(model, EXPORT). For AutoPeftModel, export with base_model=NAME_OR_PATH."
        )
        return None, None

    @torch.no_grad()
    def verify(self, run: Run, path: Path) -> float:
        from peft import PeftModel

        from graftwork_hf import quiet, relative_error, transformers_model

        _, ours = transformers_model(run.model, "peft")
        base = run.task.base
        if base is None or _has_unpublished_weights(run):
            base = Base(str(path / _BASE_FOLDER))
        with quiet():
            theirs = type(ours).from_pretrained(
                base.name,
                revision=base.revision,
                dtype=torch.float32,
                use_kernels=False,
                id2label=ours.config.id2label,  # for a classifier with a new head, which the adapter holds
                ignore_mismatched_sizes=True,
            )
        rows = _vocabulary_size(ours)
        if rows > _vocabulary_size(theirs):
            theirs.resize_token_embeddings(rows, mean_resizing=False)
        theirs = PeftModel.from_pretrained(theirs, path, torch_device="cpu").to(run.device).eval()
        task_exporter = _task_exporter(run)
        # Without the task's own inputs, tokens from the whole vocabulary are used, so that new rows are checked too.
        inputs = task_exporter.example_inputs(ours, task_exporter.processor if task_exporter.inputs else None)
        return relative_error(theirs(**inputs)[0], ours(**inputs)[0])


def _task_exporter(run: Run) -> Any:
    """The task's `TransformersExporter`, which has its processor and inputs; or else the default one."""
    from graftwork_hf import TransformersExporter

    offered = (each for each in run.task.exporters().values() if isinstance(each, TransformersExporter))
    return next(offered, TransformersExporter())


def _vocabulary_size(model: Any) -> int:
    """0 for a model without tokens."""
    has_tokens = model.main_input_name == "input_ids" or model.can_generate()
    return len(model.get_input_embeddings().weight) if has_tokens else 0


def _has_unpublished_weights(run: Run) -> bool:
    """Base weights from an earlier run or an imported file are not on the hub, so the export must include them."""
    return run.task.base is None or "base" in run.task.assets


def _with_end_token(model: Any, tokenizer: Any) -> Any:
    """PEFT generates with the base model's configuration, so the tokenizer must name any newly learned end token."""
    end = model.generation_config.eos_token_id if model.can_generate() else None
    if isinstance(end, int) and end != tokenizer.eos_token_id:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)
    return tokenizer


def _update(name: str, layer: Any) -> dict[str, Tensor]:
    down, up = layer.lora_A, layer.lora_B
    if isinstance(layer, layers.Embedding):
        return {f"{name}.lora_embedding_A": down, f"{name}.lora_embedding_B": up}
    if isinstance(layer, layers.Conv1d | layers.Conv2d):
        down, up = down.view(-1, *layer.weight.shape[1:]), up.view(*up.shape, *[1] * len(layer.kernel_size))
    return {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}


def _other_weights(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, list[int]]]:
    """The trained weights other than LoRA's, under PEFT's names, and the indices of each layer's new rows."""
    holders: dict[nn.Parameter, list[tuple[str, nn.Module, str]]] = {}  # several, where a weight is tied
    for path, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad and not path.endswith(("lora_A", "lora_B")):
            # New rows are a parametrization of the weight: LAYER.parametrizations.weight.0.rows
            name, _, attribute = re.sub(r"parametrizations\.(\w+)\..*", r"\1", path).rpartition(".")
            holders.setdefault(parameter, []).append((name, model.get_submodule(name), attribute))

    tensors: dict[str, Tensor] = {}
    new_rows = {}
    for parameter, places in holders.items():
        # PEFT trains single rows only in layers that it does not adapt as well, and that have no bias.
        if all(_can_train_rows(module) for _, module, _ in places):
            name, module, _ = min(places, key=lambda holder: not isinstance(holder[1], nn.Embedding))
            end = len(module.weight)  # type: ignore[arg-type]
            new_rows[name] = list(range(end - len(parameter), end))
            tensors[f"{name}.token_adapter.trainable_tokens_delta"] = parameter  # whole values, despite the name
            continue
        for name, module, attribute in places:
            inner = "base_layer" if isinstance(module, layers.ADAPTED) else ""
            tensors[".".join(filter(None, (name, inner, attribute)))] = getattr(module, attribute)
    return tensors, new_rows


def _can_train_rows(module: nn.Module) -> bool:
    plain = isinstance(module, nn.Embedding | nn.Linear) and not isinstance(module, layers.ADAPTED)
    return plain and parametrize.is_parametrized(module, "weight") and getattr(module, "bias", None) is None


@torch.no_grad()
def _save_frozen(merged: Any, adapted: nn.Module, folder: Path) -> None:
    """Save the base model: the plain layers of `merged`, filled with the frozen weights of `adapted`."""
    from graftwork_hf import save_for_export, with_true_ties

    for name, parameter in merged.named_parameters():
        parameter.copy_(attrgetter(name)(adapted))
    save_for_export(folder, with_true_ties(merged))
