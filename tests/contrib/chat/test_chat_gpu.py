import jobs
import pytest

import graftwork

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("task", ["chat", "dpo"])
def test_a_task_trains_and_predicts_with_the_loss_of_the_cpu(task, tmp_path):
    job, rows = jobs.arguments(task, tmp_path / "job")
    run = graftwork.train(**jobs.changed(job, {"device": "cuda", "train.steps": 2}), out=tmp_path / "run")
    assert next(run.model.parameters()).is_cuda and len(run.predict(rows, {"max_new_tokens": 2})) == len(rows)
    on_cpu = graftwork.load(run.path, device="cpu").evaluate(job["data"])
    assert run.evaluate(job["data"])["loss"] == pytest.approx(on_cpu["loss"], rel=5e-3)
