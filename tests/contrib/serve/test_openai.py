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
    assert answer.model == "<b>&run"
    assert client.embeddings.create(model="any", input=["a b c", "d e"]).usage.total_tokens == 5
    unset = dict.fromkeys(["model", "encoding_format", "dimensions", "user", "input_type", "options"])
    answer = server.http.post("/v1/embeddings", json={"input": "b", **unset}, headers=client.auth_headers)
    assert answer.json()["data"][0]["embedding"] == expected[1]
    for tokens in ([1, 2], [[1, 2]]):
        with pytest.raises(openai.UnprocessableEntityError, match="check_embedding_ctx_length=False"):
            client.embeddings.create(model="any", input=tokens)

    for bad in ({"input": ""}, {"input": []}, {"input": [[1, 2]]}, {"input": "a", "dimensions": 2}):
        with pytest.raises(openai.UnprocessableEntityError):
            client.embeddings.create(model="any", **bad)
    with pytest.raises(openai.AuthenticationError):
        client_of(server, "wrong").embeddings.create(model="any", input="a")


def test_the_model_or_the_input_type_chooses_the_side(serving):
    client = client_of(serving("embedding"))

    def side(model, **fields):
        (entry,) = client.embeddings.create(model=model, input="a", extra_body=fields).data
        return {-1.5: "query", 1.5: "document"}[entry.embedding[2]]

    names = [model.id for model in client.models.list()]
    assert names == ["<b>&run", "<b>&run:query", "<b>&run:document"]
    assert [client.models.retrieve(name).id for name in names] == names
    assert [side(name) for name in names] == ["document", "query", "document"]  # this task's default is document
    assert side("any:query") == side("any", input_type="search_query") == side("x:query", input_type="query") == "query"
    assert side("some-model:latest") == side("any", input_type="passage") == "document"
    for fields in ({"input_type": "document"}, {"options": {"side": "document"}}):
        with pytest.raises(openai.UnprocessableEntityError, match="says document, but model says query"):
            side("any:query", **fields)
    with pytest.raises(openai.UnprocessableEntityError, match='no side "doc"'):
        side("<b>&run:doc")
    with pytest.raises(openai.UnprocessableEntityError, match="input_type"):
        side("any", input_type="clustering")
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("some/other")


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
