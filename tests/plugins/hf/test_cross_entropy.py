import pytest
import torch
import torch.nn.functional as F
from torch import nn

from graftwork.model import new_rows
from graftwork_hf import cross_entropy, losses


@pytest.fixture
def case(monkeypatch):
    monkeypatch.setitem(losses.LOGITS_AT_ONCE, "cpu", 7 * 11)
    torch.manual_seed(0)
    head = nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 11))
    head.out_features = 11
    head[0].bias.requires_grad_(False)
    return head, torch.randn(30, 6, requires_grad=True), torch.randint(11, (30,))


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 5e-2), (torch.float16, 1e-2)])
def test_loss_and_gradients_equal_torchs_with_few_logits_at_once(case, dtype, tolerance):
    head, states, labels = case
    wrt = [states, *(p for p in head.parameters() if p.requires_grad)]
    expected = F.cross_entropy(head(states), labels, reduction="sum")
    rows = []
    head.register_forward_hook(lambda _, inputs, logits: rows.append(len(logits)))
    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        total, _ = cross_entropy(head, states, labels)

    assert rows == [7, 7, 7, 7, 2]
    close = {"atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close(total, expected, **close)
    torch.testing.assert_close(torch.autograd.grad(0.3 * total, wrt), torch.autograd.grad(0.3 * expected, wrt), **close)


def test_no_logits_are_kept_for_backward(case):
    head, states, labels = case
    total, _ = cross_entropy(head, states, labels)
    assert [tuple(t.shape) for t in total.grad_fn.saved_tensors] == [(30, 6), (3, 6), (11, 3), (11,)]


@pytest.mark.parametrize("learning", [True, False])
@pytest.mark.parametrize("top", [5, 20])
def test_top_counts_also_with_fewer_classes(case, learning, top):
    head, states, labels = case
    with torch.set_grad_enabled(learning):
        _, hits = cross_entropy(head, states, labels, top)
    assert hits == (head(states).topk(min(top, 11)).indices == labels[:, None]).sum()


def test_no_label_costs_nothing(case):
    head, states, labels = case
    total, _ = cross_entropy(head, states[:0], labels[:0])
    total.backward()
    assert total == 0 and not head[1].weight.grad.any()


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 5e-2)])
def test_a_head_with_frozen_and_new_rows_gives_torchs_loss_and_gradients(case, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(losses, "_CLASSES_IN_BLOCK", 3)
    monkeypatch.setattr(losses, "_LOGITS_IN_CACHE", 2 * 11)
    (_, states, labels), head = case, nn.Linear(6, 11, bias=False).requires_grad_(False)
    new_rows.unfreeze(nn.Sequential(head), head.weight, 4)
    wrt = [states, *(p for p in head.parameters() if p.requires_grad)]
    expected = F.cross_entropy(states @ head.weight.T, labels, reduction="sum")
    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        total, _ = cross_entropy(head, states, labels)

    assert "InBlocks" in type(total.grad_fn).__name__ and wrt[1].shape == (7, 6)
    close = {"atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close(total, expected, **close)
    torch.testing.assert_close(torch.autograd.grad(0.3 * total, wrt), torch.autograd.grad(0.3 * expected, wrt), **close)
