"""Seconds from the command to its exit, for `check --data-only` on a small file and `search` on a small index.

--before names a checkout of another commit, whose sources then run in turns with ours.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
from retrieval_training import BASE, DATA


def seconds(command, environment):
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], env=environment, check=True, capture_output=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--before", type=Path)
    args, sides = parser.parse_args(), {"now": dict(os.environ)}
    if args.before:
        sources = [*args.before.glob("*/src"), *args.before.glob("*/*/src")]
        sides["before"] = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sources))}
    with tempfile.TemporaryDirectory() as name:
        (pairs := Path(name, "pairs.csv")).write_text("query,positive\nWho bakes?,Ana bakes.\nWho eats?,Bo eats.\n")
        jobs = {("import torch", ""): (["-c", "import torch"], sides["now"])}
        for side, environment in sides.items():
            run, index, graftwork = f"{name}/{side}", f"{name}/{side}-index", ["-m", "graftwork"]
            untrained = ["--base", BASE, "train.steps=0", "train.evaluate_every=0", "task.max_length=32"]
            seconds([*graftwork, "train", "retrieval", "--data", DATA, "--out", run, *untrained], environment)
            seconds([*graftwork, "index", run, "--data", DATA, "--out", index], environment)
            jobs["check --data-only", side] = (
                [*graftwork, "check", "retrieval", "--data", pairs, "--data-only"],
                environment,
            )
            jobs["search", side] = [*graftwork, "search", index, "Wer gewann?"], environment
        rounds = [{job: seconds(*how) for job, how in jobs.items()} for _ in range(args.rounds)]
    for job in sorted(jobs):
        print(f"  {' '.join(job):<26}{harness.spread([each[job] for each in rounds])} s")
