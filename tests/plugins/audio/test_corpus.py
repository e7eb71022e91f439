import csv
import gzip
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jobs.speech import say

from graftwork import Source, UserError
from graftwork_audio.corpus import CorpusSettings, read_corpus
from graftwork_audio.waves import load_audio

ROWS = [
    ("a", "p225", "Good morning, Zoë."),
    ("b", "374", 'He said "no"; twice.'),
    ("c", "007", "NA"),
    ("d", "374", "Bye"),
]
PAGE = (Path(__file__).parents[3] / "docs" / "speech-data.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r'```text title="(.+?)"\n(.*?)```', PAGE, re.DOTALL))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my córpus, [v=1] #2 100%"
    (folder / "wavs").mkdir(parents=True)
    for name, _, _ in ROWS:
        soundfile.write(folder / "wavs" / f"{name}.wav", say(name * 3), 8000)
    return folder


def read(path, content=None, codes=False, **chosen):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    source = Source(path)
    return list(read_corpus(source, CorpusSettings(**chosen), codes=codes)), [str(p) for p in source.problems]


def rows(path, content=None, **chosen):
    examples, problems = read(path, content, **chosen)
    assert not problems
    return [(Path(e.values["audio"]).stem, e.values["speaker"], e.values["text"]) for e in examples]


def listing(form="wavs/{}.wav|{}|{}\n"):
    return "".join(form.format(*row) for row in ROWS)


def table(header, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([*header, *((f"wavs/{name}.wav", *rest) for name, *rest in ROWS)])
    return file.getvalue()


SAME = {
    "byte-order mark and CRLF": listing().replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": listing().encode("utf-16"),
    "Windows-1252": listing().encode("cp1252"),
    "gzip": gzip.compress(listing().encode()),
    "backslashes": listing(".\\wavs\\{}.wav|{}|{}\n"),
    "spaces and empty rows": listing(" wavs/{}.wav | {} | {} \n\n||\n"),
    "a title": "sep=|\nMy clips||\nRecorded in March\n\n" + listing(),
    "a last bar": listing("wavs/{}.wav|{}|{}|\n"),
    "ids": listing("{}|{}|{}\n"),
    "tabs": listing("wavs/{}.wav\t{}\t{}\n"),
    "bars from a spreadsheet": table([], delimiter="|"),
    "all quoted": table([], delimiter="|", quoting=csv.QUOTE_ALL),
    "commas without a header": table([]),
    "semicolons without a header": table([], delimiter=";"),
    "a title and a header": table([["My clips"], [], ["File Name", "Speaker ID", "Transcript"]], delimiter=";"),
    "bars reordered, with a header": "audio_file|text|speaker_name\n" + listing("wavs/{0}.wav|{2}|{1}\n"),
    "JSON": json.dumps([{"audio": {"path": f"wavs/{n}.wav"}, "speaker": s, "text": t} for n, s, t in ROWS], indent=1),
}


@pytest.mark.parametrize("kind", SAME)
def test_files_as_people_save_them(folder, kind):
    assert rows(folder / "other.txt", SAME[kind]) == ROWS
    contents = [[e.content for e in read(*file)[0]] for file in ([folder / "other.txt"], [folder / "l", listing()])]
    assert contents[0] == contents[1]


def test_parquet(folder):
    import pyarrow.parquet

    records = [{"path": f"wavs/{name}.wav", "speaker": speaker, "sentence": text} for name, speaker, text in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "clips.parquet")
    assert rows(folder / "clips.parquet") == ROWS


@pytest.mark.parametrize("name", ["one.txt", "several.txt", "metadata.csv", "clips.csv", "clips.jsonl", "voices/"])
def test_the_examples_in_the_docs(folder, name):
    speakers = ["", ""] if name in ("one.txt", "metadata.csv") else ["p225", "374"]
    texts = ["Good morning.", f"It is {'nine' if name == 'metadata.csv' else 9} o'clock."]
    for file in (folder / name / line for line in EXAMPLES[name].split() if name.endswith("/")):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(
            (folder / "wavs/a.wav").read_bytes() if file.suffix == ".wav" else texts[file.stem == "b"].encode()
        )
    found = rows(folder / name, None if name.endswith("/") else EXAMPLES[name])
    assert sorted(found) == list(zip("ab", speakers, texts, strict=True))


@pytest.mark.parametrize("form", ["{0}|{2}\n", "{0}|{2}|{2}\n", "{0}|{2}|\n", "wavs/{0}.wav|{2}|{2}\n"])
def test_metadata_with_two_or_three_columns(folder, form):
    (folder / "metadata.csv").write_text(listing(form), encoding="utf-8")
    assert rows(folder) == [(name, "", text) for name, _, text in ROWS]


def test_a_name_is_one_speaker_however_its_accent_is_stored(folder):
    assert [row[1] for row in rows(folder / "l", "a|Zoë|hi\nb|Zoe\u0308|ho\n")] == ["Zoë", "Zoë"]


def test_quotes_in_ljspeech_are_text(folder):
    assert rows(folder / "l", 'a|"Go," he said|"Go," he said\nb|"Now"|"Now"\n') == [
        ("a", "", '"Go," he said'),
        ("b", "", '"Now"'),
    ]


def test_the_real_corpora(shared_data):
    examples, problems = read(shared_data("ljspeech-sample"))
    assert (len(examples), problems, examples[1].values["text"]) == (32, [], "in being comparatively modern.")
    assert rows(shared_data("digits") / "test.txt")[0] == ("0_george_0", "george", "zero")


def test_the_layout_setting_decides(folder):
    found = [rows(folder / "l", "a|1|one\n", layout=layout)[0][1:] for layout in ("plain", "speakers", "ljspeech")]
    assert found == [("", "1|one"), ("1", "one"), ("", "one")]


@pytest.mark.parametrize(("layout", "speaker"), [("plain", ""), ("speakers", "ann|")])
def test_a_bar_in_the_text_is_kept_or_refused(folder, layout, speaker):
    examples, problems = read(folder / "l", f"a|{speaker}one\nb|{speaker}this | that\nc|{speaker}two\n")
    assert [e.values["text"] for e in examples] == ["one", "two"]
    assert re.search(rf"l:2: .*task\.layout={layout}", problems[0])
    assert rows(folder / "l", layout=layout)[1][2] == "this | that"


def test_unknown_columns_are_listed_and_can_be_named(folder):
    with pytest.raises(UserError, match=r"(?s)datei, wer, satz.*task\.columns\.audio"):
        read(folder / "l.csv", table([["Datei", "Wer", "Satz"]]))
    assert rows(folder / "l.csv", columns={"audio": "Datei", "speaker": "Wer", "text": "Satz"}) == ROWS


def test_paths_are_relative_to_the_list_or_its_parent(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder / "filelists").mkdir()
    for above in ("../", ""):
        examples, _ = read(folder.relative_to(tmp_path) / "filelists" / "l", listing(above + "wavs/{}.wav|{}|{}\n"))
        assert [e.values["audio"] for e in examples] == [str(folder / "wavs" / f"{name}.wav") for name in "abcd"]


@pytest.mark.parametrize("elsewhere", ["..", "../working", "clips"])
@pytest.mark.parametrize("kind", ["gzip", "ids", "JSON"])
def test_a_missing_clip_is_not_taken_from_another_root(folder, monkeypatch, kind, elsewhere):
    (folder / elsewhere / "wavs").mkdir(parents=True)
    monkeypatch.chdir(folder / elsewhere if "working" in elsewhere else folder)
    shutil.copy(folder / "wavs/a.wav", folder / elsewhere)
    shutil.move(folder / "wavs/a.wav", folder / elsewhere / "wavs")
    examples, (problem,) = read(folder / "l", SAME[kind])
    assert len(examples) == 3 and f"there is no audio file {folder / 'wavs/a.wav'}" in problem


def test_a_fuller_copy_above_does_not_replace_the_clips_beside_the_list(folder):
    shutil.copytree(folder / "wavs", folder.parent / "wavs")
    for name in "abc":
        (folder / "wavs" / f"{name}.wav").unlink()
    examples, problems = read(folder / "l", listing())
    assert [e.values["audio"] for e in examples] == [str(folder / "wavs/d.wav")] and len(problems) == 3


def test_a_speaker_who_is_spelt_in_two_ways_is_named(folder, caplog):
    rows(folder / "l", "a|ann_lee|hi\nb|bob|ho\n", layout="speakers")
    assert "also spelt" not in caplog.text
    rows(folder / "l", "a|ann_lee|hi\nb|bob|ho\nc|Ann Lee|ha\n", layout="speakers")
    assert 'l:3: the speaker "Ann Lee" is also spelt "ann_lee"' in caplog.text


def test_folders_name_splits(folder):
    for name, clip in {"train.txt": "a", "dev.txt": "b", "test.txt": "c"}.items():
        (folder / name).write_text(f"wavs/{clip}.wav|hello\n")
    found = {Path(e.values["audio"]).stem: e.split for e in read(folder)[0]}
    assert found == {"a": "train", "b": "val", "c": "test"}


def test_a_folder_of_clips(folder):
    with pytest.raises(UserError, match=r"no metadata\.csv"):
        read(folder)
    (folder / "wavs/a.TXT").write_bytes("Zoë\r\nsings\r\n".encode("utf-16"))
    (folder / "wavs/b.lab").write_text("")
    (folder / "wavs/c.txt").write_bytes(b"%PDF")
    (folder / "wavs/._a.wav").write_bytes(b"from a Mac")
    (folder / "wavs/loop").symlink_to(folder)
    examples, problems = read(folder)
    assert [(e.values["speaker"], e.values["text"]) for e in examples] == [("", "Zoë sings")]
    for problem, pattern in zip(
        sorted(problems), ["b.lab:1: .*empty", "c.txt:1: .*PDF", "d.wav:1: .*no d.txt"], strict=True
    ):
        assert re.search(pattern, problem)


def test_kinds_of_audio_are_mixed_down_and_resampled(folder, capsys):
    def tone(rate):
        return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)

    kinds = {f"{depth}.wav": depth for depth in ("PCM_U8", "PCM_24", "PCM_32", "FLOAT")}
    kinds |= {"x.flac": None, "x.mp3": None, "x.ogg": None}
    for number, (name, depth) in enumerate(kinds.items()):
        rate = (16000, 44100)[number % 2]
        soundfile.write(folder / name, np.outer(tone(rate), [1.5, 0.5]), rate, depth)
    examples, problems = read(folder / "l", "".join(f"{name}|la\n" for name in kinds))
    assert (len(examples), problems) == (7, [])
    for example in examples:
        np.testing.assert_allclose(load_audio(example.values["audio"], 8000)[400:3600], tone(8000)[400:3600], atol=0.04)
    said = capsys.readouterr().err
    assert (said.count("mixed down"), said.count("resampled")) == (1, 1)


def test_every_bad_row_is_named_with_its_line(folder):
    clips = {"zero": np.zeros(900), "offset": np.full(900, 0.2), "short": say("a")[:80], "none": np.zeros(0)}
    for name, samples in (clips | {"nan": np.r_[say("a"), np.nan]}).items():
        soundfile.write(folder / f"{name}.wav", samples, 8000, "FLOAT")
    soundfile.write(folder / "long.flac", np.zeros(301 * 4000), 4000)
    soundfile.write(folder / "slow.wav", say("a"), 10)
    (folder / "page.wav").write_text("<html>")
    (folder / "cut.wav").write_bytes((folder / "wavs/a.wav").read_bytes()[:2000])
    bad = {
        "gone.wav|x|hi": "no audio file .*gone.wav",
        "wavs|x|hi": "no audio file",
        "page.wav|x|hi": "cannot be decoded",
        "cut.wav|x|hi": "cut short",
        "zero.wav|x|hi": "silent",
        "offset.wav|x|hi": "silent",
        "short.wav|x|hi": "too short",
        "none.wav|x|hi": "too short",
        "nan.wav|x|hi": "not finite",
        "long.flac|x|hi": "longer than 300 seconds",
        "slow.wav|x|hi": "at 10 Hz",
        "wavs/a.wav|x|": "text is empty",
        "wavs/a.wav|x|?!": "only punctuation",
        "wavs/a.wav|x|" + "a" * 20_001: "longer than 20,000",
        "wavs/a.wav||hi": "speaker is empty",
        "|x|hi": "names no audio",
        "wavs/a.wav": r"not path\|speaker\|text",
    }
    examples, problems = read(folder / "l", "\n".join(["wavs/a.wav|x|hi", *bad]))
    assert (len(examples), len(problems)) == (1, len(bad))
    for line, cause in enumerate(bad.values(), start=2):
        assert any(re.search(f"l:{line}: .*{cause}", problem) for problem in problems), cause


def test_content_is_the_sound_and_not_its_file(folder):
    soundfile.write(folder / "same.flac", soundfile.read(folder / "wavs/a.wav", dtype="int16")[0], 8000)
    first, same, other = read(folder / "l", "wavs/a.wav|hi\nsame.flac|hi\nwavs/b.wav|hi\n")[0]
    assert first.content == same.content != other.content
    shutil.copy(folder / "wavs/b.wav", folder / "wavs/a.wav")
    assert read(folder / "l")[0][0].content == other.content


def test_ready_codes(folder):
    np.save(folder / "c.npy", [[1, 2], [3, 4]])
    np.save(folder / "pickled.npy", np.array([{}]))
    forms = [[[1, 2], [3, 4]], "[[1, 2], [3, 4]]", "c.npy", "pickled.npy", "gone.npy", "one two"]
    examples, problems = read(folder / "l", json.dumps([{"text": "hi", "codes": c} for c in forms]), codes=True)
    assert [e.values["codes"] for e in examples] == [forms[0], forms[0], str(folder / "c.npy")]
    assert examples[0].content == examples[1].content == examples[2].content
    assert len(problems) == 3
    with pytest.raises(UserError, match="holds the audio"):
        read(folder / "l")


PIECES = [b"wavs/a.wav", b"a", b"|", b"|", b'"', b"\n", b",", b"\t", b"text", b"audio", b" ", b"{", b"\xff", b"\r"]


@given(st.binary(max_size=60) | st.lists(st.sampled_from(PIECES), max_size=30).map(b"".join))
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
def test_any_bytes_give_examples_or_a_user_error(folder, content):
    try:
        examples, _ = read(folder / "l", content)
    except UserError as error:
        assert str(folder / "l") in str(error)
    else:
        assert all(Path(example.values["audio"]).is_file() for example in examples)
