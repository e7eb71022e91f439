"""Merging layers of settings into one validated configuration. Later layers override earlier ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import pydantic

from graftwork.errors import UserError, suggest
from graftwork.registry import component, get_registry
from graftwork.settings.layers import ConfigFiles, Entry, Key, Layer, Overrides, to_layer, user_layers
from graftwork.settings.schema import GROUPS, Settings, TrainSettings, alternatives
from graftwork.unpackaged import register

S = TypeVar("S", bound=Settings)

_CHOICES = {"adapter": None, "optimizer": "adamw", "schedule": "constant", "device": "auto"}
_LENGTHS = (("train", "steps"), ("train", "epochs"))


@dataclass(frozen=True)
class Config:
    """The chosen component and the validated settings of each group. Without an adapter, that group is absent."""

    names: Mapping[str, str]
    settings: Mapping[str, Any]

    @property
    def train(self) -> TrainSettings:
        return cast(TrainSettings, self.settings["train"])

    def make(self, group: str, *arguments: Any) -> Any:
        return component(group, self.names[group])(self.settings[group], *arguments) if group in self.names else None

    def with_train(self, **changes: Any) -> Config:
        return Config(self.names, {**self.settings, "train": self.train.model_copy(update=changes)})

    def to_json(self) -> dict[str, Any]:
        dumped = {group: settings.model_dump(mode="json") for group, settings in self.settings.items()}
        named = {group: {"name": name, **dumped[group]} for group, name in self.names.items()}
        return {group: named.get(group, dumped.get(group)) for group in GROUPS}


def compose(
    task: str,
    preset: str | None,
    user: list[Layer],
    inherited: Mapping[str, Any] | None = None,
    for_data: Mapping[str, Any] | None = None,
) -> Config:
    """Defaults, the task's defaults, the preset, then the `user`'s layers. `inherited` task settings are fixed."""
    task_class = component("task", task)
    if preset is not None and preset not in task_class.presets:
        raise UserError(f'--preset {preset}: "{task}" has no such preset. {suggest(preset, task_class.presets)}')
    layers = [to_layer(defaults, f"defaults of {task}") for defaults in (task_class.defaults, for_data)]
    chosen = to_layer(task_class.presets.get(preset), f"--preset {preset}")
    if "adapter" in _choose(task, [*layers, chosen, *user]):
        layers.append(to_layer(task_class.adapter_defaults, f"defaults of {task}"))
    layers.append(chosen)
    fixed = [Entry(("task", name), value, "--base") for name, value in (inherited or {}).items()]
    config = _resolve(task, [*layers, fixed], user)
    resolved = config.to_json()["task"]
    for entry in fixed:
        if resolved[entry.key[1]] != entry.value:
            raise UserError(
                f"task.{entry.key[1]}: the base model was built with {entry.value!r}, which its weights depend on. "
                "Leave this setting out, or train without that base model."
            )
    return config


def restore(stored: Mapping[str, Any], changes: Layer | None = None) -> Config:
    """The configuration of a run, from its manifest."""
    layer = [
        Entry((group, name), value, "run.json")
        for group, values in stored.items()
        for name, value in (values or {}).items()
    ]
    return _resolve(stored["task"]["name"], [layer], [changes or []])


def resolve_settings(
    task: str | type,
    *,
    preset: str | None = None,
    config: ConfigFiles | None = None,
    settings: Overrides | None = None,
) -> dict[str, Any]:
    """Compose and validate as `train` would, loading no data or model. The result is as in run.json."""
    name = task if isinstance(task, str) else register(task)
    return compose(name, preset, user_layers(config, settings)).to_json()


def read_options(options_class: type[S], options: Overrides | None) -> S:
    """Validate the KEY=VALUE arguments of `predict` and `evaluate`."""
    # A reader's error may suggest `task.NAME=…`, so an option is accepted with that prefix too.
    layer = [replace(e, key=e.key[1:]) if e.key[0] == "task" and e.key[1:] else e for e in to_layer(options)]
    for entry in layer:
        # These are settings for `train`, but flags for commands that use a finished run.
        if entry.name in ("device", "train.precision") and entry.name not in options_class.model_fields:
            raise UserError(f"{entry}={entry.value}: there is a flag for that. Write --{entry.key[-1]} {entry.value}.")
    return _validate(options_class, _nested(layer), (), layer[::-1])


def _is_choice(key: Key) -> bool:
    return key[0] != "train" and key[1:] in ((), ("name",))


def _choose(task: str, layers: Iterable[Layer]) -> dict[str, str]:
    chosen = {"task": task, **_CHOICES}
    for entry in (entry for layer in layers for entry in layer):
        if entry.key[0] not in GROUPS:
            raise UserError(f"{entry}: there is no such setting. {_nearest(entry.key, chosen)}")
        if _is_choice(entry.key) and (entry.value is not None or entry.key[0] == "adapter"):
            none = entry.key[0] == "adapter" and entry.value in (None, "none", "null")
            chosen[entry.key[0]] = None if none else str(entry.value)
            if chosen["task"] != task:
                raise UserError(f'{entry}: this is "{entry.value}", but the task being trained is "{task}". Remove it.')
    return {group: name for group, name in chosen.items() if name is not None}


def _classes(names: Mapping[str, str | None]) -> dict[str, type[Settings]]:
    chosen = {group: component(group, name).Settings for group, name in names.items() if name}
    return chosen | {"train": TrainSettings}


def _nearest(key: Key, names: Mapping[str, str | None]) -> str:
    known = [f"{group}.{field}" for group, cls in _classes(names).items() for field in cls.model_fields]
    same_end = [name for name in known if name.endswith(f".{key[-1]}")]
    return f'Did you mean "{same_end[0]}"?' if same_end else suggest(".".join(key), [*known, *_CHOICES])


def _resolve(task: str, given: list[Layer], user: list[Layer]) -> Config:
    names = _choose(task, given + user)
    classes = _classes(names)
    entries: Layer = []
    for number, layer in enumerate(given + user):
        chosen_so_far, kept = _choose(task, (given + user)[: number + 1]), []
        for entry in layer:
            group = entry.key[0]
            if _is_choice(entry.key) or (entry.key == ("train",) and entry.value is None):
                continue
            if len(entry.key) == 1:
                raise UserError(f"{entry}: this is a group. Set one of its keys, such as train.epochs=3.")
            known = group in classes and entry.key[1] in classes[group].model_fields
            # Drop a setting of one optimizer, say, if a later layer chooses another optimizer that lacks it.
            was_for_another = chosen_so_far.get(group) != names.get(group)
            if not known and was_for_another and (group in chosen_so_far or number < len(given)):
                continue
            if group not in classes:
                if number < len(given):
                    continue
                adapters = [offer.component.name for offer in get_registry().of_kind("adapter")] or ["lora"]
                raise UserError(f"{entry}: no adapter is chosen. Add adapter=NAME, one of: {', '.join(adapters)}.")
            if not known:
                raise UserError(f"{entry}: there is no such setting. {_nearest(entry.key, names)}")
            kept.append(entry)
        lengths = {entry.key: entry for entry in kept if entry.key in _LENGTHS and entry.value not in (None, "null")}
        if len(lengths) > 1:
            raise UserError(f"{lengths[_LENGTHS[0]]} and train.epochs both give the length. Keep one.")
        entries += kept + [Entry(key, None) for key in _LENGTHS if lengths and key not in lengths]

    values = _nested(entries)
    settings = {group: _validate(cls, values.get(group, {}), (group,), entries[::-1]) for group, cls in classes.items()}
    config = Config(names, settings)
    if config.train.strategy != "auto":
        get_registry().find("strategy", config.train.strategy)
    return config


def _nested(entries: Layer) -> dict[str, Any]:
    """The last value of each key."""
    root: dict[str, Any] = {}
    for entry in entries:
        tree = root
        for part in entry.key[:-1]:
            tree[part] = dict(tree[part]) if isinstance(tree.get(part), dict) else {}
            tree = tree[part]
        tree[entry.key[-1]] = entry.value
    return root


def _validate(cls: type[S], values: dict[str, Any], prefix: Key, entries: Layer) -> S:
    try:
        return cls.model_validate(values)
    except pydantic.ValidationError as failure:
        messages: dict[str, str] = {}
        for error in failure.errors():
            inside = tuple(map(str, error["loc"]))
            key = prefix + inside
            entry = next((e for e in entries if key[: len(e.key)] == e.key), None) or next(
                (e for e in entries if inside and e.key[: len(key)] == key), Entry(key, None)
            )
            cause = error["msg"].removeprefix("Value error, ").rstrip(".")
            if error["type"] == "extra_forbidden":
                known = [".".join((*key[:-1], name)) for name in _fields_at(cls, inside[:-1])]
                message = f"there is no such setting. {suggest('.'.join(key), known)}"
            elif inside and inside[0] in cls.model_fields:
                meaning = cls.model_fields[inside[0]].description or ""
                message = f"{cause[0].lower()}{cause[1:]}, not {error['input']!r}.\n  {meaning}".rstrip()
            else:
                message = f"{cause}."
            messages.setdefault(str(entry), message)
        raise UserError("\n".join(f"{where}: {text}".lstrip(": ") for where, text in messages.items())) from failure


def _fields_at(cls: type[pydantic.BaseModel], path: Key) -> Iterable[str]:
    for part in path:
        options = alternatives(cls.model_fields[part].annotation) if part in cls.model_fields else ()
        cls = next((o for o in options if isinstance(o, type) and issubclass(o, pydantic.BaseModel)), cls)
    return cls.model_fields
