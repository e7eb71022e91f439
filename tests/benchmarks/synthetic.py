"""Random-weight models of real shapes, and data for them. Speed and memory depend on neither, and need no network."""

import json
import random
import string

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

LLAMAS = {
    # width, feed-forward, layers, heads, key heads, vocabulary
    "tiny": (64, 128, 2, 4, 2, 300),
    "200m": (1024, 2816, 15, 16, 4, 32_000),
    "500m": (1536, 4096, 18, 12, 4, 32_000),
    "1b": (2048, 8192, 16, 32, 8, 32_000),
}
TINY_BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
RATE = 22_050


def write_llama(folder, size):
    """In bf16, as such models are published, with tied embeddings. Its tokenizer reads bytes."""
    width, feed_forward, layers, heads, key_heads, vocabulary = LLAMAS[size]
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=feed_forward,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"unused{number}" for number in range(len(tokens), vocabulary)]
    inner = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)


def write_bert(folder, tiny):
    """BERT-base, unless `tiny`. Each word of `write_pairs` is one token."""
    config = transformers.BertConfig(vocab_size=500, **TINY_BERT) if tiny else transformers.BertConfig()
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens += [f"w{number}" for number in range(config.vocab_size - len(tokens))]
    transformers.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)}).save_pretrained(folder)


def write_pairs(folder, count, longest):
    """In BEIR's layout. Passages have from a quarter of `longest` words to all of them."""
    rng = random.Random(0)

    def write(name, fewest, most):
        texts = (" ".join(f"w{rng.randrange(400)}" for _ in range(rng.randint(fewest, most))) for _ in range(count))
        rows = (json.dumps({"_id": f"{name}{number}", "text": text}) + "\n" for number, text in enumerate(texts))
        (folder / f"{name}.jsonl").write_text("".join(rows))

    (folder / "qrels").mkdir(parents=True)
    write("corpus", longest // 4, longest)
    write("queries", 6, 16)
    judged = "".join(f"queries{number}\tcorpus{number}\t1\n" for number in range(count))
    (folder / "qrels/train.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judged}")


def write_clips(folder, count, longest):
    """Noise in LJSpeech's layout, from a fifth of `longest` seconds to all of them, with 15 letters a second."""
    import soundfile

    rng, lines = np.random.RandomState(0), []
    (folder / "wavs").mkdir(parents=True)
    for number in range(count):
        seconds = rng.uniform(longest / 5, longest)
        soundfile.write(folder / f"wavs/{number}.wav", rng.normal(0, 0.1, round(seconds * RATE)), RATE)
        text = "".join(rng.choice(list(string.ascii_lowercase), round(15 * seconds)))
        lines.append(f"{number}|{text}|{text}\n")
    (folder / "metadata.csv").write_text("".join(lines))
