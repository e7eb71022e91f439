"""`task.liger`, with the real kernels on a GPU or in Triton's interpreter, and elsewhere with formulas."""

import os
import sys
import types
from collections import Counter

import jobs
import numpy as np
import pytest
import torch.nn.functional as F
from runs import assert_same_curve
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import graftwork
from graftwork import UserError

MODULE = "liger_kernel.transformers.functional"
FORMULAS = {
    "liger_rms_norm": lambda x, weight, eps, in_place: F.rms_norm(x, weight.shape, weight, eps),
    "liger_swiglu": lambda gate, up: F.silu(gate) * up,
    "liger_rope": apply_rotary_pos_emb,
    "liger_cross_entropy": F.cross_entropy,
}


@pytest.fixture
def train(tmp_path):
    job, _ = jobs.arguments("chat", tmp_path / "job")
    job = jobs.changed(job, {"train.steps": 2, "train.evaluate_every": 0, "optimizer": "sgd", "adapter": "none"})
    return lambda liger, **more: graftwork.train(
        **jobs.changed(job, {"task.liger": liger, **more}), out=tmp_path / str(liger)
    )


def test_each_kernel_is_used_in_training_and_none_afterwards(train, monkeypatch):
    calls = Counter()

    def counted(name):
        return lambda *arguments, **options: calls.update([name]) or FORMULAS[name](*arguments, **options)

    monkeypatch.setitem(sys.modules, MODULE, types.SimpleNamespace(**{name: counted(name) for name in FORMULAS}))
    run = train(True)
    assert calls.keys() == FORMULAS.keys() and min(calls.values()) >= 3  # the check, and both steps
    monkeypatch.setitem(sys.modules, MODULE, None)
    assert_same_curve(run, train(False), 1e-5)
    assert run.predict(["What follows 7?"], {"max_new_tokens": 2})


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, "graftwork install liger"),
        (types.SimpleNamespace(**FORMULAS | {"liger_swiglu": lambda a, b: F.silu(a) * b.detach() + 0 * b}), "SwiGLU"),
    ],
)
def test_a_missing_or_wrong_kernel_is_refused_before_the_first_step(module, message, train, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, MODULE, module)
    with pytest.raises(UserError, match=message):
        train(True)
    assert not list(tmp_path.glob("True/checkpoints/*"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_gpu])])
def test_the_real_kernels_train_as_the_plain_layers(device, train, monkeypatch):
    if device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs TRITON_INTERPRET=1")
    pytest.importorskip(MODULE)
    if device == "cpu":  # the interpreter lacks CUDA's libdevice, and passes floats as Python's
        language = pytest.importorskip("triton.language")
        monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: 1 / language.sqrt(x))
        interpreter = pytest.importorskip("triton.runtime.interpreter")
        convert = interpreter._implicit_cvt

        def with_floats(value):
            if not isinstance(value, float):
                return convert(value)
            return language.tensor(interpreter.TensorHandle(np.float32([value]), language.float32), language.float32)

        monkeypatch.setattr(interpreter, "_implicit_cvt", with_floats)
    assert_same_curve(train(True, device=device), train(False, device=device), 1e-3)
