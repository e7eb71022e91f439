"""The one rule for reading a folder, and what a path or a list given as data means."""

import itertools
import os

import pyarrow.parquet
import pytest
from toy import write_words

import graftwork
from graftwork import Source, UserError


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def walked(folder, **options):
    return [path.relative_to(folder).as_posix() for path in Source(folder, **options).walk()]


def test_a_walk_stays_inside_and_names_what_it_skips(tmp_path, capsys):
    touch(tmp_path, "private/.env", "private/b.md", "docs/z.md", "docs/.secret", "docs/node_modules/x.md")
    docs = tmp_path / "docs"
    links = {"env.md": "../private/.env", "more": "../private", "s.md": ".secret", "a.md": "z.md", "gone.md": "none"}
    for name, target in links.items():
        (docs / name).symlink_to(target)
    os.mkfifo(docs / "pipe.md")
    assert walked(docs) == ["z.md"]
    said = capsys.readouterr().err
    assert all(name in said for name in [*links, "node_modules", ".secret", "pipe.md", "--follow-links"])
    assert walked(docs, follow_links=True) == ["env.md", "more/b.md", "s.md", "z.md"]
    (tmp_path / "alias").symlink_to(docs)
    assert walked(tmp_path / "alias") == ["z.md"]


@pytest.mark.parametrize("follow_links", [False, True])
def test_folders_that_link_to_each_other_are_read_once(follow_links, tmp_path):
    names = [f"{number:02}" for number in range(14)]
    touch(tmp_path, *(f"{name}/a.md" for name in names))
    for one, other in itertools.permutations(names, 2):
        (tmp_path / one / other).symlink_to(tmp_path / other)
    assert walked(tmp_path, follow_links=follow_links) == [f"{name}/a.md" for name in names]


def test_a_hub_snapshot_is_read_with_the_flag_and_resumes_with_it(words, cli, tmp_path):
    (snapshot := tmp_path / "snapshot/data").mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(map(dict, Source(words).records()))), tmp_path / "blob")
    (snapshot / "train-00000-of-00001.parquet").symlink_to(tmp_path / "blob")
    train = ["train", "toy", "--data", snapshot.parent, "--out", tmp_path / "run", "train.steps=1"]
    result = cli(*train)
    assert (result.code, "--follow-links" in result.err) == (2, True)
    assert cli(*train, "--follow-links").code == 0
    os.utime(tmp_path / "blob")
    assert cli("resume", tmp_path / "run", "train.steps=2").code == 0
    assert cli("evaluate", tmp_path / "run", "--data", snapshot.parent).code == 0


@pytest.mark.parametrize(
    ("pattern", "counts"),
    [
        ("dev/part-*.jsonl", {"train": 40}),
        ("dev/test-*.jsonl", {"train": 5}),
        ("*/part-*.jsonl", {"train": 7, "val": 40}),
        ("**/part-*.jsonl", {"train": 7, "val": 40}),
    ],
)
def test_only_what_a_wildcard_matches_names_a_split(pattern, counts, words, tmp_path):
    files = {"dev/part-1.jsonl": 20, "dev/part-2.jsonl": 20, "dev/test-1.jsonl": 5, "train/part-1.jsonl": 7}
    for name, count in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_words(tmp_path / name, count)
    splits = [row.get("split") or "train" for row in Source(tmp_path / pattern).records()]
    assert {split: splits.count(split) for split in splits} == counts


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("Read the label, text, and date.\nGo on.\n", ["Read the label, text, and date.", "Go on."]),
        ("Call, text, write\nNow, or, never\n", ["Call, text, write", "Now, or, never"]),
        ('He typed "text" there.\nFine.\n', ['He typed "text" there.', "Fine."]),
        ("id, text\n1, Hello\n", ["Hello"]),
        ("name|text\na|Hello, you\n", ["Hello, you"]),
    ],
)
def test_a_text_file_to_predict_is_a_table_only_under_a_header(content, texts, tmp_path):
    (path := tmp_path / "rows.txt").write_text(content)
    assert [row.text("text") for row in graftwork.Task.read_input(None, Source(path))] == texts


class Texts(graftwork.Task):
    def read(self, source):
        return [graftwork.Example({"text": row.text("text")}, split="train") for row in source.records()]

    build = loss = None


def test_a_list_is_paths_only_if_all_of_it_may_be(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(tmp_path, "docs/a.md")
    write_words(tmp_path / "a.jsonl")
    for texts in (["docs", "are read here"], ["docs", "tests", "code"]):
        assert graftwork.check(Texts, texts, data_only=True)["examples"]["total"] == len(texts)
    with pytest.raises(UserError, match=r"b\.jsonl: there is no such file"):
        graftwork.check(Texts, ["b.jsonl", "a.jsonl"], data_only=True)
