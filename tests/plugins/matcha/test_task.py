"""The task as its users meet it."""

import functools
import io
import json
import re

import numpy as np
import pytest
import soundfile
import torch
from benchmarks.padded_matcha import Padded, pad, seeded_weights
from jobs.matcha import TINY, job
from jobs.speech import say, write_corpus
from omegaconf import OmegaConf

import graftwork
from graftwork import Assets, UserError
from graftwork_matcha.clips import Clips
from graftwork_matcha.task import Matcha

WORDS = [f"{key}={value}" for key, value in TINY.items()]
QUICK = {"train.steps": 2, "train.batch_size": 4, "task.samples": 0}


def train(folder, data, base=None, **settings):
    chosen = ({} if base else TINY) | QUICK | settings
    return graftwork.train("matcha", data, out=folder / "run", base=base, preset="small", settings=chosen)


def lines(run, split):
    every = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    return [line for line in every if line["split"] == split]


def sound(output):
    return soundfile.read(io.BytesIO(output.files[".wav"]))[0]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"), 40)


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    settings = {"train.steps": 150, "train.batch_size": 8, "optimizer.lr": 8e-3}
    return train(tmp_path_factory.mktemp("voice"), corpus, **settings, **{"task.dropout": 0})


def pitch(run, letter, speaker):
    (output,) = run.predict({"text": letter * 3, "speaker": speaker}, {"temperature": 0})
    return np.abs(np.fft.rfft(sound(output), 8000)).argmax()


def test_conformance(tmp_path):
    from graftwork.testing import check_task

    sample = job(tmp_path)
    check_task("matcha", data=sample.data, preset=sample.preset, settings=sample.settings, rows=sample.rows)


def test_it_learns_each_speaker_s_tones(run):
    first, last = lines(run, "train")[0], lines(run, "val")[-1]
    assert all(last[name] < first[name] for name in ("duration", "prior", "refined", "flow"))
    assert [pitch(run, "e", "ann"), pitch(run, "e", "bob"), pitch(run, "b", "ann")] == pytest.approx(
        [1550, 1085, 800], rel=0.13
    )


def test_the_defaults_are_the_ljspeech_preset():
    assert graftwork.resolve_settings("matcha") == graftwork.resolve_settings("matcha", preset="ljspeech")


def test_fifteen_clips_one_to_validate_and_all_shorter_than_the_crop(tmp_path):
    settings = {"task.out_size": 400, "task.samples": 3, "train.log_grad_norms": True, "train.log_every": 1}
    run = train(tmp_path, data := write_corpus(tmp_path, 15), **settings)
    assert run.manifest()["data"]["examples"] == {"train": 14, "val": 1}
    assert all(np.isfinite(line["loss"]) for line in lines(run, "val"))
    assert any("decoder.out.weight" in name for name in lines(run, "train")[0])
    written = {file.name: file.read_bytes()[:4] for file in (run.path / "media" / "step-00000002").iterdir()}
    pictures = {f"{name}-0.png": b"\x89PNG" for name in ("original", "encoder", "decoder", "alignment")}
    assert written == pictures | {"said-0.wav": b"RIFF", "original-0.wav": b"RIFF", "text-0.txt": written["text-0.txt"]}
    assert (run.path / "media" / "step-00000002" / "text-0.txt").read_text() == run.dataset(data, "val")[0]["text"]


def test_the_only_clip_with_a_letter_or_a_speaker_is_not_held_out(tmp_path):
    data = write_corpus(tmp_path, 12)
    rare = [f"wavs/{n}.wav|s{n // 2 * 2}|ab{chr(1072 + n) * (n % 2)}\n" for n in range(10)]
    data.write_text("".join(rare) + "wavs/10.wav|s0|ab\nwavs/11.wav|s2|ba\n", encoding="utf-8")
    assert train(tmp_path, data, **{"train.holdout": 0.5}).manifest()["data"]["examples"] == {"train": 10, "val": 2}


def test_bad_rows_are_named_before_step_one_or_skipped(cli, tmp_path):
    data = write_corpus(tmp_path, 8)
    data.write_text(data.read_text() + f"wavs/0.wav|ann|{'ab' * 40}\nwavs/gone.wav|ann|ab\nwavs/1.wav|bob|\n")
    soundfile.write(tmp_path / "v.wav", say("abba"), 8000)
    (tmp_path / "val.txt").write_text("v.wav|ann|abba\nv.wav|374|abba\nv.wav|ann|azz\n")
    command = ["train", "matcha", "--data", data, "--val", tmp_path / "val.txt", "--out", tmp_path / "run"]
    command += ["--preset", "small", *WORDS, "train.steps=1"]
    causes = ["list.txt:9: .*161 tokens", "list.txt:10: .*gone.wav", "list.txt:11: .*empty"]
    causes += ['val.txt:2: .*"374".*ann, bob', 'val.txt:3: .*"z"']

    refused = cli(*command)
    assert refused.code == 2 and not (tmp_path / "run").exists()
    assert all(re.search(cause, refused.err) for cause in causes)
    skipped = cli(*command, "--skip-bad")
    assert skipped.code == 0 and re.search(r"Speakers: \w+ \d\.\d s", skipped.err)
    (listed,) = (tmp_path / "run").glob("skipped*")
    assert all(cause.partition(": ")[0] in listed.read_text() for cause in causes)


def test_predict_writes_inside_out_and_reports_its_speed(cli, run, tmp_path):
    (tmp_path / "rows.csv").write_text("id,text,speaker\n../x,abc,bob\nplain,ab,\n")
    result = cli("predict", run.path, "--input", tmp_path / "rows.csv", "--out", tmp_path / "said", "speaker=ann")
    assert result.code == 0 and "real-time factor" in result.err
    assert [file.parent.name for file in tmp_path.rglob("*.wav")] == ["said", "said"]
    assert soundfile.info(tmp_path / "said" / "plain.wav").samplerate == 8000


@pytest.mark.parametrize(
    ("text", "speaker", "cause"),
    [("aдз", "ann", '"д".*"з"'), ("ab", "cy", '"cy".*ann, bob'), ("?!", "ann", "punctuation")],
)
def test_what_cannot_be_said_is_named(cli, run, tmp_path, text, speaker, cause):
    result = cli("predict", run.path, "--text", text, "--out", tmp_path, f"speaker={speaker}")
    assert result.code == 2 and re.search(cause, result.err)


def test_long_text_is_its_sentences_with_pauses(run, capsys):
    whole, first, second = map(sound, run.predict(["Abc. Dee!", "abc", "dee"], {"speaker": "ann"}))
    assert re.search(r"leaving out \.,.*\n.*leaving out !", capsys.readouterr().err)
    assert len(whole) == len(first) + 1600 + len(second)
    assert not whole[len(first) : -len(second)].any()
    assert np.corrcoef(whole[-len(second) :], second)[0, 1] > 0.99


def test_the_rows_of_its_sentences_sound_as_the_whole_row(run):
    row, options = graftwork.Record({"text": "Abc. Abc. Dee abe!", "speaker": "bob"}), {"length_scale": 1.5}
    rows = run.task.split_row(row, run.options(options))
    assert [each["text"] for each in rows] == ["Abc.", "Abc.", "Dee abe!"]
    whole, parts = sound(run.predict([row], options)[0]), np.concatenate([*map(sound, run.predict(rows, options))])
    assert len(whole) == len(parts) and np.corrcoef(whole, parts)[0, 1] > 0.99


def test_symbols_that_the_corpus_lacked_give_way(run, capsys):
    odd, plain = run.predict(["abé’dc☃z", "abedc"], {"speaker": "ann"})
    assert odd.files == plain.files and 'saying "e" for "é", leaving out ’ ☃ z' in capsys.readouterr().err


def test_skip_bad_speaks_the_good_rows(cli, run, tmp_path):
    (tmp_path / "rows.csv").write_text("id,text,speaker\none,abc,bob\ntwo,zzz,bob\nthree,ab,cy\nfour,de,ann\n")
    command = ["predict", run.path, "--input", tmp_path / "rows.csv", "--out", tmp_path / "said"]
    assert cli(*command).code == 2 and not list(tmp_path.rglob("*.wav"))
    result = cli(*command, "--skip-bad")
    assert result.code == 0 and re.search(r'rows.csv:3: .*"z".*\n.*rows.csv:4: .*"cy".*\n2 bad rows', result.err)
    assert sorted(file.stem for file in tmp_path.rglob("*.wav")) == ["four", "one"]
    assert "No other row is left" in cli("predict", run.path, "--text", "zzz", "speaker=ann", "--skip-bad").err
    wrong_option = cli(*command, "--skip-bad", "vocoder=hifigan")
    assert wrong_option.code == 2 and "bad row" not in wrong_option.err


def test_the_picture_of_the_alignment_is_of_the_recording(run, corpus, monkeypatch):
    drawn = {}
    monkeypatch.setattr("graftwork_matcha.task.picture", lambda values, title, **_: drawn.setdefault(title, values))
    monkeypatch.setattr(run.task, "settings", run.task.settings.model_copy(update={"samples": 1}))
    dataset = run.dataset(corpus, "val")
    with run.inferring() as context:
        run.task._samples(run.model, dataset, context)
    assert drawn["alignment with the recording"].shape == (len(dataset[0]["mel"]), len(dataset[0]["tokens"]))


def test_the_options_of_synthesis(run):
    def said(**options):
        return sound(run.predict("abc", {"speaker": "ann", **options})[0])

    usual = said()
    assert np.array_equal(usual, said()) and len(said(length_scale=2)) == 2 * len(usual)
    assert not any(np.array_equal(usual, other) for other in (said(seed=1), said(steps=3), said(temperature=0.2)))
    assert np.array_equal(said(temperature=0), said(temperature=0, seed=1))


@pytest.fixture(scope="module")
def adapted(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    settings = {"adapter": "lora", "adapter.rank": 4, "train.steps": 80, "optimizer.lr": 8e-3, "schedule.warmup": 0}
    return train(folder, write_corpus(folder, 24, {"cy": 1.6}, "abef"), run.path, **settings, **{"task.dropout": 0})


def test_lora_adds_and_learns_a_speaker_and_a_letter(run, adapted):
    assert adapted.task.speakers.names == ["ann", "bob", "cy"] and adapted.task.mel == run.task.mel
    assert pitch(adapted, "e", "cy") == pytest.approx(2480, rel=0.13)
    old, new = run.model.voices.weight, adapted.merged().voices.weight
    assert torch.equal(new[:2], old) and not torch.allclose(new[2], old.mean(0), atol=0.01)
    assert torch.equal(adapted.model.decoder.out.weight, run.model.decoder.out.weight)


def test_a_voice_with_one_speaker_can_gain_another(tmp_path):
    one = train(tmp_path / "1", write_corpus(tmp_path / "1", 8, {"ann": 1}))
    data = write_corpus(tmp_path / "2", 8, {"bob": 0.7})
    same = train(tmp_path / "2", data, one.path, **{"train.steps": 0})
    assert same.predict({"text": "ab", "speaker": "ann"})[0].files == one.predict("ab")[0].files
    shifts = train(tmp_path / "3", data, one.path, adapter="lora").model.shifts.weight
    assert not shifts[0].any() and shifts[1].all()


def test_onnx_at_another_length(adapted, tmp_path):
    import onnxruntime

    assert adapted.export("onnx", tmp_path / "voice.onnx") < 1e-3
    session = onnxruntime.InferenceSession(tmp_path / "voice.onnx")
    about = json.loads(session.get_modelmeta().custom_metadata_map["graftwork"])
    tokens = np.zeros(21, np.int64)
    tokens[1::2] = [about["symbols"].index(letter) for letter in "abefabefab"]

    def mel(temperature, length_scale):
        scales = {"temperature": np.float32([temperature]), "length_scale": np.float32([length_scale])}
        return session.run(
            None, {"tokens": tokens, "steps": [4], "speaker": [about["speakers"].index("cy")], **scales}
        )[0]

    (output,) = adapted.predict({"text": "abefabefab", "speaker": "cy"})
    assert mel(0, 1).shape == (len(sound(output)) // about["mel"]["hop"], 16)
    assert len(mel(0, 2)) == 2 * len(mel(0, 1)) and np.abs(mel(1, 1) - mel(0, 1)).mean() > 0.05


class AttributeDict(dict):
    """As Lightning's."""


def original_checkpoint(path, speakers, **data):
    weights = seeded_weights(speakers=speakers, width=16, inner=8, layers=2, duration=8, decoder=16, attended=16)
    settings = OmegaConf.create({"encoder": {"encoder_params": {"n_heads": 4}}, "decoder": {"num_heads": 4, "c": [1]}})
    hyper_parameters = AttributeDict(**settings, optimizer=functools.partial(torch.optim.Adam, lr=1e-4))
    statistics = {"mel_mean": torch.tensor(-5.5), "mel_std": torch.tensor(2.0)}
    content = {"state_dict": weights | statistics, "hyper_parameters": hyper_parameters}
    torch.save(content | {"datamodule_hyper_parameters": AttributeDict(**OmegaConf.create(data))}, path)
    return weights


@pytest.mark.parametrize("speakers", [0, 3])
@torch.no_grad()
def test_an_original_checkpoint_as_the_base(tmp_path, speakers):
    weights = original_checkpoint(tmp_path / "m.ckpt", speakers, cleaners=["basic_cleaners"], sample_rate=16000)
    data = write_corpus(tmp_path, 4, {"cy": 1} if speakers else {})
    run = train(tmp_path, data, tmp_path / "m.ckpt", adapter="lora", **{"train.steps": 0})
    mel = run.task.mel
    assert (mel.sample_rate, mel.hop, mel.mean, mel.std) == (16000, 256, -5.5, 2.0)
    assert run.task.speakers.names == (["0", "1", "2", "cy"] if speakers else [])

    tokens, speaker, original = torch.tensor([0, 50, 0, 83, 0, 54, 0, 57]), torch.tensor([1]), Padded(weights, True, 4)
    means, _, _, voices = run.model.encode(tokens, Clips([8]), speaker)
    ids, mask = pad([tokens])
    torch.testing.assert_close(means, original.encode(ids, mask, speaker)[0][0].T, atol=1e-4, rtol=0)
    expected = original.decode(-means.T[None], means.T[None], mask, torch.tensor([0.5]), speaker)[0].T
    found = run.model.decoder(-means, means, Clips([8]), torch.tensor([0.5]), voices)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_other_checkpoints_are_refused(tmp_path):
    weights = original_checkpoint(tmp_path / "cleaners.ckpt", 0, cleaners=["klingon"])
    torch.save({"state_dict": {"head.weight": torch.ones(1)}}, tmp_path / "other.ckpt")
    torch.save({name: weight for name, weight in weights.items() if ".alpha" not in name}, tmp_path / "gelu.ckpt")
    (tmp_path / "cut.ckpt").write_bytes((tmp_path / "gelu.ckpt").read_bytes()[:999])
    for name, cause in {"cleaners": "klingon", "other": "not a Matcha-TTS", "gelu": "alpha", "cut": "damaged"}.items():
        with pytest.raises(UserError, match=cause):
            Matcha.import_base(tmp_path / f"{name}.ckpt", Assets(tmp_path))


def test_the_demo_with_phonemes(cli, tmp_path):
    result = cli("demo", "matcha", "--out", tmp_path / "run", *WORDS, "train.steps=2", "task.front_end=phonemes")
    assert result.code == 0, result.err
    assert len(list((tmp_path / "run" / "demo").glob("*.wav"))) == 4
