"""`list` and `show`."""

from __future__ import annotations

import inspect
import json
import logging
import textwrap
from typing import Annotated, Any

import typer

from graftwork.cli import install, options
from graftwork.errors import UserError, suggest
from graftwork.first_party import package_offering
from graftwork.registry import Offer, get_registry, plural

log = logging.getLogger("graftwork")


def list_components(
    kind: Annotated[
        str | None, typer.Argument(metavar="[KIND]", help="What to list: tasks, adapters, plugins, …")
    ] = None,
    as_json: options.Json = False,
    available: Annotated[bool, typer.Option("--available", help="List what `graftwork install` can add.")] = False,
) -> None:
    """List what the installed plugins offer."""
    if available:
        _list_available(as_json)
        return
    registry = get_registry()
    listing: dict[str, list[dict[str, Any]]] = {
        plural(each): [
            {
                "name": offer.component.name,
                "summary": offer.component.summary,
                "distribution": offer.plugin.distribution,
            }
            for offer in registry.of_kind(each)
        ]
        for each in sorted(registry.kinds, key=lambda each: each != "task")
    }
    listing["plugins"] = [
        {
            "name": plugin.name,
            "summary": "turned off" if plugin.disabled else "broken" if plugin.problems else plugin.version,
            "distribution": plugin.distribution,
        }
        for plugin in registry.plugins
    ]
    if kind is not None:
        kind = kind if kind in listing else plural(kind)
        if kind not in listing:
            raise UserError(f"There are no {kind} to list. {suggest(kind, listing)}")
        listing = {kind: listing[kind]}
    if as_json:
        print(json.dumps(listing[kind] if kind else listing))
    else:
        for title, rows in listing.items():
            if rows and not kind:
                print(title)
                if len(rows) > 12 and title not in ("tasks", "plugins"):
                    print(f"  {len(rows)} of them; see `graftwork list {title}`")
                    continue
            options.print_table(([r["name"], r["distribution"], r["summary"]] for r in rows), "" if kind else "  ")
    if listing.get("tasks") == []:
        log.info(
            "No task is installed. Add one with `graftwork install NAME` (see `graftwork list --available`), "
            "or write one with `graftwork new NAME`."
        )
    for plugin in registry.plugins:
        if plugin.problems:
            log.warning("The plugin %s is left out: %s.", plugin.distribution, plugin.problems[0])


def _list_available(as_json: bool) -> None:
    rows = list(install.available())
    if as_json:
        options.print_json(rows)
    else:
        options.print_table([row["name"], "installed" if row["installed"] else "", row["summary"]] for row in rows)
        log.info('To add one: graftwork install NAME. Put an extra in quotes: graftwork install "audio[judge]"')


def show(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A component's name, or `train` for the training loop's settings.")
    ],
) -> None:
    """Show a component's settings, defaults, presets and data formats."""
    from graftwork.settings.schema import TrainSettings

    registry = get_registry()
    kinds = dict.fromkeys(offer.kind for offer in registry.offers if offer.component.name == name)
    if name == "train":
        _show_settings("Settings of the loop", TrainSettings, "train.")
    elif not kinds and (package := package_offering(name)):
        raise UserError(f'No plugin offers "{name}".{registry.hint(f"graftwork-{package}", certain=True)}')
    elif not kinds:
        known = ["train", *(offer.component.name for offer in registry.offers)]
        raise UserError(f'No plugin offers "{name}". {suggest(name, known)}')
    for kind in kinds:
        _show_offer(registry.find(kind, name))


def _show_offer(offer: Offer) -> None:
    from graftwork.settings.layers import to_layer

    print(f"{offer.component.name} ({offer.kind}, from {offer.plugin.distribution}): {offer.component.summary}")
    loaded = offer.load()
    _show_settings("\nSettings", getattr(loaded, "Settings", None), f"{offer.kind}.")
    if offer.kind != "task":
        return
    layers = {"Defaults": loaded.defaults, "Defaults with an adapter": loaded.adapter_defaults}
    for title, values in (layers | {f"Preset {name}": values for name, values in loaded.presets.items()}).items():
        if values:
            line = " ".join(f"{entry.name}={_written(entry.value)}" for entry in to_layer(values))
            print(f"\n{title}\n{textwrap.fill(line, 100, initial_indent='  ', subsequent_indent='  ')}")
    _show_settings("\nOptions of predict", loaded.PredictOptions, "")
    _show_settings("\nOptions of evaluate", loaded.EvaluateOptions, "")
    if loaded.formats:
        print(f"\nData formats\n{textwrap.indent(inspect.cleandoc(loaded.formats), '  ')}")
    print("\nThe loop's settings: graftwork show train")


def _show_settings(title: str, settings: Any, prefix: str) -> None:
    if fields := getattr(settings, "model_fields", None):
        print(title)
        rows = (
            [
                f"{prefix}{name}={'?' if f.is_required() else _written(f.get_default(call_default_factory=True))}",
                f.description or "",
            ]
            for name, f in fields.items()
        )
        options.print_table(rows, "  ")


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=dict)
