"""Against fish-speech's single stack, written out here as plain formulas on its own state dict."""

import json

import pytest
import torch
import torch.nn.functional as F
from jobs.speech_lm import byte_tokenizer

from graftwork import UserError

D, HEADS, KV, E, N = 16, 4, 2, 4, 10


def write_checkpoint(folder, codebooks, old_names=False):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([] if codebooks else [f"<s:{code}>" for code in reversed(range(8))])
    tokenizer.save_pretrained(folder)
    size = len(tokenizer) + 5
    shapes = {"embeddings": (size + codebooks * N, D), "output": (size + codebooks * N, D), "norm": (D,)}
    block = {"attention.wqkv": ((HEADS + 2 * KV) * E, D), "attention.wo": (D, D), "attention_norm": (D,)}
    block |= {"ffn_norm": (D,), "feed_forward.w1": (24, D), "feed_forward.w3": (24, D), "feed_forward.w2": (D, 24)}
    shapes |= {f"layers.{layer}.{name}": shape for layer in range(2) for name, shape in block.items()}
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(shape, generator=generator) * 0.5 for name, shape in shapes.items()}
    stored = {f"model.{name}.weight": value for name, value in weights.items()} | {"model.freqs_cis": torch.ones(2)}
    for layer in ("model.layers.0.attention", "model.layers.1.attention") if old_names else ():
        parts = stored.pop(f"{layer}.wqkv.weight").split([HEADS * E, KV * E, KV * E])
        stored |= {f"{layer}.w{name}.weight": part for name, part in zip("qkv", parts, strict=True)}
    torch.save({"state_dict": stored}, folder / "step_1.ckpt")
    config = {"vocab_size": size, "n_head": HEADS, "n_local_heads": KV, "num_codebooks": codebooks, "codebook_size": N}
    (folder / "config.json").write_text(json.dumps(config))
    return weights, tokenizer, size


def reference_logits(w, size, rows):
    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w[name]

    def rotate(x):
        angles = torch.outer(torch.arange(len(x)), 10000 ** -(torch.arange(0, E, 2) / E))[:, None]
        cos, sin, even, odd = angles.cos().bfloat16(), angles.sin().bfloat16(), x[..., ::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(2)

    x = w["embeddings"][rows[0]]
    for k, row in enumerate(rows[1:]):
        x = x + w["embeddings"][size + k * N + row] * (row != 0)[:, None]
    for at in ("layers.0.", "layers.1."):
        qkv = (norm(x, at + "attention_norm") @ w[at + "attention.wqkv"].T).view(len(x), -1, E)
        q, k, v = qkv.split([HEADS, KV, KV], 1)
        k, v = rotate(k).repeat_interleave(HEADS // KV, 1), v.repeat_interleave(HEADS // KV, 1)
        scores = torch.einsum("the,she->hts", rotate(q), k) / E**0.5 + torch.full((len(x),) * 2, -torch.inf).triu(1)
        x = x + torch.einsum("hts,she->the", scores.softmax(-1), v).flatten(1) @ w[at + "attention.wo"].T
        h, w1, w2, w3 = norm(x, at + "ffn_norm"), *(w[f"{at}feed_forward.w{n}"] for n in "123")
        x = x + (F.silu(h @ w1.T) * (h @ w3.T)) @ w2.T
    return norm(x, "norm") @ w["output"].T


@pytest.mark.parametrize(("codebooks", "old_names"), [(2, False), (2, True), (0, False)])
def test_losses_and_accuracy_are_upstreams(codebooks, old_names, write_codes, train, tmp_path):
    weights, tokenizer, size = write_checkpoint(tmp_path / "fish", codebooks, old_names)
    data, codes = write_codes(codebooks or 1, speaker="ann")
    run = train("text2semantic", data, {"adapter": "lora", "train.steps": 0}, base=tmp_path / "fish")

    token, code = [], []
    for text, own in codes.items():
        prompt = tokenizer.encode(f"[INST] [SPK: ann] {text} [/INST]")
        spoken = [0] * len(own[0]) if codebooks else tokenizer.convert_tokens_to_ids([f"<s:{c}>" for c in own[0]])
        books = [[0] * len(prompt) + [c + 2 for c in book] + [1] for book in own[:codebooks]]
        rows = torch.tensor([[*prompt, *spoken, 2], *books])
        logits, labels, start = reference_logits(weights, size, rows[:, :-1]), rows[:, 1:], len(prompt) - 1
        token.append((logits[0 if codebooks else start :, :size], labels[0, 0 if codebooks else start :]))
        code.append((logits[start:, size:].reshape(-1, N), labels[1:, start:].T.flatten()) if codebooks else token[-1])
    token, code = ([torch.cat(part) for part in zip(*pairs, strict=True)] for pairs in (token, code))

    figures = run.evaluate(data)
    loss = F.cross_entropy(*token) + bool(codebooks) * F.cross_entropy(*code)
    accuracy = (code[0].topk(5).indices == code[1][:, None]).any(1).float().mean()
    assert [figures["loss"], figures["top_5_accuracy"]] == pytest.approx([loss.item(), accuracy.item()], 1e-5)
    assert len(run.predict("ab", {"max_frames": 3})[0].values["codes"]) == (codebooks or 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vocab_size": 7}, "do not fit"),
        ({"model_type": "dual_ar"}, r"dual-AR .* Only the single stack of fish-speech 0\.2"),
        ({"n_head": None}, "n_head"),
    ],
)
def test_another_checkpoint_is_refused(change, message, write_codes, train, tmp_path):
    write_checkpoint(folder := tmp_path / "fish", 2)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(UserError, match=message):
        train("text2semantic", write_codes()[0], {}, base=folder / "step_1.ckpt")


@pytest.mark.parametrize(
    ("key", "has_config", "message"),
    [
        ("codebook_output.weight", False, r"single stack of fish-speech 1\.0"),
        ("codebook_embeddings.weight", True, r"single stack of fish-speech 1\.0"),
        ("fast_norm.weight", False, "dual-AR"),
        ("layers.0.attention.wqkv.bias", True, r"another layout, such as layers\.0\.attention\.wqkv\.bias"),
        ("causal_mask", False, r"no config\.json .* vocab_size, n_head, num_codebooks.* write one"),
    ],
)
def test_the_layout_is_told_by_the_weights(key, has_config, message, write_codes, train, tmp_path):
    write_checkpoint(folder := tmp_path / "fish", 2)
    stored = torch.load(folder / "step_1.ckpt")["state_dict"]
    torch.save(stored | {f"model.{key}": torch.ones(2)}, folder / "step_1.ckpt")
    if not has_config:
        (folder / "config.json").unlink()
    with pytest.raises(UserError, match=message):
        train("text2semantic", write_codes()[0], {}, base=folder)


def test_an_unused_key_of_the_config_is_named(write_codes, train, tmp_path, caplog):
    write_checkpoint(folder := tmp_path / "fish", 2)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dim": D, "neft_alpha": 5}))
    train("text2semantic", write_codes()[0], {"train.steps": 0}, base=folder)
    assert "these keys are not used: neft_alpha\n" in caplog.text
