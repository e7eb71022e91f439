"""Resuming a run for one step, on unchanged data of 50,000 rows beside 500. It should take at most twice as long."""

import functools
import random
import statistics

import harness

import graftwork


def write_table(path, count):
    draw = random.Random(0)
    rows = (
        f"{draw.random():.4f},{draw.gauss(0, 1):.4f},{draw.choice('abcd')},{draw.choice('xy')}\n" for _ in range(count)
    )
    path.write_text("share,size,kind,label\n" + "".join(rows), encoding="utf-8")


def resume(count, args):
    """In a process that has its imports behind it, which would otherwise hide the difference."""
    write_table(data := args.folder / "table.csv", count)
    settings = {"device": args.device, "train.steps": 1, "train.evaluate_every": 0}
    run, seconds = graftwork.train("tabular", data, out=args.folder / "run", settings=settings).path, []
    for steps in range(2, 7):
        began = harness.clock()
        graftwork.resume(run, settings={"train.steps": steps})
        seconds.append(harness.clock() - began)
    return 1 / statistics.median(seconds), f"{statistics.median(seconds):.2f} s"


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--count", type=int, default=50_000)
    args = parser.parse_args()
    sides = {f"graftwork, {count:,}": functools.partial(resume, count) for count in (args.count // 100, args.count)}
    harness.compare("Resuming on unchanged data", "resumes/s", sides, args)
