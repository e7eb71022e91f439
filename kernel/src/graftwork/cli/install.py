"""`install`, and `list --available`.

graftwork's packages are not on PyPI, where anyone could register their names. So each is installed from its exact
location and without its dependencies, and only other projects' packages are requested from an index.
"""

from __future__ import annotations

import importlib
import json
import logging
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import typer
from packaging.requirements import InvalidRequirement, Requirement

from graftwork.errors import UserError, suggest
from graftwork.first_party import installed, package_offering, packages
from graftwork.registry import kernel_version

log = logging.getLogger("graftwork")


def install(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help='A plugin or an extra: lora, "audio[judge]".')],
    source: Annotated[
        str | None,
        typer.Option("--from", help="A clone, a folder of wheels or git+URL. By default, where graftwork came from."),
    ] = None,
) -> None:
    """Install one of graftwork's own plugins or extras. `graftwork list --available` shows them."""
    pending = [_requirement_for(name) for name in names]
    visited: set[str] = set()
    libraries: list[str] = []
    while pending:
        wanted = pending.pop()
        if not wanted.name.startswith("graftwork"):
            libraries += [] if _is_satisfied(wanted) else [str(wanted)]
        elif str(wanted) not in visited:
            visited.add(str(wanted))
            if not installed(wanted.name):
                _run_installer(["--no-deps", *_location(wanted.name, source)])
            pending += _requirements_of(wanted)
    if libraries:
        _run_installer(sorted(set(libraries)))
    log.info("Installed: %s.", ", ".join(names))


def available() -> Iterator[dict[str, Any]]:
    """Each plugin, followed by its extras."""
    for package, entry in packages().items():
        extras = {f"{package}[{extra}]": summary for extra, summary in entry.get("extras", {}).items()}
        for name, summary in {package: entry["summary"], **extras}.items():
            yield {"name": name, "summary": summary, "installed": _is_complete(Requirement(f"graftwork-{name}"))}


def public_origin() -> str:
    """`git+https://…@COMMIT`, if that is where graftwork came from. Otherwise empty."""
    with suppress(UserError):
        if (source := _origin()[0]).startswith("git+https://"):
            return source
    return ""


def _requirement_for(name: str) -> Requirement:
    """Also takes the name of a task or other component, and the name of an extra that only one package has."""
    extras = [f"{package}[{extra}]" for package, entry in packages().items() for extra in entry.get("extras", ())]
    typed = name.lower().replace("_", "-").removeprefix("graftwork-")
    if typed not in packages() and (having := [each for each in extras if each.endswith(f"[{typed}]")]):
        if len(having) > 1:
            raise UserError(f"Several packages have the extra {typed}. Choose one: {', '.join(having)}.")
        typed = having[0]
    elif typed not in packages():
        typed = package_offering(typed) or typed
    try:
        wanted = Requirement(f"graftwork-{typed}")
        package = wanted.name.removeprefix("graftwork-")
        if package in packages() and wanted.extras <= set(packages()[package].get("extras", ())):
            return wanted
    except InvalidRequirement:
        pass
    raise UserError(
        f'graftwork has no plugin or extra "{name}". {suggest(typed, [*packages(), *extras])} '
        "Install other people's plugins with pip."
    )


def _requirements_of(wanted: Requirement) -> Iterator[Requirement]:
    """What an installed package needs here, with the wanted extras."""
    for line in importlib.metadata.requires(wanted.name) or []:
        needed = Requirement(line)
        marker, needed.marker = needed.marker, None
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in ["", *wanted.extras]):
            yield needed


def _is_satisfied(wanted: Requirement) -> bool:
    found = installed(wanted.name)
    return found is not None and wanted.specifier.contains(found.version, prereleases=True)


def _is_complete(wanted: Requirement) -> bool:
    if not wanted.extras or not _is_satisfied(wanted):
        return _is_satisfied(wanted)
    return all(map(_is_complete, _requirements_of(wanted)))


def _location(distribution: str, source: str | None) -> list[str]:
    """The installer's arguments for one of graftwork's packages."""
    source, is_editable = (source, False) if source else _origin()
    folder = packages()[distribution.removeprefix("graftwork-")]["folder"]
    if source.startswith(("git+", "http://", "https://")):
        return [f"{distribution} @ {source}#subdirectory={folder}"]
    if Path(source, folder).is_dir():
        return ["--editable"] * is_editable + [str(Path(source, folder).resolve())]
    wheel = Path(source, f"{distribution.replace('-', '_')}-{kernel_version()}-py3-none-any.whl")
    if not wheel.is_file():
        cause = f"it holds neither {folder} nor {wheel.name}. Name a clone or a folder of wheels with --from."
        raise UserError(cause, place=source)
    return [str(wheel.resolve())]


def _origin() -> tuple[str, bool]:
    """Where the kernel was installed from, as its installer recorded (PEP 610), and whether it is editable."""
    record = json.loads(importlib.metadata.distribution("graftwork").read_text("direct_url.json") or "{}")
    if not record:
        raise UserError(
            "The installer did not record where graftwork came from, as happens with --find-links. "
            "Name the folder of wheels, a clone or git+URL with --from."
        )
    if "vcs_info" in record:
        return f"git+{record['url']}@{record['vcs_info']['commit_id']}", False
    if not record["url"].startswith("file:"):
        return record["url"], False
    kernel = Path(url2pathname(urlsplit(record["url"]).path))  # its folder in a clone, or its wheel
    return str(kernel.parent), record.get("dir_info", {}).get("editable", False)


def _run_installer(arguments: list[str]) -> None:
    installer = importlib.metadata.distribution("graftwork").read_text("INSTALLER") or ""
    command = [sys.executable, "-m", "pip", "install", *arguments]
    if installer.strip() == "uv" and (uv := shutil.which("uv")):
        command = [uv, "pip", "install", "--python", sys.executable, *arguments]
    log.info("Running: %s", shlex.join(command))
    if subprocess.run(command).returncode:
        raise UserError("The installer failed; its message is above. Fix the cause, and run this command again.")
    importlib.invalidate_caches()
