import json

import numpy as np
import pytest
import tiny
import torch
import transformers
from broken_exports import assert_check_notices, assert_no_paths

import graftwork
from graftwork import UserError
from graftwork_retrieval import build_index
from graftwork_retrieval.cross_encoder.scoring import Reranker
from graftwork_retrieval.data.prepared import links_of

QUERIES = ["abc", "de fg hij", "k", "abc"]
PASSAGES = ["abc def ghi jkl", "b", "cd ef " * 40, "fed cba ihg lkj"]


def classifier_folder(folder, architecture="bert", **changes):
    config = tiny.encoder(architecture, **{"num_labels": 1, "pad_token_id": 0} | changes).config
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.model_max_length = 64
    if getattr(config, "type_vocab_size", 0) < 2:
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("architecture", "changes", "is_packed"),
    [
        ("bert", {}, True),
        ("bert", {"num_labels": 2}, True),
        ("xlm-roberta", {"type_vocab_size": 1}, True),
        ("modernbert", {"classifier_pooling": "mean"}, True),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 16}, True),
        ("deberta-v2", {"pooler_hidden_size": 32}, False),
    ],
)
def test_scores_equal_those_of_transformers_one_pair_at_a_time(architecture, changes, is_packed, tmp_path):
    folder = classifier_folder(tmp_path, architecture, **changes)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(folder), []
    for pair in zip(QUERIES, PASSAGES, strict=True):
        logits = model(**tokenizer(*pair, truncation=True, return_tensors="pt")).logits[0].detach()
        expected.append(logits[0] if len(logits) == 1 else logits.softmax(0)[1].logit())
    reranker = Reranker(folder, device="cpu")
    torch.testing.assert_close(reranker.score(QUERIES, PASSAGES), torch.stack(expected), atol=1e-5, rtol=1e-4)
    assert (reranker.model._pooling is not None) == is_packed


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return classifier_folder(tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def train_rerank(classifier, tmp_path):
    def run(data, *settings, base=classifier):
        usual = ["train.steps=2", "train.batch_size=8", "train.precision=fp32", "train.log_every=1", "device=cpu"]
        return graftwork.train("rerank", data, base=base, out=tmp_path / "reranker", settings=[*usual, *settings])

    return run


@pytest.mark.parametrize("loss", ["softmax", "bce"])
def test_the_loss_follows_its_formula(loss, train_rerank, classifier, write):
    rows = [{"query": "abc", "pos": ["abc d"], "neg": ["e f", "ghi"]}, {"query": "j", "pos": ["k j"], "neg": ["l"]}]
    settings = ["task.mine=0", "task.dropout=0", "train.holdout=0", "train.steps=1", f"task.loss={loss}"]
    run, reranker, expected = train_rerank(write("a.jsonl", rows), *settings), Reranker(classifier, device="cpu"), []
    for row in rows:
        logits = reranker.score([row["query"]] * (1 + len(row["neg"])), row["pos"] + row["neg"])
        pointwise = -logits[0].sigmoid().log() - (1 - logits[1:].sigmoid()).log().mean()
        expected.append(float(pointwise if loss == "bce" else -logits.softmax(0)[0].log()))
    assert next(iter(run.metrics()))["loss"] == pytest.approx(np.mean(expected), abs=1e-5)


def test_it_is_evaluated_on_top_of_a_retriever(train_rerank, train, classifier, beir, tmp_path):
    retriever = train(beir)
    run = train_rerank(beir, f"task.retriever={retriever.path}", "task.depth=12", "optimizer.lr=0.01")
    metrics, alone = run.evaluate(beir, out=tmp_path / "details"), retriever.evaluate(beir)
    assert metrics["retriever/ndcg@10"] == pytest.approx(alone["ndcg@10"])
    assert metrics["recall@12"] == metrics["retriever/recall@12"]
    by_words = run.evaluate(beir, options={"retriever": "bm25", "baselines": False})
    assert (by_words["retriever/ndcg@10"], "base/gain" in by_words) == (pytest.approx(alone["bm25/ndcg@10"]), False)

    summary = [json.loads(line) for line in (tmp_path / "details" / "summary.jsonl").read_text().splitlines()]
    assert [row["system"] for row in summary] == ["run", "retriever", "base"]
    assert summary[1]["ndcg@10"] == pytest.approx(alone["ndcg@10"], abs=1e-4)
    assert "retriever: ndcg@10" in summary[1]["verdict"]

    index = build_index(retriever.path, beir, tmp_path / "index")
    described = [json.loads(line) for line in (tmp_path / "details" / "queries.jsonl").read_text().splitlines()]
    for name, model in {"mrr@10": run.path, "base/mrr@10": classifier}.items():
        reranker, reciprocal = Reranker(model, device="cpu"), []
        for row in described:
            hits = index.search(row["query"], top=12)
            logits = reranker.score([row["query"]] * 12, [hit.text for hit in hits]).round(decimals=5).tolist()
            order = [name for _, name in sorted(zip(logits, (hit.id for hit in hits), strict=True), reverse=True)][:10]
            reciprocal.append(max([1 / (1 + order.index(id)) for id in row["relevant_ids"] if id in order], default=0))
        assert metrics[name] == pytest.approx(np.mean(reciprocal))


def test_negatives_are_the_retrievers_candidates_and_never_positives(train_rerank, write):
    rows = [{"query": q, "positive": p} for q, p in [("ab", "ab c"), ("ab", "ab d"), ("e", "e ab"), ("f", "f g")]]
    run = train_rerank(data := write("a.jsonl", rows), "train.holdout=0", "train.steps=0")
    dataset = run.dataset(data, "train")
    links = links_of(dataset)
    with run.inferring() as context:
        mined = run.task.before_epoch(run.model, dataset, context)["mined"].numpy()
    texts = [[links.corpus.get("text", row) for row in links.find(keys[keys != 0])] for keys in mined]
    assert texts == [["e ab"], ["e ab"], [], []]


def test_repeated_rows_do_not_hide_that_there_are_negatives(train_rerank, write):
    data = write("repeated.csv", "query,positive\n" + "a,b\nc,d\n" * 2)
    assert train_rerank(data, "train.holdout=0", "train.steps=0").manifest()["status"] == "finished"


def test_the_exports_score_as_the_run(train_rerank, beir, tmp_path):
    from sentence_transformers import CrossEncoder

    run = train_rerank(beir, "adapter=lora", "optimizer.lr=0.02", "task.max_length=24", "train.evaluate_every=0")
    run.export("sentence-transformers", tmp_path / "exported")
    pairs = list(zip(QUERIES, PASSAGES, strict=True))
    scores = [output.values["score"] for output in run.predict([{"query": q, "document": p} for q, p in pairs])]
    assert CrossEncoder(str(tmp_path / "exported"), device="cpu").predict(pairs) == pytest.approx(scores, abs=1e-5)
    assert run.export("peft", tmp_path / "adapter") < 1e-4
    assert_no_paths(out := tmp_path / "exported", tmp_path.parent)
    assert_check_notices(run, "sentence-transformers", out, out / "model.safetensors", ["shuffled"])
    with pytest.raises(UserError, match=r'row 1: a reranker scores pairs\. Give rows with a "query"'):
        run.predict("abc")


def test_each_mistake_gets_one_clear_error(train_rerank, base, beir, write):
    rated = write("rated.csv", "query,document,score\na,b,0.5\nc,d,0.25\ne,f,0.75\n")
    for data, setting, message in [
        (rated, "task.mine=1", "rated.csv:2: these pairs are rated"),
        (beir, "task.max_length=65", "takes 64 tokens at most"),
        (beir, "task.retriever=./no where", "task.retriever ./no where: there is no such folder"),
        (write("one.csv", "query,positive\na,b\nc,b\n"), "train.holdout=0", "there is no negative"),
    ]:
        with pytest.raises(UserError, match=message):
            train_rerank(data, setting)
    with pytest.raises(UserError, match=r"--rerank .*: this is not a cross-encoder"):
        Reranker(base)
