"""Each layout gives the examples of its twin in OpenAI's form, and bad rows are named."""

import json

import pandas
import pytest
from tiny_chat import calling, turns, write_chat_base, write_rows

import graftwork
from graftwork import Source, UserError

SYSTEM = {"role": "system", "content": "Be brief."}
FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
CALLED = {"name": "add", "arguments": {"a": 1}}
WITH_A_CALL = {
    "messages": [
        *turns("q"),
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALLED}]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "Two."},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}


def read(task, data):
    kind, source = graftwork.component("task", task), Source(data)
    examples = [example.values for example in kind(kind.Settings(), None, None).read(source)]
    source.raise_problems()
    return examples


def sharegpt(*said):
    return [{"from": speaker, "value": text} for speaker, text in said]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"conversations": sharegpt(("human", "q"), ("gpt", "a")), "system": "Be brief."}, [SYSTEM, *turns("q", "a")]),
        ({"messages": [SYSTEM | {"role": "Developer "}, *turns("q", "a")], "prompt": "q"}, [SYSTEM, *turns("q", "a")]),
        ({"messages": turns([{"type": "text", "text": text} for text in "pq"], "a")}, turns("p\nq", "a")),
        ({"messages": [each | {"refusal": None, "annotations": []} for each in turns("q", "a")]}, turns("q", "a")),
        ({"Instruction": "Add.", "Input": "1, 2", "Output": 3}, turns("Add.\n\n1, 2", "3")),
        ({"instruction": "q", "input": "", "output": "a", "history": [["p", "b"]]}, turns("p", "b", "q", "a")),
        ({"input": "q", "output": "a"}, turns("q", "a")),
        ({"prompt": "[1]", "completion": '{"role": "chef"}'}, turns("[1]", '{"role": "chef"}')),
        (
            {"prompt": turns("p", "b", "q"), "completion": turns("", "a")[1:]},
            [*turns("p"), {"role": "assistant", "content": "b", "weight": 0}, *turns("q", "a")],
        ),
    ],
)
def test_a_layout_gives_these_messages(row, messages, tmp_path):
    assert read("chat", write_rows(tmp_path / "rows.jsonl", [row])) == [{"messages": messages}]


def test_tool_calls_are_the_same_in_every_layout(tmp_path):
    question, _, result, answer = WITH_A_CALL["messages"]
    function = {"name": "add", "arguments": '{"a": 1}'}
    said = ("human", "q"), ("function_call", json.dumps(CALLED)), ("observation", "2"), ("gpt", "Two.")
    called = {"role": "assistant", "content": None}
    rows = [
        WITH_A_CALL | {"messages": [question, called | {"tool_calls": [{"function": function}]}, result, answer]},
        {
            "messages": [question, called | {"function_call": function}, result | {"role": "function"}, answer],
            "functions": [FUNCTION],
        },
        {"conversations": sharegpt(*said), "tools": json.dumps([FUNCTION])},
    ]
    assert [read("chat", [row]) for row in rows] == [[WITH_A_CALL]] * 3


@pytest.mark.parametrize("suffix", ["parquet", "csv", "json"])
def test_other_files_give_the_examples_of_json_lines(suffix, tmp_path):
    other = json.loads(json.dumps(WITH_A_CALL).replace('"a"', '"b"'))  # Parquet gives each the other's fields
    rows = [WITH_A_CALL, other, {"messages": turns("né", 'a, "b"\nc')}]
    frame, file = pandas.DataFrame(rows), tmp_path / f"rows.{suffix}"
    if suffix == "csv":
        frame.map(json.dumps, na_action="ignore").to_csv(file, index=False, sep=";", encoding="utf-8-sig")
    elif suffix == "json":
        file.write_text(json.dumps(rows, indent=2))
    else:
        frame.to_parquet(file)
        assert read("chat", pandas.read_parquet(file)) == rows
    assert read("chat", file) == read("chat", frame) == rows


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be brief.", "question": "q", "chosen": "a", "rejected": "b"},
        {"system": "Be brief.", "prompt": "unused", "chosen": turns("q", "a"), "rejected": turns("q", "b")},
        {
            "conversations": sharegpt(("system", "Be brief."), ("human", "q")),
            "chosen": {"from": "gpt", "value": "a"},
            "rejected": {"from": "gpt", "value": "b"},
        },
    ],
)
def test_a_layout_gives_this_pair(row):
    assert read("dpo", [row]) == [{"chosen": [SYSTEM, *turns("q", "a")], "rejected": [SYSTEM, *turns("q", "b")]}]


def test_other_columns_are_refused_with_the_layouts():
    with pytest.raises(UserError, match=r"(?s)Columns found: text, label.*ShareGPT"):
        read("chat", [{"text": "q", "label": "a"}])


PAIR = {"prompt": "q", "chosen": "a", "rejected": "b"}
BROKEN_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{a: 1"}}]}
BAD_ROWS = {
    "chat": [
        ({"messages": "q"}, "there is no list of messages"),
        ({"messages": sharegpt(("narrator", "q"))}, 'message 1 has the role "narrator"'),
        ({"messages": turns([{"type": "image_url", "image_url": {"url": "a.png"}}], "a")}, "message 1 has a part"),
        ({"messages": [*turns("q"), BROKEN_CALL]}, 'message 2 calls "add" with arguments that are not'),
        ({"messages": [*turns("q"), calling("")]}, "message 2 has a tool call without a name"),
        ({"messages": turns("q", "a"), "tools": ["add"]}, "tool 1 is not a function"),
        ({"messages": turns("q", "a"), "tools": [FUNCTION]}, "the model's chat template has no place for tools"),
        ({"messages": [*turns("q"), calling("add")]}, "the model's chat template has no place for tool calls"),
        ({"messages": [*turns("q"), {"role": "assistant", "content": "a", "weight": 0}]}, "every answer has"),
    ],
    "dpo": [
        (PAIR | {"chosen": "b"}, "chosen and rejected must differ"),
        (PAIR | {"prompt": ""}, "prompt: message 1 has no"),
        ({"chosen": turns("f", "g"), "rejected": turns("x", "h")}, "chosen and rejected must differ"),
        (PAIR | {"chosen": turns("q")}, "chosen: the last message is not"),
        (PAIR | {"chosen": {"role": "assistant", "content": "a", "weight": 0}}, "chosen: the answer has the weight 0"),
        (PAIR | {"chosen": "<|end|>"}, "message 2 holds"),
    ],
}


@pytest.mark.parametrize(("task", "good"), [("chat", {"messages": turns("q", "a")}), ("dpo", PAIR)])
def test_bad_rows_are_told_together(task, good, cli, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [good, *(row for row, _ in BAD_ROWS[task])])
    result = cli("check", task, "--data", data, "--base", write_chat_base(tmp_path / "base"))
    assert result.code == 2
    for line, (_, cause) in enumerate(BAD_ROWS[task], start=2):
        assert f":{line}: {cause}" in result.err
