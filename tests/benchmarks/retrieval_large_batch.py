"""Peak memory of a step on 1,024 different pairs, beside steps on 32, at the task's defaults."""

import functools
import json
import tempfile
from pathlib import Path

import harness
from retrieval_training import BASE, texts


def train(batch_size, args):
    import graftwork

    words, queries = " ".join(texts("corpus").values()).split(), list(texts("queries").values())
    rows = ({"query": queries[i], "positive": " ".join(words[20 * i : 20 * i + args.length])} for i in range(1024))
    settings = {"train.batch_size": batch_size, "train.steps": 2 if batch_size == 32 else 1, "train.holdout": 0}
    settings |= {"task.max_length": args.length, "device": args.device, "train.evaluate_every": 0}
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder) / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
        *_, last = graftwork.train("retrieval", data, base=BASE, out=Path(folder) / "run", settings=settings).metrics()
    return last["examples"] / last["seconds"]


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--length", type=int, default=64, help="tokens in a passage")
    parser.set_defaults(rounds=1)
    args = parser.parse_args()
    sides = {f"graftwork, batch {size}": functools.partial(train, size) for size in (32, 1024)}
    harness.compare(f"A large batch, {args.length} tokens", "pairs/s", sides, args)
