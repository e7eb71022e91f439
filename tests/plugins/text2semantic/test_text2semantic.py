import io
import json
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from jobs.speech import write_corpus
from jobs.text2semantic import MODEL, job

import graftwork
from graftwork import UserError, pack
from graftwork_text2semantic.codes import Codebooks
from graftwork_text2semantic.llama.blocks import Shape
from graftwork_text2semantic.llama.columns import Layout
from graftwork_text2semantic.llama.generation import generate
from graftwork_text2semantic.llama.model import CodebookLlama
from graftwork_text2semantic.sampling import SamplingOptions
from graftwork_text2semantic.speaking import Request

READY = MODEL | {"task.codebook_size": 8, "task.dropout": 0, "task.max_length": 40}
FORMS = {"single": (0, 3), "dual": (2, 3), "flat": (0, 0)}


def untrained(form):
    torch.manual_seed(0)
    fast_layers, rows = FORMS[form]
    layout = Layout(None, Codebooks(rows or 1, 8), flat=not rows)
    model = CodebookLlama(Shape(16, 4, 2, 24, 1e4, 1e-5, 0), 2, fast_layers, layout.size, rows, 8, 2).eval()
    torch.nn.init.normal_(model.speakers.weight, std=0.2)
    for block in model.slow.layers:  # so that a column depends much on those before it
        block.attention.wo.weight.data *= 8
    model.output.register_forward_hook(lambda _, __, logits: logits - 2 * (torch.arange(layout.size) == layout.end))
    return model, layout


class WithoutCache:
    """Stands in for the decoder, and runs the training stack on each whole sequence at every step."""

    def __init__(self, stack, compile):
        self.stack, self.cache, self.inputs = stack, self, None

    def __call__(self, states, packing):
        new = packing.split(states)
        self.inputs = [torch.cat(pair) for pair in zip(self.inputs, new, strict=True)] if self.inputs else new
        rows, whole = pack(self.inputs)
        outputs = whole.split(self.stack(rows, whole))
        return torch.cat([output[-length:] for output, length in zip(outputs, packing.lengths, strict=True)])

    def keep(self, rows, index):
        self.inputs = [self.inputs[row] for row in rows]


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    folder = tmp_path_factory.mktemp("voice")
    sample = job(folder)
    return graftwork.train(
        "text2semantic", sample.data, out=folder / "run", settings=sample.settings | {"train.steps": 8}
    )


def test_conformance(tmp_path):
    from graftwork.testing import check_task

    sample = job(tmp_path)
    check_task("text2semantic", data=sample.data, settings=sample.settings, rows=sample.rows)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("guidance", [1, 2.5])
def test_generation_is_the_same_without_the_cache_and_alone(form, guidance, monkeypatch):
    monkeypatch.setattr("graftwork_hf.decoding._MIN_CAPACITY", 2)
    model, layout = untrained(form)
    none = np.zeros((0, layout.rows or 1), np.int64)
    requests = [
        Request(layout.prompt("a longer text", ""), 1, none, 3),
        Request(layout.prompt("b", ""), 2, np.ones((4, layout.rows or 1), np.int64), 12),
        Request(layout.prompt("ccc", ""), 0, none, 7),
    ]
    options = SamplingOptions(temperature=0.9, repetition_penalty=1.3, seed=3)

    def speak(some, options=options):
        return [(s.codes.tolist(), s.stopped) for s in generate(model, layout, some, options, guidance)]

    together = speak(requests)
    assert together == [speak([request])[0] for request in requests]
    assert together != speak(requests, SamplingOptions(temperature=0.9, repetition_penalty=1.3, seed=4))
    assert all(0 <= code < 8 for frames, _ in together for frame in frames for code in frame)
    assert max(len(frames) for frames, _ in together) > 2
    monkeypatch.setattr("graftwork_text2semantic.llama.generation.Decoder", WithoutCache)
    assert together == speak(requests)


def test_guidance_0_ignores_the_text():
    model, layout = untrained("dual")
    request = Request(layout.prompt("text", ""), 1, np.zeros((0, 3), np.int64), 8)
    first = [
        generate(model, layout, [own], SamplingOptions(temperature=0), guidance)[0].codes[:4].tolist()
        for own, guidance in [(request, 0), (replace(request, prompt=layout.without_text), 1), (request, 1)]
    ]
    assert first[0] == first[1] != first[2]


def test_the_fast_stack_sees_earlier_codebooks_only():
    model, _ = untrained("dual")
    states = torch.randn(1, 16).expand(2, -1)
    first, second = model.codebook_states(states, torch.tensor([[4, 5], [4, 6]]))
    assert torch.allclose(first[:2], second[:2], atol=1e-6) and not torch.allclose(first[2], second[2], atol=1e-2)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_learns_its_codes_and_stops(form, write_codes, train):
    fast_layers, rows = FORMS[form]
    data, codes = write_codes(rows or 1)
    shape = {"task.codebooks": rows, "task.fast_layers": min(fast_layers, 1), "task.width": 32, "task.layers": 1}
    run = train("text2semantic", data, READY | shape | {"train.steps": 130, "optimizer.lr": 1e-2})
    said = run.predict(list(codes), {"temperature": 0, "repetition_penalty": 1})
    assert [output.values["codes"] for output in said] == list(codes.values())
    assert all(output.values["stopped"] and not output.files for output in said)
    figures = run.evaluate(data)
    assert figures["top_5_accuracy"] == 1 and ("codebook" in figures) == bool(rows)
    assert figures["loss"] == pytest.approx(figures["token"] + figures.get("codebook", 0))


def test_a_reference_is_continued_and_left_out(write_codes, train, tmp_path):
    data, codes = write_codes(texts=("a b", "a c", "b a"))
    run = train("text2semantic", data, READY | {"task.width": 32, "train.steps": 100, "optimizer.lr": 1e-2})
    np.save(tmp_path / "a.npy", np.array(codes["a c"])[:, :4])
    (output,) = run.predict(
        "c", {"temperature": 0, "repetition_penalty": 1, "reference": str(tmp_path / "a.npy"), "reference_text": "a"}
    )
    assert output.values["codes"] == [book[4:] for book in codes["a c"]]


def test_lora_covers_every_layer_keeps_the_base_and_adds_a_speaker(voice, train, tmp_path):
    data = write_corpus(tmp_path, count=6, speakers={"374": 1.2})
    before = train("text2semantic", data, {"adapter": "lora", "train.steps": 0}, base=voice.path)
    row = {"text": "abc", "speaker": "bob"}
    short = {"max_frames": 6, "guidance": 1}
    assert before.predict(row, short)[0].files == voice.predict(row, short)[0].files

    run = train("text2semantic", data, {"adapter": "lora", "train.steps": 3}, base=voice.path)
    for name, layer in voice.model.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Embedding):
            adapted = run.model.get_submodule(name)
            assert torch.equal(adapted.weight[: len(layer.weight)], layer.weight)
            assert adapted.weight[-1].any() if name == "speakers" else (adapted.lora_B @ adapted.lora_A).any()
    assert run.task.speakers.names == ["ann", "bob", "374"]


def test_evaluations_write_audio(voice):
    (folder, *_) = sorted((voice.path / "media").iterdir())
    assert [soundfile.info(folder / name).samplerate for name in ("said-0.wav", "original-0.wav")] == [8000, 8000]


def test_a_clip_prompts_a_voice_and_is_cut_off(voice):
    fields = {"text": "ab", "reference": "wavs/0.wav", "reference_text": "cd"}
    (output,) = voice.predict(graftwork.Record(fields, f"{voice.path.parent / 'rows.csv'}:2"), {"max_frames": 3})
    assert len(soundfile.read(io.BytesIO(output.files[".wav"]))[0]) == output.values["frames"] * 256


def test_the_bound_warns_and_ids_stay_inside(voice, cli, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"id": "../x", "text": "Abc.", "speaker": "ann"}))
    result = cli("predict", voice.path, "--input", rows, "--out", tmp_path / "said", "max_frames=1", "temperature=0")
    assert result.code == 0 and "rows.jsonl:1: the model had not stopped after 1 frames" in result.err
    assert [file.parent.name for file in tmp_path.rglob("*.wav")] == ["said"]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"text": "abc", "speaker": "cy"}, {}, 'speaker "cy" .* ann, bob'),
        ({"text": "abc"}, {}, "no speaker is given"),
        ({"text": "aдз"}, {"speaker": "ann"}, r'has "д" \(U\+0434\), "з"'),
        ({"text": "?!"}, {"speaker": "ann"}, "only punctuation"),
        ({"text": "a" * 46}, {"speaker": "ann"}, "47 tokens leave no room"),
        ({"text": "a"}, {"reference": "x.wav"}, "needs both"),
        ({"text": "a"}, {"reference": "x.wav", "reference_text": "a"}, "no audio file x.wav"),
        ({"text": "a"}, {"speaker": "ann", "codec": "mimi"}, "its own codec, kmeans"),
    ],
)
def test_what_cannot_be_said_is_named(voice, row, options, message):
    with pytest.raises(UserError, match=message):
        voice.predict(row, options)


def test_any_tokenizer_is_kept_with_the_run(write_codes, train, tmp_path):
    from jobs.speech_lm import byte_tokenizer

    byte_tokenizer().save_pretrained(folder := tmp_path / "tokenizer")
    run = train("text2semantic", write_codes()[0], READY | {"task.tokenizer": str(folder), "train.steps": 1})
    folder.rename(tmp_path / "gone")
    assert run.task.prompt("ab", "").tolist() == [*byte_tokenizer().convert_tokens_to_ids(["a", "b"]), 259]
    assert run.predict("zebra", {"max_frames": 2})[0].values["codes"]
    with pytest.raises(UserError, match="one of the model's own tokens"):
        run.predict("a</s>")


def test_the_base_preset_has_fish_speechs_sizes(write_codes, train):
    task = train("text2semantic", write_codes()[0], READY | {"train.steps": 0}).task
    values = graftwork.resolve_settings("text2semantic", preset="base")["task"]
    task.settings = task.Settings(**{key: value for key, value in values.items() if key != "name"})
    with torch.device("meta"):
        model = task.build()
    assert sum(p.numel() for p in model.slow.parameters()) == 24 * (4 * 1024**2 + 3 * 1024 * 2816 + 2048) + 1024
    assert model.fast is None


def test_a_sequence_does_not_see_its_neighbours():
    model, layout = untrained("single")
    first, second = (layout.columns(layout.prompt(t, ""), np.ones((3, 3), np.int64), True) for t in ("ab", "cdef"))
    columns, packing = pack([first, second])
    alone, own = pack([second])
    together = model(columns, torch.tensor([1, 2]), packing)
    torch.testing.assert_close(together[len(first) :], model(alone, torch.tensor([2]), own))
