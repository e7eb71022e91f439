import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
SOURCE = ROOT / "plugins" / "audio" / "src"


def documented():
    readme = (SOURCE.parent / "README.md").read_text(encoding="utf-8")
    table = readme.partition("## Public names")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `([\w.]+)` \|(.*?)\|", table, re.MULTILINE)
    return {(f"graftwork_audio.{module}", name) for module, names in rows for name in re.findall(r"`(\w+)", names)}


def nodes(file):
    return ast.walk(ast.parse(file.read_text(encoding="utf-8")))


def test_the_readme_lists_what_the_modules_export():
    exported = {
        (".".join(file.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"), name)
        for file in SOURCE.rglob("*.py")
        for node in nodes(file)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
        for name in ast.literal_eval(node.value)
    }
    assert exported == documented()


def test_the_speech_tasks_import_public_names_alone():
    imported = {
        (node.module, alias.name)
        for file in ROOT.glob("plugins/*/src/**/*.py")
        if SOURCE not in file.parents
        for node in nodes(file)
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("graftwork_audio")
        for alias in node.names
    }
    assert imported and imported <= documented()
