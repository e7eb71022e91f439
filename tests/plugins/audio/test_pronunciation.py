"""What users write to control a voice, and written forms that were read wrongly."""

import numpy as np
import pytest

from graftwork import Record, UserError
from graftwork_audio.lexicon import LexiconOptions, respell
from graftwork_audio.prompts import join_sentences, read_pause, read_sentences, sentence_rows, split_sentences
from graftwork_audio.spoken import spoken_form
from graftwork_audio.substitutes import with_known_symbols
from graftwork_audio.text import FrontEnd


@pytest.mark.parametrize(
    ("language", "written", "said"),
    [
        ("en-us", "the 1960s and '80s", "the nineteen sixties and eighties"),
        ("en-us", "1/2 cup, 2½ cups, 2/3", "one half cup, two and one half cups, two thirds"),
        ("en-us", "$2.5bn or $5k", "two point five billion dollars or five thousand dollars"),
        ("en-us", "at 9:05am or 10.30 pm", "at nine oh five A-M or ten thirty P-M"),
        ("en-us", "the 1,000th", "the one thousandth"),
        ("en-us", "1105 kg", "one thousand one hundred and five kilograms"),
        ("en-us", "1105 people in 1105", "one thousand one hundred and five people in eleven oh five"),
        ("en-us", "Chapter IV of Henry VIII", "Chapter four of Henry the eighth"),
        ("en-us", "the book I read", "the book I read"),
        ("en-us", "# A **very** _good_ `day` in snake_case", "A very good day in snake_case"),
        ("en-us", "On Elm St. The house is red.", "On Elm street. The house is red."),
        ("en-us", "Ask Dr. van Dijk at St. Paul's", "Ask doctor van Dijk at saint Paul's"),
        ("de", "um 10.30 Uhr am 3.5. kam er", "um zehn Uhr dreißig am dritten Mai kam er"),
        ("de", "10 000 Gäste", "zehntausend Gäste"),
        ("pt-br", "R$ 40", "quarenta Reais brasileiros"),
        ("tr", "3,05", "üç virgül sıfır beş"),
        ("vi", "3,05", "ba phẩy không năm"),
    ],
)
def test_written_forms(language, written, said):
    assert spoken_form(written, language) == said


def test_no_sentence_ends_at_a_title():
    assert split_sentences("O Sr. Silva e a Dra. Lima chegaram. Sim.", language="pt-br")[1:] == ["Sim."]


def test_phonemes_in_the_text_leave_their_neighbours_as_they_were():
    spell = FrontEnd("phonemes", [""], language="en-us").spell
    assert spell("The [[kˈæt]], he said, is a [[d'ɑ:g]]'s friend.") == spell("The cat, he said, is a dog's friend.")
    assert spell("[[wˈɪn]]") == "wˈɪn"
    assert spell("IT IS FOR US") == spell("it is for us") != spell("IT is for US")
    assert spell(spoken_form("at 9:05am today", "en-us")).count("eɪ") == 2  # the letter, and not the article


def test_a_missing_question_mark_is_told():
    assert with_known_symbols("a? a;", "a.,") == ("a. a,", 'saying "." for "?", which the training data did not have')


def test_breaks_become_silence_whole_or_streamed():
    row = Record({"text": '<break time="1s"/>One. Two <break time="300ms"/> three.<break/>', "pause": "0.5"})
    sentences, pauses = read_sentences(row.text("text"))
    assert (read_pause(row), sentences, pauses) == (1.5, ["One.", "Two", "three."], [0.2, 0.3, 0.5])
    whole = join_sentences([np.ones(1)] * 3, 10, read_pause(row), pauses)
    assert np.flatnonzero(whole).tolist() == [15, 18, 22] and len(whole) == 28

    parts = map(Record, sentence_rows(row, sentences, pauses))
    streamed = [join_sentences([np.ones(1)], 10, read_pause(part), read_sentences(part["text"])[1]) for part in parts]
    assert np.array_equal(np.concatenate(streamed), whole)


@pytest.mark.parametrize("tag", ['<break time="2"/>', '<break time="11s"/>', '<break strength="loud"/>'])
def test_a_break_that_is_no_pause_is_refused(tag):
    with pytest.raises(UserError, match="is not a pause"):
        read_sentences(f"One {tag} two")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_lexicon_replaces_whole_words_once(tmp_path, encoding):
    path = tmp_path / "words.txt"
    path.write_text("# names\r\nSQL = sequel\r\n\r\nnguyen\t[[wˈɪn]]\r\nsequel = no\r\nO'Neil Inc. = oh neal", encoding)
    text = "Nguyen's SQL, sql and MySQL at O’Neil  Inc. [[SQL]]"
    assert respell(text, path) == "[[wˈɪn]]'s sequel, sql and MySQL at oh neal [[SQL]]"


@pytest.mark.parametrize(
    ("content", "message"), [("a = b\nc d", ":2: this is not an entry"), ("a=b\na=c", "another entry")]
)
def test_a_faulty_lexicon_names_its_line(tmp_path, content, message):
    (tmp_path / "words.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        LexiconOptions(lexicon=tmp_path / "words.txt")
