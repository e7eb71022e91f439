"""What users can change at synthesis."""

import io
from pathlib import Path

import numpy as np
import pytest
import scipy.fft
import soundfile
import torch
from jobs.matcha import TINY
from jobs.speech import write_corpus

import graftwork
from graftwork import UserError
from graftwork_matcha.clips import Clips
from graftwork_matcha.contrast import Contrast
from graftwork_matcha.settings import SynthesisOptions
from graftwork_matcha.synthesis import Sentence, synthesise


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("control")
    settings = TINY | {"train.steps": 3}
    return graftwork.train(
        "matcha", write_corpus(folder, speakers={}), out=folder / "run", preset="small", settings=settings
    )


def sound(run, row, *options):
    return run.predict(row, list(options))[0].files[".wav"]


def test_a_shift_multiplies_the_pitch_and_moves_the_harmonics(run):
    with run.inferring():
        usual, higher = (
            next(synthesise(run.model, [Sentence([0, 1, 0, 2, 0], 0)], SynthesisOptions(pitch_shift=shift)))
            for shift in (0, 7)
        )
    torch.testing.assert_close(higher.pitch[:, 0], usual.pitch[:, 0] * 2 ** (7 / 12))
    assert not torch.allclose(higher.mel, usual.mel, atol=0.01)


def test_a_model_without_pitch_refuses_a_shift(tmp_path):
    settings = TINY | {"train.steps": 0, "task.pitch": False}
    run = graftwork.train(
        "matcha", write_corpus(tmp_path, speakers={}), out=tmp_path / "run", preset="small", settings=settings
    )
    assert sound(run, "abc") == sound(run, "abc", "vocoder=griffin-lim")
    with pytest.raises(UserError, match="does not predict pitch"):
        sound(run, "abc", "pitch_shift=2")


def test_a_rows_length_scale_wins_over_the_option(run):
    assert sound(run, {"text": "abc", "length_scale": "2"}) == sound(run, "abc", "length_scale=2") != sound(run, "abc")
    with pytest.raises(UserError, match=r"from 0\.1 to 5"):
        sound(run, {"text": "abc", "length_scale": "slow"})


def test_a_lexicon_and_a_break(run, tmp_path):
    (tmp_path / "words.txt").write_text("xyz = abc")
    assert sound(run, "XYZ", f"lexicon={tmp_path / 'words.txt'}") == sound(run, "abc")
    first, second, both = (
        soundfile.read(io.BytesIO(sound(run, text)))[0] for text in ("abc", "de", 'abc <break time="1.5s"/> de')
    )
    assert len(both) == len(first) + 12000 + len(second) and not both[len(first) : -len(second)].any()
    with pytest.raises(UserError, match="this voice reads letters"):
        sound(run, "abc [[wˈɪn]]")


def test_a_released_run_stays_without_pitch_as_a_base(tmp_path):
    base = Path(__file__).parents[2] / "formats/tasks-1/matcha/run"
    settings = {"train.steps": 1, "task.samples": 0}
    run = graftwork.train(
        "matcha", write_corpus(tmp_path), base=base, out=tmp_path / "run", preset="small", settings=settings
    )
    assert run.model.prosody is None


def test_contrast_learns_the_gains_that_restore_the_variance():
    basis = torch.from_numpy(scipy.fft.dct(np.eye(6), norm="ortho")).float()
    gains, clips, contrast = torch.tensor([1, 1.2, 1.5, 2, 1, 0.8]), Clips([30, 50]), Contrast(6)
    real = torch.randn(80, 6, generator=torch.Generator().manual_seed(0))
    real = real - clips.spread(clips.mean(real))
    flattened = (real @ basis / gains) @ basis.T
    optimizer = torch.optim.SGD(contrast.parameters(), 0.25)
    contrast.loss(flattened, real, clips).backward()
    optimizer.step()
    torch.testing.assert_close(contrast(flattened + 3, clips), real + 3, atol=2e-3, rtol=0)
