import os
import re
import site
import subprocess
import sys
from pathlib import Path

import settings_reference

ROOT = Path(__file__).parents[1]


def test_the_settings_reference_is_current():
    assert settings_reference.PAGE.read_text("utf-8") == settings_reference.page(), "run tests/settings_reference.py"


def test_links_lead_to_files_and_the_home_page_lists_every_page():
    home = ROOT / "docs/index.md"
    manual = [page for page in ROOT.glob("docs/**/*.md") if page != home]
    pages = [home, *manual, *ROOT.glob("*.md")]
    links = {
        (page.parent / link).resolve()
        for page in pages
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    }
    assert [link for link in links if not link.exists()] == []
    assert [page.name for page in manual if f"({page.relative_to(home.parent)})" not in home.read_text("utf-8")] == []


def test_the_tutorials_commands_work(tmp_path):
    """In an environment of its own that sees this one's packages, so that pip changes nothing here."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    packages, programs = next((tmp_path / "env").glob("lib/*/site-packages")), tmp_path / "env/bin"
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    for name in ("graftwork", "pip", "pytest"):
        (programs / name).write_text(f'#!/bin/sh\nexec "{programs}/python" -m {name} "$@"\n')
        (programs / name).chmod(0o755)
    # To pip, 0 means that isolation is off.
    environment = os.environ | {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "PIP_NO_BUILD_ISOLATION": "0",
        "PIP_NO_INDEX": "1",
    }

    output = ""
    page = (ROOT / "docs/plugin-tutorial.md").read_text("utf-8")
    for language, title, block in re.findall(
        r'^```(\w+)(?: title="(\S+)")?\n(.*?)^```', page, re.MULTILINE | re.DOTALL
    ):
        if title:
            (tmp_path / title).write_text(block)
        elif language == "sh":
            done = subprocess.run(["sh", "-ec", block], cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            output += done.stdout
    assert re.search(r"^spot +graftwork-spot", output, re.MULTILINE)
    assert "1 passed" in output
    assert output.count('{"id": "1", "answer": 1}') == 2
