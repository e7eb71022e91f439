"""Documents per second beside sentence-transformers' `encode`, in fp32, tokenizing included."""

import tempfile
import time

import harness
from retrieval_training import BASE, DATA, texts


def rate(encode):
    documents = list(texts("corpus").values())
    encode(documents[:8])
    began = time.perf_counter()
    encode(documents)
    return len(documents) / (time.perf_counter() - began)


def theirs(args):
    from sentence_transformers import SentenceTransformer

    return rate(SentenceTransformer(BASE, device=args.device).encode)


def ours(args):
    import graftwork

    with tempfile.TemporaryDirectory() as out:
        graftwork.train("retrieval", DATA, base=BASE, out=out, settings=["train.steps=0", "train.evaluate_every=0"])
        run = graftwork.load(out, device=args.device)
        return rate(lambda documents: run.predict(documents, {"side": "document"}))


if __name__ == "__main__":
    sides = {"sentence-transformers": theirs, "graftwork": ours}
    harness.compare("Encoding a corpus", "documents/s", sides, harness.parser(__doc__).parse_args())
