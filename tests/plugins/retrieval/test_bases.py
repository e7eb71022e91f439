"""Folders that sentence-transformers saves, against its own embeddings."""

import json
import shutil
import string

import peft
import pytest
import safetensors.torch
import tiny
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import graftwork
from graftwork import UserError
from graftwork_scale.lazy import on_disk

TEXTS = ["abc def", " Ghi,  jkl mno ", "line\n", "pq " * 400]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}{{ task[0] if task }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)


def causal_folder(folder, template=None, **options):
    """A Llama with a head, whose tokenizer has a token for each character, white space included."""
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *string.printable])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special | options)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), max_position_embeddings=600, **tiny.WIDTHS)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def dpr_folder(folder, architecture):
    config = transformers.DPRConfig(vocab_size=120, max_position_embeddings=96, **tiny.WIDTHS)
    getattr(transformers, architecture)(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def encoder(base, **options):
    return modules.Transformer(str(base), **options)


def mean():
    return modules.Pooling(32)


def dense():
    return modules.Dense(32, 12)


def causal(tmp, template=None, tokenizer=None, **options):
    folder = causal_folder(tmp / "llama", template, **tokenizer or {})
    return [encoder(folder, **options), modules.Pooling(32, "lasttoken")]


def t5(tmp):
    config = transformers.T5Config(vocab_size=120, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp / "t5")
    tiny.tokenizer().save_pretrained(tmp / "t5")
    return encoder(tmp / "t5", max_seq_length=50)


def with_adapter(base):
    module = encoder(base)
    module.model.add_adapter(peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False))
    return module


def one_backbone(base):
    shared = encoder(base)
    return modules.Router(
        {"query": [shared, mean(), dense()], "document": [shared, modules.Pooling(32, "max"), dense()]}
    )


def two_routes(base, tmp, names, **options):
    other = tiny.encoder_folder(tmp / "other", seed=1)
    return modules.Router({names[0]: [encoder(base), mean()], names[1]: [encoder(other), mean()]}, **options)


PROMPTS = {"query": "find: ", "document": "text: "}
MAPPED = {("query", None): "short", ("document", None): "long"}
FOLDERS = {
    "one backbone, a Dense per side": lambda base, tmp: {"modules": [one_backbone(base), modules.Normalize()]},
    "a Router after pooling": lambda base, tmp: {
        "modules": [encoder(base), mean(), modules.Router({"query": [dense()], "document": [dense()]})]
    },
    "mapped routes": lambda base, tmp: {"modules": [two_routes(base, tmp, ["long", "short"], route_mappings=MAPPED)]},
    "a default prompt": lambda base, tmp: {
        "modules": [encoder(base), mean()],
        "prompts": {"query": "find: ", "clustering": "group: "},
        "default_prompt_name": "query",
    },
    "a length per side": lambda base, tmp: {"modules": [encoder(base, query_length=6, document_length=11), mean()]},
    "a length for processing": lambda base, tmp: {
        "modules": [encoder(base, processing_kwargs={"text": {"max_length": 9}}), mean()]
    },
    "truncate_dim": lambda base, tmp: {"modules": [encoder(base), mean(), modules.Normalize()], "truncate_dim": 8},
    "causal, beyond 512 tokens": lambda base, tmp: {"modules": causal(tmp), "prompts": PROMPTS},
    "padded and cut on the left": lambda base, tmp: {
        "modules": causal(tmp, tokenizer={"padding_side": "left", "truncation_side": "left"}, max_seq_length=7)
    },
    "a chat template": lambda base, tmp: {"modules": causal(tmp, TEMPLATE, max_seq_length=40), "prompts": PROMPTS},
    "a chat template with options": lambda base, tmp: {
        "modules": causal(
            tmp,
            TEMPLATE.replace("m.content", "m.content[0].text"),
            query_length=30,
            processing_kwargs={"chat_template": {"add_generation_prompt": True}},
        )
    },
    "T5": lambda base, tmp: {"modules": [t5(tmp), mean(), dense()]},
    "a PEFT adapter": lambda base, tmp: {"modules": [with_adapter(base), mean()]},
}


def save(folder, **arguments):
    SentenceTransformer(device="cpu", **arguments).save(str(folder), create_model_card=False)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def embed(run, side, texts=TEXTS):
    return torch.tensor([output.values["embedding"] for output in run.predict(texts, {"side": side})])


def assert_reads_alike(run, folder, tasks=("query", "document"), **options):
    theirs = SentenceTransformer(str(folder), device="cpu")
    for side, task in zip(("query", "document"), tasks, strict=True):
        options |= {"convert_to_tensor": True, "normalize_embeddings": True}
        if side == task:
            expected = getattr(theirs, f"encode_{side}")(TEXTS, **options)
        else:
            expected = theirs.encode(TEXTS, task=task, **options)
        torch.testing.assert_close(embed(run, side), expected, atol=1e-4, rtol=0)


@pytest.fixture
def start(train, write):
    data = write("pairs.csv", "query,positive\na,b\nc,d\n")
    return lambda base, *settings, **more: train(data, "train.steps=0", "train.holdout=0", *settings, base=base, **more)


@pytest.fixture(scope="module")
def with_dense(base, tmp_path_factory):
    return save(tmp_path_factory.mktemp("dense") / "theirs", modules=[encoder(base), mean(), dense()])


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_gives_their_embeddings_and_so_does_its_export(name, base, start, tmp_path):
    folder = save(tmp_path / "theirs", **FOLDERS[name](base, tmp_path))
    run = start(folder)
    assert_reads_alike(run, folder)
    assert run.export("sentence-transformers", tmp_path / "out") < 1e-4


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_a_plain_causal_model_gives_its_last_token(template, start, tmp_path):
    folder = causal_folder(tmp_path / "llama", template)
    assert_reads_alike(start(folder), folder)


def test_the_older_spelling_of_length_and_lower_case(start, tmp_path):
    folder = save(tmp_path / "theirs", modules=causal(tmp_path), prompts={"query": "Find</s>"})
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 550, "do_lower_case": true}')
    assert_reads_alike(start(folder), folder)


def test_a_route_named_passage_is_for_documents(base, start, tmp_path):
    folder = save(tmp_path / "theirs", modules=[two_routes(base, tmp_path, ["query", "passage"])])
    assert_reads_alike(start(folder), folder, ("query", "passage"))


@pytest.mark.parametrize("adapter", ["lora", "null"])
def test_one_backbone_stays_one_in_training(adapter, base, train, beir, tmp_path):
    run = train(
        beir, f"adapter={adapter}", "optimizer.lr=1e-2", base=save(tmp_path / "theirs", modules=[one_backbone(base)])
    )
    assert run.model.tower("document").packed.is_packed
    assert run.model.tower("query").encoder is run.model.tower("document").encoder
    assert run.export("sentence-transformers", tmp_path / "out") < 1e-4
    with pytest.raises(UserError, match="only a part of its base"):
        run.export("peft", tmp_path / "adapter")
    again = train(beir, "train.steps=0", base=run.path, name="again")
    torch.testing.assert_close(embed(again, "document"), embed(run, "document"), atol=1e-5, rtol=0)


def test_an_encoder_that_pads_on_the_left_is_exported_to_pad_on_the_right(base, start, tmp_path):
    folder = shutil.copytree(base, tmp_path / "left")
    edit(folder / "tokenizer_config.json", padding_side="left")
    run = start(folder, "task.pooling=cls")
    run.export("sentence-transformers", tmp_path / "out")
    assert_reads_alike(run, tmp_path / "out")


@pytest.mark.parametrize("architecture", ["DPRQuestionEncoder", "DPRContextEncoder"])
def test_dpr_gives_its_own_embeddings(architecture, start, tmp_path):
    run = start(dpr_folder(tmp_path / "dpr", architecture))
    model = getattr(transformers, architecture).from_pretrained(tmp_path / "dpr")
    expected = model(**tiny.tokenizer()(TEXTS[:3], padding=True, return_tensors="pt")).pooler_output
    torch.testing.assert_close(embed(run, "document", TEXTS[:3]), expected, atol=1e-4, rtol=0)
    assert run.export("sentence-transformers", tmp_path / "out") < 1e-4


def test_an_adapter_of_a_language_model_is_merged_and_what_lies_beneath_must_not_change(start, tmp_path):
    beneath = causal_folder(tmp_path / "llama")
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(beneath), config)
    adapted.save_pretrained(tmp_path / "adapter")
    run = start(tmp_path / "adapter")
    ids = transformers.AutoTokenizer.from_pretrained(beneath)(TEXTS[:1], return_tensors="pt").input_ids
    expected = torch.nn.functional.normalize(adapted(ids, output_hidden_states=True).hidden_states[-1][:, -1])
    torch.testing.assert_close(embed(run, "query", TEXTS[:1]), expected, atol=1e-4, rtol=0)
    edit(beneath / "config.json", rms_norm_eps=0.1)
    with pytest.raises(UserError, match="beneath its adapter has changed"):
        graftwork.load(run.path).predict("a")


@pytest.mark.parametrize("name", ["one backbone, a Dense per side", "T5", "a PEFT adapter", "DPR"])
def test_a_base_can_be_built_without_its_weights_or_with_them_streamed(name, base, start, tmp_path):
    if name == "DPR":
        folder = dpr_folder(tmp_path / "dpr", "DPRContextEncoder")
    else:
        folder = save(tmp_path / "theirs", **FOLDERS[name](base, tmp_path))
    run = start(folder)
    expected = {key: tensor.shape for key, tensor in run.model.named_parameters()}
    for how in ({"with_weights": False}, {"defer": on_disk}):
        task = type(run.task)(run.task.settings, run.task.assets, graftwork.Base(str(folder), **how))
        assert {key: tensor.shape for key, tensor in task.build().named_parameters()} == expected


def test_the_weights_that_a_golden_retriever_adds_are_named(base, start, tmp_path, capsys):
    folder = shutil.copytree(base, tmp_path / "golden")
    weights = safetensors.torch.load_file(base / "model.safetensors") | {"layer_norm_layer.weight": torch.ones(32)}
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit(folder / "config.json", auto_map={"AutoModel": "hf.GoldenRetrieverModel"})
    start(folder)
    said = capsys.readouterr().err
    assert (said.count("layer_norm_layer"), said.count("GoldenRetrieverModel")) == (1, 1)


def test_a_cross_encoder_is_refused_unless_its_backbone_is_asked_for(base, start, tmp_path):
    CrossEncoder(str(base), device="cpu").save(str(tmp_path / "theirs"), create_model_card=False)
    with pytest.raises(UserError, match="this is a CrossEncoder"):
        start(tmp_path / "theirs")
    (tmp_path / "theirs/modules.json").unlink()
    with pytest.raises(UserError, match=r"cross-encoder.*task\.pooling=mean"):
        start(tmp_path / "theirs")
    assert embed(start(tmp_path / "theirs", "task.pooling=mean"), "query").shape == (4, 32)


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("sentence_bert_config.json", {"query_expansion": {"strategy": "fixed", "length": 8}}, "query_expansion"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("sentence_bert_config.json", {"config_kwargs": {"is_causal": False}}, "config_kwargs.is_causal"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, "attention"),
        ("config_sentence_transformers.json", {"prompts": ["a"]}, "damaged"),
        ("config_sentence_transformers.json", {"prompts": {"search_query": "q: "}}, "'task.query_prefix=q: '"),
        ("config_sentence_transformers.json", {"prompts": {"document": "", "passage": "p"}}, "task.document_prefix=p"),
        ("config_sentence_transformers.json", {"prompts": {"x": "y"}, "default_prompt_name": "x"}, "query_prefix=y"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(file, changes, named, with_dense, start, tmp_path):
    folder = shutil.copytree(with_dense, tmp_path / "theirs")
    edit(folder / file, **changes)
    with pytest.raises(UserError, match=named):
        start(folder)


def test_what_is_not_used_is_named_once(base, start, tmp_path, capsys):
    prompts = {"search_query": "q: ", "clustering": "c: "}
    folder = save(tmp_path / "theirs", modules=[encoder(base), mean()], prompts=prompts, similarity_fn_name="manhattan")
    edit(folder / "sentence_bert_config.json", novelty=1)
    start(folder, "task.query_prefix=q: ")
    said = capsys.readouterr().err
    assert [said.count(word) for word in ("clustering", "manhattan", "novelty", "search_query")] == [1, 1, 1, 0]


def test_a_run_without_a_stored_recipe_keeps_what_it_was_trained_with(start, tmp_path):
    """That was the default prompt on both sides, 512 tokens, no template and whole vectors; and the mean if plain."""
    prompts = {"prompts": {"query": "q: "}, "default_prompt_name": "query", "truncate_dim": 8}
    folder = save(tmp_path / "theirs", modules=causal(tmp_path, TEMPLATE), **prompts)
    model = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for base, prefix, pool in ((folder, "q: ", lambda x: x[-1]), (tmp_path / "llama", "", lambda x: x.mean(0))):
        path = start(base, "adapter=lora").path
        (path / "assets/recipe.json").unlink()
        rows = [torch.tensor([tokenizer(prefix + text).input_ids[:512]]) for text in TEXTS]
        expected = torch.nn.functional.normalize(torch.stack([pool(model(ids)[0][0]) for ids in rows]))
        for run in (graftwork.load(path), start(path, name="further")):
            torch.testing.assert_close(embed(run, "document"), expected, atol=1e-4, rtol=0)
