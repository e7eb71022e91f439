"""`new`: a complete, small plugin to start from."""

from __future__ import annotations

import re
from importlib import resources
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from graftwork.cli.install import public_origin
from graftwork.errors import UserError, suggest
from graftwork.first_party import installed, packages
from graftwork.registry import get_registry, kernel_version

_SUMMARIES = {
    "task": "Identify the language of a text",
    "adapter": "A learned gain on each linear layer",
    "optimizer": "Descent by the sign of the momentum",
    "device": "The CPU, without denormal numbers",
}
_TRY = {
    "task": "graftwork demo $name",
    "adapter": "graftwork demo adapter=$name",
    "optimizer": "graftwork demo optimizer=$name",
    "device": "graftwork demo device=$name",
}


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The component's name, such as my-task.")],
    kind: Annotated[str, typer.Option(help="What to create: task, adapter, optimizer or device.")] = "task",
    out: Annotated[Path | None, typer.Option(help="The new folder. Default: graftwork-NAME.")] = None,
) -> None:
    """Create a working plugin with tests, to start your own from."""
    from graftwork.run.files import atomic

    if kind not in _TRY:
        raise UserError(f"--kind {kind}: there is no such kind. {suggest(kind, _TRY)}")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name) or name in ("none", "null", "train"):
        raise UserError(f'"{name}" cannot name a plugin. Use letters, digits and hyphens, such as my-{kind}.')
    words = re.split(r"[-_]", name.lower())
    distribution, package = "-".join(["graftwork", *words]), "_".join(["graftwork", *words])
    registry = get_registry()
    owners = [offer.plugin.distribution for offer in registry.of_kind(kind) if offer.component.name == name]
    owners += [distribution] if "-".join(words) in packages() else []
    if owners := owners or [p.distribution for p in registry.plugins if p.distribution == distribution]:
        raise UserError(f'The name "{name}" is taken, by {owners[0]}. Choose another.')
    folder = out or Path(distribution)
    if folder.exists():
        raise UserError(f"{folder}: it exists, and nothing is overwritten. Choose another name, or pass --out.")

    values = {"name": name, "kind": kind, "distribution": distribution, "package": package}
    major, minor, _ = kernel_version().split(".", 2)
    values["versions"] = f">={kernel_version()},<{major}.{int(minor) + 1}"
    values["source"] = public_origin()
    values |= {
        "Class": "".join(word.title() for word in words) + kind.title(),
        "try": _TRY[kind].replace("$name", name),
    }
    values["summary"] = _SUMMARIES[kind]
    templates = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"src/{package}/__init__.py": "plugin.py",
        f"src/{package}/{kind}.py": f"{kind}.py",
        f"tests/test_{package}.py": "test.py",
        ".github/workflows/test.yml": "test.yml",
    }
    with atomic(folder) as partial:
        for target, template in templates.items():
            text = (resources.files("graftwork.cli") / "templates" / f"{template}.txt").read_text(encoding="utf-8")
            (partial / target).parent.mkdir(parents=True, exist_ok=True)
            (partial / target).write_text(Template(text).substitute(values), encoding="utf-8")
    print(folder)
    steps = [f"cd {folder}", "pip install -e '.[test]'", "pytest", values["try"]]
    if missing := [package for package in ("cpu", "formats") if not installed(f"graftwork-{package}")]:
        steps.insert(0, f"graftwork install {' '.join(missing)}")  # or pip would look for them on PyPI
    typer.echo("\n  ".join(["Next:", *steps]), err=True)
