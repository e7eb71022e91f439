"""Lists without a header: what their content shows of the columns, and what `task.layout` states."""

import re
from pathlib import Path

import pytest
import soundfile
from jobs.speech import say

from graftwork import Source, UserError
from graftwork_audio.corpus import CorpusSettings, read_corpus

ENGLISH = ["Rain is due by noon.", "Close the gate, please", "Who called?", "Ten more minutes."]
JAPANESE = ["ありがとうございます", "駅はどこですか", "雨が降っています", "少し待ってください"]
CHINESE = ["你吃饭了吗", "外面在下雨", "火车快到了", "我想喝水"]
PINYIN = ["ni3 chi1 fan4 le5 ma5", "wai4 mian4 zai4 xia4 yu3", "huo3 che1 kuai4 dao4 le5", "wo3 xiang3 he1 shui3"]
THAI = ["สวัสดีตอนเช้า", "วันนี้ฝนตก", "ขอบคุณมากครับ", "ไปตลาดกันไหม"]
WORDS = ["one", "two", "three", "four"]
PAIRS = ["ann", "ann", "bob", "bob"]


@pytest.fixture
def read(tmp_path):
    """`read(form, **columns)` fills each line of a list from the columns, and gives the speakers and the texts."""
    (tmp_path / "wavs").mkdir()
    soundfile.write(tmp_path / "wavs" / "a.wav", say("abc"), 8000)

    def read(form, layout="auto", **columns):
        rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
        (tmp_path / "list").write_text("".join(f"{form.format(**row)}\n" for row in rows), encoding="utf-8")
        source = Source(tmp_path / "list")
        values = [example.values for example in read_corpus(source, CorpusSettings(layout=layout))]
        source.raise_problems()
        assert {Path(value["audio"]).name for value in values} == {"a.wav"}
        return [value["speaker"] for value in values], [value["text"] for value in values]

    return read


@pytest.mark.parametrize("texts", [ENGLISH, JAPANESE, THAI], ids=["English", "Japanese", "Thai"])
@pytest.mark.parametrize("speakers", [PAIRS, ["7", "7", "12", "12"], ["spk1"] * 4, ["田中", "佐藤"] * 2], ids=str)
def test_the_speaker_is_found_wherever_it_stands(read, texts, speakers):
    for form in (
        "a.wav|{s}|{t}",
        "a.wav|{t}|{s}",
        "{s}|wavs/a.wav|{t}",
        "a\t{s}\tJA\t{t}",
        "a.wav|{t}|{s}|en-US",
        "a.wav|{s}|{t}|1.25",
        "a|{t}|{t}|{s}",
        "a.wav|{s}|happy|{t}",
    ):
        assert read(form, s=speakers, t=texts) == (speakers, texts), form


@pytest.mark.parametrize(
    ("speakers", "texts"),
    [
        (["ann", "bob", "cy", "di"], ENGLISH),
        (["p1", "p2", "p3", "p4"], WORDS),
        (["Ann Lee", "Ann Lee", "Bo Ray", "Bo Ray"], WORDS),
        (["01", "02", "03", "04"], ["yes", "no"] * 2),
        (PAIRS, ["1", "2", "3", "4"]),
        (PAIRS, ["yes", "no"] * 2),
        (["小明", "小红", "老王", "阿花"], [f"{text}。" for text in CHINESE]),
        (["JP"] * 4, ENGLISH),
        (["ずんだもん"] * 4, ["はい", *JAPANESE[1:]]),
        (
            [str(7 * number % 41) for number in range(20)],
            [f"This is take {letter}." for letter in "abcdefghijklmnopqrst"],
        ),
    ],
    ids=str,
)
def test_the_usual_order_needs_less_evidence(read, speakers, texts):
    assert read("a|{s}|{t}", s=speakers, t=texts) == (speakers, texts)


@pytest.mark.parametrize(
    ("form", "unused"),
    [
        ("a|0.75|{t}", '2 ("0.75")'),
        ("a|{t}|2,5", '3 ("2,5")'),
        ("a|{t}|zh", '3 ("zh")'),
        ("a|{t}|Neutral", '3 ("Neutral")'),
        ("a|{t}|{t}|3.1|{e}", '4 ("3.1"), 5 ("Rain is due by noon.")'),
    ],
)
def test_a_column_that_is_not_used_is_named(read, caplog, form, unused):
    assert read(form, t=CHINESE, e=ENGLISH) == ([""] * 4, CHINESE)
    assert f"unused columns: {unused}." in caplog.text


def test_numbers_are_spelt_out_in_a_script_without_spaces(read):
    spelt = ["火车三点到", "我有两个苹果", "他二十岁了"]
    assert read("a|{r}|{t}", r=["火车3点到", "我有2个苹果", "他20岁了"], t=spelt) == ([""] * 3, spelt)


@pytest.mark.parametrize("form", ["a,{t}", "a;{t}", "a:{t}", 'a,"{t}"', "{t}|a.wav"])
def test_other_separators_and_orders_of_two_columns(read, form):
    texts = ENGLISH if form != "a,{t}" else JAPANESE
    assert read(form, t=texts) == ([""] * 4, texts)


LENGTHS = [f"{'very ' * count}good." for count in range(1, 11)] * 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (CHINESE, PINYIN),
        (CHINESE * 5, PINYIN * 5),
        (PINYIN, CHINESE),
        (["我想喝水", "早上好", "谢谢你"] * 3, ["wǒ xiǎng hē shuǐ", "zǎo shang hǎo", "xiè xie nǐ"] * 3),
        (CHINESE, ENGLISH),
        (["猫", "犬", "山", "今日"], ["ねこ", "いぬ", "やま", "きょう"]),
        (JAPANESE, ["ありがとう ございます", "えきわどこですか", "あめがふっています", "すこしまってください"]),
        (WORDS, ["W AH1 N", "T UW1", "TH R IY1", "F AO1 R"]),
        (WORDS, ["eins", "zwei", "drei", "vier"]),
        (["1", "2", "3", "1"], ["one", "two", "three", "one"]),
        (["Guten Morgen, wie geht es dir?", "Bis bald."], ["Good morning", "See you"]),
        (ENGLISH, ["310", "275", "120", "198"]),
        (LENGTHS, [str(30 * len(text)) for text in LENGTHS]),
        ([str(30 * len(text)) for text in LENGTHS], LENGTHS),
        ([f"take_{number}" for number in range(20)], LENGTHS),
    ],
    ids=lambda column: column[0],
)
def test_without_evidence_the_list_is_refused_and_each_offer_does_what_it_says(read, first, second):
    with pytest.raises(UserError, match=r"list:1: it is not clear") as refusal:
        read("a|{a}|{b}", a=first, b=second)
    offers = re.findall(r'task\.layout=(\S+) if the text is "(.*?)"(?: and the speaker "(.*)")?', str(refusal.value))
    assert offers
    for layout, text, speaker in offers:
        speakers, texts = read("a|{a}|{b}", layout, a=first, b=second)
        assert (speakers[0], texts[0]) == (speaker, text)
        assert speaker not in CHINESE + JAPANESE + ENGLISH + PINYIN


@pytest.mark.parametrize(
    ("texts", "speakers"), [(["red", "green", "blue", "grey"], PAIRS), (["one", "two"] * 2, ["ann", "bob", "cy", "di"])]
)
def test_words_before_named_speakers_are_not_taken_for_speakers(read, texts, speakers):
    with pytest.raises(UserError, match=rf'task\.layout=path,text,speaker if the text is "{texts[0]}" and the speaker'):
        read("a|{t}|{s}", t=texts, s=speakers)


def test_the_comma_of_a_text_is_no_separator(read):
    texts = ["Well, we may go.", "Yes, I know it.", "Anna, come here."]
    with pytest.raises(UserError, match=r"task\.layout=path,text if all that follows"):
        read("a,{t}", t=texts)
    assert read("a,{t}", "path,text", t=texts) == ([""] * 3, texts)


@pytest.mark.parametrize(
    "layout", ["speaker,-,text,path", "Speaker | lang | sentence | audio", ["spk", "_", "text", "id"]]
)
def test_stated_columns(read, layout):
    assert read("{s}|{e}|{t}|a", layout, s=WORDS, e=ENGLISH, t=PAIRS) == (WORDS, PAIRS)


def test_a_stated_list_refuses_a_line_that_would_shift_its_columns(read):
    with pytest.raises(UserError, match=r"list:2: the line has 4 fields, not path\|text\|speaker"):
        read("a|{t}|ann", "path,text,speaker", t=["this", "this|that"])


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("path,text,speker", 'mean "speaker"'),
        ("speaker", 'mean "speakers"'),
        ("path,speaker", "path and text"),
        ("path,text,text", "twice"),
    ],
)
def test_a_wrong_layout_is_told_with_the_settings(layout, cause):
    with pytest.raises(UserError, match=cause):
        CorpusSettings(layout=layout)
