"""`task.teacher`, with a tiny Piper voice that hums a tone for each symbol."""

import numpy as np
import pytest
import torch
from jobs.matcha import TINY
from jobs.speech import write_corpus
from tiny_teacher import write_teacher

import graftwork
from graftwork import UserError
from graftwork_audio.teacher.piper import PiperVoice
from graftwork_audio.teacher.sentences import english_sentences
from graftwork_matcha.model import TEACHER


@pytest.fixture
def job(tmp_path):
    settings = write_teacher(tmp_path)
    data = write_corpus(tmp_path / "corpus", speakers={})
    return {"task": "matcha", "data": data, "preset": "small", "settings": TINY | settings | {"train.steps": 4}}


def changed(job, **settings):
    return job | {"settings": job["settings"] | {name.replace("_", ".", 1): value for name, value in settings.items()}}


def test_the_teacher_trains_its_own_vector_and_stays_out_of_the_voice(job, tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO", "graftwork")
    run = graftwork.train(**job, out=tmp_path / "run")
    assert "MODEL_CARD" in caplog.text and "add a teacher" not in caplog.text
    assert len(run.task.speakers) == 0 and run.predict("zaz")[0].values["seconds"] > 0  # only the teacher said z

    dataset = run.dataset(job["data"], "train")
    items = list(dataset)
    assert TEACHER not in run.task.collate(items, dataset)[0].speakers  # as in validation
    drawn = []
    for step in range(1, 21):
        for item in items:
            item.step = step
        drawn += run.task.collate(items, dataset)[0].speakers.tolist()
    assert np.mean(np.array(drawn) == TEACHER) == pytest.approx(0.6, abs=0.08)

    monkeypatch.setattr(PiperVoice, "speak", None)  # from here on, its speech comes from the cache
    half = graftwork.train(**changed(job, train_steps=2), out=tmp_path / "half")
    resumed = graftwork.resume(half.path, settings={"train.steps": 4})
    torch.testing.assert_close(resumed.model.state_dict(), run.model.state_dict(), atol=0, rtol=0)
    untrained = graftwork.train(**changed(job, train_steps=0), out=tmp_path / "untrained")
    assert not torch.equal(untrained.model.teacher.weight, run.model.teacher.weight)


def test_a_base_may_gain_a_teacher_or_go_on_without_it(job, tmp_path, caplog):
    alone = changed(job, task_teacher=None, train_steps=1)
    first = graftwork.train(**alone, out=tmp_path / "first")
    assert "task.teacher=en_US-john-medium" in caplog.text
    caplog.clear()
    second = graftwork.train(**job, base=first.path, out=tmp_path / "second")
    assert graftwork.load(second.path, checkpoint="last").model.teacher.weight.any()
    (tmp_path / "hum.onnx").unlink()
    third = graftwork.train(**alone, base=second.path, out=tmp_path / "third")
    assert third.predict("zaz")[0].values["seconds"] > 0 and "add a teacher" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task_language": "de", "task_teacher_text": None}, "only in English.*task.teacher_text=FILE"),
        ({"task_language": "de"}, "speaks English, and the corpus is in German"),
        ({"task_teacher": "john"}, "not the name of a Piper voice"),
        ({"task_teacher_text": "absent.txt"}, "no such file"),
    ],
)
def test_a_teacher_that_cannot_work_is_refused_before_step_1(job, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        graftwork.train(**changed(job, **settings), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_onnx_base_points_to_the_teacher(job, tmp_path):
    with pytest.raises(UserError, match=r"task\.teacher="):
        graftwork.train(**job, base=tmp_path / "hum.onnx", out=tmp_path / "run")


def test_a_voice_from_the_hub_gets_the_ids_that_piper_gives_it():
    import piper

    ours = PiperVoice("en_US-ljspeech-medium")
    theirs, text = piper.PiperVoice.load(ours.path), "Good morning, did you sleep well?"
    assert ours.ids(text) == theirs.phonemes_to_ids(theirs.phonemize(text)[0])


def test_the_english_sentences_are_many_and_varied():
    sentences = english_sentences()
    assert len(set(sentences)) >= 1000 and sentences == english_sentences()
    assert len({word.strip(",.?!;") for sentence in sentences for word in sentence.lower().split()}) > 1800
    assert all(sentence[-1] in ".?!" and "{" not in sentence and "\n" not in sentence for sentence in sentences)
