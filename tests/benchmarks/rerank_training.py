"""Pairs per second beside the trainer of sentence-transformers' `CrossEncoder`.

Both take eight queries a step, each with its passage and three negatives from BM25, at 256 tokens.
"""

import tempfile

import harness
from retrieval_training import DATA, texts

BASE = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERIES, PASSAGES, LENGTH = 8, 4, 256


def theirs(args):
    from datasets import Dataset
    from sentence_transformers import cross_encoder as st
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
    from transformers import TrainerCallback

    from graftwork_retrieval.data.bm25 import Bm25

    corpus, queries, rows, ends = texts("corpus"), texts("queries"), [], []
    passages = list(corpus.values())
    search = Bm25.of(passages)
    for query, document, _ in (line.split("\t") for line in (DATA / "qrels/train.tsv").read_text().splitlines()[1:]):
        found = [passages[row] for row in search.search([queries[query]], PASSAGES)[0]]
        group = list(dict.fromkeys([corpus[document], *found]))[:PASSAGES]
        rows += [{"query": queries[query], "passage": text, "label": float(not n)} for n, text in enumerate(group)]

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(harness.clock())

    model = st.CrossEncoder(BASE, device=args.device, max_length=LENGTH)
    with tempfile.TemporaryDirectory() as out:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
        settings = st.CrossEncoderTrainingArguments(
            out,
            max_steps=args.warm_up + args.steps,
            per_device_train_batch_size=QUERIES * PASSAGES,
            bf16=args.precision == "bf16",
            use_cpu=args.device == "cpu",
            **quiet,
        )
        loss = BinaryCrossEntropyLoss(model)
        st.CrossEncoderTrainer(model, settings, Dataset.from_list(rows), loss=loss, callbacks=[Clock()]).train()
    return QUERIES * PASSAGES * args.steps / (ends[-1] - ends[args.warm_up - 1])


def ours(args):
    settings = {"train.batch_size": QUERIES, "task.mine": PASSAGES - 1, "task.max_length": LENGTH}
    rate, note = harness.train(args, "rerank", DATA, settings, base=BASE)
    return rate * PASSAGES, note


if __name__ == "__main__":
    args = harness.parser(__doc__, steps=3, precisions=["fp32", "bf16"]).parse_args()
    harness.compare(
        f"Reranker training, {args.precision}", "pairs/s", {"CrossEncoder": theirs, "graftwork": ours}, args
    )
