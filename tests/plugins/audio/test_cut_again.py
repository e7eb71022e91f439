"""`graftwork cut` into a corpus that exists: nothing is lost, and the user's edits stay.

The sample has a recording by espeak-ng with its subtitles, and the corpus that the first release cut from them.
"""

import errno
import json
import shutil
from pathlib import Path

import pytest
import soundfile

from graftwork import OutputFolder, Source
from graftwork_audio.corpus import CorpusSettings, read_corpus

SAMPLE = Path(__file__).parents[2] / "formats" / "corpus-1"
TALK, SUBTITLES = Path("recordings/talk.flac"), Path("recordings/talk.srt")
METADATA, WAVS = Path("corpus/metadata.jsonl"), Path("corpus/wavs")
TEXTS = ["Good morning.", "The boat is here, and we can go.", "Close the gate."]
SHORTER_TEXTS = ["Good morning.", "The boat is here,", "and we can go.", "Close the gate."]

by_both_releases = pytest.mark.parametrize("cut", ["this release", "first release"], indirect=True)


@pytest.fixture
def cut(request, cli, tmp_path, monkeypatch):
    """The recording has been cut once, as Ann's."""

    def cut(*options, recordings="recordings", code=0):
        result = cli("cut", recordings, "--out", "corpus", *options)
        assert result.code == code, result.err
        return result.err

    monkeypatch.chdir(shutil.copytree(SAMPLE, tmp_path / "sample"))
    if getattr(request, "param", "") != "first release":
        shutil.rmtree("corpus")
        cut("--speaker", "ann")
    return cut


def rows():
    return [json.loads(line) for line in METADATA.read_text("utf-8-sig").splitlines()]


def column(name):
    return [row.get(name) for row in rows()]


def save_rows(rows):
    """As an editor on Windows does."""
    METADATA.write_text("".join(json.dumps(row) + "\r\n" for row in rows), "utf-8-sig")


def clips():
    return [Path("corpus", audio) for audio in column("audio")]


def visible_files():
    return {file: file.read_bytes() for file in [*Path("corpus").glob("*.jsonl"), *WAVS.iterdir()]}


def scale(file, gain, to=None):
    samples, rate = soundfile.read(file)
    soundfile.write(to or file, gain * samples, rate)


def add_recording(name, gain=0.5):
    scale(TALK, gain, to=TALK.with_stem(name))
    shutil.copy(SUBTITLES, SUBTITLES.with_stem(name))


def correct_subtitles(old, new):
    SUBTITLES.write_text(SUBTITLES.read_text().replace(old, new))


@by_both_releases
def test_cutting_again_replaces_only_the_clips_that_change(cut):
    before = visible_files()
    assert "cut already" in cut("--speaker", "ann") and visible_files() == before
    cut("--max-seconds", "2")
    assert column("text") == SHORTER_TEXTS and set(WAVS.iterdir()) == set(clips())
    assert all(soundfile.info(clip).duration <= 2 for clip in clips())
    cut()
    assert visible_files() == before


@by_both_releases
@pytest.mark.parametrize("options", [[], ["--max-seconds", "2"]], ids=["same times", "other times"])
def test_added_retouched_and_deleted_clips_stay_so(cut, options):
    deleted, retouched, plain = clips()
    deleted.unlink()
    scale(retouched, 0.5)
    scale(plain, 0.5, to=plain.with_stem(f"{plain.stem}-denoised"))
    before = {file: file.read_bytes() for file in WAVS.iterdir()}
    correct_subtitles("gate", "door")
    cut(*options)
    assert {file: file.read_bytes() for file in WAVS.iterdir()} == before
    assert clips() == [retouched, plain] and column("text") == [TEXTS[1], "Close the door."]


@by_both_releases
def test_edited_removed_and_added_rows_and_columns_stay(cut):
    _, second, third = rows()
    own = {"audio": "mine.wav", "text": "Zoë's own.", "speaker": "zoë"}
    edited = [own, third | {"split": "test"}, second | {"text": "The goat is here, and we can go.", "speaker": "bo"}]
    save_rows(edited)
    Path("corpus/left_out.jsonl").write_text(notes := Path("corpus/left_out.jsonl").read_text() + "Checked.\n")
    before = visible_files()
    cut()
    assert before.items() <= visible_files().items()

    correct_subtitles("gate", "door")
    correct_subtitles("boat", "coat")
    add_recording("walk")
    cut("--max-seconds", "2", "--speaker", "bob")
    edited[1]["text"] = "Close the door."
    assert [row for row in rows() if "walk" not in row["audio"]] == edited and len(rows()) == 7
    assert (
        Path("corpus/left_out.jsonl").read_text() == notes and "The end." in Path("corpus/left_out-2.jsonl").read_text()
    )


@pytest.mark.parametrize("cut", ["first release"], indirect=True)
@pytest.mark.parametrize("data", ["corpus", "unpacked"])
def test_training_reports_other_hidden_files_but_not_cut_s_own_folder(cut, caplog, data):
    folder = Path("corpus") if data == "corpus" else shutil.copytree("corpus", Path(data, "corpus"))
    (folder / ".notes").touch()
    caplog.clear()
    assert len(list(read_corpus(Source(data), CorpusSettings()))) == len(TEXTS)
    assert f"Skipped {folder / '.notes'}: hidden" in caplog.text and ".cut" not in caplog.text


def test_a_broken_row_is_named_before_anything_changes(cut):
    METADATA.write_text(METADATA.read_text().replace('gate."', "gate."))
    before = visible_files()
    assert "metadata.jsonl:3: this line is not a JSON object" in cut("--max-seconds", "2", code=2)
    assert visible_files() == before


@by_both_releases
def test_a_speaker_is_for_new_recordings_or_one_that_is_named_alone(cut):
    add_recording("walk")
    for _ in range(2):
        assert "keep their speaker" in cut("--speaker", "bob")
        assert column("speaker") == ["ann"] * 3 + ["bob"] * 3
    cut("--speaker", "anna", recordings=TALK)
    cut()
    assert column("speaker") == ["anna"] * 3 + ["bob"] * 3


def test_a_replacement_that_gives_no_clips_leaves_the_old_ones(cut):
    before = visible_files()
    scale(TALK, 0)
    assert "it is silent" in cut("--replace", code=2)
    assert visible_files() == before


def test_another_recording_of_the_same_name_replaces_clips_only_when_asked(cut):
    old = clips()
    scale(old[0], 0.5)
    scale(TALK, 0.5)
    assert "--replace" in cut()
    assert set(old) < set(clips()) == set(WAVS.iterdir()) and len(clips()) == 6
    cut("--replace")
    assert set(old) & set(clips()) == {old[0]} and set(clips()) == set(WAVS.iterdir()) and len(clips()) == 4


def test_a_failure_at_any_move_leaves_a_list_that_fits_its_clips(cut, monkeypatch):
    def corpus():
        source = Source("corpus")
        contents = [example.content for example in read_corpus(source, CorpusSettings())]
        source.raise_problems()
        return contents

    def move_until_the_disk_is_full(path, target):
        if not next(room, 0):
            raise OSError(errno.ENOSPC, "No space left on device")
        return move(path, target)

    old, move = corpus(), Path.replace
    shutil.copytree("corpus", "first")
    cut("--max-seconds", "2")
    new, finished = corpus(), visible_files()
    for moves in range(5):  # two clips, the state, the list, and the record of the list
        shutil.rmtree("corpus")
        shutil.copytree("first", "corpus")
        room = iter([1] * moves)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", move_until_the_disk_is_full)
            assert "No space left" in cut("--max-seconds", "2", code=2)
        assert corpus() == (new if moves == 4 else old)
        cut("--max-seconds", "2")
        assert visible_files() == finished


@pytest.mark.parametrize("cut", ["first release"], indirect=True)
def test_a_corpus_that_the_first_release_had_not_listed_yet_is_finished(cut):
    METADATA.write_text("")
    for marker in Path("corpus/.cut").glob("*.written"):
        marker.unlink()
    cut()
    assert column("text") == TEXTS


def test_an_emptied_corpus_is_cut_anew(cut):
    before = visible_files()
    for file in before:
        file.unlink()
    cut("--speaker", "ann")
    assert visible_files() == before


@pytest.mark.parametrize("cut", ["first release"], indirect=True)
def test_one_cut_writes_at_a_time_under_any_name(cut):
    Path("link").symlink_to("corpus")
    with OutputFolder("link", "cut", marker=".cut"):
        assert "another process is writing" in cut(code=2)


@pytest.mark.parametrize("cut", ["first release"], indirect=True)
def test_links_out_of_the_folder_are_named_and_followed_only_when_asked(cut):
    Path("private").mkdir()
    for file in (TALK, SUBTITLES):
        Path("recordings", f"secret{file.suffix}").symlink_to(Path("../private", file.name))
    scale(TALK, 0.5, to="private/talk.flac")
    shutil.copy(SUBTITLES, "private")
    Path("recordings/loop").symlink_to(".")
    assert "Skipped recordings/secret.flac, recordings/secret.srt" in cut()
    assert column("text") == TEXTS
    cut("--follow-links")
    assert column("text") == TEXTS * 2
