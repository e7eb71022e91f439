"""Documents per second beside sentence-transformers' `encode` in fp32, tokenizing included; and each side's nDCG@10.

Its ONNX backend needs optimum, so the graphs that it would load, from the model's own repository, are run here in
onnxruntime as `encode` would run them: sorted by length, 32 at a time, padded.
"""

import functools
import time
from pathlib import Path

import harness
import numpy as np
import pytrec_eval
from retrieval_training import BASE, DATA, texts

GRAPHS = "Xenova/all-MiniLM-L6-v2"


def measure(args, encode):
    """`encode(texts, side)` gives unit vectors."""
    corpus, queries, judged = texts("corpus", args.data), texts("queries", args.data), {}
    documents = list(corpus.values())
    encode(documents[:8], "document")
    began = time.perf_counter()
    vectors = np.asarray(encode(documents, "document"))
    rate = len(documents) / (time.perf_counter() - began)
    for query, document, grade in map(str.split, (args.data / "qrels/test.tsv").read_text().splitlines()[1:]):
        judged.setdefault(query, {})[document] = int(grade)
    scores = np.asarray(encode([queries[query] for query in judged], "query")) @ vectors.T
    found = {query: dict(zip(corpus, row, strict=True)) for query, row in zip(judged, scores.tolist(), strict=True)}
    metrics = pytrec_eval.RelevanceEvaluator(judged, {"ndcg_cut.10"}).evaluate(found).values()
    return rate, f"nDCG@10 {np.mean([each['ndcg_cut_10'] for each in metrics]):.4f}"


def theirs(args):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(BASE, device=args.device)
    return measure(args, lambda texts, _: model.encode(texts))


def in_onnxruntime(args, graph):
    import onnxruntime
    from transformers import AutoTokenizer

    session, tokenizer = onnxruntime.InferenceSession(graph), AutoTokenizer.from_pretrained(BASE)

    def encode(texts, _):
        order, vectors = np.argsort([-len(text) for text in texts]), np.empty((len(texts), 384), "f4")
        for rows in np.split(order, range(32, len(order), 32)):
            feed = tokenizer(
                [texts[i] for i in rows], padding=True, truncation=True, max_length=256, return_tensors="np"
            )
            output = session.run(None, {entry.name: feed[entry.name] for entry in session.get_inputs()})[0]
            vectors[rows] = output if output.ndim == 2 else (output * feed["attention_mask"][..., None]).sum(1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return measure(args, encode)


def their_graph(name, args):
    from huggingface_hub import hf_hub_download

    return in_onnxruntime(args, hf_hub_download(GRAPHS, f"onnx/{name}.onnx"))


def untrained(args, precision):
    import graftwork

    settings = ["train.steps=0", "train.evaluate_every=0"]
    graftwork.train("retrieval", args.data, base=BASE, out=args.folder / "run", settings=settings)
    return graftwork.load(args.folder / "run", device=args.device, precision=precision)


def ours(precision, args):
    run = untrained(args, precision)
    return measure(args, lambda texts, side: [each.values["embedding"] for each in run.predict(texts, {"side": side})])


def our_graph(args):
    untrained(args, "fp32").export("onnx", args.folder / "model.onnx", {"precision": "int8"})
    return in_onnxruntime(args, args.folder / "model.onnx")


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="in BEIR's layout")
    parser.add_argument("--graphs", action="store_true", help="also ONNX graphs, theirs and ours")
    args = parser.parse_args()
    sides = {"sentence-transformers": theirs}
    for precision in ("fp32", "int8" if args.device == "cpu" else "bf16"):
        sides[f"graftwork, {precision}"] = functools.partial(ours, precision)
    if args.graphs:
        sides["its ONNX graph"] = functools.partial(their_graph, "model")
        sides["its ONNX graph, int8"] = functools.partial(their_graph, "model_quantized")
        sides["graftwork's graph, int8"] = our_graph
    harness.compare("Encoding a corpus", "documents/s", sides, args)
