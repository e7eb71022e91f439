"""The tasks chat and dpo, beside transformers and TRL."""

import gc
import json
import math
import shutil
from pathlib import Path

import jobs
import pytest
import torch
import transformers
from runs import lines, weights
from tiny_chat import TEMPLATE, WITH_TOOLS, calling, turns, write_chat_base, write_rows

import graftwork
from graftwork import UserError
from graftwork.testing import check_task

EVERY_STEP = {"train.log_every": 1, "train.holdout": 0, "train.precision": "fp32"}
CHATS = [turns("a?", "bb"), turns("cc?", "d", "and?", "eee e"), [{"role": "system", "content": "s"}, *turns("f", "g")]]
PAIRS = [
    {"prompt": "a?", "chosen": "yes", "rejected": "bb"},
    {"prompt": turns("cc?", "d", "and?"), "chosen": turns("", "no")[1:], "rejected": "eee e"},
    {"chosen": turns("f", "g g g"), "rejected": turns("f", "h")},
]
LEARNING = EVERY_STEP | {"train.steps": 60, "optimizer.lr": 0.03, "train.micro_batch_size": 2}
LEARNING |= {"adapter.targets": ["*_proj", "lm_head"]}  # a random head gives no token much probability


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_chat_base(tmp_path_factory.mktemp("base"), WITH_TOOLS)


@pytest.fixture(scope="module")
def chat(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    data = write_rows(folder / "chats.jsonl", [{"messages": messages} for messages in CHATS])
    return graftwork.train("chat", data, base=base, out=folder / "run", settings=LEARNING)


@pytest.mark.parametrize("task", ["chat", "dpo"])
def test_the_kit_passes(task, base):
    check_task(task, base=base, settings={"task.max_length": 64})  # a random model writes until its context is full


def their_loss(folder, conversations, tools=None):
    """Of a padded batch, with labels where transformers says that the assistant writes."""
    batch = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        conversations, tools, padding=True, return_tensors="pt", return_assistant_tokens_mask=True
    )
    labels = batch["input_ids"].where(batch.pop("assistant_masks") > 0, -100)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(**batch, labels=labels).loss.item()


def test_chats_first_loss_is_transformers(chat, base):
    assert lines(chat, "train")[0]["loss"] == pytest.approx(their_loss(base, CHATS), 1e-6)
    assert all("lora_" in name for name in weights(chat))


def test_the_loss_of_tool_calls_is_transformers(base, tmp_path):
    tools = [{"type": "function", "function": {"name": "add"}}]
    messages = [*turns("1+2"), calling("add", a=1), {"role": "tool", "content": "3"}, turns("", "3.")[1]]
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": messages, "tools": tools}])
    run = graftwork.train("chat", data, base=base, out=tmp_path / "run", settings=EVERY_STEP | {"train.steps": 1})
    messages[1] = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    assert lines(run, "train")[0]["loss"] == pytest.approx(their_loss(base, [messages], tools), 1e-6)


def test_chat_answers_and_stops_as_its_export_does(chat, tmp_path):
    rows = ["a?", {"messages": CHATS[1][:-1]}, {"system": "s", "instruction": "f"}]
    assert [output.values for output in chat.predict(rows)] == [
        {"text": text, "stopped": True} for text in ("bb", "eee e", "g")
    ]
    assert max(chat.export(format, tmp_path / format) for format in ("transformers", "peft")) < 1e-4
    answer = transformers.pipeline("text-generation", str(tmp_path / "transformers"))(turns("a?"), do_sample=False)
    assert answer[0]["generated_text"] == CHATS[0]
    for row, cause in (({"messages": CHATS[0]}, "nothing to answer"), ({"x": 1}, "Fill in"), ("a" * 160, "no room")):
        with pytest.raises(UserError, match=f"row 2: .*{cause}"):
            chat.predict(["a?", row])


def test_every_answer_learns_to_stop_under_a_template_without_an_end_token(tmp_path):
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"
    base = write_chat_base(tmp_path / "base", template)
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": CHATS[1]}])
    run = graftwork.train("chat", data, base=base, out=tmp_path / "run", settings=LEARNING)
    said = [output.values for output in run.predict([{"messages": CHATS[1][:end]} for end in (1, 3)])]
    assert said == [{"text": "d", "stopped": True}, {"text": "eee e", "stopped": True}]


def test_dpo_starts_at_ln_2_from_the_chat_run_with_one_model_in_memory(chat, tmp_path):
    def vocabulary_matrices():
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
        return {tensor.data_ptr(): tensor for tensor in tensors if tensor.shape == (260, 16)}

    def count_matrices(event):
        if event.kind == "stepped" and event.step == 2:
            counts.append(len(vocabulary_matrices().keys() - earlier.keys()))

    counts, earlier = [], vocabulary_matrices()
    data, settings = write_rows(tmp_path / "pairs.jsonl", PAIRS), EVERY_STEP | {"train.steps": 2}
    run = graftwork.train(
        "dpo", data, base=chat.path, out=tmp_path / "run", settings=settings, callbacks=[count_matrices]
    )
    assert lines(run, "train")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert counts == [2]  # one embedding and one head


def test_dpos_loss_is_trls(tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    # TRL would also score the line break that follows the end of an answer.
    base = write_chat_base(tmp_path / "base", TEMPLATE.replace("{{ '\\n' }}", ""))
    data = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    settings = EVERY_STEP | {"train.steps": 5, "optimizer.lr": 3e-3, "task.beta": 0.3}
    run = graftwork.train("dpo", data, base=base, out=tmp_path / "run", settings=settings)
    run.export("transformers", tmp_path / "policy")

    pairs = Dataset.from_dict(
        {
            "prompt": [turns("a?"), turns("cc?", "d", "and?"), turns("f")],
            "chosen": [turns("", answer)[1:] for answer in ("yes", "no", "g g g")],
            "rejected": [turns("", answer)[1:] for answer in ("bb", "eee e", "h")],
        }
    )
    policy, reference = map(transformers.AutoModelForCausalLM.from_pretrained, (tmp_path / "policy", base))
    config = DPOConfig(tmp_path / "trl", beta=0.3, bf16=False, use_cpu=True)
    theirs = DPOTrainer(policy, reference, config, train_dataset=pairs, eval_dataset=pairs).evaluate()
    ours = run.evaluate(data)
    assert ours["loss"] == pytest.approx(theirs["eval_loss"], abs=1e-5) and ours["loss"] < 0.6
    assert ours["margin"] == pytest.approx(theirs["eval_rewards/margins"], abs=1e-5)


@pytest.mark.parametrize("task", ["chat", "dpo"])
def test_the_qlora_preset_trains_an_adapter_on_nf4(task, tmp_path):
    job, _ = jobs.arguments(task, tmp_path)
    job = jobs.changed(job, {"train.steps": 2, "train.evaluate_every": 0})
    run = graftwork.train(**job | {"preset": "qlora"}, out=tmp_path / "run")
    kept = {weight.fetch().dtype for weight in run.model.parameters() if isinstance(weight, graftwork.LazyWeight)}
    assert torch.uint8 in kept and all("lora_" in name for name in weights(run))
    assert all(line["grad_norm"] > 0 for line in lines(run, "train"))
    assert task == "chat" or lines(run, "train")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("task", ["chat", "dpo"])
def test_a_run_of_the_recipe_of_release_0_1_predicts_and_resumes(task, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("recipe-runs"), tmp_path / "runs"))
    expected = json.loads(Path("expected.json").read_text())[task]  # by the recipe, in a run that never stopped
    assert graftwork.load(task, device="cpu").predict("a?", {"max_new_tokens": 8})[0].values == expected["paused"]
    run = graftwork.resume(task)
    assert [line["loss"] for line in lines(run, "train")] == pytest.approx(expected["losses"], rel=1e-4)
    assert "read_anew_at" not in run.manifest()["data"]
