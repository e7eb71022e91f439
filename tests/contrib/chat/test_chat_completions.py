"""OpenAI's own client, against a real server whose tiny model has learned its answers by heart."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import openai
import pytest
from tiny_chat import WITH_TOOLS, calling, turns, write_chat_base, write_rows

import graftwork
from graftwork_serve import calls
from graftwork_serve.app import build_app
from graftwork_serve.limits import Limits
from graftwork_serve.listening import listen, resolve, url_of
from graftwork_serve.server import Server
from graftwork_serve.service import Service

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
ANSWER = "né 🙂 to be"
ADDING = [*turns("1+2"), calling("add", a=1), {"role": "tool", "content": "3"}, turns("", "Three")[1]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    base = write_chat_base(folder / "base", WITH_TOOLS, hidden_size=32, max_position_embeddings=400)
    rows = [{"messages": turns("hi", ANSWER)}, {"messages": ADDING, "tools": TOOLS}]
    rows.append({"messages": turns("hi", "a <ca b"), "tools": TOOLS})
    settings = {"adapter": "none", "train.steps": 100, "optimizer.lr": 0.02, "train.holdout": 0}
    data = write_rows(folder / "rows.jsonl", rows)
    run = graftwork.load(graftwork.train("chat", data, base=base, out=folder / "tiny", settings=settings).path)
    with Service(run, [], Limits()) as service, listen(resolve("127.0.0.1", 0)) as listener:
        uvicorn = Server(build_app(service, None, local_only=True), service, 60)
        url, http = url_of(listener), openai.DefaultHttpxClient(trust_env=False, verify=False)
        thread = threading.Thread(target=uvicorn.run, args=[[listener]])
        thread.start()
        with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=http) as client:
            yield SimpleNamespace(client=client, run=run, service=service, url=url)
        uvicorn.should_exit = True
        thread.join()


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    """Gives a completion. The client itself joins the chunks of a streamed one."""

    def ask(messages=None, **fields):
        fields |= {"model": "any", "messages": messages or turns("hi")}
        if request.param == "whole":
            return server.client.chat.completions.create(**fields)
        with server.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
            return stream.until_done().current_completion_snapshot

    return ask


def said(completion):
    (choice,) = completion.choices
    return choice.message.content, choice.finish_reason


def test_an_answer_has_its_text_reason_and_usage(ask, server):
    completion = ask(user="ann", n=1, frequency_penalty=0.0, stop=None, max_tokens=4096)
    assert said(completion) == (ANSWER, "stop")
    prompt = server.run.task.tokenizer.apply_chat_template(turns("hi"), add_generation_prompt=True)["input_ids"]
    usage, written = completion.usage, len(ANSWER.encode()) + 1
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), written)
    assert usage.total_tokens == len(prompt) + written
    assert [completion.model] == [model.id for model in server.client.models.list()] == ["tiny"]


@pytest.mark.parametrize(
    ("fields", "text", "reason", "tokens"),
    [
        ({"max_tokens": 3}, "né", "length", 3),
        ({"max_completion_tokens": 4}, "né ", "length", 4),
        ({"stop": " to"}, "né 🙂", "stop", 11),
        ({"stop": ["be", "🙂 t"]}, "né ", "stop", 10),
        ({"stop": ["to bx", "bee"]}, ANSWER, "stop", 15),
    ],
)
def test_limits_and_stop_sequences_end_it(ask, fields, text, reason, tokens):
    completion = ask(**fields)
    assert said(completion) == (text, reason) and completion.usage.completion_tokens == tokens


def test_sampling_is_that_of_predict_and_varies_without_a_seed(ask, server):
    (expected,) = server.run.predict("hi", {"temperature": 2, "seed": 5, "max_new_tokens": 12})
    assert said(ask(temperature=2, seed=5, max_tokens=12))[0] == expected.values["text"] != ANSWER
    assert len({said(ask(turns("???"), temperature=2, max_tokens=12)) for _ in range(4)}) > 1


def test_a_tool_is_called_and_its_result_is_used(ask):
    (choice,) = ask(turns("1+2"), tools=TOOLS).choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1})
    result = {"role": "tool", "tool_call_id": call.id, "content": "3"}
    assert said(ask([*turns("1+2"), choice.message, result], tools=TOOLS)) == ("Three", "stop")


def test_text_that_is_no_whole_call_stays_text(ask):
    assert said(ask(tools=TOOLS)) == ("a <ca b", "stop")
    assert said(ask(turns("1+2"), tools=TOOLS, max_tokens=10)) == ('<call>{"na', "length")
    assert said(ask(tools=TOOLS, tool_choice="none")) == (ANSWER, "stop")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": turns("hi", "ho")}, "nothing to answer"),
        ({"messages": turns("a" * 400)}, "no room in the context"),
        ({"messages": turns("a" * 40_000)}, "over the limit of 32,768"),
        ({"messages": turns("<|end|>")}, "the model's own tokens"),
        ({"n": 2}, "n: it should be 1"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice: it should be"),
        ({"logit_bias": {"5": 1}}, "logit_bias: there is no such field"),
    ],
)
def test_a_bad_request_is_refused_before_any_text(ask, fields, cause):
    with pytest.raises(openai.UnprocessableEntityError, match=cause):
        ask(**fields)


def test_requests_that_take_turns_get_their_own_answers(ask, monkeypatch):
    monkeypatch.setattr(calls, "TURN_SECONDS", 0.002)
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda stop: said(ask(stop=stop)), ["x", " to"] * 3))
    assert answers == [(ANSWER, "stop"), ("né 🙂", "stop")] * 3


@pytest.fixture
def endless(server, monkeypatch):
    """The model writes one letter slowly, until its context is full. Yields a list with an entry for each token."""

    def repeat(module, inputs, logits):
        written.append(time.sleep(0.02))
        logits[..., server.run.task.tokenizer.convert_tokens_to_ids("a")] = 1e4

    written = []
    monkeypatch.setattr(calls, "TURN_SECONDS", 0.02)
    with server.run.predictor.lm_head.register_forward_hook(repeat):
        yield written


@pytest.mark.parametrize("stream", [False, True])
def test_the_model_stops_when_the_client_disconnects(server, endless, stream):
    fields = {"model": "any", "messages": turns("hi"), "max_tokens": 300}
    if stream:
        with server.client.chat.completions.create(**fields, stream=True) as chunks:
            assert next(chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content) == "a"
    else:
        with pytest.raises(openai.APITimeoutError):
            server.client.chat.completions.create(**fields, timeout=0.5)
    while httpx.get(f"{server.url}/health", trust_env=False, verify=False).json()["running"]:
        time.sleep(0.02)
    assert 0 < len(endless) < 150


def test_a_limit_that_is_reached_while_streaming_is_an_error_for_the_client(server, endless, monkeypatch):
    monkeypatch.setattr(server.service.batcher, "_limits", Limits(seconds=0.2))
    chunks = server.client.chat.completions.create(model="any", messages=turns("hi"), stream=True)
    with pytest.raises(openai.APIError, match=r"over the limit of 0\.2 seconds"):
        list(chunks)
