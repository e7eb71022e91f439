"""The project's checks. They run in the environment that `./run setup` makes; `./run test` runs the default ones."""

import os
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "docs", "tests"]

ROOT = Path(__file__).parent
PACKAGES = sorted(
    file.parent for pattern in ("kernel", "plugins/*", "contrib/*") for file in ROOT.glob(f"{pattern}/pyproject.toml")
)
IN_PARALLEL = ["-q", f"--numprocesses={min(8, os.cpu_count() or 1)}", "--dist=worksteal"]
BENCHMARKS = [
    "retrieval_training",
    "retrieval_training --precision bf16",
    "retrieval_encoding",
    "retrieval_large_batch",
    "retrieval_index",
    "rerank_training",
    "matcha_step --precision fp32",
    "matcha_synthesis",
    "speech_lm_step",
    "speech_lm_step --precision bf16",
    "text2semantic_step",
    "text2semantic_step --job digits --warm-up 10 --steps 100",
    "chat_step",
    "generation",
    "kernel_overhead",
    "data_scale",
    "resume_scale",
    "start_up",
]


def python(session: nox.Session, *arguments: object) -> None:
    # Without cached bytecode, each of the many processes that tests start would compile every module again.
    session.run(sys.executable, *map(str, arguments), env={"PYTHONDONTWRITEBYTECODE": ""})


@nox.session
def lint(session: nox.Session) -> None:
    python(session, "-m", "ruff", "check", ".", "run")
    python(session, "-m", "ruff", "format", "--check", ".", "run")
    session.run(str(Path(sys.executable).with_name("lint-imports")))


@nox.session
def types(session: nox.Session) -> None:
    python(session, "-m", "mypy", *(package.relative_to(ROOT) / "src" for package in PACKAGES))


@nox.session
def docs(session: nox.Session) -> None:
    session.env["NO_MKDOCS_2_WARNING"] = "1"  # the theme's notice about its successor
    python(session, "-m", "mkdocs", *(session.posargs or ["build"]))


@nox.session
def tests(session: nox.Session) -> None:
    python(session, "-m", "pytest", *(session.posargs or IN_PARALLEL))


@nox.session
def quick(session: nox.Session) -> None:
    lines = (ROOT / "tests/quick.txt").read_text(encoding="utf-8").splitlines()
    python(session, "-m", "pytest", *IN_PARALLEL, *(f"tests/{line}" for line in lines if not line.startswith("#")))


@nox.session
def soak(session: nox.Session) -> None:
    """Every task in every layout, stopped by real signals; and 120 kills at random moments."""
    python(
        session,
        "-m",
        "pytest",
        "-m",
        "soak or not soak",
        "-rP",
        "--show-capture=stdout",
        "tests/test_reliability.py",
        *session.posargs,
    )


@nox.session
def bench(session: nox.Session) -> None:
    """All benchmarks; or those whose names begin with the first argument. Further arguments go to each."""
    named = bool(session.posargs) and not session.posargs[0].startswith("-")
    for name, *options in map(str.split, BENCHMARKS):
        if not named or name.startswith(session.posargs[0]):
            python(session, f"tests/benchmarks/{name}.py", *options, *session.posargs[named:])


@nox.session
def package(session: nox.Session) -> None:
    """Every way to install every package, with three installers; then real installs into empty environments."""
    python(session, "tests/check_installs.py", *session.posargs)
