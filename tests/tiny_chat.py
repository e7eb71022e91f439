"""A tiny random causal model with a chat template."""

import json

from jobs.speech_lm import byte_tokenizer, write_base

TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|end|>{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
"""Its `generation` marks let transformers say by itself which tokens are the assistant's."""

WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for message in messages %}<s>{{ message.role }}\n"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }}"
    "{% for call in message.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|end|>{% endif %}{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def chat_tokenizer(template=TEMPLATE):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    tokenizer.chat_template = template
    return tokenizer


def write_chat_base(folder, template=TEMPLATE, **sizes):
    write_base(folder, vocab_size=260, attention_dropout=0.0, **sizes)
    chat_tokenizer(template).save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def calling(name, **arguments):
    """An answer that calls a tool, as OpenAI writes it."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": "call12345", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def turns(*texts):
    """The user and the assistant speak in turn."""
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
