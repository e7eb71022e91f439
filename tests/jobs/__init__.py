"""A tiny job for each task: `jobs/TASK.py` has `job(folder) -> Sample`."""

import importlib

TASKS = ["chat", "dpo", "matcha", "rerank", "retrieval", "speech-lm", "static", "tabular", "text2semantic"]
# All the weights of static are new. chat and dpo have the kind of model that speech-lm has.
ADAPTABLE = [task for task in TASKS if task not in ("chat", "dpo", "static")]


def arguments(task, folder, adapted=False):
    """What `graftwork.train` needs. For an adapter, a task without a pretrained model gets a run as its base."""
    import graftwork

    folder.mkdir(parents=True, exist_ok=True)
    sample = importlib.import_module(f"jobs.{task.replace('-', '_')}").job(folder)
    settings = {key: value for key, value in sample.settings.items() if key != "train.epochs"}
    settings |= {"device": "cpu", "device.threads": 1, "train.precision": "fp32", "train.log_every": 1}
    job = {"task": task, "data": sample.data, "base": sample.base, "preset": sample.preset, "settings": settings}
    if adapted and not sample.base:
        job["base"] = graftwork.train(
            **changed(job, {"train.steps": 2, "train.evaluate_every": 0}), out=folder / "base-run"
        ).path
    return job, sample.rows


def changed(job, settings):
    return job | {"settings": job["settings"] | settings}
