"""The user docs are the promise: what they show exists, and what is exported is in them."""

import inspect
import pkgutil
import re

import public_surface
import pytest

from graftwork.registry import get_registry

DOCS = "\n".join(public_surface.pages().values())


@pytest.fixture(autouse=True)
def _installed_plugins_only():
    get_registry.cache_clear()


def test_every_exported_name_and_hook_is_documented():
    words = set(re.findall(r"\w+", DOCS))
    names = [name for _, name in public_surface.exported()]
    hooks = [name for name in vars(get_registry().hook) if name.startswith("graftwork_")]
    assert len(names) > 100
    assert [name for name in [*names, *hooks] if name not in words] == []


def test_every_documented_path_and_import_exists():
    packages = "|".join(
        path.name for path in public_surface.ROOT.glob("**/src/graftwork*") if ".venv" not in path.parts
    )
    paths = set(re.findall(rf"(?<![\w./@-])(?:{packages})(?:\.[A-Za-z]\w*)+", DOCS))
    for module, names in re.findall(rf"from ((?:{packages})[\w.]*) import ([\w, ]+)", DOCS):
        paths |= {f"{module}.{name.strip()}" for name in names.split(",")}
    assert len(paths) > 40
    for path in paths:
        pkgutil.resolve_name(path)


def test_every_documented_member_exists():
    classes = {name: getattr(module, name) for module, name in public_surface.exported()}
    members = {(name, member) for name, member in re.findall(r"`([A-Z]\w+)\.([A-Za-z]\w*)", DOCS) if name in classes}
    assert len(members) > 30
    for name, member in members:
        sources = (inspect.getsource(cls) for cls in classes[name].__mro__ if cls.__module__.startswith("graftwork"))
        assert hasattr(classes[name], member) or re.search(rf"\b{member}(: | = |, )", "".join(sources)), (name, member)


def test_every_documented_command_line_has_real_flags():
    flags = public_surface.flags()
    lines = re.findall(r"graftwork ([a-z]+)( [^`\n#|]*--[^`\n#|]*)", DOCS)
    assert len(lines) > 40
    for command, rest in lines:
        assert set(re.findall(r" (--[a-z-]+)", rest)) <= flags[command] | {"--plugin", "--help", "--debug"}, rest
