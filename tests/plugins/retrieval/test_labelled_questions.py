"""Questions that name a file or a passage: for an index, for a run, and in training."""

import json
import math
import random

import numpy as np
import pyarrow.parquet as pq
import pytest

import graftwork
from graftwork import UserError
from graftwork_retrieval import Index, build_index
from graftwork_retrieval.data.prepared import links_of

FILES = ["a.md", "b.md", "guide/café.md", "guide/index.md", "api/index.md", "f.md"]


@pytest.fixture
def site(write):
    """Six files of four passages. Each question has two words of its file, and two of another."""
    rng, words = random.Random(0), {}
    for name in FILES:
        sections = [["".join(rng.choices("abcdefghijkl", k=3)) for _ in range(5)] for _ in range(4)]
        path = write(f"site/{name}", "".join(f"# h{n}\n\n{' '.join(own)}\n\n" for n, own in enumerate(sections)))
        words[name] = [word for own in sections for word in own]
    asked = [
        (" ".join(rng.sample(words[name], 1) + rng.sample(words[rng.choice(FILES)], 3)), name) for name in FILES * 3
    ]
    return (
        path.parent,
        dict(asked),
        write("questions.csv", "question,source\n" + "".join(f"{q},{f}\n" for q, f in asked)),
    )


@pytest.fixture
def index(site, base, tmp_path):
    return build_index(base, site[0], tmp_path / "index", hybrid=True)


def by_formula(index, asked, mode):
    ranks = []
    for question, name in asked.items():
        files = [hit.fields["source"] for hit in index.search(question, 10, mode)]
        ranks.append(files.index(name) + 1 if name in files else math.inf)
    ranks = np.array(ranks)
    return {
        "mrr@10": np.mean(1 / ranks),
        "ndcg@10": np.mean(1 / np.log2(1 + ranks)),
        "recall@1": np.mean(ranks == 1),
        "recall@10": np.mean(ranks <= 10),
    }


def test_an_index_is_measured_in_each_mode_with_the_verdict_first(site, index, cli, tmp_path):
    _, asked, questions = site
    modes = {mode: by_formula(index, asked, mode) for mode in ("dense", "bm25", "hybrid")}
    expected = {f"{mode}/{name}": value for mode, own in modes.items() for name, value in own.items()}
    assert json.loads(cli("evaluate", index.path, "--data", questions, "--json").out) == pytest.approx(expected)
    assert len({own["mrr@10"] for own in modes.values()}) == 3

    shown = cli("evaluate", "--data", questions, index.path, "--out", tmp_path / "ranks.jsonl").out
    assert shown.startswith(
        f"On 18 questions over 24 passages, hybrid has an MRR@10 of {modes['hybrid']['mrr@10']:.3f} (95%"
    )
    rows = [json.loads(line) for line in (tmp_path / "ranks.jsonl").read_text("utf-8").splitlines()]
    failed = [row["query"] for row in rows if row["rank"] is None]
    assert len(failed) == round(18 * (1 - modes["hybrid"]["recall@10"])) and all(each in shown for each in failed)


def test_labels_as_people_type_them_and_those_that_name_nothing(index, cli, write):
    (hit,) = index.search("abc", 1, where={"source": "guide/café.md"})

    def evaluate(label, *flags):
        rows = write("rows.jsonl", [{"Query": hit.text, "File": label}, {"Query": "abc", "File": "a.md"}])
        return cli("evaluate", index.path, "--data", rows, "--json", *flags)

    clean = evaluate("guide/café.md").out
    for typed in ("guide\\Cafe\u0301.MD", "./site/guide/café.md", "café.md", ["guide/café.md"], hit.id):
        assert json.loads(evaluate(typed).out)["hybrid/mrr@10"] == json.loads(clean)["hybrid/mrr@10"]
    causes = {
        "b.mdx": 'Did you mean "b.md"',
        "other/b.md": "does not match any file",
        "index.md": "could be",
        "": "is empty",
    }
    for typed, cause in causes.items():
        result = evaluate(typed)
        assert result.code == 2 and "rows.jsonl:1: " in result.err and cause in result.err
    assert evaluate("b.mdx", "--skip-bad").code == 0


def test_a_run_validates_and_evaluates_by_file_as_its_index_does(site, train, tmp_path, caplog):
    caplog.set_level("INFO", "graftwork")
    docs, asked, questions = site
    run = train(docs, val=questions)
    expected = by_formula(build_index(run.path, docs, tmp_path / "own"), asked, "dense")
    metrics = run.evaluate(questions, out=tmp_path / "details")
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert run.best()[1] == pytest.approx(expected["ndcg@10"]) and "Searching 24 passages with 18" in caplog.text
    assert [row["step"] for row in run.metrics() if row["split"] == "val"] == [0, 2]
    summary = [json.loads(line) for line in (tmp_path / "details/summary.jsonl").read_text().splitlines()]
    assert [row["system"] for row in summary] == ["run", "base", "bm25"] and "than bm25" in summary[2]["verdict"]


def test_in_training_the_rest_of_a_file_is_no_negative(site, train):
    docs, asked, questions = site
    with pytest.raises(UserError, match=r"its rows name files.*task.corpus=FOLDER"):
        train(questions)
    assert train([docs, questions], name="both").manifest()["status"] == "finished"
    dataset = train(questions, f"task.corpus={docs}", "train.holdout=0").dataset(questions, "train")
    links = links_of(dataset)
    for item in dataset:
        files = [links.corpus.get("id", row).partition("#")[0] for row in links.positives_of(item["same"])]
        assert files == [asked[item["text"]]] * 4


def test_the_base_wins_if_training_only_harms(site, train, caplog):
    caplog.set_level("INFO", "graftwork")
    run = train(site[0], "task.monitor=loss", "optimizer.lr=10", "train.keep_base=0", "task.temperature=0.001")
    losses = [row["loss"] for row in run.metrics() if row["split"] == "val"]
    assert losses[0] < losses[1] and run.step == 0 and "did not improve on the base" in caplog.text


def test_a_run_that_is_stopped_before_its_first_evaluation_uses_its_trained_weights(site, train, tmp_path):
    def stop(event):
        if event.kind == "saved" and event.step == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(site[0], "train.steps=9", "train.checkpoint_every=2", "train.evaluate_every=9", callbacks=[stop])
    run = graftwork.load(tmp_path / "run")
    assert (run.step, run.best(), list(run.checkpoints())) == (2, None, [0, 2])


def test_parquet_holds_what_a_vector_database_needs(index, cli, tmp_path):
    assert cli("export", index.path, "--format", "parquet", "--out", tmp_path / "out.parquet").code == 0
    rows = pq.read_table(tmp_path / "out.parquet").to_pylist()
    scores = np.array([row["embedding"] for row in rows]) @ index.embed(["abc def"])[0].numpy()
    found = [(rows[n]["id"], rows[n]["text"], json.loads(rows[n]["fields"])) for n in np.argsort(-scores)]
    assert found == [(hit.id, hit.text, hit.fields) for hit in index.search("abc def", 24, "dense")]


def test_tables_keep_their_source_their_ids_and_their_header(base, write, cli, tmp_path):
    rows = [{"id": "a", "text": "abc def " * 30, "source": "wiki"}, {"id": "a#2", "text": "ghi", "source": "mail"}]
    write("docs/rows.jsonl", rows)
    write("docs/prices.md", "| k | v |\n|---|---|\n" + "".join(f"| r{n} | {n} |\n" for n in range(40)))
    hits = build_index(base, tmp_path / "docs", tmp_path / "index").search("abc", 100)
    assert len({hit.id for hit in hits}) == len(hits)
    assert {hit.id: hit.fields for hit in hits}["rows.jsonl#a#2"] == {"source": "mail", "file": "rows.jsonl"}
    prices = [hit.text for hit in hits if hit.fields["source"] == "prices.md"]
    assert len(prices) > 2 and all(text.count("| k | v |") == 1 for text in prices)
    assert 'Did you mean "wiki"' in cli("search", tmp_path / "index", "abc", "--where", "source=wikki").err

    write("docs/rows.jsonl", '{"id": "a", "text": "abc')  # half written
    build_index(None, None, tmp_path / "index", update=True, skip_bad=True)
    assert len(Index(tmp_path / "index")) == len(hits)
