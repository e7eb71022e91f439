import copy

import pytest
import torch
import torch.nn.functional as F
import toy
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import graftwork
from graftwork import UserError
from graftwork_peft.adapters import Dora, Ia3

both = pytest.mark.parametrize("kind", [Dora, Ia3])
IDS = torch.tensor([[0, 3, 6, 2, 1], [5, 4, 4, 1, 0]])


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input) + 1


class Net(nn.Module):
    """Every kind of layer that is taken or passed over, a tied weight, a shared layer and one that starts at zero."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(7, 4, padding_idx=0), nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.conv, self.picture = nn.Conv1d(4, 6, 3, padding=2, dilation=2), nn.Conv2d(1, 2, 3, padding=1)
        self.gpt, self.zero, self.odd = Conv1D(4, 6), nn.Linear(4, 4), Doubled(4, 4)
        self.once = self.again = nn.Linear(4, 4)
        self.grouped = nn.Conv1d(6, 6, 1, groups=2)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 6, 1))
        self.block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        nn.init.zeros_(self.zero.weight)
        nn.init.normal_(self.gpt.weight)

    def forward(self, ids):
        states = self.normed(self.grouped(self.conv(self.embed(ids).mT))).mT
        states = self.gpt(self.picture(states[:, None]).mean(1))
        states = self.odd(self.again(self.once(states + self.zero(states))))
        return self.head(self.block(states))


def adapt(kind, model, defaults=("*",), **settings):
    adapter = kind(kind.Settings(**settings))
    adapter.attach(model.requires_grad_(False), defaults)
    return adapter


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@torch.no_grad()
def stir(model):
    for parameter in trainable(model).values():
        parameter.add_(0.2 * torch.randn_like(parameter))


@both
def test_it_starts_as_the_identity_and_takes_what_it_can(kind):
    model = Net()
    before, weights = model(IDS), set(model.parameters())
    adapt(kind, model)
    assert_close(model(IDS), before)
    assert {p for p in model.parameters() if not p.requires_grad} == weights
    taken = {name for name, layer in model.named_modules() if "base_layer" in layer._modules}
    assert taken == {"embed", "head", "conv", "picture", "gpt", "zero", "once", "block.linear1", "block.linear2"}
    assert model.again is model.once
    assert (model.conv.dilation, model.embed.num_embeddings) == ((2,), 7)


@both
@pytest.mark.parametrize("autocast", [False, True])
def test_every_added_weight_gets_a_gradient(kind, autocast):
    model = Net()
    adapt(kind, model)
    stir(model)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        model(IDS).float().square().mean().backward()
    assert [name for name, p in trainable(model).items() if not (p.grad.any() and p.grad.isfinite().all())] == []


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(Dora, {}), (Dora, {"targets": ["embed"]}), (Ia3, {}), (Ia3, {"targets": ["head"], "feed_forward": ["gpt"]})],
)
@torch.no_grad()
def test_merging_gives_the_plain_layers_with_equal_outputs(kind, settings):
    model, plain = Net().eval(), Net().eval()
    adapter = adapt(kind, model, **settings)
    stir(model)
    adapted, merged = model(IDS), copy.deepcopy(model)
    assert not torch.allclose(adapted, plain(IDS), atol=1e-2)
    adapter.merge(merged)
    assert_close(merged(IDS), adapted, atol=1e-4, rtol=1e-4)
    assert list(merged.state_dict()) == list(plain.state_dict())
    assert [type(m).__name__ for m in merged.modules()] == [type(m).__name__ for m in plain.modules()]


def test_dora_equals_its_formula():
    model = nn.Sequential(nn.Linear(6, 4))
    weight, bias = model[0].weight, model[0].bias
    adapt(Dora, model, rank=2, alpha=3)
    stir(model)
    down, up, lengths = trainable(model).values()
    inputs = torch.randn(3, 6)
    assert_close(model(inputs), F.linear(inputs, lengths[:, None] * F.normalize(weight + 1.5 * up @ down), bias))


def test_ia3_scales_outputs_or_inputs():
    model = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3))
    first, second = model
    adapt(Ia3, model, targets=["0"], feed_forward=["1"])
    stir(model)
    outputs, inputs = (scale.flatten() for scale in trainable(model).values())
    rows = torch.randn(3, 6)
    assert_close(model(rows), second(first(rows) * outputs * inputs))


@both
@pytest.mark.parametrize(("layer", "shape"), [(nn.Linear(4, 5), [4]), (nn.Conv1d(4, 5, 1), [4, 5])])
def test_an_input_needs_no_batch_axis(kind, layer, shape):
    model, inputs = nn.Sequential(layer), torch.randn(shape)
    adapt(kind, model)
    stir(model)
    assert_close(model(inputs), model(inputs[None])[0])


@both
@pytest.mark.parametrize(("target", "cause"), [("nothing", "matches no layer"), ("grouped", "is a Conv1d")])
def test_a_users_target_must_match(kind, target, cause):
    with pytest.raises(UserError, match=rf'(?s)"{target}" {cause}.*embed, head, conv'):
        adapt(kind, Net(), targets=["head", target])


def test_a_feed_forward_layer_must_be_linear():
    with pytest.raises(UserError, match=r'adapter\.feed_forward: "conv" is a Conv1d'):
        adapt(Ia3, Net(), feed_forward=["conv"])


@pytest.mark.parametrize("name", ["dora", "ia3"])
def test_a_run_with_new_rows_in_a_tied_weight_merges(name, tmp_path):
    graftwork.register(toy.__file__)
    old, new = (toy.write_words(tmp_path / f"{letters}.jsonl", 20, letters=letters) for letters in ("abcd", "abcdef"))
    graftwork.train("toy", old, out=tmp_path / "base", settings={"train.steps": 1})
    settings = {"train.steps": 3, "adapter": name, "adapter.targets": "embed,spell,qkv,head"}
    run = graftwork.train("toy", new, base=tmp_path / "base", out=tmp_path / "run", settings=settings)
    merged, batch = run.merged(), graftwork.pack([torch.arange(6)])
    assert_close(merged.spell(merged(*batch)), run.model.spell(run.model(*batch)), atol=1e-4, rtol=1e-4)
    assert merged.state_dict().keys() == run.task.build().state_dict().keys()


@pytest.mark.parametrize("name", ["dora", "ia3"])
def test_conformance(name):
    from graftwork.testing import check_adapter

    check_adapter(name)


@torch.no_grad()
def test_a_scaled_dora_update_is_the_average_with_the_base_in_every_kind_of_layer():
    model = Net()
    base = copy.deepcopy(model.state_dict())
    adapter = adapt(Dora, model)
    stir(model)
    trained = copy.deepcopy(model)
    for parameter, value in adapter.scaled_update(model, 0.3).items():
        parameter.copy_(value)
    adapter.merge(model)
    adapter.merge(trained)
    assert_close(model.state_dict(), {name: 0.7 * base[name] + 0.3 * w for name, w in trained.state_dict().items()})
