"""`train.compile` on real tasks, and the compiled step of decoding. Graphs are traced, and no code is generated."""

import jobs
import pytest
import torch
from runs import assert_same_curve
from torch._dynamo.utils import counters

import graftwork


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that have been compiled so far."""
    made, real = [], torch.compile

    def backend(graph, inputs):
        made.append(graph)
        return graph

    torch._dynamo.reset()
    counters.clear()
    monkeypatch.setattr(torch, "compile", lambda function, mode=None, **rest: real(function, backend=backend, **rest))
    return made


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("retrieval", {}),
        ("text2semantic", {}),
        ("speech-lm", {"adapter": "lora"}),
        ("chat", {"train.precision": "bf16", "train.frozen": "bf16"}),
    ],
)
def test_blocks_compile_without_breaks_and_never_again_after_the_second_step(task, settings, graphs, tmp_path, capsys):
    job, _ = jobs.arguments(task, tmp_path / "job")
    job = jobs.changed(job, settings | {"train.steps": 7, "train.evaluate_every": 0})
    after_step = {}

    def count(event):
        if event.kind == "stepped":
            after_step[event.step] = len(graphs)

    graftwork.train(**jobs.changed(job, {"train.compile": True}), out=tmp_path / "run", callbacks=[count])
    assert "train.compile is" not in capsys.readouterr().err
    assert not counters["graph_break"]
    assert 1 < after_step[2] == after_step[7]
    assert all("graftwork.attention" in graph.code for graph in graphs[1:])  # the first only tries the compiler


def test_compiled_attention_trains_as_the_plain_one(graphs, tmp_path):
    job, _ = jobs.arguments("text2semantic", tmp_path / "job")
    job = jobs.changed(job, {"train.steps": 3, "train.evaluate_every": 0, "task.dropout": 0, "optimizer.eps": 1e-3})
    runs = [graftwork.train(**jobs.changed(job, {"train.compile": on}), out=tmp_path / str(on)) for on in (True, False)]
    assert_same_curve(*runs, 1e-4)


@pytest.mark.parametrize("task", ["chat", "text2semantic"])
def test_a_decoding_step_is_one_graph_and_gives_the_same_tokens(task, graphs, tmp_path):
    job, rows = jobs.arguments(task, tmp_path / "job")
    run = graftwork.train(**jobs.changed(job, {"train.steps": 1, "train.evaluate_every": 0}), out=tmp_path / "run")
    options = {"max_new_tokens": 12} if task == "chat" else {"max_frames": 12}
    for row in rows:
        assert run.predict([row], options | {"compile": True}) == run.predict([row], options)
    assert len(graphs) == 1
