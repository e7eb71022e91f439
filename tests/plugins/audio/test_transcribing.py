import numpy as np
import pytest
import soundfile
import torch

from graftwork import UserError
from graftwork_audio.judging.transcribing import Transcriber, _windows


@pytest.fixture(scope="module")
def whisper():
    try:
        return Transcriber("openai/whisper-tiny")
    except UserError as error:
        pytest.skip(str(error))


def test_it_hears_a_sentence_and_nothing_in_silence(whisper, shared_data):
    samples, rate = soundfile.read(shared_data("ljspeech-sample") / "wavs" / "LJ001-0008.wav")
    silence, (text, score) = whisper.scored([torch.zeros(rate), torch.from_numpy(samples)], rate, None)
    assert silence == ("", 0) and text.lower() == "has never been surpassed." and -0.8 < score < 0


def test_languages_go_by_whispers_codes_or_espeaks(whisper):
    assert [whisper.code(language) for language in ("de", "en-us", "cmn", "pt_BR")] == ["de", "en", "zh", "pt"]
    with pytest.raises(UserError, match='does not know the language "eo"'):
        whisper.transcribe([], 16000, "eo")


def test_a_long_wave_is_parted_where_it_is_quiet():
    wave = torch.ones(16000 * 40)
    wave[16000 * 22 : 16000 * 22 + 1600] = 0
    assert np.divide([len(window) for window in _windows(wave, 16000)], 16000).tolist() == [22.05, 17.95]
