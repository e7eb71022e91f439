"""Our own loop for Llama and its like, against transformers."""

import pytest
import torch
from jobs.speech_lm import write_base
from torch import nn
from transformers import AutoModelForCausalLM

from graftwork import Inference
from graftwork_cpu import int8
from graftwork_hf import generate, joined, llama
from graftwork_lora.layers import adapt

PROMPTS = [[1, 40, 41], [7], [1, *range(60, 75)]]


@pytest.mark.parametrize(
    ("kind", "changes", "is_ours"),
    [("qwen2", {}, True), ("qwen3", {}, True), ("mistral", {}, True), ("mistral", {"sliding_window": 4}, False)],
)
def test_tokens_are_those_of_transformers(kind, changes, is_ours, tmp_path, monkeypatch):
    monkeypatch.setattr("graftwork_hf.decoding._MIN_CAPACITY", 2)
    model = AutoModelForCausalLM.from_pretrained(write_base(tmp_path, kind, **changes))
    torch.manual_seed(0)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.5)  # norms and biases too, whose first values would hide a mistake
    limits, expected = [9, 3, 6], []
    for prompt, limit in zip(PROMPTS, limits, strict=True):
        ids = torch.tensor([prompt])
        with torch.no_grad():
            for _ in range(limit):
                ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(2)], 1)
        expected.append(ids[0, len(prompt) :].tolist())
    assert llama.suits(model, 30) == is_ours
    assert generate(model, PROMPTS, limits, ends=[]) == expected


@pytest.mark.skipif(not int8.is_native(), reason="needs AVX2")
@pytest.mark.parametrize("rows", [1, 20])
def test_joined_layers_in_int8_are_near_their_outputs_with_the_adapters_update(rows):
    torch.manual_seed(0)
    layers = nn.ModuleList([adapt(nn.Linear(256, 128), 4, 8, 0), nn.Linear(256, 192)])
    nn.init.normal_(layers[0].lora_B)
    inputs, inference = torch.randn(rows, 256), Inference("cpu", "int8")
    expected = torch.cat([layer(inputs) for layer in layers], 1)
    inference.place(layers)
    with inference.inferring():
        error = (joined(*layers)(inputs) - expected).norm() / expected.norm()
    assert 1e-4 < error < 0.02
