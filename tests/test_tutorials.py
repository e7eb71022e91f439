"""The tutorials' commands as they are printed, but on tiny models and for two steps. The README repeats them."""

import json
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tiny
import torch
import transformers
from jobs.matcha import TINY
from tiny_chat import write_chat_base

import graftwork
from graftwork_audio.espeak_library import SAMPLE_RATE, Synthesizer

ROOT = Path(__file__).parents[1]


def block(heading):
    return re.search(rf"^## {heading}\n.*?^```\w+\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.M | re.S)[1]


def blocks(tutorial, language):
    """Each with its title, if it has one."""
    page = (ROOT / f"docs/tutorials/{tutorial}.md").read_text("utf-8")
    return re.findall(rf'^```{language}(?: title="(\S+)")?\n(.*?)^```', page, re.M | re.S)


def commands(tutorial):
    return [shlex.split(line) for _, text in blocks(tutorial, "sh") for line in text.splitlines()]


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """Runs a tutorial in an empty folder, and gives each graftwork command's output by its name."""
    monkeypatch.chdir(tmp_path)

    def run(tutorial, models, settings):
        for title, text in blocks(tutorial, "python"):
            Path(title).write_text(text)
        printed = {}
        for words in commands(tutorial):
            program, *arguments = (models.get(word, word) for word in words)
            if program == "python":
                runpy.run_path(arguments[0], run_name="__main__")
                continue
            result = cli(*arguments, *(["train.steps=2", *settings] if arguments[0] == "train" else []))
            assert (program, result.code) == ("graftwork", 0), result.err
            printed[arguments[0]] = result.out
        return printed

    return run


@pytest.mark.parametrize(
    ("heading", "tutorial"),
    [("Search your documents", "search"), ("Make a voice", "voice"), ("Fine-tune a chat model", "chat")],
)
def test_the_readmes_commands_are_a_tutorials(heading, tutorial):
    def without_numbers_and_texts(words):
        return [word for word in words if not re.search(r"=\d| ", word)]

    theirs = [without_numbers_and_texts(words) for words in commands(tutorial)]
    for line in block(heading).splitlines():
        assert without_numbers_and_texts(shlex.split(line)) in theirs


def test_search_your_documents(follow, tmp_path):
    (tmp_path / "docs").mkdir()
    for number in range(30):
        text = "The spare key is here." if number == 7 else f"Shelf {number} holds {number**2} jars of jam."
        (tmp_path / f"docs/{number}.md").write_text(text)
    config = tiny.encoder(num_labels=1).config
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained("reranker")
    tiny.tokenizer().save_pretrained("reranker")
    models = {"intfloat/e5-small-v2": tiny.encoder_folder("encoder"), "cross-encoder/ms-marco-MiniLM-L6-v2": "reranker"}
    Path("questions.csv").write_text("question,source\nwhere is the spare key?,7.md\n")
    printed = follow("search", models, ["task.max_length=32"])
    assert "hybrid" in printed["evaluate"]
    hits = printed["search"].splitlines()
    assert len(hits) == 10 and all(re.search(r" \d+\.md#", hit) for hit in hits)


def test_make_a_voice(follow, tmp_path):
    (tmp_path / "recordings").mkdir()
    parts, cues = [], []
    for number, text in enumerate(["Good morning to you all.", "The boat is on the lake."], start=1):
        samples, rate = Synthesizer().speak(text), SAMPLE_RATE
        parts += [np.zeros(rate), samples, np.zeros(3 * rate - len(samples))]
        start, end = (f"00:00:{4 * number - 3 + at:06.3f}".replace(".", ",") for at in (0, len(samples) / rate))
        cues.append(f"{number}\n{start} --> {end}\n{text}\n")
    soundfile.write("recordings/talk.wav", np.concatenate(parts), rate)
    Path("recordings/talk.srt").write_text("\n".join(cues))
    smaller = TINY | {"task.decoder_layers": 0, "train.holdout": 0}
    follow("voice", {}, [f"{key}={value}" for key, value in smaller.items()])
    assert len(Path("corpus/metadata.jsonl").read_text().splitlines()) == 2
    assert soundfile.info("said/1.wav").samplerate == 22050
    assert json.loads(Path("voice/voice.onnx.json").read_text())["espeak"]["voice"].startswith("en")


def test_fine_tune_a_chat_model(follow):
    printed = follow("chat", {"HuggingFaceTB/SmolLM2-135M-Instruct": write_chat_base(Path("base"))}, [])
    assert "95 train, 5 val" in printed["check"]
    assert json.loads(printed["predict"]).keys() == {"id", "text", "stopped"}
    assert transformers.AutoModelForCausalLM.from_pretrained("exported").config.model_type == "llama"


def test_train_a_lightning_module(follow):
    with torch.random.fork_rng([]):
        follow("lightning", {}, [])
    assert graftwork.RunFolder("runs/points").best()[0] == 100  # as the tutorial shows
    assert torch.load("points.ckpt")["state_dict"].keys() == {"net.weight", "net.bias"}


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
