"""New environments outside the checkout, and a git repository to install into them from."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")


def git(repository, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=repository, text=True).strip()


def copy_repository(folder):
    """The packages as they are now, committed or not, as the one commit of a new repository."""
    folder.mkdir()
    for name in ("kernel", "plugins", "contrib"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "hatch_build.py"):
        shutil.copy(ROOT / name, folder)
    git(folder, "init", "--quiet")
    git(folder, "add", ".")
    git(folder, "commit", "--quiet", "--message", "First")
    return folder


def url_of(repository, folder=None, revision=None):
    url = "git+" + repository.as_uri().replace("file://", "file://localhost", 1)  # pip 23 needs a host
    return url + (f"@{revision}" if revision else "") + (f"#subdirectory={folder}" if folder else "")


class Environment:
    """It has none of graftwork's packages. Other libraries are links to ours, so that nothing is downloaded."""

    def __init__(self, folder, installer="pip"):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin/python"
        self.site = next(folder.glob("lib/*/site-packages"))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "graftwork" not in entry.name and entry.name != "__pycache__":
                if entry.suffix == ".dist-info":  # uv does not take a link for an installed package
                    (self.site / entry.name).mkdir()
                    for name in ("METADATA", "WHEEL"):
                        (self.site / entry.name / name).symlink_to(entry / name)
                else:
                    (self.site / entry.name).symlink_to(entry)
        self.installer = [UV, "pip"] if installer == "uv" else [self.python, "-m", "pip"]
        self.variables = {name: value for name, value in os.environ.items() if name != "GRAFTWORK_DISABLE"} | {
            "VIRTUAL_ENV": str(folder),
            "PATH": os.pathsep.join([str(folder / "bin"), str(UV.parent), os.environ["PATH"]]),
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # pip reads 0 as "no isolation"
            "PIP_NO_COMPILE": "0",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_CACHE_DIR": str(folder / "cache"),
            "UV_OFFLINE": "1",
            "UV_NO_BUILD_ISOLATION": "1",
            "UV_CACHE_DIR": str(folder / "cache"),
        }

    def run(self, *command, code=0):
        done = subprocess.run(command, env=self.variables, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == code, done.stdout[-2000:] + done.stderr
        return done.stdout + done.stderr

    def install(self, *arguments):
        self.run(*self.installer, "install", *arguments)

    def graftwork(self, *arguments, code=0):
        return self.run(self.folder / "bin/graftwork", *arguments, code=code)

    def origins(self):
        """For each of our packages, by its short name: the commit that it came from, or else its URL."""
        origins = {}
        for info in self.site.glob("graftwork*.dist-info"):
            file = info / "direct_url.json"
            record = json.loads(file.read_text()) if file.exists() else {}
            name = info.name.partition("-")[0].removeprefix("graftwork_")
            origins[name] = record.get("vcs_info", {}).get("commit_id") or record.get("url")
        return origins
