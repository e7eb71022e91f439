"""Learning from documents alone, at the default settings and 128 tokens, judged on real test queries.

The documents are written out as a folder of Markdown files, so that training sees no query. `code` is the demo's.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import harness

import graftwork
from graftwork.progress import show_messages

BASE = "sentence-transformers/all-MiniLM-L6-v2"


def rows(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def collection(name, folder):
    """The labelled data, and the texts of its documents."""
    if name != "code":
        data = Path(name) if Path(name).is_dir() else harness.SHARED_DATA / name
        return data, [f"{row.get('title', '')}\n\n{row['text']}" for row in rows(data / "corpus.jsonl")]
    (folder / "code").mkdir()
    data = graftwork.component("task", "retrieval").sample(folder / "code").data
    return data, [row["positive"]["text"] for file in sorted(data.iterdir()) for row in rows(file)]


def measure(name, folder, args):
    data, texts = collection(name, folder)
    if args.rows:
        documents = folder / "corpus.jsonl"
        documents.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    else:
        (documents := folder / "docs").mkdir()
        for number, text in enumerate(texts):
            (documents / f"{number}.md").write_text(text, "utf-8")
    began, settings = time.perf_counter(), ["task.max_length=128", *args.set]
    run = graftwork.train("retrieval", documents, base=args.base, out=folder / "run", settings=settings)
    minutes, metrics = (time.perf_counter() - began) / 60, run.evaluate(data, "test")
    print(
        f"{name}: nDCG@10 {metrics['base/ndcg@10']:.3f} -> {metrics['ndcg@10']:.3f}, {metrics['base/gain']:+.4f} "
        f"({metrics['base/gain_low']:+.3f} to {metrics['base/gain_high']:+.3f}); {run.step} steps, {minutes:.1f} min",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collections", nargs="*", default=["xquad-de", "xquad-en", "code"], help="or a BEIR folder")
    parser.add_argument("--base", default=BASE)
    parser.add_argument("--rows", action="store_true", help="give the documents as one record file, uncut")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--keep", type=Path, help="a folder in which the runs stay")
    args = parser.parse_args()
    show_messages()
    for name in args.collections:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := (args.keep or Path(scratch)) / Path(name).name).mkdir(parents=True)
            measure(name, folder, args)
