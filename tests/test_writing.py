"""Every command that writes, against a user's files, a kill at any moment, and a full disk."""

import os
import resource
import shutil
import sys
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import jobs
import public_surface
import pytest
import soundfile
import torch
import transformers

import graftwork
from graftwork import RunFolder, UserError
from graftwork.cli import main
from graftwork_audio.corpus import CorpusSettings, read_corpus
from graftwork_retrieval import Index
from graftwork_sweep.launcher import Launcher

TESTS = Path(__file__).parent
MINE = b"the user's own bytes"
_watchers = []


def _audit(event, arguments):
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if _watchers and (is_write or event in ("os.rename", "os.remove", "shutil.rmtree")):
        watcher = _watchers.pop()  # it may write too
        try:
            watcher(os.path.abspath(str(arguments[0])))
        finally:
            _watchers.append(watcher)


sys.addaudithook(_audit)


@contextmanager
def before_each_change(folder, action):
    """Calls `action` before Python writes, renames or deletes anything in `folder`."""
    _watchers.append(lambda path: path.startswith(str(folder)) and action())
    try:
        yield
    finally:
        _watchers.clear()


def cli(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code or 0


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    named = {path.relative_to(folder): path for path in files}
    return {name: path.read_bytes() for name, path in named.items() if not any(p[0] == "." for p in name.parts)}


@dataclass
class Writer:
    """`first` and `second` write different results to the path that they are given, and return the exit code."""

    first: Callable
    second: Callable
    require_usable: Callable
    name: str = "out"


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch, _):
        return (self.slope * batch - 2 * batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.25)


def fit(out, epochs):
    from lightning.pytorch import LightningModule

    import graftwork_lightning

    module, loader = type("Line", (Line, LightningModule), {})(), torch.utils.data.DataLoader(torch.ones(2, 1), 2)
    try:
        graftwork_lightning.fit(module, loader, out=out, settings={"train.epochs": epochs})
    except UserError:
        return 2
    return 0


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    home = tmp_path_factory.mktemp("inputs")
    job, _ = jobs.arguments("retrieval", home / "retrieval")
    run = graftwork.train(**jobs.changed(job, {"train.steps": 0}), out=home / "run-0").path
    unevaluated = {"train.steps": 2, "train.evaluate_every": 0}  # or the base might be the best of both runs
    other = graftwork.train(**jobs.changed(job, unevaluated), out=home / "run-2").path
    for name, count in [("few", 3), ("more", 5)]:
        (home / name).mkdir()
        for number in range(count):
            (home / name / f"{number}.md").write_text(f"Shelf {number} holds jam.")
    (home / "numbers.txt").write_text("1\n2\n3\n4\n5\n6\n")
    swept = ["swept", "--plugin", TESTS / "contrib/sweep/swept_task.py", "--data", home / "numbers.txt"]
    recordings = TESTS / "formats/corpus-1/recordings"

    def command(*arguments):
        return lambda out: cli(*arguments, "--out", out)

    def has_lines(file):
        assert file.read_text().rstrip().endswith(("}", "</html>"))

    def has_clips(out):
        source = graftwork.Source(out)
        assert len(list(read_corpus(source, CorpusSettings()))) >= 3 and not source.problems
        assert all(soundfile.info(clip).frames for clip in out.glob("wavs/*.wav"))

    def has_page(out):
        has_lines(out / "index.html")

    def audit(heard):
        def run(out):
            # A Whisper that hears other words, so that every clip is flagged.
            deaf = SimpleNamespace(code=str, transcribe=lambda waves, *_: [heard] * len(waves))
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("graftwork_audio.audit.listening.Transcriber", lambda *_: deaf)
                patch.setattr("graftwork_audio.audit.listening.VoiceEncoder", lambda: None)
                return cli("audit", "--data", recordings.parent / "corpus", "--out", out)

        return run

    def has_hits(out):
        assert len(Index(out, run=run).search("jam")) in (3, 5)

    def has_checkpoint(run):
        assert graftwork.run.checkpoints.latest_intact(run)[0] and RunFolder(run).manifest()

    return {
        "train": Writer(command("train", *swept), lambda out: cli("resume", out, "train.steps=3"), has_checkpoint),
        "fit": Writer(lambda out: fit(out, 1), lambda out: fit(out, 2), has_checkpoint),
        "sweep": Writer(
            command("sweep", *swept, "task.x=1,2"),
            command("sweep", *swept, "task.x=1,2,3"),
            lambda out: [has_lines(out / "sweep.json"), has_checkpoint(out / "task.x=2")],
        ),
        "predict": Writer(
            command("predict", run, "--text", "abc"),
            command("predict", run, "--text", "def"),
            lambda out: has_lines(out / "predictions.jsonl"),
        ),
        "evaluate": Writer(
            command("evaluate", run, "--data", job["data"]),
            command("evaluate", run, "--data", job["data"], "--split", "train"),
            lambda out: has_lines(out / "queries.jsonl"),
        ),
        "export": Writer(
            command("export", run, "--format", "sentence-transformers"),
            command("export", other, "--format", "sentence-transformers"),
            transformers.AutoModel.from_pretrained,
        ),
        "mine": Writer(
            command("mine", run, "--data", job["data"]),
            command("mine", other, "--data", job["data"]),
            has_lines,
            "x.jsonl",
        ),
        "report": Writer(command("report", run), command("report", other), has_lines, "page.html"),
        "cut": Writer(command("cut", recordings), command("cut", recordings, "--max-seconds", 2), has_clips),
        "audit": Writer(audit("one"), audit("two"), has_page),
        "index": Writer(
            command("index", run, "--data", home / "few"),
            command("index", run, "--data", home / "more", "--update"),
            has_hits,
        ),
    }


COMMANDS = ["train", "fit", "sweep", "predict", "evaluate", "export", "mine", "report", "cut", "audit", "index"]


def test_no_command_with_an_output_path_is_left_out():
    having = {command for command, flags in public_surface.flags().items() if "--out" in flags}
    # demo writes a run as train does, check writes nothing, and new refuses every path that exists.
    assert having - {"demo", "check", "new"} == {*COMMANDS} - {"fit"}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_the_users_files_and_its_earlier_output(command, writers, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Launcher, "run", lambda _, trial: trial() and None)  # trials run in this process
    writer = writers[command]

    def copy_of(folder, name):
        return Path(shutil.copytree(folder, tmp_path / name, symlinks=True))

    earlier = tmp_path / "earlier"
    assert writer.first(earlier / writer.name) == 0
    written = contents(earlier)

    # The user has files under the very names that the command wants.
    theirs = tmp_path / "theirs"
    for name in written:
        (theirs / name).parent.mkdir(parents=True, exist_ok=True)
        (theirs / name).write_bytes(MINE)
    assert writer.first(theirs / writer.name) == 2
    assert contents(theirs) == dict.fromkeys(written, MINE)

    # From here on, a file of the user's lies among the earlier output.
    notes = Path("out/notes.txt" if writer.name == "out" else "notes.txt")
    (earlier / notes).write_bytes(MINE)
    assert writer.first(copy_of(earlier, "twice") / writer.name) == (2 if command == "train" else 0)
    assert contents(tmp_path / "twice")[notes] == MINE

    # A copy from before each change is what a kill at that moment leaves.
    again, killed = copy_of(earlier, "again"), []
    with before_each_change(again, lambda: killed.append(copy_of(again, f"killed-{len(killed)}"))):
        assert writer.second(again / writer.name) == 0
    assert contents(again) != contents(earlier) and len(killed) >= 2
    distinct = {repr(sorted(contents(folder).items())): folder for folder in [*killed, again]}
    for folder in distinct.values():
        assert contents(folder)[notes] == MINE
        writer.require_usable(folder / writer.name)
    halfway = killed[len(killed) // 2]
    assert writer.second(halfway / writer.name) == 0
    writer.require_usable(halfway / writer.name)

    # The system refuses every further byte, from native code too, once the command starts on its output.
    full, limits = copy_of(earlier, "full"), resource.getrlimit(resource.RLIMIT_FSIZE)
    capsys.readouterr()
    try:
        with before_each_change(full, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8, limits[1]))):
            assert writer.second(full / writer.name) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert command == "fit" or "cannot write" in capsys.readouterr().err
    assert contents(full) == contents(earlier)
