import csv
import gzip
import io
import json
import subprocess
import sys

import chardet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graftwork import Source, UserError

NAMES = ["id", "text", "label"]
ROWS = [["007", 'Größe, "groß"; ja', "NA"], ["1.10", "two\nlines", "null"], ["3", "tab\there | bar", ""]]
EXPECTED = [dict(zip(NAMES, row, strict=True)) for row in ROWS]


def table(rows=(NAMES, *ROWS), **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def read(path, content, names=NAMES):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    source = Source(path)
    rows = [{name: record.text(name) for name in names} for record in source.records(known=names)]
    source.raise_problems()
    return rows


def parquet():
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(EXPECTED), file := io.BytesIO())
    return file.getvalue()


ORDINARY = {
    "comma": table,
    "semicolon": lambda: table(delimiter=";"),
    "tab": lambda: table(delimiter="\t"),
    "bar": lambda: table(delimiter="|"),
    "all quoted": lambda: table(quoting=csv.QUOTE_ALL),
    "crlf": lambda: table().replace("\n", "\r\n"),
    "cr": lambda: table().replace("\n", "\r"),
    "no last line end": lambda: table().rstrip(),
    "byte-order mark": lambda: table().encode("utf-8-sig"),
    "utf-16": lambda: table(delimiter="\t").encode("utf-16"),
    "utf-16 without a mark": lambda: table().encode("utf-16-be"),
    "windows-1252": lambda: table().encode("cp1252"),
    "gzip": lambda: gzip.compress(table().encode("utf-16")),
    "header spelling": lambda: table([[" ID", "Text ", "LABEL"], *ROWS]),
    "reordered": lambda: table([row[::-1] for row in (NAMES, *ROWS)]),
    "extra and unnamed": lambda: table([["", *NAMES, "note", ""], *([i, *row, "x", ""] for i, row in enumerate(ROWS))]),
    "title": lambda: "Export of May, by hand\n\n" + table(delimiter=";"),
    "padded title": lambda: "Export;;\n;;\n" + table(delimiter=";"),
    "excel's hint": lambda: "sep=;\n" + table(delimiter=";"),
    "empty rows": lambda: table([[], NAMES, ROWS[0], [], ["", " ", ""], *ROWS[1:], []]),
    "joined files": lambda: table([NAMES, ROWS[0]]) + "\ufeff" + table([NAMES, *ROWS[1:]]),
    "json lines": lambda: "\n\n".join(map(json.dumps, EXPECTED)),
    "json numbers": lambda: (
        "\n".join(map(json.dumps, EXPECTED)).replace('"1.10"', "1.10").replace('"3"', "3").replace('""}', "null}")
    ),
    "json array": lambda: json.dumps(EXPECTED),
    "indented array": lambda: json.dumps(EXPECTED, indent=2, ensure_ascii=False).encode("utf-16"),
    "indented objects": lambda: "\n".join(json.dumps(row, indent=2) for row in EXPECTED),
    "json key case": lambda: json.dumps([{key.upper(): value for key, value in row.items()} for row in EXPECTED]),
    "parquet": parquet,
}


@pytest.mark.parametrize("form", ORDINARY)
def test_an_ordinary_file_gives_the_same_rows_whatever_its_name(form, tmp_path):
    assert read(tmp_path / "é a=b #1 %s,[x].jsonl", ORDINARY[form]()) == EXPECTED


def test_quotes_in_a_tab_separated_file_from_a_script_are_text(tmp_path):
    rows = read(tmp_path / "a.tsv", 'id\ttext\tlabel\n1\t"Hi" she said\tx\n2\t"open\ty\n')
    assert [row["text"] for row in rows] == ['"Hi" she said', '"open']


def test_two_stray_quotes_do_not_swallow_the_rows_between_them(tmp_path):
    rows = read(tmp_path / "a.tsv", 'id\ttext\tlabel\n1\t"open\tx\n2\tmiddle\ty\n3\t5"\tz\n')
    assert [row["text"] for row in rows] == ['"open', "middle", '5"']


def test_a_json_field_that_first_comes_late_is_a_column(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"id": 1}\n' * 3000 + '{"id": 2, "Neg": "x"}')
    assert Source(path).records().columns == ["id", "neg"]


@pytest.mark.parametrize(
    "text", ["Was heißt „Fuß“?", "UN CAFÉ\xa0? Volontiers après le déjeuner à l'hôtel.", "«\xa0été\xa0»"]
)
def test_windows_1252_that_is_utf_8_in_places_by_accident(text, tmp_path):
    assert read(tmp_path / "a.csv", f"id,text\n1,{text}\n".encode("cp1252"))[0]["text"] == text


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1250", ["Wczoraj padał śnieg.", "Gdzie są moje książki?", "Idę już do domu, dziękuję."]),
        ("cp1254", ["Dün akşam yağmur yağdı.", "Kitaplarım nerede kaldı?", "Şimdi eve dönüyorum."]),
        ("cp1251", ["Вчера шёл снег.", "Где мои книги?"]),
        ("cp932", ["昨日は雪が降りました。", "私の本はどこですか。"]),
        ("cp1252", ["Søren", "Åsa", "naïve", "Città"]),  # too few letters to tell a language by
    ],
)
def test_another_code_page_is_read_and_named_however_late_it_shows(encoding, texts, tmp_path, capsys):
    texts = ["plain"] * 30_000 + texts
    rows = read(tmp_path / "a.csv", table([["id", "text"], *enumerate(texts)]).encode(encoding), ["text"])
    assert [row["text"] for row in rows] == texts
    assert encoding[2:] in capsys.readouterr().err


def test_text_that_begins_like_another_kind_of_file_is_text(tmp_path):
    assert read(tmp_path / "a.csv", "BMI,text\n21,Größe\n", ["bmi", "text"]) == [{"bmi": "21", "text": "Größe"}]


def test_stated_columns_name_a_table_without_a_header_and_json_arrays(tmp_path, capsys):
    for content in ("1,2,3\n4,5,6\n", "[1, 2, 3]\n[4, 5, 6]\n", "[[1, 2, 3], [4, 5, 6]]", "a,b,C\n1,2,3\n4,5,6"):
        (path := tmp_path / "rows").write_text(content)
        records = Source(path).records(columns=["a", "b", "c"])
        assert [[row.text(name) for name in "abc"] for row in records] == [list("123"), list("456")]
    records.report_unused(["A"])
    assert "not used: b, c" in capsys.readouterr().err


def test_only_a_file_that_is_one_object_is_a_json_document(tmp_path):
    def document(content):
        (path := tmp_path / "rows").write_text(content)
        return Source(path).json()

    nested = {"data": [{"id": 1}, {"id": 2}]}
    assert document(json.dumps(nested)) == document(json.dumps(nested, indent=1)) == nested
    assert [document(text) for text in ('{"a": 1}\n{"a": 2}', '[{"a": 1}]', "a,b\n1,2")] == [None] * 3


@pytest.mark.parametrize("layout", ["save_to_disk", "{split}/000{n}.parquet", "data/{split}-0000{n}-of-00002.parquet"])
def test_a_hugging_face_data_set_is_one_table_with_its_splits(layout, tmp_path):
    import datasets

    rows = {"train": [{"text": "a", "clip": {"bytes": b"x"}}, {"text": "b", "clip": {"bytes": b"y"}}]}
    rows["validation"] = [{"text": "c", "clip": {"bytes": b"z"}}]
    if layout == "save_to_disk":
        whole = datasets.DatasetDict({split: datasets.Dataset.from_list(own) for split, own in rows.items()})
        whole.save_to_disk(tmp_path, num_shards={"train": 2, "validation": 1})
        datasets.load_from_disk(tmp_path).map(lambda row: {"more": 1})  # leaves its cache there
    else:
        for split, own in rows.items():
            for n, row in enumerate(own):
                datasets.Dataset.from_list([row]).to_parquet(tmp_path / layout.format(split=split, n=n))
    source = Source(tmp_path)
    found = [(row["split"], row["text"], source.as_file(row["clip"]["bytes"], ".wav")) for row in source.records()]
    assert [(split, text, file.read_bytes()) for split, text, file in found] == [
        ("train", "a", b"x"),
        ("train", "b", b"y"),
        ("val", "c", b"z"),
    ]
    assert (source.is_sharded(), source.head()) == (True, [])


def test_a_glob_joins_files_of_one_table_and_different_tables_are_not_joined(tmp_path):
    for name, content in {"part-1.csv": "id,text\n1,a\n", "part-2.csv": "text;id\nb;2\n"}.items():
        (tmp_path / name).write_text(content)
    assert [row["text"] for row in Source(tmp_path / "part-*.csv").records()] == ["a", "b"]
    (tmp_path / "part-3.csv").write_text("id,other\n3,c\n")
    with pytest.raises(UserError, match=r"part-3\.csv:1: its columns"):
        Source(tmp_path / "part-*.csv").records()
    for name in ("set/corpus/corpus-00000-of-00001.parquet", "set/data/train-00000-of-00001.parquet"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(parquet())
    assert [Source(tmp_path / name).is_sharded() for name in ("set", "set/corpus", "set/data")] == [False, True, True]


def test_rows_that_look_like_comments_are_a_table(tmp_path):
    assert len(read(tmp_path / "a.csv", "#,id,text\n" + "#1,q,p \n" * 60)) == 60


def test_a_cell_that_may_hold_swallowed_rows_is_warned_of(tmp_path, capsys):
    read(tmp_path / "a.tsv", 'id\ttext\tlabel\n1\t"open\tx\n2\tshort\n3\t5"\tz\n')
    assert "a.tsv:2: a quoted cell holds tabs and line breaks" in capsys.readouterr().err


def test_one_column_keeps_its_commas(tmp_path):
    assert read(tmp_path / "a.csv", "text\nyes, please\nno, thanks\n", ["text"]) == [
        {"text": "yes, please"},
        {"text": "no, thanks"},
    ]


def test_a_large_array_is_streamed_with_its_line_numbers(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([{"id": i, "text": "x" * 3000} for i in range(900)], indent=0))
    assert [(r["id"], r.place) for r in Source(path).records()] == [(i, f"{path}:{2 + 4 * i}") for i in range(900)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", ":1: the file holds no rows"),
        ("[]", ":1: the file holds no rows"),
        ("<!DOCTYPE html><p>404", ":1: this is a web page"),
        ("version https://git-lfs.github.com/spec/v1\n", ":1: this is a Git LFS placeholder"),
        (b"PK\x03\x04\x14\x00", ":1: this is a workbook"),
        (bytes(range(256)) * 4, ":1: this line holds a NUL, as binary data does"),
        (gzip.compress(b"id,text\n" * 99)[:-9], ":1: the gzip file is damaged"),
        ("id,text\n1,a\0\n", ":2: this line holds a NUL"),
        (b"PAR1 and no more", ":1: the Parquet file is damaged"),
        ("id,text\n1,é\n".encode() + "2,é\n".encode("cp1252"), ":2: this line is not in the encoding"),
        ('[{"id": "é"},\n'.encode() + '{"id": "é"}]'.encode("cp1252"), ":1: this line is not in the encoding"),
        ("id,text\n1,a\n2,b,c\n3,d\n", ":3: the row has 3 cells"),
        ('id,text\n1,a\n2,"b\n3,c\n', ":3: a quote is left open"),
        ("id,text,Text\n1,a,b\n", ':1: two columns are named "text"'),
        ('{"id": 1}\n{"id": \n', ":2: this is not valid JSON"),
        ('// my data\n{"id": 1}\n', ":1: this is not valid JSON"),
        ('{"id": 1}\n[1]\n', ":2: a record must be a JSON object"),
        ('[{"id": 1},\n{"id": 2}', ":2: the JSON array is never closed"),
        ('{"id": 1}\n{"text": "\\ud800"}', ":2: the record holds half of a character"),
        ('{"text": ["a"]}', ':1: "text" holds a list'),
    ],
)
def test_a_bad_file_is_named_with_line_and_cause(content, message, tmp_path):
    with pytest.raises(UserError) as error:
        read(path := tmp_path / "data.csv", content)
    assert f"{path}{message}" in str(error.value)


def test_columns_that_fit_no_role_or_two_are_listed_with_the_setting(tmp_path):
    (path := tmp_path / "a.csv").write_text("query,question,body\na,b,c\n")
    records, roles = Source(path).records(), {"query": ["query", "question"], "answer": ["answer"]}
    with pytest.raises(UserError, match=r"(?s)query and question could each be.*task\.columns\.query=NAME"):
        records.match(roles)
    with pytest.raises(UserError, match=r"(?s)Columns found: query, question, body.*task\.columns\.answer=NAME"):
        records.match(roles, required=roles, chosen={"query": "Question"})
    assert records.match(roles, chosen={"query": "Question", "answer": "body"}) == {
        "query": "question",
        "answer": "body",
    }


cells = st.text(st.sampled_from("ab1 ,;\t|\"'\né€#=[{"), max_size=8).map(str.strip)


@given(
    st.lists(st.tuples(cells, cells, cells).filter(any), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", "A title\n", "\n\n"]),
)
def test_any_table_in_any_dialect_reads_back(tmp_path_factory, rows, separator, quoting, end, encoding, title):
    text = title + table([NAMES, *rows], delimiter=separator, quoting=quoting, lineterminator=end)
    assert read(tmp_path_factory.getbasetemp() / "any", text.encode(encoding)) == [
        dict(zip(NAMES, row, strict=True)) for row in rows
    ]


pieces = [
    b"id",
    b"text",
    b",",
    b";",
    b"\t",
    b'"',
    b"\n",
    b"\r",
    b"{",
    b"}",
    b"[",
    b"]",
    b":",
    b"1",
    b" ",
    b"\xff\xfe",
    b"\0",
    b"sep=",
]


@given(st.binary(max_size=64) | st.lists(st.sampled_from(pieces), max_size=24).map(b"".join))
def test_any_bytes_give_rows_or_a_user_error(tmp_path_factory, content):
    try:
        rows = read(path := tmp_path_factory.getbasetemp() / "bytes", content)
    except UserError as error:
        assert str(error).startswith(f"{path}:")
    else:
        assert all(isinstance(value, str) for row in rows for value in row.values())


CAPPED = """
import resource, sys
from pathlib import Path
from graftwork import Source, UserError
from graftwork.settings.files import read_config
resource.setrlimit(resource.RLIMIT_AS, (600 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path in map(Path, sys.argv[1:]):
    try:
        source = Source(path)
        read_config(path) if path.suffix == ".yaml" else list(source.records())
        source.raise_problems()
    except UserError as error:
        print(str(error).splitlines()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with RLIMIT_AS")
def test_what_is_past_a_limit_is_refused_in_bounded_memory_and_time(tmp_path):
    endless = gzip.compress(b"a" * 2**24, 1) * 64  # a gigabyte
    aliases = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))
    files = {
        "line.csv": (b"id,text\n1," + b"a" * 2**25, "longer than"),
        "record.json": (b'[{"text": "' + b"a" * 2**26, "longer than"),
        "line.gz": (gzip.compress(b"id,text\n1,") + endless, "times its size"),
        "blank.gz": (gzip.compress(b"id,text\n") + gzip.compress(b"\n" * 2**24) * 64, "times its size"),
        "spaces.gz": (gzip.compress(b'[{"id": 1},') + gzip.compress(b" " * 2**24) * 64, "times its size"),
        "deep.jsonl": (b'{"a":' * 100_000, "nested more than 64"),
        "nested.jsonl": (b'{"a":' * 70 + b"1" + b"}" * 70, "nested more than 64"),
        "deep.yaml": (b"a: " + b"[" * 100_000, "nested more than 32"),
        "aliases.yaml": (aliases.encode(), "more than 100,000 values"),
        "large.yaml": (b"#" * 2**21, "at most"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    done = subprocess.run([sys.executable, "-c", CAPPED, *files], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, (_, cause) in zip(done.stdout.splitlines(), files.values(), strict=True):
        assert cause in line


def test_a_files_encoding_is_decided_once(tmp_path, monkeypatch):
    calls, detect = [], chardet.detect_all
    monkeypatch.setattr(chardet, "detect_all", lambda *given, **options: calls.append(1) or detect(*given, **options))
    (path := tmp_path / "rows.tsv").write_bytes('a\tb\ncafé\t"x" y\n'.encode("cp1252"))
    source = Source(path)
    assert [dict(row) for row in source.records()] == [{"a": "café", "b": '"x" y'}]
    assert (source.head(), len(calls)) == (["a\tb", 'café\t"x" y'], 1)


@pytest.mark.parametrize(
    ("text", "is_json"),
    [
        ('{"text": "a"}', True),
        ('[\n {"text": "a"}]', True),
        ("{'text': 'a'}", True),
        ('// rows\n{"text": "a"}', True),
        ("[laughs] well", False),
        ("{sighs} well", False),
    ],
)
def test_head_gives_the_lines_of_text_and_none_of_json(tmp_path, text, is_json):
    (path := tmp_path / "rows.txt").write_text(f"\n{text}\n")
    assert Source(path).head() == ([] if is_json else [text])


def test_splits_have_the_names_that_people_give_them():
    names = [" Dev", "validation", "TRAINING", "test", "other"]
    assert list(map(Source.split_named, names)) == ["val", "val", "train", "test", None]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "Città"), ("cp1252", "déjà vu crème"), ("cp1252", "¿Qué?"), ("cp1254", "Ayşe Işık doğru")],
)
def test_a_very_short_file_in_a_code_page_is_read_rightly(encoding, text, tmp_path):
    assert read(tmp_path / "a.csv", f"id,text\n1,{text}".encode(encoding))[0]["text"] == text


def test_text_that_is_as_likely_turkish_as_icelandic_is_refused(tmp_path):
    content = "id,text\n1,Şu köşe yaz köşesi\n2,Bu kış çok soğuk\n3,Teşekkür ederim\n".encode("cp1254")
    with pytest.raises(UserError, match=r"does not show which code page it is in\. Save it as UTF-8"):
        read(tmp_path / "a.csv", content)


def test_plain_ascii_gets_no_note_about_its_encoding(tmp_path, capsys):
    (tmp_path / "a.md").write_text("Tea.")
    assert Source(tmp_path / "a.md").text() == "Tea."
    assert capsys.readouterr().err == ""
