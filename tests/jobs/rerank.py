import json

import tiny
from jobs.retrieval import pairs

from graftwork import Sample


def job(folder):
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pairs()))
    base = tiny.encoder_folder(folder / "encoder")
    settings = {"task.mine": 2, "task.depth": 4, "optimizer.lr": 1e-3}
    rows = [{"query": "abc", "document": "abc def"}, {"query": "de f", "document": "g"}]
    return Sample(folder / "pairs.jsonl", str(base), settings=settings, rows=rows)
