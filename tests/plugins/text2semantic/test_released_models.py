"""Orpheus, Llasa and NeuTTS as tiny random models, against token sequences that are written out by hand."""

import json
import re

import peft
import pytest
import torch
from jobs.speech import write_corpus
from jobs.speech_lm import byte_tokenizer, write_base
from tiny_codecs import write_codec, write_snac
from transformers import AutoModelForCausalLM, AutoTokenizer

from graftwork import UserError

LORA = {"adapter": "lora", "adapter.rank": 2, "task.dropout": 0, "train.steps": 2, "optimizer.lr": 1e-2}
CHAT = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}{{ eos_token }}{% endfor %}"
GENERATION = ["<|SPEECH_GENERATION_START|>", "<|SPEECH_GENERATION_END|>"]


def write_model(folder, tokens, chat_template=None):
    tokenizer = byte_tokenizer(tokens)
    # Only these are ever found in a text. With tens of thousands of added tokens, a tokenizer takes seconds to load.
    tokenizer.add_tokens([token for token in tokens if not re.search(r"\d\d", token)])
    tokenizer.chat_template = chat_template
    write_base(folder, vocab_size=len(tokenizer), tie_word_embeddings=True)
    tokenizer.save_pretrained(folder)
    return folder


def write_rows(folder, *rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


def assert_trains_and_exports(run, base, data, ids, first_label, start):
    """Its loss is that of transformers on `ids`, in both exports. Their own inference code begins at `start`."""
    ids = torch.tensor([ids])
    labels, loss = ids.where(torch.arange(ids.shape[1]) >= first_label, -100), run.evaluate(data)["loss"]
    original = AutoModelForCausalLM.from_pretrained(base)
    assert original(input_ids=ids, labels=labels).loss.item() != pytest.approx(loss, 1e-4)
    for format, loader in (("transformers", AutoModelForCausalLM), ("peft", peft.AutoPeftModelForCausalLM)):
        run.export(format, out := run.path.parent / format, {"base_model": str(base)} if format == "peft" else {})
        model, tokenizer = loader.from_pretrained(out), AutoTokenizer.from_pretrained(out)
        assert model.get_input_embeddings().weight.shape == original.get_input_embeddings().weight.shape
        assert len(tokenizer) == original.config.vocab_size and tokenizer.eos_token == "</s>"
        assert model(input_ids=ids, labels=labels).loss.item() == pytest.approx(loss, 1e-5)
        greedy = {"input_ids": ids[:, :start], "max_new_tokens": 3, "do_sample": False}
        assert torch.equal(model.generate(**greedy), run.model.generate(**greedy))


@pytest.fixture(scope="module")
def orpheus(tmp_path_factory):
    """With the real ids: Llama 3's special tokens from 128,000, and the custom ones from 128,256."""
    tokens = [f"<|reserved_{number}|>" for number in range(259, 128256)]
    tokens[128000 - 259], tokens[128009 - 259] = "<|begin_of_text|>", "<|eot_id|>"
    return write_model(tmp_path_factory.mktemp("orpheus"), tokens + [f"<custom_token_{n}>" for n in range(28683)])


def test_orpheus(orpheus, train, tmp_path):
    frames = [[1, 2, 3, 4, 5, 6, 7], [1, 9, 9, 9, 9, 9, 9], [8, 0, 0, 0, 0, 0, 4095]]
    data = write_rows(tmp_path, {"text": "Hi 2", "speaker": "tara", "codes": list(zip(*frames, strict=True))})
    run = train("speech-lm", data, LORA, base=orpheus)
    prompt = [128259, 128000, *byte_tokenizer().encode("tara: Hi 2")[1:], 128009, 128260, 128261, 128257]
    first = [128267, 132364, 136461, 140558, 144655, 148752, 152849]
    third = [128274, 132362, 136458, 140554, 144650, 148746, 156937]  # the second repeats the first code
    assert_trains_and_exports(run, orpheus, data, [*prompt, *first, *third, 128258, 128262], 0, len(prompt))

    write_snac(tmp_path / "snac")
    (output,) = run.predict("Hi", {"max_frames": 2, "codec": str(tmp_path / "snac")})
    assert output.values["seconds"] == output.values["frames"] * 2048 / 24000
    said = [run.predict("Hi", {"max_frames": 2} | o)[0].values for o in ({}, {"temperature": 0.6, "top_p": 0.95})]
    assert said[0] == said[1]


def test_llasa(train, tmp_path):
    tokens = ["<|TEXT_UNDERSTANDING_START|>", "<|TEXT_UNDERSTANDING_END|>", *GENERATION]
    base = write_model(tmp_path / "base", tokens + [f"<|s_{code}|>" for code in range(65536)], CHAT)
    data = write_rows(tmp_path, {"text": "Hi {speech} 2", "codes": [5, 65535]})
    run = train("speech-lm", data, LORA, base=base)
    spell = byte_tokenizer().encode
    text, answer = spell("Hi {speech} 2")[1:], spell("[assistant]")[1:]
    prompt = [*spell("[user]Convert the text to speech:"), 259, *text, 260, 2, *answer, 261]
    assert_trains_and_exports(run, base, data, [*prompt, 268, 65798, 262, 2], len(prompt) - 1, len(prompt))


def test_neutts(train, tmp_path):
    pytest.importorskip("phonemizer")
    tokens = ["<|TEXT_PROMPT_START|>", "<|TEXT_PROMPT_END|>", *GENERATION]
    base = write_model(tmp_path / "base", tokens + [f"<|speech_{code}|>" for code in range(65536)])
    data = write_rows(tmp_path, {"text": "Hello, world!", "codes": [5, 65535]})
    run = train("speech-lm", data, LORA, base=base)
    spell = byte_tokenizer().encode
    phonemes, answer = spell("həlˈoʊ, wˈɜːld!")[1:], spell("\nassistant:")[1:]
    prompt = [*spell("user: Convert the text to speech:"), 259, *phonemes, 260, *answer, 261]
    assert_trains_and_exports(run, base, data, [*prompt, 268, 65798, 262], len(prompt) - 1, len(prompt))

    recordings = write_corpus(tmp_path / "corpus", count=2)
    write_codec(tmp_path / "neucodec", "neucodec")
    run = train("speech-lm", recordings, LORA | {"task.codec": str(tmp_path / "neucodec")}, base=base)
    assert run.predict("Hi", {"max_frames": 2})[0].files[".wav"]  # its prompt has no speaker to ask for
    for setting, message in (({"task.codec": "xcodec2"}, "codes of neucodec"), ({"task.front_end": "ipa"}, "own way")):
        with pytest.raises(UserError, match=message):
            train("speech-lm", recordings, setting, base=base)


def test_an_unknown_speech_model_is_refused_until_a_file_describes_it(train, tmp_path):
    base = write_model(tmp_path / "base", ["<say>", "<over>", *(f"<|audio_{code}|>" for code in range(200))])
    data = write_rows(tmp_path, {"text": "Hi", "codes": [5, 199]})
    with pytest.raises(UserError, match=r"200 speech tokens such as <\|audio_N\|>.* llasa, neutts, orpheus"):
        train("speech-lm", data, LORA, base=base)
    with pytest.raises(UserError, match="has no token <custom_token_3>"):
        train("speech-lm", data, LORA | {"task.prompt": "orpheus"}, base=base)

    file = tmp_path / "mine.yaml"
    file.write_text("template: 'Say {text}<say>{speech}'")
    with pytest.raises(UserError, match=r"mine.yaml: a template needs"):
        train("speech-lm", data, LORA | {"task.prompt": str(file)}, base=base)
    lines = ["template: 'Say {text}<say>{speech}<over>'", "code: <|audio_{}|>", "codec: dac"]
    file.write_text("\r\n".join([*lines, "codebooks: 1", "codebook_size: 200"]), "utf-16")
    run = train("speech-lm", data, LORA | {"task.prompt": str(file)}, base=base)
    file.unlink()
    prompt = [*byte_tokenizer().encode("Say Hi"), 259]
    assert_trains_and_exports(run, base, data, [*prompt, 266, 460, 260], len(prompt) - 1, len(prompt))


def test_numbered_tokens_that_are_not_speech_do_no_harm(write_codes, train, tmp_path):
    tokens = [f"<unused{n}>" for n in range(300)] + [f"<|reserved_special_token_{n}|>" for n in range(248)]
    run = train(
        "speech-lm",
        write_codes()[0],
        {"task.codebook_size": 8, "train.steps": 0},
        base=write_model(tmp_path / "base", tokens),
    )
    assert run.task.tokenizer.decode(run.task.prompt("a", "")).endswith("<|text_prompt_end|><|speech_start|>")
