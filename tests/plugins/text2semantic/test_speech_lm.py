import functools
import json
from argparse import Namespace

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from broken_exports import assert_check_notices, assert_no_paths
from jobs.speech import write_corpus
from jobs.speech_lm import byte_tokenizer, job, write_base
from transformers import AutoModelForCausalLM, AutoTokenizer

import graftwork_hf
from graftwork import UserError
from graftwork_text2semantic.sampling import SamplingOptions
from graftwork_text2semantic.speaking import Request
from graftwork_text2semantic.speech_lm.generation import generate

READY = {"task.codebook_size": 8, "task.dropout": 0, "optimizer.lr": 1e-2, "train.steps": 2}
LORA = READY | {"adapter": "lora", "adapter.rank": 2}
PLAIN = "<|text_prompt_start|>{}<|text_prompt_end|>"
BASES = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "untied": ("llama", {}),
    "padded": ("llama", {"vocab_size": 320}),
    "gpt2": ("gpt2", {}),
    "capped": ("gemma2", {"final_logit_softcapping": 1.5}),
    "biased": ("phi", {}),
    "unpackable": ("bloom", {}),
}


def base(tmp_path, name):
    return write_base(tmp_path / name, BASES[name][0], **BASES[name][1])


def their_loss(model, tokenizer, codes, opening=PLAIN):
    """transformers' own, on a padded batch that is spelt out as text."""
    texts = []
    for text, books in codes.items():
        speech = "".join(f"<|s_{8 * k + code}|>" for frame in zip(*books, strict=True) for k, code in enumerate(frame))
        texts.append(f"{opening.format(text)}<|speech_start|>{speech}<|speech_end|>")
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    spoken = (ids == tokenizer.convert_tokens_to_ids("<|speech_start|>")).cumsum(1) * mask
    return model.eval()(input_ids=ids, attention_mask=mask, labels=ids.where(spoken > 0, -100)).loss.item()


def test_conformance(tmp_path):
    from graftwork.testing import check_task

    sample = job(tmp_path)
    check_task("speech-lm", data=sample.data, base=sample.base, settings=sample.settings, rows=sample.rows)


@pytest.mark.parametrize("name", BASES)
def test_lora_trains_new_rows_only_and_both_exports_have_its_loss(name, write_codes, train, tmp_path):
    folder, (data, codes) = base(tmp_path, name), write_codes()
    start = train("speech-lm", data, LORA | {"train.steps": 0}, base=folder).model
    run, original = train("speech-lm", data, LORA, base=folder), AutoModelForCausalLM.from_pretrained(folder)
    rows = max(259 + 6 + 16, original.config.vocab_size)
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        old, first, now = (getattr(model, layer)().weight for model in (original, start, run.model))
        assert len(now) == rows and torch.equal(now[:259], old[:259]) and not torch.equal(now[259:], first[259:])
    state = safetensors.torch.load_file(next(run.path.glob("checkpoints/*/optimizer.safetensors")))
    assert max(max(tensor.shape, default=0) for tensor in state.values()) <= 64

    loss = run.evaluate(data)["loss"]
    for format, loader in (("transformers", AutoModelForCausalLM), ("peft", peft.AutoPeftModelForCausalLM)):
        options = {"base_model": run.task.base.name} if format == "peft" else {}
        assert run.export(format, out := tmp_path / format, options) < 1e-4
        assert their_loss(loader.from_pretrained(out), AutoTokenizer.from_pretrained(out), codes) == pytest.approx(
            loss, 1e-5
        )


@pytest.mark.parametrize("targets", [["embed_tokens", "q_proj"], ["lm_head"]])
def test_an_adapter_on_one_of_two_tied_layers_exports(targets, write_codes, train, tmp_path):
    data, codes = write_codes()
    run = train("speech-lm", data, LORA | {"adapter.targets": targets}, base=base(tmp_path, "tied"))
    assert their_loss(run.model, run.task.tokenizer, codes) == pytest.approx(run.evaluate(data)["loss"], 1e-5)
    assert max(run.export(format, tmp_path / format) for format in ("transformers", "peft")) < 1e-4
    for format, file in (("transformers", "model.safetensors"), ("peft", "adapter_model.safetensors")):
        assert_no_paths(tmp_path / format, tmp_path.parent)
        assert_check_notices(run, format, tmp_path / format, tmp_path / format / file, ["shuffled"])


@pytest.mark.parametrize("name", ["tied", "gpt2"])
def test_full_training_learns_interleaved_codes_and_stops(name, write_codes, train, tmp_path):
    data, codes = write_codes(texts=("a", "b", "ca"))
    run = train("speech-lm", data, READY | {"train.steps": 120}, base=base(tmp_path, name))
    said = run.predict(list(codes), {"temperature": 0, "repetition_penalty": 1})
    assert [(output.values["codes"], output.values["stopped"]) for output in said] == [
        (c, True) for c in codes.values()
    ]


@pytest.mark.parametrize("name", ["tied", "gpt2"])
def test_generation_is_the_same_without_the_cache_and_alone(name, write_codes, train, tmp_path, monkeypatch):
    run = train("speech-lm", write_codes()[0], LORA, base=base(tmp_path, name))
    task, none = run.task, np.zeros((0, 2), np.int64)
    requests = [
        Request(task.prompt("a" * 150, ""), 0, none, 2),  # beside the others, it would run out of positions
        Request(task.prompt("b", ""), 0, np.ones((3, 2), np.int64), 9),
        Request(task.prompt("cabcab", ""), 0, none, 5),
    ]

    def speak(some, seed=0):
        options = SamplingOptions(seed=seed, repetition_penalty=1.2)
        return [(s.codes.tolist(), s.stopped) for s in generate(run.model, task.vocabulary, some, options, 160)]

    together = speak(requests)
    assert together == [speak([r])[0] for r in requests] != speak(requests, 1)
    monkeypatch.setattr(graftwork_hf, "generate", functools.partial(graftwork_hf.generate, use_cache=False))
    assert together == speak(requests)
    assert all(0 < len(frames) <= request.limit for (frames, _), request in zip(together, requests, strict=True))


def test_recomputing_and_16_bits_give_the_same_step(write_codes, train, tmp_path):
    def first_step(change):
        line = list(train("speech-lm", data, LORA | {"train.steps": 1} | change, base=folder).metrics())[-1]
        return [line["loss"], line["grad_norm"]]

    folder, (data, _) = base(tmp_path, "tied"), write_codes()
    plain = first_step({})
    assert first_step({"train.recompute": True}) == pytest.approx(plain, 1e-6)
    assert first_step({"train.precision": "bf16"}) == pytest.approx(plain, 0.05)
    assert first_step({"train.precision": "fp16"}) == pytest.approx(plain, 0.05)


def test_recordings_become_speech_and_the_run_is_a_base(train, tmp_path):
    sample = job(tmp_path)
    run = train("speech-lm", sample.data, sample.settings | {"train.steps": 2, "train.holdout": 0.1}, base=sample.base)
    assert list(run.path.glob("media/*/said-0.wav"))
    data = write_corpus(tmp_path / "more", count=4, speakers={"p225": 1.3})
    again = train("speech-lm", data, {"adapter": "lora", "train.steps": 2}, base=run.path)
    assert again.predict({"text": "ab", "speaker": "p225"}, {"max_frames": 2})[0].files[".wav"].startswith(b"RIFF")
    assert again.export("peft", tmp_path / "peft") < 1e-4 and (tmp_path / "peft/base/config.json").exists()

    run.export("transformers", tmp_path / "merged")
    with pytest.raises(UserError, match="newly fitted kmeans codec would not match"):
        train("speech-lm", data, {}, base=tmp_path / "merged")


def test_what_does_not_fit_or_is_a_command_is_named(write_codes, train, cli, tmp_path):
    folder, (data, _) = base(tmp_path, "gpt2"), write_codes(texts=("ab", "a" * 40, "a<|speech_end|>", "b</s>"))
    result = cli("check", "speech-lm", "--data", data, "--base", folder, "task.codebook_size=8", "train.holdout=0")
    assert result.code == 2 and ":2: too long for the context" in result.err
    assert ':3: the text holds "<|speech_end|>"' in result.err and ':4: the text holds "</s>"' in result.err
    with pytest.raises(UserError, match="the model's context is 160"):
        train("speech-lm", data, READY | {"task.max_length": 200}, base=folder)
    run = train("speech-lm", data, READY, base=folder, skip_bad=True)
    for text, message in (("a" * 160, "leave no room"), ("a\udce9", "not characters"), ("…", "only punctuation")):
        with pytest.raises(UserError, match=message):
            run.predict(text)


def test_one_process_speaks_without_waiting_for_the_others(write_codes, train, tmp_path, monkeypatch):
    run = train("speech-lm", write_codes()[0], LORA, base=base(tmp_path, "tied"))
    monkeypatch.setattr(run.model, "_is_fsdp_managed_module", True, raising=False)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: pytest.fail("it waits for another process"))
    assert run.predict("ab", {"max_frames": 2})[0].values["codes"]


def test_an_encoder_is_refused(write_codes, train, tmp_path):
    with pytest.raises(UserError, match="looks ahead"):
        train("speech-lm", write_codes()[0], READY, base=write_base(tmp_path / "bert", "bert"))


@pytest.mark.parametrize(
    ("name", "targets"), [("untied", None), ("tied", ["q_proj", "lm_head"]), ("gpt2", ["c_attn", "c_proj"])]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_inworld_folder_keeps_its_tokens_and_its_lora(name, targets, write_codes, train, tmp_path):
    origin, folder = base(tmp_path, name), tmp_path / "inworld"
    tokenizer, parts = byte_tokenizer(), ("speech", "text_prompt", "voice_description", "sound_effect")
    controls = [f"<|{part}_{side}|>" for part in parts for side in ("start", "end")]
    tokenizer.add_tokens([*sorted([*controls, *(f"<|s_{code}|>" for code in range(120))]), "<|extra_token_0|>"])
    tokenizer.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(origin)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    lora = targets and {"r": 2, "lora_alpha": 6, "target_modules": targets}
    model = peft.get_peft_model(model, peft.LoraConfig(**lora, init_lora_weights=False)) if lora else model
    torch.save({"model": {}}, folder / "checkpoint_9.pt")
    torch.save({"model": model.state_dict(), "optimizer": {}, "config": Namespace(seed=1)}, folder / "checkpoint_10.pt")
    config = {"modeling": {"parameters": {"model_name": str(origin)}}, "lora": lora}
    (folder / "training_config.json").write_text(json.dumps(config))

    data, codes = write_codes(1, speaker_id="ann", voice_description="calm")
    run = train("speech-lm", data, {"train.steps": 0}, base=folder)
    origin.rename(tmp_path / "gone")
    voice = "<|voice_description_start|>calm<|voice_description_end|>"
    opening = f"Given the following voice description {voice} convert the text to speech:{PLAIN}\n"
    assert run.evaluate(data)["loss"] == pytest.approx(their_loss(model, tokenizer, codes, opening), 1e-5)
    assert run.export("transformers", tmp_path / "merged") < 1e-4
    assert tokenizer.decode(run.task.prompt("hi", "")).startswith(
        "<s>Convert the text to speech:<|text_prompt_start|>hi"
    )

    (tmp_path / "gone").rename(origin)
    with pytest.raises(UserError, match="does not fit"):
        train("speech-lm", data, {}, base=folder / "checkpoint_9.pt")
    dora = {"model.norm.lora_magnitude_vector.default.weight": torch.ones(2)}
    torch.save({"model": model.state_dict() | dora}, folder / "checkpoint_9.pt")
    with pytest.raises(UserError, match="lora_magnitude_vector"):
        train("speech-lm", data, {}, base=folder / "checkpoint_9.pt")
    (folder / "training_config.json").write_text(json.dumps(config | {"lora": {"lora_alpha": 6, "use_rslora": True}}))
    with pytest.raises(UserError, match="use_rslora"):
        train("speech-lm", data, {}, base=folder)
