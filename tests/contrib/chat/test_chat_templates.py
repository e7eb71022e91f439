"""The chat templates of published models, as TRL ships them, on a tokenizer with a token for each byte."""

import importlib.metadata
import re

import pytest
from jobs.speech_lm import byte_tokenizer
from tiny_chat import calling, turns

from graftwork import UserError
from graftwork_chat.serving.tool_calls import CallFormat
from graftwork_hf import ChatTemplate

PROPERTIES = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "Ahead."}}
TOOLS = ChatTemplate.tools(
    {"name": "weather", "description": "Forecasts.", "parameters": {"type": "object", "properties": PROPERTIES}}
)


def tokenizer_of(family):
    file = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = file.read_text("utf-8")
    marks = re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", tokenizer.chat_template)
    tokenizer.add_tokens(sorted(set(marks)), special_tokens=True)
    return tokenizer


@pytest.mark.parametrize(
    ("family", "end", "sequences"),
    [
        ("llama3_1", "<|eot_id|>", 1),
        ("qwen2_5", "<|im_end|>", 1),
        ("gemma3", "<end_of_turn>", 1),
        ("phi3", "<|end|>", 1),
        ("glm4moe", "<|user|>", 1),  # the next turn's marker
        ("gptoss", "<|return|>", 2),  # an earlier answer ends with another token
        ("qwen3_5_nothink", "<|im_end|>", 2),  # an earlier answer loses its empty reasoning
        ("mistral_nemo", "</s>", 2),  # the system message moves to the latest question
    ],
)
def test_each_answer_is_learned_with_its_end_after_the_prompt_that_asks_for_it(family, end, sequences):
    tokenizer = tokenizer_of(family)
    messages = [{"role": "system", "content": "Be brief."}, *turns("One?", "First.", "Two?", "Second.")]
    encoded = ChatTemplate(tokenizer).sequences(messages)
    assert len(encoded) == sequences
    for (ids, learned), index in zip((encoded[0], encoded[-1]), (2, 4), strict=True):
        prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)["input_ids"]
        assert ids[: len(prompt)].tolist() == prompt and not learned[len(prompt) - 1]
        length = [*learned[len(prompt) :], False].index(False)
        assert tokenizer.decode(ids[len(prompt) :][:length]).endswith(messages[index]["content"] + end)


def test_an_answer_without_reasoning_is_learned_where_the_prompt_opens_it():
    tokenizer = tokenizer_of("nemotron_3_nano")
    ids, learned = ChatTemplate(tokenizer).encode(turns("One?", "First."))
    assert tokenizer.decode(ids[learned]) == "</think>First.<|im_end|>"


def test_reasoning_is_learned_in_every_turn_or_refused():
    messages = turns("One?", "First.", "Two?", "Second.")
    messages[1]["reasoning_content"] = "Hm."
    tokenizer = tokenizer_of("qwen3")
    (ids, learned), _ = ChatTemplate(tokenizer).sequences(messages)
    assert tokenizer.decode(ids[learned]) == "<think>\nHm.\n</think>\n\nFirst.<|im_end|>"
    with pytest.raises(UserError, match=r'leaves "Hm\." out of message 2'):
        ChatTemplate(tokenizer_of("qwen2_5")).sequences(messages)


@pytest.mark.parametrize(
    ("family", "end", "count"),
    [
        ("qwen3", "<|im_end|>", 2),
        ("llama3_1", "<|eot_id|>", 1),
        ("mistral_nemo", "</s>", 2),
        ("gptoss", "<|call|>", 1),
        ("qwen3_coder", "<|im_end|>", 2),
        ("glm4moe", "<|observation|>", 2),
    ],
)
def test_tool_calls_are_learned_with_their_end_and_read_back(family, end, count):
    tokenizer = tokenizer_of(family)
    template = ChatTemplate(tokenizer)
    arguments = [{"city": "12", "days": 2}, {"city": 'a "weather" {b}\nc'}][:count]
    answer = {"role": "assistant", "tool_calls": [calling("weather", **each)["tool_calls"][0] for each in arguments]}
    ids, learned = template.encode(template.messages([*turns("Rain?"), answer]), tools=TOOLS)
    assert tokenizer.decode(ids[-1]) == end and ids[-1] == template.end_of_tool_calls()
    call_format, written = CallFormat(template, tokenizer), tokenizer.decode(ids[learned][:-1])
    calls = call_format.read(written[written.index(call_format.marker) :], TOOLS)
    assert calls == [{"name": "weather", "arguments": each} for each in arguments]


def test_calls_that_cannot_be_read_back_are_refused():
    tokenizer = tokenizer_of("lfm2_2_5")  # it writes them as Python
    with pytest.raises(UserError, match="cannot read tool calls"):
        CallFormat(ChatTemplate(tokenizer), tokenizer)
