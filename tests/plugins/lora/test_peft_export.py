"""On an encoder inside a task's own module. Causal models and new rows are tested with `speech-lm`."""

import json

import peft
import pytest
import safetensors.torch
import torch
import toy
from torch import nn
from transformers import BertConfig, BertModel

import graftwork
from graftwork import UserError


class Encoding(toy.Toy):
    def build(self):
        return nn.ModuleDict({"encoder": BertModel.from_pretrained(self.base.name), "head": nn.Linear(8, 1, False)})

    def adapter_targets(self, model):
        return ["query", "output.dense", "word_embeddings"]

    def counts(self, batch):
        return {}

    def loss(self, model, batch, step):
        ids, packing, share = batch
        return (model["head"](packing.mean(model["encoder"](ids[None])[0][0]))[:, 0] - share).square()

    def penalty(self, model):
        return None


@pytest.fixture
def train(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=20, initializer_range=0.5, **sizes)).save_pretrained(tmp_path / "bert")
    data = toy.write_words(tmp_path / "words.jsonl", 10)

    def run(task=Encoding, base=tmp_path / "bert", **adapter):
        settings = {"adapter": "lora", "adapter.rank": 2, "adapter.alpha": 5, "train.steps": 3, "train.holdout": 0}
        settings |= {f"adapter.{name}": value for name, value in adapter.items()}
        return graftwork.train(task, data, base=base, out=tmp_path / "run", settings=settings)

    return run


@pytest.mark.parametrize("bias", ["none", "lora_only", "all"])
def test_peft_alone_gives_the_trained_encoder(bias, train, tmp_path):
    run, out, ids = train(bias=bias), tmp_path / "peft", torch.arange(9)[None]
    assert run.export("peft", out, {"base_model": run.task.base.name}) < 1e-5
    trained = run.model["encoder"](ids)[0]
    torch.testing.assert_close(peft.AutoPeftModel.from_pretrained(out)(ids)[0], trained)
    assert (BertModel.from_pretrained(tmp_path / "bert")(ids)[0] - trained).abs().max() > 0.01
    assert all(
        "lora_" in key or "bias" in key for key in safetensors.torch.load_file(out / "adapter_model.safetensors")
    )


def test_the_check_notices_a_wrong_scale(train, tmp_path):
    run, out = train(), tmp_path / "peft"
    run.export("peft", out)
    config = json.loads((out / "adapter_config.json").read_text())
    (out / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 2}))
    exporter = run.adapter.exporters()["peft"]
    assert exporter.verify(run, out) > exporter.tolerance


@pytest.mark.parametrize(
    ("options", "message"),
    [({"targets": ["query", "head"]}, "lies outside"), ({"task": toy.Toy, "base": None}, "is not one")],
)
def test_what_peft_cannot_hold_is_refused(options, message, train, tmp_path):
    with pytest.raises(UserError, match=message):
        train(**options).export("peft", tmp_path / "peft")
    assert not (tmp_path / "peft").exists()
