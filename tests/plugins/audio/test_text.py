"""Front ends, speakers, and what is asked for at synthesis."""

import sys

import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from graftwork import Assets, Example, Record, UserError, hash_path, resolve_settings
from graftwork_audio import phonemes
from graftwork_audio.demo import demo_corpus
from graftwork_audio.judging import VoiceSettings
from graftwork_audio.prompts import read_prompt, split_sentences
from graftwork_audio.speakers import Speakers
from graftwork_audio.spoken import spoken_form
from graftwork_audio.substitutes import with_known_symbols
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
        ["Wij gaan morgen naar huis."],
        ["Die Tür ist grün.", "Wir gehen nach Hause."],
        ["Où est la gare ?", "Il a déjà mangé."],
    ],
)
def test_english_phonemes_are_refused_for_what_is_no_english_spelling(tmp_path, texts):
    with pytest.raises(UserError, match=r"task\.front_end=characters"):
        FrontEnd.fit(Assets(tmp_path), "phonemes", examples("text", *texts))


@pytest.mark.parametrize(
    ("texts", "warning"),
    [
        (["Zoë is at the café.", "Play an MP3, or B12."], None),
        (["zero", "one"] * 30, None),
        ([f"It is {n} minutes late." for n in range(20)] + ["Ελλάδα"], "1 of 21"),
    ],
)
def test_doubts_about_the_language_are_warnings(tmp_path, caplog, texts, warning):
    FrontEnd.fit(Assets(tmp_path), "phonemes", examples("text", *texts))
    assert warning in caplog.text if warning else not caplog.text


def test_another_language_has_its_own_phonemes_and_adds_them_to_a_base(tmp_path, caplog):
    english = FrontEnd.fit(Assets(tmp_path), "phonemes", examples("text", "The door is green."))
    german_texts = examples("text", "Ich gehe durch die Tür.", "Wir bleiben heute zu Hause.")
    with pytest.raises(UserError, match=r"look like German.*task\.language=de"):
        FrontEnd.fit(Assets(tmp_path), "phonemes", german_texts)
    FrontEnd.fit(Assets(tmp_path), "phonemes", german_texts, "de")
    german = FrontEnd.load(Assets(tmp_path))
    assert german.symbols[: len(english.symbols)] == english.symbols and "\u0327" in german.symbols
    assert german.spell("Ich, durch!") == "ɪc\u0327, dˈʊɐc\u0327!" and not caplog.text
    FrontEnd.fit(Assets(tmp_path), "phonemes", german_texts, "es")
    assert "look like German, not Spanish" in caplog.text
    with pytest.raises(UserError, match=r"task\.language=yo: espeak-ng has no such language"):
        FrontEnd.fit(Assets(tmp_path), "phonemes", [], "yo")


def test_ready_phonemes_are_taken_as_they_are(tmp_path):
    front_end = FrontEnd.fit(Assets(tmp_path), "ipa", examples("text", "ˈɪç  A1"))
    assert front_end.decode(front_end.encode(front_end.spell("ˈɪç A1"))) == "ˈɪc\u0327 A1"


def test_characters_get_numbers_in_words_only_where_the_language_is_known(tmp_path, caplog):
    german = examples("text", "Wir bleiben heute zu Hause, bis 3 Leute kommen.")
    for name, language, expected in (("told", "de", "drei"), ("untold", None, "3")):
        (tmp_path / name).mkdir()
        assert FrontEnd.fit(Assets(tmp_path / name), "characters", german, language).spell("3") == expected
    assert "Set task.language=de" in caplog.text
    assert FrontEnd.fit(Assets(tmp_path), "characters", examples("text", "one", "two")).spell("7") == "seven"


@pytest.mark.parametrize(("typed", "code"), [("de_DE", "de"), ("EN", "en-us"), ("fr", "fr-fr"), ("pt-BR", "pt-br")])
def test_a_language_as_people_type_it(typed, code):
    assert VoiceSettings(language=typed).language == code


@pytest.mark.parametrize(
    ("typed", "hint"), [("German", 'Write it as "de"'), ("xx", "not a language code"), ("../de", "not a language code")]
)
def test_an_unknown_language_is_refused_with_the_settings(typed, hint):
    with pytest.raises(UserError, match=f"task.language.*{hint}"):
        resolve_settings("matcha", settings={"task.language": typed})


@pytest.mark.parametrize(
    ("language", "written", "said"),
    [
        ("en-us", "$3.50 on Main St. on Jan. 5.", "three dollars and fifty cents on Main street on January fifth."),
        ("en-us", "St. Paul, Elm St.", "saint Paul, Elm street."),
        ("en-us", "$1, $2 million, 12%", "one dollar, two million dollars, twelve percent"),
        ("en-us", "3/5/1984 at 9:05", "March fifth nineteen eighty four at nine oh five"),
        ("en-gb", "3/5/1984", "the third of May nineteen eighty four"),
        (
            "en-us",
            "-1.50 and 007, the 21st B12",
            "minus one point five zero and zero zero seven, the twenty first B twelve",
        ),
        ("de", "am 3. März z. B. um 1:30 Uhr", "am dritten März zum Beispiel um ein Uhr dreißig"),
        ("de", "3,50 € für 1.000 Leute", "drei Euro und fünfzig Cent für eintausend Leute"),
        ("de", "der 2. Mann, 3,5 km", "der zweite Mann, drei Komma fünf Kilometer"),
        ("fr-fr", "le 1er mai, M. Roy, 2 000", "le premier mai, monsieur Roy, deux mille"),
        ("ru", "3,5", "три целых пять десятых"),
        ("sw", "12", "12"),
    ],
)
def test_written_forms_in_words(language, written, said):
    assert spoken_form(written, language) == said


@given(st.text("0123456789.,:/-$€% Jan.März&\n", max_size=30), st.sampled_from(["en-us", "de", "fr-fr", "tr"]))
def test_no_written_form_fails_and_english_keeps_no_digit(written, language):
    said = spoken_form(written, language)
    assert language != "en-us" or not any(map(str.isdigit, said))


def test_a_digit_is_never_dropped_and_neither_is_most_of_a_text():
    assert with_known_symbols("Aß’q-a", "ask'")[0] == "ass'k a"
    for text, cause in (("aaaa7", '"7".*language=CODE'), ("aдз", '"д".*"з"')):
        with pytest.raises(UserError, match=cause):
            with_known_symbols(text, "a")


@given(st.text('ab A.!?"(1∯ȸ。\n', max_size=60))
def test_splitting_loses_no_letter(text):
    def letters(each):
        return [symbol for symbol in each if symbol.isalnum()]

    assert letters("".join(split_sentences(text))) == letters(text)


def test_sentences_by_the_language_s_rules():
    assert split_sentences("Er kam am 3. März. Gut.", language="de") == ["Er kam am 3. März.", "Gut."]
    english = ["Go to Main St. on Jan. 5.", "It is $3.50."] * 100
    assert split_sentences("\n".join(english)) == english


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


def test_english_phonemes():
    spell = FrontEnd("phonemes", MATCHA_SYMBOLS).spell
    assert spell("Hello,  wörld!") == "həlˈoʊ, wˈɜːld!"
    assert spell("Dr. Who (of Ft. Knox)") == spell("doctor who of fort knox").replace("əv", "ʌv")
    assert spell("7") == spell("seven")


def test_a_missing_extra_says_how_to_get_it(tmp_path, monkeypatch):
    phonemes._espeak.cache_clear()
    monkeypatch.setitem(sys.modules, "espeakng_loader", None)
    with pytest.raises(UserError, match=r"graftwork install .audio\[phonemes\]"):
        FrontEnd.fit(Assets(tmp_path), "phonemes", [])
    with pytest.raises(UserError, match=r"graftwork install .audio\[phonemes\]"):
        demo_corpus(tmp_path)


def test_phonemes_and_the_demo_need_no_program_and_are_always_the_same(tmp_path, monkeypatch):
    from phonemizer.backend.espeak.wrapper import EspeakWrapper

    monkeypatch.setenv("PATH", "")
    assert "espeakng_loader" in phonemes.espeak_data("de").parts
    assert EspeakWrapper._ESPEAK_LIBRARY is None  # the host's own choice
    first, second = (demo_corpus(tmp_path / name).parent for name in ("first", "second"))
    assert hash_path(first) == hash_path(second)
    slow, fast = (soundfile.read(first / f"wavs/yellow-low-{speed}.wav")[0] for speed in (130, 170))
    assert len(slow) > 1.2 * len(fast) > 2000 and abs(fast).max() > 0.1


def test_speakers_are_labels_and_new_ones_follow_the_old(tmp_path):
    assert Speakers.fit(Assets(tmp_path), examples("speaker", "p225", "374", "p225")).names == ["374", "p225"]
    speakers = Speakers.fit(Assets(tmp_path), examples("speaker", "1", "p225"))
    assert [speakers.index(name) for name in ("374", "p225", "1")] == [0, 1, 2]
    with pytest.raises(UserError, match=r'"0" is not .* 374, p225, 1'):
        speakers.index("0")
    assert speakers.of_example(*examples("speaker", "1")) == 2
    with pytest.raises(UserError, match=r'"0" is not .* 374, p225, 1.*task\.ignore_speakers=true'):
        speakers.of_example(*examples("speaker", "0"))
    with pytest.raises(
        UserError, match=r"names no speaker, and the base model has 3\. Give the voice a name, new or known"
    ):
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
