"""The time to index a folder of documents, and then one with ten times as many.

With a static run as MODEL, encoding costs almost nothing, so any cost that grows faster than the corpus shows.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import harness

from graftwork_retrieval import build_index


def write_documents(folder, count):
    pages = (harness.SHARED_DATA / "poetry/docs").rglob("*.md")
    lines, rng = [line for page in sorted(pages) for line in page.read_text("utf-8").split("\n\n")], random.Random(0)
    lines = [line for line in lines if line[:1].isalpha()]
    for number in range(count):
        (path := folder / str(number // 100) / f"{number}.md").parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"# Part {n}\n\n{' '.join(rng.sample(lines, 3))}\n\n" for n in range(4)), "utf-8")
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--files", type=int, default=500)
    args = parser.parse_args()
    seconds = []
    with tempfile.TemporaryDirectory() as top:
        for count in (5, args.files, 10 * args.files):  # the first only imports
            documents, began = write_documents(Path(top, f"docs-{count}"), count), time.perf_counter()
            index = build_index(args.model, documents, Path(top, f"index-{count}"), hybrid=True)
            seconds.append(time.perf_counter() - began)
            print(f"{count:,} files, {len(index):,} passages: {seconds[-1]:.1f} s", flush=True)
    print(f"Ten times the documents take {seconds[2] / seconds[1]:.1f} times as long.")
