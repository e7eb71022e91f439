"""A random multilingual Whisper with a window of one second, and tones for it to hear."""

import string

import numpy as np
import soundfile
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES


def write_whisper(folder):
    languages = [f"<|{code}|>" for code in LANGUAGES]
    special = ["<|startoftranscript|>", *languages, "<|translate|>", "<|transcribe|>", "<|notimestamps|>"]
    ids = {token: index for index, token in enumerate([*string.ascii_lowercase, "Ġ", "<|endoftext|>", *special])}
    tokenizer = transformers.WhisperTokenizer(vocab=ids, merges=[], additional_special_tokens=special)
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(chunk_length=1), tokenizer).save_pretrained(
        folder
    )

    end = ids["<|endoftext|>"]
    tokens = {"decoder_start_token_id": end + 1, "pad_token_id": end, "bos_token_id": end, "eos_token_id": end}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        vocab_size=len(ids),
        d_model=16,
        max_source_positions=50,
        max_target_positions=16,
        init_std=0.1,
        begin_suppress_tokens=None,
        **tokens,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        max_length=16,
        suppress_tokens=list(range(end + 1, len(ids))),
        begin_suppress_tokens=[end - 1, end],  # so that it always says something
        is_multilingual=True,
        lang_to_id={token: ids[token] for token in languages},
        task_to_id={"transcribe": ids["<|transcribe|>"]},
        no_timestamps_token_id=ids["<|notimestamps|>"],
        **tokens,
    )
    model.save_pretrained(folder)
    return folder


def write_whisper_corpus(folder):
    words = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
    for number in range(len(words)):
        soundfile.write(folder / f"{number}.wav", 0.5 * np.sin(np.arange(8000) * (number + 1) / 20), 16_000)
    (folder / "list.txt").write_text("".join(f"{number}.wav|{word}\n" for number, word in enumerate(words)))
    return folder / "list.txt"
