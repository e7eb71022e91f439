"""An index of a million synthetic vectors: FAISS beside exact search. Encoding is left out of every measurement."""

import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import torch

from graftwork_retrieval.index import vectors as neighbours

WIDTH, QUERIES = 384, 200


def draw(count, generator):
    """Unit vectors with much of their spread in 32 directions, around 2,000 topics, as embeddings have."""
    fixed = np.random.default_rng(0)
    topics, directions = fixed.standard_normal((2000, 32), "f4"), fixed.standard_normal((32, WIDTH), "f4") / 32**0.5
    latent = topics[generator.integers(len(topics), size=count)] + 0.8 * generator.standard_normal((count, 32), "f4")
    vectors = latent @ directions + generator.random((count, WIDTH), "f4") - 0.5
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def latency(search, queries):
    times = []
    for query in queries.split(1):
        began = time.perf_counter()
        search(query)
        times.append(time.perf_counter() - began)
    return f"{1000 * np.median(times):.1f} ms a query (median)"


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--count", type=int, default=1_000_000)
    count, generator = parser.parse_args().count, np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder) / "vectors").open("wb") as file:
            for start in range(0, count, 50_000):
                file.write(draw(min(50_000, count - start), generator).tobytes())
        vectors, queries = np.memmap(path, "f4", "c", shape=(count, WIDTH)), torch.from_numpy(draw(QUERIES, generator))

        truth = neighbours.exact(vectors, queries, 10)
        print(f"\n{count:,} vectors of {WIDTH} dimensions, {vectors.nbytes / 1e6:.0f} MB mapped from disk")
        exact = latency(lambda q: neighbours.exact(vectors, q, 10), queries[:10])
        print(f"  exact  {exact}; peak {harness.peak_megabytes('cpu'):.0f} MB")
        began = time.perf_counter()
        index, reported = neighbours.build_faiss(vectors, None)
        seconds = time.perf_counter() - began
        found = neighbours.approximate(index, vectors, queries, 10)
        recall = np.mean([len(a.keys() & b.keys()) / 10 for a, b in zip(found, truth, strict=True)])
        print(
            f"  faiss  {latency(lambda q: neighbours.approximate(index, vectors, q, 10), queries)}; "
            f"peak {harness.peak_megabytes('cpu'):.0f} MB; built in {seconds:.0f} s; "
            f"recall@10 {recall:.3f} (it reported {reported:.3f}), probing {index.nprobe} of {index.nlist} lists"
        )
