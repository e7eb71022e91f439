"""Tiny random transformers models, saved as a user's model folder would be."""

import string

import torch
import transformers

WIDTHS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}


def tokenizer():
    characters = [*string.ascii_lowercase, *string.digits, *string.punctuation]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *(f"##{c}" for c in characters[:36])]
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def encoder(architecture="bert", seed=0, **changes):
    torch.manual_seed(seed)
    options = {"vocab_size": len(tokenizer()), "max_position_embeddings": 96, "initializer_range": 0.1}
    return transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(architecture, **WIDTHS | options | changes)
    )


def encoder_folder(folder, architecture="bert", seed=0):
    transformers.utils.logging.disable_progress_bar()
    encoder(architecture, seed).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
