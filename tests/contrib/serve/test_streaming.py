"""Speech of several sentences."""

import io
import threading

import numpy as np
import pytest
import soundfile

from graftwork import UserError


@pytest.fixture
def server(serving):
    """A tenth of a second for each character; a | ends a sentence."""
    server = serving("speech", ["speaker=ann"])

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


def test_a_fault_in_a_later_sentence_is_told_before_any_sound(server):
    response = server.http.post("/v1/audio/speech", json={"input": "fine|not!"})
    assert response.status_code == 422 and "no shouting" in response.text
