"""Pairs per second beside sentence-transformers' trainer: same data, model, batch, length and precision."""

import json
import tempfile
from pathlib import Path

import harness

BASE = "sentence-transformers/all-MiniLM-L6-v2"
DATA = harness.SHARED_DATA / "xquad-de"


def texts(name, data=DATA):
    lines = (data / f"{name}.jsonl").read_text("utf-8").splitlines()
    return {row["_id"]: row["text"] for row in map(json.loads, lines)}


def theirs(args):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from transformers import TrainerCallback

    corpus, queries, ends = texts("corpus", args.data), texts("queries", args.data), []
    judged = [line.split("\t") for line in (args.data / "qrels/train.tsv").read_text().splitlines()[1:]]
    pairs = Dataset.from_dict(
        {"anchor": [queries[q] for q, *_ in judged], "positive": [corpus[d] for _, d, _ in judged]}
    )

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(harness.clock())

    model = st.SentenceTransformer(args.base, device=args.device, model_kwargs={"use_kernels": False})
    model.max_seq_length = 256
    with tempfile.TemporaryDirectory() as out:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
        settings = st.SentenceTransformerTrainingArguments(
            out,
            max_steps=args.warm_up + args.steps,
            per_device_train_batch_size=32,
            bf16=args.precision == "bf16",
            use_cpu=args.device == "cpu",
            **quiet,
        )
        st.SentenceTransformerTrainer(
            model, settings, pairs, loss=MultipleNegativesRankingLoss(model), callbacks=[Clock()]
        ).train()
    return 32 * args.steps / (ends[-1] - ends[args.warm_up - 1])


def ours(args):
    settings = {"train.batch_size": 32, "task.max_length": 256}
    settings["task.dropout"] = None  # the peer's work: in a foreign language our default is 0
    return harness.train(args, "retrieval", args.data, settings, base=args.base)


if __name__ == "__main__":
    parser = harness.parser(__doc__, steps=3, precisions=["fp32", "bf16"])
    parser.add_argument("--base", default=BASE)
    parser.add_argument("--data", type=Path, default=DATA, help="in BEIR's layout")
    args = parser.parse_args()
    sides = {"sentence-transformers": theirs, "graftwork": ours}
    harness.compare(f"Retrieval training, {args.precision}", "pairs/s", sides, args)
