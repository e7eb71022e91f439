"""Subtitles and transcripts as their tools write them."""

import pytest

from graftwork_audio.cutting.labels import without_labels
from graftwork_audio.cutting.subtitles import read_cues


def cues_of(tmp_path, *texts):
    """One a second, without gaps."""
    blocks = [f"{n + 1}\n00:00:{n:02},000 --> 00:00:{n + 1:02},000\n{text}\n\n" for n, text in enumerate(texts)]
    (tmp_path / "a.srt").write_text("".join(blocks), encoding="utf-8")
    return read_cues(tmp_path / "a.srt")


@pytest.mark.parametrize(
    ("texts", "said"),
    [
        (["(laughs) Yes. (sighs)"], ["Yes."]),
        (["<ruby>駅<rp>(</rp><rt>えき</rt><rp>)</rp></ruby>まで"], ["駅まで"]),
        (["<u>We</u> go", "We <u>go</u>", "home"], ["We go", "home"]),
        (["We", "We go", "We go\nhome", "home\nnow"], ["We go", "home", "now"]),
        (["left --> right"], ["left --> right"]),
        (["Listen: it is late.", "He said: no.", "Good."], ["Listen: it is late.", "He said: no.", "Good."]),
    ],
)
def test_only_what_is_said_is_kept_and_only_once(tmp_path, texts, said):
    assert [cue.text for cue in cues_of(tmp_path, *texts)] == said


@pytest.mark.parametrize("label", ["[SPEAKER_0{}]: ", "(speaker {}) ", "Guest Number{}: ", ">> HOST{}: "])
def test_labels_name_the_speakers(tmp_path, label):
    cues = cues_of(tmp_path, label.format(0) + "One.", label.format(1) + "Two.", label.format(0) + "Three", "four.")
    assert [cue.text for cue in cues] == ["One.", "Two.", "Three", "four."]
    assert cues[0].speaker == cues[2].speaker == cues[3].speaker != cues[1].speaker


@pytest.mark.parametrize("text", ["-Ready?\n-No.", "Ready?\n>> No.", "Ready? >> No.", "ANN: Ready?\nBOB: No."])
def test_dialogues_are_noticed(tmp_path, text):
    assert [cue.is_dialogue for cue in cues_of(tmp_path, text, "It is\n-5 degrees.")] == [True, False]


def test_odd_cues_cost_only_themselves(tmp_path, caplog):
    empty, backwards = "1\n0:01,0 --> 0:02,0\n", "2\n0:04,0 --> 0:03,0\nBack\n\n"
    (tmp_path / "a.srt").write_text(empty + backwards + "3\n0:05,0 --> 0:06,0\nGood")
    assert [cue.text for cue in read_cues(tmp_path / "a.srt")] == ["Good"]
    assert "a.srt:4: this cue ends before it starts" in caplog.text


def test_an_interview_loses_its_labels():
    assert without_labels("HOST: Welcome.\n\nAnn Lee:\nThanks.\n\nAnn Lee: Note: yes.").split() == [
        *("Welcome.", "Thanks.", "Note:", "yes.")
    ]
