"""Front ends, speakers, and what is asked for at synthesis."""

import shutil
import sys

import pytest

from graftwork import Assets, Example, Record, UserError
from graftwork_audio import text
from graftwork_audio.demo import demo_corpus
from graftwork_audio.prompts import read_prompt, split_sentences
from graftwork_audio.speakers import Speakers
from graftwork_audio.text import MATCHA_SYMBOLS, FrontEnd


def examples(field, *values):
    return [Example({field: value}) for value in values]


def test_characters_of_any_script_are_fitted_and_appended(tmp_path):
    first = FrontEnd.fit(Assets(tmp_path), "characters", examples("text", "Ba _", "Да"))
    assert first.symbols == ["", " ", "_", "a", "b", "а", "д"]
    assert first.encode(first.spell("A \n b")) == [0, 3, 0, 1, 0, 4, 0]
    with pytest.raises(UserError, match=r'"é" \(U\+00E9\), "語"'):
        first.encode(first.spell("be\u0301語"))
    assert FrontEnd.fit(Assets(tmp_path), "characters", examples("text", "語a")).symbols == [*first.symbols, "語"]


def test_turkish_capitals_keep_their_dots(tmp_path):
    FrontEnd.fit(Assets(tmp_path), "characters", examples("text", "İyi akşamlar", "IRMAK", "kapı"))
    assert FrontEnd.load(Assets(tmp_path)).spell("ILIK I\u0307yi") == "ılık iyi"
    assert FrontEnd.fit(Assets(tmp_path), "characters", examples("text", "ok")).spell("I") == "ı"  # as its base
    (tmp_path / "english").mkdir()
    english = FrontEnd.fit(Assets(tmp_path / "english"), "characters", examples("text", "I went to İzmir", "It is"))
    assert english.spell("It") == "it"


@pytest.mark.parametrize(
    "texts",
    [
        ["ɡˈʊd mˈɔːɹnɪŋ.", "jˈɛs"],
        ["{HH AH0 L OW1}", "{Y EH1 S}"],
        ["Доброе утро.", "Good morning."],
        ["おはよう"],
        ["Die Tür ist grün.", "Wir gehen nach Hause."],
        ["Où est la gare ?", "Il a déjà mangé."],
    ],
)
def test_english_phonemes_are_refused_for_what_is_no_english_spelling(tmp_path, texts):
    with pytest.raises(UserError, match=r"task\.front_end=characters"):
        FrontEnd.fit(Assets(tmp_path), "phonemes", examples("text", *texts))


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
@pytest.mark.parametrize(
    ("texts", "warning"),
    [
        (["Zoë is at the café.", "Play an MP3, or B12."], None),
        (["zero", "one"] * 30, None),
        (["It is late."] * 20 + ["Ελλάδα"], "1 of 21"),
        (["Wij gaan morgen naar huis."] * 8, "do not look English"),
    ],
)
def test_doubts_about_the_language_are_warnings(tmp_path, caplog, texts, warning):
    FrontEnd.fit(Assets(tmp_path), "phonemes", examples("text", *texts))
    assert warning in caplog.text if warning else not caplog.text


def test_the_original_s_symbol_table():
    assert len(MATCHA_SYMBOLS) == 178
    assert FrontEnd("phonemes", MATCHA_SYMBOLS).encode("; Aaɑ↘\u0329'ᵻ")[1::2] == [
        1,
        16,
        17,
        43,
        69,
        173,
        175,
        176,
        177,
    ]


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_english_phonemes():
    spell = FrontEnd("phonemes", MATCHA_SYMBOLS).spell
    assert spell("Hello,  wörld!") == "həlˈoʊ, wˈɜːld!"
    assert spell("Dr. Who (of Ft. Knox)") == spell("doctor who of fort knox").replace("əv", "ʌv")
    assert spell("7") == spell("seven")


def test_missing_programs_say_how_to_get_them(tmp_path, monkeypatch):
    text._espeak.cache_clear()
    from phonemizer.backend import EspeakBackend

    def absent(*arguments, **options):
        raise RuntimeError("espeak not installed on your system")

    monkeypatch.setattr(EspeakBackend, "__init__", absent)
    with pytest.raises(UserError, match=r"apt install espeak-ng.*task\.front_end=characters"):
        FrontEnd.fit(Assets(tmp_path), "phonemes", [])
    monkeypatch.setitem(sys.modules, "phonemizer.backend", None)
    with pytest.raises(UserError, match=r"graftwork-audio\[phonemes\]"):
        FrontEnd.fit(Assets(tmp_path), "phonemes", [])
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="apt install espeak-ng"):
        demo_corpus(tmp_path)


def test_speakers_are_labels_and_new_ones_follow_the_old(tmp_path):
    assert Speakers.fit(Assets(tmp_path), examples("speaker", "p225", "374", "p225")).names == ["374", "p225"]
    speakers = Speakers.fit(Assets(tmp_path), examples("speaker", "1", "p225"))
    assert [speakers.index(name) for name in ("374", "p225", "1")] == [0, 1, 2]
    with pytest.raises(UserError, match=r'"0" is not .* 374, p225, 1'):
        speakers.index("0")
    assert speakers.of_example(*examples("speaker", "1")) == 2
    with pytest.raises(UserError, match=r'"0" is not .* 374, p225, 1.*task\.ignore_speakers=true'):
        speakers.of_example(*examples("speaker", "0"))
    with pytest.raises(UserError, match=r"names no speaker, and the base has 3\. Give the voice a name, new or known"):
        Speakers.fit(Assets(tmp_path), examples("speaker", "", ""))


def test_a_row_s_speaker_wins_over_the_option():
    speakers = Speakers(["374", "ann"])
    assert read_prompt(Record({"Text": " hi ", "speaker": 374}), speakers, "ann") == ("hi", 0)
    assert read_prompt(Record({"text": "hi", "speaker": ""}), speakers, "ann") == ("hi", 1)
    assert read_prompt(Record({"text": "hi"}), Speakers(["ann"])) == ("hi", 0)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "hi"}, "no speaker is given.*ann, bob.*speaker=NAME"),
        ({"text": "hi", "speaker": "cy"}, '"cy".*ann, bob'),
        ({"text": " "}, "empty"),
        ({"text": "?!…"}, "only punctuation"),
        ({"text": "a" * 20_001}, "limit of 20,000"),
        ({"sentence": "hi"}, 'no field "text"'),
    ],
)
def test_bad_prompts(row, cause):
    with pytest.raises(UserError, match=f"^rows:3: .*{cause}"):
        read_prompt(Record(row, "rows:3"), Speakers(["ann", "bob"]))


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. Smith paid 3.50 for it.", '"Why?"', "Nobody knows"],
        ["你好。", "再见！"],
        ["a" * 30 + ",", "b " * 10 + "c" * 20, "d" * 40, "d"],
    ],
)
def test_sentences(sentences):
    joined = " ".join(sentences).replace("d d", "dd").replace("。 ", "。")
    assert split_sentences(joined, limit=40) == sentences
