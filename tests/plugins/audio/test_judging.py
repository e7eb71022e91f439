"""Word errors of all three speech tasks, with a listener whose answers are known."""

import importlib
import json
import shutil

import pytest
import torch

import graftwork
from graftwork import UserError
from graftwork_audio import judging


def test_the_rates_are_edits_over_the_length_and_ignore_the_way_of_writing():
    texts, heard = ["Mr. Li paid $3.", "one two three"], ["mister li paid three dollars", "One, too!"]
    assert judging.error_rates(texts, heard, "en-us") == {"wer": 2 / 8, "cer": 7 / 41}
    assert judging.error_rates(["你好吗"], ["你好。"], "cmn")["wer"] == 1 / 3


class Listener:
    """Is first asked about the voice, in which it misses the first sentence, and then about the recordings."""

    def __init__(self, name, device):
        self.name, self.answers = name, None

    def code(self, language):
        if language == "haw":
            raise UserError("no such language")

    def transcribe(self, waves, rate, language):
        is_voice, self.answers = not self.answers, self.texts[: len(waves)]
        assert all(len(wave) for wave in waves) or is_voice
        return ["wrong", *self.answers[1:]] if is_voice else self.answers


def train(task, folder, **more):
    (folder / "job").mkdir()
    job = importlib.import_module(f"jobs.{task.replace('-', '_')}").job(folder / "job")
    settings = {**job.settings, "train.steps": 1, "train.holdout": 0.1, **more}
    return job.data, graftwork.train(
        task, job.data, out=folder / "run", base=job.base, preset=job.preset, settings=settings
    )


@pytest.mark.parametrize("task", ["matcha", "text2semantic", "speech-lm"])
def test_evaluate_gives_the_rates_beside_the_recordings_and_the_worst(task, cli, tmp_path, monkeypatch):
    data, run = train(task, tmp_path)
    assert "wer" not in run.evaluate(data)  # without Whisper, unless it is asked for
    with pytest.raises(UserError, match="do not load"):
        run.evaluate(data, options=["sentences=2"])

    monkeypatch.setattr(judging, "Transcriber", Listener)
    Listener.texts = [item["text"] for item in judging.spread_over(run.dataset(data, "train"), 3)]
    moved = shutil.copytree(data.parent, tmp_path / "moved") / data.name
    shutil.rmtree(data.parent / "wavs")
    out = run.path / "evaluations" / "mine"
    result = cli("evaluate", run.path, "--data", moved, "--split", "train", "sentences=3", "--json", "--out", out)
    metrics, words = json.loads(result.out), [len(text.split()) for text in Listener.texts]
    assert metrics["wer"] == pytest.approx(words[0] / sum(words)) and metrics["recordings/wer"] == 0
    assert f"100%  {Listener.texts[0]}\n heard wrong" in result.err
    worst = json.loads((out / "sentences.jsonl").read_text().splitlines()[0])
    assert (worst["text"], worst["heard"]) == (Listener.texts[0], "wrong") and (out / worst["recording"]).is_file()
    assert worst["recording's wer"] == 0 and worst["path"].startswith(str(tmp_path / "moved"))
    assert 1 <= metrics["mos"] <= 5 and metrics["mos"] != metrics["recordings/mos"]
    assert cli("report", run.path).code == 0
    page = (run.path / "report.html").read_text().partition("Evaluation: mine")[2]
    assert page.count("<audio") == 6 and "<td>wrong" in page


def test_on_request_they_choose_the_best_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(judging, "Transcriber", Listener)
    rates = iter([0.5] * 4 + [0.25] * 4 + [0.75] * 4)  # of the voice and of the recordings, in all and by sentence
    monkeypatch.setattr(judging, "error_rates", lambda *_: {"wer": next(rates)})
    Listener.texts = ["ab"]
    _, run = train("matcha", tmp_path, **{"task.word_errors": 1, "train.steps": 3, "train.evaluate_every": 1})
    assert run.best() == (2, 0.25) and (run.path / "media" / "step-00000002" / "sentences.jsonl").is_file()
    (tmp_path / "other").mkdir()
    with pytest.raises(UserError, match="no such language"):
        train("matcha", tmp_path / "other", **{"task.word_errors": 1, "task.language": "haw"})
    assert not (tmp_path / "other" / "run").exists()


def test_the_highest_likeness_can_choose_the_best_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(judging, "Transcriber", Listener)
    Listener.texts = ["ab"] * 4
    # At each step, the voice's four embeddings come first, and then the recordings'.
    cosines = iter([cosine for said in (0.6, 0.8, 0.0) for cosine in [said] * 4 + [1.0] * 4])

    def embed(samples, rate):
        cosine = next(cosines)
        return torch.tensor([cosine, (1 - cosine**2) ** 0.5])

    monkeypatch.setattr(judging, "VoiceEncoder", lambda: embed)
    chosen = {"task.word_errors": 4, "task.best_by": "likeness", "train.holdout": 0.25}
    _, run = train("matcha", tmp_path, **chosen, **{"train.steps": 3, "train.evaluate_every": 1})
    assert run.best() == (2, pytest.approx(0.8))
