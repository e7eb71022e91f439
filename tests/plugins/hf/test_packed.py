import pytest
import tiny
import torch

import graftwork
from graftwork import Base, UserError
from graftwork_hf import Packed, load_model, load_tokenizer, pin_revision, read_json

SPECIAL = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
ARCHITECTURES = [
    ("bert", {}, True),
    ("roberta", {}, True),
    ("llama", {"num_key_value_heads": 1}, True),
    ("gpt2", SPECIAL, True),
    ("mistral", {"num_key_value_heads": 1, "sliding_window": 8}, True),
    ("modernbert", {"local_attention": 16, "cls_token_id": 2, "sep_token_id": 3, **SPECIAL}, True),
    ("mpnet", {}, False),
    ("deberta-v2", {}, False),
]


@pytest.mark.parametrize(("architecture", "changes", "packs"), ARCHITECTURES)
@pytest.mark.parametrize("lengths", [[5, 1, 8, 8], [30, 3, 21]])
def test_outputs_and_gradients_equal_those_of_each_sequence_alone(architecture, changes, packs, lengths, monkeypatch):
    monkeypatch.setattr("graftwork_hf.packed._ROWS_ON_CPU", 12)
    model, reference = (tiny.encoder(architecture, **changes).eval() for _ in range(2))
    sequences = [torch.randint(5, 60, [length]) for length in lengths]
    packed = Packed(model)
    ours = packed(*graftwork.pack(sequences))
    theirs = torch.cat([reference(input_ids=ids[None])[0][0] for ids in sequences])

    assert packed.is_packed == packs
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    direction = torch.randn_like(ours)
    ours.backward(direction)
    theirs.backward(direction)
    grads = [each.get_input_embeddings().weight.grad for each in (model, reference)]
    torch.testing.assert_close(*grads, atol=2e-3, rtol=1e-3)


def test_the_model_still_honours_a_padding_mask():
    model, reference = tiny.encoder().eval(), tiny.encoder().eval()
    Packed(model)
    inputs = {"input_ids": torch.randint(5, 60, [2, 6]), "attention_mask": torch.tensor([[1] * 6, [1, 1, 0, 0, 0, 0]])}
    torch.testing.assert_close(model(**inputs)[0], reference(**inputs)[0])


def test_the_fallback_is_said_once(capsys):
    from graftwork_hf.packed import _log_fallback_once

    _log_fallback_once.cache_clear()
    for _ in range(2):
        Packed(tiny.encoder("mpnet"))
    assert capsys.readouterr().err.count("length-sorted padded") == 1


def test_dropout_zero_turns_all_of_it_off(tmp_path):
    from transformers import AutoModel

    model = load_model(AutoModel, Base(str(tiny.encoder_folder(tmp_path))), dropout=0).train()
    ids = torch.randint(5, 60, [1, 20])
    assert torch.equal(model(ids)[0], model(ids)[0])


def test_a_folder_without_a_model_or_a_tokenizer_is_named(tmp_path):
    from transformers import AutoModel

    with pytest.raises(UserError, match="cannot load its configuration"):
        load_model(AutoModel, Base(str(tmp_path)))
    tiny.encoder().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="tokenizer"):
        load_tokenizer(Base(str(tmp_path)))


def test_no_network_and_an_unknown_name_are_told_apart(monkeypatch, capsys):
    import huggingface_hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="cannot be reached, and there is no cached copy"):
        pin_revision("graftwork/absent")

    def refuse(*_, **__):
        answer = OSError()
        answer.response = type("Response", (), {"status_code": 404})
        raise LocalEntryNotFoundError("") from answer

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(UserError, match="has no such model"):
        pin_revision("graftwork/absent")
    assert read_json(Base("graftwork/absent", "a" * 40), "modules.json") is None
    assert capsys.readouterr().err == ""


def test_a_cached_model_works_offline(tmp_path, monkeypatch, capsys):
    import huggingface_hub
    from transformers import AutoModel

    repository, commit = tmp_path / "models--graftwork--tiny", "a" * 40
    tiny.encoder_folder(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    base = Base("graftwork/tiny", pin_revision("graftwork/tiny"))
    assert (base.revision, load_model(AutoModel, base).config.hidden_size) == (commit, 32)
    assert read_json(base, "modules.json") is None
    assert "modules.json is not cached" in capsys.readouterr().err
