"""Mels, vocoders and checkpoints."""

import io
import json
import math

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
from jobs.speech import say, write_corpus

from graftwork import Assets, Source, UserError
from graftwork_audio.checkpoints import load_checkpoint
from graftwork_audio.corpus import CorpusSettings, read_corpus
from graftwork_audio.mels import Mel, MelSettings
from graftwork_audio.vocoders import VocoderOptions, load_vocoder
from graftwork_audio.waves import in_parallel, load_audio, wav_bytes


def test_the_mel_measured_with_matcha_tts(shared_data):
    mel = Mel()(load_audio(shared_data("ljspeech-sample") / "wavs" / "LJ001-0002.wav", 22050))
    assert mel.shape == (163, 80)
    assert [mel.mean(), *mel[50, :3]] == pytest.approx([-5.1350, -7.7912, -6.3125, -5.6689], abs=1e-3)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_derived_mels_equal_another_library_s(rate):
    from transformers.audio_utils import mel_filter_bank

    mel = Mel.derive(MelSettings(), rate)
    assert (mel.sample_rate, mel.hop) == ((22050, 256) if rate >= 22050 else (rate, 0.016 * rate))
    filters = mel_filter_bank(mel.fft // 2 + 1, mel.bins, 0, mel.f_max, mel.sample_rate, "slaney", "slaney")
    samples = say("abc", rate=mel.sample_rate)
    padded = F.pad(torch.tensor(samples)[None], [(mel.fft - mel.hop) // 2] * 2, "reflect")[0]
    spectrum = torch.stft(
        padded, mel.fft, mel.hop, window=torch.hann_window(mel.fft), center=False, return_complex=True
    )
    np.testing.assert_allclose(mel(samples), np.log(spectrum.abs().numpy().T @ filters), atol=1e-3)


@pytest.mark.parametrize("wrong", [{"f_max": 5000}, {"fft": 128}, {"bins": 400}])
def test_impossible_mels_name_the_setting(wrong):
    with pytest.raises(UserError, match=f"task.mel.{next(iter(wrong))}"):
        Mel.derive(MelSettings(**wrong), 8000)


def test_statistics_are_fitted_stored_and_kept(tmp_path):
    examples, assets = list(read_corpus(Source(write_corpus(tmp_path, 6)), CorpusSettings())), Assets(tmp_path)
    mel = Mel.fit(assets, MelSettings(), examples)
    values = np.concatenate([mel.of_file(example.values["audio"]) for example in examples])
    assert [values.mean(), values.std()] == pytest.approx([0, 1], abs=1e-4)
    assert Mel.load(assets) == mel == Mel.fit(assets, MelSettings(), examples[:1])
    assets["mel"] = assets["mel"] | {"version": 2}
    with pytest.raises(UserError, match="another release"):
        Mel.load(assets)


def test_loud_sound_is_turned_down_not_clipped():
    samples, rate = soundfile.read(io.BytesIO(wav_bytes(torch.tensor([0, 1, -4, math.nan]), 8000)))
    assert (samples.tolist(), rate) == ([0, 0.25, -1, 0], 8000)


def test_parallel_work_keeps_its_order(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert list(in_parallel(str, range(200))) == list(map(str, range(200)))


@pytest.mark.parametrize("mel", [Mel(), Mel.derive(MelSettings(), 8000), Mel(8000, 75, 200, 20, 0, 4000)])
def test_griffin_lim_gives_sound_with_the_mel_it_was_given(mel):
    given = mel(say("abcde", rate=mel.sample_rate))
    samples = load_vocoder(mel)(torch.from_numpy(given))
    assert len(samples) == len(given) * mel.hop
    assert np.linalg.norm(np.exp(mel(samples.numpy())) - np.exp(given)) < 0.25 * np.linalg.norm(np.exp(given))
    assert load_vocoder(mel)(torch.full((1, mel.bins), 1e9)).isfinite().all()


def original_generator():
    """A narrow V1 under the original's names, and its output by the original's formula."""
    torch.manual_seed(0)
    weights, mel = {}, torch.randn(5, 80)

    def layer(name, *shape):
        direction, length = torch.randn(shape), torch.rand(shape[0], 1, 1) / 2 + 0.5
        bias = torch.randn(shape[1 if name.startswith("ups") else 0]) / 10
        weights.update({f"{name}.weight_v": direction, f"{name}.weight_g": length, f"{name}.bias": bias})
        return torch._weight_norm(direction, length), bias

    x = F.conv1d(mel.T, *layer("conv_pre", 32, 80, 7), padding=3)
    for i, stride in enumerate([8, 8, 2, 2]):
        width = len(x) // 2
        x = F.conv_transpose1d(F.leaky_relu(x, 0.1), *layer(f"ups.{i}", len(x), width, 2 * stride), stride, stride // 2)
        branches = []
        for j, kernel in enumerate([3, 7, 11]):
            y, block = x, f"resblocks.{3 * i + j}"
            for k, dilation in enumerate([1, 3, 5]):
                first, second = (layer(f"{block}.convs{n}.{k}", width, width, kernel) for n in (1, 2))
                inner = F.conv1d(F.leaky_relu(y, 0.1), *first, padding="same", dilation=dilation)
                y = y + F.conv1d(F.leaky_relu(inner, 0.1), *second, padding="same")
            branches.append(y)
        x = sum(branches) / 3
    return weights, mel, F.conv1d(F.leaky_relu(x), *layer("conv_post", 1, 2, 7), padding=3).tanh()[0]


def hifigan(path, mel=None):
    return load_vocoder(mel or Mel(), VocoderOptions(vocoder="hifigan", vocoder_path=path))


def test_hifigan_from_either_layout(tmp_path):
    weights, mel, expected = original_generator()
    torch.save({"generator": weights}, tmp_path / "g_0250", _use_new_zipfile_serialization=False)
    vocoder = hifigan(tmp_path / "g_0250")
    torch.testing.assert_close(vocoder(mel), expected)
    vocoder.network.save_pretrained(tmp_path / "folder")
    torch.testing.assert_close(hifigan(tmp_path / "folder")(mel), expected)

    for path in (tmp_path / "g_0250", tmp_path / "folder"):
        with pytest.raises(UserError, match="sample_rate 22050 against 16000, hop 256 against 128"):
            hifigan(path, Mel(16000, 128))
    (tmp_path / "config.json").write_text(json.dumps({"fmax": None}))
    with pytest.raises(UserError, match="f_max 11025 against 8000"):
        hifigan(tmp_path / "g_0250", Mel(mean=1))


def test_hifigan_saved_with_torch_s_newer_weight_norm(tmp_path):
    weights, mel, expected = original_generator()
    stored = {key: value for key, value in weights.items() if key.endswith(".bias")}
    for name in [key.removesuffix(".bias") for key in stored]:
        layer = torch.nn.Module()
        layer.weight = torch.nn.Parameter(torch._weight_norm(weights[f"{name}.weight_v"], weights[f"{name}.weight_g"]))
        torch.nn.utils.parametrizations.weight_norm(layer)
        layer.parametrizations.weight.original1.data *= 3  # only its direction counts
        stored |= layer.state_dict(prefix=f"{name}.")
    torch.save({"generator": stored}, tmp_path / "g")
    torch.testing.assert_close(hifigan(tmp_path / "g")(mel), expected)
    (tmp_path / "config.json").write_text(json.dumps({"n_fft": 2048, "win_size": 1024}))
    with pytest.raises(UserError, match="fft 2048 against 1024"):
        hifigan(tmp_path / "g", Mel(mean=1))


def test_griffin_lim_can_be_stopped_between_its_rounds():
    def stop(module, inputs):
        raise KeyboardInterrupt

    with torch.nn.modules.module.register_module_forward_pre_hook(stop), pytest.raises(KeyboardInterrupt):
        load_vocoder(Mel())(torch.zeros(4, 80))


def test_what_is_no_vocoder_is_refused(tmp_path):
    (tmp_path / "page").write_text("<html>")
    torch.save({"mpd": {}}, tmp_path / "discriminator")
    torch.save({"generator": {"resblocks.0.convs.0.bias": torch.zeros(1)}}, tmp_path / "v3")
    causes = {
        "gone": "no such file",
        "page": "not a PyTorch checkpoint",
        "discriminator": "not a HiFi-GAN",
        "v3": "type 2",
    }
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "config.json").write_text('{"model_in_dim": 80, "normalize_before": false}')
    causes["bare"] = "no model.safetensors"
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            hifigan(tmp_path / name)
    for options, cause in [
        ({"vocoder": "hifigan"}, "needs weights"),
        ({"vocoder_path": str(tmp_path)}, "takes no weights"),
    ]:
        with pytest.raises(UserError, match=cause):
            load_vocoder(Mel(), VocoderOptions(**options))


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"vocoder": "hifi-gan"}, 'mean "hifigan"'), ({"vocoder_path": "~no-such-user/g"}, "no such file")],
)
def test_a_wrong_vocoder_is_told_with_the_options_before_any_model_runs(options, cause):
    with pytest.raises(UserError, match=cause):
        VocoderOptions(**options)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_s_code_is_not_run(tmp_path, zipped):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    torch.save({"weight": torch.ones(2), "other": Writes()}, tmp_path / "c", _use_new_zipfile_serialization=zipped)
    if zipped:
        content = load_checkpoint(tmp_path / "c")
        assert (content["weight"].tolist(), content["other"]) == ([1, 1], None)
    else:
        with pytest.raises(UserError, match="without running code"):
            load_checkpoint(tmp_path / "c")
    assert not (tmp_path / "written").exists()
