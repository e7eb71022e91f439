import copy

import pytest
import torch
import toy
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import graftwork
from graftwork import UserError
from graftwork_muon.optimizer import Muon, hidden_matrices


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.conv, self.mix = nn.Embedding(7, 4), nn.Conv1d(4, 6, 3), nn.Linear(6, 4)
        self.spell, self.lm_head, self.score = nn.Linear(4, 7), nn.Linear(4, 3), nn.Linear(4, 1)
        self.spell.weight = self.letters.weight


def build(model, **settings):
    groups = [{"params": list(model.parameters()), "lr": 0.01, "weight_decay": 0.1}]
    return Muon(Muon.Settings(**settings)).build(groups, model)


def set_gradients(parameters, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.numel(), generator=generator).view_as(parameter)


def hidden_names(model, exclude=()):
    hidden = hidden_matrices(model, exclude)
    return [name for name, parameter in model.named_parameters() if parameter in hidden]


def test_embeddings_heads_and_vectors_are_not_hidden():
    assert hidden_names(Net()) == ["conv.weight", "mix.weight"]
    assert hidden_names(Net(), ["c*v"]) == ["mix.weight"]
    with pytest.raises(UserError, match=r'"mixx" matches no layer.*Did you mean "mix"'):
        hidden_names(Net(), ["conv", "mixx"])


@pytest.mark.parametrize("settings", [{}, {"momentum": 0.5, "nesterov": False, "iterations": 3, "betas": (0.5, 0.6)}])
def test_it_equals_torchs_two_optimizers(settings):
    model = Net()
    ours, given = build(model, **settings), Muon.Settings(**settings)
    copies = {name: nn.Parameter(parameter.detach().clone()) for name, parameter in model.named_parameters()}
    copies["conv.weight"] = nn.Parameter(copies["conv.weight"].detach().flatten(1))
    hidden = ["conv.weight", "mix.weight"]
    options = {"momentum": given.momentum, "nesterov": given.nesterov, "ns_steps": given.iterations}
    theirs = [
        torch.optim.Muon(
            [copies[name] for name in hidden], weight_decay=0.1, adjust_lr_fn="match_rms_adamw", **options
        ),
        torch.optim.AdamW([p for name, p in copies.items() if name not in hidden], weight_decay=0.1, betas=given.betas),
    ]
    for step in range(3):
        set_gradients(model.parameters(), step)
        set_gradients(copies.values(), step)
        for optimizer in (ours, *theirs):
            for group in optimizer.param_groups:
                group["lr"] = 0.01 / (step + 1)
            optimizer.step()
    assert_close([p.flatten() for p in model.parameters()], [p.flatten() for p in copies.values()])


def test_a_kernel_in_another_memory_format_is_updated_alike():
    plain = nn.Conv2d(3, 4, 2)
    models = plain, copy.deepcopy(plain).to(memory_format=torch.channels_last)
    for model in models:
        optimizer = build(model)
        for step in range(2):
            set_gradients(model.parameters(), step)
            optimizer.step()
    assert_close(models[0].weight, models[1].weight)


def test_flattened_weights_are_refused():
    optimizer = build(nn.Linear(3, 3, bias=False))
    optimizer.param_groups[0]["params"] = [torch.zeros(9)]  # as ZeRO does
    with pytest.raises(UserError, match="Use ddp or fsdp"):
        optimizer.step()


def test_it_says_when_muon_has_nothing_to_do(capsys):
    build(nn.Embedding(3, 3))
    assert "AdamW updates everything" in capsys.readouterr().err


def test_conformance():
    from graftwork.testing import check_optimizer

    check_optimizer("muon")


def test_sharded_training_equals_one_process(tmp_path):
    """Orthogonalising each shard alone would change the updates by about their own size."""
    graftwork.register(toy.__file__)
    data = toy.write_words(tmp_path / "words.jsonl")
    settings = ["optimizer=muon", "task.dropout=0", "train.evaluate_every=0"]
    graftwork.train("toy", data, out=tmp_path / "start", settings=[*settings, "train.steps=0"])
    graftwork.train("toy", data, out=tmp_path / "one", settings=[*settings, "train.steps=3"])
    sharded = [*settings, "train.steps=3", "train.processes=2", "train.strategy=fsdp"]
    graftwork.train("toy", data, out=tmp_path / "two", settings=sharded)

    def stored(run, name):
        return load_file(max((tmp_path / run).glob(f"checkpoints/*/{name}.safetensors")))

    name = "blocks.0.qkv.weight"
    start, one, two = (stored(run, "model")[name] for run in ("start", "one", "two"))
    assert (one - two).norm() < 0.05 * (one - start).norm()
    one, two = (stored(run, "optimizer")[f"state/{name}/momentum_buffer"] for run in ("one", "two"))
    assert (one - two).norm() < 0.05 * one.norm()
