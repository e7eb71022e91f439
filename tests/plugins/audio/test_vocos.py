"""Vocos, against the package that trains it."""

import importlib.util
import sys
import types

import pytest
import torch
import yaml

from graftwork import UserError
from graftwork_audio.mels import Mel, MelSettings
from graftwork_audio.vocoders import VocoderOptions, describe_fit, load_vocoder

FEATURES = {"sample_rate": 22050, "n_fft": 1024, "hop_length": 256, "n_mels": 80, "padding": "same"}
FEATURES |= {"f_min": 0, "f_max": 8000, "norm": "slaney", "mel_scale": "slaney"}
BACKBONE = {"input_channels": 80, "dim": 16, "intermediate_dim": 24, "num_layers": 2}
HEAD = {"dim": 16, "n_fft": 1024, "hop_length": 256, "padding": "same"}


@pytest.fixture
def original(monkeypatch):
    """Its network, with random weights. The package's other parts need torchaudio and Encodec, and are left out."""
    if (spec := importlib.util.find_spec("vocos")) is None:
        pytest.skip("needs the package vocos")
    package, unused = types.ModuleType("vocos"), types.ModuleType("unused")
    package.__path__, unused._hz_to_mel, unused._mel_to_hz = spec.submodule_search_locations, None, None
    monkeypatch.setitem(sys.modules, "vocos", package)
    monkeypatch.setitem(sys.modules, "torchaudio.functional.functional", unused)
    from vocos.heads import ISTFTHead
    from vocos.models import VocosBackbone

    torch.manual_seed(0)
    network = torch.nn.ModuleDict({"backbone": VocosBackbone(**BACKBONE), "head": ISTFTHead(**HEAD)})
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.7)  # wide enough that some magnitudes reach their limit
    return network


def write(folder, network, **features):
    parts = {"feature_extractor": FEATURES | features, "backbone": BACKBONE, "head": HEAD}
    (folder / "config.yaml").write_text(yaml.safe_dump({name: {"init_args": part} for name, part in parts.items()}))
    torch.save(network.state_dict() | {"feature_extractor.mel_spec.fb": torch.ones(2)}, folder / "pytorch_model.bin")


def vocos(path, mel=None):
    return load_vocoder(mel or Mel(), VocoderOptions(vocoder="vocos", vocoder_path=path))


@torch.no_grad()
def test_it_sounds_as_the_package_s_from_a_folder_or_the_hub(original, tmp_path, monkeypatch):
    write(tmp_path, original)
    monkeypatch.setattr("graftwork_hf.find_file", lambda base, name: next(tmp_path.glob(name), None))
    for path, frames in ((tmp_path, 9), (tmp_path / "pytorch_model.bin", 1), ("someone/vocos", 4)):
        mel = torch.randn(frames, 80)
        expected = original.head(original.backbone(mel.T[None]))[0]
        torch.testing.assert_close(vocos(path)(mel), expected, atol=2e-4, rtol=1e-3)
        torch.testing.assert_close(vocos(path).exportable()(mel), expected, atol=2e-4, rtol=1e-3)


def test_other_mels_and_other_files_are_refused(original, tmp_path):
    with pytest.raises(UserError, match=r"needs config\.yaml"):
        vocos(tmp_path)
    for features, cause in (({"f_max": 11025}, "f_max 11025 against 8000"), ({"mel_scale": "htk"}, "Slaney")):
        write(tmp_path, original, **features)
        with pytest.raises(UserError, match=cause):
            vocos(tmp_path)
    with pytest.raises(UserError, match="sample_rate 22050 against 8000"):
        vocos(None, Mel(8000, 128, 256, 64, 0, 4000))
    (tmp_path / "config.yaml").write_text("<html>")
    with pytest.raises(UserError, match="not a Vocos"):
        vocos(tmp_path)


@pytest.mark.parametrize("rate", [22050, 24000, 44100, 48000])
def test_new_mels_are_those_of_released_vocoders_or_it_is_said(rate):
    assert Mel.derive(MelSettings(), rate) == Mel(22050, 256, 1024, 80, 0, 8000) and not describe_fit(Mel(mean=-5))
    (line,) = describe_fit(Mel.derive(MelSettings(bins=48), rate))
    assert line.endswith("They take task.mel.bins=80")
