"""Whatever makes a step faster gives what the plain way gives."""

import copy
import threading

import pytest
import torch
from runs import assert_same_curve, assert_same_run, lines
from torch import nn
from torch.overrides import TorchFunctionMode
from toy import Pairs, Toy

import graftwork
from graftwork import UserError
from graftwork.model import new_rows
from graftwork.training import feed, loop, micro_batches


@pytest.fixture
def slow_collate(monkeypatch):
    monkeypatch.setattr(feed, "_QUICK", 0)


@pytest.mark.usefixtures("slow_collate")
def test_the_next_batch_is_collated_while_a_step_runs_and_never_beside_an_evaluation(train):
    collated, seen, begun = [], [], threading.Semaphore(0)

    class Watching(Toy):
        def collate(self, items, dataset):
            collated.append((dataset.split, threading.current_thread() is threading.main_thread()))
            if not collated[-1][1]:
                begun.release()
            return super().collate(items, dataset)

        def loss(self, model, batch, step):
            if step.number in (1, 2):
                seen.append(begun.acquire(timeout=60))
            return super().loss(model, batch, step)

    train("run", "train.steps=3", "train.evaluate_every=2", task=Watching)
    assert seen == [True, True]
    assert collated == [("train", True), ("train", False), ("train", False), ("val", True), ("val", True)]


@pytest.mark.usefixtures("slow_collate")
@pytest.mark.parametrize("task", [Toy, Pairs])
def test_collating_ahead_changes_nothing_across_epochs(train, task, monkeypatch):
    ahead, step = train("ahead", "train.epochs=2", task=task), loop.take_step
    monkeypatch.setattr(loop, "take_step", lambda *arguments: step(*arguments[:4]))
    assert_same_run(ahead, train("in-turn", "train.epochs=2", task=task))


@pytest.mark.usefixtures("slow_collate")
def test_an_error_in_collate_stops_its_own_step(train, tmp_path):
    class Failing(Toy):
        calls = 0

        def collate(self, items, dataset):
            self.calls += 1
            if self.calls == 3:
                raise UserError("no third batch")
            return super().collate(items, dataset)

    with pytest.raises(UserError, match="no third batch"):
        train("run", task=Failing)
    assert [line["step"] for line in lines(tmp_path / "run")] == [1, 2]


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_the_loop_reads_from_the_device_once_a_step(train, micro_batch_size):
    """It must: a step that is not finite may not be applied."""
    reads = []

    class Counting(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function.__name__ in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__"):
                reads.append(function.__name__)
            return function(*arguments, **keywords or {})

    def count(steps):
        reads.clear()
        settings = [f"train.steps={steps}", "task.dropout=0", "train.evaluate_every=0", "train.average=0.9"]
        with Counting():
            train(f"run-{steps}", *settings, f"train.micro_batch_size={micro_batch_size}")
        return len(reads)

    assert count(5) - count(2) == 3


def test_clipping_inside_a_fused_optimizer_equals_clipping_before_it(train, monkeypatch):
    settings = ["train.clip_norm=0.05", "optimizer.eps=0.01"]  # with a small eps, Adam would hide a wrong scale
    inside = train("inside", *settings)
    monkeypatch.setattr("graftwork.builtin.optimizers._can_fuse", lambda _: False)
    assert_same_curve(inside, train("before", *settings), 1e-5)
    unclipped = train("unclipped", *settings, "train.clip_norm=0")
    assert lines(inside)[-1]["loss"] != pytest.approx(lines(unclipped)[-1]["loss"], rel=1e-2)


def test_auto_divides_a_batch_for_the_cpus_cache_unless_that_costs_or_changes_something(train, monkeypatch):
    class Normed(Toy):
        def build(self):
            model = super().build()
            model.extra = nn.BatchNorm1d(2)
            return model

    monkeypatch.setattr(micro_batches, "ROWS_ON_CPU", 15)  # two of the toy's words
    settings = ["task.dropout=0", "optimizer=sgd"]
    runs = [train(t.__name__, *settings, "train.micro_batch_size=auto", task=t) for t in (Toy, Pairs, Normed)]
    assert [run.manifest()["settings"]["train"]["micro_batch_size"] for run in runs] == [2, 8, 8]
    assert_same_curve(runs[0], train("whole", *settings), 1e-4)


def test_a_limit_on_tokens_divides_micro_batches_and_changes_no_gradient(train):
    seen = []

    class Measuring(Toy):
        def loss(self, model, batch, step):
            seen.append(batch[1].lengths)
            return super().loss(model, batch, step)

    settings = ["task.dropout=0", "optimizer=sgd", "train.evaluate_every=0"]
    limited = train("limited", *settings, "train.micro_batch_tokens=12", task=Measuring)
    assert all(sum(lengths) <= 12 or len(lengths) == 1 for lengths in seen) and max(map(len, seen)) > 1
    assert_same_curve(limited, train("whole", *settings), 1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_gpu])])
def test_compiled_blocks_train_as_plain_ones(train, device, capsys):
    from torch._dynamo.utils import counters

    settings = ["task.dropout=0", "optimizer=sgd", "train.steps=4", f"device={device}"]
    before = counters["stats"]["unique_graphs"]
    compiled = train("compiled", *settings, "train.compile=true")
    if "torch cannot compile here" in (said := capsys.readouterr().err):
        pytest.skip("needs a C++ compiler")
    assert "turned off" not in said
    assert 1 < counters["stats"]["unique_graphs"] - before < 6  # the probe, and no graph for each length
    assert_same_curve(compiled, train("plain", *settings), 1e-4)


def test_byte_dropout_stays_inside_a_compiled_graph():
    from graftwork_cpu.dropout import swap_dropout

    swap_dropout(layer := nn.Dropout(0.3))
    results, ones = [], torch.ones(7, 9)
    for function in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)):
        torch.manual_seed(0)
        results.append(function(ones))
    assert torch.equal(*results)


@pytest.mark.parametrize(("works", "said"), [(0, "is skipped"), (1, "is turned off")])
def test_a_failing_compiler_is_said_once_and_the_run_goes_on(train, monkeypatch, capsys, works, said):
    calls, real = [], torch.compile

    def backend(graph, inputs):
        calls.append(graph)
        if len(calls) > works:
            raise OSError("no compiler")
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, backend=backend, **options))
    run = train("compiled", "train.compile=true")
    assert capsys.readouterr().err.count(f"train.compile {said}") == 1
    assert_same_run(run, train("plain"))
    assert graftwork.resume(run.path, settings=["train.compile=false", "train.epochs=2"]).step > run.step


@pytest.mark.parametrize("padding", [None, 1, 6])
def test_new_rows_give_the_outputs_and_gradients_of_the_whole_matrix(padding, monkeypatch):
    whole = nn.Sequential(nn.Embedding(8, 4, padding), nn.Linear(4, 8))
    whole[1].weight = whole[0].weight
    parted = copy.deepcopy(whole).requires_grad_(False)
    new_rows.unfreeze(parted, parted[0].weight, 5)
    monkeypatch.setattr(new_rows.NewRows, "forward", lambda *_: pytest.fail("the rows were joined"))

    ids, direction = torch.tensor([[0, 1, 4, 5], [6, 7, 7, 2]]), torch.randn(2, 4, 8)
    torch.testing.assert_close(parted(ids), whole(ids))
    for model in (whole, parted):
        model(ids).backward(direction)
    (rows,) = (parameter for parameter in parted.parameters() if parameter.requires_grad)
    torch.testing.assert_close(rows.grad, whole[0].weight.grad[5:])
    new_rows.fold(parted)
    assert [type(layer) for layer in parted] == [nn.Embedding, nn.Linear]
    torch.testing.assert_close(parted(ids), whole(ids))
