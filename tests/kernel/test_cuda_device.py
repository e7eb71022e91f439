"""What the CUDA device does around a model."""

import functools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from toy import Toy

from graftwork import DeviceSettings, Inference, to_device
from graftwork.builtin.devices import Cuda
from graftwork.training import step
from graftwork.training.objective import MicroBatch

pytestmark = pytest.mark.gpu


def test_an_inner_session_keeps_the_memory_fraction_and_none_empties_the_cache(monkeypatch):
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: pytest.fail("every served batch would pay for this"))
    device = Cuda(DeviceSettings(memory_fraction=0.5))
    with device.session(0, 1, "fp32"):
        with device.session(0, 1, "fp32"):
            pass
        assert torch.cuda.get_per_process_memory_fraction(0) == pytest.approx(0.5, abs=1e-3)
    assert torch.cuda.get_per_process_memory_fraction(0) == pytest.approx(1)


def test_a_deterministic_session_works_after_the_host_has_chosen_tf32(request):
    convolutions = torch.backends.cudnn.conv
    request.addfinalizer(functools.partial(setattr, convolutions, "fp32_precision", convolutions.fp32_precision))
    convolutions.fp32_precision = "ieee"
    with pytest.raises(RuntimeError), torch.backends.cudnn.flags():
        pass
    with Cuda(DeviceSettings(deterministic=True)).session(0, 1, "fp32"):
        assert torch.are_deterministic_algorithms_enabled()


def test_an_expanded_tensor_is_uploaded():
    assert to_device(torch.arange(3).expand(2, 3), "cuda").tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize(("capability", "precision"), [((9, 0), "bf16"), ((7, 5), "fp16"), ((6, 1), "fp32")])
def test_another_model_runs_on_the_processs_own_gpu_in_its_usual_precision(capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    inference = Inference(torch.device("cuda", 2))
    assert (inference.device.index, inference.precision) == (2, precision)


def test_a_head_is_padded_inside_its_product_alone():
    widths = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            result = operator(*arguments, **keywords or {})
            if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                widths.extend(result.shape)
            return result

    head, states, results = nn.Linear(16, 259).cuda(), torch.randn(64, 16, device="cuda"), []
    for _ in ("plain", "padded"):
        widths.clear()
        with Watching():
            with torch.autocast("cuda", torch.bfloat16):
                logits = head(states)
            results.append([logits, *torch.autograd.grad(logits.float().square().sum(), [*head.parameters()])])
        Cuda(DeviceSettings()).tune(head)
    assert 264 in widths and 259 not in widths
    assert head.weight.shape == (259, 16)
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


def test_the_next_batch_is_uploaded_before_the_step_waits_for_the_device(train, monkeypatch):
    order, upload, wait = [], MicroBatch.on, step._add_up

    def uploading(micro, device):
        order.extend([] if micro._is_uploaded else ["upload"])
        return upload(micro, device)

    monkeypatch.setattr(MicroBatch, "on", uploading)
    monkeypatch.setattr(step, "_add_up", lambda *arguments: order.append("wait") or wait(*arguments))
    train("run", "device=cuda", "train.steps=3", "train.evaluate_every=0", task=Toy)
    assert order == ["upload", "upload", "wait", "upload", "wait", "wait"]
