"""A tiny job on a random causal language model."""

import torch
from jobs.speech import write_corpus

from graftwork import Sample


def byte_tokenizer(more=()):
    """259 tokens, and `more`; it begins each text with <s>."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *more]
    inner = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def write_base(folder, kind="llama", **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 259, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 160, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    if kind not in ("gpt2", "bloom"):
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8, "attention_dropout": 0.1}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | changes))
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def job(folder):
    codec = {"task.codebooks": 2, "task.codebook_size": 8, "task.takes": 2, "task.mel.bins": 16, "task.mel.hop": 256}
    rest = {"task.max_length": 64, "task.samples": 1, "schedule.warmup": 0, "optimizer.lr": 1e-2}
    return Sample(
        write_corpus(folder),
        base=str(write_base(folder / "base", tie_word_embeddings=True)),
        settings=codec | rest | {"train.batch_size": 6},
        rows=[{"text": "abc", "speaker": "ann"}, {"text": "edcbaa", "speaker": "bob"}],
    )
