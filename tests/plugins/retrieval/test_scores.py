"""Scored pairs, ratings and teachers."""

import math

import pytest
import scipy.stats
import tiny
import torch
import torch.nn.functional as F
import transformers
from runs import assert_same_run, lines

import graftwork
from graftwork import UserError

STILL = ["task.dropout=0", "train.holdout=0", "train.steps=1", "train.batch_size=99"]
RATED = [("a", "p", 0.9), ("a", "q", 0.1), ("b", "r", 0.5), ("c", "p", 0.5), ("c", "s", 0.7)]
TAUGHT = [
    {"query": "a", "pos": ["p"], "neg": ["x", "y"], "pos_scores": [3], "neg_scores": [1, 4]},
    {"query": "b", "pos": ["r"], "neg": ["z"], "pos_scores": [2], "neg_scores": [0.5]},
]


@pytest.fixture(scope="module")
def score(train_shared, tmp_path_factory):
    """The untrained model's cosine over the temperature."""
    data = tmp_path_factory.mktemp("score") / "start.csv"
    data.write_text("query,positive\na,b\nc,d\n")
    start = train_shared(data, *STILL, "train.steps=0")
    embeddings = {c: torch.tensor(start.predict(c)[0].values["embedding"]) for c in "abcpqrsxyz"}
    return lambda query, document: (embeddings[query] @ embeddings[document]).item() / 0.05


def table(header, rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in [header.split(), *rows])


def fingerprint(path, *settings):
    return graftwork.check("retrieval", path, settings=list(settings), data_only=True)["fingerprint"]


def kl(ours, theirs):
    return F.kl_div(torch.tensor(ours).log_softmax(0), torch.as_tensor(theirs).softmax(0), reduction="sum").item()


def test_scored_pairs_cost_what_cosent_says_and_are_judged_by_correlation(train, write, score):
    data = write("sts.csv", table("sentence1 sentence2 score", RATED))
    run = train(data, *STILL, "train.micro_batch_size=2", "optimizer.lr=1e-12", val=data)
    lags = [math.exp(score(*low[:2]) - score(*high[:2])) for high in RATED for low in RATED if high[2] > low[2]]
    assert lines(run, "train")[0]["loss"] == pytest.approx(math.log(1 + sum(lags)), rel=1e-4)
    expected = scipy.stats.spearmanr([score(q, d) for q, d, _ in RATED], [s for *_, s in RATED]).statistic
    assert (run.manifest()["monitor"]["name"], run.best()[1]) == ("spearman", pytest.approx(expected))
    assert run.evaluate(data)["base/spearman"] == pytest.approx(expected)


def test_ratings_under_a_threshold_are_labels_with_a_decimal_comma_too(write):
    labels = write("labels.csv", table("query document label", [(q, d, int(s >= 0.5)) for q, d, s in RATED]))
    ratings = write("ratings.csv", table("query document rating", RATED, ";").replace(".", ","))
    assert fingerprint(ratings, "task.threshold=0.5") == fingerprint(labels)
    assert fingerprint(ratings) == fingerprint(write("plain.csv", table("query document score", RATED)))
    with pytest.raises(UserError, match=r'bad\.csv:7: the score "high" is not a number'):
        fingerprint(write("bad.csv", table("query document score", [*RATED, ("d", "p", "high")])))


def test_a_teachers_scores_add_their_divergence_and_what_it_prefers_is_no_negative(train, write, score):
    run = train(write("flag.jsonl", TAUGHT), *STILL, "task.teacher_weight=2", "task.teacher_temperature=0.5")
    divergence = (kl([score("a", d) for d in "pxy"], [6.0, 2, 8]) + kl([score("b", d) for d in "rz"], [4.0, 1])) / 2
    rows = [torch.tensor([score(query, d) for d in documents]) for query, documents in (("a", "pxrz"), ("b", "rzpxy"))]
    contrastive = -sum(row.log_softmax(0)[0].item() for row in rows) / 2
    (line,) = lines(run, "train")
    expected = [divergence, contrastive, contrastive + 2 * divergence]
    assert [line[name] for name in ("distillation", "contrastive", "loss")] == pytest.approx(expected, rel=1e-4)


def test_mined_negatives_without_a_teachers_score_are_left_out_of_the_distillation(train, write, score):
    run = train(write("flag.jsonl", TAUGHT), *STILL, "task.mine=1", "task.teacher_temperature=0.5")
    divergence = (kl([score("a", d) for d in "pxy"], [6.0, 2, 8]) + kl([score("b", d) for d in "rz"], [4.0, 1])) / 2
    assert lines(run, "train")[0]["distillation"] == pytest.approx(divergence, rel=1e-4)


def test_every_way_to_write_a_teachers_scores_gives_the_same(write):
    flag = write("flag.jsonl", TAUGHT[1:])
    inner = [{"query": "b", "pos": [{"text": "r", "ce": 2}], "neg": [{"text": "z", "ce": 0.5}]}]
    assert {
        fingerprint(write("list.csv", 'query,positive,negative,label\nb,r,z,"[2, 0.5]"\n')),
        fingerprint(write("each.csv", "query,positive,negative,positive_score,negative_score\nb,r,z,2,0.5\n")),
        fingerprint(write("inner.jsonl", inner), "task.columns.teacher=ce"),
    } == {fingerprint(flag)}
    plain = fingerprint(write("plain.csv", "query,positive,negative\nb,r,z\n"))
    assert fingerprint(flag) != plain == fingerprint(flag, "task.columns.teacher=")
    with pytest.raises(UserError, match=r"short\.jsonl:1: the teacher's scores"):
        fingerprint(write("short.jsonl", [TAUGHT[0] | {"pos_scores": [3, 1], "neg_scores": [4]}]))


def test_a_cross_encoder_scores_mined_negatives_and_the_run_resumes_exactly(train, write, score, tmp_path):
    config = tiny.encoder(num_labels=1, initializer_range=0.5).config
    teacher = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    teacher.save_pretrained(tmp_path / "teacher")
    tiny.tokenizer().save_pretrained(tmp_path / "teacher")
    data = write("pairs.csv", "query,positive\na,p\nb,q\nc,r\n")
    settings = [*STILL, "train.steps=2", f"task.teacher={tmp_path / 'teacher'}"]
    run, expected = train(data, *settings), 0
    for query in "abc":
        with torch.no_grad():
            logits = teacher(**tiny.tokenizer()([query] * 3, list("pqr"), return_tensors="pt")).logits[:, 0]
        expected += kl([score(query, d) for d in "pqr"], logits) / 3
    assert lines(run, "train")[0]["distillation"] == pytest.approx(expected, rel=1e-3)
    assert_same_run(run, graftwork.resume(train(data, *settings, "train.minutes=1e-9", name="paused").path))


def test_several_datasets_keep_their_own_negatives_and_scores(train, write, score):
    first, second = (write(f"{number}.jsonl", [row]) for number, row in enumerate(TAUGHT))
    together = train(write("both.jsonl", TAUGHT), *STILL, name="together")
    assert lines(train([first, second], *STILL))[0]["loss"] == pytest.approx(lines(together)[0]["loss"])
