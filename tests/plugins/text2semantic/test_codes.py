import json

import numpy as np
import pytest
from jobs.speech import say, write_corpus
from jobs.text2semantic import MODEL

from graftwork import UserError
from graftwork_text2semantic.codes import encode_takes, read_codes, unigram_entropy

READY = MODEL | {"task.codebook_size": 8, "train.steps": 0}


def test_lists_and_files_are_read_alike(tmp_path):
    np.save(tmp_path / "batch.npy", np.array([[[1, 2, 3], [4, 5, 6]]], np.uint16))
    assert read_codes([1, 2, 3], None, 8).tolist() == [[1], [2], [3]]
    for given in ([[1, 2, 3], [4, 5, 6]], str(tmp_path / "batch.npy")):
        assert read_codes(given, 2, 8).tolist() == [[1, 4], [2, 5], [3, 6]]


def test_whole_floats_are_codes(tmp_path):
    np.save(tmp_path / "floats.npy", np.array([1, 2, 3], np.float32))
    for given in ([1.0, 2, 3.0], str(tmp_path / "floats.npy")):
        codes = read_codes(given, None, 8)
        assert (codes.tolist(), codes.dtype) == ([[1], [2], [3]], np.int64)
    for given in ([1.0, 2.5], [float("nan")], [float("inf")], [1.0, True], 1.0):
        with pytest.raises(UserError, match="whole numbers"):
            read_codes(given, None, 8)


def test_every_bad_row_is_named_with_its_line(cli, tmp_path):
    bad = {
        "the code 8 is out of range": [[1, 8], [1, 2]],
        "the code -1 is out of range": [[1, -1], [1, 2]],
        "the codebooks are ragged": [[1, 2, 3], [1, 2]],
        "the codes have 3 codebooks, but this run has 2": [[1], [2], [3]],
        "the codes must be whole numbers": [[1.5, 2], [1, True]],
        "the codes are empty": [[], []],
        "too long for the context": [[1] * 30] * 2,
    }
    rows = [*bad.values(), [[1, 2], [3, 4]], [[2], [3]]]
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": "a", "codes": c}) + "\n" for c in rows))
    settings = ["task.codebook_size=8", "task.max_length=20", "train.holdout=0"]
    result = cli("check", "text2semantic", "--data", data, *settings)
    assert result.code == 2
    for line, cause in enumerate(bad, start=1):
        assert f"rows.jsonl:{line}: {cause}" in result.err


def test_ready_codes_need_their_size(write_codes, train):
    with pytest.raises(UserError, match=r"jsonl:1: .* Set task.codebook_size"):
        train("text2semantic", write_codes()[0], MODEL)


def test_a_text_that_cannot_be_the_clips_is_named(cli, tmp_path):
    data = write_corpus(tmp_path, count=3)
    data.write_text(data.read_text() + f"wavs/0.wav|ann|{'word ' * 40}\n")
    assert "list.txt:4: the text's 199 characters" in cli("check", "text2semantic", "--data", data, "--data-only").err


def test_a_codec_that_does_not_match_is_refused(write_codes, train, tmp_path):
    audio, (codes, _) = write_corpus(tmp_path, count=4, speakers={}), write_codes()
    of_codes, of_audio = train("text2semantic", codes, READY), train("text2semantic", audio, READY)
    with pytest.raises(UserError, match="newly fitted kmeans codec would not match"):
        train("text2semantic", audio, {}, base=of_codes.path)
    with pytest.raises(UserError, match="the base model has learned the codes of kmeans"):
        train("text2semantic", audio, {"task.codec": "mimi"}, base=of_audio.path)
    with pytest.raises(UserError, match="the base model has 8 codes"):
        train("text2semantic", codes, {"task.codebook_size": 16}, base=of_codes.path)
    with pytest.raises(UserError, match=r"list.txt:1: the row has audio, but the run has no codec"):
        of_codes.evaluate(audio)
    with pytest.raises(UserError, match=r"jsonl:1: the codes have 2 codebooks, but this run has 4"):
        of_audio.evaluate(codes)


def test_a_pretrained_codec_makes_ready_codes_sound(write_codes, train, tmp_path):
    from transformers import DacConfig, DacModel

    for size in (8, 16):
        config = DacConfig(encoder_hidden_size=2, decoder_hidden_size=16, n_codebooks=4, codebook_size=size)
        DacModel(config).save_pretrained(tmp_path / f"dac{size}")
    data, _ = write_codes()
    named = train("text2semantic", data, MODEL | {"task.codec": str(tmp_path / "dac8"), "train.steps": 0})
    bare = train("text2semantic", data, READY)
    (output,) = bare.predict("ab", {"max_frames": 3, "codec": str(tmp_path / "dac8")})
    assert output.files[".wav"] == named.predict("ab", {"max_frames": 3})[0].files[".wav"]
    with pytest.raises(UserError, match="it gives 2 codebooks of 16 codes, but this run has 2 of 8"):
        bare.predict("ab", {"codec": str(tmp_path / "dac16")})


def test_takes_begin_a_fraction_of_a_frame_apart():
    class FirstSample:
        hop = 8

        def encode_batch(self, clips):
            return [samples[:: self.hop, None] for samples in clips]

    samples = say("a")
    assert np.array_equal(encode_takes(FirstSample(), [samples], 4)[0].ravel(), samples[::2])


def test_unigram_entropy():
    assert unigram_entropy(np.array([[0, 5], [1, 5], [2, 5], [3, 5]])) == pytest.approx(np.log(4) / 2)


def test_speech_lm_s_small_preset_has_one_codebook_of_kmeans_alone(train, tmp_path):
    from jobs.speech_lm import write_base
    from transformers import DacConfig, DacModel

    config = DacConfig(encoder_hidden_size=2, decoder_hidden_size=16, n_codebooks=4, codebook_size=8)
    DacModel(config).save_pretrained(tmp_path / "dac")
    data, base = write_corpus(tmp_path), str(write_base(tmp_path / "base"))
    for codec, count in ((None, 1), (str(tmp_path / "dac"), 4)):
        settings = {"task.codec": codec, "task.codebook_size": 8, "task.takes": 1, "train.steps": 0}
        assert train("speech-lm", data, settings, base=base, preset="small").task.codebooks.count == count
