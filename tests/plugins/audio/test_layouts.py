"""Other projects' corpora. Each must give the sound, the text and the speaker that a plain list of its clips gives."""

import json
import struct

import numpy as np
import pyarrow.parquet
import pytest
import soundfile
from jobs.speech import say

import graftwork
from graftwork import Source, UserError
from graftwork.registry import get_registry
from graftwork_audio.corpus import CorpusSettings, read_corpus
from graftwork_audio.layouts import lists
from graftwork_audio.waves import load_audio

RATE = 8000
CLIPS = {"a": ("11", "Rain is due."), "b": ("11", '"Close it," she said.'), "c": ("23", "Who called?")}
SPLITS = {"a": "train", "b": "val", "c": "test"}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        soundfile.write(path, content, RATE)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def sound(name):
    return (say(name * 3) * 32767).astype(np.int16)


def lines(form):
    return "".join(f"{form.format(n=name, s=speaker, t=text)}\n" for name, (speaker, text) in CLIPS.items())


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(path, settings=None, **wanted):
    source = Source(path)
    examples = list(read_corpus(source, CorpusSettings(**settings or {}), **wanted))
    source.raise_problems()
    return examples


def contents(path, settings=None):
    """What the fingerprint covers, by clip."""
    return sorted(example.content for example in read(path, settings))


def splits(path):
    return {example.values["text"]: example.split for example in read(path)}


BY_SPLIT = {text: SPLITS[name] for name, (_, text) in CLIPS.items()}


@pytest.fixture
def clean(tmp_path):
    for name in CLIPS:
        write(tmp_path / "clean" / "wavs" / f"{name}.wav", sound(name))
    return contents(write(tmp_path / "clean" / "list", lines("wavs/{n}.wav|{s}|{t}")))


@pytest.fixture
def unnamed(clean):
    return [[digest, text, ""] for digest, text, _ in clean]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "corpus"


@pytest.fixture
def session(root):
    """All clips in one recording, after a pause; and the times of each."""
    parts = [np.zeros(RATE // 2, np.int16), *map(sound, CLIPS)]
    write(root / "session.flac", np.concatenate(parts))
    ends = np.cumsum([len(part) for part in parts]) / RATE
    return dict(zip(CLIPS, zip(ends[:-1].tolist(), ends[1:].tolist(), strict=True), strict=True))


@pytest.mark.parametrize("place", ["wav/{n}.wav", "audio_22k/{n}.flac", "wavs/{s}/{n}.wav", "../wavs/{n}.wav"])
def test_ids_are_found_in_a_folder_of_any_name(root, clean, place):
    listing = write(root / "lists" / "metadata.csv", lines("{n}|{s}|{t}"))
    for name, (speaker, _) in CLIPS.items():
        write(listing.parent / place.format(n=name, s=speaker), sound(name))
    assert contents(listing.parent) == clean
    if not place.startswith(".."):
        assert contents(root) == clean  # as an archive unpacks


def test_a_clip_is_not_taken_from_just_any_folder(root):
    write(root / "metadata.csv", "a|Hello.\n")
    for folder in ("wav16", "wav48"):
        write(root / folder / "a.wav", sound("a"))
    with pytest.raises(UserError, match=r"could be .*wav16.* or .*wav48"):
        read(root)
    (root / "wav16" / "a.wav").unlink()
    (root / "wavs").mkdir()
    with pytest.raises(UserError, match="no audio file"):
        read(root)


@pytest.mark.parametrize("size", [0, 0x3FFFFFFF, 1_500_000_000, 0x7FFFFFFF, 0xFFFFFFFF, 100_000_000])
def test_a_streamed_wav_is_read_to_its_end(root, size):
    whole = write(root / "whole.wav", sound("a"))
    content = bytearray(whole.read_bytes())
    content[4:8], content[40:44] = struct.pack("<I", min(size + 36, 0xFFFFFFFF)), struct.pack("<I", size)
    np.testing.assert_array_equal(load_audio(write(root / "streamed.wav", content), RATE), load_audio(whole, RATE))


def test_nemo_s_offsets_cut_the_recording(root, session, clean):
    rows = [
        {"audio_filepath": "session.flac", "offset": start, "duration": end - start, "text": text, "speaker": speaker}
        for (start, end), (speaker, text) in zip(session.values(), CLIPS.values(), strict=True)
    ]
    assert contents(write(root / "manifest.json", jsonl(rows))) == clean
    np.testing.assert_array_equal(load_audio(read(root / "manifest.json")[1].values["audio"], RATE), sound("b") / 32768)
    with pytest.raises(UserError, match=r"manifest\.json:1: .*session\.flac ends at .* in seconds"):
        read(write(root / "manifest.json", jsonl([rows[0] | {"offset": 500}])))
    with pytest.raises(UserError, match=r'manifest\.json:1: the start "soon" is not a time'):
        read(write(root / "manifest.json", jsonl([rows[0] | {"offset": "soon"}])))


def test_a_rounded_duration_cuts_nothing(root, clean):
    rows = [
        {"audio_filepath": f"clean/wavs/{n}.wav", "offset": 0, "duration": round(len(sound(n)) / RATE, 1)}
        | {"speaker": speaker, "text": text}
        for n, (speaker, text) in CLIPS.items()
    ]
    assert contents(write(root / "manifest.json", jsonl(rows))) == clean


def test_times_cut_a_shared_recording_but_not_clips_that_are_cut_already(root, session, clean, caplog):
    def table(audio):
        return "".join(f"{audio.format(n)}|{session[n][0]}|{session[n][1]}|{s}|{t}\n" for n, (s, t) in CLIPS.items())

    header = "path|start_time|end_time|speaker|text\n"
    assert contents(write(root / "long.csv", header + table("session.flac"))) == clean
    assert contents(write(root / "list", table("session.flac")), {"layout": "path,start,end,speaker,text"}) == clean
    with pytest.raises(UserError, match=r"task\.layout=path,start,end,speaker,text if"):
        read(root / "list")
    with pytest.raises(UserError, match=r"task\.columns\.end=NAME"):
        read(write(root / "open.csv", header.replace("end_time", "until") + table("session.flac")))
    assert "not used" not in caplog.text
    assert contents(write(root / "cut.csv", header + table("clean/wavs/{}.wav"))) == clean
    assert "not used: start_time, end_time" in caplog.text


def test_one_sound_with_several_texts_is_pointed_out(root, session, caplog):
    read(write(root / "clips.csv", "path|from_ms|text\n" + lines("session.flac|{s}|{t}")))
    assert "clips.csv:3: an earlier row has the same sound with another text (such rows: 2)" in caplog.text


def test_a_kaldi_recipe_with_segments_and_splits(root, session, clean):
    for name, folder in zip(CLIPS, ("train", "dev", "test"), strict=True):
        data = root / "data" / folder
        write(data / "wav.scp", "talk session.flac\n")
        write(data / "text", f"{name}\t{CLIPS[name][1]}\n")
        write(data / "segments", f"{name} talk {session[name][0]} {-1 if name == 'c' else session[name][1]}\n")
        write(data / "utt2spk", f"{name} {CLIPS[name][0]}\n")
    for file in list((root / "data" / "train").iterdir()):
        write(root / "data" / "train_sp" / file.name, file.read_text())
    assert contents(root / "data") == clean
    assert splits(root / "data") == BY_SPLIT
    assert len(read(root / "data" / "train" / "wav.scp")) == 1


def test_kaldi_s_unknown_speakers_and_its_bad_rows(root, unnamed):
    write(root / "wav.scp", lines("{n} clean/wavs/{n}.wav"))
    write(root / "text", lines("{n} {t}"))
    write(root / "utt2spk", lines("{n} {n}"))
    assert contents(root) == unnamed
    write(root / "wav.scp", "a sox a.sph -t wav - |\nc clean/wavs/c.wav\nc clean/wavs/a.wav\n")
    with pytest.raises(UserError) as refusal:
        read(root)
    for cause in ("text:1: wav.scp gives a command", "text:2: b is not in wav.scp", "wav.scp:3: c is also at"):
        assert cause in str(refusal.value)


@pytest.mark.parametrize("outer", ["", "LibriTTS"])
def test_libritts_names_splits_then_speakers(root, clean, outer):
    for (name, (speaker, text)), part in zip(
        CLIPS.items(), ("train-clean-360", "dev-other", "test-clean"), strict=True
    ):
        clip = write(root / outer / part / speaker / "77" / f"{name}.wav", sound(name))
        write(clip.with_suffix(".normalized.txt"), text)
    assert contents(root) == clean
    assert splits(root) == BY_SPLIT


def test_a_speaker_may_be_named_like_a_split(root):
    for name, speaker in zip("ab", ("dev_patel", "test_voice"), strict=True):
        write(write(root / speaker / f"{name}.wav", sound(name)).with_suffix(".txt"), "Hello.")
    assert [(e.values["speaker"], e.split) for e in read(root)] == [("dev_patel", None), ("test_voice", None)]


def test_one_speaker_above_many_folders_is_pointed_out(root, caplog):
    for name, (speaker, text) in CLIPS.items():
        write(write(root / "all" / speaker / f"{name}.wav", sound(name)).with_suffix(".txt"), text)
    assert {example.values["speaker"] for example in read(root)} == {"all"}
    assert "If its subfolders (11, 23) are the speakers" in caplog.text


def test_librispeech(root, clean):
    for number, (name, (speaker, text)) in enumerate(CLIPS.items()):
        clip = write(root / "train-clean-100" / speaker / "5" / f"{speaker}-5-000{number}.flac", sound(name))
        with (clip.parent / f"{speaker}-5.trans.txt").open("a") as file:
            file.write(f"{clip.stem} {text}\n")
    assert contents(root) == clean


@pytest.mark.parametrize(
    ("tree", "ends"), [("wav48", [".wav"]), ("wav48_silence_trimmed", ["_mic1.flac", "_mic2.flac"])]
)
def test_vctk(root, clean, caplog, tree, ends):
    for name, (speaker, text) in CLIPS.items():
        write(root / "txt" / speaker / f"{name}.txt", f"{text}\n")
        for number, end in enumerate(ends, start=1):
            write(root / tree / speaker / f"{name}{end}", sound(name) // number)
    assert contents(root) == clean
    assert caplog.text.count("_mic2 clips are unused") == len(ends) - 1
    (root / "txt" / "23" / "c.txt").unlink()
    with pytest.raises(UserError, match=r"23/c.*:1: there is no .* in the folder of transcripts"):
        read(root)


def common_voice(folder, clips_by_list):
    for name in CLIPS:
        write(folder / "clips" / f"{name}.flac", sound(name))
    header = "client_id\tpath\tsentence_id\tsentence\tup_votes\tage\tlocale\tsegment\n"
    for file, names in clips_by_list.items():
        rows = (f"{CLIPS[name][0]}\t{name}.flac\tf0{name}\t{CLIPS[name][1]}\t2\t\ten\t\n" for name in names)
        write(folder / f"{file}.tsv", header + "".join(rows))


def test_common_voice_s_unseen_speakers_do_not_stop_a_run(root, clean, unnamed, caplog):
    common_voice(root / "en", {"train": "a", "dev": "b", "test": "c", "validated": "abc", "invalidated": "a"})
    assert contents(root) == unnamed
    assert splits(root / "en") == BY_SPLIT
    assert "so speakers are ignored" in caplog.text and "unused lists: invalidated.tsv, validated.tsv" in caplog.text
    common_voice(root / "en", {"train": "ac", "dev": "b", "test": ""})
    assert contents(root / "en") == clean
    common_voice(root / "en", {"train": "", "dev": ""})
    assert contents(root / "en") == clean


def test_speakers_can_be_ignored_in_any_layout(root, unnamed):
    ignoring = {"ignore_speakers": True}
    assert (
        contents(write(root / "list", lines("clean/wavs/{n}.wav|{s}|{t}").replace("|23|", "||")), ignoring) == unnamed
    )
    table = "audio|speaker|speaker_id|text\n" + lines("clean/wavs/{n}.wav|{s}||{t}")
    assert contents(write(root / "table", table), ignoring) == unnamed


def test_audio_inside_a_hugging_face_data_set(root, tmp_path, clean, caplog):
    for (name, (speaker, text)), split in zip(CLIPS.items(), ("train", "validation", "test"), strict=True):
        audio = {"bytes": (tmp_path / "clean" / "wavs" / f"{name}.wav").read_bytes(), "path": "gone.mp3"}
        row = {
            "audio": audio,
            "path": "/gone.mp3",
            "text_normalized": text,
            "text_original": "x",
            "speaker_id": speaker,
        }
        shard = write(root / "data" / f"{split}-00000-of-00001.parquet", b"")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), shard)
    assert contents(root) == contents(root / "data" / "*.parquet") == clean
    assert splits(root) == BY_SPLIT
    assert "not used: path, text_original" in caplog.text
    np.testing.assert_array_equal(load_audio(read(shard)[0].values["audio"], RATE), sound("c") / 32768)

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"audio": b"<html>", "text": "Hi."}]), shard)
    with pytest.raises(UserError, match=r"parquet:1: the audio in this row cannot be decoded"):
        read(shard)


def test_an_audio_folder_with_metadata_for_each_split(root, clean):
    for name, (speaker, text) in CLIPS.items():
        write(root / "data" / SPLITS[name] / f"{name}.wav", sound(name))
        row = {"file_name": f"{name}.wav", "transcription": text, "speaker": speaker}
        write(root / "data" / SPLITS[name] / "metadata.jsonl", jsonl([row]))
    assert contents(root) == clean
    assert splits(root) == BY_SPLIT


@pytest.mark.parametrize(
    ("name", "header", "form"),
    [
        ("all.jsonl", "", '{{"audio": "{path}", "text": "{text}", "split": "{split}"}}'),
        ("metadata.csv", "Path;Split;Text\n", "{path};{split};{text}"),
        ("train.tsv", "path\ttext\tsplit\n", "{path}\t{text}\t{split}-clean"),
        ("metadata.txt", "", "{path}|{split}|{text}"),
        ("train.txt", "", "{path}|ann|{text}|{split}"),
    ],
)
def test_a_column_of_splits_is_honoured(root, clean, monkeypatch, name, header, form):
    monkeypatch.setattr(lists, "_SAMPLE", 2)  # the columns of a long list are guessed from its first rows
    given = {"Who is it?": "test", "It is me.": "Test", "Come in.": "dev", "Sit down.": "train"}
    rows = (form.format(path="clean/wavs/a.wav", text=text, split=split) for text, split in given.items())
    file = write(root / name, header + "\n".join(rows))
    expected = dict(zip(given, ["test", "test", "val", "train"], strict=True))
    assert splits(file if name == "all.jsonl" else root) == expected
    write(file, file.read_text().replace("dev", "holdout"))
    with pytest.raises(UserError, match=r'the split "holdout.*" is unknown'):
        read(file)


def test_a_split_column_of_other_values_is_unused(root, clean, caplog):
    assert splits(write(root / "a.csv", "audio,text,split\nclean/wavs/a.wav,Hello.,left\n")) == {"Hello.": None}
    assert "not used: split" in caplog.text


def test_each_list_of_a_folder_has_its_own_root(root, clean):
    for name, (_, text) in CLIPS.items():
        write(root / f"{SPLITS[name]}_audio" / f"{name}.wav", sound(name))
        write(root / f"{SPLITS[name]}.txt", f"{name}|{text}\n")
    assert splits(root) == BY_SPLIT


def test_a_kaldi_folder_has_one_root(root, clean):
    write(root / "data/train/wav.scp", lines("{n} wavs/{n}.wav"))
    write(root / "data/train/text", lines("{n} {t}"))
    for name, folder in zip(CLIPS, (root, root / "data", root / "data"), strict=True):
        write(folder / "wavs" / f"{name}.wav", sound(name))
    with pytest.raises(UserError, match=r"text:1: there is no audio file .*data/wavs/a\.wav"):
        read(root / "data/train")


def following_links(path):
    source = Source(path, follow_links=True)
    found = sorted(example.content for example in read_corpus(source, CorpusSettings()))
    source.raise_problems()
    return found


def test_a_folder_of_clips_is_read_once_and_not_left(root, tmp_path, clean, caplog):
    for name, (speaker, text) in CLIPS.items():
        top = tmp_path / "elsewhere" if speaker == "23" else root
        write(write(top / speaker / f"{name}.wav", sound(name)).with_suffix(".txt"), text)
    (root / "23").symlink_to(tmp_path / "elsewhere" / "23")
    (root / "00").symlink_to("11")
    (root / "11" / "again.wav").symlink_to("a.wav")
    assert contents(root) == [content for content in clean if content[2] == "11"]
    assert f"Skipped {root / '23'}: a link that leads out" in caplog.text
    assert following_links(root) == clean


def test_clips_may_share_a_transcript_through_a_link(root):
    write(write(root / "a.wav", sound("a")).with_suffix(".txt"), "Hello.")
    write(root / "b.wav", sound("b")).with_suffix(".txt").symlink_to("a.txt")
    assert [example.values["text"] for example in read(root)] == ["Hello."] * 2


@pytest.mark.parametrize(("name", "form"), [("metadata.csv", "{n}|{t}"), ("text", "{n} {t}")])
def test_a_list_s_paths_are_followed_but_a_link_to_a_list_is_not(root, tmp_path, unnamed, caplog, name, form):
    write(root / "wav.scp", lines("{n} wavs/{n}.wav"))
    (root / "wavs").symlink_to(tmp_path / "clean" / "wavs")
    write(root / name, lines(form))
    assert contents(root) == unnamed and "Skipped" not in caplog.text
    (root / name).symlink_to((root / name).rename(tmp_path / name))
    with pytest.raises(UserError, match=r"no metadata\.csv"):
        read(root)
    assert f"Skipped {root / name}" in caplog.text and following_links(root) == unnamed


def test_fish_speech_s_codes_beside_each_transcript(root, clean, caplog):
    for number, (name, (speaker, text)) in enumerate(CLIPS.items()):
        write(root / speaker / f"{name}.lab", text)
        np.save(root / speaker / f"{name}.npy", [[number, 1], [2, 3]])
    without_audio = read(root, codes=True)
    assert [(np.load(e.values["codes"])[0, 0], e.values["speaker"], e.values["text"]) for e in without_audio] == [
        (number, *clip) for number, clip in enumerate(CLIPS.values())
    ]
    for name, (speaker, _) in CLIPS.items():
        write(root / speaker / f"{name}.wav", sound(name))
    assert read(root, codes=True, prefer_codes=True) == without_audio
    assert sorted(e.content for e in read(root, codes=True)) == clean
    assert ".npy files beside the audio are unused" in caplog.text

    (root / "23" / "c.npy").unlink()
    with pytest.raises(UserError, match=r"c\.wav:1: .*no c\.npy"):
        read(root, codes=True, prefer_codes=True)
    np.save(root / "11" / "a.npy", np.zeros((80, 9)))  # a mel
    assert sorted(e.content for e in read(root, codes=True, prefer_codes=True)) == clean


@pytest.mark.parametrize("rank", ["", "_0"])
def test_inworld_s_vectorized_data(root, clean, rank):
    rows = [{"wav_path": f"clean/wavs/{n}.wav", "transcript": t, "speaker_id": s} for n, (s, t) in CLIPS.items()]
    rows[0]["voice_description"] = "A low voice"
    for split, own, codes, starts in (("train", rows[:2], [5, 6, 65535, 8, 9], [0, 3]), ("val", rows[2:], [1, 2], [0])):
        write(root / f"{split}_samples{rank}.jsonl", jsonl(own))
        write(root / f"{split}_codes{rank}.npy", struct.pack(f"<{len(codes)}i", *codes))
        np.save(root / f"{split}_codes_index{rank}.npy", starts)
    found = [(e.split, e.values["codes"], e.values["speaker"]) for e in read(root, codes=True)]
    assert found == [("train", [5, 6, 65535], "11"), ("train", [8, 9], "11"), ("val", [1, 2], "23")]
    described = read(root / f"train_samples{rank}.jsonl", codes=True, prefer_codes=True, descriptions=True)
    assert [(e.values["codes"], e.values["speaker"], e.values["voice_description"]) for e in described] == [
        ([5, 6, 65535], "", "A low voice"),
        ([8, 9], "", ""),
    ]
    assert contents(root) == clean  # for a task that takes no codes

    write(root / f"train_samples{rank}.jsonl", jsonl(rows[1:2]))
    with pytest.raises(UserError, match="2 starts do not fit the 1 lines"):
        read(root, codes=True)


def test_an_unknown_folder_s_lists_are_named(root):
    write(root / "prompts.list", "a|Hello.\n")
    with pytest.raises(UserError, match=r"it holds prompts\.list"):
        read(root)


PLUGIN = """
import graftwork
from graftwork_audio.layouts import Layout, Row

@graftwork.hookimpl
def graftwork_speech_layouts():
    return [graftwork.Component("festival", "Festival's prompts", "festival:Prompts")]

class Prompts(Layout):
    def recognises(self, path):
        return path.name == "txt.done.data"

    def rows(self, path):
        for place, line in self.source.lines(path):
            name, text = line.strip("( )").split(maxsplit=1)
            yield Row(place, path.parent, name, text[1:-1])
"""


def test_a_plugin_brings_a_layout(cli, tmp_path, clean, request):
    prompts = write(tmp_path / "clean" / "txt.done.data", lines('( {n} "{t}" )'))
    plugin = write(tmp_path / "festival.py", PLUGIN)
    request.addfinalizer(get_registry.cache_clear)  # other tests must not get the layout
    result = cli("check", "matcha", "--data-only", "--json", "--plugin", plugin, "--data", prompts)
    assert result.code == 0, result.err
    found = json.loads(result.out)
    expected = graftwork.check("matcha", write(tmp_path / "clean" / "list", lines("{n}|{t}")), data_only=True)
    assert found["fingerprint"] == expected["fingerprint"]
