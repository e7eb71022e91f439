import copy
import gc
import re
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import graftwork
import graftwork_layers
from graftwork import UserError
from graftwork.registry import get_registry
from graftwork_layers import (
    Dense,
    Frozen,
    Layer,
    activation,
    collect_losses,
    feature_lengths,
    initialize,
    output_shape,
    penalty,
    periodic,
    sequence_mask,
    token_lengths,
)

PAGE = (Path(__file__).parents[3] / "docs" / "layers.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
SCALED = ["xavier_uniform", "xavier_normal", "kaiming_uniform", "kaiming_normal", "orthogonal"]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [(name, {}) for name in ["uniform", "normal", "ones", "zeros", "eye", *SCALED]]
    + [("constant", {"val": 0.3}), ("sparse", {"sparsity": 0.5}), ("xavier_normal", {"gain": 2})],
)
def test_initializers_are_torchs(name, arguments):
    torch.manual_seed(0)
    expected = getattr(nn.init, f"{name}_")(torch.empty(4, 6), **arguments)
    torch.manual_seed(0)
    assert_close(initialize(nn.Parameter(torch.empty(4, 6)), {"name": name, **arguments}).data, expected)


@pytest.mark.parametrize("name", ["dirac", "eye", "identity"])
def test_initializers_that_pass_the_input_on(name):
    inputs = torch.randn(2, 5)
    assert_close(Dense(5, 5, weight_initializer=name)(inputs), inputs)


@pytest.mark.parametrize("name", SCALED)
def test_a_bias_counts_as_a_row(name):
    torch.manual_seed(0)
    expected = getattr(nn.init, f"{name}_")(torch.empty(1, 6))[0]
    torch.manual_seed(0)
    assert_close(initialize(torch.empty(6), name), expected)


@pytest.mark.parametrize(
    ("name", "message"), [("constant", "'val'"), ("eye", r"shape \[3\]"), ("zero", 'Did you mean "zeros"')]
)
def test_an_initializer_that_cannot_work_says_why(name, message):
    with pytest.raises(UserError, match=message):
        initialize(torch.empty(3), name)


def test_lengths_and_masks():
    ids = torch.tensor([[5, 0, 2, 2], [2, 2, 2, 2]])
    assert token_lengths(ids, padding_id=2).tolist() == [2, 0]
    assert token_lengths(ids, padding_id=0).tolist() == [3, 4]
    assert feature_lengths(torch.tensor([[[1.0, -1], [0, -2], [0, 0]]])).tolist() == [2]
    assert_close(sequence_mask(torch.tensor([2, 0])), torch.tensor([[True, True], [False, False]]))
    assert_close(sequence_mask(torch.tensor([1]), 3, torch.float32), torch.tensor([[1.0, 0, 0]]))
    assert sequence_mask(torch.tensor([], dtype=torch.long)).shape == (0, 0)
    assert sequence_mask(torch.ones(2, device="meta"), 3).device.type == "meta"


def test_periodic():
    hours = torch.tensor([0, 6, 12, -4, 24 * 100_000 + 12])
    assert_close(periodic(hours, 24), torch.tensor([1, 0, -1, 0.5, -1]))


def test_penalties_cover_each_trainable_weight_once():
    model = nn.Sequential(nn.Linear(2, 1), nn.Linear(2, 1, bias=False))
    model[1].weight = model[0].weight = nn.Parameter(torch.tensor([[3.0, -4.0]]))
    model[0].bias.requires_grad_(False)
    assert penalty(model, "l1", l1=1).item() == 7
    assert penalty(model, "l2", l2=1).item() == 25
    both = penalty(model, "l1_l2")
    both.backward()
    assert both.item() == pytest.approx(0.32)
    assert_close(model[0].weight.grad, torch.tensor([[0.07, -0.09]]))
    with pytest.raises(UserError, match='no penalty "lasso"'):
        penalty(model, "lasso")


class Noisy(Layer):
    input_shape = (3,)

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, inputs):
        outputs = self.norm(inputs) + torch.rand(())
        if self.training:
            self.record_loss("size", torch.zeros(()))
            self.record_loss("size", outputs.sum())
        return outputs


def test_losses_are_collected_through_any_container_and_only_once():
    model = Noisy()
    model.inner = nn.ModuleDict({"a": nn.ModuleList([nn.Sequential(Noisy())])})
    model.plain = nn.Module()
    model.plain.held = Noisy()
    sums = [layer(torch.randn(4, 3)).sum() for layer in (model, model.inner.a[0], model.plain.held)]
    assert collect_losses(copy.deepcopy(model)) == {}
    losses = collect_losses(model)
    assert list(losses) == ["size", "inner.a.0.0.size", "plain.held.size"]
    assert_close(list(losses.values()), sums)
    assert all(loss.requires_grad for loss in losses.values())
    assert collect_losses(model) == {}


def test_a_new_forward_forgets_old_losses():
    layer = Noisy()
    layer(torch.randn(4, 3))
    layer.eval()(torch.randn(4, 3))
    assert collect_losses(layer) == {}


def test_shape_inference_leaves_no_trace():
    layer = Noisy()
    layer.asleep = nn.Dropout().eval()
    recorded = layer(torch.randn(4, 3)).sum()
    state, generator = copy.deepcopy(layer.state_dict()), torch.get_rng_state()
    assert layer.output_shape == (3,)
    assert_close(layer.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), generator)
    assert [module.training for module in layer.modules()] == [True, True, False]
    assert collect_losses(layer) == {"size": recorded}


def test_shapes_are_never_stale_and_keep_nothing_alive():
    dense = Dense(3, 4)
    assert (dense.input_shape, dense.output_shape, Dense(3, 1).output_shape) == ((3,), (4,), ())
    dense.linear = nn.Linear(3, 7)
    assert dense.double().output_shape == (7,)
    reference = weakref.ref(dense)
    del dense
    gc.collect(1)
    assert reference() is None


def test_shapes_of_other_modules():
    class Encoder(nn.Module):
        key = "encoder_output"

        def forward(self, inputs):
            return {self.key: inputs[:, :2]}

    assert output_shape(nn.Embedding(1, 4), [5], torch.long) == (5, 4)
    assert output_shape(Encoder(), [5]) == (2,)
    Encoder.key = "other"
    with pytest.raises(TypeError, match="encoder_output"):
        output_shape(Encoder(), [5])


def test_a_layer_knows_its_device_and_saves_nothing_for_it():
    assert Layer().to("meta").device.type == "meta"
    assert not Layer().state_dict()


def test_dense():
    dense = Dense(2, 1, weight_initializer="ones", bias_initializer={"name": "constant", "val": 0.5})
    assert_close(dense(torch.tensor([[1.0, 2.0]])), torch.tensor([3.5]))
    assert list(Dense(2, 3, bias=False).state_dict()) == ["linear.weight"]
    assert not Dense(2, 3).linear.bias.any()


def test_frozen_stays_in_eval_mode():
    model = nn.Sequential(Frozen(nn.BatchNorm1d(3)), Frozen(nn.Linear(3, 3).eval(), frozen=False))
    assert [wrapper.module.training for wrapper in model] == [False, True]
    model.train()(torch.randn(4, 3) + 5).sum().backward()
    assert not model[0].module.running_mean.any()
    assert [parameter.grad is not None for parameter in model.parameters()] == [False, False, True, True]
    assert not model.eval()[1].module.training


def test_every_public_name_is_documented():
    for name in graftwork_layers.__all__:
        assert getattr(graftwork_layers, name) and re.search(f"`{name}[(`]", PAGE), name


def test_the_documented_layer_works():
    names = {}
    exec(EXAMPLES[0], names)
    assert names["model"][0].output_shape == (4,)
    assert {name: loss.shape for name, loss in names["losses"].items()} == {"0.sparsity": (5,)}


def test_the_documented_plugin_adds_an_activation_and_an_initializer(tmp_path):
    (tmp_path / "my_layers.py").write_text(EXAMPLES[1])
    try:
        graftwork.register(tmp_path / "my_layers.py")
        assert activation("squared_relu")(torch.tensor([-2.0, 3.0])).tolist() == [0, 9]
        assert initialize(torch.empty(50), {"name": "signs", "size": 2}).unique().tolist() == [-2, 2]
    finally:
        get_registry.cache_clear()
