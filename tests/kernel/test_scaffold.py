import runpy
import tomllib
from importlib.metadata import version

import pytest
import yaml
from packaging.requirements import Requirement


@pytest.mark.parametrize("kind", ["task", "adapter", "optimizer", "device"])
def test_a_new_plugin_is_found_and_passes_its_own_test(kind, cli, install, tmp_path, monkeypatch):
    """`./run package` installs one with pip; here its entry point is put on the path by hand."""
    monkeypatch.chdir(tmp_path)
    assert cli("new", f"my-{kind}", "--kind", kind).out == f"graftwork-my-{kind}\n"
    folder = tmp_path / f"graftwork-my-{kind}"
    (module,) = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["entry-points"]["graftwork"].values()
    kernel = Requirement(tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"][0])
    assert kernel.specifier.contains(version("graftwork")) and not kernel.specifier.contains("0.99")
    workflow = yaml.safe_load((folder / ".github/workflows/test.yml").read_text())
    assert workflow["jobs"]["test"]["steps"][-1] == {"run": "pytest"}
    monkeypatch.syspath_prepend(folder / "src")
    install(f"new_{kind}", f"from {module} import *")

    assert f"my-{kind}" in cli("list", f"{kind}s").out
    runpy.run_path(next((folder / "tests").iterdir()))["test_keeps_the_contract"]()
    if kind == "task":
        assert '{"id": "2", "label": "finnish"}' in cli("demo", "my-task").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["../x"], "cannot name"), (["sgd", "--kind", "optimizer"], "is taken"), (["a", "--kind", "tsk"], '"task"')],
)
def test_a_bad_name_or_kind_writes_nothing(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("new", *arguments)
    assert (result.code, message in result.err, list(tmp_path.iterdir())) == (2, True, [])
