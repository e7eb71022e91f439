import logging

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs.retrieval import pairs
from jobs.static import job

import graftwork
from graftwork import UserError
from graftwork_retrieval import Index, build_index

PASSAGES = list(dict.fromkeys(row["pos"][0] for row in pairs(40)))


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    """A fine-tuned teacher with prefixes, its student, and what training the student said."""
    folder, documents = tmp_path_factory.mktemp("static"), [{"text": text} for text in PASSAGES]
    tuned = {
        "train.steps": 5,
        "train.holdout": 0,
        "optimizer.lr": 1e-2,
        "task.query_prefix": "q ",
        "task.document_prefix": "d ",
    }
    teacher = graftwork.train("retrieval", pairs(40), base=base, out=folder / "teacher", settings=tuned)
    said, logger = [], logging.getLogger("graftwork")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "info", lambda message, *values: said.append(message % values))
        chosen = {"train.steps": 60, "optimizer.lr": 0.03, "task.spans": 100}
        student = graftwork.train("static", documents, base=teacher.path, out=folder / "student", settings=chosen)
    return teacher, student, "\n".join(said)


def embeddings(run, texts, side):
    return np.array([output.values["embedding"] for output in run.predict(texts, {"side": side})])


def test_conformance(tmp_path):
    from graftwork.testing import check_task

    sample = job(tmp_path)
    check_task("static", data=sample.data, base=sample.base, settings=sample.settings, rows=sample.rows)


def test_it_learns_its_teachers_embeddings(runs):
    teacher, student, said = runs
    theirs = embeddings(teacher, PASSAGES, "document")
    theirs -= theirs.mean(0)
    cosines = (embeddings(student, PASSAGES, "document") * theirs).sum(1) / np.linalg.norm(theirs, axis=1)
    losses = [row["cosine"] for row in student.metrics() if row["split"] == "val"]
    assert cosines.mean() > 0.7 and losses[-1] < 0.7 * losses[0]
    assert "times the teacher's" in said


def test_an_embedding_is_the_mean_of_its_tokens_rows(runs):
    _, student, _ = runs
    table, ids = student.model.table(), student.task.tokens["query"].tokenizer.convert_tokens_to_ids
    expected = torch.nn.functional.normalize(table[ids(["a", "##b", "c", "a"])].mean(0), dim=0)
    for text in ("ab c a", "q A c ☃ ab", "a c\nab"):  # the teacher's prefix and unknown words count for nothing
        np.testing.assert_allclose(embeddings(student, [text], "query")[0], expected, atol=1e-6)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text("ab É\u0301.中\n\t\x1c\xa0\u200b[SEP]", max_size=30), min_size=1, max_size=3))
def test_tokenising_word_by_word_changes_nothing(runs, texts):
    tokens = runs[1].task.tokens["document"]
    expected = [ids or [1] for ids in tokens.tokenizer(texts, add_special_tokens=False)["input_ids"]]
    assert [ids.tolist() for ids in tokens(texts)[0]] == expected


@pytest.mark.parametrize("format", ["sentence-transformers", "model2vec"])
def test_exports(runs, format, tmp_path):
    assert runs[1].export(format, tmp_path / "out") < 1e-4
    assert "Static embeddings, distilled" in (tmp_path / "out/README.md").read_text()


def test_it_has_an_index_of_its_own_or_searches_its_teachers(runs, base, tmp_path):
    teacher, student, _ = runs
    rows = [{"id": text, "text": text} for text in PASSAGES]
    build_index(student.path, rows, tmp_path / "own")
    assert Index(tmp_path / "own", run=student.path).search(PASSAGES[3], 1)[0].id == PASSAGES[3]

    theirs = build_index(teacher.path, rows, tmp_path / "theirs")
    fast, stored = Index(theirs.path, run=student.path), torch.tensor(embeddings(teacher, PASSAGES, "document"))
    asked = fast.embed(PASSAGES)
    assert not torch.allclose(asked, theirs.embed(PASSAGES), atol=1e-3)
    assert (asked * theirs.embed(PASSAGES)).sum(1).mean() > (theirs.embed(PASSAGES) @ theirs.embed(PASSAGES).T).mean()
    assert fast.search(PASSAGES[3], 1)[0].id == PASSAGES[int((stored @ asked[3].double()).argmax())]
    with pytest.raises(UserError, match="distilled from another model"):
        Index(build_index(base, rows, tmp_path / "other").path, run=student.path).search("abc")


def test_labelled_pairs_are_learned_and_measured_beside_the_teacher(base, beir, tmp_path, caplog):
    caplog.set_level("INFO", "graftwork")
    chosen = {"train.steps": 40, "train.log_every": 10, "optimizer.lr": 0.03, "task.spans": 100}
    run = graftwork.train("static", beir, base=base, out=tmp_path / "run", settings=chosen)
    losses = [row["pairs"] for row in run.metrics() if row["split"] == "train"]
    assert losses[-1] < 0.5 * losses[0]
    alone = graftwork.train("retrieval", beir, base=base, out=tmp_path / "alone", settings={"train.steps": 0})
    assert f"Quality: {run.best()[1] / alone.best()[1]:.0%} of the teacher's nDCG@10" in caplog.text
    metrics = run.evaluate(beir)
    assert metrics["teacher/ndcg@10"] == pytest.approx(alone.evaluate(beir)["ndcg@10"])
    assert "teacher_index/ndcg@10" in metrics
    with pytest.raises(UserError, match="this is a static run"):
        graftwork.train("static", beir, base=run.path, out=tmp_path / "again")
