"""The aligned layouts, on a corpus in which each letter is a tone."""

import io
import itertools

import jiwer
import numpy as np
import pytest
import soundfile
import torch
from jobs import speech_lm, text2semantic
from jobs.speech import RATE, write_corpus
from tiny_teacher import write_teacher

import graftwork
from graftwork import UserError
from graftwork.testing import check_task
from graftwork_audio.alignment import Units
from graftwork_audio.text import FrontEnd
from graftwork_text2semantic.llama.aligned import aligned_columns
from graftwork_text2semantic.pace import Pace
from graftwork_text2semantic.reading import Take
from graftwork_text2semantic.sampling import SamplingOptions
from graftwork_text2semantic.speaking import Speech
from graftwork_text2semantic.teaching import TEACHER

ALIGNED = {"task.front_end": "characters", "task.align": True, "task.codec": "kmeans", "task.max_length": 150}
JOBS = {"text2semantic": text2semantic.job, "speech-lm": speech_lm.job}
UNITS = Units(FrontEnd("characters", ["", *" abcde"]))


def aligned_job(task, folder):
    sample = JOBS[task](folder)
    return {"task": task, "data": sample.data, "base": sample.base, "settings": sample.settings | ALIGNED}, sample.rows


@pytest.fixture(scope="module", params=["dual", "single", "speech-lm"])
def voice(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("voice")
    job, _ = aligned_job("speech-lm" if request.param == "speech-lm" else "text2semantic", folder)
    job["data"] = write_corpus(folder / "one", count=30, speakers={})
    job["settings"] |= {"train.steps": 200, "train.holdout": 0, "task.dropout": 0, "schedule": "constant"}
    job["settings"] |= {"task.mel.hop": 128, "task.mel.bins": 32, "task.codebook_size": 16}
    job["settings"] |= {"task.fast_layers": 0} if request.param == "single" else {}
    return graftwork.train(**job, out=folder / "run")


def letters_heard(output):
    """The letters whose tones are the loudest for over half of a letter's 80 ms."""
    samples, _ = soundfile.read(io.BytesIO(output.files[".wav"]))
    frames = samples[: len(samples) // 128 * 128].reshape(-1, 128)
    hertz = np.abs(np.fft.rfft(frames)).argmax(1) * RATE / 128
    letters = ("abcde"[int(np.clip(round((each - 550) / 250), 0, 4))] for each in hertz)
    return "".join(letter for letter, run in itertools.groupby(letters) if len(list(run)) > 2)


@pytest.mark.parametrize("task", JOBS)
def test_conformance_with_a_teacher(task, tmp_path):
    """Among much else: resume is exact, and a packed batch trains as its examples do one at a time."""
    job, rows = aligned_job(task, tmp_path)
    job["settings"] |= write_teacher(tmp_path)
    check_task(job.pop("task"), **job, rows=rows)


def test_it_says_texts_that_it_never_heard(voice):
    texts = ["edcbaed", "acebdac", "bdaec", "cadbe", "ebdca", "dbeacb"]
    said = voice.predict(texts, {"temperature": 0})
    assert jiwer.cer(texts, [letters_heard(output) for output in said]) < 0.15  # random letters would give 0.7
    assert all(output.values["stopped"] for output in said)
    assert sum(output.values["seconds"] for output in said) == pytest.approx(0.08 * len("".join(texts)), rel=0.25)


def test_speech_depends_on_the_seed_and_history_and_not_on_the_batch(voice):
    texts, options = ["abcdeab", "ca", "ca", "edb"], {"temperature": 1.5, "history": 0.5}
    together = [output.files for output in voice.predict(texts, options)]
    assert together == [voice.predict(text, options)[0].files for text in texts]
    for change in ({"seed": 7}, {"history": 0}):
        assert together != [output.files for output in voice.predict(texts, options | change)]


def test_the_frame_limit_holds_and_a_reference_is_refused(voice):
    (output,) = voice.predict("abcdeabc", {"max_frames": 3})
    assert (output.values["frames"], output.values["stopped"]) == (3, False)
    with pytest.raises(UserError, match="takes no reference"):
        voice.predict({"text": "ab", "reference": "x.wav", "reference_text": "a"})


@pytest.mark.parametrize(("faults", "attempts"), [(1, 2), (9, 3)])
def test_a_faulty_sentence_is_said_again_and_then_warned_of(voice, faults, attempts, monkeypatch, caplog):
    seeds = []

    def generate(model, requests, options):
        seeds.append(options.seed)
        return [Speech(np.zeros((4, 2), np.int64), True, 'got stuck in "ab"' * (len(seeds) <= faults))]

    monkeypatch.setattr(voice.task, "generate", generate)
    voice.predict("ab")
    assert len(set(seeds)) == len(seeds) == attempts
    assert ('the model got stuck in "ab"' in caplog.text) == (faults > attempts)


def test_it_is_a_base_for_new_letters_and_speakers(voice, train, tmp_path):
    data = write_corpus(tmp_path, count=6, speakers={"cy": 1.2}, letters="abfg")
    task = voice.manifest()["settings"]["task"]["name"]
    run = train(task, data, {"adapter": "lora", "train.steps": 2}, base=voice.path)
    assert run.predict("fega")[0].values["frames"] >= 4


def test_columns_worked_out_by_hand():
    inputs, labels = aligned_columns(np.array([0, 1, 1, 1, 3]), 5, np.array([[5], [6], [7], [4], [3]]))
    assert inputs.tolist() == [[0, 0], [0, 7], [1, 8], [2, 9], [0, 6]]
    assert labels.tolist() == [[1, 7], [0, 8], [0, 9], [2, 6], [2, 5]]


def test_interleaved_tokens_worked_out_by_hand(tmp_path):
    job, _ = aligned_job("speech-lm", tmp_path)
    task = graftwork.train(**job | {"settings": job["settings"] | {"train.steps": 0}}, out=tmp_path / "run").task
    take = Take(None, 0, np.array([[1, 2], [3, 4], [5, 6]]), task.units.of("ba"), np.array([0, 1, 2]))
    sequences = task.vocabulary.interleaved(take, np.array([False, True, False]))
    inputs, labels = (" ".join(t.strip("<|>") for t in task.tokenizer.convert_ids_to_tokens(s)) for s in sequences)
    assert inputs == "unit_0 s_1 s_10 unit_2 s_3 unit_2 unit_1 s_5 s_14 unit_0 speech_end"
    assert labels == "next s_1 s_10 next s_3 s_12 next s_5 s_14 next next"


def walk(text, frame_seconds, chances, **options):
    pace = Pace(UNITS, UNITS.of(text), frame_seconds, SamplingOptions(**options))
    while not pace.has_ended:
        pace.add_frame()
        pace.advance(chances())
    return pace


@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_model_predicts_each_sound_is_said_once_and_in_order(seed):
    random = np.random.default_rng(seed)
    pace = walk("ab cde a", 0.02, lambda: random.dirichlet(np.full(9, 0.1)), temperature=1, seed=seed)
    assert [unit for unit, _ in itertools.groupby(pace.places) if unit not in (0, 3, 7, 9)] == [1, 2, 4, 5, 6, 8]


def test_a_model_that_never_moves_on_or_never_stays_is_found_out():
    assert walk("abc", 0.1, lambda: [1.0, 0.0]).fault() == 'got stuck in "abc"'
    assert walk("abcde abcde", 0.01, lambda: [0.0, 1.0]).fault() == 'rushed through "abcde abcd"'
    steady = walk("abcde abcde", 0.01, lambda: [0.9, 0.1], temperature=0)
    assert not steady.fault() and set(np.bincount(steady.places)) == {7}  # the median: 0.9 ** 7 is under a half


def test_the_teacher_takes_its_share_and_is_kept_with_the_run(tmp_path, caplog):
    job, _ = aligned_job("text2semantic", tmp_path)
    job["settings"] |= write_teacher(tmp_path) | {"train.steps": 3}
    run = graftwork.train(**job, out=tmp_path / "run")
    assert run.model.teacher.any() and "add a teacher" not in caplog.text
    assert run.predict({"text": "zaz", "speaker": "ann"})[0].values["frames"]  # only the teacher said z
    items, speakers = list(run.dataset(job["data"], "train")), []
    for item, step in itertools.product(items, range(1, 21)):
        item.step = step
        speakers.append(run.task.take(item, torch.Generator()).speaker)
    assert np.mean(np.array(speakers) == TEACHER) == pytest.approx(0.6, abs=0.08)
    (tmp_path / "hum.onnx").unlink()
    assert graftwork.resume(run.path, settings={"train.steps": 4}).step == 4


def test_small_aligns_with_a_front_end_and_otherwise_advises_one(write_codes, train, tmp_path, caplog):
    data, tiny = write_corpus(tmp_path, count=4, speakers={}), text2semantic.MODEL | {"train.steps": 0, "task.takes": 1}
    train("text2semantic", data, tiny, preset="small")
    assert "use --preset small task.front_end=phonemes" in caplog.text
    run = train("text2semantic", data, tiny | {"task.front_end": "characters"}, preset="small")
    assert run.model.text and run.task.codec.kind == "kmeans-pitch"
    run = train("text2semantic", data, tiny | {"task.front_end": "ipa"})
    assert not run.model.text and run.predict("a[[b]]", {"max_frames": 1})[0].values["frames"] == 1
    with pytest.raises(UserError, match="aligning needs the recording"):
        train("text2semantic", write_codes()[0], tiny | {"task.front_end": "characters"}, preset="small")
