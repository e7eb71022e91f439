"""Real installs, without an index. `./run package` repeats them in empty environments, with the newest pip too."""

import importlib.metadata
import json
import re
import subprocess
import sys
import tomllib
import zipfile

import pytest
from installing import ROOT, Environment, copy_repository, git, url_of

from graftwork import first_party
from graftwork.registry import get_registry

FOLDERS = sorted(
    file.parent for pattern in ("plugins/*", "contrib/*") for file in ROOT.glob(f"{pattern}/pyproject.toml")
)
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]


def project_in(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]


@pytest.fixture
def repository(tmp_path):
    return copy_repository(tmp_path / "repository")


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_plugin_brings_its_siblings_and_more_come_from_the_same_commit(installer, repository, tmp_path):
    first = git(repository, "rev-parse", "HEAD")
    git(repository, "commit", "--quiet", "--allow-empty", "--message", "Second")
    environment = Environment(tmp_path / "environment", installer)
    environment.install(url_of(repository, "plugins/scale", first))
    assert environment.origins() == dict.fromkeys(["graftwork", "cpu", "scale"], first)

    assert "Run `graftwork install lora`" in environment.graftwork("show", "lora", code=2)
    assert ("uv pip install" in environment.graftwork("install", "lora")) == (installer == "uv")
    assert environment.origins() == dict.fromkeys(["graftwork", "cpu", "scale", "lora"], first)
    assert "graftwork-lora" in environment.graftwork("list", "adapters")


@pytest.mark.parametrize("pinned", [False, True], ids=["by its branch", "as pip freeze writes them"])
def test_plugins_that_share_or_are_siblings_install_in_one_command(pinned, repository, tmp_path):
    commit, environment = git(repository, "rev-parse", "HEAD"), Environment(tmp_path / "environment")
    folders = ("plugins/lora", "contrib/muon", "kernel")
    environment.install(*(url_of(repository, folder, commit if pinned else None) for folder in folders))
    assert environment.origins() == dict.fromkeys(["graftwork", "lora", "muon"], commit)


def test_a_clone_installs_from_its_own_files_and_extras_bring_their_siblings(repository, tmp_path):
    git(repository, "remote", "add", "origin", "https://example.invalid/graftwork")
    environment = Environment(tmp_path / "environment")
    environment.install(repository / "plugins/lora")
    environment.graftwork("install", "lora[peft]")
    folders = {"graftwork": "kernel", "lora": "plugins/lora", "hf": "plugins/hf"}
    assert environment.origins() == {name: (repository / folder).as_uri() for name, folder in folders.items()}


def test_wheels_for_release_require_versions_and_install_from_their_folder(repository, tmp_path):
    wheels = tmp_path / "wheels"
    for folder in ("kernel", "plugins/lora", "contrib/muon"):  # by way of a source distribution
        command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", wheels, repository / folder]
        subprocess.run(command + ["--wheel"] * (folder != "plugins/lora"), check=True, capture_output=True)
    with zipfile.ZipFile(wheels / f"graftwork_lora-{VERSION}-py3-none-any.whl") as wheel:
        metadata = wheel.read(f"graftwork_lora-{VERSION}.dist-info/METADATA").decode()
    assert re.findall(r"Requires-Dist: (graftwork[^;\n]*)", metadata) == [
        f"graftwork~={VERSION}",
        f"graftwork-hf~={VERSION}",
    ]

    environment = Environment(tmp_path / "environment")
    environment.install("--find-links", wheels, "graftwork-lora")
    assert "--from" in environment.graftwork("install", "muon", code=2)
    assert "graftwork_sweep-" in environment.graftwork("install", "sweep", "--from", wheels, code=2)
    environment.graftwork("install", "muon", "--from", wheels)
    assert environment.origins().keys() == {"graftwork", "lora", "muon"}


def test_the_catalogue_is_what_the_packages_declare_and_register(monkeypatch):
    monkeypatch.delenv("GRAFTWORK_DISABLE", raising=False)
    get_registry.cache_clear()
    offers, packages = get_registry().offers, first_party.packages()
    get_registry.cache_clear()
    assert sorted(ROOT / entry["folder"] for entry in packages.values()) == FOLDERS
    kinds = {kind for entry in packages.values() for kind in entry.get("offers", ())}
    for name, entry in packages.items():
        project = project_in(ROOT / entry["folder"])
        assert project["name"] == f"graftwork-{name}"
        assert entry.get("extras", {}).keys() == project.get("optional-dependencies", {}).keys()
        assert importlib.metadata.version(project["name"]) == VERSION
        own = [(offer.kind, offer.component.name) for offer in offers if offer.plugin.distribution == project["name"]]
        listed = {(kind, each) for kind, names in entry.get("offers", {}).items() for each in names}
        assert listed == {(kind, each) for kind, each in own if kind in kinds and not each.startswith("_")}


def test_the_root_package_and_uvs_workspace_name_every_package():
    root = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    names = {"graftwork", *(project_in(folder)["name"] for folder in FOLDERS)}
    assert {each.partition("[")[0] for each in root["project"]["dependencies"]} == names
    assert root["tool"]["uv"]["sources"].keys() == names


def test_every_install_command_in_messages_and_docs_names_something_that_exists():
    from graftwork.cli.install import _requirement_for

    files = [*ROOT.glob("docs/**/*.md"), ROOT / "README.md"]
    files += [
        file for folder in (ROOT / "kernel", *FOLDERS) for kind in ("py", "md") for file in folder.rglob(f"*.{kind}")
    ]
    names = set()
    for file in files:
        text = file.read_text("utf-8")
        assert not re.search(r"pip install ['\"]?graftwork(-\w+)?(\[.*\])?['\"`\n]", text), file
        names.update(re.findall(r"graftwork install \\?\"?([a-z][\w\[\],-]*)(?=[\\\"`\n])", text))
    assert len(names) > 10
    for name in names:
        _requirement_for(name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", "run"], "Run `graftwork install report`"),
        (["train", "dpo", "--data", "x"], "Run `graftwork install chat`"),
        (["install", "lroa"], 'Did you mean "lora"?'),
        (["install", "audio[juge]"], 'Did you mean "audio[judge]"?'),
        (["install", "judge"], "matcha[judge], audio[judge]"),
        (["install", "requests"], "other people's plugins with pip"),
    ],
)
def test_what_is_missing_or_unknown_is_named(arguments, message, cli, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [])
    get_registry.cache_clear()
    result = cli(*arguments)
    get_registry.cache_clear()
    assert result.code == 2
    assert message in result.err


def test_the_list_of_what_is_available_says_what_is_installed(cli):
    rows = {row["name"]: row["installed"] for row in json.loads(cli("list", "--available", "--json").out)}
    assert rows["matcha"] and rows["audio[judge]"]
    assert rows["report[mlflow]"] == (first_party.installed("mlflow") is not None)
