import json
import math

import numpy as np
import pytest
import pytrec_eval
import torch
from jobs.retrieval import job, pairs
from runs import lines, weights

import graftwork
from graftwork import UserError
from graftwork.testing import check_task
from graftwork_retrieval.evaluation.metrics import paired_interval, per_query
from graftwork_retrieval.training.loss import multi_label_nce

STILL = ["task.dropout=0", "train.holdout=0", "train.steps=1", "train.batch_size=99"]


def embed(run, texts, side):
    return torch.tensor([output.values["embedding"] for output in run.predict(texts, {"side": side})])


def test_it_keeps_the_contract(tmp_path):
    sample = job(tmp_path)
    check_task("retrieval", data=sample.data, base=sample.base, settings=sample.settings, rows=sample.rows)


def test_the_loss_gives_the_reference_value_and_zero_without_negatives():
    scores = torch.tensor([[2.0, 1, 0], [2, 1, 0], [0, 1, 3], [5, 5, 5]], requires_grad=True)
    negative = torch.tensor([[0, 0, 1], [0, 0, 1], [1, 1, 0], [0, 0, 0]]).bool()
    losses = multi_label_nce(scores[[0, 1, 2, 3], [0, 1, 2, 0]], scores, negative)
    assert losses.sum().item() / 2 == pytest.approx(0.305018, abs=1e-6)  # the reference divides by its two queries
    losses.sum().backward()
    assert (losses[3].item(), scores.grad[3].tolist()) == (0, [0, 0, 0])


@pytest.mark.parametrize("settings", [[], ["train.micro_batch_size=2"], ["task.matryoshka=8"], ["task.similarity=dot"]])
def test_equal_passages_are_one_and_a_known_positive_is_never_a_negative(settings, train, write):
    rows = [
        ("a", "p", ["x", "y", "r"]),
        ("a", "r", []),
        ("b", "P", ["p"]),
        ("c", "s", ["x"]),
    ]  # P and p have equal tokens
    data = write("rows.jsonl", [{"query": q, "pos": p, "neg": n} for q, p, n in rows])
    start = train(data, *STILL, *settings, "train.steps=0", name="start")
    queries, passages = (
        dict(zip(texts, embed(start, list(texts), side), strict=True))
        for texts, side in (("abc", "query"), ("prsxy", "document"))
    )

    def cost(query, positive, negatives, width):
        q, *others = (vector[:width] for vector in (queries[query], *(passages[name] for name in positive + negatives)))
        scores = torch.stack(
            [q @ o if "task.similarity=dot" in settings else torch.cosine_similarity(q, o, 0) / 0.05 for o in others]
        )
        return -scores.log_softmax(0)[0].item()

    cases = [("a", "p", "sxy"), ("a", "r", "sxy"), ("b", "p", "rsxy"), ("c", "s", "prxy")]
    expected = np.mean(
        [cost(*case, width) for case in cases for width in ([8, 32] if "task.matryoshka=8" in settings else [32])]
    )
    assert lines(train(data, *STILL, *settings))[0]["loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("rows", "setting"),
    [("a,p,\nb,r,\n", "train.batch_size=1"), ("a,p,\nb,p,\n", "train.batch_size=2"), ("a,p,r\na,r,p\n", "task.mine=3")],
)
def test_settings_under_which_no_negative_is_met_are_refused(rows, setting, train, write):
    with pytest.raises(UserError, match="nothing would be learned"):
        train(write("a.csv", "query,positive,negative\n" + rows), "train.holdout=0", setting)


def test_a_batch_of_one_with_a_listed_negative_trains(train, write):
    assert lines(train(write("a.csv", "query,positive,negative\na,p,r\n"), "train.batch_size=1"))[0]["loss"] > 0


def test_the_measures_give_trec_evals_reference_values():
    names = ["ndcg@10", "map@10", "mrr@10", "recall@10", "precision@10", "mrr@1"]
    found = per_query(
        [{"a": 2, "b": 1, "c": 1, "n": 0}, {"a": 1}], [{"n": 0.9, "a": 0.5, "b": 0.5, "x": 0.1}, {}], names
    )
    assert [found[name][0] for name in names] == pytest.approx([0.520909, 0.388889, 0.5, 2 / 3, 0.2, 0], abs=1e-6)
    assert [found[name][1] for name in names] == [0] * 6


def test_the_interval_is_that_of_a_mean():
    differences = np.random.default_rng(1).normal(0.1, 1, 400)
    margin = 1.96 * differences.std() / math.sqrt(400)
    assert paired_interval(differences) == pytest.approx(
        (differences.mean() - margin, differences.mean() + margin), abs=0.01
    )


def test_evaluate_agrees_with_pytrec_eval_on_a_search_by_hand(train, beir, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("graftwork_retrieval.evaluation.ranking._DOCUMENTS_AT_ONCE", 7)
    with (beir / "qrels/test.tsv").open("a") as file:
        file.write("q30\tgone\t2\nq0\tgone\t1\nq1\td5\t0\n")
    run = train(beir, "optimizer.lr=3e-3")
    result = cli("evaluate", run.path, "--data", beir, "--split", "test", "--json", f"trec_run={tmp_path}/run.trec")
    metrics = json.loads(result.out)
    assert '2 judgments name a missing or empty document, such as "gone"' in result.err

    corpus, queries = (
        {row["_id"]: row["text"] for row in map(json.loads, (beir / f"{name}.jsonl").read_text().splitlines())}
        for name in ("corpus", "queries")
    )
    qrels = {}
    for query, document, grade in map(str.split, (beir / "qrels/test.tsv").read_text().splitlines()[1:]):
        qrels.setdefault(query, {})[document] = int(grade)
    evaluator = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.10", "map_cut.100"})

    def by_hand(model):
        scores = embed(model, [queries[q] for q in qrels], "query") @ embed(model, list(corpus.values()), "document").T
        return {
            q: dict(zip(corpus, row, strict=True))
            for q, row in zip(qrels, scores.round(decimals=5).tolist(), strict=True)
        }

    with (tmp_path / "run.trec").open() as file:
        rankings = [
            ("", by_hand(run)),
            ("", pytrec_eval.parse_run(file)),
            ("base/", by_hand(train(beir, "train.steps=0", name="base"))),
        ]
    for system, ranking in rankings:
        for ours, theirs in {"ndcg@10": "ndcg_cut_10", "recall@10": "recall_10", "map@100": "map_cut_100"}.items():
            assert metrics[system + ours] == pytest.approx(
                np.mean([r[theirs] for r in evaluator.evaluate(ranking).values()]), abs=1e-4
            )
    assert metrics["bm25/gain_low"] <= metrics["ndcg@10"] - metrics["bm25/ndcg@10"] <= metrics["bm25/gain_high"]
    assert 0 <= metrics["hybrid/model_weight"] <= 1
    assert metrics["bm25/ndcg@10"] > 0.5


def test_evaluate_reads_data_with_other_columns_and_another_corpus(train, write, beir, cli):
    run = train(
        write("a.csv", "Frage,Antwort\na,b\nc,d\ne,f\n"), "task.columns.query=Frage", "task.columns.positive=Antwort"
    )
    other = write("b.csv", f"in,out\n{pairs(40)[0]['pos'][0]},def\n")  # the query is a document of the other corpus
    assert "task.columns.query=NAME" in cli("evaluate", run.path, "--data", other).err
    options = ["task.columns.query=in", "columns.positive=out", "baselines=false", "depths=1,41"]
    assert run.evaluate(other, options=options)["recall@1"] == 1
    metrics = run.evaluate(other, options=[*options, f"corpus={beir}/corpus.jsonl"])
    assert (metrics["recall@41"], metrics["recall@1"]) == (1, 0)
    assert run.evaluate(beir, options=["baselines=false"])["recall@100"] == 1


def test_val_replaces_the_datas_own_validation_with_its_unmatched_judgments(train, beir, write):
    write("beir/qrels/dev.tsv", "query-id\tcorpus-id\tscore\nq25\tgone\t1\nq26\td26\t1\n")
    runs = (train(beir, "train.steps=0", val=val) for val in (None, write("val.csv", "query,positive\na,b\n")))
    assert [lines(run, "val")[0]["recall@100"] for run in runs] == [0.5, 1]


def test_a_run_as_base_keeps_its_lengths(train, beir):
    base = train(beir, "task.max_length=6", name="base")
    copy = train(beir, "train.steps=0", base=base.path)
    torch.testing.assert_close(*(embed(run, ["a " * 20], "document") for run in (base, copy)))


def test_bm25_on_xquad_gives_the_published_metric(train, shared_data):
    data = shared_data("xquad-de")
    run = train(data, "train.steps=0", "train.evaluate_every=0", "task.max_length=8")
    assert run.evaluate(data)["bm25/ndcg@10"] == pytest.approx(0.904, abs=0.002)


def test_mining_takes_the_hardest_that_are_neither_positives_nor_held_out(train, beir, cli, tmp_path):
    run = train(beir, "train.steps=0")
    texts = {row["_id"]: row["text"] for row in map(json.loads, (beir / "corpus.jsonl").read_text().splitlines())}
    vectors = dict(zip(texts.values(), embed(run, list(texts.values()), "document"), strict=True))
    allowed = {texts[f"d{i}"] for i in range(24)}

    def mined(*options):
        for row in map(json.loads, cli("mine", run.path, "--count", 3, *options).out.splitlines()):
            query = embed(run, row["query"], "query")[0]
            scores = {text: float(query @ vector) for text, vector in vectors.items()}
            yield scores, {p["text"] for p in row["positive_passages"]}, [p["text"] for p in row["negative_passages"]]

    found = list(mined())
    assert len(found) == 24
    for scores, positives, negatives in found:
        assert negatives[:3] == sorted(allowed - positives, key=scores.get, reverse=True)[:3]
    for scores, positives, negatives in mined("--margin", 0.01):
        below = [text for text in allowed - positives if scores[text] <= max(map(scores.get, positives)) - 0.01]
        assert negatives[: len(below[:3])] == sorted(below, key=scores.get, reverse=True)[:3]
    assert any(set(negatives) - allowed for *_, negatives in mined("--held-out"))
    assert cli("mine", run.path, "--out", tmp_path / "mined.jsonl").code == 0
    assert lines(train(tmp_path / "mined.jsonl", name="again"))


def test_mined_negatives_raise_the_loss_as_often_as_asked(train, write):
    data, small = write("a.jsonl", pairs()), ["task.dropout=0", "train.batch_size=2", "train.steps=1"]
    losses = [
        lines(train(data, *small, *more), "train")[0]["loss"]
        for more in ([], ["task.mine=5", "task.mine_probability=0"], ["task.mine=5"])
    ]
    assert losses[0] == losses[1] < losses[2]


def test_the_golden_preset_trains_two_towers_with_the_norm_at_its_own_learning_rate(train, beir):
    start, run = (
        train(beir, "optimizer=sgd", "optimizer.lr=1e-12", f"train.steps={n}", preset="golden", name=str(n))
        for n in (0, 1)
    )
    moved = {name for name, tensor in weights(run).items() if (tensor - weights(start)[name]).abs().max() > 1e-8}
    assert {name.rpartition(".")[0] for name in moved} == {"towers.query.head.0.norm", "towers.document.head.0.norm"}
    assert run.manifest()["monitor"] == {"name": "recall@100", "mode": "max"}


def test_lora_saves_only_what_trains_and_a_new_head_trains_with_it(train, beir):
    saved = weights(train(beir, "adapter=lora", "task.projection=8"))
    assert {name for name in saved if "lora_" not in name} == {
        "towers.shared.head.0.linear.weight",
        "towers.shared.head.0.linear.bias",
    }
    assert len(saved) == 2 + 2 * 6 * 2


def test_prefixes_are_applied_once_and_the_cut_share_is_told(base, write, tmp_path):
    (e5 := tmp_path / "e5-small-v2").symlink_to(base)
    data = write(
        "a.jsonl",
        [
            {"query": "query: a", "pos": "b " * 30},
            {"query": "c", "pos": "d"},
            {"query": "e", "pos": ["d"], "prompt": "f: "},
        ],
    )
    found = graftwork.check("retrieval", data, base=e5, settings=["train.holdout=0", "task.max_length=20"])
    assert [text.replace(" ", "") for text in found["shown"][1:]] == [
        "[CLS]query:c[SEP]->[CLS]passage:d[SEP]",
        "[CLS]f:e[SEP]->[CLS]passage:d[SEP]",
    ]
    assert found["shown"][0].count("query") == 1
    assert "50% cut at 20" in found["facts"][1]


def test_wrong_models_and_rows_are_named(train, beir, cli, write):
    with pytest.raises(UserError, match="--base is missing"):
        train(beir, base=None)
    with pytest.raises(UserError, match="only 96 positions"):
        train(beir, "task.max_length=97")
    result = cli("predict", train(beir).path, "--input", write("rows.csv", "id,text\n1,a\n2,\n"))
    assert (result.code, "rows.csv:3: there is no text" in result.err) == (2, True)


def test_the_demos_test_modules_are_unseen(tmp_path):
    folder = graftwork.component("task", "retrieval").sample(tmp_path).data
    train, test = (
        [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()] for name in ("train", "test")
    )
    modules = [{row["positive"]["id"].partition(".")[0] for row in rows} for rows in (train, test)]
    assert (len(train) > 1000, len(test) > 200, modules[0] & modules[1]) == (True, True, set())
    assert sum(row["query"] in row["positive"]["text"] for row in train) < 5


def test_prefixes_never_stack(train, beir):
    run = train(beir, "train.steps=0", "task.query_prefix=query: ", "task.document_prefix=passage: ")
    as_query, as_document = (embed(run, ["x"], side) for side in ("query", "document"))
    assert not torch.allclose(as_query, as_document, atol=1e-3)
    for text in ("query: x", "passage: x"):
        torch.testing.assert_close(embed(run, [text], "query"), as_query)
        torch.testing.assert_close(embed(run, [text], "document"), as_document)
    torch.testing.assert_close(embed(run, ["query: x", "passage: x"], None), torch.cat([as_query, as_document]))
    assert run.predict("x")[0].values["tokens"] == len("query:x") + 2


def test_a_prompt_that_all_rows_have_becomes_the_runs_prefix(train, write, capsys):
    rows = [{"query": query, "pos": [query * 2], "prompt": "find: "} for query in "abc"]
    plain = train(write("a.jsonl", pairs()), "train.steps=0", name="plain")
    run = train(write("b.jsonl", rows), "train.steps=0")
    torch.testing.assert_close(embed(run, ["x"], "query"), embed(plain, ["find: x"], "query"))
    assert '"prompt"' not in capsys.readouterr().err
    run = train(write("c.jsonl", [*rows, rows[0] | {"prompt": "seek: "}]), "train.steps=0", "train.holdout=0")
    torch.testing.assert_close(embed(run, ["x"], "query"), embed(plain, ["x"], "query"))
    assert '"prompt" of their own' in capsys.readouterr().err


def test_a_document_that_is_the_query_itself_is_neither_a_hit_nor_a_negative(train, write, cli):
    texts = {"a": "abc def", "b": "abc def g", "c": "xyz"}
    write("set/corpus.jsonl", [{"_id": name, "text": text} for name, text in texts.items()])
    write("set/queries.jsonl", [{"_id": "a", "text": texts["a"]}, {"_id": "c", "text": "c is another text"}])
    data = write("set/qrels/train.tsv", "a\tb\t1\nc\tc\t1\n").parents[1]
    write("set/qrels/test.tsv", "a\tb\t1\n")
    run = train(data, "train.steps=0", "train.holdout=0")
    metrics = run.evaluate(data, "test", ["depths=1,3"])
    assert (metrics["recall@1"], metrics["base/recall@1"], metrics["bm25/recall@1"]) == (1, 1, 1)
    mined = [json.loads(line) for line in cli("mine", run.path).out.splitlines()]
    assert [sorted(p["docid"] for p in row["negative_passages"]) for row in mined] == [["c"], ["a", "b"]]


def test_every_positive_of_a_query_meets_its_listed_negatives(train, write):
    shared = write("a.jsonl", [{"query": "a", "pos": ["p", "r"], "neg": ["x", "y"]}, {"query": "b", "pos": ["s"]}])
    rows = [{"query": "a", "pos": [text], "neg": ["x", "y"]} for text in "pr"]
    repeated = write("b.jsonl", [*rows, {"query": "b", "pos": ["s"]}])
    settings = [*STILL, "train.batch_size=1", "train.steps=3"]
    losses = [[line["loss"] for line in lines(train(data, *settings))] for data in (shared, repeated)]
    assert losses[0] == losses[1]
    assert sum(loss > 0 for loss in losses[0]) == 2


def test_a_verdict_needs_queries_that_training_never_saw(train, write, cli):
    rows = [{"Frage": f"{row['query']} {number}", "Antwort": row["pos"]} for number, row in enumerate(pairs(30))]
    columns = ["task.columns.query=Frage", "task.columns.positive=Antwort"]
    own = write("own.jsonl", rows[:20])
    run = train(own, *columns, "train.holdout=0.25")

    def said(data, *more):
        return cli("evaluate", run.path, "--data", data, *columns, *more).err

    held_out = said(own)
    assert "5 examples of val" in held_out
    assert "On the queries that chose its checkpoint, the run is" in held_out
    for overlapping in (said(own, "--split", "train"), said(write("both.jsonl", rows[10:]))):
        assert ("There is no verdict" in overlapping, "run is" in overlapping) == (True, False)
    assert said(write("new.jsonl", rows[20:])).count("The run is") == 2


def test_the_queries_of_a_passage_share_a_batch(train, write, monkeypatch):
    from graftwork_retrieval.data import prepared

    sizes, collate = [], prepared.collate
    monkeypatch.setattr(prepared, "collate", lambda *given: sizes.append(len((b := collate(*given)).passages)) or b)
    rows = [{"query": f"q {number}", "positive": f"passage {number % 8}"} for number in range(32)]
    train(write("pairs.jsonl", rows), "train.group_size=4", "train.holdout=0", "train.steps=4")
    assert set(sizes) == {2}
