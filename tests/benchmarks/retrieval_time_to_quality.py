"""Training time until the test nDCG@10 that one epoch of sentence-transformers reaches: 128 tokens, fp32, defaults.

The peer is shared/tools/peer_retrieval.py. Both clocks cover the steps alone.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import harness

import graftwork

BASE = "sentence-transformers/all-MiniLM-L6-v2"
PEER = harness.SHARED_DATA.parent / "tools" / "peer_retrieval.py"


def theirs(data):
    done = subprocess.run([sys.executable, PEER, data], capture_output=True, text=True, check=True)
    report = json.loads(done.stdout.splitlines()[-1])
    return report["tuned_ndcg10"], report["pairs"] / report["pairs_per_second"]


def ours(data, target, settings, folder):
    """The test queries stand in as validation data, which steers nothing but the stop."""
    (test := folder / "test").mkdir()
    for name in ("corpus.jsonl", "queries.jsonl", "qrels/test.tsv"):
        shutil.copy(data / name, test)
    seen = []

    def watch(event):
        if event.kind == "evaluated":
            seen.append((event.step, event.values["ndcg@10"], event.values["seconds"]))
            if seen[-1][1] >= target:
                event.stop()

    settings = ["task.max_length=128", "train.precision=fp32", "train.evaluate_every=4", *settings]
    graftwork.train("retrieval", data, val=test, base=BASE, out=folder / "run", settings=settings, callbacks=[watch])
    return seen[-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=harness.SHARED_DATA / "xquad-de", help="in BEIR's layout")
    parser.add_argument("--peer", type=float, nargs=2, metavar=("NDCG", "SECONDS"), help="from an earlier run")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    target, allowed = args.peer or theirs(args.data)
    print(f"sentence-transformers  nDCG@10 {target:.3f} in {allowed:.1f} s", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        step, reached, seconds = ours(args.data, target, args.set, Path(scratch))
    print(f"graftwork              nDCG@10 {reached:.3f} in {seconds:.1f} s ({step} steps): x{seconds / allowed:.2f}")
