"""Writes docs/settings.md from the settings classes: `python tests/settings_reference.py`."""

import json
from pathlib import Path

import pydantic

from graftwork.registry import Registry
from graftwork.settings.schema import TrainSettings, marked

PAGE = Path(__file__).parents[1] / "docs/settings.md"
INTRODUCTION = """# Settings reference

This page is generated from the code by `python tests/settings_reference.py`. A task's own defaults and presets override
these values, and `graftwork show TASK` prints them. When `--base` is an earlier run, the settings marked † come from it.
"""


def rows(settings, prefix):
    for name, field in settings.model_fields.items():
        default = field.get_default(call_default_factory=True)
        if isinstance(default, pydantic.BaseModel):
            yield from rows(type(default), f"{prefix}{name}.")
            continue
        mark = " †" if name in marked(settings, "architecture") else ""
        meaning = field.description.replace("|", "\\|")
        yield f"| `{prefix}{name}`{mark} | `{json.dumps(default, default=str, ensure_ascii=False)}` | {meaning} |"


def page():
    sections, registry = {}, Registry()  # equal tables stand once

    def add(title, settings, prefix=""):
        if table := "\n".join(rows(settings, prefix)):
            sections.setdefault(table, []).append(title)

    add("Training", TrainSettings, "train.")
    for kind in ("task", "adapter", "optimizer", "schedule", "device"):
        for offer in registry.of_kind(kind):
            name, cls = offer.component.name, offer.load()
            add(f"{kind} `{name}`", cls.Settings, f"{kind}.")
            for command in ("predict", "evaluate") if kind == "task" else ():
                add(f"{command} with `{name}`", getattr(cls, f"{command.title()}Options"))
    header = "| Setting | Default | Meaning |\n|---|---|---|"
    titled = ((", ".join(titles), table) for table, titles in sections.items())
    return INTRODUCTION + "".join(
        f"\n## {title[0].upper()}{title[1:]}\n\n{header}\n{table}\n" for title, table in titled
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
