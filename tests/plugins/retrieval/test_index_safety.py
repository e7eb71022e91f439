"""`index` loses nothing of the user's, and stores nothing private."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny

import graftwork
from graftwork import RunFolder, UserError
from graftwork_retrieval import Index, build_index
from graftwork_retrieval.task import Retrieval


def stored(out):
    """Read without the product: the ids by source."""
    (documents,) = out.glob("*documents.jsonl")
    return sorted(json.loads(line)["id"].partition("#")[0] for line in documents.read_text("utf-8").splitlines())


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def docs(write, tmp_path):
    for name in "abc":
        write(f"docs/{name}.md", f"Shelf {name} holds jam.")
    return tmp_path / "docs"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "index"


@pytest.mark.parametrize("name", ["notes.md", "index.json", "documents.jsonl"])
def test_a_folder_of_the_users_is_refused(name, base, docs, out, write, cli):
    write(f"index/{name}", '{"mine": 1}')
    for flags in ([], ["--update"]):
        assert cli("index", base, "--data", docs, "--out", out, *flags).code == 2
        assert files(out) == {Path(name): b'{"mine": 1}'}


def test_building_again_needs_no_flag_and_spares_the_users_files(base, docs, out, write, cli):
    building = ["index", base, "--data", docs, "--out", out, "--hybrid"]
    assert cli(*building).code == 0
    mine = [write(f"index/{name}", "mine") for name in ("1.vectors.f32", "bm25/notes.txt", "offsets.i64")]
    assert "damaged" in cli(*building, "--update").err
    assert cli(*building).code == 0
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert len(Index(out).search("jam", mode="bm25")) == 3

    (out / "index.json").rename(out / "aside.json")
    before = files(out)
    assert cli("index", "--out", out, "--update").code == 2
    assert files(out) == before


def test_a_link_to_an_index_shares_its_lock(base, docs, out, write, tmp_path, monkeypatch):
    build_index(base, docs, out)
    (link := tmp_path / "link").symlink_to(out)
    embed, refusals = Retrieval.embed, []

    def with_a_second_writer(*arguments):
        monkeypatch.setattr(Retrieval, "embed", embed)
        with pytest.raises(UserError, match="another process") as refusal:
            build_index(None, None, out, update=True)
        refusals.append(refusal)
        return embed(*arguments)

    monkeypatch.setattr(Retrieval, "embed", with_a_second_writer)
    write("docs/d.md", "Bo eats.")
    build_index(None, None, link, update=True)
    assert (len(refusals), link.is_symlink(), stored(out)) == (1, True, ["a.md", "b.md", "c.md", "d.md"])


def test_a_moved_index_does_not_take_the_documents_beside_it(base, docs, out, write, cli, tmp_path):
    build_index(base, docs, out)
    other = write("elsewhere/docs/x.md", "Another project.").parent
    moved = shutil.move(out, other.with_name("index"))
    for flags in ([], ["--allow-delete"]):
        result = cli("index", base, "--out", moved, "--update", *flags)
        assert (result.code, f"Reading {other}" in result.err, "has moved" in result.err) == (2, True, True)
    shutil.rmtree(other)
    assert "Name them with --data" in cli("index", base, "--out", moved, "--update").err
    write("docs/d.md", "Bo eats.")
    assert cli("index", base, "--out", moved, "--update", "--data", docs).code == 0
    assert f"Reading {docs}\n" in cli("index", "--out", moved, "--update").err
    assert stored(moved) == ["a.md", "b.md", "c.md", "d.md"]


@pytest.mark.parametrize("update", [True, False])
def test_what_cannot_be_read_is_kept(update, base, docs, out, write, cli, tmp_path):
    for number in range(10):
        write(f"docs/mount/{number}.md", f"Box {number} is full.")
    table = write("docs/faq.jsonl", [{"id": n, "text": f"Answer {n}."} for n in range(3)])
    emptied, corpus = write("docs/empty.csv", "text\nCy sleeps.\n"), write("docs/corpus.csv", "id,text\nrow,Di digs.\n")
    (docs / "linked.md").symlink_to(target := write("disk/linked.md", "Ed edits."))
    building = ["index", base, "--data", docs, "--out", out, "--follow-links"] + ["--update"] * update
    assert cli(*building).code == 0
    before = stored(out)

    shutil.rmtree(docs / "mount")
    (docs / "mount").mkdir()
    table.write_bytes(table.read_bytes()[:-30])
    emptied.write_text("")
    corpus.write_text("id,text\n")
    target.unlink()
    (docs / "c.md").unlink()
    assert (cli(*building).code, stored(out)) == (2, before)
    said = cli(*building, "--skip-bad").err
    assert stored(out) == [name for name in before if name != "c.md"]
    assert "mount: this folder is empty, and may not be mounted, so the index keeps 10" in said
    assert cli(*building, "--skip-bad", "--allow-delete").code == 0
    assert stored(out) == ["a.md", "b.md", "faq.jsonl", "faq.jsonl"]  # its two whole rows


def test_a_large_deletion_needs_a_flag_and_an_edit_does_not(base, docs, out, write, cli):
    build_index(base, docs, out)
    updating = ["index", "--out", out, "--update"]
    for name in "abc":
        write(f"docs/{name}.md", f"Shelf {name} holds honey.")
    assert "encoded 3, dropped 3" in cli(*updating).err
    before = files(out)
    assert "delete 3 of its 3 passages" in cli(*updating, "--data", write("new.md", "Bo eats.")).err
    (docs / "a.md").unlink()
    (docs / "b.md").unlink()
    assert "--allow-delete" in cli(*updating).err
    assert files(out) == before
    assert (cli(*updating, "--allow-delete").code, stored(out)) == (0, ["c.md"])


def test_a_link_out_of_the_folder_is_followed_only_on_request(base, docs, out, write, cli):
    (docs / "settings.txt").symlink_to(write("private/.env", "KEY=hunter2"))
    said = cli("index", base, "--data", docs, "--out", out).err
    assert "settings.txt" in said and "--follow-links" in said
    assert not any(b"hunter2" in content for content in files(out).values())
    for flags in (["--follow-links"], []):  # the index remembers it
        assert cli("index", "--out", out, "--update", *flags).code == 0
        assert "settings.txt" in stored(out)


def test_an_index_holds_no_absolute_path(train, base, beir, docs, tmp_path):
    for name, model in {"of-model": base, "of-run": train(beir, "train.steps=0").path}.items():
        build_index(model, docs, tmp_path / name, hybrid=True, faiss=True)
        private = str(tmp_path.parent).lstrip(os.sep).encode()
        assert [name for name, content in files(tmp_path / name).items() if private in content] == []


def test_a_path_through_the_home_folder_is_dropped_and_asked_for(out, write, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "ann"))
    model, data = tiny.encoder_folder(tmp_path / "ann" / "model", "mpnet"), write("ann/a.md", "Bo eats.")
    said = cli("index", model, "--data", data, "--out", out).err
    assert "as --run to search" in said and "Give --data with each --update" in said
    assert b"ann" not in (out / "index.json").read_bytes()
    assert "--run" in cli("search", out, "eats").err
    assert "Bo eats." in cli("search", out, "eats", "--run", model).out
    assert "--data" in cli("index", "--out", out, "--update").err
    assert "up to date" in cli("index", model, "--data", data, "--out", out, "--update").err


def test_stored_fields_are_listed_and_chosen_and_hold_no_secrets(base, out, write, cli):
    secrets = dict.fromkeys(("Password", "api-key", "userPwd", "access_token"), "hunter2")
    row = {"text": "Bo eats.", "year": 2020, "secretary": "Ann", "meta": {"ssn": "hunter2", "room": 4}} | secrets
    data = write("a.jsonl", [row | {"logins": [{"passwd": "hunter2"}]}])

    def fields(*flags):
        result = cli("index", base, "--data", data, "--out", out, "--update", *flags)
        return set(Index(out).search("eats")[0].fields), result.err

    names, said = fields()
    assert names == {"year", "secretary", "meta.room", "source"}
    assert "each hit: id, meta.room, secretary, source, year." in said and "meta.ssn" in said
    assert not any(b"hunter2" in content for content in files(out).values())
    assert fields("--fields", "meta,Password")[0] == {"meta.room", "password", "source"}
    assert fields("--fields", "year")[0] == fields()[0] == {"year", "source"}
    assert not any(b"hunter2" in content for content in files(out).values())
    assert 'Did you mean "year"' in fields("--fields", "yaer")[1]


def test_a_column_named_file_is_stored_only_if_chosen(base, out, write, cli):
    data = write("a.jsonl", [{"text": "Bo eats.", "year": 2020, "file": "/home/ann/private.txt"}])
    assert cli("index", base, "--data", data, "--out", out, "--fields", "year").code == 0
    assert set(Index(out).search("eats")[0].fields) == {"year", "source"}
    assert not any(b"private.txt" in content for content in files(out).values())


def test_an_update_follows_a_run_that_pruned_its_checkpoint(train, beir, docs, out, cli, tmp_path):
    model = tiny.encoder_folder(tmp_path / "model")
    run = train(beir, "train.keep=1", "train.steps=0", base=model)
    build_index(run.path, docs, out, checkpoint="last")
    (model / "notes.txt").write_text("Downloaded in May.")
    assert "up to date" in cli("index", "--out", out, "--update").err

    graftwork.resume(run.path, settings=["train.steps=2"])
    assert 0 not in RunFolder(run.path).checkpoints()
    assert "Encoding every passage again, with step 2" in cli("index", "--out", out, "--update").err
    fresh = build_index(run.path, docs, tmp_path / "fresh")
    assert Index(out).search("jam") == fresh.search("jam")


def test_notes_do_not_change_a_model_and_weights_do(docs, out, write, cli, tmp_path):
    build_index(tiny.encoder_folder(tmp_path / "model"), docs, out)
    for name in ("NOTES.txt", "results.json", "eval/config.json", "training_args.bin"):
        write(f"model/{name}", "{}")
    assert "up to date" in cli("index", "--out", out, "--update").err
    tiny.encoder_folder(tmp_path / "model", seed=1)
    assert "another model" in cli("index", "--out", out, "--update").err
