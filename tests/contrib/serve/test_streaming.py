"""Speech of several sentences."""

import io
import threading
import time

import httpx
import numpy as np
import pytest
import soundfile

from graftwork import UserError


@pytest.fixture
def server(serving, request):
    """A tenth of a second for each character; a | ends a sentence. A parameter gives limits."""
    server = serving("speech", ["speaker=ann"], **getattr(request, "param", {}))

    def split_row(row, options):
        if "!" in row["text"]:
            raise UserError(f"{row.place}: no shouting.")
        return [{**row, "text": text} for text in row["text"].split("|")]

    server.task.split_row = split_row
    return server


@pytest.mark.parametrize("format", ["wav", "mp3", "opus", "pcm"])
def test_the_first_sentence_arrives_before_the_last_is_spoken(server, format):
    may_finish, answer = threading.Event(), server.task.answer

    def slow_at_the_end(row, text, options):
        assert text != "z" * 10 or may_finish.wait(20)
        return answer(row, text, options)

    server.task.answer, content = slow_at_the_end, b""
    asked = {"input": f"{'a' * 30}|{'b' * 10}|{'z' * 10}", "response_format": format}
    with server.http.stream("POST", "/v1/audio/speech", json=asked) as response:
        for piece in response.iter_bytes():
            content += piece
            if len(content) > 2000:
                may_finish.set()
    samples, rate = (np.frombuffer(content, "<i2"), 24000) if format == "pcm" else soundfile.read(io.BytesIO(content))
    assert len(samples) / rate == pytest.approx(5, abs=0.3 if format == "mp3" else 0.01)  # MP3 pads both ends
    assert np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples) == pytest.approx(440, rel=0.01)


@pytest.mark.parametrize("server", [{"seconds": 0.5}, {"answer": 100_000}], indirect=True)
def test_the_limits_hold_for_all_sentences_together(server, caplog):
    """Each sentence takes at least 0.05 seconds and is a WAV of 8,864 bytes, so the limits allow at most 12."""
    answer, spoken = server.task.answer, []

    def slow(row, text, options):
        time.sleep(0.05)
        spoken.append(answer(row, text, options))
        return spoken[-1]

    server.task.answer = slow
    with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
        server.http.post("/v1/audio/speech", json={"input": "|".join(["ab"] * 40)})
    assert len(spoken) <= 12 and "Streamed speech was cut off" in caplog.text
    assert server.http.post("/v1/audio/speech", json={"input": "ab|ab"}).status_code == 200


@pytest.mark.parametrize("server", [{"answer": 46_000}], indirect=True)
def test_the_limit_holds_for_sound_that_grows_when_it_is_resampled(server):
    """A second of sound is 44,144 bytes as a WAV, and 48,000 as pcm."""
    asked = {"input": "a" * 10, "response_format": "wav"}
    assert server.http.post("/v1/audio/speech", json=asked).status_code == 200
    assert server.http.post("/v1/audio/speech", json=asked | {"response_format": "pcm"}).status_code == 422
    with pytest.raises(httpx.RemoteProtocolError):
        server.http.post("/v1/audio/speech", json={"input": "aaaaa|aaaaa", "response_format": "pcm"})


def test_a_fault_in_a_later_sentence_is_told_before_any_sound(server):
    response = server.http.post("/v1/audio/speech", json={"input": "fine|not!"})
    assert response.status_code == 422 and "no shouting" in response.text
