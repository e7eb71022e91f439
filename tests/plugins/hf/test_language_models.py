"""The loss, generation and chat tokens of text models, each against transformers' own."""

import re

import numpy as np
import pytest
import torch
from jobs.speech_lm import byte_tokenizer, write_base
from tiny_chat import TEMPLATE, chat_tokenizer, turns
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from graftwork import Assets, Base, UserError
from graftwork_hf import CausalLMTask, ChatTemplate, SamplingOptions, TokenBatch, end_tokens, generate, losses

KINDS = {"llama": {}, "gpt2": {}, "gemma2": {"final_logit_softcapping": 1.5}, "cohere": {}, "bloom": {}}
PROMPTS = [[1, 40, 41], [7], [1, *range(60, 75)], [9, 9, 2, 30]]


class Bare(CausalLMTask):
    read = loss = None


@pytest.fixture(scope="module", params=KINDS)
def models(request, tmp_path_factory):
    """Ours, and the same as transformers loads it."""
    folder = write_base(tmp_path_factory.mktemp("base"), request.param, **KINDS[request.param])
    return Bare(Bare.Settings(), Assets(folder), Base(str(folder))).build(), AutoModelForCausalLM.from_pretrained(
        folder
    )


def test_losses_and_gradients_are_transformers(models, monkeypatch):
    monkeypatch.setitem(losses.LOGITS_AT_ONCE, "cpu", 4 * 259)
    (ours, theirs), random = models, np.random.default_rng(0)
    sequences = [random.integers(3, 259, length) for length in (9, 2, 14)]
    learned = [np.arange(9) % 3 > 0, np.array([True, True]), np.arange(14) > 6]
    batch = TokenBatch.pack(sequences, learned)
    for name, module in ours.named_modules():
        if name.endswith(("layernorm", "mlp")):  # Llama's have a backward of our own in training, and no dropout
            monkeypatch.setattr(module, "training", True)
    ids = pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True)
    labels = ids.where(pad_sequence([torch.tensor(flags) for flags in learned], batch_first=True), -100)
    alone = [theirs(ids[[row]], labels=labels[[row]]).loss * -count for row, count in enumerate((6, 1, 7))]
    weights = torch.tensor([1.0, -2.0, 0.5])
    for value, expected in (
        (batch.loss(ours) / len(batch.labels), theirs(ids, attention_mask=ids > 0, labels=labels).loss),
        (batch.log_likelihoods(ours) @ weights, torch.stack(alone) @ weights),
    ):
        torch.testing.assert_close(value, expected)
        gradients = torch.autograd.grad(value, ours.parameters()), torch.autograd.grad(expected, theirs.parameters())
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_a_batch_generates_what_transformers_does_for_each_alone(models, penalty, monkeypatch):
    def alone(prompt, limit, ends):
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": limit, "eos_token_id": ends, "repetition_penalty": penalty, "do_sample": False}
        return theirs.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()

    (ours, theirs), limits = models, [12, 3, 7, 12]
    ends = [2, alone(PROMPTS[0], 5, [2])[-1]]
    expected = [alone(prompt, limit, ends) for prompt, limit in zip(PROMPTS, limits, strict=True)]
    monkeypatch.setattr(ours.generation_config, "no_repeat_ngram_size", 1)  # the model's own habits play no part
    assert generate(ours, PROMPTS, limits, SamplingOptions(repetition_penalty=penalty), ends=ends) == expected
    assert len(expected[0]) <= 5 and ours.generation_config.no_repeat_ngram_size == 1


def test_a_sampled_row_depends_on_its_seed_and_not_on_its_batch(models):
    def sampled(prompts, seed):
        return generate(models[0], prompts, 6, SamplingOptions(temperature=1, top_p=0.9, seed=seed))

    assert sampled(PROMPTS, 0) == [sampled([prompt], 0)[0] for prompt in PROMPTS] != sampled(PROMPTS, 1)


def test_generation_stays_within_the_context(models):
    assert [len(tokens) for tokens in generate(models[0], [[5] * 158, [5]], 9, ends=[], context=160)] == [2, 9]
    for prompt in ([], [5] * 160):
        with pytest.raises(UserError, match=f"prompt 2 has {len(prompt)} tokens"):
            generate(models[0], [[5], prompt], 9, context=160)


def test_a_model_keeps_its_end_tokens_for_other_callers_while_it_generates(models):
    model, seen = models[0], []
    with model.lm_head.register_forward_pre_hook(lambda *_: seen.append(end_tokens(model))):
        generate(model, [[5, 6]], 2, ends=[])
    assert seen == [end_tokens(model)] * 2 and seen[0]


@pytest.mark.parametrize(("opening", "end"), [("<|end|>", "<|end|>"), ("# ", "</s>")])
def test_an_answer_that_the_template_does_not_close_ends_with_the_next_marker_or_the_end_of_text(opening, end):
    turn = opening + "{{ m.role }}:{{ m.content }}"
    prompt = "{% if add_generation_prompt %}" + opening + "assistant:{% endif %}"
    tokenizer = chat_tokenizer("{% for m in messages %}" + turn + "{% endfor %}" + prompt)
    ids, learned = ChatTemplate(tokenizer).encode(turns("q", "a"))
    assert tokenizer.decode(ids[learned]) == f"a{end}" and ids[-1] == ChatTemplate(tokenizer).end_of_turn()


def test_the_assistants_tokens_are_found_without_marks_in_the_template():
    messages = [{"role": "system", "content": "assistant"}, *turns("né?", "né", "assistant\n", " a\n\nb 🙂 ")]
    theirs = chat_tokenizer().apply_chat_template(messages, return_assistant_tokens_mask=True)
    unmarked = ChatTemplate(chat_tokenizer(re.sub(r"{% (end)?generation %}", "", TEMPLATE)))
    ids, learned = unmarked.encode(messages)
    assert (ids.tolist(), learned.tolist()) == (theirs["input_ids"][:-1], theirs["assistant_masks"][:-1])
    ids, learned = unmarked.encode(messages, last_only=True)
    assert chat_tokenizer().decode(ids[learned]) == " a\n\nb 🙂 <|end|>"
    assert unmarked.prompt(messages[:-1]).tolist() == ids[~learned].tolist()


def test_a_text_is_one_message_however_its_accents_are_saved():
    assert ChatTemplate.messages("ne\u0301", "user") == turns("n\u00e9")


def test_what_a_template_puts_before_an_answer_is_learned_with_it():
    tokenizer = chat_tokenizer(TEMPLATE.replace("{% generation %}", "{% generation %}<think></think>"))
    ids, learned = ChatTemplate(tokenizer).encode(turns("k", "k"))
    assert tokenizer.decode(ids[learned]) == "<think></think>k<|end|>"


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("hello", "no list of messages"),
        ([{"from": "human", "value": "a"}], r"message 1 has the fields \[from, value\]"),
        ([{"role": "user", "content": "a", "weight": 0}], 'message 1 has the field "weight"'),
        ([{"role": "bot", "content": "a"}], 'the role "bot"'),
        (turns("a", " "), "message 2 has no text"),
        (turns("a\udce9", "b"), "not characters"),
        (turns("a"), "then its answer"),
        (turns("a", "b<|end|>"), r'message 2 holds "<\|end\|>"'),
        (turns("a", "b" * 40), "has 61 tokens, and the context 50"),
    ],
)
def test_bad_messages_are_named(value, cause):
    with pytest.raises(UserError, match=cause):
        ChatTemplate(chat_tokenizer()).encode(ChatTemplate.messages(value), max_length=50)


def test_a_template_that_is_absent_refuses_or_rewrites_is_named():
    with pytest.raises(UserError, match="no chat template"):
        ChatTemplate(byte_tokenizer())
    with pytest.raises(UserError, match=r"refuses these messages \(roles must alternate"):
        ChatTemplate(chat_tokenizer("{{ raise_exception('roles must alternate') }}")).encode(turns("a", "b"))
    with pytest.raises(UserError, match="rewrites message 2"):
        ChatTemplate(chat_tokenizer(TEMPLATE.replace("content", "content[:1]"))).encode(turns("a", "bc"))
