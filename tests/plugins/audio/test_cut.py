"""`graftwork cut` on speech by espeak-ng. The detector is real; a stand-in for Whisper knows each sentence's sound."""

import json
import shutil
import subprocess
import tracemalloc

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from graftwork import Source, UserError
from graftwork_audio.corpus import CorpusSettings, read_corpus
from graftwork_audio.cutting import listening
from graftwork_audio.cutting.clips import Clip
from graftwork_audio.cutting.pauses import find_speech, group
from graftwork_audio.cutting.recording import Recording, Span
from graftwork_audio.cutting.subtitles import Cue, clips_of_cues, read_cues
from graftwork_audio.cutting.transcript import Transcript

RATE, PAUSE = 22050, 1.3
SENTENCES = [
    "Good morning, friends.",
    "The little boat sailed over the lake in 1984.",
    "Nobody knew where the keys were.",
]


@pytest.fixture(scope="module")
def spoken(tmp_path_factory):
    """The recording's samples, and where each sentence lies. The second is said more softly."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs the program espeak-ng")
    file, parts, spans = tmp_path_factory.mktemp("spoken") / "one.wav", [np.zeros(RATE)], []
    for sentence, gain in zip(SENTENCES, (0.8, 0.25, 0.8), strict=True):
        subprocess.run(["espeak-ng", "-z", "-w", file, sentence.replace(",", "")], check=True)
        samples, start = np.trim_zeros(soundfile.read(file)[0]), sum(map(len, parts)) / RATE
        spans.append(Span(start, start + len(samples) / RATE))
        parts += [gain * samples, np.zeros(round(PAUSE * RATE))]
    sound = np.concatenate(parts)
    return sound + np.random.default_rng(0).normal(0, 1e-3, len(sound)), spans


@pytest.fixture
def folder(spoken, tmp_path):
    (folder := tmp_path / "my talks, [1] 100%").mkdir()
    soundfile.write(folder / "tälk.wav", spoken[0], RATE)
    return folder


@pytest.fixture
def whisper(spoken, monkeypatch):
    class ByLength:
        heard = [
            "good morning friend",
            "The little boat sailed over the lake in nineteen eighty-four",
            SENTENCES[2],
        ]
        scores, waves, stop_after = [-0.1] * 3, 0, None

        def __init__(self, name, device):
            pass

        def detect(self, waves, rate):
            return "en"

        def scored(self, waves, rate, language):
            if ByLength.waves == self.stop_after:
                raise KeyboardInterrupt
            ByLength.waves += len(waves)
            lengths = np.array([span.seconds + 0.2 for span in spoken[1]])
            nearest = [np.abs(lengths - len(wave) / rate).argmin() for wave in waves]
            return [(self.heard[each], self.scores[each]) for each in nearest]

    monkeypatch.setattr(listening, "Transcriber", ByLength)
    return ByLength


@pytest.fixture
def cut(cli, folder, whisper):
    return lambda *options: cli("cut", folder, "--out", folder.parent / "corpus", "--device", "cpu", *options)


def rows(folder, name="metadata"):
    return [json.loads(line) for line in (folder.parent / "corpus" / f"{name}.jsonl").read_text("utf-8").splitlines()]


def texts(folder):
    return [row["text"] for row in rows(folder)]


def write_subtitles(path, spans, shift=0.0):
    def time(seconds):
        return f"00:00:{seconds + shift:06.3f}".replace(".", ",")

    cues = zip(spans, SENTENCES, strict=True)
    path.write_text("".join(f"{n}\n{time(a)} --> {time(b)}\n{text}\n\n" for n, ((a, b), text) in enumerate(cues)))


def test_a_transcript_becomes_a_corpus_that_training_reads(cut, folder, spoken, capsys):
    (folder / "tälk.txt").write_text(f"Chapter One\n\n{' '.join(SENTENCES)}\nThe end of our story.", encoding="utf-16")
    before, threads = {file: file.read_bytes() for file in folder.iterdir()}, torch.get_num_threads()
    assert cut("--speaker", "Zoë").code == 0

    source = Source(folder.parent / "corpus")
    examples = list(read_corpus(source, CorpusSettings()))
    assert [(e.values["text"], e.values["speaker"]) for e in examples] == [(text, "Zoë") for text in SENTENCES]
    assert not source.problems and "Warning" not in capsys.readouterr().err
    for row, span in zip(rows(folder), spoken[1], strict=True):
        start, seconds = int(row["audio"][-12:-4]) / 1000, soundfile.info(source.path / row["audio"]).duration
        assert -0.05 < span.start - start < 0.25 and -0.05 < start + seconds - span.end < 0.35
    levels = [20 * np.log10(soundfile.read(e.values["audio"])[0].std()) for e in examples]
    assert levels == pytest.approx([-23] * 3, abs=1.5)
    assert [row["text"] for row in rows(folder, "left_out")] == ["Chapter One", "The end of our story."]
    assert before == {file: file.read_bytes() for file in folder.iterdir()} and torch.get_num_threads() == threads


def test_without_a_text_whisper_writes_it_and_doubtful_clips_are_listed(cut, folder, whisper, spoken):
    whisper.heard, whisper.scores = ["[Music]", *SENTENCES[1:]], [-0.1, -1.5, -0.1]
    assert "no words (1), unclear (1)" in cut().err
    assert texts(folder) == SENTENCES[2:]
    assert [row["start"] for row in rows(folder, "left_out")] == pytest.approx(
        [s.start for s in spoken[1][:2]], abs=0.1
    )


def test_subtitles_need_no_model_unless_their_times_are_wrong(cut, folder, whisper, spoken):
    write_subtitles(folder / "tälk.en.srt", spoken[1], 0.15)
    assert cut().code == 0 and texts(folder) == SENTENCES and whisper.waves == 0
    write_subtitles(folder / "tälk.en.srt", spoken[1], 2.0)
    result = cut()
    assert result.code == 2 and "do not fit the pauses" in result.err and texts(folder) == SENTENCES
    assert cut("--transcriber", "any").code == 0 and texts(folder) == SENTENCES and whisper.waves == 3


def test_an_interrupted_cut_goes_on_and_hears_nothing_twice(cut, folder, whisper, monkeypatch):
    monkeypatch.setattr(listening, "_BATCH", 2)
    whisper.stop_after = 2
    assert cut().code == 130
    whisper.stop_after = None
    assert cut().code == 0 and texts(folder) == whisper.heard
    assert "cut already" in cut().err
    (folder / "script.txt").write_text(" ".join(SENTENCES[1:]))
    assert cut().code == 0
    assert texts(folder) == SENTENCES[1:] and whisper.waves == 3
    assert {f"wavs/{file.name}" for file in folder.parent.glob("corpus/wavs/*")} == {
        row["audio"] for row in rows(folder)
    }


def test_subfolders_name_speakers_and_a_bad_recording_stops_no_other(cut, folder, spoken):
    (folder / "ann").mkdir()
    with av.open(folder / "ann" / "memo.m4a", "w") as container:
        stream = container.add_stream("aac", 48000, layout="stereo", options={"aac_coder": "fast"})
        channels = np.tile(soxr.resample(spoken[0], RATE, 48000).astype(np.float32), (2, 1))
        frame = av.AudioFrame.from_ndarray(channels, "fltp", "stereo")
        frame.rate = 48000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    (folder / "broken.mp3").write_bytes(b"no sound" * 99)
    shutil.copy(folder / "tälk.wav", folder / "z.wav")
    result = cut()
    assert result.code == 0 and result.err.count("cannot be decoded") == 1 and "z.wav is a copy" in result.err
    assert [row["speaker"] for row in rows(folder)] == ["ann"] * 3 + ["speaker"] * 3
    info = soundfile.info(folder.parent / "corpus" / rows(folder)[0]["audio"])
    assert (info.samplerate, info.channels) == (48000, 1)
    assert "broken.mp3" in rows(folder, "left_out")[0]["recording"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tälk.wav", np.zeros(RATE), "it is silent"),
        ("tälk.wav", np.random.default_rng(0).normal(0, 0.1, RATE), "no speech was found"),
        ("tälk.wav", b"RIFF and no more", "cannot be decoded"),
        ("tälk.wav", b"", "the file is empty"),
        ("tälk.txt", b"Preheat the oven. Whisk three eggs with sugar, then fold in the flour.", "it is not what"),
        ("tälk.txt", b" \n", "it has no words"),
        ("tälk.srt", b"Only words.", "it has no subtitles"),
        ("tälk.srt", b"1\n00:00:05,000 --> soon\nBack", "tälk.srt:2: these are not a start and an end"),
        ("../corpus", b"mine", "this is a file"),
    ],
)
def test_bad_input_gets_one_message(cut, folder, name, content, message):
    if isinstance(content, bytes):
        (folder / name).write_bytes(content)
    else:
        soundfile.write(folder / name, content, RATE)
    result = cut()
    assert result.code == 2 and result.err.count("Error:") == result.err.count(message) == 1
    assert not (folder.parent / "corpus" / "metadata.jsonl").exists()


def test_a_state_of_a_newer_format_is_refused(cut, folder):
    cut()
    (state,) = (folder.parent / "corpus" / ".cut").glob("*.json")
    state.write_text(state.read_text().replace('"format": 1', '"format": 2'))
    assert "a newer graftwork-audio" in cut().err


@pytest.mark.parametrize("seconds", [45, 301])
def test_training_on_a_long_recording_points_to_cut(tmp_path, capsys, seconds):
    soundfile.write(tmp_path / "a.wav", np.resize([0.1, -0.1], 4000 * seconds), 4000)
    for data in (tmp_path, tmp_path / "a.wav"):
        with pytest.raises(UserError, match="graftwork cut"):
            list(read_corpus(Source(data), CorpusSettings()))
    (tmp_path / "a.txt").write_text("Many words.")
    list(read_corpus(source := Source(tmp_path), CorpusSettings()))
    assert "graftwork cut" in capsys.readouterr().err + str(source.problems)


def test_parts_are_the_files_own_samples_and_memory_does_not_grow(tmp_path):
    sound = np.random.default_rng(0).uniform(-1, 1, 8000 * 300).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", sound, 8000, "FLOAT")
    spans = [Span(0, 0.5), Span(0.5, 20), Span(290, 301)]
    tracemalloc.start()
    parts = list(Recording(tmp_path / "a.wav").parts(spans))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sound.nbytes / 3
    for part, (start, end) in zip(parts, spans, strict=True):
        np.testing.assert_array_equal(part, sound[round(start * 8000) : round(end * 8000)])


def test_speech_is_found_across_the_minutes_and_at_a_low_level(spoken, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.concatenate([np.zeros(57 * RATE), spoken[0] / 200]), RATE, "FLOAT")
    runs = find_speech(Recording(tmp_path / "a.wav"), 12).runs
    found = [(runs[own[0]].start - 57, runs[own[-1]].end - 57) for own in group(runs, 12)]
    np.testing.assert_allclose(found, spoken[1], atol=0.2)


@given(st.lists(st.tuples(st.floats(0.1, 5), st.floats(0.03, 2)), max_size=30))
def test_groups_take_every_run_once_and_are_short(lengths):
    runs = [Span(start, end) for start, end in np.cumsum([0, *np.ravel(lengths)])[:-1].reshape(-1, 2)]
    groups = group(runs, 8)
    assert [number for own in groups for number in own] == list(range(len(runs)))
    assert all(runs[own[-1]].end - runs[own[0]].start <= 8 for own in groups)
    assert all(runs[n + 1].start - runs[n].end < 1 for own in groups for n in own[:-1])


def matched(text, *heard, language="en"):
    clips = [Clip(Span(0, 1), heard=each) for each in heard]
    Transcript(text, language).match(clips)
    return [clip.doubt.partition(":")[0] or clip.text for clip in clips]


def test_clips_get_the_transcripts_own_words():
    text = (
        'He came home late and "Where were you?" was all she said.\nPART TWO, the return\nThey left at dawn — for good.'
    )
    # The first loses its last word, and the third runs over a heading.
    assert matched(text, "he came home late", "where were you was all", "she said they left at dawn", "for good") == [
        "He came home late and",
        '"Where were you?" was all',
        "she said. They left at dawn —",
        "for good.",
    ]


def test_retakes_asides_and_changed_words():
    first, second = (
        "The river was higher than anyone could remember.",
        "We carried the chairs and the old clock upstairs.",
    )
    aside, changed = "Sorry, let me find my glasses.", "we carried the chairs upstairs"
    heard = matched(f"{first} {second}", first, aside, first, changed, second)
    assert heard == [first, "not in the transcript", first, "differs from the transcript", second]


def test_a_passage_is_found_far_into_a_book():
    random = np.random.default_rng(0)
    book = " ".join("".join(random.choice(list("aeioukstrnml"), 5)) for _ in range(4000))
    assert matched(f"{book}. {SENTENCES[2]} {book}", SENTENCES[2].replace("ee", "i").lower()) == SENTENCES[2:]


@pytest.mark.parametrize(
    ("language", "parts", "heard"),
    [
        (
            "de",
            ["Es waren einundzwanzig Grad,", "„Grüße“ aus der Straße."],
            ["es waren 21 Grad", "Gruesse aus der Strasse"],
        ),
        ("ru", ["Мы пришли домой поздно,", "и всё уже спало."], ["мы пришли домой позно", "И все уже спала"]),
        ("zh", ["今天天气很好，", "“我们去公园散步。”"], ["今天天氣很好", "我們去公園散步"]),
        ("hi", ["आज मौसम अच्छा है।", "हम बाहर जाएंगे।"], ["आज मोसम अच्छा है", "हम बाहर जायेंगे"]),
    ],
)
def test_other_languages_and_scripts(language, parts, heard):
    assert matched(("" if language == "zh" else " ").join(parts), *heard, language=language) == parts


@given(st.text("ab c.,\n“—7好[", max_size=40), st.lists(st.text("ab c7好", max_size=12), max_size=3))
def test_any_text_is_matched_with_its_own_characters(text, heard):
    clips, transcript = [Clip(Span(0, 1), heard=each) for each in heard], Transcript(text, "en")
    list(transcript.unsaid(transcript.match(clips)))
    assert all(clip.doubt or (clip.text and set(clip.text) <= set(text + " ")) for clip in clips)


def test_webvtt_as_meeting_tools_and_video_sites_write_it(tmp_path):
    (tmp_path / "a.vtt").write_text(
        "WEBVTT\nKind: captions\n\nNOTE not said\n\n3f2a/17-0\n00:01.000 --> 00:02.500 align:start\n"
        "<v Ann Lee>Fish &amp; <i>chips</i>\n[laughs] please</v>\n\n00:03.000 --> 00:04.000\n♪ [Music] ♪\n\n"
        "00:05.000 --> 00:06.000\n \nso<00:00:05.500><c> we</c>\n\n00:06.000 --> 00:06.010\nso we\n \n\n"
        "00:06.010 --> 01:00:07.000\nso we\nbegan\n",
        encoding="utf-8",
    )
    assert [(*cue.span, cue.text, cue.speaker) for cue in read_cues(tmp_path / "a.vtt")] == [
        (1, 2.5, "Fish & chips please", "Ann Lee"),
        (5, 6, "so we", ""),
        (6.01, 3607, "began", ""),
    ]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(["", "1", "0:01,5 --> 0:03,0", "0:02 --> 0:09", "-->", "<b>Hi", "- No"]), max_size=8))
def test_any_subtitles_give_clips_or_a_message(tmp_path, lines):
    (tmp_path / "a.srt").write_text("\n".join(lines))
    try:
        cues = read_cues(tmp_path / "a.srt")
    except UserError as error:
        assert "a.srt" in str(error)
    else:
        clips = clips_of_cues(cues, [Span(1.5, 3), Span(4, 8)], 12)
        assert " ".join(clip.text for clip in clips).split() == " ".join(cue.text for cue in cues).split()


def test_cues_are_cut_only_where_there_is_a_pause():
    runs = [Span(1, 5), Span(6.5, 9), Span(11, 12), Span(14, 16)]
    cues = [(0.9, 3, "One"), (3, 5.8, "two."), (6.6, 9, "Three."), (14, 16, "Yes. - No."), (20, 21, "Credits")]
    clips = clips_of_cues([Cue(Span(a, b), text, "", "-" in text) for a, b, text in cues], runs, 12)
    assert [(*clip.span, clip.doubt.partition(":")[0] or clip.text) for clip in clips] == [
        (1, 5, "One two."),
        (6.5, 9, "Three."),
        (11, 12, "no subtitle"),
        (14, 16, "several speakers"),
        (20, 21, "no speech"),
    ]
