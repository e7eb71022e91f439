"""`--data` given more than once, and weights that stay near the base."""

from collections import Counter

import numpy as np
import pytest
import torch
from runs import assert_same_run, lines
from toy import write_words

import graftwork
from graftwork import UserError
from graftwork.prepared.batches import Plan


@pytest.fixture
def both(words, tmp_path):
    return [words, write_words(tmp_path / "other.jsonl", 20, seed=1)]


def test_an_epoch_has_each_example_as_often_as_its_weight_says_and_none_waits_twice():
    origins = np.repeat([0, 1, 2], [3, 8, 2])
    plan = Plan(np.ones(13, int), 5, 0, None, [2, 0.25, 1], origins)
    assert plan.steps_per_epoch == 2
    seen = Counter(index for step in range(8) for index in plan.batch(step).tolist())
    assert [seen[index] for index in range(13)] == [8] * 3 + [1] * 8 + [4] * 2


def test_each_data_has_the_metrics_that_it_has_alone_and_the_mean_follows_the_weights(train, both, capsys):
    run = train("run", "train.epochs=1", "train.data_weights=1,3", "train.holdout=0.2", data=both)
    assert "words.jsonl 34 (41%), other.jsonl 48 (59%)" in capsys.readouterr().err
    (last,) = lines(run, "val")
    assert last["step"] == 11
    alone = [run.evaluate(path, "val")["loss"] for path in both]
    assert [last["words.jsonl/loss"], last["other.jsonl/loss"]] == pytest.approx(alone)
    assert last["loss"] == pytest.approx((34 * alone[0] + 48 * alone[1]) / 82)


def test_a_resumed_mix_ends_as_if_never_stopped_even_where_the_data_has_moved(train, both, tmp_path):
    settings = ("train.steps=12", "train.data_weights=0.3,1.5")
    whole = train("whole", *settings, data=both)
    paused = train("paused", *settings, "train.minutes=1e-9", data=both)
    graftwork.resume(paused.path, settings=["train.minutes=1e-9"])
    with pytest.raises(UserError, match="began with 2"):
        graftwork.resume(paused.path, data=both[0])
    with pytest.raises(UserError, match="differs"):
        graftwork.resume(paused.path, data=both[::-1])
    (tmp_path / "moved").mkdir()
    moved = [str(path.rename(tmp_path / "moved" / path.name)) for path in both]
    assert_same_run(whole, graftwork.resume(paused.path, data=moved))


def test_a_skipped_row_leaves_the_others_with_their_data_and_val_replaces_all_validation(train, both, tmp_path, capsys):
    with both[0].open("a") as file:
        file.write('{"text": "a!", "share": 0}\n')
    val = write_words(tmp_path / "val.jsonl", 5, seed=2)
    run = train("run", "train.steps=1", data=both, val=val, skip_bad=True)
    assert "words.jsonl 43 (68%), other.jsonl 20 (32%)" in capsys.readouterr().err
    assert lines(run, "val")[0]["loss"] == pytest.approx(run.evaluate(val)["loss"])


def test_mistakes_are_named(cli, both, tmp_path):
    first, second = (("--data", path) for path in both)
    for arguments, message in [
        ((*first, *second, "train.data_weights=1"), "1 weight for 2 --data"),
        ((*first, *first), "given twice"),
        ((*first, "--data", tmp_path / "absent"), "absent: there is no such file"),
    ]:
        result = cli("check", "toy", "--data-only", *arguments)
        assert result.code == 2
        assert message in result.err


def test_keeping_the_base_gives_the_mean_of_start_and_end_and_resumes_exactly(train):
    start, plain = (train(f"steps-{n}", f"train.steps={n}", "train.holdout=0") for n in (0, 4))
    settings = ("train.steps=4", "train.holdout=0", "train.keep_base=0.75")
    kept = train("kept", *settings)
    before, after = start.model.state_dict(), plain.model.state_dict()
    torch.testing.assert_close(kept.model.state_dict(), {n: 0.75 * before[n] + 0.25 * after[n] for n in before})
    resumed = graftwork.resume(train("paused", *settings, "train.minutes=1e-9").path)
    torch.testing.assert_close(resumed.model.state_dict(), kept.model.state_dict(), rtol=0, atol=0)
