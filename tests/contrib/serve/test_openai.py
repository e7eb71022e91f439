import base64
import io
import struct

import numpy as np
import openai
import pytest
import soundfile


def client_of(server, key="unused"):
    http = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=http)


def test_embeddings(serving):
    server = serving("embedding", key="sesame")
    client, expected = client_of(server, "sesame"), [[1.5, 3, 1.5], [0.25, 0, 1.5]]
    for form in ({}, {"encoding_format": "float"}, {"dimensions": 3}):
        answer = client.embeddings.create(model="any", input=["banana", "b"], **form)
        assert [(entry.index, entry.embedding) for entry in answer.data] == list(enumerate(expected))
    raw = client.embeddings.with_raw_response.create(model="any", input="b", extra_body={"options": {"side": "query"}})
    assert base64.b64decode(raw.http_response.json()["data"][0]["embedding"]) == struct.pack("<3f", 0.25, 0, -1.5)
    assert [model.id for model in client.models.list()] == [answer.model] == ["<b>&run"]

    for bad in ({"input": ""}, {"input": []}, {"input": [[1, 2]]}, {"input": "a", "dimensions": 2}):
        with pytest.raises(openai.UnprocessableEntityError):
            client.embeddings.create(model="any", **bad)
    with pytest.raises(openai.AuthenticationError):
        client_of(server, "wrong").embeddings.create(model="any", input="a")


def pitch_and_seconds(content, format):
    if format == "pcm":
        samples, rate = np.frombuffer(content, "<i2"), 24000
    else:
        samples, rate = soundfile.read(io.BytesIO(content))
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples), len(samples) / rate


def test_speech_in_every_format(serving):
    speech = client_of(serving("speech")).audio.speech
    for format, container in {"wav": "WAV", "mp3": "MP3", "flac": "FLAC", "opus": "OGG", "pcm": None}.items():
        content = speech.create(model="any", voice="ann", input="0123456789", response_format=format).content
        assert pitch_and_seconds(content, format) == pytest.approx((440, 1), rel=0.01), format
        assert container is None or soundfile.info(io.BytesIO(content)).format == container
    assert speech.create(model="any", voice="ann", input="a").response.headers["content-type"] == "audio/mpeg"


def test_a_stock_voice_is_named_where_the_server_has_none_of_its_own(serving):
    with pytest.raises(openai.UnprocessableEntityError, match=r'voice: .*"alloy" is unknown'):
        client_of(serving("speech", ["speaker=nobody"])).audio.speech.create(model="any", input="seven", voice="alloy")


def test_voice_and_speed(serving):
    speech = client_of(serving("speech", ["speaker=ann", "length_scale=2"], chars=10)).audio.speech

    def say(**asked):
        asked = {"model": "any", "input": "0123456789", "response_format": "wav", **asked}
        return pytest.approx(pitch_and_seconds(speech.create(**asked).content, "wav"), rel=0.01)

    assert say(voice="alloy") == (440, 2) and say(voice="alloy", speed=4) == (440, 0.5)
    assert say(voice="nova") == (660, 2) and say(voice={"id": "nova"}) == (660, 2)  # a speaker with a stock name
    with pytest.raises(openai.UnprocessableEntityError, match='"bob" is unknown'):
        say(voice="bob")
    for bad in ({"speed": 9}, {"response_format": "aac"}, {"input": "a" * 11}, {"stream_format": "sse"}):
        with pytest.raises(openai.UnprocessableEntityError):
            say(voice="nova", **bad)
    assert say(voice="nova") == (660, 2)
