import base64
import importlib
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

import graftwork


def assert_same(served, output):
    assert served["values"].keys() == output.values.keys() and served["files"].keys() == output.files.keys()
    for name, value in output.values.items():
        assert served["values"][name] == pytest.approx(value, abs=1e-4)
    if ".wav" in output.files:
        sounds = (base64.b64decode(served["files"][".wav"]), output.files[".wav"])
        np.testing.assert_allclose(*(soundfile.read(io.BytesIO(sound))[0] for sound in sounds), atol=1e-2)


@pytest.mark.parametrize("task", ["retrieval", "tabular", "matcha", "text2semantic", "speech-lm"])
def test_served_together_as_predicted_alone(task, serving, tmp_path):
    job = importlib.import_module(f"jobs.{task.replace('-', '_')}").job(tmp_path)
    settings = {key: value for key, value in job.settings.items() if key != "train.epochs"}
    settings |= {"train.steps": 1, "train.evaluate_every": 0}
    run = graftwork.train(task, job.data, out=tmp_path / "run", base=job.base, preset=job.preset, settings=settings)
    server, rows = serving(run.path), [dict(row) for row in job.rows[:2]] * 2
    alone = [run.predict([row])[0] for row in rows[:2]] * 2

    def ask(row):
        return server.http.post("/predict", json={"rows": [row]})

    with ThreadPoolExecutor(5) as pool:
        *answers, bad = pool.map(ask, [*rows, {name: ["no", "text"] for name in rows[0]}])
    assert bad.status_code == 422
    for answer, output in zip(answers, alone, strict=True):
        assert_same(answer.json()["outputs"][0], output)

    if run.task.output == "embedding":
        asked = {"input": rows[0]["text"], "dimensions": 4}
        (expected,) = run.predict(asked["input"], {"dimensions": 4})
        (entry,) = server.http.post("/v1/embeddings", json=asked).json()["data"]
        assert entry["embedding"] == pytest.approx(expected.values["embedding"], abs=1e-5)
    if run.task.output == "audio":
        asked = {"input": rows[0]["text"], "voice": rows[0].get("speaker", "default"), "response_format": "wav"}
        assert server.http.post("/v1/audio/speech", json=asked).content == alone[0].files[".wav"]
