"""Exports, in the runtimes that they are for."""

import io

import numpy as np
import pytest
import soundfile
import torch
from broken_exports import assert_check_notices
from jobs.matcha import TINY
from jobs.speech import say

import graftwork
from graftwork_audio.text import FrontEnd
from graftwork_matcha.export.symbol_ids import SymbolIds

GERMAN = [
    "Guten Morgen, wie geht es dir?",
    "Er sagte: „Ich komme durch die Tür“, und ging.",
    "Fünf Brüder – alle aus Italien – trinken Milch!",
    "Hallo Anna, die Sonne ist heute schön.",
]


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    """A German run of two speakers, and both of its exports."""
    folder = tmp_path_factory.mktemp("voice")
    for number in range(len(GERMAN)):
        soundfile.write(folder / f"{number}.wav", say("abcde" * 8 + "a" * number), 8000)
    rows = [f"{number}.wav|{'ab'[number % 2]}|{text}\n" for number, text in enumerate(GERMAN)]
    (folder / "list.txt").write_text("".join(rows), encoding="utf-8")
    settings = {"task.front_end": "phonemes", "task.language": "de", "train.steps": 3, "train.holdout": 0}
    settings = TINY | {"task.decoder_layers": 0} | settings
    run = graftwork.train("matcha", folder / "list.txt", out=folder / "run", preset="small", settings=settings)

    assert run.export("piper", folder / "anna", ["steps=3"]) < 1e-3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("graftwork_matcha.export.lexicon.COMMON_WORDS", 1000)
        assert run.export("sherpa-onnx", folder / "sherpa", ["steps=3", "words=[Brüder,trinken]"]) < 1e-3
    return run, folder


def assert_sounds_as_predicted(run, samples, text, speaker):
    (output,) = run.predict({"text": text, "speaker": speaker}, {"temperature": 0, "steps": 3})
    expected = soundfile.read(io.BytesIO(output.files[".wav"]), dtype="float32")[0]
    assert len(samples) == len(expected)
    found, wanted = (np.exp(run.task.mel(each / np.abs(each).max())) for each in (np.float32(samples), expected))
    found *= wanted.mean() / found.mean()
    assert np.linalg.norm(found - wanted) < 0.1 * np.linalg.norm(wanted)


def test_piper_and_sherpa_onnx_say_what_predict_says(voice, capfd):
    import sherpa_onnx
    from piper import PiperVoice, SynthesisConfig

    run, folder = voice
    assert sorted(file.name for file in folder.glob("anna/[!.]*")) == ["anna.onnx", "anna.onnx.json"]
    assert str(folder.parent).encode() not in (content := (folder / "anna" / "anna.onnx").read_bytes())
    assert b"site-packages" not in content
    piper, front_end = PiperVoice.load(folder / "anna" / "anna.onnx"), run.task.front_end
    assert "onnxruntime" not in capfd.readouterr().err  # a warning on every start
    for text in GERMAN:
        (phonemes,) = piper.phonemize(text)
        theirs = [each - 2 for each in piper.phonemes_to_ids(phonemes) if each > 2]
        assert theirs == front_end.encode(front_end.spell(text))[1::2], text
    (chunk,) = piper.synthesize(GERMAN[1], SynthesisConfig(piper.config.speaker_id_map["b"], noise_scale=0))
    assert chunk.sample_rate == 8000
    assert_sounds_as_predicted(run, chunk.audio_float_array, GERMAN[1], "b")

    files = {"model": "sherpa.onnx", "tokens": "tokens.txt", "lexicon": "lexicon.txt"}
    files = {name: str(folder / "sherpa" / file) for name, file in files.items()}
    model = sherpa_onnx.OfflineTtsModelConfig(sherpa_onnx.OfflineTtsVitsModelConfig(**files, noise_scale=0))
    sherpa = sherpa_onnx.OfflineTts(sherpa_onnx.OfflineTtsConfig(model, silence_scale=1))
    said = sherpa.generate(text := "Die Brüder trinken heute.", 1)
    assert said.sample_rate == 8000
    assert_sounds_as_predicted(run, said.samples, text, "b")
    given = sherpa_onnx.GenerationConfig()
    given.sid, given.silence_scale = 1, 1
    given.phoneme_codepoints = [list(map(ord, each)) for each in piper.phonemize(GERMAN[3])]
    assert_sounds_as_predicted(run, sherpa.generate("", given).samples, GERMAN[3], "b")
    assert "\nstraße || ʃ t " in (folder / "sherpa/lexicon.txt").read_text("utf-8")
    assert (folder / "sherpa/espeak-ng-data/de_dict").is_file()


def test_letters_that_piper_takes_apart_are_joined_again():
    import unicodedata

    from piper.phoneme_ids import phonemes_to_ids

    front_end = FrontEnd("characters", ["", *" aeäệ한하k"])
    ids = SymbolIds(front_end)
    for text, spelt in {"Ä aệe": "ä aệe", "한하": "한하", "qé": "ke", "☃": ""}.items():
        sent = phonemes_to_ids(list(unicodedata.normalize("NFD", text)), ids.table)
        assert ids(torch.tensor(sent)).tolist() == (front_end.encode(spelt) if spelt else [0])


def test_an_int8_decoder_stays_near_the_model(voice):
    run, folder = voice
    assert 0 < run.export("piper", folder / "small", ["steps=3", "precision=int8"]) < 0.1
    assert b"MatMulInteger" in (folder / "small/small.onnx").read_bytes()
    options = {"steps": 3, "precision": "int8"}
    assert_check_notices(run, "piper", folder / "small", folder / "small/small.onnx", ["silent", "shuffled"], options)


@pytest.mark.parametrize(
    ("text", "said"),
    [("123", "one two three"), ("a -1.5%", "a minus one point five percent"), ("no 2.", "no two.")],
)
def test_a_voice_trained_on_characters_says_digits(text, said):
    from piper.phoneme_ids import phonemes_to_ids

    front_end = FrontEnd("characters", ["", *" .abcdefghijklmnopqrstuvwxyz"], language="en")
    ids = SymbolIds(front_end)
    assert ids(torch.tensor(phonemes_to_ids(list(text), ids.table))).tolist() == front_end.encode(said)
