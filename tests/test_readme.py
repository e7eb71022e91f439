"""The README's four paths as they are printed, but on tiny models and for two steps."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tiny
import torch
import transformers
from jobs.matcha import TINY

ROOT = Path(__file__).parents[1]


def block(heading):
    return re.search(rf"^## {heading}\n.*?^```\w+\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.M | re.S)[1]


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """Runs a section's commands in an empty folder, and gives the last one's output."""
    monkeypatch.chdir(tmp_path)

    def run(heading, models, settings):
        for line in block(heading).splitlines():
            program, *arguments = (models.get(word, word) for word in shlex.split(line))
            result = cli(*arguments, *(["train.steps=2", *settings] if arguments[0] == "train" else []))
            assert (program, result.code) == ("graftwork", 0), result.err
        return result.out

    return run


def test_search_your_documents(follow, tmp_path):
    (tmp_path / "docs").mkdir()
    for number in range(30):
        text = "The spare key is here." if number == 7 else f"Shelf {number} holds {number**2} jars of jam."
        (tmp_path / f"docs/{number}.md").write_text(text)
    config = tiny.encoder(num_labels=1).config
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained("reranker")
    tiny.tokenizer().save_pretrained("reranker")
    models = {"intfloat/e5-small-v2": tiny.encoder_folder("encoder"), "cross-encoder/ms-marco-MiniLM-L6-v2": "reranker"}
    hits = follow("Search your documents", models, []).splitlines()
    assert len(hits) == 10 and all(re.search(r" \d+\.md#", hit) for hit in hits)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_make_a_voice(follow, tmp_path):
    (tmp_path / "recordings").mkdir()
    parts, cues = [], []
    for number, text in enumerate(["Good morning to you all.", "The boat is on the lake."], start=1):
        subprocess.run(["espeak-ng", "-z", "-w", "one.wav", text], check=True)
        samples, rate = soundfile.read("one.wav")
        parts += [np.zeros(rate), samples, np.zeros(3 * rate - len(samples))]
        start, end = (f"00:00:{4 * number - 3 + at:06.3f}".replace(".", ",") for at in (0, len(samples) / rate))
        cues.append(f"{number}\n{start} --> {end}\n{text}\n")
    soundfile.write("recordings/talk.wav", np.concatenate(parts), rate)
    Path("recordings/talk.srt").write_text("\n".join(cues))
    smaller = TINY | {"task.decoder_layers": 0, "train.holdout": 0}
    follow("Make a voice", {}, [f"{key}={value}" for key, value in smaller.items()])
    assert len(Path("corpus/metadata.jsonl").read_text().splitlines()) == 2
    assert soundfile.info("said/1.wav").samplerate == 22050
    assert json.loads(Path("voice/voice.onnx.json").read_text())["espeak"]["voice"].startswith("en")


def test_bring_your_lightning_code(tmp_path, monkeypatch):
    from lightning.pytorch import LightningModule

    class Line(LightningModule):
        def __init__(self):
            super().__init__()
            self.slope = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch, _):
            return (self.slope * batch - 2 * batch).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.25)

    monkeypatch.chdir(tmp_path)
    loader = torch.utils.data.DataLoader(torch.ones(4, 1), 2)
    names = {"module": Line(), "train_loader": loader, "val_loader": loader}
    exec(block("Bring your Lightning code"), names)
    assert names["module"].slope.item() == 2 - 2 * 0.5**6  # each of six steps halves the error


def test_write_a_plugin_is_the_start_of_the_tutorial_whose_commands_are_run():
    assert f"```sh\n{block('Write a plugin')}```" in (ROOT / "docs/plugin-tutorial.md").read_text("utf-8")
