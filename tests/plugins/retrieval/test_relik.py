"""A retriever in the layout that ReLiK saves: a BERT whose pooled output goes through a LayerNorm."""

import json

import pytest
import safetensors.torch
import tiny
import torch
import torch.nn.functional as F

import graftwork


@pytest.mark.parametrize("projection", [None, 8])
def test_it_is_embedded_as_it_was_trained(projection, tmp_path, capsys):
    folder, encoder = tiny.encoder_folder(tmp_path / "e5-small-v2"), tiny.encoder().eval()
    sizes = {"layer_norm_layer": [32]} | ({"projection.0": [8, 32], "projection.1": [8]} if projection else {})
    own = {f"{name}.weight": torch.randn(size) for name, size in sizes.items()}
    own |= {f"{name}.bias": torch.randn(size[0]) for name, size in sizes.items()}
    safetensors.torch.save_file(encoder.state_dict() | own, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"projection_dim": projection}
    config |= {"architectures": ["GoldenRetrieverModel"], "auto_map": {"AutoModel": "hf.GoldenRetrieverModel"}}
    (folder / "config.json").write_text(json.dumps(config))

    rows = [{"query": f"who {name}", "positive": f"{name} bakes"} for name in ("ana", "bo", "cy", "di")]
    settings = ["train.steps=0", "train.holdout=0", "train.batch_size=2"]
    run = graftwork.train("retrieval", rows, base=folder, out=tmp_path / "run", settings=settings)
    expected = encoder(**tiny.tokenizer()("who bakes", return_tensors="pt"))[0].mean(1)[0]
    for name, size in sizes.items():
        weights = own[f"{name}.weight"], own[f"{name}.bias"]
        expected = F.linear(expected, *weights) if len(size) == 2 else F.layer_norm(expected, size, *weights, 1e-12)
    found = run.predict(["who bakes"], {"side": "query"})[0].values["embedding"]
    assert found == pytest.approx(expected.tolist(), abs=1e-3)
    assert run.export("sentence-transformers", tmp_path / "export") < 1e-4
    assert "auto_map" not in capsys.readouterr().err
