import json
import random

import tiny

from graftwork import Sample


def pairs(count=24, seed=0):
    """A query is two words of its passage. Every fourth passage has a second query, and every third a negative."""
    rng = random.Random(seed)
    passages = [["".join(rng.choices("abcdefghijkl", k=3)) for _ in range(rng.randint(2, 7))] for _ in range(count)]
    rows = []
    for number in range(count):
        words = passages[number - (number % 4 == 3)]
        negative = [" ".join(passages[number - 2])] * (number % 3 == 0)
        rows.append({"query": " ".join(rng.sample(words, 2)), "pos": [" ".join(words)], "neg": negative})
    return rows


def job(folder):
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pairs()))
    base = tiny.encoder_folder(folder / "encoder")
    settings = {"task.mine": 2, "task.layer_norm": True, "optimizer.lr": 1e-3}
    return Sample(folder / "pairs.jsonl", str(base), settings=settings, rows=[{"text": "abc def"}, {"document": "g"}])
