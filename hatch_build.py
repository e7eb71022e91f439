"""The build hook of every package in this repository. It says where a package's siblings come from.

Each pyproject.toml names its siblings with no version and no location. A wheel for release, and an editable install,
require a matching version. When pip builds a package in order to install it, the wheel points at the siblings in the
same repository, so that pip never looks for them on PyPI. uv does that by itself, from the workspace.
"""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

REPOSITORY = Path(__file__).resolve().parent
CATALOGUE = REPOSITORY / "kernel/src/graftwork/first_party.toml"
"""Absent from a source distribution, which holds one package."""


class Siblings(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "sdist":
            self._include_this_file(build_data["force_include"])
        is_for_pip = "PIP_BUILD_TRACKER" in os.environ and version == "standard" and CATALOGUE.exists()
        core = self.metadata.core
        for requirements in (core.dependencies, *core.optional_dependencies.values()):
            completed = []
            for requirement in requirements:
                if not re.fullmatch(r"graftwork[\w-]*(\[.*\])?", requirement):
                    completed.append(requirement)
                elif is_for_pip:
                    name = requirement.partition("[")[0]
                    # pip 23 does not let a requirement with extras satisfy one without them, so both are listed.
                    completed += [f"{each} @ {location_of(name)}" for each in (name, requirement)]
                else:
                    completed.append(f"{requirement}~={self.metadata.version}")
            requirements[:] = dict.fromkeys(completed)

    def _include_this_file(self, included: dict[str, str]) -> None:
        project = Path(self.root, "pyproject.toml")
        self._scratch = tempfile.TemporaryDirectory()
        changed = Path(self._scratch.name, project.name)
        text = project.read_text(encoding="utf-8")
        changed.write_text(text.replace(self.config["path"], "hatch_build.py"), encoding="utf-8")
        del included[str(project)]
        included[str(changed)] = project.name
        included[__file__] = "hatch_build.py"


def location_of(name: str) -> str:
    packages = tomllib.loads(CATALOGUE.read_text(encoding="utf-8"))
    folder = "kernel" if name == "graftwork" else packages[name.removeprefix("graftwork-")]["folder"]
    is_pips_folder = any(part.startswith(("pip-req-build-", "pip-install-", "pip-wheel-")) for part in REPOSITORY.parts)
    if is_pips_folder and (REPOSITORY / ".git").exists():
        return f"git+{origin()}{revision()}#subdirectory={folder}"
    return (REPOSITORY / folder).as_uri()


def origin() -> str:
    url = git("config", "remote.origin.url")
    return re.sub(r"^(https?://)[^/]*@", r"\1", url)  # a token must not be written into the installed metadata


def revision() -> str:
    """`@COMMIT` if the user asked for a revision, and otherwise nothing.

    pip refuses one package under two URLs. A user who also names a sibling will spell its URL as this one's.
    """
    branch = git("rev-parse", "--abbrev-ref", "HEAD")
    is_default_branch = f"origin/{branch}" == git("rev-parse", "--abbrev-ref", "origin/HEAD")
    fetched_a_commit = (REPOSITORY / ".git/FETCH_HEAD").exists()
    return "" if is_default_branch and not fetched_a_commit else "@" + git("rev-parse", "HEAD")


def git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=REPOSITORY, capture_output=True, text=True).stdout.strip()
