import json
import re
from pathlib import Path

import numpy as np
import pytest

import graftwork
from graftwork import Source, UserError
from graftwork_retrieval.data.collections import read_texts
from graftwork_retrieval.data.reading import read
from graftwork_retrieval.settings import RetrievalSettings

ANA, BO, CY = "Ana bakes, daily.", "Bo eats.", "Cy sleeps."
EXPECTED = [("Who bakes?", ANA, [BO, CY]), ("Who eats?", BO, [])]
CORPUS = [{"_id": 7, "title": "Ana", "text": "bakes, daily."}, {"_id": "007", "text": BO}, {"_id": "NA", "text": CY}]
QUERIES = [{"_id": 7, "text": "Who bakes?"}, {"_id": "null", "text": "Who eats?"}]
DPR = [
    {
        "question": "Who bakes?",
        "answers": ["Ana"],
        "positive_ctxs": [{"title": "Ana", "text": "bakes, daily.", "score": 9}],
        "negative_ctxs": [{"text": CY}],
        "hard_negative_ctxs": [{"title": "", "text": BO}],
    },
    {"question": "Who eats?", "positive_ctxs": [{"text": BO}], "negative_ctxs": [], "hard_negative_ctxs": []},
    {"question": "Who sings?", "positive_ctxs": [], "negative_ctxs": [], "hard_negative_ctxs": []},
]
FORMATS = {
    "table": {"data": f'anchor,positive,negative_1,negative_2\nWho bakes?,"{ANA}",{BO},{CY}\nWho eats?,{BO},,\n'},
    "table with ids": {
        "data": f"\tID\tNeg 2\tQuestion\tPassage\tNeg 1\n0\ta\t{CY}\tWho bakes?\t{ANA}\t{BO}\n1\tb\t\tWho eats?\t{BO}\n"
    },
    "titled with a year": {
        "data": "Training data 2024\nquery_id;doc_id;anchor;pos;neg;neg_2\n"
        f"1;1;Who bakes?;{ANA};{BO};{CY}\n2;2;Who eats?;{BO};;\n"
    },
    "ids in cells": {
        "data": "query;positive_document_ids;negative_document_ids\nWho bakes?;[0];[1, 2]\nWho eats?;['1'];[]\n",
        "corpus.csv": f"docno;text\n0;{ANA}\n1;{BO}\n2;{CY}\n",
    },
    "lists in cells": {"data": f"query;pos;neg\nWho bakes?;['{ANA}'];['{BO}', '{CY}']\nWho eats?;['{BO}'];[]\n"},
    "numpy in cells": {"data": f"query;pos;neg\nWho bakes?;['{ANA}'];['{BO}' '{CY}']\nWho eats?;['{BO}'];[]\n"},
    "labelled pairs": {
        "data": f"query;document;label\nWho bakes?;{BO};0\nWho bakes?;{ANA};1\nWho bakes?;{CY};0\nWho eats?;{BO};1\n"
    },
    "flag": {"data": [{"query": q, "pos": [p], "pos_scores": [1]} | ({"neg": n} if n else {}) for q, p, n in EXPECTED]},
    "dpr array": {"data": json.dumps(DPR, indent=1)},
    "relik lines": {"data": DPR},
    "tevatron": {
        "data": [
            {
                "query_id": i,
                "query": q,
                "positive_passages": [{"docid": p[:2], "text": p}],
                "negative_passages": [{"docid": t[:2], "text": t} for t in n],
            }
            for i, (q, p, n) in enumerate(EXPECTED)
        ]
    },
    "tevatron by id": {
        "data": [
            {
                "query_id": "1",
                "query_text": "Who bakes?",
                "positive_document_ids": ["7"],
                "negative_document_ids": ["007", "NA"],
            },
            {"query_id": "2", "query_text": "Who eats?", "positive_document_ids": ["007"], "negative_document_ids": []},
        ],
        "corpus.jsonl": [
            {"docid": d["_id"], "document_text": text} for d, text in zip(CORPUS, (ANA, BO, CY), strict=True)
        ],
    },
    "beir": {
        "data/corpus.jsonl": CORPUS,
        "data/queries.jsonl": QUERIES,
        "data/qrels/train.tsv": "query-id\tcorpus-id\tscore\n7\t7\t1\n7\t007\t0\n7\tNA\t0\nnull\t007\t1\n",
    },
    "beir without a header": {
        "data/corpus.jsonl": CORPUS,
        "data/queries.jsonl": QUERIES,
        "data/qrels/train.tsv": "7\t7\t1\n7\t007\t0\n7\tNA\t0\nnull\t007\t1\n",
    },
    "trec": {
        "data": "7 0 7 1\n7 0 007 0\n7 Q0 NA 0\nnull 0 007 1\n",
        "collection.tsv": f"7\t{ANA}\n007\t{BO}\nNA\t{CY}\n",
        "topics.tsv": "7\tWho bakes?\nnull\tWho eats?\n",
    },
}


def examples(path, **settings):
    source = Source(path)
    every = list(read(source, RetrievalSettings(**settings)))
    source.raise_problems()
    texts = {e.values["key"]: e.values["text"] for e in every if e.split == "corpus"}
    pairs = [e.values for e in every if e.split not in ("corpus", "unmatched")]
    return [(e["query"], texts[e["positive"]], [texts[key] for key in e["negatives"]]) for e in pairs]


def fingerprint(path):
    return graftwork.check("retrieval", path, data_only=True)["fingerprint"]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_examples_and_fingerprint(name, write, tmp_path):
    for file, content in FORMATS[name].items():
        write(file, content)
    assert examples(tmp_path / "data") == EXPECTED
    assert fingerprint(tmp_path / "data") == fingerprint(write("clean/pairs.csv", FORMATS["table"]["data"]))


def test_a_table_without_a_header_is_taken_by_position_unless_it_has_ids(write, capsys):
    assert examples(write("a.tsv", f"Who eats?\t{BO}\nWho bakes?\t{ANA}\n")) == [
        ("Who eats?", BO, []),
        ("Who bakes?", ANA, []),
    ]
    assert "no header" in capsys.readouterr().err
    with pytest.raises(UserError, match="no header"):
        examples(write("b.tsv", f"q1\tWho eats?\t{BO}\nq2\tWho bakes?\t{ANA}\n"))


def test_short_first_rows_without_a_header_are_no_title(write):
    rows = f"Who eats?\t{BO}\n" + f"Who bakes?\t{ANA}\t{BO}\n" * 3
    assert examples(write("a.tsv", rows)) == [("Who eats?", BO, []), *[("Who bakes?", ANA, [BO])] * 3]


@pytest.mark.parametrize("texts", [['say "a" "b" now'], ["He said 'no', then left", "second"]])
@pytest.mark.parametrize("printed", [json.dumps, str, lambda texts: str(np.array(texts))])
def test_a_list_in_a_cell_keeps_its_texts(texts, printed, write):
    cell = printed(texts).replace('"', '""')
    assert examples(write("a.csv", f'query,pos,neg\nq,p,"{cell}"\n')) == [("q", "p", texts)]


def test_plain_lines_are_no_header_and_queries_go_by_their_own_columns(write):
    lines = ["Mind, body, and soul.", "text", "red, green"]
    for path in (write("a.txt", "\n".join(lines)), write("b.tsv", "".join(f"{i}\t{t}\n" for i, t in enumerate(lines)))):
        assert [text.text for text in read_texts(Source(path), path)] == lines
    path = write("c.csv", "doc_id,qid,title,passage,query\nd,q,t,p,who\n")
    assert [(text.id, text.text) for text in read_texts(Source(path), path, "queries")] == [("q", "who")]


def test_other_column_names_are_an_error_until_they_are_named(write):
    path = write("a.csv", "id,Frage,Antwort,falsch\n1,a,b,c\n")
    with pytest.raises(UserError, match=r"(?s)Columns found: id, frage, antwort, falsch.*task\.columns\.query"):
        examples(path)
    assert examples(path, columns={"query": "Frage", "positive": "Antwort", "negative": "falsch"}) == [
        ("a", "b", ["c"])
    ]
    with pytest.raises(UserError, match="could each be the positive"):
        examples(write("b.csv", "question,context,answer\na,b,c\n"))


def test_splits_come_from_file_names_or_a_column(write):
    for split in ("train", "dev", "test"):
        folder = write(f"folder/my-{split}.csv", f"query,positive\n{split},b\n").parent
    table = write("a.csv", "query,positive,split\ntrain,b,train\ndev,b,Validation\ntest,b,test\n")
    found = [graftwork.check("retrieval", path, data_only=True) for path in (folder, table)]
    assert found[0] == found[1]
    assert found[0]["examples"] == {"train": 1, "val": 1, "test": 1, "total": 3}


def test_a_separate_corpus_adds_documents_to_search(write):
    pairs, corpus = write("a.csv", f"query,positive\nq,{BO}\nr,new\n"), write("more.jsonl", CORPUS)
    every = list(read(Source(pairs), RetrievalSettings(corpus=corpus)))
    assert [e.values["text"] for e in every if e.split == "corpus"] == [ANA, BO, CY, "new"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data": "query,positive\na,b\n ,c\n"}, "data:3: the query"),
        ({"data": "query,positive\na,b\nc,\n"}, "data:3: the positive"),
        ({"data": [{"query": "a", "pos": "b"}, {"query": ["a"], "pos": "b"}]}, 'data:2: "query" holds a list'),
        ({"data": FORMATS["tevatron by id"]["data"]}, "Give task.corpus=FILE"),
        ({"data": FORMATS["trec"]["data"]}, "Give task.queries=FILE"),
        ({"data": "query,positive,split\na,b,test\nc,d,\n"}, 'data:3: "" is not a split'),
        (FORMATS["beir"] | {"data/corpus.jsonl": [{"number": "7", "text": "x"}]}, "holds the id"),
        ({"data/pairs.csv": "query,positive\na,b\n"}, "holds neither"),
        (
            FORMATS["beir"] | {"data/corpus.jsonl": [*CORPUS, {"_id": "7", "text": "x"}]},
            'corpus.jsonl:4: duplicate id "7"',
        ),
        (FORMATS["beir"] | {"data/corpus.jsonl": [{"_id": "7", "text": ""}]}, "the corpus is empty"),
        (FORMATS["beir"] | {"data/queries.jsonl": QUERIES[:1]}, 'train.tsv:5: the query "null" is not in'),
        (
            FORMATS["beir"] | {"data/qrels/train.tsv": "query-id,corpus-id,score\n7,7,high\n"},
            "train.tsv:2: a judgment needs",
        ),
    ],
)
def test_bad_data_is_named(files, message, write, tmp_path):
    for file, content in files.items():
        write(file, content)
    with pytest.raises(UserError, match=re.escape(message)):
        examples(tmp_path / "data")


def test_the_documented_examples_are_read(write, tmp_path):
    page = (Path(__file__).parents[3] / "docs/retrieval-data.md").read_text()
    blocks = re.findall(r"^```\w+ title=\"(\S+)\"\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    for name, content in blocks:
        write(name, content)
    entries = {name.partition("/")[0] for name, _ in blocks}
    assert len(entries) >= 6
    for entry in entries:
        assert examples(tmp_path / entry)[0] == ("Who bakes?", "Ana bakes.", ["Bo eats."]), entry


def test_xquad(shared_data):
    found = graftwork.check("retrieval", shared_data("xquad-de"), data_only=True)
    assert found["examples"] == {"train": 747, "val": 123, "test": 320, "total": 1190}
