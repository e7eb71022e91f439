import json

import pytest
import tiny
import torch
from broken_exports import assert_check_notices, assert_no_paths
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer

import graftwork

TEXTS = ["abc def", "Ghi, jkl mno pqr stu", "a " * 200]


def assert_same_embeddings(run, theirs):
    for side, encode in (("query", theirs.encode_query), ("document", theirs.encode_document)):
        ours = torch.tensor([output.values["embedding"] for output in run.predict(TEXTS, {"side": side})])
        torch.testing.assert_close(ours, encode(TEXTS, convert_to_tensor=True), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_base_is_read_as_sentence_transformers_reads_it(include_prompt, base, train, beir, tmp_path):
    modes = ["mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    stages = [
        modules.Transformer(str(base), max_seq_length=40),
        modules.Pooling(32, modes, include_prompt=include_prompt),
    ]
    stages += [modules.Dense(192, 12, use_residual=True), modules.LayerNorm(12), modules.Normalize()]
    theirs = SentenceTransformer(modules=stages, prompts={"query": "find: ", "document": "text: "}, device="cpu")
    theirs.save(str(tmp_path / "theirs"), create_model_card=False)
    run = train(beir, "train.steps=0", base=tmp_path / "theirs")
    assert_same_embeddings(run, theirs)
    assert run.export("sentence-transformers", tmp_path / "out") < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        ["adapter=lora", "task.query_prefix=q: ", "task.document_prefix=d: ", "task.pooling=cls"],
        ["task.separate_towers=true", "task.layer_norm=true", "task.projection=8", "task.similarity=dot"],
        ["task.query_length=6", "task.max_length=20"],
    ],
)
def test_an_export_gives_the_trained_embeddings_and_serves_as_a_base(settings, train, beir, cli, tmp_path):
    run = train(beir, "optimizer.lr=1e-2", *settings)
    assert cli("export", run.path, "--format", "sentence-transformers", "--out", tmp_path / "out").code == 0
    theirs = SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert_same_embeddings(run, theirs)
    assert_same_embeddings(train(beir, "train.steps=0", base=tmp_path / "out", name="again"), theirs)
    card = (tmp_path / "out/README.md").read_text()
    assert (f"| ndcg@10 | {run.best()[1]:.4f} |" in card, str(tmp_path.parent) in card) == (True, False)


def test_a_model_that_cannot_be_packed_trains_and_exports(train, beir, tmp_path):
    run = train(beir, "adapter=lora", base=tiny.encoder_folder(tmp_path / "mpnet", "mpnet"))
    out = tmp_path / "out"
    assert run.export("sentence-transformers", out) < 1e-4
    assert_no_paths(out, tmp_path.parent)
    assert_check_notices(run, "sentence-transformers", out, out / "model.safetensors", ["shuffled", "nan"])


def test_onnx_holds_each_tower_and_what_feeds_it(train, beir, tmp_path):
    run = train(
        beir,
        "adapter=lora",
        "optimizer.lr=1e-2",
        "task.separate_towers=true",
        "task.query_prefix=q: ",
        "task.pooling=max",
    )
    assert run.export("onnx", tmp_path / "out") < 1e-4
    about = json.loads((tmp_path / "out/retrieval.json").read_text())
    assert (about["query"]["graph"], about["query"]["prefix"], about["document"]["prefix"]) == ("query.onnx", "q: ", "")
    assert_no_paths(tmp_path / "out", tmp_path.parent)
    assert_check_notices(run, "onnx", tmp_path / "out", tmp_path / "out/document.onnx", ["shuffled", "silent", "nan"])


def test_the_adapter_alone_goes_to_peft(train, beir, tmp_path, capsys):
    run = train(beir, "adapter=lora", "optimizer.lr=1e-2")
    out = tmp_path / "out"
    assert run.export("peft", out) < 1e-4
    assert "base_model=NAME_OR_PATH" in capsys.readouterr().err
    assert_no_paths(out, tmp_path.parent)
    assert_check_notices(run, "peft", out, out / "adapter_model.safetensors", ["shuffled", "zeroed"])
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(TEXTS) == tiny.tokenizer()(TEXTS)


def test_predict_merges_the_adapter_and_an_int8_graph_is_near_it(train, beir, tmp_path):
    import onnx

    run = graftwork.load(train(beir, "adapter=lora", "optimizer.lr=1e-2").path, checkpoint="last")
    predicted = torch.tensor([output.values["embedding"] for output in run.predict(TEXTS)])
    assert not [name for name, _ in run.predictor.named_parameters() if "lora" in name]
    assert [name for name, _ in run.model.named_parameters() if "lora" in name]
    torch.testing.assert_close(predicted, run.task.embed(run.model, TEXTS, "query"))

    assert 1e-4 < run.export("onnx", tmp_path / "small.onnx", ["precision=int8"]) < 0.05
    assert "MatMulInteger" in {node.op_type for node in onnx.load(tmp_path / "small.onnx").graph.node}
    faults = ["shuffled", "zeroed", "silent", "halved"]
    assert_check_notices(run, "onnx", tmp_path / "small.onnx", tmp_path / "small.onnx", faults, {"precision": "int8"})
