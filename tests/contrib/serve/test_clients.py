"""LangChain's and Cohere's own clients, against a run and against an index."""

import asyncio

import cohere
import jobs
import numpy as np
import pytest
from langchain_cohere import CohereEmbeddings, CohereRerank
from langchain_core.documents import Document

import graftwork
from graftwork_retrieval import build_index
from graftwork_retrieval.cross_encoder.scoring import Reranker
from graftwork_serve.langchain import GraftworkEmbeddings

TEXTS = ["abc def ghi", "gh", "ijk l"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    job, _ = jobs.arguments("retrieval", folder := tmp_path_factory.mktemp("retrieval"))
    settings = {"task.query_prefix": "q ", "task.document_prefix": "d ", "train.steps": 1, "train.evaluate_every": 0}
    run = graftwork.train(**jobs.changed(job, settings), out=folder / "run")
    build_index(run.path, [{"text": text} for text in TEXTS], folder / "index")
    return run, folder / "index"


@pytest.mark.parametrize("served", ["run", "index"])
def test_one_embeddings_object_tells_queries_from_documents(serving, runs, served):
    run, index = runs
    url = serving(run.path if served == "run" else index).url
    queries, documents = (
        [output.values["embedding"] for output in run.predict(TEXTS, {"side": side})] for side in ("query", "document")
    )
    assert not np.allclose(queries, documents, atol=1e-3)
    for client in (
        GraftworkEmbeddings(f"{url}/v1"),
        CohereEmbeddings(model="any", base_url=url, cohere_api_key="none"),
    ):
        np.testing.assert_allclose(client.embed_documents(TEXTS), documents, atol=1e-5)
        np.testing.assert_allclose(client.embed_query(TEXTS[1]), queries[1], atol=1e-5)

    async def both(client):
        return [*await client.aembed_documents(TEXTS[:1]), await client.aembed_query(TEXTS[0])]

    np.testing.assert_allclose(
        asyncio.run(both(GraftworkEmbeddings(f"{url}/v1"))), [documents[0], queries[0]], atol=1e-5
    )
    answer = cohere.ClientV2("none", base_url=url).embed(model="any", texts=TEXTS, input_type="search_document")
    np.testing.assert_allclose(answer.embeddings.float_, documents, atol=1e-5)


@pytest.mark.parametrize("served", ["run", "index"])
def test_cohere_reranks(serving, runs, reranker, served):
    _, index = runs
    url = (serving(reranker) if served == "run" else serving(index, rerank=str(reranker))).url

    model = Reranker(reranker)

    def expected(texts):
        return model.score(["abc"] * len(texts), texts).sigmoid().numpy()

    def in_order(results):
        return [result.relevance_score for result in sorted(results, key=lambda result: result.index)]

    asked = {"model": "any", "query": "abc"}
    cut = cohere.ClientV2("none", base_url=url).rerank(**asked, documents=TEXTS, max_tokens_per_doc=2).results
    np.testing.assert_allclose(in_order(cut), expected(["abc def", "gh", "ijk l"]), atol=1e-5)
    rows = [{"title": "t", "body": text, "other": "x"} for text in TEXTS]
    fields = cohere.Client("none", base_url=url).rerank(**asked, documents=rows, rank_fields=["title", "body"]).results
    np.testing.assert_allclose(in_order(fields), expected([f"t\n{text}" for text in TEXTS]), atol=1e-5)
    compressor = CohereRerank(model="any", base_url=url, cohere_api_key="none", top_n=2)
    best = compressor.compress_documents([Document(text) for text in TEXTS], "abc")
    assert [each.page_content for each in best] == [TEXTS[n] for n in np.argsort(-expected(TEXTS))[:2]]
