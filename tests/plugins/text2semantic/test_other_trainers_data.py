"""Corpora as fish-speech and Inworld keep them, and what a task loads before it speaks."""

import json
import struct

import numpy as np
import pytest
import soundfile
from jobs.speech import say
from jobs.speech_lm import write_base

import graftwork
from graftwork import UserError

CODES = {"ab": [1, 2, 3], "ba": [4, 5], "c": [7, 0, 6, 6]}
READY = {"task.codebook_size": 8, "train.steps": 0}


def prompts(run, data):
    return [run.task.tokenizer.decode(item["prompt"]) for item in run.dataset(data)]


@pytest.fixture
def inworld(tmp_path):
    (folder := tmp_path / "vectorized").mkdir()
    rows = [{"wav_path": "/gone.wav", "transcript": text, "speaker_id": "ann"} for text in CODES]
    rows[1]["voice_description"] = "deep and slow"
    (folder / "train_samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "train_codes.npy").write_bytes(struct.pack("<9i", *(code for own in CODES.values() for code in own)))
    np.save(folder / "train_codes_index.npy", [0, 3, 5])
    return folder


@pytest.fixture
def fish(tmp_path):
    (folder := tmp_path / "fish" / "ann").mkdir(parents=True)
    for text, codes in CODES.items():
        (folder / f"{text}.lab").write_text(text)
        np.save(folder / f"{text}.npy", [codes])
        soundfile.write(folder / f"{text}.wav", say(text * 3), 8000)
    return folder.parent


def test_inworld_s_prompt_takes_the_description_and_never_the_speaker(inworld, train, tmp_path, monkeypatch):
    base = write_base(tmp_path / "base", "llama")
    run = train("speech-lm", inworld, READY | {"task.prompt": "inworld"}, base=base)
    assert [item["codes"].ravel().tolist() for item in run.dataset(inworld)] == list(CODES.values())
    described = "Given the following voice description <|voice_description_start|>{}<|voice_description_end|> convert"
    first, second, _ = prompts(run, inworld)
    assert first.startswith("<s>Convert the text") and second.startswith(f"<s>{described.format('deep and slow')}")

    asked, generate = [], run.task.generate
    monkeypatch.setattr(run.task, "generate", lambda *given: asked.extend(given[1]) or generate(*given))
    run.predict([{"text": "a", "voice_description": "shrill"}, "a"], {"voice_description": "calm", "max_frames": 1})
    for request, voice in zip(asked, ("shrill", "calm"), strict=True):
        assert described.format(voice) in run.task.tokenizer.decode(request.prompt)

    # As stored by a release that took the speaker's name.
    (run.path / "assets" / "voices.json").unlink()
    run.task.assets.save("speakers", {"names": ["ann"]})
    stored = graftwork.load(run.path)
    assert all(described.format("ann") in prompt for prompt in prompts(stored, inworld))
    with pytest.raises(UserError, match="learned no descriptions"):
        stored.predict("a", {"voice_description": "calm"})


def test_fish_speech_s_codes_are_used_unless_the_run_has_a_codec(fish, train):
    ready = train("text2semantic", fish, READY)
    assert [item["codes"].ravel().tolist() for item in ready.dataset(fish)] == list(CODES.values())

    aside = {file: file.rename(file.with_suffix(".aside")) for file in list(fish.rglob("*.npy"))}
    encoded = train("text2semantic", fish, READY | {"task.codebooks": 1})
    lengths = encoded.dataset(fish).lengths("codes").tolist()
    for file, moved in aside.items():
        moved.rename(file)
    assert encoded.dataset(fish).lengths("codes").tolist() == lengths != [3, 2, 4]
    graftwork.resume(encoded.path, settings={"train.steps": 1})


@pytest.mark.parametrize(
    ("option", "cause"), [("vocoder_path", "not a PyTorch checkpoint"), ("reference", "be decoded")]
)
def test_what_every_row_needs_is_loaded_without_a_row(fish, train, option, cause):
    run = train("text2semantic", fish, READY | {"task.codec": "kmeans"})
    given = {option: str(fish / "ann" / "c.lab"), "vocoder": "hifigan" if option == "vocoder_path" else "griffin-lim"}
    given["reference_text"] = "c"
    assert not list(run.task.predict(run.model, [], run.options({})))
    with pytest.raises(UserError, match=cause):
        list(run.task.predict(run.model, [], run.options(given)))
