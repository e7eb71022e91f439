"""nDCG@10 of an exported model on xquad-de's test questions, by sentence-transformers' own evaluator alone."""

import argparse

from retrieval_training import DATA, texts

if __name__ == "__main__":
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    model, relevant = SentenceTransformer(parser.parse_args().export), {}
    for query, document, _ in map(str.split, (DATA / "qrels/test.tsv").read_text().splitlines()[1:]):
        relevant.setdefault(query, set()).add(document)
    metrics = InformationRetrievalEvaluator(texts("queries"), texts("corpus"), relevant, write_csv=False)(model)
    print(f"ndcg@10 {metrics['cosine_ndcg@10']:.4f}")
