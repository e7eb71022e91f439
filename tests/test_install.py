"""`pip install .` with the pip that Python itself brings. `./run package` also installs for real, with the newest."""

import ensurepip
import json
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def write_wheel(folder, project, requirements):
    """Only its metadata, and only our own packages among its requirements, so that no index is needed."""
    name = project["name"].replace("-", "_")
    lines = [f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 0.1.0"]
    lines += [f"Requires-Dist: {requirement}" for requirement in requirements if requirement.startswith("graftwork")]
    for extra, needs in project.get("optional-dependencies", {}).items():
        lines.append(f"Provides-Extra: {extra}")
        lines += [f'Requires-Dist: {need}; extra == "{extra}"' for need in needs if need.startswith("graftwork")]
    with zipfile.ZipFile(path := folder / f"{name}-0.1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}-0.1.0.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{name}-0.1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
    return path


def project_in(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]


def test_pythons_own_pip_finds_every_package_in_the_checkout(tmp_path):
    pips = list(Path(ensurepip.__file__).with_name("_bundled").glob("pip-*.whl"))
    if not pips:
        pytest.skip("this Python brings no pip")

    def url_of(match):
        project = project_in(ROOT / match[1])
        return write_wheel(tmp_path, project, project["dependencies"]).as_uri()

    root = project_in(ROOT)
    everything = write_wheel(tmp_path, root, [re.sub(r"\{root:uri\}/(.*)", url_of, r) for r in root["dependencies"]])
    options = ["--isolated", "--no-index", "--ignore-installed", "--dry-run", "--quiet", "--report", "-"]
    done = subprocess.run([sys.executable, pips[0] / "pip", "install", *options, everything], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    packages = [file.parent for pattern in ("kernel", "*/*") for file in ROOT.glob(f"{pattern}/pyproject.toml")]
    chosen = {entry["metadata"]["name"] for entry in json.loads(done.stdout)["install"]}
    assert chosen == {project_in(folder)["name"] for folder in (ROOT, *packages)}
