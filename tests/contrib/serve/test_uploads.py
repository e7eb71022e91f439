"""Audio and images in requests, on the recipes that take them."""

import base64
import pickle
import tempfile
from pathlib import Path

import openai
import pytest
from fastapi.testclient import TestClient
from tiny_whisper import write_whisper, write_whisper_corpus

import graftwork
from graftwork_serve.app import build_app
from graftwork_serve.limits import Limits
from graftwork_serve.service import Service

RECIPES = Path(__file__).parents[3] / "docs/recipes"


def data_url(content):
    return "data:application/octet-stream;base64," + base64.b64encode(content).decode()


def client_of(service):
    return TestClient(build_app(service, None, local_only=True), base_url="http://localhost")


def test_an_image_is_classified_as_its_file_is_and_nothing_else_is_taken(tmp_path, monkeypatch):
    task = graftwork.register(RECIPES / "images.py")
    (tmp_path / "data").mkdir()
    sample = graftwork.component("task", task).sample(tmp_path / "data")
    run = graftwork.train(task, sample.data, out=tmp_path / "run", settings=["train.steps=2"])
    images = [Path(row["image"]).read_bytes() for row in sample.rows]
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    with Service(run, [], Limits.of("values", True)) as service, client_of(service) as http:
        answer = http.post("/predict", json={"rows": [{"Image": data_url(image)} for image in images]}).json()
        refused = {
            sample.rows[0]["image"]: "names a file",
            data_url(pickle.dumps([1])): "not an audio or image file",
            data_url(images[0][:40]): "cannot read the image",
            "data:image/png;base64,abcde": "not valid base64",
        }
        for value, message in refused.items():
            response = http.post("/predict", json={"rows": [{"image": value}]})
            assert response.status_code == 422
            assert message in response.text and str(tmp_path) not in response.text
    assert [output["values"] for output in answer["outputs"]] == [each.values for each in run.predict(sample.rows)]
    assert not list((tmp_path / "temporary").glob("graftwork-*"))


def test_the_openai_client_transcribes(tmp_path):
    task, corpus = graftwork.register(RECIPES / "whisper.py"), write_whisper_corpus(tmp_path)
    base, settings = write_whisper(tmp_path / "base"), ["train.steps=1", "train.holdout=0"]
    run, clip = graftwork.train(task, corpus, base=base, out=tmp_path / "run", settings=settings), tmp_path / "0.wav"
    expected = run.predict([{"audio": str(clip)}])[0].values["text"]
    assert expected
    with Service(run, [], Limits.of("values", True)) as service, client_of(service) as http:
        create = openai.OpenAI(
            base_url="http://localhost/v1", api_key="none", http_client=http
        ).audio.transcriptions.create
        assert create(model="any", file=clip).text == expected
        assert create(model="any", file=clip, response_format="text") == expected
        with pytest.raises(openai.PermissionDeniedError):
            create(model="any", file=clip, extra_headers={"Origin": "https://example.com"})
