"""Changing 10 of 100,000 passages in an index, and searching it under filters.

So that the first build takes minutes, the passages are eight words long, drawn from xquad-en.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
from retrieval_training import BASE, texts

from graftwork.progress import show_messages
from graftwork_retrieval import build_index

FILTERS = {"none": None, "a half": {"half": 0}, "a hundredth": {"hundredth": 0}}


def timed(function, *arguments, **options):
    began = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - began


def main(folder, count):
    data, draw = harness.SHARED_DATA / "xquad-en", random.Random(0)
    words, queries = " ".join(texts("corpus", data).values()).split(), list(texts("queries", data).values())[::12]
    rows = []
    for number in range(count):
        starts = [draw.randrange(len(words) - 4) for _ in range(2)]
        text = " ".join(word for start in starts for word in words[start : start + 4])
        rows.append({"id": number, "text": text, "half": number % 2, "hundredth": number % 100})

    def save():
        (folder / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    save()
    _, seconds = timed(build_index, BASE, folder / "corpus.jsonl", folder / "index", faiss=True, precision="int8")
    print(f"{count:,} passages indexed in {seconds:.0f} s")
    for row in rows[:: count // 10]:
        row["text"] += " again"
    save()
    index, seconds = timed(build_index, None, None, folder / "index", update=True)
    print(f"10 changed: updated in {seconds:.1f} s")
    index.search("warm")
    for name, where in FILTERS.items():
        exact, dense = ([timed(index.search, q, 10, mode, where=where) for q in queries] for mode in ("exact", "dense"))
        shared = [
            len({hit.id for hit in a} & {hit.id for hit in b}) for (a, _), (b, _) in zip(exact, dense, strict=True)
        ]
        exact, dense = (1000 * np.median([seconds for _, seconds in each]) for each in (exact, dense))
        print(f"filter {name}: exact {exact:.1f} ms; FAISS {dense:.1f} ms, recall@10 {np.mean(shared) / 10:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    show_messages()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().count)
