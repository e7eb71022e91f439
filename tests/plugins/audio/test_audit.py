"""`graftwork audit` on real speech with planted faults. A stand-in for Whisper says what each clip really holds."""

import json

import numpy as np
import pytest
import soundfile
import torch

from graftwork import Source, hash_path
from graftwork_audio.audit import findings, listening
from graftwork_audio.corpus import CorpusSettings, read_corpus
from graftwork_audio.judging.sound import OpinionModel, VoiceEncoder, likeness_to_others
from graftwork_audio.waves import load_audio


@pytest.fixture
def speech(shared_data):
    folder = shared_data("kathleen")
    rows = [line.split("|") for line in (folder / "train.txt").read_text().splitlines()[:12]]
    return [(load_audio(folder / name, 16000), text) for name, text in rows]


@pytest.fixture
def stranger(shared_data):
    return load_audio(shared_data("ljspeech-sample") / "wavs/LJ001-0004.wav", 16000)


def test_each_fault_is_named_and_training_can_leave_those_clips_out(speech, stranger, cli, tmp_path, monkeypatch):
    waves, heard = map(list, zip(*speech, strict=True))
    texts = list(heard)
    texts[0] = "<script>Something else entirely</script> was written here."
    texts[1] = " ".join(texts[1].split()[:-2])
    waves[2] = waves[2][: np.abs(waves[2]).argmax()]
    waves[3] = (4 * waves[3] / np.abs(waves[3]).max()).clip(-0.5, 0.5)
    waves[4] = np.concatenate([waves[4], np.zeros(48000)])
    waves[5] = waves[5] + np.random.default_rng(0).normal(0, waves[5].std() / 10**0.5, len(waves[5]))
    waves[6] = stranger
    heard[7] = heard[7].upper().replace("A", "E", 2)  # misheard, and no fault
    (corpus := tmp_path / "corpus").mkdir()
    for number, wave in enumerate(waves):
        soundfile.write(corpus / f"{number}.wav", wave, 16000)
    (data := corpus / "list.txt").write_text("".join(f"{n}.wav|{text}\n" for n, text in enumerate(texts)))
    before = hash_path(corpus)

    class Whisper:
        def __init__(self, name, device):
            self.code, self.answers = str, iter(heard)

        def transcribe(self, waves, rate, language):
            return [next(self.answers) for _ in waves]

    monkeypatch.setattr(listening, "Transcriber", Whisper)
    monkeypatch.chdir(tmp_path)
    flagged = json.loads(cli("audit", "--data", data, "--json").out)
    reasons = {each["audio"]: each["reasons"] for each in flagged}
    expected = [
        "wrong transcript",
        "cut transcript",
        "cut audio",
        "clipping",
        "long silence",
        "noise",
        "another speaker",
    ]
    assert len(reasons) == 7 and not (tmp_path / "audit").exists()
    for number, reason in enumerate(expected):
        assert reason in reasons[str(corpus / f"{number}.wav")]

    assert "task.leave_out=audit/flagged.jsonl" in cli("audit", "--data", data).out
    page = (tmp_path / "audit/index.html").read_text()
    assert page.count("<audio") == 7 and "<script>" not in page and hash_path(corpus) == before
    moved = corpus.rename(tmp_path / "moved") / "list.txt"
    kept = read_corpus(Source(moved), CorpusSettings(leave_out="audit/flagged.jsonl"))
    assert [example.values["text"] for example in kept] == texts[7:]


@pytest.mark.parametrize(
    ("heard", "reason"),
    [
        ("thelittleboatsailedoverthelake", None),
        ("thelittlebotesaledoverthelakes", None),
        ("thelittleboatsailedoverthelakeatdawn", "cut transcript"),
        ("andthenthelittleboatsailedoverthelake", "cut transcript"),
        ("thelittleboatsailedoverthe", "cut audio"),
        ("thelittleboat", "cut audio"),
        ("thelittleboatwhichwasgreensailedoverthelake", "wrong transcript"),
        ("nobodyknewwherethekeyswere", "wrong transcript"),
        ("", "wrong transcript"),
    ],
)
def test_faults_of_the_text(heard, reason):
    faults = findings._text_faults("thelittleboatsailedoverthelake", heard)
    assert {fault.reason for fault in faults if fault.severity >= 1} == {reason} - {None}


def test_noise_lowers_the_opinion_score_and_a_stranger_the_likeness(speech, stranger):
    clean, opinion, encoder = speech[1][0], OpinionModel(), VoiceEncoder()
    noisy = clean + np.random.default_rng(0).normal(0, clean.std() / 3, len(clean))
    assert opinion(clean, 16000) > 3.3 > 2.8 > opinion(noisy, 16000) > 1
    real = torch.stack([encoder(wave, 16000) for wave, _ in speech[:4]])
    said = torch.stack([real[0], encoder(stranger, 16000), real[2], real[3]])
    own, other, _, alone = likeness_to_others(said, real, ["a", "a", "a", "b"])
    assert own == pytest.approx(float(torch.cosine_similarity(real[0], real[1] + real[2], 0)), abs=1e-5)
    assert own > other + 0.1 and alone is None
