"""A static run beside its teacher in sentence-transformers, and beside model2vec's distillation of the same teacher.

Speed is on 10,000 passages, with tokenising and without loading. The passages are the collection's sentences, shuffled
into new passages of the same lengths. The teacher gets only the first 300 of them, since its speed does not depend on
the count. nDCG@10 is on the collection's test queries. model2vec needs its extra `distill`.
"""

import random
import time
from pathlib import Path

import harness
from retrieval_encoding import measure
from retrieval_training import BASE, texts

import graftwork

PASSAGES, FOR_THE_TEACHER = 10_000, 300


def passages(args):
    documents = [text.split(". ") for text in texts("corpus", args.data).values()]
    sentences, rng = [sentence for document in documents for sentence in document], random.Random(0)
    return [". ".join(rng.choices(sentences, k=len(rng.choice(documents)))) for _ in range(PASSAGES)]


def timed(args, encode, count=PASSAGES):
    some = passages(args)[:count]
    encode(["warm up"])
    began = time.perf_counter()
    encode(some)
    return len(some) / (time.perf_counter() - began)


def teacher(args):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(BASE, device=args.device)
    return timed(args, model.encode, FOR_THE_TEACHER), measure(args, lambda some, _: model.encode(some))[1]


def model2vec(args):
    from model2vec.distill import distill

    model = distill(BASE, device=args.device)
    model.normalize = True
    return timed(args, model.encode), measure(args, lambda some, _: model.encode(some).astype("f4"))[1]


def ours(args):
    run = graftwork.load(args.run, device=args.device)

    def encode(some, side="document"):
        return [output.values["embedding"] for output in run.predict(some, {"side": side})]

    return timed(args, encode), measure(args, encode)[1]


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("run", help=f"from `graftwork train static --data DATA/corpus.jsonl --base {BASE}`")
    parser.add_argument("--data", type=Path, default=harness.SHARED_DATA / "xquad-en")
    sides = {"sentence-transformers": teacher, "model2vec": model2vec, "graftwork": ours}
    harness.compare("Static embeddings", "passages/s", sides, parser.parse_args())
