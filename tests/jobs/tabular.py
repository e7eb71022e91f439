"""A tiny table with a column of each kind."""

from graftwork import Sample
from graftwork_tabular.sample import write_sample


def job(folder):
    sample = write_sample(folder, rows=24)
    settings = {"task.target": "demand", "task.periods": {"hour": 24}, "task.hidden": [16, 16], "task.l2": 1e-3}
    return Sample(sample.data, settings=settings | {"task.embedding_width": 4, "task.dropout": 0.1}, rows=sample.rows)
