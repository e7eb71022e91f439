"""`./run package [resolve | train | scaffold | set_up]`: installs from a git repository and from wheels."""

import json
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from installing import ROOT, UV, Environment, copy_repository, git, url_of

from graftwork.first_party import packages

FOLDERS = {"graftwork": "kernel"} | {name: entry["folder"] for name, entry in packages().items()}
CONSTRAINTS = ["--constraint", ROOT / "constraints.txt"]
QUICKLY = {
    "retrieval": ["task.max_length=16"],
    "matcha": ["task.front_end=phonemes"],
    "text2semantic": ["task.front_end=phonemes"],
    "chat": [],
}


def resolve(repository, scratch):
    """Each package alone, all of them, and wheels. Other libraries are already installed, so this takes minutes."""
    commit, wheels = git(repository, "rev-parse", "HEAD"), scratch / "wheels"
    subprocess.run([UV, "build", "--quiet", "--all-packages", "--out-dir", wheels], cwd=repository, check=True)
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", scratch / "pip", "pip"], check=True)
    for installer in ("pip", "newest pip", "uv"):
        environment = Environment(scratch / installer.replace(" ", "-"), installer)
        if installer == "newest pip":
            environment.variables["PYTHONPATH"] = str(scratch / "pip")
        cases = [([url_of(repository, folder)], {name}, commit) for name, folder in FOLDERS.items()]
        for pair in (("matcha", "retrieval"), ("chat", "lora")):
            cases.append(([url_of(repository, FOLDERS[name]) for name in pair], set(pair), commit))
        cases.append(([url_of(repository, "plugins/matcha", commit)], {"matcha"}, commit))
        cases.append(([url_of(repository)], set(FOLDERS), commit))
        cases.append(([repository], set(FOLDERS), repository.as_uri()))
        cases.append((["--find-links", wheels, "graftwork-matcha"], {"matcha"}, ""))
        for arguments, wanted, origin in cases:
            environment.install(*arguments)
            origins = environment.origins()
            assert wanted | {"graftwork"} <= origins.keys(), origins
            assert all((each or "").startswith(origin) for each in origins.values()), origins
            print(
                f"{installer}: {str(arguments[-1]).rpartition('/repository')[2] or '.'} brings {len(origins)}",
                flush=True,
            )
            for entry in environment.site.glob("*graftwork*"):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def empty_environment(folder):
    venv.create(folder, with_pip=True, symlinks=True)

    def run(program, *arguments):
        command = [folder / "bin" / program, *arguments]
        return subprocess.run(command, check=True, cwd=folder, stdout=subprocess.PIPE, text=True).stdout

    return run


def train(repository, scratch):
    """One pip command, and then training; then LoRA."""
    for task, settings in QUICKLY.items():
        run = empty_environment(scratch / task)
        run("pip", "install", "--quiet", *CONSTRAINTS, url_of(repository, FOLDERS[task]))
        run("graftwork", "demo", task, "--out", "first", "train.steps=2", *settings)
        run("graftwork", "install", "lora")
        data = json.loads((scratch / task / "first/run.json").read_text())["data"]["path"]
        run("graftwork", "train", task, "--data", data, "--base", "first", "adapter=lora", "train.steps=2")
        print(f"{task} trains, and then with LoRA", flush=True)
        shutil.rmtree(scratch / task)


def scaffold(repository, scratch):
    run = empty_environment(scratch / "scaffold")
    run("pip", "install", "--quiet", *CONSTRAINTS, url_of(repository, "kernel"), "pytest")
    assert run("graftwork", "list", "tasks") == ""
    run("graftwork", "install", "cpu", "formats")
    for kind in ("task", "adapter", "optimizer", "device"):
        folder = run("graftwork", "new", f"new-{kind}", "--kind", kind).strip()
        run("pip", "install", "--quiet", f"./{folder}")
        run("pytest", folder)
    print(run("graftwork", "doctor"))


def set_up(repository, scratch):
    """`./run setup` in a new clone, where none of the packages is installed yet."""
    for name in ("run", "constraints.txt"):
        shutil.copy(ROOT / name, repository)
    subprocess.run([sys.executable, repository / "run", "setup"], check=True)
    subprocess.run([repository / ".venv/bin/graftwork", "doctor"], check=True)


if __name__ == "__main__":
    for check in (resolve, train, scaffold, set_up):
        if sys.argv[1:] in ([], [check.__name__]):
            with tempfile.TemporaryDirectory() as folder:
                check(copy_repository(Path(folder, "repository")), Path(folder))
