"""Other projects' layouts, each against a clean table of the same examples."""

import json
import re
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest

import graftwork
from graftwork import Source, UserError
from graftwork.registry import get_registry
from graftwork_retrieval.data.reading import read
from graftwork_retrieval.settings import RetrievalSettings

ROWS = [
    ("Who bakes?", "Ana bakes.", "Bo eats."),
    ("Who sings?", "Cy sings.", "Di hums."),
    ("谁读书", "艾读书", "飞写字"),
]
IDS = [(30, 10, 11), (31, 12, 13), (32, 14, 15)]
QUERIES = {str(ids[0]): row[0] for ids, row in zip(IDS, ROWS, strict=True)}
DOCUMENTS = {str(ids[i]): row[i] for ids, row in zip(IDS, ROWS, strict=True) for i in (1, 2)}


def table(rows, separator="\t"):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


BESIDE = {"queries.tsv": table(QUERIES.items()), "collection.tsv": table(DOCUMENTS.items())}
JUDGED = [(query, document, grade) for query, *pair in IDS for document, grade in zip(pair, (1, 0), strict=True)]
LABELLED = [(QUERIES[str(query)], DOCUMENTS[str(document)], grade) for query, document, grade in JUDGED]
TRIPLES = {
    "ids under the usual names": {"data": "query,positive,negative\n" + table(IDS, ","), **BESIDE},
    "ids under names of ids": {"data": "query_id,positive_id,negative_id\n" + table(IDS, ","), **BESIDE},
    "ids of documents only": {
        "data": "query\tpos\tneg\n" + table((QUERIES[str(q)], p, n) for q, p, n in IDS),
        **BESIDE,
    },
    "ids from each miner": {"data": [{"qid": q, "pos": [p], "neg": {"bm25": [n]}} for q, p, n in IDS], **BESIDE},
    "bare ids, with tabs": {"data": table(IDS), **BESIDE},
    "bare ids, with commas": {"data": table(IDS, ","), **BESIDE},
    "bare ids, with spaces": {"data": table(IDS, " "), **BESIDE},
    "bare ids, as JSON lines": {"data": IDS, **BESIDE},
    "bare ids, as one array": {"data": json.dumps(IDS), **BESIDE},
    "bare ids with letters": {
        "data": table((f"q{q}", f"d{p}", f"d{n}") for q, p, n in IDS),
        "queries.tsv": table((f"q{name}", text) for name, text in QUERIES.items()),
        "collection.tsv": table((f"d{name}", text) for name, text in DOCUMENTS.items()),
    },
    "judgments with commas": {"data": table(JUDGED, ","), **BESIDE},
    "texts as JSON arrays": {"data": ROWS},
    "nested": {"data": [{"set": {"query": q, "pos": [p], "neg": [n]}} for q, p, n in ROWS]},
    "a label by its name": {"data": "query\tpassage\tis_duplicate\n" + table(LABELLED)},
    "a label by its content": {"data": "query\tpassage\tpasst\n" + table(LABELLED)},
    "a label in words": {"data": "query\tpassage\tlabel\n" + table((q, d, ["no", "yes"][g]) for q, d, g in LABELLED)},
    "a label of -1": {"data": "query\tpassage\tlabel\n" + table((q, d, g or -1) for q, d, g in LABELLED)},
    "MS MARCO's folder": {
        "data/collection.tsv": BESIDE["collection.tsv"],
        "data/queries.train.tsv": BESIDE["queries.tsv"],
        "data/queries.eval.tsv": "30\tanother query\n",
        "data/qrels.train.tsv": table((q, 0, d, g) for q, d, g in JUDGED),
        "data/qidpidtriples.train.full.tsv": table(IDS),
    },
}
ARTICLES = [{"title": "A", "paragraphs": [{"context": p, "qas": [{"id": q, "question": q}]}]} for q, p, _ in ROWS]
LLAMAINDEX = {
    "queries": QUERIES,
    "corpus": {str(p): DOCUMENTS[str(p)] for _, p, _ in IDS},
    "relevant_docs": {str(q): [str(p)] for q, p, _ in IDS},
}
PAIRS = {
    "SQuAD": {"data": json.dumps({"version": "1.1", "data": ARTICLES})},
    "LlamaIndex": {"data": json.dumps(LLAMAINDEX, indent=2)},
    "LlamaIndex in a folder": {"data/train_dataset.json": json.dumps(LLAMAINDEX)},
    "nested lists": {"data": [{"set": row[:2]} for row in ROWS]},
    "a flag that is no label": {
        "data": "query\tpositive\tlong\n" + table((q, p, i % 2) for i, (q, p, _) in enumerate(ROWS))
    },
}


def check(path, *settings):
    return graftwork.check("retrieval", path, settings=[*settings, "train.holdout=0"], data_only=True)


@pytest.fixture
def clean(write):
    def fingerprint(width):
        rows = [("query", "positive", "negative"), *ROWS]
        return check(write("clean/here/rows.tsv", table(row[:width] for row in rows)))["fingerprint"]

    return fingerprint


@pytest.fixture
def put(write, tmp_path):
    def files(contents):
        for name, content in contents.items():
            write(f"set/{name}", content)
        return tmp_path / "set/data"

    return files


def parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


@pytest.mark.parametrize("name", [*TRIPLES, *PAIRS])
def test_a_layout_gives_the_clean_tables_examples(name, put, clean):
    assert check(put((TRIPLES | PAIRS)[name]))["fingerprint"] == clean(3 if name in TRIPLES else 2)


@pytest.mark.parametrize(
    ("content", "header"),
    [
        (table((7, n, q, p) for q, p, n in ROWS), "-,negative,query,positive"),
        (table((d, q, g) for q, d, g in LABELLED), "positive,query,grade"),
        (table((g, d, q) for q, d, g in JUDGED), "grade,document_id,query_id"),
        (table(((n, p, q) for q, p, n in IDS), " "), "negative_id,positive_id,query_id"),
        (table((q, p, n, n) for q, p, n in ROWS), "query,positive,negative,negative"),
        ([(p, q, n) for q, p, n in ROWS], "positive,query,negative"),
        ([{"set": row} for row in ROWS], "query,positive,negative"),
    ],
)
def test_one_setting_states_the_columns_of_any_list(content, header, put, clean):
    path = put({"data": content, **(BESIDE if "_id" in header else {})})
    assert check(path, f"task.header={header}")["fingerprint"] == clean(3)


def test_grades_that_could_be_ids_are_refused_with_settings_that_work(put):
    corpus = table((number, f"text {number}") for number in range(12))
    path = put({"data": "30\t1\t10\n31\t2\t10\n32\t3\t5\n30\t4\t5\n", **BESIDE, "collection.tsv": corpus})
    with pytest.raises(UserError, match="could be grades, or ids") as refusal:
        check(path)
    as_grades, as_triples = (
        next(e.values for e in read(Source(path), RetrievalSettings(header=header)) if e.split is None)
        for header in re.findall(r"task\.header=(\S+)", str(refusal.value))
    )
    assert (as_grades["grade"], as_grades["negatives"]) == (10, [])
    assert (as_triples["grade"], len(as_triples["negatives"])) == (1, 1)


@pytest.mark.parametrize("judgments", ["data/train-00000-of-00001.parquet", "qrels/train/0000.parquet"])
def test_mteb_has_a_folder_for_each_table(judgments, clean, tmp_path, capsys):
    for name, texts in (("corpus", DOCUMENTS), ("queries", QUERIES)):
        rows = [{"_id": key, "text": text} for key, text in texts.items()]
        parquet(tmp_path / f"set/{name}/{name}-00000-of-00001.parquet", rows)
    rows = [{"query-id": str(q), "corpus-id": str(d), "score": float(g)} for q, d, g in JUDGED]
    parquet(tmp_path / "set" / judgments, rows)
    assert check(tmp_path / "set")["fingerprint"] == clean(3)
    parquet(tmp_path / "set" / judgments.replace("train", "test"), rows[:2])
    parquet(tmp_path / "set/instruction/test-00000-of-00001.parquet", [{"instruction": "Find it."}])
    assert check(tmp_path / "set")["examples"] == {"train": 3, "test": 1, "total": 4}
    assert "these tables are not used: instruction" in capsys.readouterr().err


def test_a_data_set_on_disk_keeps_its_splits(write, tmp_path):
    rows = [{"anchor": q, "positive": p} for q, p, _ in ROWS]
    splits = {"train": rows[:2], "test": rows[2:]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(part) for name, part in splits.items()}).save_to_disk(
        tmp_path / "saved"
    )
    for name, part in splits.items():
        parquet(tmp_path / f"converted/{name}/0000.parquet", part)
        parquet(tmp_path / f"repository/data/{name}-00000-of-00001.parquet", part)
        write(f"lines/data/{name}.jsonl", part)
        write(f"clean/{name}.jsonl", part)
    for path in ("saved", "converted", "repository", "repository/data/*.parquet", "lines"):
        assert check(tmp_path / path) == check(tmp_path / "clean"), path


def test_each_split_of_ms_marco_has_its_own_queries(put):
    files = TRIPLES["MS MARCO's folder"] | {
        "data/queries.dev.tsv": "40\tWho eats?\n",
        "data/queries.dev.small.tsv": "41\tWho hums?\n",
        "data/qrels.dev.small.tsv": "41\t0\t13\t1\n",
    }
    held_out = [e.values["query"] for e in read(Source(put(files)), RetrievalSettings()) if e.split == "val"]
    assert held_out == ["Who hums?"]


def test_an_unanswerable_question_is_no_pair(put):
    questions = [{"question": "Who bakes?"}, {"question": "Who flies?", "is_impossible": True}]
    path = put({"data": json.dumps({"data": [{"paragraphs": [{"context": "Ana bakes.", "qas": questions}]}]})})
    assert check(path)["examples"]["total"] == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data": "query,positive,negative\n" + table(IDS, ",")}, "hold ids and no texts"),
        ({"data": "query,positive\n30.0,10.0\n31.0,12.0\n", **BESIDE}, "hold ids and no texts"),
        ({"data": "query,positive\n30,10\n31,12\nabout 32,14\n", **BESIDE}, 'data:4: the query "about 32" is not in'),
        ({"data": "query,positive,similar\na,b,1\na,c,0\nd,e,n/a\n"}, 'data:4: the grade "n/a"'),
        ({"data": LABELLED}, "value 3 of its rows is not a text"),
        ({"data": [("q7", q, p) for q, p, _ in ROWS]}, "value 1 of its rows is not a text"),
        ({"data": table(IDS)}, "Give task.queries=FILE"),
        ({"data": table((q, p, "x7") for q, p, _ in IDS), **BESIDE}, 'column 3 ("x7") does not hold document ids'),
        ({"data": table((7, *row) for row in ROWS)}, "task.header="),
        ({"data": [[*row, "more"] for row in ROWS]}, "task.header="),
        ({"data": [{"set": row} for row in ROWS]}, "task.header="),
        ({"data": [[q, [p, 9.5], [n, 0.5]] for q, p, n in IDS], **BESIDE}, "a teacher's scores"),
        ({"data": "query,positive,same,clicked\na,b,1,0\na,c,0,1\n"}, "could each say which pairs are relevant"),
        ({"data": [{"query": "a", "pos": [{"id": "d\0a", "text": "b"}]}]}, "data:1: an id holds a NUL"),
        ({"data": [{"qid": "q\0a", "query": "a", "pos": "b"}]}, "data:1: an id holds a NUL"),
        ({"data/train.csv": "query,pos\na,b\n", "data/corpus.jsonl": [{"id": "\0", "text": "b"}]}, ":1: an id holds"),
        ({"data": json.dumps({"data": [{"paragraphs": [{"qas": [{"question": "a"}]}]}]})}, "paragraphs[0].qas[0]: the"),
        ({"data": json.dumps(LLAMAINDEX | {"relevant_docs": {"9": ["10"]}})}, 'relevant_docs["9"]: the query'),
    ],
)
def test_what_is_unclear_is_refused(files, message, put):
    with pytest.raises(UserError, match=re.escape(message)):
        check(put(files))


@pytest.mark.parametrize(("name", "values"), [("is_wrong", "010"), ("verdict", "aba"), ("label", "121")])
def test_a_column_of_two_values_is_used_or_named(name, values, put, capsys):
    rows = (("Who bakes?", positive, value) for (_, positive, _), value in zip(ROWS, values, strict=True))
    assert check(put({"data": f"query\tpositive\t{name}\n" + table(rows)}))["examples"]["total"] == 3
    assert f'"{name}" is not used, so every row counts as relevant' in capsys.readouterr().err


def test_a_guessed_label_can_be_turned_off(put):
    assert check(put(TRIPLES["a label by its content"]), "task.columns.grade=")["examples"]["total"] == 6


def test_reliks_topic_and_definition_are_named_or_appended(put, write, capsys):
    passage = {"text": "Ana", "metadata": {"definition": "a baker"}}
    path = put({"data": [{"question": "Who bakes?", "doc_topic": "Bread", "positive_ctxs": [passage]}]})
    check(path)
    said = capsys.readouterr().err
    assert ("not used: doc_topic" in said, "not used: metadata.definition" in said) == (True, True)
    found = check(path, "task.columns.query_extra=doc_topic", "task.columns.document_extra=metadata.definition")
    assert "not used" not in capsys.readouterr().err
    assert found == check(write("clean.csv", "query,positive\nWho bakes? Bread,Ana a baker\n"))


def test_many_positives_and_negatives_of_one_query_cost_their_sum(put):
    positives, negatives = ([f"{word} {number}" for number in range(3000)] for word in ("yes", "no"))
    labelled = [("q", text, int(text[0] == "y")) for text in (*positives, *negatives)]
    files = {
        "data": [{"query": "q", "pos": positives, "neg": negatives}],
        "pairs": "query\tpos\tlabel\n" + table(labelled),
    }
    paths = [data := put(files), data.with_name("pairs")]
    for path in paths:
        examples = list(read(Source(path), RetrievalSettings()))
        assert sum(len(json.dumps([example.values, example.content])) for example in examples) < 200 * len(examples)
    of_pairs = check(paths[1])["fingerprint"]
    assert check(paths[0])["fingerprint"] == of_pairs
    put({"data": [{"query": "q", "pos": positives, "neg": [*negatives[1:], "another"]}]})
    assert check(paths[0])["fingerprint"] != of_pairs


def test_a_plugin_brings_its_own_layout(put, write, clean, request):
    """The one in the manual."""
    request.addfinalizer(get_registry.cache_clear)
    page = (Path(__file__).parents[3] / "docs/retrieval-data.md").read_text()
    graftwork.register(write("faq_layout.py", re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]))
    folder = put({"data/train.faq.txt": "".join(f"Q: {query}\nA: {answer}\n\n" for query, answer, _ in ROWS)})
    assert check(folder)["fingerprint"] == check(folder / "train.faq.txt")["fingerprint"] == clean(2)
