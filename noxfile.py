"""The project's checks. They run in the environment that `./run setup` makes; `./run test` runs the first three."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "tests"]

ROOT = Path(__file__).parent
URL = ROOT.as_uri().replace("file://", "file://localhost", 1)  # older pips take no URL without a host
MEMBERS = sorted(
    file.parent for pattern in ("kernel", "plugins/*", "contrib/*") for file in ROOT.glob(f"{pattern}/pyproject.toml")
)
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
    "generation",
    "kernel_overhead",
    "data_scale",
    "resume_scale",
    "start_up",
]


def python(session: nox.Session, *arguments: object) -> None:
    session.run(sys.executable, *map(str, arguments))


@nox.session
def lint(session: nox.Session) -> None:
    python(session, "-m", "ruff", "check", ".", "run")
    python(session, "-m", "ruff", "format", "--check", ".", "run")
    session.run(str(Path(sys.executable).with_name("lint-imports")))


@nox.session
def types(session: nox.Session) -> None:
    python(session, "-m", "mypy", *(member.relative_to(ROOT) / "src" for member in MEMBERS))


@nox.session
def tests(session: nox.Session) -> None:
    workers = min(8, os.cpu_count() or 1)
    python(session, "-m", "pytest", *(session.posargs or ["-q", f"--numprocesses={workers}", "--dist=worksteal"]))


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


def resolve_with_old_and_new_pip(session: nox.Session) -> None:
    """The README's ways to install, with the pip that Python brings and then with the newest."""
    with tempfile.TemporaryDirectory() as scratch, session.chdir(scratch):
        python(session, "-m", "venv", "env")
        pip = ["env/bin/python", "-m", "pip", "install", "--quiet"]
        for _ in range(2):
            for target in ([str(ROOT)], [f"git+{URL}"], readme_requirements()):
                session.run(*pip, "--dry-run", "--constraint", str(ROOT / "constraints.txt"), *target, external=True)
            session.run(*pip, "--upgrade", "pip", external=True)


def readme_requirements() -> list[str]:
    """Those of the README's command for one plugin, which takes the last commit."""
    command = re.findall(r'^pip install ("graftwork @.*?)(?=\n```)', (ROOT / "README.md").read_text(), re.M | re.S)[0]
    return shlex.split(command.replace("\\\n", "").replace("$URL", URL))


@nox.session
def package(session: nox.Session) -> None:
    """Build every wheel into dist/, and install them step by step in a new environment outside the checkout."""
    resolve_with_old_and_new_pip(session)
    for member in MEMBERS:
        python(session, "-m", "build", "--no-isolation", "--quiet", "--outdir", ROOT / "dist", member)
    with tempfile.TemporaryDirectory() as scratch, session.chdir(scratch):
        python(session, "-m", "venv", "env")

        def run(program: str, *arguments: object) -> str:
            return subprocess.run(
                [f"env/bin/{program}", *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True
            ).stdout

        def install(*names: str) -> None:
            wheels = [max((ROOT / "dist").glob(f"{name}-*.whl"), key=os.path.getmtime) for name in names]
            run("pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", *wheels, "pytest")

        install("graftwork")
        assert run("graftwork", "list", "tasks") == ""
        install("graftwork_formats", "graftwork_cpu")
        for kind in ("task", "adapter", "optimizer", "device"):
            folder = run("graftwork", "new", f"new-{kind}", "--kind", kind).strip()
            run("pip", "install", "--quiet", f"./{folder}")
            run("pytest", folder)
        run("graftwork", "demo", "new-task")

        run("pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", *readme_requirements())
        install("graftwork_lora")
        assert "retrieval" in run("graftwork", "list", "tasks")
        run("graftwork", "demo", "retrieval", "--out", "run", "adapter=lora", "train.steps=2", "task.max_length=16")
        run("graftwork", "predict", "run", "--text", "a question")

        install(*(file.name.partition("-")[0] for file in (ROOT / "dist").glob("*.whl")))
        print(run("graftwork", "doctor"))
