import math
import unicodedata

import pytest

from graftwork_retrieval import build_index
from graftwork_retrieval.data.bm25 import Bm25

FOUND = {
    "钥匙": "备用钥匙在花盆下面",
    "東京": "私は東京に住んでいます",
    "ข้าว": "ฉันกินข้าวทุกวัน",
    "काम": "मुझे काम चाहिए",
    "பால்": "பால் வேண்டும்",
    "file": "the \ufb01le is here",
    "Küche": unicodedata.normalize("NFD", "in der Küche"),
    "STRASSE": "eine Straße",
    "istanbul": "İSTANBUL büyük",
    "gpu": "\uff27\uff30\uff35を使う",
    "Zeitung": "die Zei\xadtung",
    "Ana": "Ana's bread",
    "path": "see os.path",
}
"""Each query, with the one text that has it."""
SAME_CONSONANTS = ["कम कीमत", "பல் புல்"]


def test_words_are_found_in_any_script_and_spelling():
    found = Bm25.of([*FOUND.values(), *SAME_CONSONANTS]).search(list(FOUND), 5)
    assert [list(ranking) for ranking in found] == [[row] for row in range(len(FOUND))]


def test_scores_follow_the_formula():
    texts, query = ["a b a", "b c", "c c c d", "e"], "a c c"
    words = [text.split() for text in texts]
    mean_length = sum(map(len, words)) / len(words)

    def score(document, word):
        having, count = sum(word in each for each in words), document.count(word)
        rarity = math.log(1 + (len(words) - having + 0.5) / (having + 0.5))
        return rarity * count / (count + 1.2 * (0.25 + 0.75 * len(document) / mean_length))

    expected = {row: sum(score(words[row], word) for word in query.split()) for row in range(3)}
    assert Bm25.of(texts).search([query], 5) == [pytest.approx(expected)]


def test_the_baseline_of_evaluate_reads_those_scripts(train, write):
    data = write("pairs.jsonl", [{"query": query, "positive": text} for query, text in FOUND.items()])
    run = train(data, "train.steps=0", "train.holdout=0")
    assert run.evaluate(data, "all")["bm25/recall@1"] == 1


def test_a_filter_matches_composed_and_decomposed_accents(base, tmp_path):
    spellings = [unicodedata.normalize(form, "Küche") for form in ("NFC", "NFD")]
    rows = [{"text": f"text {number}", "room": room} for number, room in enumerate([*spellings, "Kuche"])]
    index = build_index(base, rows, tmp_path / "index")
    for room in spellings:
        assert {hit.id for hit in index.search("text", where={"room": room})} == {"1", "2"}
