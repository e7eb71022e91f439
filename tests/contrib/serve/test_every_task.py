import base64
import functools
import importlib
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile

import graftwork
from graftwork_serve import calls


def assert_same(served, output):
    assert served["values"].keys() == output.values.keys() and served["files"].keys() == output.files.keys()
    for name, value in output.values.items():
        assert served["values"][name] == pytest.approx(value, abs=1e-4)
    if ".wav" in output.files:
        sounds = (base64.b64decode(served["files"][".wav"]), output.files[".wav"])
        np.testing.assert_allclose(*(soundfile.read(io.BytesIO(sound))[0] for sound in sounds), atol=1e-2)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train(task, **more):
        folder = tmp_path_factory.mktemp(task)
        job = importlib.import_module(f"jobs.{task.replace('-', '_')}").job(folder)
        settings = {key: value for key, value in job.settings.items() if key != "train.epochs"}
        settings |= {"train.steps": 1, "train.evaluate_every": 0} | {f"task.{key}": more[key] for key in more}
        run = graftwork.train(task, job.data, out=folder / "run", base=job.base, preset=job.preset, settings=settings)
        return job, run

    return train


def test_documents_and_queries_get_the_embeddings_of_predict(serving, trained):
    job, run = trained("retrieval", query_prefix="query: ", document_prefix="passage: ")
    http = openai.DefaultHttpxClient(trust_env=False, verify=False)
    client = openai.OpenAI(base_url=f"{serving(run.path).url}/v1", api_key="unused", max_retries=0, http_client=http)
    text = job.rows[0]["text"]
    query, document = (output.values["embedding"] for output in run.predict([{"query": text}, {"document": text}]))
    assert query != pytest.approx(document, abs=1e-3)
    for model, given, fields, expected in [
        ("run:query", text, {}, query),
        ("run:document", text, {}, document),
        ("run:document", f"passage: {text}", {}, document),
        ("run", text, {}, query),
        ("run", text, {"input_type": "document"}, document),
    ]:
        (entry,) = client.embeddings.create(model=model, input=given, extra_body=fields).data
        assert entry.embedding == pytest.approx(expected, abs=1e-5), (model, given)


def test_the_server_does_not_start_without_its_vocoder(cli, trained, tmp_path):
    _, run = trained("matcha")
    (tmp_path / "empty").mkdir()
    for weights in ([], [f"vocoder_path={tmp_path / 'empty'}"]):
        result = cli("serve", run.path, "--port", 0, "vocoder=hifigan", *weights)
        assert (result.code, result.out) == (2, "") and "vocoder_path" in result.err


@pytest.mark.parametrize("task", ["retrieval", "tabular", "matcha", "text2semantic", "speech-lm"])
def test_served_together_as_predicted_alone(task, serving, trained, monkeypatch):
    job, run = trained(task)
    server, rows = serving(run.path), [dict(row) for row in job.rows[:2]] * 2
    alone = [run.predict([row])[0] for row in rows[:2]] * 2

    def ask(row):
        return server.http.post("/predict", json={"rows": [row]})

    with ThreadPoolExecutor(5) as pool:
        *answers, bad = pool.map(ask, [*rows, {name: ["no", "text"] for name in rows[0]}])
    assert bad.status_code == 422
    for answer, output in zip(answers, alone, strict=True):
        assert_same(answer.json()["outputs"][0], output)

    monkeypatch.setattr(calls, "TURN_SECONDS", 0)  # calls of one row each, which pause each other at every module
    server = serving(run.path, batch=1)
    with ThreadPoolExecutor(4) as pool:
        for answer, output in zip(pool.map(ask, rows), alone, strict=True):
            assert_same(answer.json()["outputs"][0], output)
    monkeypatch.undo()

    if run.task.output == "embedding":
        asked = {"input": rows[0]["text"], "dimensions": 4}
        (expected,) = run.predict(asked["input"], {"dimensions": 4})
        (entry,) = server.http.post("/v1/embeddings", json=asked).json()["data"]
        assert entry["embedding"] == pytest.approx(expected.values["embedding"], abs=1e-5)
    if run.task.output == "audio":
        asked = {"input": rows[0]["text"], "voice": rows[0].get("speaker", "default"), "response_format": "wav"}
        assert server.http.post("/v1/audio/speech", json=asked).content == alone[0].files[".wav"]
