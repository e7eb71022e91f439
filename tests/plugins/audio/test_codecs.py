import importlib.util
import shutil

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from jobs.speech import RATE, say, write_corpus
from tiny_codecs import noise, write_codec, write_snac

from graftwork import Assets, Source, UserError
from graftwork_audio.codecs.base import CodecRequest, load_codec, make_codec, store_codec
from graftwork_audio.codecs.neural import Xcodec2
from graftwork_audio.corpus import CorpusSettings, read_corpus
from graftwork_audio.vocoders import VocoderOptions


@pytest.fixture
def assets(tmp_path):
    (tmp_path / "assets").mkdir()
    return Assets(tmp_path / "assets")


def test_kmeans_gets_closer_with_each_codebook_and_sounds_like_the_clip(tmp_path, assets):
    examples = list(read_corpus(Source(write_corpus(tmp_path)), CorpusSettings()))
    store_codec(made := make_codec(CodecRequest("kmeans", 3, 32), examples, assets), "kmeans", assets)
    codec, clip = load_codec(assets), say("cccc", seed=99)
    codes = codec.encode(clip)
    assert np.array_equal(codes, made.encode(clip)) and codes.shape == (len(clip) // codec.hop, 3)

    mel = torch.from_numpy((codec.mel(clip) - codec.mel.mean) / codec.mel.std)
    assert np.array_equal(codes[:, 0], torch.cdist(mel, codec.vectors()[0]).argmin(1))
    errors = (codec.vectors()[range(3), codes].cumsum(1) - mel[:, None]).square().mean((0, 2))
    assert errors[2] < errors[1] < errors[0] < 0.3
    sound = codec.decode(codes)
    assert len(sound) == len(codes) * codec.hop
    assert np.abs(np.fft.rfft(sound)).argmax() * RATE / len(sound) == pytest.approx(300 + 250 * (ord("c") % 8), abs=40)


def test_kmeans_takes_fewer_frames_than_codes(tmp_path, assets):
    examples = list(read_corpus(Source(write_corpus(tmp_path, count=1)), CorpusSettings()))
    codec = make_codec(CodecRequest("kmeans"), examples, assets)
    assert (codec.codebooks, codec.size) == (4, 256) and codec.vectors().isfinite().all()


@pytest.mark.parametrize(("kind", "hop", "rate"), [("encodec", 320, 24000), ("mimi", 1920, 24000), ("dac", 512, 16000)])
def test_a_neural_codec_gives_the_librarys_codes_and_sound(kind, hop, rate, tmp_path, assets, capfd):
    model = write_codec(folder := tmp_path / "codec é", kind)
    capfd.readouterr()
    store_codec(make_codec(CodecRequest(str(folder), 3), (), assets), str(folder), assets)
    shutil.rmtree(folder)
    codec, clip = load_codec(assets), noise(10 * hop)
    assert (codec.hop, codec.sample_rate, codec.codebooks, codec.size) == (hop, rate, 3, 64)
    assert not capfd.readouterr().err  # no progress bars

    with torch.no_grad():
        options = {"bandwidth": 24.0} if kind == "encodec" else {}
        theirs = model.encode(torch.from_numpy(clip)[None, None], **options).audio_codes[..., :3, :]
        sound = model.decode(audio_codes=theirs, **({"audio_scales": [None]} if options else {})).audio_values
    codes = codec.encode(clip)
    assert np.array_equal(codes.T, theirs.view(3, 10)) and len(np.unique(codes[:, 0])) > 2
    np.testing.assert_allclose(codec.decode(codes), sound.flatten(), atol=1e-4, rtol=1e-4)
    assert [len(codec.encode(clip[:count])) for count in (hop // 2, 2 * hop + 1)] == [1, 3]
    assert [len(codec.decode(codes[:count])) for count in (0, 1)] == [0, hop]
    with pytest.raises(UserError, match="makes the sound itself"):
        codec.decode(codes, VocoderOptions(vocoder="hifigan"))


def test_xcodec2(tmp_path, assets, monkeypatch):
    model = write_codec(tmp_path / "x", "xcodec2")
    codec, clip = make_codec(CodecRequest(str(tmp_path / "x")), (), assets), noise(3200)
    assert (codec.hop, codec.codebooks, codec.size) == (320, 1, 65536)
    if not importlib.util.find_spec("torchaudio"):
        with pytest.raises(UserError, match=r"graftwork install .audio\[xcodec2\]"):
            codec.encode(clip)
        inputs = {"input_values": torch.from_numpy(clip)[None, None], "input_features": torch.randn(1, 10, 160)}
        monkeypatch.setattr(Xcodec2, "_features", lambda self, samples: inputs)
    codes = codec.encode(clip)
    assert codes.shape == (10, 1) and len(np.unique(codes)) > 2
    sound = model.decode(audio_codes=torch.from_numpy(codes.T)[None]).audio_values.detach().flatten()
    np.testing.assert_allclose(codec.decode(codes), sound, atol=1e-4, rtol=1e-4)


def test_neucodec_listens_at_16_khz_and_speaks_at_24(tmp_path, assets):
    model = write_codec(tmp_path / "neu", "neucodec")
    codec, clip = make_codec(CodecRequest(str(tmp_path / "neu")), (), assets), noise(4800)
    assert (codec.sample_rate, codec.hop, codec.codebooks, codec.size) == (24000, 480, 1, 65536)
    heard = np.pad(soxr.resample(clip, 24000, 16000), (0, 320))  # its makers always pad, up to a whole frame
    features = transformers.SeamlessM4TFeatureExtractor()(heard, sampling_rate=16000, return_tensors="pt")
    with torch.no_grad():
        theirs = model.encode(torch.from_numpy(heard)[None, None], features["input_features"]).audio_codes
        sound = model.decode(audio_codes=theirs).audio_values.flatten()
    codes = codec.encode(clip)
    assert np.array_equal(codes, theirs.view(10, 1)) and len(np.unique(codes)) > 2
    np.testing.assert_allclose(codec.decode(codes), sound, atol=1e-4, rtol=1e-4)
    assert [len(codec.encode(clip[:count])) for count in (100, 961)] == [1, 3]


def test_snac_gives_frames_in_the_order_of_orpheus(tmp_path, assets):
    model = write_snac(folder := tmp_path / "snac")
    store_codec(make_codec(CodecRequest(str(folder)), (), assets), str(folder), assets)
    shutil.rmtree(folder)
    codec, clip = load_codec(assets), noise(3 * 2048)
    assert (codec.kind, codec.hop, codec.codebooks, codec.size) == ("snac", 2048, 7, 4096)
    with torch.no_grad():
        levels = model.encode(torch.from_numpy(clip)[None, None])
        torch.manual_seed(0)
        sound = model.decode(levels).flatten()
    a, b, c = (level[0].tolist() for level in levels)
    frames = [[a[i], b[2 * i], c[4 * i], c[4 * i + 1], b[2 * i + 1], c[4 * i + 2], c[4 * i + 3]] for i in range(3)]
    assert codec.encode(clip).tolist() == frames and len(set(c)) > 4
    before = torch.get_rng_state()
    np.testing.assert_allclose(codec.decode(np.array(frames)), sound, atol=1e-6)
    assert torch.equal(before, torch.get_rng_state())


def test_kmeans_pitch_keeps_the_pitch_and_the_formant(tmp_path, assets):
    def vowel(hertz, formant):
        harmonics = hertz * np.arange(1, 7000 // hertz)[:, None]
        levels = 1 / (1 + ((harmonics - formant) / 200) ** 2) + 30 / harmonics
        return (0.1 * (levels * np.sin(2 * np.pi * harmonics * np.arange(8000) / 16000)).sum(0)).astype(np.float32)

    kinds = [(hertz, formant) for hertz in (110, 150, 200) for formant in (600, 1800)]
    for number, kind in enumerate(kinds):
        soundfile.write(tmp_path / f"{number}.wav", vowel(*kind), 16000)
        (tmp_path / f"{number}.txt").write_text("ah")
    examples = list(read_corpus(Source(tmp_path), CorpusSettings()))
    store_codec(make_codec(CodecRequest("kmeans-pitch", 2, 16), examples, assets), "kmeans-pitch", assets)
    codec = load_codec(assets)
    for hertz, formant in kinds:
        sound = codec.decode(codec.encode(vowel(hertz, formant)))[2000:6000]
        period = 60 + np.correlate(sound, sound[:-160])[60:].argmax()
        assert 16000 / period == pytest.approx(hertz, rel=0.03)
        assert np.abs(np.fft.rfft(sound)).argmax() * 4 == pytest.approx(formant, abs=hertz)
    assert len(codec.encode(np.zeros(5, np.float32))) == len(codec.decode(np.zeros((0, 2), np.int64))) == 0


def test_what_is_no_fitting_codec_is_refused(tmp_path, assets):
    write_codec(tmp_path / "dac", "dac")
    write_codec(tmp_path / "scaled", "encodec", normalize=True)
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    transformers.DacConfig().save_pretrained(tmp_path / "empty")
    refused = {
        "4 codebooks of 64 codes, but this run has 5 of 64": CodecRequest(str(tmp_path / "dac"), 5),
        "but this run has 4 of 100": CodecRequest(str(tmp_path / "dac"), None, 100),
        "codes alone do not hold the sound": CodecRequest(str(tmp_path / "scaled")),
        "bert": CodecRequest(str(tmp_path / "bert")),
        "cannot load the codec": CodecRequest(str(tmp_path / "empty")),
        "no config.json": CodecRequest(str(tmp_path / "absent")),
        'Did you mean "encodec"': CodecRequest("encodek"),
        "fitted on audio": CodecRequest("kmeans"),
    }
    for message, wanted in refused.items():
        with pytest.raises(UserError, match=f"(?s)^task.codec=.*{message}"):
            make_codec(wanted, (), assets)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "calls"), [("mimi", 1), pytest.param("encodec", 1, marks=pytest.mark.real_gpu), ("dac", 2)]
)
def test_a_gpu_encodes_clips_together_where_padding_changes_no_code(kind, calls, tmp_path):
    write_codec(tmp_path / kind, kind)
    codec = make_codec(CodecRequest(str(tmp_path / kind)), [], Assets(tmp_path)).to(torch.device("cuda"))
    clips = [noise(9 * codec.hop)[: frames * codec.hop - 5] for frames in (4, 9, 4)]
    alone, seen = [codec.encode(clip) for clip in clips], []
    codec.model.encoder.register_forward_hook(lambda *_: seen.append(1))
    together = codec.encode_batch(clips)
    assert len(seen) == calls
    assert all(
        one.shape == other.shape and (one == other).mean() > 0.9 for one, other in zip(alone, together, strict=True)
    )
