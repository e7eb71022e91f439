"""The base of all settings, and the loop's own. Imports no torch."""

from __future__ import annotations

import types
import typing
from typing import Any, Literal, Self

import pydantic

from graftwork.errors import UserError
from graftwork.settings.files import Unquoted, parse_yaml

GROUPS = ("task", "adapter", "optimizer", "schedule", "device", "train")


def setting(default: Any, description: str, *, architecture: bool = False, **limits: Any) -> Any:
    """Declare a field. `limits` are pydantic's: `gt`, `ge`, `lt`, `le`, `multiple_of`, ….

    An `architecture` setting is inherited when `--base` is a run, and cannot be overridden then.
    With `reading=True`, it only says how to read the data: `resume` may change it, if the examples stay the same.
    """
    marks = {"architecture": architecture, "reading": limits.pop("reading", False)}
    extra: dict[str, Any] = {name: True for name, on in marks.items() if on}
    return pydantic.Field(default, description=description, json_schema_extra=extra or None, **limits)


class Settings(pydantic.BaseModel):
    """Validated, immutable settings. Unknown keys are refused."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_typed_text(cls, values: Any) -> Any:
        # Typed values stay text until here, so that the field's type decides what they mean.
        if not isinstance(values, dict):
            return values
        fields = cls.model_fields
        typed = {key: _from_text(values[key], field.annotation) for key, field in fields.items() if key in values}
        return values | {key: _with_yaml_types(value, fields[key].annotation) for key, value in typed.items()}


def marked(settings: type[Settings], mark: str) -> set[str]:
    """The fields that are `architecture`, or `reading`."""
    extras: dict[str, Any] = {name: field.json_schema_extra or {} for name, field in settings.model_fields.items()}
    return {name for name, extra in extras.items() if isinstance(extra, dict) and extra.get(mark)}


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The types in a union, or the type itself."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return typing.get_args(annotation)
    return (annotation,)


def _with_yaml_types(value: Any, annotation: Any) -> Any:
    """If a field's type is `Any`, convert unquoted text by YAML's own rules."""
    options = alternatives(annotation)
    if isinstance(value, Unquoted):
        return value.typed() if Any in options else str(value)
    inner = Any
    if Any not in options:
        container = next((o for o in options if (typing.get_origin(o) or o) in (dict, list, tuple)), None)
        if container is None:
            return value
        inner = next((part for part in reversed(typing.get_args(container)) if part is not ...), Any)
    if isinstance(value, dict):
        return {key: _with_yaml_types(held, inner) for key, held in value.items()}
    return [_with_yaml_types(held, inner) for held in value] if isinstance(value, list) else value


def _from_text(value: Any, annotation: Any) -> Any:
    if not isinstance(value, str):
        return value
    options = alternatives(annotation)
    origins = {typing.get_origin(option) or option for option in options}
    literals = [v for option in options if typing.get_origin(option) is Literal for v in typing.get_args(option)]
    for literal in literals:
        if str(literal) == value:
            return literal
    if type(None) in origins and (value == "null" or (str not in origins and value.lower() in ("", "null", "none"))):
        return None
    if str not in origins and origins & {list, tuple, dict}:
        if value.lstrip()[:1] in ("[", "{"):
            try:
                return parse_yaml(value, "the value")[0]
            except UserError as error:
                raise ValueError(str(error)) from error
        if origins & {list, tuple}:
            return [part.strip() for part in value.split(",") if part.strip()]
    if int in origins and str not in origins and float not in origins and "e" in value.lower():
        try:
            return float(value)  # 1e5 steps; pydantic refuses a fraction
        except ValueError:
            return value
    return value


class TrainSettings(Settings):
    """The settings of the training loop."""

    steps: int | None = setting(None, "How many optimizer steps to train for. 0 saves the base model unchanged.", ge=0)
    epochs: int | None = setting(None, "How many epochs to train for. If no length is set, it is one epoch.", ge=0)
    minutes: float | None = setting(None, "Save and pause after this many minutes of training.", gt=0)
    batch_size: int = setting(32, "The number of examples in one optimizer step, across all processes.", ge=1)
    micro_batch_size: pydantic.PositiveInt | Literal["auto"] | None = setting(
        None,
        "Examples that a process runs at once (gradient accumulation). This never changes the gradient. "
        "Lower it to save memory. auto chooses what fits in a CUDA device's memory, or in a CPU's cache.",
    )
    micro_batch_tokens: int | None = setting(
        None, "The most tokens in a micro-batch of several examples. micro_batch_size=auto sets it on a CPU.", ge=1
    )
    group_size: int = setting(
        1, "How many examples that share work, such as the queries of one passage, to put in the same batch.", ge=1
    )
    seed: int = setting(0, "Seeds the initial weights, the order of examples and every random draw.", ge=0, lt=2**63)
    clip_norm: float | None = setting(1.0, "Clip the gradient to this norm. 0 or null turns clipping off.", ge=0)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto",
        "auto is mixed bf16 where supported, fp16 on a T4 or V100, and otherwise fp32. Trainable weights stay fp32.",
    )
    cpu_precision: Literal["fp32", "bf16"] | None = setting(
        None, "What precision=auto chooses on a CPU. By default bf16 if the processor supports it, and otherwise fp32."
    )
    frozen: str = setting(
        "auto",
        "How to store frozen weights under an adapter: fp32, bf16 or nf4 (QLoRA). auto is bf16 under bf16 precision.",
    )
    unfreeze: list[str] = setting(
        [], "Modules that train in full beside an adapter, such as a new head. Names are matched as in adapter.targets."
    )
    average: float | None = setting(
        None,
        "Decay of a moving average (EMA) of the weights (try 0.999), used to evaluate, predict and export.",
        ge=0,
        lt=1,
    )
    keep_base: float = setting(
        0.0,
        "Evaluate, predict and export an average of the trained and base models. This is the base model's fraction.",
        ge=0,
        lt=1,
    )
    recompute: bool = setting(
        False, "Use activation checkpointing, which saves memory and takes about a third more time."
    )
    compile: bool = setting(False, "Compile the model's blocks with torch.compile. This makes the first steps slow.")
    log_grad_norms: bool = setting(False, "Log a gradient norm per parameter.")
    processes: int = setting(1, "The number of processes on each machine.", ge=1, le=1024)
    nodes: int = setting(1, "The number of machines, which torchrun or SLURM must start.", ge=1)
    strategy: str = setting("auto", "How several processes share the work: ddp, fsdp or deepspeed. auto means ddp.")
    zero_stage: Literal[1, 2] = setting(2, "ZeRO stage of the deepspeed strategy. For stage 3, use fsdp.")
    holdout: float = setting(
        0.05, "The fraction held out if there is no validation data, up to 2,000 examples.", ge=0, lt=1
    )
    max_examples: int | None = setting(
        None, "Train on only this many examples, for example to overfit one batch.", ge=1
    )
    data_weights: list[pydantic.PositiveFloat] = setting(
        [], "For each --data, how many times an epoch uses each example, such as 2,0.5. By default, once."
    )
    follow_links: bool = setting(
        False, "Follow links that lead out of the data's folder, as in a hub snapshot. The same as --follow-links."
    )
    cache: bool = setting(True, "Reuse data that an earlier run prepared in the same way.")
    checkpoint_every: int = setting(
        0, "Steps between checkpoints. With 0, they are saved only by time and for a new best metric.", ge=0
    )
    checkpoint_minutes: float = setting(10, "The longest time between checkpoints, in minutes.", gt=0)
    evaluate_every: int | None = setting(
        None,
        "Steps between evaluations, or 0 for none. By default, once per epoch. "
        "Long runs evaluate about 20 times, and at least every 1,000 steps.",
        ge=0,
    )
    log_every: int = setting(10, "Steps between lines of metrics.jsonl.", ge=1)
    keep: int = setting(2, "How many recent checkpoints to keep, besides the best.", ge=1)
    patience: int | None = setting(None, "Stop early after this many evaluations without improvement.", ge=1)

    @pydantic.model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("steps and epochs both give the length; keep one")
        if self.average and self.keep_base:
            raise ValueError("average and keep_base both say which weights are used; set one to 0")
        return self
