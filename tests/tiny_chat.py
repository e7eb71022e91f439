"""A tiny random causal model with a chat template."""

from jobs.speech_lm import byte_tokenizer, write_base

TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|end|>{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
"""Its `generation` marks let transformers say by itself which tokens are the assistant's."""


def chat_tokenizer(template=TEMPLATE):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    tokenizer.chat_template = template
    return tokenizer


def write_chat_base(folder):
    write_base(folder, vocab_size=260, attention_dropout=0.0)
    chat_tokenizer().save_pretrained(folder)
    return folder


def turns(*texts):
    """The user and the assistant speak in turn."""
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
