import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graftwork import Dataset
from graftwork.data.store import DatasetWriter
from graftwork.prepared.batches import Plan, divide

lengths = st.lists(st.integers(1, 500), min_size=1, max_size=60).map(np.array)


@given(lengths, st.integers(1, 20), st.integers(0, 2**63 - 1), st.integers(0, 3))
def test_an_epoch_has_each_example_once_and_a_step_needs_no_history(lengths, size, seed, epoch):
    plan = Plan(lengths, size, seed)
    steps = range(epoch * plan.steps_per_epoch, (epoch + 1) * plan.steps_per_epoch)
    batches = [plan.batch(step).tolist() for step in steps]
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(len(batch) == size for batch in batches[:-1])
    assert batches == [Plan(lengths, size, seed).batch(step).tolist() for step in steps]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=60).map(np.array), st.integers(2, 5), st.integers(0, 99))
def test_examples_that_share_work_come_together(keys, size, seed):
    plan = Plan(np.ones(len(keys), int), len(keys), seed, keys=keys, group_size=size)
    order = plan.batch(1)
    assert sorted(order) == list(range(len(keys)))
    fewest_groups = sum(-(-count // size) for count in np.bincount(keys))
    assert 1 + np.count_nonzero(np.diff(keys[order])) <= fewest_groups


def test_groups_of_one_keep_the_order_that_stored_runs_resume_in():
    lengths, keys = np.ones(30, int), np.arange(30) % 4
    assert Plan(lengths, 30, 0, keys=keys).batch(0).tolist() == Plan(lengths, 30, 0).batch(0).tolist()


def test_epochs_and_seeds_differ_in_order():
    orders = [Plan(np.ones(30, int), 30, seed).batch(step).tolist() for seed in (0, 1) for step in (0, 1)]
    assert len(set(map(tuple, orders))) == 4


@given(lengths, st.integers(1, 5), st.none() | st.integers(1, 7))
def test_any_layout_divides_a_batch_wholly_and_evenly(lengths, processes, micro):
    batch = Plan(lengths, len(lengths), 0).batch(0)
    shares = [divide(batch, rank, processes, micro) for rank in range(processes)]
    parts = [part for share in shares for part in share]
    assert sorted(np.concatenate(parts)) == sorted(batch)
    assert all(0 < len(part) <= (micro or len(batch)) for part in parts)
    work = [sum(lengths[part].sum() for part in share) for share in shares]
    assert max(work) - min(work) <= lengths.max()


items = st.fixed_dictionaries(
    {
        "text": st.text(max_size=5),
        "number": st.integers(-9, 9) | st.floats(-9, 9),
        "ids": st.lists(st.integers(-(2**62), 2**62), max_size=4),
        "frames": st.integers(0, 3).map(lambda count: np.arange(2 * count, dtype=np.float32).reshape(count, 2)),
    }
)


@given(st.lists(items, min_size=1, max_size=5))
def test_the_store_gives_back_what_it_was_given(tmp_path_factory, written):
    writer = DatasetWriter(tmp_path_factory.mktemp("store") / "train")
    for item in written:
        writer.add(item)
    writer.close()
    dataset = Dataset(writer.folder, "train")
    np.testing.assert_equal([dict(item) for item in dataset], written)
    assert dataset.lengths().tolist() == [max(1, len(item["ids"]), len(item["frames"])) for item in written]
    with pytest.raises(IndexError):
        dataset[len(written)]
