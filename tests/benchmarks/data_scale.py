"""Reading, preparing and planning 500,000 different retrieval pairs, beside 50,000. No model is loaded."""

import csv
import functools
import random

import harness
from retrieval_training import BASE, texts

from graftwork.model.job import choose_device
from graftwork.prepared import cache
from graftwork.prepared.batches import Plan
from graftwork.training import preparation
from graftwork.training.request import Request


def write_pairs(path, count):
    words, draw = " ".join(texts("corpus").values()).split(), random.Random(0)
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["query", "positive"])
        table.writerows([" ".join(draw.choices(words, k=k)) for k in (6, 30)] for _ in range(count))


def prepare(count, args):
    write_pairs(data := args.folder / "pairs.csv", count)
    job = Request("retrieval", data, None, BASE, None, [], False).job(args.folder / "assets")
    _ = job.task().tokens  # imports and downloads would flatter the larger job
    before, began = harness.peak_megabytes("cpu"), harness.clock()
    reading = preparation.read(job, data, None, args.folder)
    job.assets.rmdir()
    preparation.fit(job, reading, args.folder / "inherited", device := choose_device("cpu"))
    folder, _ = preparation.prepare_for_training(job, reading, False, device, args.folder / "cache")
    plan = Plan(job.task().lengths(cache.open_prepared(folder)["train"]), 32, 0)
    for step in range(plan.steps_per_epoch):
        plan.batch(step)
    seconds = harness.clock() - began
    return count / seconds, f"{seconds:.1f} s; {before:.0f} MB of the peak were there before reading"


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--count", type=int, default=500_000)
    parser.set_defaults(rounds=1)
    args = parser.parse_args()
    args.device = "cpu"  # nothing here runs on another
    sides = {f"graftwork, {count:,}": functools.partial(prepare, count) for count in (args.count // 10, args.count)}
    harness.compare("Reading, preparing and planning", "pairs/s", sides, args)
