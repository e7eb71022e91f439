"""Pitch tracking and the vocoder that pitch drives, on sounds whose pitch is known."""

import numpy as np
import pytest
import torch

from graftwork import UserError
from graftwork_audio.mels import Mel
from graftwork_audio.pitch import harmonic_table, pulse_train, track_pitch
from graftwork_audio.vocoders import VocoderOptions, load_vocoder
from graftwork_audio.waves import load_audio

MEL = Mel()


def vowel(hertz, rate=MEL.sample_rate):
    """Harmonics that fall by 6 dB an octave, at a pitch for each sample."""
    phase = 2 * np.pi * np.cumsum(hertz) / rate
    return sum(0.2 * np.sin(k * phase) / k for k in range(1, 15)).astype(np.float32)


def test_a_glide_is_tracked_at_the_frames_centres_and_silence_is_unvoiced():
    hertz = np.geomspace(110, 220, 22050)
    pitch = track_pitch(np.concatenate([vowel(hertz), np.zeros(11025, np.float32)]), MEL)
    assert len(pitch) == 33075 // 256
    np.testing.assert_allclose(pitch[5:80, 0], hertz[128::256][5:80], rtol=0.02)
    assert pitch[5:80, 1].min() == 1 and pitch[95:, 1].max() == 0
    assert pitch[95:, 0] == pytest.approx(220, rel=0.1)  # held over the gap


def test_a_pulse_train_is_the_sum_of_its_harmonics():
    cycles = torch.arange(400, dtype=torch.float64) * 300 / 8000
    expected = sum((2 * torch.pi * k * cycles).cos() for k in range(1, 14)) * (2 / 13) ** 0.5
    torch.testing.assert_close(pulse_train(cycles, torch.tensor(300.0), 8000), expected, atol=1e-4, rtol=0)


def test_the_tables_row_for_a_pitch_fits_that_pitch_best():
    ripple = np.diff(MEL(vowel(np.full(22050, 190.0)))[40, :35])
    fits = [np.corrcoef(np.diff(row[:35]), ripple)[0, 1] for row in harmonic_table(MEL).numpy()]
    assert 50 * 12 ** (np.argmax(fits) / 511) == pytest.approx(190, rel=0.01)


def test_the_vocoder_gives_real_speech_its_mel_and_its_pitch(shared_data):
    samples = load_audio(shared_data("ljspeech-sample") / "wavs/LJ001-0002.wav", MEL.sample_rate)
    mel, pitch = MEL(samples), track_pitch(samples, MEL)
    said = load_vocoder(MEL, has_pitch=True).with_pitch(torch.from_numpy(mel), torch.from_numpy(pitch)).numpy()
    assert len(said) == len(mel) * MEL.hop and np.abs(MEL(said) - mel).mean() < 0.2
    voiced = pitch[:, 1] == 1
    assert np.median(np.abs(np.log(track_pitch(said, MEL)[voiced, 0] / pitch[voiced, 0]))) < 0.01


def test_a_long_sound_keeps_its_pitch_to_the_end():
    mel = torch.from_numpy(MEL(vowel(np.full(4096, 131.0))))[8].expand(6000, -1)
    said = load_vocoder(MEL, has_pitch=True).with_pitch(mel, torch.tensor([131.0, 1.0]).expand(6000, -1))
    last_second = said[-2 * 22050 : -22050] * torch.hann_window(22050)
    assert torch.fft.rfft(last_second).abs().argmax() == 131


def test_the_default_follows_the_model_and_harmonic_needs_pitch():
    names = [type(load_vocoder(MEL, has_pitch=has_pitch)).__name__ for has_pitch in (True, False)]
    assert names == ["Harmonic", "GriffinLim"]
    with pytest.raises(UserError, match="this model does not predict"):
        load_vocoder(MEL, VocoderOptions(vocoder="harmonic"))


def test_released_hifigan_weights_restore_real_speech_in_fp32_under_autocast(shared_data):
    options = VocoderOptions(vocoder="hifigan", vocoder_path=shared_data("hifigan-v2") / "generator_v2")
    mel = torch.from_numpy(MEL(load_audio(shared_data("ljspeech-sample") / "wavs/LJ001-0002.wav", MEL.sample_rate)))
    said = load_vocoder(MEL, options)(mel)
    assert np.abs(MEL(said.numpy()) - mel.numpy()).mean() < 0.4
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(load_vocoder(MEL, options)(mel), said)
