import pytest
import tiny
import torch
import transformers

from graftwork_retrieval.rerank.scoring import Reranker

QUERIES = ["abc", "de fg hij", "k", "abc"]
PASSAGES = ["abc def ghi jkl", "b", "cd ef " * 40, "fed cba ihg lkj"]


def classifier_folder(folder, architecture="bert", **changes):
    config = tiny.encoder(architecture, **{"num_labels": 1, "pad_token_id": 0} | changes).config
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.model_max_length = 64
    if getattr(config, "type_vocab_size", 0) < 2:
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("architecture", "changes", "is_packed"),
    [
        ("bert", {}, True),
        ("bert", {"num_labels": 2}, True),
        ("xlm-roberta", {"type_vocab_size": 1}, True),
        ("modernbert", {"classifier_pooling": "mean"}, True),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 16}, True),
        ("deberta-v2", {"pooler_hidden_size": 32}, False),
    ],
)
def test_scores_equal_those_of_transformers_one_pair_at_a_time(architecture, changes, is_packed, tmp_path):
    folder = classifier_folder(tmp_path, architecture, **changes)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(folder), []
    for pair in zip(QUERIES, PASSAGES, strict=True):
        logits = model(**tokenizer(*pair, truncation=True, return_tensors="pt")).logits[0].detach()
        expected.append(logits[0] if len(logits) == 1 else logits.softmax(0)[1].logit())
    reranker = Reranker(folder, device="cpu")
    torch.testing.assert_close(reranker.score(QUERIES, PASSAGES), torch.stack(expected), atol=1e-5, rtol=1e-4)
    assert (reranker.model._pooling is not None) == is_packed
